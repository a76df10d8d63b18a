//! The reference at a block of experts.
//!
//! Two correct devices may choose different experts where their logits nearly tie, and the outputs
//! then differ by far more than rounding. So the reference follows the ranks' choice, but only once
//! its own logits have shown that the choice is the best or is tied with it.

use std::ops::Range;

use anyhow::{Context, Result};
use tpgate_base::ids::{Expert, Rank};
use tpgate_checkpoint::{
    layout::{Role, TensorSpec},
    plan::{ExpertShard, Parallelism},
};
use tpgate_evidence::{Real, experts::WrongRoute};
use tpgate_kernels::{Kernels, Tensor};
use tpgate_numerics::routing::{Margin, Route, RouterLogits};

use super::{Batch, Reference, shard_ranges};
use crate::{CheckpointWeights, ExpertSlices, LoadedWeights, RmsNorm, Router};

/// It takes this many wrong tokens to single out an expert among several that each of them went to.
const MIN_WRONG_TOKENS: usize = 3;

pub(super) struct ExpertReference {
    norm: RmsNorm,
    router: Router,
    slices: ExpertSlices,
    /// The ranks that are checked, with their shards.
    shards: Vec<(usize, ExpertShard)>,
    parallelism: Parallelism,
    has_shared: bool,
}

