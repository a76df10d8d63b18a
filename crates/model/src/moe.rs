//! One rank's part of a block of experts.
//!
//! Every rank routes every token. If each expert's rows are split, a rank then runs its rows of the
//! chosen experts, and the all-reduce adds the ranks' partials.
//!
//! Under expert parallelism, each token has one owner. The owner sends the token once to each rank
//! that has any of its experts, and sums what comes back. Its term of the all-reduce has those sums
//! in the rows of its own tokens, and zeros in the others.

use std::{collections::BTreeMap, ops::Range};

use anyhow::Result;
use tpgate_base::ids::{Expert, Rank, Site};
use tpgate_checkpoint::{layout::Role, plan::Plan};
use tpgate_evidence::{AllToAll, Leg};
use tpgate_kernels::{ExpertWeights, Kernels, Tensor};
use tpgate_numerics::routing::Route;

use super::{Exchange, ForwardPass, RmsNorm, Router, Tokens, weights::SiteWeights};

pub struct Moe {
    norm: RmsNorm,
    router: Router,
    experts: BTreeMap<Expert, ExpertWeights>,
    plan: Plan,
    rank: Rank,
}

impl Moe {
    pub fn new(weights: &SiteWeights, plan: &Plan, rank: Rank) -> Result<Self> {
        Ok(Self {
            norm: weights.norm(Role::Norm)?,
            router: Router::new(weights)?,
            experts: weights.experts()?,
            plan: plan.clone(),
            rank,
        })
    }

    /// Returns the norm's output and each token's route.
    fn route(
        &self,
        k: &dyn Kernels,
        x: &Tensor,
        step: Range<usize>,
    ) -> Result<(Tensor, Vec<Route>)> {
        let (x, router) = (self.norm.apply(k, x)?, &self.router);
        let logits = router.logits(k, &x)?;
        let routes = step
            .zip(&logits)
            .map(|(at, logits)| router.route(at, logits, &logits.top(router.top_k)));
        Ok((x, routes.collect()))
    }

    fn run_experts(&self, k: &dyn Kernels, x: &Tensor, routes: &[Route]) -> Result<Tensor> {
        k.fused_experts(x, routes, &|expert| Ok(self.experts.get(&expert).cloned()))
    }

    /// The tokens that `sender` has for `receiver`, each with the experts that are to run there.
    fn between(&self, sender: Rank, receiver: Rank, routes: &[Route]) -> Vec<Route> {
        let owned = routes
            .iter()
            .filter(|route| self.plan.parallelism.token_owner(route.position) == sender);
        let parts =
            owned.map(|route| route.only(|it| self.plan.rank_of(it, route.position) == receiver));
        parts.filter(|route| !route.experts.is_empty()).collect()
    }

    /// Takes from `x` the rows of the tokens that `of_peer` gives for each rank.
    fn tokens(
        &self,
        k: &dyn Kernels,
        x: &Tensor,
        start: usize,
        of_peer: impl Fn(Rank) -> Vec<Route>,
    ) -> Result<Tokens> {
        let routes = Rank::all(self.plan.parallelism.world).map(of_peer).collect();
        let all = Tokens { routes, rows: x.clone() };
        Ok(Tokens { rows: k.gather_rows(x, &all.step_rows(start))?, ..all })
    }

    fn answer(&self, k: &dyn Kernels, arrived: &Tokens) -> Result<Tokens> {
        let rows = self.run_experts(k, &arrived.rows, &arrived.routes.concat())?;
        let positions =
            |routes: &Vec<Route>| routes.iter().map(|route| route.only(|_| false)).collect();
        Ok(Tokens { routes: arrived.routes.iter().map(positions).collect(), rows })
    }

    /// Returns what this rank puts into the all-reduce.
    pub fn forward(
        &self,
        pass: &mut ForwardPass,
        site: Site,
        x: &Tensor,
        step: Range<usize>,
    ) -> Result<Tensor> {
        let (k, start) = (pass.kernels, step.start);
        let (x, routes) = self.route(k, x, step.clone())?;
        if !self.plan.parallelism.expert_parallel {
            pass.observer.on_experts(site, &routes, None)?;
            return self.run_experts(k, &x, &routes);
        }
        let send = |leg, tokens: &Tokens| {
            pass.collective.all_to_all(k, AllToAll { site, start, leg }, tokens)
        };
        let outgoing = self.tokens(k, &x, start, |peer| self.between(self.rank, peer, &routes))?;
        let arrived = send(Leg::Dispatch, &outgoing)?;
        let returned = self.answer(k, &arrived)?;
        let collected = send(Leg::Combine, &returned)?;
        let exchange =
            Exchange { input: &x, arrived: &arrived, returned: &returned, collected: &collected };
        pass.observer.on_experts(site, &routes, Some(exchange))?;
        collected.scatter(k, step)
    }

    /// Returns what this rank's experts add to each token, without any other rank taking part.
    pub fn partial(&self, k: &dyn Kernels, x: &Tensor, step: Range<usize>) -> Result<Tensor> {
        let (x, routes) = self.route(k, x, step.clone())?;
        if !self.plan.parallelism.expert_parallel {
            return self.run_experts(k, &x, &routes);
        }
        let arrived =
            self.tokens(k, &x, step.start, |peer| self.between(peer, self.rank, &routes))?;
        self.answer(k, &arrived)?.scatter(k, step)
    }
}
