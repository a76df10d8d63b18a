//! Audits one block, its sum, and the addition that follows it.

mod dense;
mod expected;
mod experts;
mod recorded;
mod sharding;
mod variants;

use std::{ops::Range, slice};

use anyhow::Result;
use dense::RecordedDense;
use expected::{Both, Expected, RecordedBlock, Terms};
use experts::RecordedExperts;
pub use recorded::Outputs;
use tpgate_base::{
    ids::{Op, Site},
    sync::lock,
};
use tpgate_evidence::{
    measurement::{Measurement, Stage},
    rounding::Rounding,
    tap::TensorName,
};
use tpgate_model::{Addition, RmsNorm};
use tpgate_numerics::projection::{Lanes, Sketch};

use super::{
    Auditor,
    batches::SiteAudit,
    pass::{Missing, PassAudit, places},
    stream,
    sums::{self, SumRow},
};
use crate::{
    ByRank, causes::no_other_cause, reference::sharding::Split, sample::Sample,
    yardstick::Yardstick,
};

/// How many neighbouring tokens have their yardstick refined together.
const YARDSTICK_GROUP: usize = 16;

pub struct BlockAudit<'a> {
    /// It is absent if the tap did not say which columns each rank has.
    block: Option<Box<dyn RecordedBlock + 'a>>,
    addition: Addition,
    next: Site,
}

/// What a block's samples are made from.
struct Evidence<'a> {
    terms: &'a Terms,
    expected: &'a Expected,
    outputs: &'a Outputs,
    yardstick: Yardstick<'a>,
    /// The rounding of one value, and that of the block's products.
    rounding: f32,
    products: Rounding,
    first: usize,
    /// Whether the bias is a shared expert, which has rounding errors of its own.
    bias_is_computed: bool,
}

impl<'a> BlockAudit<'a> {
    /// `last_split` is how the previous block of experts was found to be divided.
    pub fn load(
        auditor: &'a Auditor,
        site: Site,
        next: Site,
        last_split: &mut Option<Split>,
    ) -> Result<Self> {
        let block = match site.op {
            Op::Moe => Some(Box::new(RecordedExperts::load(auditor, site, last_split)?) as _),
            _ => RecordedDense::load(auditor, site, None)?.map(|it| Box::new(it) as _),
        };
        Ok(Self { block, addition: auditor.reference().addition(site)?, next })
    }

    fn block(&self, site: Site) -> Result<&dyn RecordedBlock, Missing> {
        self.block.as_deref().ok_or_else(|| {
            Missing(format!(
                "the tap did not find the projection that ends {site} on every rank; if it is not \
                 called `o_proj`, `out_proj` or `down_proj`, give the tap `names`"
            ))
        })
    }
}