impl ExpertReference {
    pub fn load(
        reference: &Reference,
        specs: Vec<TensorSpec>,
        ranks: Range<usize>,
        is_resident: bool,
    ) -> Result<Self> {
        let (k, parallelism) = (reference.kernels, reference.parallelism);
        let shards: Vec<_> = ranks.map(|rank| (rank, reference.shard(Rank(rank)).moe)).collect();
        // Whole experts are the same slice on every rank.
        let distinct = &shards[..if parallelism.expert_parallel { 1 } else { shards.len() }];
        let (routed, shared) =
            distinct.iter().map(|(_, it)| (it.rows.clone(), it.shared_rows.clone())).unzip();
        let slices = ExpertSlices::new(&specs, routed, shared, !is_resident);
        if is_resident {
            let is_checked = |expert: &Expert| {
                let owns = |index| shards.iter().any(|(_, shard)| shard.experts.contains(&index));
                expert.index().is_none_or(owns)
            };
            slices.load_now(k, reference.weights, is_checked)?;
        }
        let loaded = LoadedWeights::load(k, reference.weights, &specs, ExpertSlices::others)?;
        let weights = loaded.at_site(k, &reference.checkpoint.config, specs);
        let (norm, router) = (weights.norm(Role::Norm)?, Router::new(&weights)?);
        Ok(Self {
            norm,
            router,
            slices,
            shards,
            parallelism,
            has_shared: weights.matrix(Role::SharedGate).is_ok(),
        })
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
    /// position `start` on, and `wrong` gets each rank's first that is beyond the `tie`.
    pub fn choose(
        &self,
        k: &dyn Kernels,
        batch: &mut Batch,
        (given, start): (&[&[Route]], usize),
        tie: f32,
        wrong: &mut [Option<WrongRoute>],
    ) -> Result<()> {
        let (_, all_logits) = self.input_and_logits(k, batch)?;
        for (position, logits) in batch.positions.range.clone().zip(all_logits) {
            let mut followed = None;
            for (routes, wrong) in given.iter().zip(&mut *wrong) {
                let chosen = routes.get(position - start).map(Route::chosen).unwrap_or_default();
                match logits.margin(&chosen) {
                    // Logits that are not finite make the partial so too, which says more.
                    Some(Margin { chosen, passed_over, gap }) if gap > tie => {
                        wrong.get_or_insert(WrongRoute {
                            position,
                            chosen,
                            passed_over,
                            gap: Real(gap),
                        });
                    }
                    _ if chosen.len() == self.router.top_k => followed = followed.or(Some(chosen)),
                    _ => {}
                }
            }
            batch.chosen.push(followed.unwrap_or_else(|| logits.top(self.router.top_k)));
        }
        Ok(())
    }

    pub fn partials(
        &self,
        k: &dyn Kernels,
        weights: &CheckpointWeights,
        batch: &Batch,
    ) -> Result<Vec<Tensor>> {
        let (x, logits) = self.input_and_logits(k, batch)?;
        let routes = batch.positions.range.clone().zip(logits.iter().zip(&batch.chosen));
        let routes: Vec<Route> =
            routes.map(|(at, (logits, chosen))| self.router.route(at, logits, chosen)).collect();
        if !self.parallelism.expert_parallel {
            return self.slices.partials(k, weights, &x, &routes);
        }
        let of_rank = |index: usize| {
            let own =
                routes.iter().map(|route| route.only(|it| self.runs(index, route.position, it)));
            Ok(self.slices.partials(k, weights, &x, &Vec::from_iter(own))?.remove(0))
        };
        (0..self.shards.len()).map(of_rank).collect()
    }

    /// `is_wrong` has a flag for each token of the batches.
    pub fn suspect(&self, index: usize, batches: &[Batch], is_wrong: &[bool]) -> Option<usize> {
        let own = |(position, chosen): (usize, &Vec<usize>)| -> Vec<Expert> {
            let all = chosen
                .iter()
                .copied()
                .map(Expert::Routed)
                .chain(self.has_shared.then_some(Expert::Shared));
            all.filter(|expert| self.runs(index, position, *expert)).collect()
        };
        let tokens =
            batches.iter().flat_map(|batch| batch.positions.range.clone().zip(&batch.chosen));
        suspect_expert(&Vec::from_iter(tokens.map(own).zip(is_wrong.iter().copied())))
    }
}

/// The routed expert that explains a rank's wrong tokens, if just one does. Each token comes with the
/// experts that the rank ran it on, and whether it is wrong.
pub fn suspect_expert(tokens: &[(Vec<Expert>, bool)]) -> Option<usize> {
    // A fault may start at any token, so those before the first wrong one show nothing.
    let tokens = &tokens[tokens.iter().position(|(_, is_wrong)| *is_wrong)?..];
    let wrong = || tokens.iter().filter(|(_, is_wrong)| *is_wrong).map(|(experts, _)| experts);
    let explains = |expert: &&Expert| {
        let users = tokens.iter().filter(|(experts, _)| experts.contains(expert));
        // A token that gives the expert little weight may stay within its bound.
        wrong().all(|experts| experts.contains(expert)) && 2 * wrong().count() > users.count()
    };
    let [&expert] = Vec::from_iter(tokens[0].0.iter().filter(explains))[..] else { return None };
    let others_are_right =
        tokens.iter().any(|(experts, _)| !experts.is_empty() && !experts.contains(&expert));
    let is_alone = wrong().all(|experts| experts.len() == 1);
    expert.index().filter(|_| is_alone || others_are_right && wrong().count() >= MIN_WRONG_TOKENS)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(tokens: &[(&[usize], bool)]) -> Option<usize> {
        let token = |(experts, is_wrong): &(&[usize], bool)| {
            (experts.iter().copied().map(Expert::Routed).collect(), *is_wrong)
        };
        suspect_expert(&Vec::from_iter(tokens.iter().map(token)))
    }

    #[test]
    fn an_expert_is_named_only_if_the_tokens_without_it_are_right() {
        let wrong: [(&[usize], bool); 3] = [(&[1, 2], true), (&[2, 3], true), (&[0, 2], true)];
        assert_eq!(named(&[&wrong[..], &[(&[0, 1], false)]].concat()), Some(2));
        assert_eq!(named(&wrong), None);
        assert_eq!(named(&[&wrong[..], &[(&[0, 1], true), (&[0, 3], false)]].concat()), None);
    }

    #[test]
    fn one_wrong_token_names_an_expert_only_if_the_rank_ran_no_other_for_it() {
        assert_eq!(named(&[(&[1, 2], true), (&[1, 3], false), (&[1, 0], false)]), None);
        assert_eq!(named(&[(&[0], false), (&[2], true), (&[], false)]), Some(2));
    }
}
