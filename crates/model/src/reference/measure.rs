//! Computes per-token errors from summaries: a partial against the reference's, and an all-reduce's
//! result against the sum of its partials.

use serde::{Deserialize, Serialize};
use tpgate_base::{
    digest::Digest,
    ids::{Rank, Site, TokenId},
};
use tpgate_evidence::{ErrorSeries, Parity, Real, Setup, Split, Sum, bounds::Bounds};
use tpgate_numerics::Summary;

use super::dispatch::ExpertSummaries;

/// One rank's summaries of one site, with one entry for each token.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SiteSummaries {
    pub partials: Vec<Summary>,
    /// The summaries of the all-reduce's result, as this rank received it.
    pub results: Vec<Summary>,
    /// The tokens that the model was fed. It is empty except at the embedding.
    pub fed: Vec<TokenId>,
    pub experts: ExpertSummaries,
}

impl SiteSummaries {
    /// What the rank put into the all-reduce.
    fn summands(&self) -> &[Summary] {
        if self.experts.summands.is_empty() { &self.partials } else { &self.experts.summands }
    }
}

/// The relative error that is reported when two rows are known to be completely different.
const TOTAL_MISMATCH: f32 = 1.0;

/// An error is taken relative to at least this norm. Near the end of f32's range, correct kernels
/// differ in whether a product underflows to zero, and rows so small have no effect on the model.
const MIN_NORM: f64 = 1e-20;

fn relative(distance: f64, size: f64) -> f32 {
    match size {
        0.0 if distance.is_finite() && distance > MIN_NORM => TOTAL_MISMATCH,
        _ if size.is_finite() => (distance / size.max(MIN_NORM)) as f32,
        _ => f32::NAN,
    }
}

/// How one token's partial differs from the reference's.
#[derive(Clone, Copy)]
pub(crate) struct Deviation {
    /// The L2 distance, relative to the reference's norm.
    pub error: f32,
    /// The slope of the partial's regression on the reference's, less 1.
    pub factor: f32,
    other_bits: bool,
    /// Whether both rows are so small that an underflow can change their bits.
    negligible: bool,
}

impl Deviation {
    /// For a row that cannot be compared with the reference's.
    fn unrelated(error: f32) -> Self {
        Self { error, factor: 0.0, other_bits: true, negligible: false }
    }

    /// Whether the row is wrong by itself, as far as that can be told without its yardstick.
    pub fn stands_out(&self, bounds: Bounds) -> bool {
        self.has_wrong_bits(bounds) || Real(self.error).exceeds(bounds.median)
    }

    fn has_wrong_bits(&self, bounds: Bounds) -> bool {
        self.other_bits && (bounds.token == 0.0 || bounds.same_bits && !self.negligible)
    }

    pub fn of((got, expected): (&Summary, &Summary)) -> Self {
        let other_bits = got.digest != expected.digest;
        // Back ends add a sketch's terms in different orders, so equal rows are told by digest.
        let equal = !other_bits && expected.norm.is_finite();
        let distance = if equal { 0.0 } else { got.distance(expected) };
        // The law of cosines gives the dot product of the two rows from their norms, which are
        // exact. The estimated distance enters only as its square, which is small.
        let twice_excess = got.norm.powi(2) - expected.norm.powi(2) - distance.powi(2);
        Self {
            error: relative(distance, expected.norm),
            factor: (twice_excess / (2.0 * expected.norm.max(MIN_NORM).powi(2))) as f32,
            other_bits,
            negligible: got.norm.max(expected.norm) < MIN_NORM,
        }
    }
}

/// Compares each row of a rank's partial with the reference's.
pub(crate) fn deviations(
    got: &SiteSummaries,
    expected: &[Summary],
    tokens: &[TokenId],
) -> Vec<Deviation> {
    let deviation = |(row, expected): (usize, &Summary)| match got.partials.get(row) {
        // The tokens themselves are compared, because a rank that owns neither the right token nor
        // the wrong one has the same row of zeros for both.
        Some(_) if got.fed.get(row).is_some_and(|fed| *fed != tokens[row]) => {
            Deviation::unrelated(TOTAL_MISMATCH)
        }
        Some(got) => Deviation::of((got, expected)),
        None => Deviation::unrelated(f32::NAN),
    };
    expected.iter().enumerate().map(deviation).collect()
}

/// Summarises the deviations of consecutive tokens from position `start` on.
pub(crate) fn parity(
    bounds: Bounds,
    site: Site,
    subject: Rank,
    start: usize,
    deviations: &[Deviation],
) -> Parity {
    let errors = ErrorSeries::of(start, deviations.iter().map(|row| row.error).collect());
    let other_bits =
        deviations.iter().position(|row| row.has_wrong_bits(bounds)).map(|row| start + row);
    Parity { other_bits, ..Parity::new(site, subject, errors) }
}