impl SiteAudit for BlockAudit<'_> {
    type Together = (Outputs, Expected);

    fn compute(&self, passes: &[PassAudit]) -> Result<Vec<Self::Together>> {
        let PassAudit { auditor, site, .. } = passes[0];
        let block = self.block(site)?;
        let rows =
            Vec::from_iter(passes.iter().flat_map(|it| &it.pass.rows[it.positions()]).copied());
        let all = Outputs::read(auditor, site, &rows, block.terms().is_sharded())?;
        let expected = block.expected(passes, &all)?;
        Ok(places(passes).map(|rows| all.part(rows)).zip(expected).collect())
    }

    fn check(&self, mut pass: PassAudit, computed: Option<Self::Together>) -> Result<()> {
        let (site, block) = (pass.site, self.block(pass.site)?);
        let (residual, terms) = (stream::check_norm(&mut pass, block.norm())?, block.terms());
        if block.rounds_all_tokens_alike() {
            pass.series.groups.join();
        }
        let (pass, series) = (&pass, &pass.series);
        let alone = || self.compute(slice::from_ref(pass)).map(|mut it| it.remove(0));
        let (outputs, expected) = computed.map_or_else(alone, Ok)?;
        let both = Both { pass, expected: &expected, outputs: &outputs };
        let run = |spans: &[Range<usize>], seed| block.perturbed_run(both, spans, seed);
        let project = |spans: &[Range<usize>], seed| block.perturbed_projection(both, spans, seed);
        let has_failed_before =
            lock(pass.progress).first_failure.is_some_and(|first| first.0 < site);
        let unmeasured = || Yardstick::new(&run, pass.positions(), YARDSTICK_GROUP);
        let mut evidence = Evidence {
            terms,
            expected: &expected,
            outputs: &outputs,
            yardstick: unmeasured(),
            rounding: pass.auditor.rounding(),
            products: series.rounding,
            first: pass.positions().start,
            bias_is_computed: site.op == Op::Moe && !expected.biases.is_empty(),
        };
        let adds_expert_to_sum = evidence.bias_is_computed && evidence.share_after_sum() > 0.5;
        if expected.heads.is_none() && outputs.has_unseen_partials() || adds_expert_to_sum {
            evidence.yardstick.measure_all()?;
        }
        if pass.pass.has_prefix() || !site.has_history() {
            let (stage, mut samples) = match &expected.heads {
                Some(heads) => (Stage::Heads, heads.samples.clone()),
                None => (Stage::Partial, evidence.compare_partials()),
            };
            evidence.yardstick.set_noise(series, stage, &mut samples, has_failed_before)?;
            let test = |at: &[usize], causes| block.test_causes(both, at, causes);
            let mut measured = pass.check(stage, &samples, &test)?;
            if site.op == Op::Moe {
                experts::note_experts(both, &samples, &mut measured);
            }
            pass.record(measured);
        }
        if expected.heads.is_some() {
            // The partials were computed from the engine's own heads, and are rounded just once.
            evidence.yardstick = unmeasured();
            let (mut stage, mut samples) = (Stage::Projection, evidence.compare_partials());
            if block.rounds_again_after_heads() {
                // Two correct engines may round those steps apart, which takes a yardstick.
                stage = Stage::Partial;
                evidence.yardstick = Yardstick::new(&project, pass.positions(), YARDSTICK_GROUP);
                if outputs.has_unseen_partials() {
                    evidence.yardstick.measure_all()?;
                }
                evidence.yardstick.set_noise(series, stage, &mut samples, has_failed_before)?;
            }
            let measured = pass.check(stage, &samples, &no_other_cause)?;
            pass.record(measured);
        }

        let measure = |stage, rows: &[SumRow]| sums::measure(series, stage, rows, &terms.term_of);
        pass.record(measure(Stage::UnseenPartials, &evidence.unseen_sums()));
        let all_reduces = evidence.all_reduces();
        pass.record(measure(Stage::Sum, &all_reduces));
        stream::check_copies(pass, Stage::ResultCopies, |rank, row| outputs.results[rank][row]);
        let after = pass.required(self.next, TensorName::Residual)?;
        let [mut additions, deferred] = match &self.addition.norm {
            None => evidence.additions([&residual, &after], self.addition.multiplier),
            // The norm's input must be the block's sum.
            Some(_) => {
                let zeros = vec![vec![Sketch::default(); pass.positions().len()]; after.len()];
                evidence.additions([&zeros, &pass.required(site, TensorName::PostNormInput)?], 1.0)
            }
        };
        if let Some(norm) = &self.addition.norm {
            pass.record(measure(Stage::Sum, &std::mem::take(&mut additions)));
            additions = normed_additions(pass, norm, [&residual, &after])?;
        }
        pass.record(measure(Stage::Sum, &deferred));
        stream::check_hand_over(pass, self.next)?;
        let additions = measure(Stage::Addition, &additions).into_iter();
        pass.record(additions.map(|it| Measurement { site: self.next, ..it }));
        lock(pass.progress).audit.sums_checked += all_reduces.len() + deferred.len();
        Ok(())
    }
}

/// One token's addition to the residual, in which each rank should have added its own of `terms`.
fn addition_row(
    position: usize,
    rounding: f32,
    size: f32,
    growth: impl Iterator<Item = Lanes>,
    terms: &[Lanes],
) -> SumRow {
    SumRow {
        position,
        excess: growth.zip(terms).map(|(grown, term)| grown.minus(*term)).collect(),
        noise: rounding * (size + terms[0].length() as f32),
        terms: vec![terms[0]],
        bias: Lanes::default(),
    }
}

/// The additions of a model that normalises each block's sum.
fn normed_additions(
    pass: &PassAudit,
    norm: &RmsNorm,
    [before, after]: [&ByRank<Sketch>; 2],
) -> Result<Vec<SumRow>> {
    let terms = stream::normed(pass, norm, TensorName::PostNormInput)?;
    let of_row = |(row, (position, term)): (usize, (usize, Sketch))| {
        let growth = before.iter().zip(after).map(|(a, b)| b[row].lanes.minus(a[row].lanes));
        addition_row(
            position,
            pass.auditor.rounding(),
            before[0][row].norm + term.norm,
            growth,
            &vec![term.lanes; after.len()],
        )
    };
    Ok(pass.positions().zip(terms).enumerate().map(of_row).collect())
}

