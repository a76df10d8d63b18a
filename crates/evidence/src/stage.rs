//! The stages of a site that an audit measures, and the bounds that it holds each one to.
//!
//! Every error is divided by the noise that rounding can cause for that token at that stage, and
//! the bounds are multiples of that noise. `docs/audit.md` has the measurements behind them.

use crate::{
    Real,
    audit::{Compared, Comparison, Phase, Sample, Statistic},
    statistic::{Threshold, independent_count, stretches_above},
};

/// The threshold at which the bounds are those of [`Stage::limits`]. It is that of about ten tokens.
const STATED_THRESHOLD: f32 = 6.6;
/// A stretch of any length is found by the level that suits the nearest of these lengths.
const STRETCH_LENGTHS: [f32; 6] = [2.0, 8.0, 32.0, 128.0, 512.0, 4096.0];

/// The steps of a site, in the order in which they run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Embedding,
    /// The addition of the previous site's result to the residual.
    Addition,
    ResidualCopies,
    Norm,
    InputCopies,
    /// Attention or DeltaNet, up to its closing projection.
    Heads,
    /// A closing projection or the LM head, from the input that it really had.
    Projection,
    /// A whole block, from its input to its partial.
    Partial,
    /// A whole block whose partials were not seen, so that only their sum can be judged.
    UnseenPartials,
    Sum,
    ResultCopies,
    /// The logits of the whole vocabulary, after the ranks have gathered them.
    Gather,
}

/// The bound on a mean over `n` independent tokens, in multiples of the noise. It is
/// `bias + scatter / √n + tail / n`. The bias is what rounding may give all tokens alike.
#[derive(Clone, Copy)]
struct Limit {
    bias: f32,
    scatter: f32,
    tail: f32,
}

impl Limit {
    fn over(self, count: f32) -> f32 {
        self.bias + self.scatter / count.sqrt() + self.tail / count
    }

    /// How fast the bound on a sum grows with its tokens, where it has about this many.
    fn slope_at(self, count: f32) -> f32 {
        self.bias + self.scatter / (2.0 * count.sqrt())
    }
}

impl Stage {
    /// The limits of the mean error and of the mean factor.
    fn limits(self, threshold: Threshold) -> [Limit; 2] {
        let (token, means) = match self {
            Self::Embedding | Self::ResidualCopies | Self::InputCopies | Self::ResultCopies => {
                (1.0, [(1.0, 0.0), (1.0, 0.0)])
            }
            Self::Addition | Self::Sum | Self::UnseenPartials => (2.5, [(1.0, 1.5), (0.4, 1.6)]),
            Self::Norm => (5.0, [(2.0, 3.0), (0.8, 3.0)]),
            Self::Projection | Self::Gather => (3.0, [(1.5, 1.5), (0.5, 2.0)]),
            Self::Heads => (2.0, [(0.8, 1.2), (0.5, 1.2)]),
            Self::Partial => (2.5, [(0.9, 1.2), (0.1, 0.6)]),
        };
        let growth = threshold.0 / STATED_THRESHOLD;
        means.map(|(bias, scatter): (f32, f32)| Limit {
            bias,
            scatter: growth * scatter,
            tail: growth * (token - bias - scatter),
        })
    }

    pub fn token_bound(self, threshold: Threshold, sample: &Sample) -> f32 {
        self.limits(threshold)[0].over(1.0) * sample.noise
    }
}

/// One rank's samples of one stage, in one phase of a request.
pub struct Series<'a> {
    pub stage: Stage,
    pub phase: Phase,
    pub samples: &'a [Sample],
    /// For each position, a number that is the same for tokens that may be rounded alike.
    pub groups: &'a [usize],
    pub threshold: Threshold,
}

