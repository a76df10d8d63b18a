//! Chooses a token's experts, and their weights, from the router's logits.

use serde::{Deserialize, Serialize};
use tpgate_base::{digest::Digest, ids::Expert};

/// The experts that one token goes to, in ascending order, each with the weight of its output.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Route {
    pub position: usize,
    pub experts: Vec<(Expert, f32)>,
}

impl Route {
    /// The experts that the router chose, which leaves out the shared one.
    pub fn chosen(&self) -> Vec<usize> {
        self.experts.iter().filter_map(|(expert, _)| expert.index()).collect()
    }

    pub fn has(&self, wanted: Expert) -> bool {
        self.experts.iter().any(|(expert, _)| *expert == wanted)
    }

    /// The part of the route whose experts `keep` accepts.
    pub fn only(&self, keep: impl Fn(Expert) -> bool) -> Route {
        let experts = self.experts.iter().copied().filter(|(expert, _)| keep(*expert));
        Route { position: self.position, experts: experts.collect() }
    }

    pub fn digest(&self) -> Digest {
        self.experts.iter().fold(Digest(self.position as u64), |digest, (expert, weight)| {
            digest
                .then(expert.index().map_or(u64::MAX, |it| it as u64))
                .then(weight.to_bits().into())
        })
    }
}

/// One token's logit for each expert, and for the gate of the shared expert if there is one.
#[derive(Clone, Debug)]
pub struct RouterLogits {
    pub routed: Vec<f32>,
    pub shared: Option<f32>,
}

/// The closest call in a choice of experts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Margin {
    /// The chosen expert with the smallest logit.
    pub chosen: usize,
    /// The expert with the largest logit among the others.
    pub passed_over: usize,
    /// How far the second's logit is above the first's, as a fraction of the largest logit's size.
    /// It is 0 or less if the choice is the best one.
    pub gap: f32,
}

impl RouterLogits {
    /// All experts, from the largest logit to the smallest. Equal logits stay in order.
    pub fn ranking(&self) -> Vec<usize> {
        let mut experts: Vec<usize> = (0..self.routed.len()).collect();
        experts.sort_by(|&a, &b| self.routed[b].total_cmp(&self.routed[a]));
        experts
    }

    pub fn top(&self, count: usize) -> Vec<usize> {
        let mut experts = self.ranking();
        experts.truncate(count);
        experts.sort();
        experts
    }

    /// There is none if all experts were chosen, or none.
    pub fn margin(&self, chosen: &[usize]) -> Option<Margin> {
        let by_logit = |a: &usize, b: &usize| self.routed[*a].total_cmp(&self.routed[*b]);
        let all = 0..self.routed.len();
        let passed_over = all.clone().filter(|it| !chosen.contains(it)).max_by(by_logit)?;
        let chosen = all.filter(|it| chosen.contains(it)).min_by(by_logit)?;
        let size = self.routed.iter().fold(f32::MIN_POSITIVE, |size, logit| size.max(logit.abs()));
        let gap = (self.routed[passed_over] - self.routed[chosen]) / size;
        Some(Margin { chosen, passed_over, gap })
    }

    /// The route to the `chosen` experts. Their weights are a softmax over those experts alone if
    /// `renormalise` is set, and otherwise over all. It is computed in f64, so that the weights do
    /// not depend on the host's maths library.
    pub fn route(&self, position: usize, chosen: &[usize], renormalise: bool) -> Route {
        let largest = f64::from(crate::sampling::largest(&self.routed));
        let odds = |expert: usize| (f64::from(self.routed[expert]) - largest).exp();
        let total: f64 = match renormalise {
            true => chosen.iter().copied().map(odds).sum(),
            false => (0..self.routed.len()).map(odds).sum(),
        };
        let routed = chosen.iter().map(|&it| (Expert::Routed(it), (odds(it) / total) as f32));
        let sigmoid = |logit: f32| (1.0 / (1.0 + (-f64::from(logit)).exp())) as f32;
        let shared = self.shared.map(|logit| (Expert::Shared, sigmoid(logit)));
        Route { position, experts: routed.chain(shared).collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_weights_are_a_softmax_over_the_chosen_experts_or_over_all() {
        let routed = [1.0f32, 4.0, 1.0, 2.0].map(f32::ln).to_vec();
        let logits = RouterLogits { routed, shared: Some(0.0) };
        assert_eq!((logits.top(2), logits.top(3)), (vec![1, 3], vec![0, 1, 3]));
        for (renormalise, expected) in
            [(true, [4.0 / 6.0, 2.0 / 6.0, 0.5]), (false, [0.5, 0.25, 0.5])]
        {
            let weights = logits.route(0, &[1, 3], renormalise).experts;
            assert!(weights.iter().zip(expected).all(|(got, it)| (got.1 - it).abs() < 1e-6));
            assert_eq!(weights[2].0, Expert::Shared);
        }
    }

    #[test]
    fn a_margin_is_positive_only_for_a_choice_that_is_not_the_best() {
        let logits = RouterLogits { routed: vec![-8.0, 3.0, 1.0, 2.0], shared: None };
        assert_eq!(logits.margin(&[1, 3]), Some(Margin { chosen: 3, passed_over: 2, gap: -0.125 }));
        assert_eq!(logits.margin(&[1, 2]), Some(Margin { chosen: 2, passed_over: 3, gap: 0.125 }));
        assert_eq!(logits.margin(&[0, 1, 2, 3]), None);
    }
}
