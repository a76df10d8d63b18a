//! What an audit of a tapped run measures, and the bounds that it holds each measurement to.
//!
//! Every error is divided by the noise that rounding can cause for that token at that stage, and
//! the bounds are multiples of that noise. `docs/audit.md` has the measurements behind them.

use std::collections::BTreeMap;

use tpgate_base::ids::{Op, Rank, Site, TokenId};
use tpgate_numerics::{
    precision::Precision,
    standing::{Place, Standing},
};

use crate::{Real, tap::Arithmetic};

/// How far apart two ranks' sketches of the same values may be, relative to their norm.
pub const MAX_COPY_ERROR: f32 = 2e-5;

/// The most that one rounding changes a value, relative to its size. In fp32, the order of a sum
/// matters more than its last rounding.
pub fn rounding(precision: Precision) -> f32 {
    precision.roundoff().max(5e-5)
}

/// How far a logit may be below another and still be chosen over it, as a token or as an expert.
/// `size` is that of the largest logits.
pub fn tie(rounding: f32, size: f32) -> f32 {
    3.0 * rounding * size
}

/// What one matrix product may add to an error, in the arithmetic that an engine was asked for.
#[derive(Clone, Copy, Debug)]
pub struct ProductNoise {
    /// The most that it changes a value, relative to its size.
    pub rounding: f32,
    /// Whether it is in TF32, whose step the reference's own precision does not have.
    pub is_tf32: bool,
}

impl ProductNoise {
    pub fn of(arithmetic: &Arithmetic, op: Op) -> Self {
        let is_tf32 = arithmetic.precision == Precision::Fp32 && arithmetic.tf32.contains(&op);
        let rounding = match (is_tf32, arithmetic.split_sums_in_16_bits) {
            // Triton cuts each of a product's two factors short, by up to a step of ten bits.
            (true, _) => 2.0 / 1024.0,
            // The parts of a split product are each rounded, and so are their sums.
            (false, true) => 2.0 * rounding(arithmetic.precision),
            (false, false) => rounding(arithmetic.precision),
        };
        Self { rounding, is_tf32 }
    }

    /// Cutting factors short makes every product a little too small, and a block has several in a
    /// row. That much of a sample's factor is no fault.
    pub fn allow_for_truncation(self, sample: Sample) -> Sample {
        let allowed = if self.is_tf32 { 2.0 * self.rounding } else { 0.0 };
        Sample { factor: sample.factor - sample.factor.clamp(-allowed, 0.0), ..sample }
    }
}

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Prefill,
    Decode,
    /// The rest of a prefill whose first tokens came from the prefix cache.
    AfterCacheHit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Statistic {
    /// One token's error.
    Token,
    /// The mean factor over this many tokens.
    SteadyFactor(usize),
    /// The mean error over this many tokens.
    MeanError(usize),
}

/// A measured value beside its bound.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Comparison {
    pub statistic: Statistic,
    pub phase: Phase,
    /// The token, or the first of the tokens.
    pub position: usize,
    pub value: Real,
    pub bound: f32,
}

impl Comparison {
    pub fn ratio(&self) -> Real {
        Real(if self.value.0 == 0.0 { 0.0 } else { self.value.0.abs() / self.bound })
    }
}

/// How one token's row differs from the expected one. All three are relative to its norm.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sample {
    pub position: usize,
    pub error: f32,
    /// The slope of the row's regression on the expected one, less 1.
    pub factor: f32,
    /// The error that rounding can cause here. It never depends on the engine's result.
    pub noise: f32,
}

/// Bounds in multiples of the noise. A mean over `n` different tokens is held to
/// `a + b / √n + c / n`, where `c` makes that the bound on one token if `n` is 1.
struct Limits {
    token: f32,
    mean_error: (f32, f32),
    steady_factor: (f32, f32),
}

impl Stage {
    fn limits(self) -> Limits {
        let (token, mean_error, steady_factor) = match self {
            Self::Embedding | Self::ResidualCopies | Self::InputCopies | Self::ResultCopies => {
                (1.0, (1.0, 0.0), (1.0, 0.0))
            }
            Self::Addition | Self::Sum | Self::UnseenPartials => (2.5, (1.0, 1.5), (0.4, 1.6)),
            Self::Norm => (5.0, (2.0, 3.0), (0.8, 3.0)),
            Self::Projection | Self::Gather => (3.0, (1.5, 1.5), (0.5, 2.0)),
            Self::Heads => (2.0, (0.8, 1.2), (0.5, 1.2)),
            Self::Partial => (2.5, (0.9, 1.2), (0.1, 0.6)),
        };
        Limits { token, mean_error, steady_factor }
    }

    pub fn token_bound(self, sample: &Sample) -> f32 {
        self.limits().token * sample.noise
    }

    /// Compares the samples of one phase with their bounds. `tokens` is the whole sequence. Returns
    /// the largest ratio of a value to its bound, and where the bounds are first exceeded.
    pub fn compare(self, phase: Phase, samples: &[Sample], tokens: &[TokenId]) -> Compared {
        let limits = self.limits();
        let of_token = |sample: &Sample| Comparison {
            statistic: Statistic::Token,
            phase,
            position: sample.position,
            value: Real(sample.error),
            bound: self.token_bound(sample),
        };
        let exceeds = |comparison: &Comparison| comparison.ratio().exceeds(1.0);
        let first_wrong = samples.iter().position(|sample| exceeds(&of_token(sample)));
        // A steady error in the tokens before the first wrong one shows where the fault starts.
        let before = &samples[..first_wrong.unwrap_or(samples.len())];
        let means = limits.means(phase, before, tokens);
        let all = means.iter().flatten().copied().chain(samples.iter().map(of_token));
        all.map(|it| Compared { worst: Some(it), breach: Some(it).filter(exceeds) })
            .fold(Compared::default(), Compared::then)
    }
}

