//! Chooses a token's experts, and their weights, from the router's logits.

use std::sync::Arc;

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
    pub groups: Option<Arc<Groups>>,
}

/// How a grouped router chooses. An expert's score is the sigmoid of its logit plus its bias, and a
/// group's is the sum of its two best. The experts are chosen within the best groups.
#[derive(Debug)]
pub struct Groups {
    pub count: usize,
    pub chosen: usize,
    pub bias: Vec<f32>,
    /// It multiplies the weights, which are the sigmoids without the bias.
    pub factor: f32,
}

/// How many experts on each side of the last one chosen may be exchanged in a tie.
const MAX_TIED: usize = 6;

fn sigmoid(logit: f32) -> f64 {
    1.0 / (1.0 + (-f64::from(logit)).exp())
}

/// The indices from the largest score to the smallest. Equal scores stay in order.
fn ranking(scores: &[f32], among: impl Iterator<Item = usize>) -> Vec<usize> {
    let mut all = Vec::from_iter(among);
    all.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    all
}

/// The closest call between what is chosen and the rest. Its gap is in the scores' own units.
fn closest(
    scores: &[f32],
    among: impl Iterator<Item = usize> + Clone,
    chosen: &[usize],
) -> Option<Margin> {
    let by_score = |a: &usize, b: &usize| scores[*a].total_cmp(&scores[*b]);
    let passed_over = among.clone().filter(|it| !chosen.contains(it)).max_by(by_score)?;
    let chosen = among.filter(|it| chosen.contains(it)).min_by(by_score)?;
    Some(Margin { chosen, passed_over, gap: scores[passed_over] - scores[chosen] })
}

/// What one token's choice depends on. A router without groups has one.
struct Scores {
    experts: Vec<f32>,
    /// Half of each group's score, which moves no more than an expert's does.
    groups: Vec<f32>,
    chosen_groups: usize,
    /// How far a score moves at most, if its logit moves by the size of the largest.
    unit: f32,
}

impl Scores {
    fn members(&self, groups: &[usize]) -> impl Iterator<Item = usize> + Clone {
        let size = self.experts.len() / self.groups.len();
        groups.iter().flat_map(move |it| it * size..(it + 1) * size)
    }

    fn top(&self, groups: &[usize], count: usize) -> Vec<usize> {
        let mut experts = ranking(&self.experts, self.members(groups));
        experts.truncate(count);
        experts.sort();
        experts
    }

    /// The best groups that have these experts, and then the sets that differ from it in one group.
    fn group_sets(&self, experts: &[usize]) -> Vec<Vec<usize>> {
        let is_needed = |group: &usize| self.members(&[*group]).any(|it| experts.contains(&it));
        let (needed, others): (Vec<_>, Vec<_>) =
            ranking(&self.groups, 0..self.groups.len()).into_iter().partition(is_needed);
        let (added, left) = others.split_at(self.chosen_groups.saturating_sub(needed.len()));
        let mut sets = vec![[&needed, added].concat()];
        for (at, other) in
            (needed.len()..sets[0].len()).flat_map(|at| left.iter().map(move |it| (at, it)))
        {
            let mut set = sets[0].clone();
            set[at] = *other;
            sets.push(set);
        }
        sets.iter_mut().for_each(|it| it.sort());
        sets
    }

    /// The groups in which a choice is nearest to the best, and its margin there.
    fn fit(&self, chosen: &[usize]) -> (Vec<usize>, Option<Margin>) {
        let margin = |set: &[usize]| {
            let of_groups = closest(&self.groups, 0..self.groups.len(), set).map(|it| {
                let [chosen, passed_over] =
                    [it.chosen, it.passed_over].map(|it| self.top(&[it], 1)[0]);
                Margin { chosen, passed_over, ..it }
            });
            let both =
                closest(&self.experts, self.members(set), chosen).into_iter().chain(of_groups);
            let worse = both.max_by(|a, b| a.gap.total_cmp(&b.gap)).filter(|_| !chosen.is_empty());
            // No tie allows experts from too many groups.
            let gap =
                |it: f32| if set.len() > self.chosen_groups { f32::MAX } else { it / self.unit };
            worse.map(|it| Margin { gap: gap(it.gap), ..it })
        };
        let gap = |it: &Option<Margin>| it.map_or(f32::MIN, |it| it.gap);
        let all = self.group_sets(chosen).into_iter().map(|set| (margin(&set), set));
        all.min_by(|a, b| gap(&a.0).total_cmp(&gap(&b.0)))
            .map(|(margin, set)| (set, margin))
            .unwrap_or_default()
    }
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
    pub fn plain(routed: Vec<f32>) -> Self {
        Self { routed, shared: None, groups: None }
    }

    fn scores(&self) -> Scores {
        let unit = self.routed.iter().fold(f32::MIN_POSITIVE, |size, logit| size.max(logit.abs()));
        let Some(rule) = &self.groups else {
            return Scores {
                experts: self.routed.clone(),
                groups: vec![0.0],
                chosen_groups: 1,
                unit,
            };
        };
        let experts = Vec::from_iter(
            self.routed.iter().zip(&rule.bias).map(|(it, bias)| sigmoid(*it) as f32 + bias),
        );
        let of_group = |own: &[f32]| {
            ranking(own, 0..own.len()).iter().take(2).map(|it| own[*it]).sum::<f32>() / 2.0
        };
        let groups = experts.chunks(experts.len() / rule.count).map(of_group).collect();
        // The sigmoid's slope is at most a quarter.
        Scores { experts, groups, chosen_groups: rule.chosen, unit: unit / 4.0 }
    }

