//! Computes per-token errors from summaries: a partial against the reference's, and an all-reduce's
//! result against the sum of its partials.

use serde::{Deserialize, Serialize};
use tpgate_base::{
    digest::Digest,
    ids::{Site, TokenId},
};
use tpgate_evidence::{ErrorSeries, Real, Split, Sum, bounds::Bounds};
use tpgate_numerics::Summary;

/// One rank's summaries of one site, with one entry for each token.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SiteSummaries {
    pub partials: Vec<Summary>,
    /// The summaries of the all-reduce's result, as this rank received it.
    pub results: Vec<Summary>,
    /// The tokens that the model was fed. It is empty except at the embedding.
    pub fed: Vec<TokenId>,
}

/// The relative error that is reported when two rows are known to be completely different.
const TOTAL_MISMATCH: f32 = 1.0;

fn relative(distance: f64, size: f64) -> f32 {
    match (distance, size) {
        (0.0, _) => 0.0,
        (_, 0.0) if distance.is_finite() => TOTAL_MISMATCH,
        _ => (distance / size) as f32,
    }
}

/// When the bound is zero, any difference counts. One that is too small for the sketches to show is
/// found by comparing the digests.
fn parity_error(bounds: Bounds, got: &Summary, expected: &Summary) -> f32 {
    match relative(got.distance(expected), expected.norm) {
        0.0 if bounds.token == 0.0 && got.digest != expected.digest => f32::MIN_POSITIVE,
        error => error,
    }
}

/// Returns the error of each row of a rank's partial against the reference.
pub(crate) fn parity(
    bounds: Bounds,
    start: usize,
    got: &SiteSummaries,
    expected: &[Summary],
    tokens: &[TokenId],
) -> ErrorSeries {
    let error = |(row, expected): (usize, &Summary)| match got.partials.get(row) {
        // The tokens themselves are compared, because a rank that owns neither the right token nor
        // the wrong one has the same row of zeros for both.
        Some(_) if got.fed.get(row).is_some_and(|fed| *fed != tokens[row]) => TOTAL_MISMATCH,
        Some(got) => parity_error(bounds, got, expected),
        None => f32::NAN,
    };
    ErrorSeries::of(start, expected.iter().enumerate().map(error).collect())
}

/// Compares an all-reduce's result with the sum of the ranks' partials, and finds the first row for
/// which the ranks received different results. `fixed` means that the values are fixed-point.
pub fn sum(site: Site, start: usize, ranks: &[&SiteSummaries], fixed: bool) -> Sum {
    let (mut errors, mut split) = (Vec::new(), None);
    for row in 0..ranks[0].results.len() {
        let mut total = Summary::default();
        for partial in ranks.iter().map(|summaries| &summaries.partials[row]) {
            total.sketch.iter_mut().zip(partial.sketch).for_each(|(sum, part)| *sum += part);
            total.norm += partial.norm;
            total.digest = total.digest.wrapping_add(partial.digest);
        }
        let error = |result: &Summary| match relative(result.distance(&total), total.norm) {
            // Fixed-point digests are additive, so the result's must equal the sum of the
            // partials'.
            _ if fixed && result.digest != total.digest => TOTAL_MISMATCH,
            error => error,
        };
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
