//! Audits one site: runs the reference on the site's inputs, and measures how far each rank's
//! partial is from it.

use anyhow::{Context, Result, ensure};
use tpgate_base::ids::{Rank, TokenId};
use tpgate_evidence::{ErrorSeries, Setup, bounds::Bounds};
use tpgate_kernels::{Kernels, Tensor};
use tpgate_numerics::Summary;

use crate::{
    LayerState, Positions, Rows,
    measure::{self, SiteSummaries},
    reference::SiteReference,
};

/// The inputs that the ranks had at a site.
pub struct SiteInputs<'a> {
    /// The tokens of the whole sequence, by position.
    pub tokens: &'a [TokenId],
    /// Consecutive batches of positions, each with the residual stream at the site's input. The
    /// embedding has no such input.
    pub batches: &'a [(&'a Positions<'a>, Option<&'a Tensor>)],
    /// The back end that holds those tensors.
    pub input_kernels: &'a dyn Kernels,
    /// The first position of the partials. A batch must begin there. Earlier batches only build up
    /// the reference's KV cache or recurrent state.
    pub start: usize,
}

/// The partials to audit, each with the rank that it is from.
pub enum Partials<'a> {
    /// A summary for each token, which is all that ranks send each other during a run.
    Summaries(&'a [(Rank, &'a SiteSummaries)]),
    /// Every element, so that the first wrong one can be named.
    Rows(&'a [(Rank, &'a Rows)]),
}

pub struct SiteAudit {
    /// The relative error of each partial, in the order in which they were given.
    pub errors: Vec<ErrorSeries>,
    /// The expected partial of each rank that the reference was loaded for. It is empty unless the
    /// partials were given as [`Partials::Rows`].
    pub expected: Vec<Rows>,
}

/// Runs the reference on the inputs, continuing from `state`, and measures the partials against it.
/// The parity check, its recheck and `replay` all get their errors from this function.
pub fn audit_site(
    reference: &SiteReference,
    setup: &Setup,
    inputs: &SiteInputs,
    state: &mut LayerState,
    partials: Partials,
) -> Result<SiteAudit> {
    let SiteInputs { tokens, batches, input_kernels, start } = *inputs;
    let mut summaries: Vec<Vec<Summary>> = vec![Vec::new(); reference.checked_ranks.len()];
    let mut expected: Vec<Rows> = Vec::new();
    for &(positions, input) in batches {
        let (first, batch_tokens) = (positions.range.start, &tokens[positions.range.clone()]);
        if first < start {
            reference.partials(input_kernels, batch_tokens, input, positions, state)?;
        } else if let Partials::Summaries(_) = partials {
            let batch =
                reference.summaries(input_kernels, batch_tokens, input, positions, state)?;
            summaries.iter_mut().zip(batch).for_each(|(all, more)| all.extend(more));
        } else {
            let batch = reference.partials(input_kernels, batch_tokens, input, positions, state)?;
            for (index, partial) in batch.iter().enumerate() {
                let rows = Rows::new(first, partial.cols, &*reference.kernels().download(partial)?);
                match expected.get_mut(index) {
                    Some(earlier) => earlier.append(rows),
                    None => expected.push(rows),
                }
            }
        }
    }

    let index = |rank: Rank| {
        let loaded = &reference.checked_ranks;
        ensure!(loaded.contains(&rank.0), "the reference was not loaded for rank {rank}");
        Ok(rank.0 - loaded.start)
    };
    let errors: Result<Vec<ErrorSeries>> = match partials {
        Partials::Summaries(all) => {
            let bounds = Bounds::at(setup, reference.site);
            let errors = |&(rank, got): &(Rank, &SiteSummaries)| {
                Ok(measure::parity(bounds, start, got, &summaries[index(rank)?], &tokens[start..]))
            };
            all.iter().map(errors).collect()
        }
        Partials::Rows(all) => {
            let errors = |&(rank, got): &(Rank, &Rows)| {
                let shape = |rows: &Rows| (rows.start, rows.cols, rows.values.len());
                let expected = expected.get(index(rank)?).filter(|it| shape(it) == shape(got));
                let expected = expected.context("the run's captures do not fit this checkpoint")?;
                Ok(got.errors(expected, &expected.norms()))
            };
            all.iter().map(errors).collect()
        }
    };
    Ok(SiteAudit { errors: errors?, expected })
}
