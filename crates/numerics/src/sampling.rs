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

/// How likely a token is compared with the others, which shows whether the filters allow it. It is
/// found by counting, so that it does not depend on the sampler's own sort.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Standing {
    /// The number of tokens with a larger logit.
    pub above: usize,
    /// The total probability of those tokens, as a fraction of the probability that top-k keeps.
    pub mass_above: f32,
    /// This token's probability divided by that of the likeliest token.
    pub relative: f32,
}

impl Sampling {
    /// Returns the smallest logit that top-k keeps, and the largest logit.
    fn top_k_bounds(&self, logits: &[f32]) -> (f32, f32) {
        let largest = logits[argmax(logits).index()];
        if self.top_k == 0 || self.top_k >= logits.len() {
            return (f32::NEG_INFINITY, largest);
        }
        (*logits.to_vec().select_nth_unstable_by(self.top_k - 1, |a, b| b.total_cmp(a)).1, largest)
    }

    fn weight(&self, logit: f32, largest: f32) -> f64 {
        f64::from((logit - largest) / self.temperature).exp()
    }

    pub fn standing(&self, logits: &[f32], token: TokenId) -> Standing {
        let ((floor, largest), token_logit) = (self.top_k_bounds(logits), logits[token.index()]);
        let mass = |keep: &dyn Fn(f32) -> bool| -> f64 {
            logits.iter().filter(|&&l| keep(l)).map(|&l| self.weight(l, largest)).sum()
        };
        Standing {
            above: logits.iter().filter(|&&logit| logit > token_logit).count(),
            mass_above: (mass(&|logit| logit > token_logit) / mass(&|logit| logit >= floor)) as f32,
            relative: self.weight(token_logit, largest) as f32,
        }
    }

    fn sample(&self, logits: &[f32], draw: f32) -> Option<usize> {
        let (mut floor, largest) = self.top_k_bounds(logits);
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

/// The token with the largest logit. A tie goes to the lowest id.
fn argmax(logits: &[f32]) -> TokenId {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    TokenId(logits.iter().position(|&logit| logit == largest).unwrap_or(0) as u32)
}

/// Samples a token using `draw`, a random number in `[0, 1)`. Without `sampling`, it is greedy.
pub fn pick(logits: &[f32], sampling: Option<&Sampling>, draw: f32) -> TokenId {
    let drawn = sampling.and_then(|sampling| sampling.sample(logits, draw));
    drawn.map_or_else(|| argmax(logits), |index| TokenId(index as u32))
}
