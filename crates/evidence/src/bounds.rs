//! Error bounds: the largest errors that a correct run may show. `docs/figures.md` has the
//! measurements that they come from.
//!
//! The judge applies them. Ranks read them only to know when to gather more evidence.

use tpgate_base::ids::{Op, Site};
use tpgate_numerics::precision::Precision;

use super::{
    ErrorSeries, Parity, Reading, Real, Setup, Sum,
    experts::{Dispatch, TransferFault},
};

/// The bound on the error between a sum in f32 and its terms. It allows for
/// the rounding of the f32 sketches that are compared.
pub const SUM: f32 = 2e-5;
/// A value above this fraction of its bound is near it.
pub const NEAR_BOUND: f32 = 0.5;
/// The token bound and the median bound for runs whose only noise is f32 rounding.
const TIGHTEST: (f32, f32) = (2e-4, 2e-5);
/// A correct device rounds only a few values differently, so it stays below the yardstick. This
/// margin allows for the yardstick being estimated from a few runs.
const YARDSTICK_MARGIN: f32 = 1.5;
/// In f32 a product of `n` terms is off by about `sqrt(n) / 3` steps, where the yardstick has one. This
/// covers the widths of today's models.
const FP32_YARDSTICK_MARGIN: f32 = 32.0;
/// Fewer tokens than this have no meaningful median.
const MIN_MEDIAN_ROWS: usize = 8;

#[derive(Clone, Copy)]
pub struct Bounds {
    /// The bound on the error of any one token, whatever its yardstick.
    pub token: f32,
    /// The bound on a site's median error over its tokens, which catches a small, steady fault.
    pub median: f32,
    /// Whether a partial must have the same bits as the reference's.
    pub same_bits: bool,
    /// Whether each token is also held to its own yardstick, with prefill and decode judged apart.
    pub uses_yardstick: bool,
    /// Whether a token may exceed `token` if its yardstick shows that it magnifies rounding. DeltaNet
    /// normalises each head's output, which is nearly 0 if the query is nearly orthogonal to the keys.
    pub allows_ill_conditioned: bool,
    /// How far a chosen expert's logit may be below that of one that was passed over, relative to
    /// the largest logit.
    pub tie: f32,
}

/// What a bound applies to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Statistic {
    /// One token's error.
    Error,
    /// One token's error, held to that token's yardstick.
    ErrorForYardstick,
    /// One token's factor.
    Factor,
    /// The bits of one token's partial.
    Bits,
    /// The median error over the tokens of a window or of a phase.
    Median,
    /// The mean factor over the tokens of a phase.
    SteadyFactor,
    /// The gap between the logits of an expert that was chosen and of one that should have been.
    Routing,
}

/// A measured value beside its bound.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Comparison {
    pub statistic: Statistic,
    pub position: usize,
    pub value: Real,
    pub bound: f32,
}

impl Comparison {
    /// The size of the value as a fraction of its bound.
    pub fn ratio(&self) -> Real {
        Real(if self.value.0 == 0.0 { 0.0 } else { self.value.0.abs() / self.bound })
    }
}

impl Bounds {
    pub fn at(setup: &Setup, site: Site) -> Self {
        let same_bits = setup.promises_same_bits();
        let (token, median) = match setup.numerics.precision {
            // An embedding lookup only copies rows.
            _ if site.op == Op::Embed || (same_bits && setup.numerics.exact) => (0.0, 0.0),
            _ if same_bits => TIGHTEST,
            Precision::Fp32 => TIGHTEST,
            Precision::Fp16 => (2e-2, 1.5e-3),
            Precision::Bf16 => (1e-1, 5e-3),
        };
        let rounds_differently = !same_bits && setup.numerics.precision != Precision::Fp32;
        // The LM head is a single matrix product, with no chain of roundings to magnify a
        // difference, so each of its tokens is held to the median bound.
        let (token, is_block) = match site.op {
            Op::Embed | Op::Logits => (median, false),
            Op::Attention | Op::Deltanet | Op::Mlp | Op::Moe => (token, true),
        };
        let uses_yardstick = is_block && rounds_differently;
        let tie = if same_bits {
            0.0
        } else {
            crate::audit::tie(crate::audit::rounding(setup.numerics.precision), 1.0)
        };
        let allows_ill_conditioned = site.op == Op::Deltanet && !same_bits && !rounds_differently;
        Self { token, median, same_bits, uses_yardstick, allows_ill_conditioned, tie }
    }

    /// The smallest error that can exceed one of these bounds.
    pub fn smallest(self) -> f32 {
        match self {
            Self { same_bits: true, .. } => 0.0,
            Self { uses_yardstick: true, .. } => self.for_yardstick(Statistic::SteadyFactor, 0.0),
            _ => self.median,
        }
    }

