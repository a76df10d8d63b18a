//! What an audit of a tapped run measures, and how that compares with its bounds.

use std::collections::BTreeMap;

use tpgate_base::ids::{Op, Rank, Site, TokenId};
use tpgate_numerics::{
    precision::Precision,
    standing::{Place, Standing},
};

use crate::{Real, cause::Cause, stage::Stage, tap::Arithmetic};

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
    /// The size of a cause, as it was fitted to a phase's tokens.
    Cause,
}

/// A measured value beside its bound.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Comparison {
    pub statistic: Statistic,
    pub phase: Phase,
    /// The token, or the first of the tokens.
    pub position: usize,
    pub last: usize,
    pub value: Real,
    pub bound: f32,
}

impl Comparison {
    pub fn ratio(&self) -> Real {
        Real(if self.value.0 == 0.0 { 0.0 } else { self.value.0.abs() / self.bound })
    }

    pub fn is_beyond(&self) -> bool {
        self.ratio().exceeds(1.0)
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

#[derive(Clone, Copy, Debug, Default)]
pub struct Compared {
    /// The comparison that comes nearest to its bound, or goes furthest beyond it.
    pub worst: Option<Comparison>,
    pub breach: Option<Comparison>,
}

impl Compared {
    pub fn of(comparison: Comparison) -> Self {
        Self { worst: Some(comparison), breach: Some(comparison).filter(Comparison::is_beyond) }
    }

    /// The breach is that of the first comparison that has one.
    pub fn of_all(comparisons: &[Comparison]) -> Self {
        comparisons.iter().copied().map(Self::of).fold(Self::default(), Self::then)
    }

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
    /// For each block, the smallest factor on any one rank's partial that would have failed.
    pub smallest_factors: BTreeMap<Site, f32>,
    /// Why the audit could not be finished.
    pub unfinished: Option<String>,
    /// For each block of experts, those that none of its tokens went to.
    pub unreached: BTreeMap<Site, Vec<usize>>,
    pub sums_checked: usize,
    pub logits_checked: usize,
    /// The choices whose logits were recorded, if the request's settings are known.
    pub choices: Vec<MeasuredChoice>,
}
