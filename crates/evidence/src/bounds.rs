//! The largest values that a correct run may show. `docs/checks.md` has the reasons for them.
//!
//! The judge applies them. The checker reads them only to know when to gather more evidence.

use tpgate_base::ids::Site;
use tpgate_numerics::precision::Precision;

use super::{
    Real, Setup, Sum,
    experts::{Dispatch, TransferFault},
    measurement::{Measurement, Reading, Stage, Statistic},
    statistic::Threshold,
};

/// The bound on the error between a sum in f32 and its terms. It allows for
/// the rounding of the f32 sketches that are compared.
pub const SUM: f32 = 2e-5;
/// A second measurement confirms a fault if it is above this fraction of its bound.
pub const CONFIRMS: f32 = 0.5;
/// The threshold at which the bounds are those of [`Limit::of`]. It is that of about ten tokens.
const STATED_THRESHOLD: f32 = 6.6;

/// The bound on a mean over `n` independent tokens, in multiples of their noise. It is
/// `bias + scatter / √n + tail / n`. The bias is what rounding may give all tokens alike, and the
/// other two grow with the threshold.
#[derive(Clone, Copy)]
pub struct Limit {
    bias: f32,
    scatter: f32,
    tail: f32,
}

impl Limit {
    pub fn of(site: Site, stage: Stage, statistic: Statistic, threshold: Threshold) -> Self {
        use Stage::*;
        // Each has the bound on one token, and then the bias and the scatter of errors and of
        // factors.
        let exact = (1.0, (1.0, 0.0), (1.0, 0.0));
        let (token, error, factor): (f32, (f32, f32), _) = match stage {
            _ if matches!(statistic, Statistic::Cause | Statistic::Routing) => exact,
            Embedding | HandOver | PartialBits | ResidualCopies | InputCopies | ResultCopies
            | Reread => exact,
            Addition | Sum | UnseenPartials => (2.5, (1.0, 1.5), (0.4, 1.6)),
            Norm => (5.0, (2.0, 3.0), (0.8, 3.0)),
            Projection | Gather | CacheCopies => (3.0, (1.5, 1.5), (0.5, 2.0)),
            Keys | Values | Hidden | Downstream | Pooled | Unplaced | Logprobs => {
                (2.5, (0.9, 1.2), (0.5, 1.2))
            }
            // A gap is no larger than the engine's own error, and may lie in only a few directions.
            OutsideLogprobs => (5.0, (0.9, 2.0), (0.5, 1.2)),
            Heads => (2.0, (0.8, 1.2), (0.5, 1.2)),
            // All tokens share the rounding of the keys and values that they attend to.
            Partial if site.has_history() => (2.5, (0.9, 1.2), (0.5, 1.2)),
            Partial => (2.5, (0.9, 1.2), (0.1, 0.6)),
        };
        let (bias, scatter) = if statistic == Statistic::Factor { factor } else { error };
        let growth = threshold.0 / STATED_THRESHOLD;
        Self { bias, scatter: growth * scatter, tail: growth * (token - bias - scatter) }
    }

    pub fn over(self, count: f32) -> f32 {
        self.bias + self.scatter / count.sqrt() + self.tail / count
    }

    /// How fast the bound on a sum grows with its tokens, where it has about this many.
    pub fn slope_at(self, count: f32) -> f32 {
        self.bias + self.scatter / (2.0 * count.sqrt())
    }

    /// Whether it allows for chance. If not, no correct run can exceed it, and means add nothing.
    pub fn is_statistical(self) -> bool {
        self.scatter > 0.0
    }

    /// How many standard deviations a reading amounts to. At its bound, that is the threshold.
    pub fn deviations(self, reading: &Reading, threshold: Threshold) -> f32 {
        let beyond_bias = reading.value.0.abs() / reading.noise.0 - self.bias;
        threshold.0 * beyond_bias / (self.over(reading.count) - self.bias)
    }
}

/// A reading beside its bound.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Comparison {
    pub reading: Reading,
    pub bound: f32,
}

impl Comparison {
    pub fn ratio(&self) -> Real {
        let value = self.reading.value.0;
        Real(if value == 0.0 { 0.0 } else { (value / self.bound).abs() })
    }
}

impl Measurement {
    pub fn compare(&self, reading: Reading, threshold: Threshold) -> Comparison {
        let limit = Limit::of(self.site, self.stage, reading.statistic, threshold);
        Comparison { reading, bound: limit.over(reading.count) * reading.noise.0 }
    }

    /// The first reading that is above `fraction` of its bound.
    pub fn first_above(&self, fraction: f32, threshold: Threshold) -> Option<Comparison> {
        let mut all = self.readings.iter().map(|it| self.compare(*it, threshold));
        all.find(|it| it.ratio().exceeds(fraction))
    }

    pub fn breach(&self, threshold: Threshold) -> Option<Comparison> {
        self.first_above(1.0, threshold)
    }

    /// The largest ratio of a value to its bound. It is above 1 exactly when there is a breach.
    pub fn ratio(&self, threshold: Threshold) -> Real {
        let ratios = self.readings.iter().map(|it| self.compare(*it, threshold).ratio());
        ratios.fold(Real(0.0), Real::worse)
    }
}

/// The bound on the distance of an all-reduce's result from the sum of its inputs, relative to the
/// sum of their norms.
///
/// In 16 bits, rounding the inputs and each of the additions can each cost one roundoff of that,
/// which makes `world` of them. Among many ranks they partly cancel, and the second term is six
/// standard deviations of their sum. A sketch may overstate one element's error by a ninth.
pub fn sum(setup: &Setup, site: Site, world: usize) -> f32 {
    let roundings = (world as f32).min(3.5 * (world as f32).sqrt());
    match setup.sum_precision(site) {
        Precision::Fp32 => SUM,
        half => SUM + half.roundoff() * roundings * 10.0 / 9.0,
    }
}

/// The first position at which an all-reduce went wrong.
pub fn sum_breach(setup: &Setup, world: usize, measured: &Sum) -> Option<usize> {
    let beyond = measured.error.first_beyond(sum(setup, measured.site, world)).map(|peak| peak.0);
    beyond.into_iter().chain(measured.split.as_ref().map(|split| split.position)).min()
}

/// The first positions at which tokens went wrong on the way to their experts, on the way back, and
/// as their experts' outputs were summed.
pub fn dispatch_breaches(dispatch: &Dispatch) -> [Option<usize>; 3] {
    let first = |returned: bool| {
        let wrong =
            dispatch.wrong.iter().filter(|it| (it.fault == TransferFault::Returned) == returned);
        wrong.map(|it| it.position).min()
    };
    let combined = dispatch.combined.iter().filter_map(|errors| Some(errors.first_beyond(SUM)?.0));
    [first(false), first(true), combined.min()]
}
