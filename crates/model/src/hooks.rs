//! The two traits that the model calls out through: one for the all-reduce, and one for observers.

use anyhow::Result;
use tpgate_base::ids::{Site, TokenId};
use tpgate_evidence::Reduction;
use tpgate_kernels::{Kernels, Tensor};

/// Sums a partial over all ranks, and returns the sum on each of them.
pub trait Collective {
    fn all_reduce(
        &self,
        kernels: &dyn Kernels,
        call: Reduction,
        partial: &Tensor,
    ) -> Result<Tensor>;
}

/// Observes a forward pass without changing it.
pub trait Tap {
    /// Called with the tokens of each step, which is a prefill chunk or one decoded token.
    fn on_tokens(&mut self, _tokens: &[TokenId]) {}
    /// Called before a site's work, with the positions of the step.
    fn before_site(&mut self, _site: Site, _step: std::ops::Range<usize>) {}
    /// Called with this rank's partial at a site, and the all-reduce's result.
    fn after_all_reduce(&mut self, _site: Site, _partial: Tensor, _sum: &Tensor) {}
}
