//! What ranks send each other of a site, and the comparison of an all-reduce's result with the sum
//! of its partials.

use serde::{Deserialize, Serialize};
use tpgate_base::{
    digest::Digest,
    ids::{Site, TokenId},
};
use tpgate_evidence::{Peaks, Real, Setup, Split, Sum};
use tpgate_numerics::Summary;

use super::dispatch::ExpertSummaries;
use crate::sample::{TOTAL_MISMATCH, relative};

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

/// Compares an all-reduce's result with the sum of its inputs, and finds the first row for which
/// the ranks received different results. A row has `cols` columns.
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
    Sum { site, error: Peaks::of(start, errors), split }
}
