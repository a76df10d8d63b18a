//! Error bounds: the largest errors that a correct run may show. `docs/figures.md` has the
//! measurements that they come from.
//!
//! The judge applies them. Ranks read them only to know when to gather more evidence.

use tpgate_base::ids::{Op, Site};
use tpgate_numerics::precision::Precision;

use super::{Backend, ErrorSeries, Real, Setup, Sum};

/// The bound on the error between an all-reduce's result and the sum of its inputs. It allows for
/// the rounding of the f32 sketches that are compared.
pub const SUM: f32 = 2e-5;
/// The token bound and the median bound for runs whose only noise is f32 rounding.
const TIGHTEST: (f32, f32) = (2e-4, 2e-5);
/// Fewer tokens than this have no meaningful median.
const MIN_MEDIAN_ROWS: usize = 8;

#[derive(Clone, Copy)]
pub struct Bounds {
    /// The bound on the error of any one token.
    pub token: f32,
    /// The bound on a site's median error over its tokens, which catches a small, steady fault.
    pub median: f32,
}

/// An error that exceeds its bound.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Breach {
    pub position: usize,
    pub error: Real,
    pub bound: f32,
    pub of_median: bool,
}

impl Bounds {
    pub fn at(setup: &Setup, site: Site) -> Self {
        // An embedding lookup only copies rows, and in exact mode the order of summation does not
        // affect the result. Neither allows any error.
        let (token, median) = match setup.numerics.precision {
            _ if site.op == Op::Embed || (setup.numerics.exact && setup.same_kernels) => (0.0, 0.0),
            // The CPU kernels give the same bits for any sharding, so a rank and the reference
            // never round a value in different directions.
            _ if setup.backend == Backend::Cpu && setup.same_kernels => TIGHTEST,
            Precision::Fp32 => TIGHTEST,
            Precision::Fp16 => (2e-2, 1.5e-3),
            Precision::Bf16 => (1e-1, 5e-3),
        };
        // The LM head is a single matrix product, with no chain of roundings to magnify a
        // difference, so each of its tokens is held to the median bound.
        Self { token: if site.op == Op::Logits { median } else { token }, median }
    }

    pub fn breach(self, series: &ErrorSeries) -> Option<Breach> {
        if let Some((position, error)) = series.first_beyond(self.token) {
            return Some(Breach { position, error, bound: self.token, of_median: false });
        }
        let (position, _) = series.first_beyond(self.median)?;
        (series.rows >= MIN_MEDIAN_ROWS && series.median.exceeds(self.median)).then_some(Breach {
            position,
            error: series.median,
            bound: self.median,
            of_median: true,
        })
    }

    /// The largest ratio of an error to its bound. It is above 1 exactly when there is a breach.
    pub fn ratio(self, series: &ErrorSeries) -> Real {
        let over =
            |error: Real, bound: f32| Real(if error.0 == 0.0 { 0.0 } else { error.0 / bound });
        let median = if series.rows >= MIN_MEDIAN_ROWS { series.median } else { Real(0.0) };
        over(series.worst(), self.token).worse(over(median, self.median))
    }
}

/// The first position at which an all-reduce went wrong.
pub fn sum_breach(sum: &Sum) -> Option<usize> {
    let beyond = sum.error.first_beyond(SUM).map(|peak| peak.0);
    beyond.into_iter().chain(sum.split.as_ref().map(|split| split.position)).min()
}
