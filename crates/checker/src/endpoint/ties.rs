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
        let (pair, logits) = (seed / 2, experts.logits(k, x)?);
        let of_row = |(row, near): (usize, &Chosen)| {
            let is_taken = (place.then(pair).then(row as u64).0 ^ seed) & 1 == 0;
            let other = near.get(pair as usize % near.len().clamp(1, TRIED)).filter(|_| is_taken);
            other.cloned().unwrap_or_else(|| logits[row].top(experts.router.top_k))
        };
        Ok(self.near.iter().enumerate().map(of_row).collect())
    }
}
