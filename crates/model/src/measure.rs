//! From per-token summaries to series of errors.

use serde::{Deserialize, Serialize};
use tpgate_base::{
    digest::Digest,
    ids::{Site, TokenId},
};
use tpgate_evidence::{Real, Series, Split, Sum, bounds::Bounds};
use tpgate_numerics::Summary;

/// One rank's summaries of one site, a row for each token.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SiteSummaries {
    pub partials: Vec<Summary>,
    pub results: Vec<Summary>,
    /// At the embedding: the tokens that reached it.
    pub fed: Vec<TokenId>,
}

/// The error that stands for "this is not the same thing at all".
const WHOLE: f32 = 1.0;

fn relative(distance: f64, size: f64) -> f32 {
    match (distance, size) {
        (0.0, _) => 0.0,
        (_, 0.0) if distance.is_finite() => WHOLE,
        _ => (distance / size) as f32,
    }
}

/// Under a bound of zero, a difference too small for the sketches still shows in the digests.
fn parity_error(bounds: Bounds, got: &Summary, expected: &Summary) -> f32 {
    match relative(got.distance(expected), expected.norm) {
        0.0 if bounds.token == 0.0 && got.digest != expected.digest => f32::MIN_POSITIVE,
        error => error,
    }
}

pub(crate) fn parity(
    bounds: Bounds,
    start: usize,
    got: &SiteSummaries,
    expected: &[Summary],
    tokens: &[TokenId],
) -> Series {
    let error = |(row, expected): (usize, &Summary)| match got.partials.get(row) {
        // A rank that owns neither token has the same zeros for the wrong one as for the right.
        Some(_) if got.fed.get(row).is_some_and(|fed| *fed != tokens[row]) => WHOLE,
        Some(got) => parity_error(bounds, got, expected),
        None => f32::NAN,
    };
    Series::of(start, expected.iter().enumerate().map(error).collect())
}

pub fn sum(site: Site, start: usize, ranks: &[&SiteSummaries], fixed: bool) -> Sum {
    let (mut errors, mut split) = (Vec::new(), None);
    for row in 0..ranks[0].results.len() {
        let mut total = Summary::default();
        for partial in ranks.iter().map(|notes| &notes.partials[row]) {
            total.sketch.iter_mut().zip(partial.sketch).for_each(|(sum, part)| *sum += part);
            total.norm += partial.norm;
            total.digest = total.digest.wrapping_add(partial.digest);
        }
        let error = |result: &Summary| match relative(result.distance(&total), total.norm) {
            // Digests of integers add as the integers do.
            _ if fixed && result.digest != total.digest => WHOLE,
            error => error,
        };
        let results = ranks.iter().map(|notes| &notes.results[row]);
        if results.clone().all(|result| result.digest == ranks[0].results[row].digest) {
            errors.push(error(&ranks[0].results[row]));
            continue;
        }
        errors.push(0.0);
        let results = results.map(|result| (Digest(result.digest), Real(error(result))));
        split.get_or_insert_with(|| Split { position: start + row, results: results.collect() });
    }
    Sum { site, error: Series::of(start, errors), split }
}