/// The sum of some rows, with the sum of their norms in place of its own norm.
pub(super) struct Terms {
    total: Summary,
    exact: bool,
}

impl Terms {
    pub fn of<'a>(terms: impl IntoIterator<Item = &'a Summary>, exact: bool) -> Self {
        let mut total = Summary::default();
        for term in terms {
            total.sketch.iter_mut().zip(term.sketch).for_each(|(sum, part)| *sum += part);
            total.norm += term.norm;
            total.digest = total.digest.wrapping_add(term.digest);
        }
        Self { total, exact }
    }

    /// How far `sum` is from the sum of the terms, relative to their norms and `underflow`.
    pub fn error(&self, sum: &Summary, underflow: f64) -> f32 {
        // In exact mode digests are additive. A block's partials are integers, and at the embedding
        // and the LM head each element is zero on all ranks but one.
        if self.exact && sum.digest != self.total.digest {
            return TOTAL_MISMATCH;
        }
        relative(sum.sketch_distance(&self.total), self.total.norm + underflow)
    }
}

/// Compares an all-reduce's result with the sum of its inputs, and finds the first row for which the
/// ranks received different results. A row has `cols` columns.
pub fn sum(setup: &Setup, site: Site, start: usize, cols: usize, ranks: &[&SiteSummaries]) -> Sum {
    let (mut errors, mut split) = (Vec::new(), None);
    let underflow = setup.sum_precision(site).underflow_norm(cols);
    for row in 0..ranks[0].results.len() {
        let terms = Terms::of(ranks.iter().map(|rank| &rank.summands()[row]), setup.numerics.exact);
        let error = |result: &Summary| terms.error(result, underflow);
        let results = ranks.iter().map(|summaries| &summaries.results[row]);
        if results.clone().all(|result| result.digest == ranks[0].results[row].digest) {
            errors.push(error(&ranks[0].results[row]));
            continue;
        }
        errors.push(0.0);
        let results = results.map(|result| (Digest(result.digest), Real(error(result))));
        split.get_or_insert_with(|| Split { position: start + row, results: results.collect() });
    }
    Sum { site, error: ErrorSeries::of(start, errors), split }
}

#[cfg(test)]
mod tests {
    use tpgate_numerics::{SketchKey, Values};

    use super::*;

    fn deviation(got: [f32; 3], expected: [f32; 3]) -> Deviation {
        let summary =
            |row: [f32; 3]| Summary::of_rows(&Values::Real(row.into()), 3, SketchKey::Keyed(1))[0];
        Deviation::of((&summary(got), &summary(expected)))
    }

    #[test]
    fn an_underflow_is_no_error_and_a_small_row_is_still_judged() {
        for (got, expected) in [([1e-39, 0.0, 3e-41], [0.0; 3]), ([0.0; 3], [1e-38, 0.0, 0.0])] {
            let flushed = deviation(got, expected);
            assert!(flushed.error < 1e-9 && flushed.factor.abs() < 1e-9 && flushed.negligible);
        }
        assert!(deviation([1e-25, 2.000_001e-25, 0.0], [1e-25, 2e-25, 0.0]).error < 1e-9);
        assert!(deviation([2e-19, 0.0, 0.0], [1e-19, 0.0, 0.0]).error > 0.8);
        assert_eq!(deviation([1e-19, 0.0, 0.0], [0.0; 3]).error, TOTAL_MISMATCH);
    }

    #[test]
    fn a_row_that_is_not_finite_is_wrong_even_if_the_reference_has_the_same_bits() {
        for bad in [f32::NAN, f32::INFINITY] {
            let (bad, good) = ([1.0, bad, 2.0], [1.0; 3]);
            for (got, expected) in [(bad, bad), (bad, good), (good, bad)] {
                assert!(Real(deviation(got, expected).error).exceeds(f32::MAX));
            }
        }
    }

    #[test]
    fn the_factor_is_the_slope_and_ignores_an_error_at_right_angles() {
        assert!((deviation([3.06, 4.08, 0.0], [3.0, 4.0, 0.0]).factor - 0.02).abs() < 2e-4);
        assert!((deviation([2.94, 3.92, 0.0], [3.0, 4.0, 0.0]).factor + 0.02).abs() < 2e-4);
        assert!(deviation([3.0, 4.0, 0.1], [3.0, 4.0, 0.0]).factor.abs() < 1e-4);
    }
}
