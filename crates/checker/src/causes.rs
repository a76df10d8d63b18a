//! Measures a stage on every rank, and tests its errors for named causes. That finds a fault that
//! is smaller than any one token's rounding, and explains one that the bounds have found.

use anyhow::Result;
use tpgate_base::ids::{Expert, Op};
use tpgate_evidence::{
    cause::{Cause, Scaled},
    measurement::{Measurement, Reading, Stage, Statistic},
    statistic::{Along, Fit},
};

use crate::{
    sample::{Sample, Samples},
    series::Series,
    tested::{Tested, explanation, likeliest, suspect_expert},
};

/// A cause that needs another run of the block is tested on this many stretches of this many
/// tokens.
const SPREAD: (usize, usize) = (16, 8);
/// A fault is explained by at least this many tokens from its start on, or by the second number if
/// it is too small to show in any one of them.
const EXPLAINING_ROWS: (usize, usize) = (32, 256);

#[derive(Clone, Copy, PartialEq)]
pub enum Causes {
    /// Those that can hide within the bounds.
    Small,
    All,
}

/// Fits some causes to the errors at some positions. A factor on all of a rank's output is not
/// among them, since the samples alone show that.
pub type Test<'a> = dyn Fn(&[usize], Causes) -> Result<Vec<Tested>> + 'a;

/// The test of a stage that can have no other cause.
pub fn no_other_cause(_: &[usize], _: Causes) -> Result<Vec<Tested>> {
    Ok(Vec::new())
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

impl Series {
    /// Fits a cause that would give each token the factor that `direction` returns for it.
    pub fn fit_factors<'s>(
        &self,
        samples: impl Iterator<Item = &'s Sample>,
        direction: impl Fn(usize) -> f64,
    ) -> Fit {
        let along = |it: &Sample| {
            let (group, direction) = (self.groups.by_input(it.position), direction(it.position));
            Along::new(group, f64::from(it.factor) * direction, direction.powi(2))
        };
        Fit::of(&Vec::from_iter(samples.map(along)), self.threshold)
    }

    fn test_factor<'s>(&self, rank: usize, samples: impl Iterator<Item = &'s Sample>) -> Tested {
        Tested::factor(Scaled::Output, rank, self.fit_factors(samples, |_| 1.0), self.rounding.size)
    }

    /// Measures each rank's samples, which have their noise. Causes are sought only if `test` is
    /// given, which it need not be once an earlier stage has failed.
    pub fn check(
        &self,
        stage: Stage,
        ranks: &Samples,
        test: Option<&Test>,
    ) -> Result<Vec<Measurement>> {
        let of_rank = |(rank, samples): (usize, &Vec<Sample>)| {
            let smallest_fault = match stage {
                Stage::PartialBits => Some(0.0),
                Stage::Projection => self.least(samples, |it| self.smallest_factor(stage, it)),
                // Such a factor would have the yardstick measured, so only the test by scatter is
                // sure.
                Stage::Partial => self.least(samples, |it| {
                    let tested = self.test_factor(rank, it.iter());
                    tested.bound + tested.fit.size.abs()
                }),
                _ => None,
            };
            Measurement { smallest_fault, ..self.measure(stage, rank, samples) }
        };
        let mut measured = Vec::from_iter(ranks.iter().enumerate().map(of_rank));
        let Some(test) = test else { return Ok(measured) };
        let test = |positions: &[usize], causes| {
            let mut tested = test(positions, causes)?;
            // Attention's tokens share the rounding of its keys, which its own test allows for.
            let ranks = ranks.iter().enumerate().filter(|_| stage != Stage::Heads);
            tested.extend(ranks.map(|(rank, own)| self.test_factor(rank, at(own, positions))));
            tested.iter().for_each(|it| tracing::trace!("{it:?}"));
            Ok(tested)
        };
        let breaches = measured.iter().filter_map(|it| Some((it.breach(self.threshold)?, it.rank)));
        match breaches.min_by_key(|(breach, _)| breach.reading.position) {
            Some((first, rank)) => {
                let cause = self.explain(first.reading, rank.0, &ranks[rank.0], &test)?;
                let wrong = measured.iter_mut().filter(|it| it.breach(self.threshold).is_some());
                wrong.for_each(|it| it.cause = cause);
            }
            None if matches!(stage, Stage::Heads | Stage::Partial) => {
                self.seek(&mut measured, &test)?
            }
            None => {}
        }
        Ok(measured)
    }

    /// Adds a reading for a cause that is significant although no bound is exceeded.
    fn seek(&self, measured: &mut [Measurement], test: &Test) -> Result<()> {
        for (phase, positions) in self.phases.iter().cloned() {
            let tested = test(&Vec::from_iter(positions.clone()), Causes::Small)?;
            let Some(found) = likeliest(&tested) else { continue };
            let first =
                Reading::of_token(Statistic::Cause, positions.start, found.fit.size, found.bound);
            let reading = Reading { phase, last: positions.end - 1, ..first };
            for alike in tested.iter().filter(|it| found.is_shared_by(it)) {
                measured[alike.rank].readings.push(reading);
                measured[alike.rank].cause = Some(found.cause);
            }
            break;
        }
        Ok(())
    }

    /// The cause that fits a rank's errors from a breach on.
    fn explain(
        &self,
        breach: Reading,
        rank: usize,
        samples: &[Sample],
        test: &Test,
    ) -> Result<Option<Cause>> {
        let rows = if breach.is_steady_factor() { EXPLAINING_ROWS.1 } else { EXPLAINING_ROWS.0 };
        let wanted = breach.position..breach.position + rows.max(breach.tokens());
        let phase = self.phases.iter().filter(|it| it.0 == breach.phase);
        let positions = Vec::from_iter(phase.flat_map(|it| wanted.start..wanted.end.min(it.1.end)));
        // Each expert sees only some of the tokens, and its test costs nothing.
        let positions = if self.site.op == Op::Moe { positions } else { spread(&positions) };
        let sum = |of: fn(&Sample) -> f32| -> f64 {
            at(samples, &positions).map(|it| f64::from(of(it)).powi(2)).sum()
        };
        let tested = test(&positions, Causes::All)?;
        Ok(explanation(&tested, rank, sum(|it| it.error), sum(|it| it.noise)))
    }

    /// Names the expert that explains a wrong partial. `experts` gives those that its rank ran the
    /// token at a position on.
    pub fn name_expert(
        &self,
        measured: &mut Measurement,
        samples: &[Sample],
        experts: impl Fn(usize) -> Vec<Expert>,
    ) {
        let limit = self.limit(measured.stage, Statistic::Error).over(1.0);
        let token =
            |it: &Sample| (experts(it.position), it.error.is_nan() || it.error > limit * it.noise);
        measured.expert = match (measured.breach(self.threshold), measured.cause) {
            (None, _) => None,
            (_, Some(Cause::Factor(Scaled::Expert(expert), _))) => Some(expert),
            _ => suspect_expert(&Vec::from_iter(samples.iter().map(token))),
        };
    }
}
