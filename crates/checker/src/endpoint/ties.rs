//! Has the perturbed runs choose other experts wherever a server may have.
//!
//! Another expert moves a token's logits far more than rounding does. Chance alone would show that
//! for only some of the near ties, so of each pair of runs, exactly one takes the other choice.

use anyhow::Result;
use tpgate_base::digest::Digest;
use tpgate_kernels::{Kernels, Tensor};

use crate::reference::blocks::{Chosen, Experts, near_choices};

/// The pairs of runs take turns among this many of a token's nearest other choices.
const TRIED: usize = 3;

/// Nothing moves this reference towards the engine, as a cache does, so its ties are this much wider.
const WIDER: f32 = 2.0;

/// The reference's routing of one chunk.
#[derive(Default)]
pub struct Routing {
    pub chosen: Option<Chosen>,
    /// For each row, the other choices that nearly tie.
    pub near: Vec<Chosen>,
}

fn other_choice(near: &Chosen, seed: u64, token: Digest) -> Option<&Vec<usize>> {
    let (pair, count) = (seed / 2, near.len().clamp(1, TRIED));
    near.get(pair as usize % count).filter(|_| (token.then(pair).0 ^ seed) & 1 == 0)
}

impl Routing {
    pub fn of_reference(k: &dyn Kernels, experts: &Experts, x: &Tensor, tie: f32) -> Result<Self> {
        let logits = experts.logits(k, x)?;
        let chosen = Vec::from_iter(logits.iter().map(|it| it.top(experts.router.top_k)));
        let near = logits
            .iter()
            .zip(&chosen)
            .map(|(it, own)| near_choices(it, WIDER * tie, own))
            .collect();
        Ok(Self { chosen: Some(chosen), near })
    }

    /// The choices of the perturbed run with this `seed`. `place` differs between blocks and chunks.
    pub fn of_run(
        &self,
        k: &dyn Kernels,
        experts: &Experts,
        x: &Tensor,
        (seed, place): (u64, Digest),
    ) -> Result<Chosen> {
        let logits = experts.logits(k, x)?;
        let of_row = |(row, near): (usize, &Chosen)| {
            let other = other_choice(near, seed, place.then(row as u64));
            other.cloned().unwrap_or_else(|| logits[row].top(experts.router.top_k))
        };
        Ok(self.near.iter().enumerate().map(of_row).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_run_of_each_pair_takes_another_choice_and_the_pairs_take_turns() {
        let near = vec![vec![1], vec![2]];
        for token in (0..20).map(Digest) {
            let taken =
                (0..6).filter_map(|seed| Some((seed / 2, other_choice(&near, seed, token)?[0])));
            assert_eq!(Vec::from_iter(taken), [(0, 1), (1, 2), (2, 1)]);
            assert_eq!(other_choice(&Vec::new(), 0, token), None);
        }
    }
}
