//! Samples a token on the host. Temperature, top-k, top-p and min-p are applied in the same order
//! as in transformers.

use serde::{Deserialize, Serialize};
use tpgate_base::ids::TokenId;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    pub temperature: f32,
    /// How many of the likeliest tokens to keep. Zero keeps every token.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
}

impl Sampling {
    pub(crate) fn weight(&self, logit: f32, largest: f32) -> f64 {
        f64::from((logit - largest) / self.temperature).exp()
    }

    fn sample(&self, logits: &[f32], draw: f32) -> Option<usize> {
        let (mut floor, largest) = (nth_largest(logits, self.top_k), largest(logits));
        let weight = |logit: f32| self.weight(logit, largest);
        if self.top_p < 1.0 {
            let mut kept: Vec<f32> = logits.iter().copied().filter(|&l| l >= floor).collect();
            kept.sort_unstable_by(|a, b| b.total_cmp(a));
            let mut mass_left =
                f64::from(self.top_p) * kept.iter().map(|&l| weight(l)).sum::<f64>();
            let last = kept.into_iter().find(|&logit| {
                mass_left -= weight(logit);
                mass_left <= 0.0
            });
            floor = last.unwrap_or(floor);
        }
        let allowed = |&logit: &f32| match weight(logit) {
            weight if logit >= floor && weight >= f64::from(self.min_p) => weight,
            _ => 0.0,
        };
        let weights: Vec<f64> = logits.iter().map(allowed).collect();
        let mut left = f64::from(draw) * weights.iter().sum::<f64>();
        weights.iter().position(|weight| {
            left -= weight;
            left < 0.0
        })
    }
}

pub(crate) fn largest(logits: &[f32]) -> f32 {
    logits.iter().copied().fold(f32::NEG_INFINITY, f32::max)
}

/// Counts from 1. It is minus infinity if `n` is 0 or there are fewer logits.
pub(crate) fn nth_largest(logits: &[f32], n: usize) -> f32 {
    if n == 0 || n > logits.len() {
        return f32::NEG_INFINITY;
    }
    *logits.to_vec().select_nth_unstable_by(n - 1, |a, b| b.total_cmp(a)).1
}

/// The token with the largest logit. A tie goes to the lowest id.
pub fn argmax(logits: &[f32]) -> TokenId {
    let largest = largest(logits);
    TokenId(logits.iter().position(|&logit| logit == largest).unwrap_or(0) as u32)
}

/// Samples a token using `draw`, a random number in `[0, 1)`. Without `sampling`, it is greedy.
pub fn pick(logits: &[f32], sampling: Option<&Sampling>, draw: f32) -> TokenId {
    let drawn = sampling.and_then(|sampling| sampling.sample(logits, draw));
    drawn.map_or_else(|| argmax(logits), |index| TokenId(index as u32))
}
