//! The two traits that the model calls out through: one for collective calls, and one for observers.

use anyhow::Result;
use tpgate_base::ids::{Site, TokenId};
use tpgate_evidence::{AllToAll, Reduction};
use tpgate_kernels::{Kernels, Tensor};
use tpgate_numerics::routing::Route;

/// Rows of tokens on their way between ranks.
#[derive(Clone)]
pub struct Tokens {
    /// For each other rank, the tokens that go to it or came from it.
    pub routes: Vec<Vec<Route>>,
    /// A row for each of those tokens, in that order.
    pub rows: Tensor,
}

impl Tokens {
    /// The row that each token has in a step that begins at position `start`.
    pub fn step_rows(&self, start: usize) -> Vec<usize> {
        self.routes.iter().flatten().map(|route| route.position - start).collect()
    }

    /// Puts each row of a partial at its token's place among the step's, with zeros for the rest.
    pub fn scatter(&self, k: &dyn Kernels, step: std::ops::Range<usize>) -> Result<Tensor> {
        let mut total = k.zero_partial(step.len(), self.rows.cols)?;
        k.index_add(&mut total, &self.step_rows(step.start), &self.rows)?;
        Ok(total)
    }
}

/// What one rank sent and received in one step of a block, under expert parallelism.
pub struct Exchange<'a> {
    /// The norm's output for all the step's tokens. The rank sent the rows of those that it owns.
    pub input: &'a Tensor,
    pub arrived: &'a Tokens,
    /// What this rank's experts made of the rows that arrived.
    pub returned: &'a Tokens,
    /// What came back for the tokens that this rank owns.
    pub collected: &'a Tokens,
}

pub trait Collective {
    /// Sends each rank its tokens, and returns what each rank sent to this one.
    fn all_to_all(&self, k: &dyn Kernels, call: AllToAll, outgoing: &Tokens) -> Result<Tokens>;
    /// Sums a partial over all ranks, and returns the sum on each of them.
    fn all_reduce(&self, k: &dyn Kernels, call: Reduction, partial: &Tensor) -> Result<Tensor>;
}

/// Observes a forward pass without changing it.
pub trait Observer {
    /// Called with the tokens of each step, which is a prefill chunk or one decoded token.
    fn on_tokens(&mut self, _tokens: &[TokenId]) {}
    /// Called before a site's work, with the positions of the step.
    fn before_site(&mut self, _site: Site, _step: std::ops::Range<usize>) {}
    /// Called at a block of experts, before its all-reduce, with the route of each token.
    fn on_experts(
        &mut self,
        _site: Site,
        _routes: &[Route],
        _exchange: Option<Exchange>,
    ) -> Result<()> {
        Ok(())
    }
    /// Called with what this rank put into a site's all-reduce, and the all-reduce's result.
    fn after_all_reduce(&mut self, _site: Site, _partial: Tensor, _sum: &Tensor) -> Result<()> {
        Ok(())
    }
}