impl Limits {
    fn means(&self, phase: Phase, of: &[Sample], tokens: &[TokenId]) -> Option<[Comparison; 2]> {
        let position = of.first()?.position;
        // Repeats of one token are rounded alike, so together they count as one sample.
        let mut repeats = BTreeMap::<TokenId, f32>::new();
        of.iter().for_each(|sample| *repeats.entry(tokens[sample.position]).or_default() += 1.0);
        let count = (of.len() as f32).powi(2) / repeats.values().map(|n| n * n).sum::<f32>();
        // Each token is weighted by the inverse of its noise.
        let weight: f32 = of.iter().map(|sample| 1.0 / sample.noise).sum();
        let mean = |statistic, (a, b): (f32, f32), value: fn(&Sample) -> f32| Comparison {
            statistic,
            phase,
            position,
            value: Real(of.iter().map(|sample| value(sample) / sample.noise).sum::<f32>() / weight),
            bound: (a + b / count.sqrt() + (self.token - a - b) / count) * of.len() as f32 / weight,
        };
        Some([
            mean(Statistic::SteadyFactor(of.len()), self.steady_factor, |sample| sample.factor),
            mean(Statistic::MeanError(of.len()), self.mean_error, |sample| sample.error),
        ])
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Compared {
    /// The comparison that comes nearest to its bound, or goes furthest beyond it.
    pub worst: Option<Comparison>,
    pub breach: Option<Comparison>,
}

impl Compared {
    pub fn ratio(&self) -> Option<Real> {
        self.worst.map(|worst| worst.ratio())
    }

    /// Adds a comparison of later tokens, or of other evidence.
    pub fn then(self, later: Compared) -> Compared {
        let is_worse = match (self.ratio(), later.ratio()) {
            (Some(own), Some(other)) => !own.0.is_nan() && other.exceeds(own.0),
            (own, _) => own.is_none(),
        };
        let worst = if is_worse { later.worst } else { self.worst };
        Compared { worst, breach: self.breach.or(later.breach) }
    }
}

/// What best explains a wrong sum.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    /// The blamed rank's term was counted this many times, and not once.
    Term(f32),
    /// The projection's bias, or the shared expert, was counted this many times, and not once.
    Bias(f32),
    /// Every rank went on with its own partial.
    NotSummed,
}

/// The first place at which a request exceeds a bound.
#[derive(Clone, Debug, PartialEq)]
pub struct Breach {
    pub site: Site,
    pub stage: Stage,
    pub ranks: Vec<Rank>,
    pub comparison: Comparison,
    pub cause: Option<Cause>,
    pub expert: Option<usize>,
}

/// How a chosen token compares with the others, after its request's penalties and biases.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MeasuredChoice {
    pub position: usize,
    pub chosen: TokenId,
    pub likeliest: TokenId,
    /// How far its logit is below the largest. It is infinite if its settings rule the token out.
    pub gap: Real,
    /// How much of that the doubt about the two logits can explain.
    pub tie: f32,
    /// The two are there only for a sampled token. It has no place if it is at the edge of a filter,
    /// or if the logits are not known well enough.
    pub standing: Option<Standing>,
    pub place: Option<Place>,
}

/// The result of auditing one request.
#[derive(Clone, Debug, Default)]
pub struct RequestAudit {
    /// For each site and rank, the largest ratio of an error to its bound.
    pub ratios: BTreeMap<Site, Vec<Option<Real>>>,
    pub breach: Option<Breach>,
    /// Why the audit could not be finished.
    pub unfinished: Option<String>,
    /// For each block of experts, those that none of its tokens went to.
    pub unreached: BTreeMap<Site, Vec<usize>>,
    pub sums_checked: usize,
    pub logits_checked: usize,
    /// The choices whose logits were recorded, if the request's settings are known.
    pub choices: Vec<MeasuredChoice>,
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Where the bounds are first exceeded, if each token's error is all in its factor.
    fn breach(errors: &[f32], token: fn(usize) -> usize) -> Option<(Statistic, usize)> {
        let sample = |(position, &factor): (usize, &f32)| Sample {
            position,
            error: factor.abs(),
            factor,
            noise: 1.0,
        };
        let samples: Vec<Sample> = errors.iter().enumerate().map(sample).collect();
        let tokens: Vec<TokenId> = (0..errors.len()).map(|at| TokenId(token(at) as u32)).collect();
        let compared = Stage::Partial.compare(Phase::Prefill, &samples, &tokens);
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
        let growing = [[1.0; 20], [9.0; 20]].concat();
        assert_eq!(breach(&growing, |at| at), Some((Statistic::SteadyFactor(20), 0)));
        assert_eq!(breach(&[0.0, f32::NAN, 0.0], |at| at), Some((Statistic::Token, 1)));
    }
}
