//! Puts short requests into batches, so that each matrix is multiplied by many rows at once. A row's
//! result does not depend on its batch.

use anyhow::Result;
use tpgate_base::{ids::Site, sync::lock};
use tpgate_evidence::tap::requests::Pass;

use super::{
    Auditor,
    pass::{CHUNK_ROWS, Missing, PassAudit},
};

/// The audit of one site.
pub trait SiteAudit: Sync {
    /// What is computed for several passes at once.
    type Together;
    /// How many of a batch's rows a pass counts as.
    fn rows(&self, pass: &Pass) -> usize {
        pass.rows.len() - pass.first_own
    }
    /// Returns an entry for each pass.
    fn compute(&self, passes: &[PassAudit]) -> Result<Vec<Self::Together>>;
    /// Measures one pass. If that was not `computed` with others, it is computed here.
    fn check(&self, pass: PassAudit, computed: Option<Self::Together>) -> Result<()>;
}

/// The lengths of consecutive batches, each of which `fits` or has just one item.
pub fn lengths<T>(mut items: &[T], fits: impl Fn(&[T]) -> bool) -> Vec<usize> {
    let mut all = Vec::new();
    while !items.is_empty() {
        let length = (2..=items.len()).take_while(|it| fits(&items[..*it])).last().unwrap_or(1);
        items = &items[length..];
        all.push(length);
    }
    all
}

pub fn in_batches<T>(items: Vec<T>, fits: impl Fn(&[T]) -> bool) -> Vec<Vec<T>> {
    let (lengths, mut rest) = (lengths(&items, fits), items.into_iter());
    lengths.into_iter().map(|it| rest.by_ref().take(it).collect()).collect()
}

impl Auditor<'_> {
    /// The most rows of a batch, such that all threads get some of the `total`.
    pub(super) fn batch_rows(&self, total: usize) -> usize {
        CHUNK_ROWS.min(total.div_ceil(self.cores.unwrap_or(1)))
    }

    /// `requests` are the indices of those to audit.
    pub(super) fn audit_site(
        &self,
        site: Site,
        requests: &[usize],
        audit: &impl SiteAudit,
    ) -> Result<()> {
        let rank = tracing::Span::current();
        let is_open = |index: usize| lock(&self.progress[index]).audit.unfinished.is_none();
        let rows = |index: usize| {
            self.requests[index].passes.iter().map(|it| audit.rows(it)).sum::<usize>()
        };
        let sized =
            Vec::from_iter(requests.iter().filter(|it| is_open(**it)).map(|it| (*it, rows(*it))));
        let total = |some: &[(usize, usize)]| some.iter().map(|it| it.1).sum::<usize>();
        let most = self.batch_rows(total(&sized));
        let of_batch = |batch: Vec<(usize, usize)>| {
            let of_request = |&(index, _): &(usize, usize)| {
                self.requests[index]
                    .passes
                    .iter()
                    .map(move |it| (index, PassAudit::new(self, site, index, it)))
            };
            let (indices, passes): (Vec<_>, Vec<_>) = batch.iter().flat_map(of_request).unzip();
            // What one pass lacks is found again when that is computed alone.
            let mut computed = match (batch.len() > 1).then(|| audit.compute(&passes)) {
                Some(Err(error)) if !error.is::<Missing>() => return Err(error),
                computed => computed.into_iter().flatten().flatten(),
            };
            for (index, pass) in indices.into_iter().zip(passes) {
                let (computed, request) = (computed.next(), &self.requests[index].name);
                let span = tracing::debug_span!(parent: &rank, "audit", ?request, %site);
                if is_open(index)
                    && let Err(error) = span.in_scope(|| audit.check(pass, computed))
                {
                    lock(&self.progress[index]).audit.unfinished =
                        Some(error.downcast::<Missing>()?.0);
                }
            }
            Ok(())
        };
        crate::each(self.in_parallel(), in_batches(sized, |it| total(it) <= most), of_batch)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_batch_takes_neighbours_while_they_fit_and_a_large_item_goes_alone() {
        let batches = super::in_batches(vec![2, 3, 1, 9, 4, 1], |it| it.iter().sum::<i32>() <= 5);
        assert_eq!(batches, [&[2, 3][..], &[1], &[9], &[4, 1]]);
    }
}