impl Evidence<'_> {
    /// The share of the bias that no rank puts into its partial.
    fn share_after_sum(&self) -> f32 {
        let shares = self.terms.rank_of_term.iter().map(|&rank| self.expected.bias_shares[rank]);
        1.0 - shares.sum::<f32>()
    }

    fn rows(&self) -> Range<usize> {
        0..self.outputs.partials[0].len()
    }

    /// Each sample has the noise of one product.
    fn compare_partials(&self) -> ByRank<Sample> {
        let of_rank = |rank: usize| {
            let of_row = |row: usize| {
                let got = self.outputs.partials[rank][row]?;
                let expected = self.expected.partial(rank, row);
                // Rows of a rank that has none of a token's experts would only dilute the means.
                if got.norm == 0.0 && expected.norm == 0.0 && !self.expected.chosen.is_empty() {
                    return None;
                }
                let sample = Sample::of_sketches(self.first + row, &got, &expected);
                Some(sample.with_noise(self.products.size).allowing_for(self.products))
            };
            self.rows().filter_map(of_row).collect()
        };
        (0..self.terms.term_of.len()).map(of_rank).collect()
    }

    /// A sum of `terms`, to which `bias_share` of the bias is added, and each rank's `results`.
    fn sum(&self, row: usize, terms: &[Sketch], bias_share: f32, results: &[Lanes]) -> SumRow {
        let bias = self.expected.bias(row);
        let moved = self
            .yardstick
            .at(self.terms.term_of.len(), row)
            .max(self.products.noise(0.0) * bias.norm);
        let bias_noise = if self.bias_is_computed { bias_share.abs() * moved } else { 0.0 };
        let total = Lanes::total(terms.iter().map(|term| term.lanes)).plus(bias_share, bias.lanes);
        let size = terms.iter().map(|term| term.norm).sum::<f32>() + bias_share.abs() * bias.norm;
        SumRow {
            position: self.first + row,
            terms: terms.iter().map(|term| term.lanes).collect(),
            bias: bias.lanes,
            excess: results.iter().map(|result| result.minus(total)).collect(),
            // A library may round after each term that it adds.
            noise: bias_noise
                .hypot(self.rounding * size * (terms.len().max(2) as f32 - 1.0).sqrt()),
        }
    }

    /// The sum of the engine's partials, if it showed them.
    fn sum_of_partials(&self, row: usize, results: &[Lanes]) -> Option<SumRow> {
        let terms: Option<Vec<_>> =
            self.terms.rank_of_term.iter().map(|&at| self.outputs.partials[at][row]).collect();
        Some(self.sum(row, &terms?, self.share_after_sum(), results))
    }

    fn all_reduces(&self) -> Vec<SumRow> {
        let of_row = |row| self.sum_of_partials(row, &self.outputs.result_lanes(row)?);
        self.rows().filter(|_| self.terms.is_sharded()).filter_map(of_row).collect()
    }

    /// Where the partials were not seen, the reference's stand in for them.
    fn unseen_sums(&self) -> Vec<SumRow> {
        let ranks = &self.terms.rank_of_term;
        let of_row = |row: usize| {
            let results = self.outputs.result_lanes(row)?;
            let term = |&rank: &usize| self.expected.with_share(rank, row, 0.0);
            let mut sum = self.sum(row, &Vec::from_iter(ranks.iter().map(term)), 1.0, &results);
            sum.noise =
                ranks.iter().fold(sum.noise, |noise, &at| noise.hypot(self.yardstick.at(at, row)));
            Some(sum)
        };
        self.rows().filter(|row| !self.outputs.has_partials(*row)).filter_map(of_row).collect()
    }

    /// Returns the additions of results to the residual. Where no result was seen, what the
    /// residual grew by stands in for it, and those sums are returned second. The residual is
    /// divided by the `multiplier` that the model applies to each result.
    fn additions(&self, residuals: [&ByRank<Sketch>; 2], multiplier: f32) -> [Vec<SumRow>; 2] {
        let ([before, after], mut additions, mut deferred) = (residuals, Vec::new(), Vec::new());
        for row in self.rows() {
            let growth = before.iter().zip(after).map(|(a, b)| b[row].lanes.minus(a[row].lanes));
            let growth = growth.map(|grown| Lanes::default().plus(multiplier.recip(), grown));
            let size = before[0][row].norm / multiplier;
            if let Some(results) = self.outputs.result_lanes(row) {
                additions.push(addition_row(
                    self.first + row,
                    self.rounding,
                    size,
                    growth,
                    &results,
                ));
            } else if let Some(mut sum) = self.sum_of_partials(row, &Vec::from_iter(growth)) {
                sum.noise += self.rounding * size;
                deferred.push(sum);
            }
        }
        [additions, deferred]
    }
}
