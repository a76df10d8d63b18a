//! Audits one site: runs the reference on the site's inputs, and measures how far each rank's
//! partial is from it.

use anyhow::{Context, Result, ensure};
use tpgate_base::ids::{Rank, TokenId};
use tpgate_evidence::{
    Parity, Setup,
    bounds::{Bounds, NEAR_BOUND},
};
use tpgate_kernels::{Kernels, Perturbed, Tensor};
use tpgate_numerics::{SketchKey, Summary};

use super::{Batch, SiteReference, phases};
use crate::{
    LayerState, Positions, Rows,
    measure::{self, Deviation, SiteSummaries},
};

/// How many perturbed runs of the reference a yardstick is estimated from.
const YARDSTICK_RUNS: u64 = 8;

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
    Summaries {
        ranks: &'a [(Rank, &'a SiteSummaries)],
        /// The key of the sketches at position 0.
        key: SketchKey,
        /// The position of the first generated token.
        decode_start: usize,
    },
    /// Every element, so that the first wrong one can be named.
    Rows(&'a [(Rank, &'a Rows)]),
}

pub struct SiteAudit {
    /// The measurement of each partial, in the order in which they were given.
    pub parity: Vec<Parity>,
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
    let (k, mut audited) = (reference.kernels(), Vec::new());
    for &(positions, input) in inputs.batches {
        let input = input.map(|input| k.fetch(inputs.input_kernels, input)).transpose()?;
        let batch = Batch {
            tokens: &inputs.tokens[positions.range.clone()],
            positions,
            input,
            chosen: Vec::new(),
        };
        if positions.range.start < inputs.start {
            reference.partials(k, &batch, state)?;
        } else {
            audited.push(batch);
        }
    }
    let bounds = Bounds::at(setup, reference.site);
    let routes: Vec<_> = match partials {
        Partials::Summaries { ranks, .. } => {
            ranks.iter().map(|(_, it)| &it.experts.routes[..]).collect()
        }
        Partials::Rows(_) => Vec::new(),
    };
    let mut wrong_routes = vec![None; routes.len()];
    if let Some(experts) = reference.experts() {
        for batch in &mut audited {
            experts.choose(k, batch, (&routes, inputs.start), bounds.tie, &mut wrong_routes)?;
        }
    }
    let auditor = SiteAuditor { reference, batches: &audited, start: inputs.start };
    match partials {
        Partials::Summaries { ranks, key, decode_start } => {
            let mut parity = auditor.of_summaries(bounds, ranks, key, decode_start, state)?;
            parity.iter_mut().zip(wrong_routes).for_each(|(parity, it)| parity.wrong_route = it);
            Ok(SiteAudit { parity, expected: Vec::new() })
        }
        Partials::Rows(ranks) => auditor.of_rows(ranks, state),
    }
}

struct SiteAuditor<'a> {
    reference: &'a SiteReference<'a>,
    /// The batches that the partials belong to.
    batches: &'a [Batch<'a>],
    start: usize,
}

impl SiteAuditor<'_> {
    /// A rank's place among those that the reference was loaded for.
    fn index(&self, rank: Rank) -> Result<usize> {
        let loaded = &self.reference.checked_ranks;
        ensure!(loaded.contains(&rank.0), "the reference was not loaded for rank {rank}");
        Ok(rank.0 - loaded.start)
    }

    /// Returns, for each rank, the summaries of its expected partial over all the batches.
    fn summaries(
        &self,
        k: &dyn Kernels,
        key: SketchKey,
        state: &mut LayerState,
    ) -> Result<Vec<Vec<Summary>>> {
        let mut all = vec![Vec::new(); self.reference.checked_ranks.len()];
        for batch in self.batches {
            let more = self.reference.summaries(k, batch, state, key)?;
            all.iter_mut().zip(more).for_each(|(all, more)| all.extend(more));
        }
        Ok(all)
    }

    fn of_summaries(
        &self,
        bounds: Bounds,
        ranks: &[(Rank, &SiteSummaries)],
        key: SketchKey,
        decode_start: usize,
        state: &mut LayerState,
    ) -> Result<Vec<Parity>> {
        let (k, before) = (self.reference.kernels(), state.snapshot());
        let expected = self.summaries(k, key, state)?;
        let tokens: Vec<TokenId> = self.batches.iter().flat_map(|it| it.tokens).copied().collect();
        let measure_all = |perturbed: &[Vec<Vec<Summary>>]| -> Result<Vec<Parity>> {
            let measure_rank = |&(rank, got): &(Rank, &SiteSummaries)| {
                let index = self.index(rank)?;
                let deviations = measure::deviations(got, &expected[index], &tokens);
                let mut parity =
                    measure::parity(bounds, self.reference.site, rank, self.start, &deviations);
                parity.expert = self.reference.experts().and_then(|experts| {
                    let is_wrong: Vec<bool> =
                        deviations.iter().map(|it| it.stands_out(bounds)).collect();
                    experts.suspect(index, self.batches, &is_wrong)
                });
                let of_run = |run: &Vec<Vec<Summary>>| {
                    run[index].iter().zip(&expected[index]).map(Deviation::of).collect()
                };
                let perturbed: Vec<Vec<Deviation>> = perturbed.iter().map(of_run).collect();
                if bounds.allows_ill_conditioned {
                    (parity.error, parity.ill_conditioned) = phases::set_apart_ill_conditioned(
                        bounds,
                        self.start,
                        &deviations,
                        &perturbed,
                    );
                }
                if bounds.uses_yardstick {
                    parity.phases =
                        phases::measure(bounds, self.start, decode_start, &deviations, &perturbed);
                }
                Ok(parity)
            };
            ranks.iter().map(measure_rank).collect()
        };
        // A yardstick can only widen a bound, so it is measured only if a value is near its bound
        // without one. It never reads the ranks' partials, so a fault cannot change it.
        let parity = measure_all(&[])?;
        let is_near_bound = |parity: &Parity| bounds.ratio(parity).exceeds(NEAR_BOUND);
        if !((bounds.uses_yardstick || bounds.allows_ill_conditioned)
            && parity.iter().any(is_near_bound))
        {
            return Ok(parity);
        }
        let perturbed_run = |seed| {
            let perturbed = Perturbed::new(k, seed);
            self.summaries(&perturbed, key, &mut state.perturbed_copy(&perturbed, &before)?)
        };
        measure_all(&(0..YARDSTICK_RUNS).map(perturbed_run).collect::<Result<Vec<_>>>()?)
    }

    fn of_rows(&self, ranks: &[(Rank, &Rows)], state: &mut LayerState) -> Result<SiteAudit> {
        let (k, mut expected) = (self.reference.kernels(), Vec::<Rows>::new());
        for batch in self.batches {
            for (index, partial) in self.reference.partials(k, batch, state)?.iter().enumerate() {
                let rows =
                    Rows::new(batch.positions.range.start, partial.cols, &*k.download(partial)?);
                match expected.get_mut(index) {
                    Some(earlier) => earlier.append(rows),
                    None => expected.push(rows),
                }
            }
        }
        let measure_rank = |&(rank, got): &(Rank, &Rows)| {
            let shape = |rows: &Rows| (rows.start, rows.cols, rows.values.len());
            let expected = expected.get(self.index(rank)?).filter(|it| shape(it) == shape(got));
            let expected = expected.context("the run's captures do not fit this checkpoint")?;
            Ok(Parity::new(self.reference.site, rank, got.errors(expected, &expected.norms())))
        };
        Ok(SiteAudit { parity: ranks.iter().map(measure_rank).collect::<Result<_>>()?, expected })
    }
}
