//! Reduces the samples of consecutive tokens to readings: of each token, of each stretch that
//! stands out from those around it, and of a whole phase.

use std::ops::Range;

use tpgate_base::ids::{Rank, Site};
use tpgate_evidence::{
    Real,
    bounds::{CONFIRMS, Limit},
    measurement::{Measurement, Phase, Reading, Stage, Statistic},
    rounding::Rounding,
    statistic::{Threshold, independent_count, stretches_above},
};

use crate::{groups::Groups, sample::Sample};

/// A stretch of any length is found by the level that suits the nearest of these lengths.
const STRETCH_LENGTHS: [f32; 6] = [2.0, 8.0, 32.0, 128.0, 512.0, 4096.0];
/// The debug log lists the readings that are beyond this many standard deviations.
const LOGGED_DEVIATIONS: f32 = 5.0;

/// The tokens that are measured together at one site.
pub struct Series {
    pub site: Site,
    pub rounding: Rounding,
    pub threshold: Threshold,
    /// The positions of each phase that they have, in order.
    pub phases: Vec<(Phase, Range<usize>)>,
    pub groups: Groups,
}

/// Divides positions into those of the prompt, which are in the phase `prefill`, and the rest.
pub fn phases(
    positions: Range<usize>,
    prefill: Phase,
    prompt: usize,
) -> Vec<(Phase, Range<usize>)> {
    let border = prompt.clamp(positions.start, positions.end);
    let both = [(prefill, positions.start..border), (Phase::Decode, border..positions.end)];
    both.into_iter().filter(|it| !it.1.is_empty()).collect()
}

/// The samples at some consecutive positions.
pub fn within<'s>(samples: &'s [Sample], positions: &Range<usize>) -> &'s [Sample] {
    let before = |position: usize| samples.partition_point(|it| it.position < position);
    &samples[before(positions.start)..before(positions.end)]
}

impl Series {
    pub fn phase(&self, position: usize) -> Phase {
        self.phases.iter().find(|it| it.1.contains(&position)).map_or(Phase::Prefill, |it| it.0)
    }

    pub fn limit(&self, stage: Stage, statistic: Statistic) -> Limit {
        Limit::of(self.site, stage, statistic, self.threshold)
    }

    pub fn ratio(&self, stage: Stage, reading: Reading) -> Real {
        Measurement::new(self.site, stage, Rank(0), 0).compare(reading, self.threshold).ratio()
    }

    /// The mean over some samples. Each is weighted by the inverse of its noise.
    fn mean(&self, statistic: Statistic, of: &[Sample]) -> Reading {
        let weight: f32 = of.iter().map(|it| 1.0 / it.noise).sum();
        let value = of.iter().map(|it| it.value(statistic) / it.noise).sum::<f32>() / weight;
        Reading {
            last: of[of.len() - 1].position,
            count: independent_count(of.iter().map(|it| self.groups.by_token(it.position))),
            ..Reading::of_token(statistic, of[0].position, value, of.len() as f32 / weight)
        }
    }

    fn stretches(&self, stage: Stage, samples: &[Sample]) -> Vec<Reading> {
        let mut found = Vec::new();
        for (statistic, sign) in
            [(Statistic::Factor, 1.0), (Statistic::Factor, -1.0), (Statistic::Error, 1.0)]
        {
            let values =
                Vec::from_iter(samples.iter().map(|it| sign * it.value(statistic) / it.noise));
            let largest = values.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            for length in STRETCH_LENGTHS.into_iter().filter(|it| *it <= 4.0 * samples.len() as f32)
            {
                let level = self.limit(stage, statistic).slope_at(length);
                if largest <= level {
                    continue;
                }
                let stretches = stretches_above(level, values.iter().copied()).into_iter();
                let of_several = stretches.filter(|rows| rows.len() > 1);
                found.extend(of_several.map(|rows| self.mean(statistic, &samples[rows])));
            }
        }
        found.sort_by_key(|it| it.position);
        found
    }

