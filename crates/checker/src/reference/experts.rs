//! The reference at a block of experts.
//!
//! Two correct devices may choose different experts where their logits nearly tie, and the outputs
//! then differ by far more than rounding. So the reference follows the ranks' choice, but only once
//! its own logits have shown that the choice is the best or is tied with it.

use std::ops::Range;

use anyhow::{Context, Result};
use tpgate_base::ids::{Expert, Rank, Site};
use tpgate_checkpoint::{
    layout::{Role, TensorSpec},
    plan::{ExpertShard, Parallelism},
};
use tpgate_kernels::{Kernels, Tensor};
use tpgate_model::{LoadedWeights, RmsNorm, Router};
use tpgate_numerics::routing::{Margin, Route, RouterLogits};

use super::{Batch, Loading, Reference, expert_slices::ExpertSlices, shard_ranges};

/// Loads all of a block of experts but the experts themselves.
pub fn norm_and_router(reference: &Reference, site: Site) -> Result<(RmsNorm, Router)> {
    let (k, specs) = (reference.kernels, reference.specs(site));
    let slice = |it: &TensorSpec| it.role.expert().is_none().then(|| it.whole());
    let loaded = LoadedWeights::load(k, &reference.weights(), &specs, slice)?;
    let weights = loaded.at_site(k, &reference.checkpoint.config, specs);
    Ok((weights.norm(Role::Norm)?, Router::new(&weights)?))
}

pub struct ExpertReference {
    norm: RmsNorm,
    router: Router,
    slices: ExpertSlices,
    /// The ranks that are checked, with their shards.
    shards: Vec<(usize, ExpertShard)>,
    parallelism: Parallelism,
}

impl ExpertReference {
    pub fn load(
        reference: &Reference,
        site: Site,
        ranks: Range<usize>,
        loading: Loading,
    ) -> Result<Self> {
        let parallelism = reference.parallelism;
        let shards: Vec<_> = ranks.map(|rank| (rank, reference.shard(Rank(rank)).moe)).collect();
        // Whole experts are the same slice on every rank.
        let distinct = &shards[..if parallelism.expert_parallel { 1 } else { shards.len() }];
        let (routed, shared) =
            distinct.iter().map(|(_, it)| (it.rows.clone(), it.shared_rows.clone())).unzip();
        let slices = ExpertSlices::new(&reference.specs(site), routed, shared, loading);
        if loading == Loading::Resident {
            let is_checked = |expert: &Expert| {
                let owns = |index| shards.iter().any(|(_, shard)| shard.experts.contains(&index));
                expert.index().is_none_or(owns)
            };
            slices.load_now(reference, is_checked)?;
        }
        let (norm, router) = norm_and_router(reference, site)?;
        Ok(Self { norm, router, slices, shards, parallelism })
    }

    fn input_and_logits(
        &self,
        k: &dyn Kernels,
        batch: &Batch,
    ) -> Result<(Tensor, Vec<RouterLogits>)> {
        let x = self.norm.apply(k, batch.input.as_ref().context("a block needs its input")?)?;
        let logits = self.router.logits(k, &x)?;
        Ok((x, logits))
    }

    fn runs(&self, index: usize, position: usize, expert: Expert) -> bool {
        let (rank, shard) = &self.shards[index];
        shard_ranges::runs(shard, *rank, self.parallelism, position, expert)
    }

    /// Sets the experts that each token of the batch goes to. `given` has each rank's routes from
    /// position `start` on, and `wrong` gets each rank's first that is beyond the `tie`, with its
    /// position.
    pub fn choose(
        &self,
        k: &dyn Kernels,
        batch: &mut Batch,
        (given, start): (&[&[Route]], usize),
        tie: f32,
        wrong: &mut [Option<(usize, Margin)>],
    ) -> Result<()> {
        let (_, all_logits) = self.input_and_logits(k, batch)?;
        for (position, logits) in batch.positions.range.clone().zip(all_logits) {
            let mut followed = None;
            for (routes, wrong) in given.iter().zip(&mut *wrong) {
                let chosen = routes.get(position - start).map(Route::chosen).unwrap_or_default();
                match logits.margin(&chosen) {
                    // Logits that are not finite make the partial so too, which says more.
                    Some(margin) if margin.gap > tie => _ = wrong.get_or_insert((position, margin)),
                    _ if chosen.len() == self.router.top_k => followed = followed.or(Some(chosen)),
                    _ => {}
                }
            }
            batch.chosen.push(followed.unwrap_or_else(|| logits.top(self.router.top_k)));
        }
        Ok(())
    }

    pub fn partials(&self, reference: &Reference, batch: &Batch) -> Result<Vec<Tensor>> {
        let (x, logits) = self.input_and_logits(reference.kernels, batch)?;
        let routes = batch.positions.range.clone().zip(logits.iter().zip(&batch.chosen));
        let routes: Vec<Route> =
            routes.map(|(at, (logits, chosen))| self.router.route(at, logits, chosen)).collect();
        let runs = |index, position, expert| self.runs(index, position, expert);
        let owners = self.parallelism.expert_parallel.then_some((self.shards.len(), &runs as _));
        self.slices.partials(reference, &x, &routes, owners, &mut |_| Ok(()))
    }

    /// The experts that a checked rank runs the token at `position` on, given those that it chose.
    pub fn own(&self, index: usize, position: usize, chosen: &[usize]) -> Vec<Expert> {
        let all = chosen.iter().copied().map(Expert::Routed).chain([Expert::Shared]);
        all.filter(|expert| self.runs(index, position, *expert)).collect()
    }
}