    pub fn top(&self, count: usize) -> Vec<usize> {
        let scores = self.scores();
        scores.top(&scores.group_sets(&[])[0], count)
    }

    /// There is none if all experts were chosen, or none.
    pub fn margin(&self, chosen: &[usize]) -> Option<Margin> {
        self.scores().fit(chosen).1
    }

    /// The choices that differ from `chosen` in one expert or one group, and whose gap is within `bound`.
    pub fn tied_choices(&self, bound: f32, chosen: &[usize]) -> Vec<Vec<usize>> {
        let (scores, count) = (self.scores(), chosen.len());
        let ranking = ranking(&scores.experts, scores.members(&scores.fit(chosen).0));
        let is_allowed =
            |choice: &Vec<usize>| scores.fit(choice).1.is_some_and(|it| it.gap <= bound);
        let near = &ranking[count.saturating_sub(MAX_TIED)..ranking.len().min(count + MAX_TIED)];
        let (inside, outside): (Vec<usize>, Vec<usize>) =
            near.iter().partition(|it| chosen.contains(it));
        let mut choices = Vec::new();
        // The likeliest exchanges come first, so each search can stop at the first that is ruled out.
        for dropped in inside.iter().rev() {
            let with = |added: &usize| {
                let mut choice = Vec::from_iter(
                    chosen.iter().map(|it| if it == dropped { *added } else { *it }),
                );
                choice.sort();
                choice
            };
            choices.extend(outside.iter().map(with).take_while(is_allowed));
        }
        for set in scores.group_sets(&[]).iter().filter(|_| scores.groups.len() > 1) {
            let is_near = closest(&scores.groups, 0..scores.groups.len(), set)
                .is_some_and(|it| it.gap <= bound * scores.unit);
            let choice = is_near.then(|| scores.top(set, count));
            choices.extend(choice.filter(|it| it != chosen && !choices.contains(it)));
        }
        choices
    }

    /// The route to the `chosen` experts. Their weights are a softmax over all experts or their
    /// sigmoids, and are scaled to add up to 1 if `renormalise` is set. It is computed in f64, so that
    /// the weights do not depend on the host's maths library.
    pub fn route(&self, position: usize, chosen: &[usize], renormalise: bool) -> Route {
        let largest = f64::from(crate::sampling::largest(&self.routed));
        let odds = |expert: usize| match self.groups {
            Some(_) => sigmoid(self.routed[expert]),
            None => (f64::from(self.routed[expert]) - largest).exp(),
        };
        let total: f64 = match (renormalise, &self.groups) {
            (true, _) => chosen.iter().copied().map(odds).sum::<f64>() + 1e-20,
            (false, Some(_)) => 1.0,
            (false, None) => (0..self.routed.len()).map(odds).sum(),
        };
        let factor = f64::from(self.groups.as_ref().map_or(1.0, |it| it.factor));
        let routed =
            chosen.iter().map(|&it| (Expert::Routed(it), (odds(it) / total * factor) as f32));
        let shared = self.shared.map(|logit| (Expert::Shared, sigmoid(logit) as f32));
        Route { position, experts: routed.chain(shared).collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_weights_are_a_softmax_over_the_chosen_experts_or_over_all() {
        let routed = [1.0f32, 4.0, 1.0, 2.0].map(f32::ln).to_vec();
        let logits = RouterLogits { shared: Some(0.0), ..RouterLogits::plain(routed) };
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
    fn a_grouped_router_passes_over_the_best_expert_unless_its_group_ties() {
        let bias = vec![0.9, 0.0, 0.5, 0.41, 0.2, 0.1];
        let groups = Some(Groups { count: 3, chosen: 1, bias, factor: 3.0 }.into());
        let logits = RouterLogits { groups, ..RouterLogits::plain(vec![4.0; 6]) };
        assert_eq!(logits.top(2), [2, 3]);
        let gap = |chosen: &[usize]| logits.margin(chosen).unwrap().gap;
        assert!(gap(&[2, 3]) < 0.0 && (gap(&[0, 1]) - 0.005).abs() < 1e-6 && gap(&[0, 2]) > 1e9);
        assert_eq!(logits.tied_choices(0.01, &[2, 3]), [[0, 1]]);
        assert!(logits.tied_choices(0.001, &[2, 3]).is_empty());
        assert_eq!(logits.route(0, &[2, 3], true).experts[1], (Expert::Routed(3), 1.5));
    }

    #[test]
    fn a_margin_is_positive_only_for_a_choice_that_is_not_the_best() {
        let logits = RouterLogits::plain(vec![-8.0, 3.0, 1.0, 2.0]);
        assert_eq!(logits.margin(&[1, 3]), Some(Margin { chosen: 3, passed_over: 2, gap: -0.125 }));
        assert_eq!(logits.margin(&[1, 2]), Some(Margin { chosen: 2, passed_over: 3, gap: 0.125 }));
        assert_eq!(logits.margin(&[0, 1, 2, 3]), None);
    }
}