    fn phase_readings(&self, stage: Stage, samples: &[Sample], all: &mut Vec<Reading>) {
        let first = all.len();
        for it in samples {
            all.push(Reading::of_token(Statistic::Error, it.position, it.error, it.noise));
            // A factor is no larger than the error, so it says more only if its noise is smaller.
            if it.factor_noise < it.noise {
                all.push(Reading::of_token(
                    Statistic::Factor,
                    it.position,
                    it.factor,
                    it.factor_noise,
                ));
            }
        }
        // A steady error in the tokens before the first wrong one shows where the fault starts.
        let first_wrong = all[first..].iter().find(|it| self.ratio(stage, **it).exceeds(1.0));
        let before = within(samples, &(0..first_wrong.map_or(usize::MAX, |it| it.position)));
        if !before.is_empty() && self.limit(stage, Statistic::Error).is_statistical() {
            let whole = [Statistic::Factor, Statistic::Error].map(|it| self.mean(it, before));
            all.splice(first..first, self.stretches(stage, before).into_iter().chain(whole));
        }
    }

    /// Every reading of one rank's samples, in the order of how well each would place a fault.
    pub fn readings(&self, stage: Stage, samples: &[Sample]) -> Vec<Reading> {
        let mut all = Vec::with_capacity(samples.len() + 16);
        for (phase, positions) in &self.phases {
            let first = all.len();
            self.phase_readings(stage, within(samples, positions), &mut all);
            all[first..].iter_mut().for_each(|it| it.phase = *phase);
        }
        all
    }

    /// Keeps the readings that the judge can ask for: the first that would confirm a fault, the
    /// first beyond its bound, and the one that is largest beside its bound.
    pub fn nearest(&self, stage: Stage, readings: Vec<Reading>) -> Vec<Reading> {
        let (mut kept, mut worst, mut is_needed) = (Vec::new(), Real(0.0), true);
        for reading in readings {
            let ratio = self.ratio(stage, reading);
            if !worst.0.is_nan() && ratio.exceeds(worst.0) {
                kept.truncate(kept.len() - usize::from(!is_needed));
                kept.push(reading);
                is_needed =
                    [CONFIRMS, 1.0].iter().any(|it| ratio.exceeds(*it) && !worst.exceeds(*it));
                worst = ratio;
            }
        }
        kept
    }

    pub fn measure(&self, stage: Stage, rank: usize, samples: &[Sample]) -> Measurement {
        let readings = self.readings(stage, samples);
        if self.limit(stage, Statistic::Error).is_statistical() {
            let deviations =
                |it: &Reading| self.limit(stage, it.statistic).deviations(it, self.threshold);
            let far = readings.iter().map(deviations).filter(|it| *it > LOGGED_DEVIATIONS);
            tracing::debug!(?stage, comparisons = readings.len(), deviations = ?Vec::from_iter(far));
        }
        let readings = self.nearest(stage, readings);
        Measurement { readings, ..Measurement::new(self.site, stage, Rank(rank), samples.len()) }
    }

    /// The smallest factor on all these samples that would exceed a bound, if their noise stayed as
    /// it is.
    pub fn smallest_factor(&self, stage: Stage, samples: &[Sample]) -> f32 {
        let whole = self.mean(Statistic::Factor, samples);
        self.limit(stage, Statistic::Factor).over(whole.count) * whole.noise.0 + whole.value.0.abs()
    }

    /// The least of what `of_phase` gives for the samples of each phase, if that is below 1.
    pub fn least(&self, samples: &[Sample], of_phase: impl Fn(&[Sample]) -> f32) -> Option<f32> {
        let phases = self.phases.iter().map(|(_, positions)| within(samples, positions));
        phases.filter(|it| !it.is_empty()).map(of_phase).filter(|it| *it < 1.0).reduce(f32::min)
    }
}
