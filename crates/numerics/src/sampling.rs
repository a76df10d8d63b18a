//! Picking a token on the host, with the filters in transformers' order.

use serde::{Deserialize, Serialize};
use tpgate_base::ids::TokenId;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    pub temperature: f32,
    /// 0 keeps every token.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
}

/// Where a token stands among the others, found by counting and not by the sampler's own sort.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Standing {
    /// Tokens with a larger logit.
    pub above: usize,
    /// Their share of the probability that top-k leaves.
    pub mass_above: f32,
    /// This token's probability over the likeliest one's.
    pub relative: f32,
}

impl Sampling {
    /// The smallest logit that top-k keeps, and the largest of all.
    fn span(&self, logits: &[f32]) -> (f32, f32) {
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
        let ((floor, largest), own) = (self.span(logits), logits[token.index()]);
        let mass = |keep: &dyn Fn(f32) -> bool| -> f64 {
            logits.iter().filter(|&&l| keep(l)).map(|&l| self.weight(l, largest)).sum()
        };
        Standing {
            above: logits.iter().filter(|&&logit| logit > own).count(),
            mass_above: (mass(&|logit| logit > own) / mass(&|logit| logit >= floor)) as f32,
            relative: self.weight(own, largest) as f32,
        }
    }

    fn draw(&self, logits: &[f32], draw: f32) -> Option<usize> {
        let (mut floor, largest) = self.span(logits);
        let weight = |logit: f32| self.weight(logit, largest);
        if self.top_p < 1.0 {
            let mut kept: Vec<f32> = logits.iter().copied().filter(|&l| l >= floor).collect();
            kept.sort_unstable_by(|a, b| b.total_cmp(a));
            let mut room = f64::from(self.top_p) * kept.iter().map(|&l| weight(l)).sum::<f64>();
            let last = kept.into_iter().find(|&logit| {
                room -= weight(logit);
                room <= 0.0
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

/// The first of the largest logits.
fn argmax(logits: &[f32]) -> TokenId {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    TokenId(logits.iter().position(|&logit| logit == largest).unwrap_or(0) as u32)
}

pub fn pick(logits: &[f32], sampling: Option<&Sampling>, draw: f32) -> TokenId {
    let drawn = sampling.and_then(|sampling| sampling.draw(logits, draw));
    drawn.map_or_else(|| argmax(logits), |index| TokenId(index as u32))
}
