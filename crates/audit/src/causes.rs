//! Tests a stage's errors for named causes, to find a fault that is smaller than any one token's
//! rounding, and to explain one that the bounds have found.

use std::collections::BTreeSet;

use anyhow::Result;
use tpgate_base::ids::Op;
use tpgate_evidence::{
    Real,
    audit::{Compared, Comparison, Phase, Sample, Statistic},
    cause::{Cause, Scaled, Tested, explanation, likeliest},
    stage::Stage,
    statistic::{Along, Fit},
    tap::requests::{Pass, Request},
};

use crate::pass::{ByRank, PassAudit, phases};

/// A cause that needs another run of the block is tested on this many stretches of this many tokens.
const SPREAD: (usize, usize) = (16, 8);
/// A shorter phase would show too little to be worth testing for being the newest.
const MIN_NEWEST_ROWS: usize = 32;
/// A fault is explained by at least this many tokens from its start on, or by the second number if
/// it is too small to show in any one of them.
const EXPLAINING_ROWS: (usize, usize) = (32, 256);

#[derive(Clone, Copy, PartialEq)]
pub enum Causes {
    /// Those that can hide within the bounds.
    Small,
    All,
}

/// Fits some causes to the errors at some positions.
pub type Test<'a> = dyn Fn(&PassAudit, &[usize], Causes) -> Result<Vec<Tested>> + 'a;

/// The phases in which the causes that cost more runs of a block are sought. Such a cause is a
/// setting of the whole engine, so the longest and the newest of each kind stand for the others.
pub struct Probed(BTreeSet<(usize, Phase)>);

impl Probed {
    pub fn among(requests: &[&Request]) -> Self {
        let mut all = Vec::new();
        for request in requests {
            for pass in request.passes.iter().filter(|pass| pass.has_prefix()) {
                let row = pass.rows[pass.first_own];
                all.extend(
                    phases(request, pass).map(|(phase, positions)| (phase, positions.len(), row)),
                );
            }
        }
        let of_phase = |phase: Phase| {
            let own = all.iter().filter(move |it| it.0 == phase);
            let newest = own.clone().filter(|it| it.1 >= MIN_NEWEST_ROWS).max_by_key(|it| it.2);
            own.max().into_iter().chain(newest).map(move |it| (it.2, phase))
        };
        Self(
            [Phase::Prefill, Phase::Decode, Phase::AfterCacheHit]
                .into_iter()
                .flat_map(of_phase)
                .collect(),
        )
    }

    pub fn has(&self, pass: &Pass, phase: Phase) -> bool {
        self.0.contains(&(pass.rows[pass.first_own], phase))
    }
}

/// Some of the positions, in short stretches from the first to the last.
pub fn spread(positions: &[usize]) -> Vec<usize> {
    let (stretches, length) = SPREAD;
    if positions.len() <= stretches * length {
        return positions.to_vec();
    }
    let start = |stretch: usize| stretch * (positions.len() - length) / (stretches - 1);
    (0..stretches).flat_map(|it| &positions[start(it)..][..length]).copied().collect()
}

fn at<'a>(samples: &'a [Sample], positions: &'a [usize]) -> impl Iterator<Item = &'a Sample> {
    samples.iter().filter(|it| positions.binary_search(&it.position).is_ok())
}

