//! Pools the latest tokens of many requests, to find a factor that none of them is long enough to
//! show.

use std::collections::{BTreeMap, VecDeque};

use tpgate_base::{
    digest::Digest,
    ids::{Site, TokenId},
};
use tpgate_evidence::measurement::{Measurement, Phase, Reading, Stage};

use super::{Token, ViewPlan, lean, on_ranks};
use crate::{series::Series, tested::likeliest};

/// The latest tokens of a phase are tested in windows of these lengths. The shorter finds a fault
/// soon after it starts, and the longer finds a smaller one.
const WINDOWS: [usize; 2] = [256, 1024];

/// A pass's tokens at one view, with the position of the first.
pub type ToPool = (usize, Vec<Token>);

/// The tokens of each view and phase, each with its group, oldest first. Those of requests with an
/// adapter have more directions, so the key has the number of those too.
#[derive(Default)]
pub struct Pools(BTreeMap<(Site, Phase, usize), VecDeque<(usize, Token)>>);

impl Pools {
    /// Adds a pass that has no fault of its own. Returns the measurements of a factor that now
    /// shows, and then starts afresh, so that later requests fail only on new evidence.
    pub(crate) fn add(
        &mut self,
        series: &Series,
        plans: &[ViewPlan],
        views: &[ToPool],
        tokens: &[TokenId],
    ) -> Vec<Measurement> {
        // Requests may share a prefix, whose rows are then rounded alike.
        let group = |at: usize| {
            Digest(tokens[at.saturating_sub(1)].0.into()).then(tokens[at].0.into()).0 as usize
        };
        for (plan, (first, own)) in plans.iter().zip(views) {
            for (phase, at) in series.phases_at(*first) {
                let pool = self.0.entry((plan.site, phase, plan.directions.len())).or_default();
                pool.extend(at.clone().map(|at| (group(at), own[at - first].clone())));
                pool.drain(..pool.len().saturating_sub(WINDOWS[1]));
                let mut lengths = WINDOWS.map(|it| it.min(pool.len())).to_vec();
                lengths.dedup();
                for length in lengths.into_iter().filter(|it| *it > at.len()) {
                    let latest = pool.range(pool.len() - length..).map(|(group, it)| (*group, it));
                    let tested = series.test_directions(&plan.directions, latest);
                    let Some(found) = likeliest(&tested) else { continue };
                    let (direction, reading) =
                        (&plan.directions[found.rank], lean(found, phase, &at));
                    let readings = vec![Reading { count: length as f32, ..reading }];
                    let own = direction.measured(at.len(), readings, Some(found.cause));
                    self.0.retain(|key, _| key.1 != phase);
                    let stage =
                        if own.stage == Stage::Downstream { Stage::Pooled } else { own.stage };
                    return on_ranks(&direction.ranks, Measurement { stage, ..own }).collect();
                }
            }
        }
        Vec::new()
    }
}