    /// The bound on a statistic, given the size that it has when every rounding goes wrong.
    fn for_yardstick(self, statistic: Statistic, yardstick: f32) -> f32 {
        let at_least = |floor: f32| floor.max(YARDSTICK_MARGIN * yardstick);
        match statistic {
            Statistic::Error => self.token,
            Statistic::ErrorForYardstick if self.allows_ill_conditioned => {
                self.token.max(FP32_YARDSTICK_MARGIN * yardstick)
            }
            Statistic::ErrorForYardstick | Statistic::Factor => at_least(self.median),
            Statistic::Bits => 0.0,
            Statistic::Routing => self.tie,
            Statistic::Median => self.median,
            Statistic::SteadyFactor => at_least(self.median / 2.0),
        }
    }

    pub fn compare(self, statistic: Statistic, reading: Reading) -> Comparison {
        let bound = self.for_yardstick(statistic, reading.yardstick.0);
        Comparison { statistic, position: reading.position, value: reading.value, bound }
    }

    /// The comparisons of single tokens, except that of their bits.
    fn of_tokens(self, parity: &Parity) -> impl Iterator<Item = Comparison> {
        let peaks = parity.error.peaks.iter().map(move |&(position, value)| {
            self.compare(Statistic::Error, Reading { position, value, ..Reading::default() })
        });
        let routing = parity.wrong_route.map(|wrong| {
            self.compare(
                Statistic::Routing,
                Reading { position: wrong.position, value: wrong.gap, ..Reading::default() },
            )
        });
        let ill_conditioned = parity.ill_conditioned.iter();
        let peaks = peaks
            .chain(ill_conditioned.map(move |it| self.compare(Statistic::ErrorForYardstick, *it)));
        routing.into_iter().chain(peaks).chain(parity.phases.iter().flat_map(move |phase| {
            let errors = phase.errors.iter().map(|error| (Statistic::ErrorForYardstick, *error));
            let factors = phase.factors.iter().map(|factor| (Statistic::Factor, *factor));
            factors.chain(errors).map(move |(statistic, reading)| self.compare(statistic, reading))
        }))
    }

    /// The comparisons of statistics over many tokens.
    fn of_many_tokens(self, parity: &Parity) -> impl Iterator<Item = Comparison> {
        let median = move |series: &ErrorSeries| {
            let first = series.first_beyond(self.median).or(series.peaks.last().copied())?;
            let reading = Reading { position: first.0, value: series.median, ..Reading::default() };
            (series.rows >= MIN_MEDIAN_ROWS).then(|| self.compare(Statistic::Median, reading))
        };
        let phases = parity.phases.iter();
        let steady =
            phases.clone().map(move |phase| self.compare(Statistic::SteadyFactor, phase.steady));
        phases.map(|phase| &phase.error).chain([&parity.error]).filter_map(median).chain(steady)
    }

    /// The earliest comparison whose ratio is above `limit`. One of a single token is preferred,
    /// because it locates the fault exactly.
    pub fn first_above(self, limit: f32, parity: &Parity) -> Option<Comparison> {
        let bits = parity.other_bits.map(|position| {
            self.compare(
                Statistic::Bits,
                Reading { position, value: Real(1.0), ..Reading::default() },
            )
        });
        let above = |comparison: &Comparison| comparison.ratio().exceeds(limit);
        let position = |comparison: &Comparison| comparison.position;
        let of_many = self.of_many_tokens(parity).filter(above).min_by_key(position);
        // Other bits are the least informative finding, so at one position any other comes first.
        let no_later =
            of_many.filter(|many| bits.is_some_and(|bits| many.position <= bits.position));
        let of_token = self.of_tokens(parity).filter(above).chain(no_later).chain(bits);
        of_token.min_by_key(position).or(of_many)
    }

    /// The earliest comparison that exceeds its bound.
    pub fn breach(self, parity: &Parity) -> Option<Comparison> {
        self.first_above(1.0, parity)
    }

    /// The largest ratio of a value to its bound. It is above 1 exactly when there is a breach.
    pub fn ratio(self, parity: &Parity) -> Real {
        let all = self.of_tokens(parity).chain(self.of_many_tokens(parity));
        let worst = all.map(|comparison| comparison.ratio()).fold(Real(0.0), Real::worse);
        if parity.other_bits.is_some() && !worst.exceeds(1.0) { Real(f32::INFINITY) } else { worst }
    }

    /// Whether the measurement has all that these bounds apply to, for this many tokens.
    pub fn is_complete(self, parity: &Parity, rows: usize) -> bool {
        let in_phases = parity.phases.iter().fold(0, |sum, it| it.error.rows.saturating_add(sum));
        parity.error.rows == rows && (in_phases == rows || !self.uses_yardstick)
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