impl PassAudit<'_> {
    /// Fits a cause that would give each token the factor that `direction` returns for it.
    pub fn fit_factors<'s>(
        &self,
        samples: impl Iterator<Item = &'s Sample>,
        direction: impl Fn(usize) -> f64,
    ) -> Fit {
        let along = |it: &Sample| Along {
            group: self.groups.by_input[it.position],
            error: f64::from(it.factor) * direction(it.position),
            direction: direction(it.position).powi(2),
            weight: 1.0,
        };
        Fit::of(&Vec::from_iter(samples.map(along)), self.auditor.threshold)
    }

    /// Tests for a factor on all of a rank's output.
    pub fn test_factor<'s>(
        &self,
        rank: usize,
        samples: impl Iterator<Item = &'s Sample>,
    ) -> Tested {
        let rounding = self.auditor.products(self.site).rounding;
        Tested::factor(Scaled::Output, rank, self.fit_factors(samples, |_| 1.0), rounding)
    }

    fn tested(
        &self,
        (stage, samples): (Stage, &ByRank<Sample>),
        positions: &[usize],
        causes: Causes,
        test: &Test,
    ) -> Result<Vec<Tested>> {
        let mut tested = test(self, positions, causes)?;
        // Attention's tokens share the rounding of its keys, which its own test allows for.
        let ranks = samples.iter().enumerate().filter(|_| stage != Stage::Heads);
        tested.extend(ranks.map(|(rank, own)| self.test_factor(rank, at(own, positions))));
        tested.iter().for_each(|it| tracing::trace!("{it:?}"));
        Ok(tested)
    }

    /// Fails the stage if a cause is significant although no bound is exceeded.
    pub fn seek_causes(
        &mut self,
        stage: Stage,
        samples: &ByRank<Sample>,
        test: &Test,
    ) -> Result<()> {
        for (phase, positions) in phases(self.request, self.pass) {
            if self
                .audit
                .breach
                .as_ref()
                .is_some_and(|it| (it.site, it.stage) <= (self.site, stage))
            {
                break;
            }
            let positions = Vec::from_iter(positions);
            let tested = self.tested((stage, samples), &positions, Causes::Small, test)?;
            let Some(found) = likeliest(&tested) else { continue };
            let comparison = Comparison {
                statistic: Statistic::Cause,
                phase,
                position: positions[0],
                last: positions[positions.len() - 1],
                value: Real(found.fit.size),
                bound: found.bound,
            };
            let mut ranks = vec![Compared::default(); samples.len()];
            for alike in tested.iter().filter(|it| found.is_shared_by(it)) {
                ranks[alike.rank] = Compared::of(comparison);
            }
            self.record(self.site, stage, &ranks, Some(found.cause));
        }
        Ok(())
    }

    /// Names the cause of the request's first fault, if that is at this stage and one fits.
    pub fn explain(&mut self, stage: Stage, samples: &ByRank<Sample>, test: &Test) -> Result<()> {
        let breach =
            self.audit.breach.as_ref().filter(|it| (it.site, it.stage) == (self.site, stage));
        let Some(breach) = breach.filter(|it| it.cause.is_none()) else { return Ok(()) };
        let (rank, Comparison { statistic, phase, position, last, .. }) =
            (breach.ranks[0].0, breach.comparison);
        let is_steady = matches!(statistic, Statistic::SteadyFactor(_));
        let end = (last + 1)
            .max(position + if is_steady { EXPLAINING_ROWS.1 } else { EXPLAINING_ROWS.0 });
        let own =
            phases(self.request, self.pass).find(|it| it.0 == phase && it.1.contains(&position));
        let Some((_, own)) = own else { return Ok(()) };
        let positions = Vec::from_iter(position..end.min(own.end));
        // Each expert sees only some of the tokens, and its test costs nothing.
        let positions = if self.site.op == Op::Moe { positions } else { spread(&positions) };

        let tested = self.tested((stage, samples), &positions, Causes::All, test)?;
        let sum = |of: fn(&Sample) -> f32| -> f64 {
            at(&samples[rank], &positions).map(|it| f64::from(of(it)).powi(2)).sum()
        };
        let cause = explanation(&tested, rank, sum(|it| it.error), sum(|it| it.noise));
        self.audit.breach.iter_mut().for_each(|breach| breach.cause = cause);
        Ok(())
    }
}

/// The expert that a cause is about.
pub fn expert_of(cause: Option<Cause>) -> Option<usize> {
    if let Some(Cause::Factor(Scaled::Expert(expert), _)) = cause { Some(expert) } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spread_has_both_ends_and_no_position_twice() {
        for count in [1, 128, 129, 135, 8000] {
            let some = spread(&Vec::from_iter(5..5 + count));
            assert_eq!((some.len(), some[0], some[some.len() - 1]), (count.min(128), 5, 4 + count));
            assert!(some.is_sorted_by(|a, b| a < b));
        }
    }
}
