//! Puts every failure of a finished fleet down to something.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    analysis::Analysis,
    cause::{Cause, Slot},
};

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Conclusion {
    Proven(Cause),
    /// The cause is one of these, and the fleet lacked the partners or the rounds to tell which.
    OneOf(Vec<Cause>),
    /// These devices failed, and passed at other times in the same company or in any.
    Intermittent(Vec<Slot>),
    /// With the ranks that the failure follows, if it follows any.
    Software(Vec<usize>),
    /// The fleet ended before it could look for the cause.
    Unsettled,
}

impl Conclusion {
    /// The causes whose hosts and devices are suspects.
    pub fn causes(&self) -> Vec<Cause> {
        match self {
            Self::Proven(cause) => vec![*cause],
            Self::OneOf(causes) => causes.clone(),
            Self::Intermittent(slots) => slots.iter().copied().map(Cause::Device).collect(),
            Self::Software(_) | Self::Unsettled => Vec::new(),
        }
    }
}

/// Like [`conclude`], for a fleet that was cut short. What it had not proven is left open.
pub fn conclude_early(analysis: &Analysis) -> Vec<(Conclusion, Vec<usize>)> {
    let (mut settled, open): (Vec<_>, Vec<_>) =
        conclude(analysis).into_iter().partition(|it| matches!(it.0, Conclusion::Proven(_)));
    let open = BTreeSet::from_iter(open.into_iter().flat_map(|(_, failures)| failures));
    settled.extend((!open.is_empty()).then(|| (Conclusion::Unsettled, Vec::from_iter(open))));
    settled
}

/// Each conclusion comes with the failures that it explains.
pub fn conclude(analysis: &Analysis) -> Vec<(Conclusion, Vec<usize>)> {
    let Analysis { trials, possible, proven, open, intermittent, .. } = analysis;
    let mut all =
        Vec::from_iter(proven.iter().map(|it| (Conclusion::Proven(*it), possible[it].clone())));
    all.extend(
        intermittent.iter().map(|(slot, own)| (Conclusion::Intermittent(vec![*slot]), own.clone())),
    );
    if analysis.is_software() {
        let ranks = analysis.followed_ranks().unwrap_or_default().to_vec();
        all.push((Conclusion::Software(ranks), open.keys().copied().collect()));
        return all;
    }
    let mut unproven = BTreeMap::<Conclusion, Vec<usize>>::new();
    for (&at, causes) in open {
        let trial = &trials[at];
        let conclusion = if causes.is_empty() {
            let is_named = |slot: &&Slot| trial.blamed.is_empty() || trial.blames(**slot);
            let named = BTreeSet::from_iter(trial.slots.iter().filter(is_named));
            Conclusion::Intermittent(named.into_iter().copied().collect())
        } else {
            // A cause that is all that is left for some failure explains its other failures too.
            let left =
                Vec::from_iter(causes.iter().copied().filter(|it| analysis.isolating(*it) > 0));
            Conclusion::OneOf(if left.is_empty() { causes.clone() } else { left })
        };
        unproven.entry(conclusion).or_default().push(at);
    }
    all.extend(unproven);
    all
}