impl Series<'_> {
    fn token(&self, sample: &Sample) -> Comparison {
        Comparison {
            statistic: Statistic::Token,
            phase: self.phase,
            position: sample.position,
            last: sample.position,
            value: Real(sample.error),
            bound: self.stage.token_bound(self.threshold, sample),
        }
    }

    /// The mean of some samples' errors or factors. Each is weighted by the inverse of its noise.
    fn mean(&self, of: &[Sample], of_factors: bool) -> Comparison {
        let limit = self.stage.limits(self.threshold)[usize::from(of_factors)];
        let count = independent_count(of.iter().map(|it| self.groups[it.position]));
        let weight: f32 = of.iter().map(|it| 1.0 / it.noise).sum();
        let value = |it: &Sample| if of_factors { it.factor } else { it.error } / it.noise;
        Comparison {
            statistic: match of_factors {
                true => Statistic::SteadyFactor(of.len()),
                false => Statistic::MeanError(of.len()),
            },
            phase: self.phase,
            position: of[0].position,
            last: of[of.len() - 1].position,
            value: Real(of.iter().map(value).sum::<f32>() / weight),
            bound: limit.over(count) * of.len() as f32 / weight,
        }
    }

    /// The means over each stretch of `samples` that stands out from those around it.
    fn stretches(&self, samples: &[Sample]) -> Vec<Comparison> {
        let (mut found, [of_errors, of_factors]) = (Vec::new(), self.stage.limits(self.threshold));
        for (limit, sign) in [(of_factors, Some(1.0)), (of_factors, Some(-1.0)), (of_errors, None)]
        {
            let value = |it: &Sample| sign.map_or(it.error, |sign| sign * it.factor) / it.noise;
            for length in STRETCH_LENGTHS.into_iter().filter(|it| *it <= 4.0 * samples.len() as f32)
            {
                let stretches = stretches_above(limit.slope_at(length), samples.iter().map(value));
                let of_several = stretches.into_iter().filter(|rows| rows.len() > 1);
                found.extend(of_several.map(|rows| self.mean(&samples[rows], sign.is_some())));
            }
        }
        found
    }

    /// Every comparison, in the order of how well each would place a fault.
    pub fn comparisons(&self) -> Vec<Comparison> {
        let tokens = Vec::from_iter(self.samples.iter().map(|sample| self.token(sample)));
        // A steady error in the tokens before the first wrong one shows where the fault starts.
        let first_wrong = tokens.iter().position(Comparison::is_beyond);
        let before = &self.samples[..first_wrong.unwrap_or(tokens.len())];
        let mut all = self.stretches(before);
        all.sort_by_key(|it| it.position);
        let whole = [true, false].into_iter().filter(|_| !before.is_empty());
        all.extend(whole.map(|of_factors| self.mean(before, of_factors)));
        all.extend(tokens);
        all
    }

    pub fn compare(&self) -> Compared {
        Compared::of_all(&self.comparisons())
    }

    /// The smallest factor on all these samples that would fail, if their noise stayed as it is.
    pub fn smallest_factor(&self) -> f32 {
        let whole = self.mean(self.samples, true);
        whole.bound + whole.value.0.abs()
    }
}

#[cfg(test)]
mod tests {
    use tpgate_numerics::seeded::SplitMix64;

    use super::*;

    /// Where the bounds are first exceeded, if each token's error is all in its factor.
    fn breach(errors: &[f32], token: fn(usize) -> usize) -> Option<(Statistic, usize)> {
        let sample = |(position, &factor): (usize, &f32)| Sample {
            position,
            error: factor.abs(),
            factor,
            noise: 1.0,
        };
        let samples = &Vec::from_iter(errors.iter().enumerate().map(sample));
        let groups = &Vec::from_iter((0..errors.len()).map(token));
        let threshold = Threshold::for_run(errors.len() * 60);
        let series =
            Series { stage: Stage::Partial, phase: Phase::Prefill, samples, groups, threshold };
        let compared = series.compare();
        assert_eq!(compared.ratio().unwrap().exceeds(1.0), compared.breach.is_some());
        compared.breach.map(|breach| (breach.statistic, breach.position))
    }

    #[test]
    fn a_small_factor_counts_only_if_it_is_steady_over_different_tokens() {
        assert_eq!(breach(&[-0.5; 36], |at| at), Some((Statistic::SteadyFactor(36), 0)));
        assert_eq!(breach(&[0.5, -0.5].repeat(18), |at| at), None);
        assert_eq!(breach(&[0.5; 36], |_| 7), None);
        assert_eq!(breach(&[2.0, -2.0].repeat(18), |at| at), Some((Statistic::MeanError(36), 0)));
    }

    #[test]
    fn a_fault_is_placed_where_it_starts() {
        let late = [[0.0; 20], [9.0; 20]].concat();
        assert_eq!(breach(&late, |at| at), Some((Statistic::Token, 20)));
        let growing = [[0.0; 20], [1.0; 20], [9.0; 20]].concat();
        assert_eq!(breach(&growing, |at| at), Some((Statistic::SteadyFactor(20), 20)));
        assert_eq!(breach(&[0.0, f32::NAN, 0.0], |at| at), Some((Statistic::Token, 1)));
    }

    #[test]
    fn a_fault_that_starts_and_stops_is_found_wherever_it_lies_among_clean_tokens() {
        let random = &mut SplitMix64(1);
        let clean = Vec::from_iter((0..8000).map(|_| 0.1 * random.centred()));
        assert_eq!(breach(&clean, |at| at), None);
        for start in (0..=8000 - 64).step_by(248) {
            let mut errors = clean.clone();
            errors[start..start + 64].iter_mut().for_each(|it| *it += 0.6);
            let (_, position) = breach(&errors, |at| at).unwrap();
            assert!(position.abs_diff(start) < 3, "{position} for {start}");
        }
    }

    #[test]
    fn a_longer_run_has_wider_bounds_except_where_values_are_only_copied() {
        let sample = Sample { noise: 1.0, ..Sample::default() };
        let bounds = |stage: Stage| {
            [1e4, 1e9].map(|rows| stage.token_bound(Threshold::for_run(rows as usize), &sample))
        };
        let [short, long] = bounds(Stage::Heads);
        assert!(short < 2.1 && (2.25..2.4).contains(&long), "{short} {long}");
        assert_eq!(bounds(Stage::Embedding), [1.0; 2]);
    }
}
