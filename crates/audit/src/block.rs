//! Audits one block, its sum, and the addition that follows it.

mod altered;
mod dense;
mod expected;
mod experts;
mod recorded;
mod sharding;
mod variants;
mod yardstick;

use std::ops::Range;

use anyhow::Result;
use dense::DenseReference;
use expected::{BlockReference, Expected, Terms};
use experts::ExpertReference;
use recorded::Outputs;
pub use sharding::Split;
use tpgate_base::ids::{Op, Site};
use tpgate_evidence::{
    audit::{ProductNoise, Sample},
    stage::Stage,
    tap::TensorName,
};
use tpgate_numerics::projection::{Lanes, Sketch};
use yardstick::Yardstick;

use crate::{
    Auditor,
    pass::{ByRank, MIN_NORM, Missing, PassAudit, sample_of_sketches},
    stream,
    sums::{self, SumRow},
};

/// Every block rounds several times in a row, so its yardstick is taken to be at least this many
/// roundings. Most MLPs are within their bounds without one.
const MIN_YARDSTICK: f32 = 2.5;

pub struct BlockAudit {
    /// It is absent if the tap did not say which columns each rank has.
    reference: Option<Box<dyn BlockReference>>,
    next: Site,
}

/// What a block's samples are made from, whatever the yardstick.
struct Evidence<'a> {
    terms: &'a Terms,
    expected: &'a Expected,
    outputs: &'a Outputs,
    rounding: f32,
    products: ProductNoise,
    first: usize,
    /// Whether the bias is a shared expert, which has rounding errors of its own.
    bias_is_computed: bool,
}

impl BlockAudit {
    pub fn load(auditor: &Auditor, site: Site, next: Site) -> Result<Self> {
        Ok(Self {
            reference: DenseReference::load(auditor, site, None)?.map(|it| Box::new(it) as _),
            next,
        })
    }

    /// `last_split` is how the previous block of experts was found to be divided.
    pub fn of_experts(
        auditor: &Auditor,
        site: Site,
        next: Site,
        last_split: &mut Option<Split>,
    ) -> Result<Self> {
        Ok(Self {
            reference: Some(Box::new(ExpertReference::load(auditor, site, last_split)?)),
            next,
        })
    }

    pub fn check(&self, pass: &mut PassAudit) -> Result<()> {
        let site = pass.site;
        let reference = self.reference.as_deref().ok_or_else(|| {
            Missing(format!(
                "the tap did not find the projection that ends {site} on every rank; if it is not \
                 called `o_proj`, `out_proj` or `down_proj`, give the tap `names`"
            ))
        })?;
        let (residual, terms) = (stream::check_norm(pass, reference.norm())?, reference.terms());
        if reference.rounds_all_tokens_alike() {
            pass.groups.join();
        }
        let rows = &pass.pass.rows[pass.positions()];
        let outputs = Outputs::read(pass.auditor, site, rows, terms.is_sharded())?;
        let expected = reference.expected(pass, &outputs)?;
        let evidence = Evidence {
            terms,
            expected: &expected,
            outputs: &outputs,
            rounding: pass.auditor.rounding(),
            products: pass.auditor.products(site),
            first: pass.positions().start,
            bias_is_computed: site.op == Op::Moe && !expected.biases.is_empty(),
        };

        let stage = if expected.heads.is_some() { Stage::Heads } else { Stage::Partial };
        let (mut yardstick, block) = (Yardstick::new(pass), (reference, &expected));
        let adds_expert_to_sum = evidence.bias_is_computed && evidence.share_after_sum() > 0.5;
        if expected.heads.is_none() && outputs.has_unseen_partials() || adds_expert_to_sum {
            yardstick.measure_all(pass, block)?;
        }
        if pass.pass.has_prefix() || !site.has_history() {
            let compared = yardstick.compare(pass, block, stage, |it| evidence.of_block(it))?;
            pass.record(site, stage, &compared, None);
            let samples = evidence.of_block(&yardstick);
            let test = |pass: &PassAudit, positions: &[usize], causes| {
                reference.test_causes(pass, (&expected, &outputs), positions, causes)
            };
            pass.explain(stage, &samples, &test)?;
            pass.seek_causes(stage, &samples, &test)?;
            if stage == Stage::Partial {
                pass.note_smallest_factor(stage, &samples);
            }
            if site.op == Op::Moe {
                experts::note_experts(pass, &expected, &samples);
            }
        }
        if expected.heads.is_some() {
            // The partials were computed from the engine's own heads, and are rounded just once.
            yardstick = Yardstick::new(pass);
            let samples = evidence.of_partials(&yardstick, evidence.products.rounding);
            pass.judge(Stage::Projection, &samples);
            pass.explain(Stage::Projection, &samples, &|_, _, _| Ok(Vec::new()))?;
            pass.note_smallest_factor(Stage::Projection, &samples);
        }

        let term_of = &terms.term_of;
        sums::check(pass, site, Stage::UnseenPartials, &evidence.of_unseen(&yardstick), term_of);
        let all_reduces = evidence.of_all_reduces(&yardstick);
        sums::check(pass, site, Stage::Sum, &all_reduces, term_of);
        stream::check_copies(pass, Stage::ResultCopies, |rank, row| outputs.results[rank][row]);
        let after = pass.required(self.next, TensorName::Residual)?;
        let multiplier = pass.auditor.checkpoint.config.multipliers.residual;
        let [additions, deferred] =
            evidence.of_additions(&yardstick, [&residual, &after], multiplier);
        sums::check(pass, site, Stage::Sum, &deferred, term_of);
        sums::check(pass, self.next, Stage::Addition, &additions, &[]);
        pass.audit.sums_checked += all_reduces.len() + deferred.len();
        Ok(())
    }
}

impl Evidence<'_> {
    /// The share of the bias that no rank puts into its partial.
    fn share_after_sum(&self) -> f32 {
        1.0 - self
            .terms
            .rank_of_term
            .iter()
            .map(|&rank| self.expected.bias_shares[rank])
            .sum::<f32>()
    }

    fn rows(&self) -> Range<usize> {
        0..self.outputs.partials[0].len()
    }

    /// The samples of the part of the block that magnifies rounding errors.
    fn of_block(&self, yardstick: &Yardstick) -> ByRank<Sample> {
        let floor = MIN_YARDSTICK * self.products.rounding;
        let Some(heads) = &self.expected.heads else { return self.of_partials(yardstick, floor) };
        let of_rank = |rank: usize| {
            let with_noise = |row: usize| {
                let size = f64::from(heads.norms[rank][row]).max(MIN_NORM) as f32;
                let noise = floor.max(yardstick.at(rank, row) / size);
                self.products.allow_for_truncation(Sample { noise, ..heads.samples[rank][row] })
            };
            self.rows().map(with_noise).collect()
        };
        (0..self.terms.term_of.len()).map(of_rank).collect()
    }

    fn of_partials(&self, yardstick: &Yardstick, floor: f32) -> ByRank<Sample> {
        let of_rank = |rank: usize| {
            let of_row = |row: usize| {
                let got = self.outputs.partials[rank][row]?;
                let expected = self.expected.partial(rank, row);
                // Rows of a rank that has none of a token's experts would only dilute the means.
                if got.norm == 0.0 && expected.norm == 0.0 && !self.expected.chosen.is_empty() {
                    return None;
                }
                let size = f64::from(expected.norm).max(MIN_NORM) as f32;
                let noise = floor.max(yardstick.at(rank, row) / size);
                let sample = sample_of_sketches(self.first + row, &got, &expected, noise);
                Some(self.products.allow_for_truncation(sample))
            };
            self.rows().filter_map(of_row).collect()
        };
        (0..self.terms.term_of.len()).map(of_rank).collect()
    }

    /// A sum of `terms`, to which `bias_share` of the bias is added, and each rank's `results`.
    fn sum(
        &self,
        yardstick: &Yardstick,
        row: usize,
        terms: &[Sketch],
        bias_share: f32,
        results: &[Lanes],
    ) -> SumRow {
        let bias = self.expected.bias(row);
        let bias_noise = match self.bias_is_computed {
            true => {
                bias_share.abs()
                    * yardstick.of_bias(row).max(MIN_YARDSTICK * self.rounding * bias.norm)
            }
            false => 0.0,
        };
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
    fn sum_of_partials(
        &self,
        yardstick: &Yardstick,
        row: usize,
        results: &[Lanes],
    ) -> Option<SumRow> {
        let terms: Option<Vec<_>> =
            self.terms.rank_of_term.iter().map(|&at| self.outputs.partials[at][row]).collect();
        Some(self.sum(yardstick, row, &terms?, self.share_after_sum(), results))
    }

    fn of_all_reduces(&self, yardstick: &Yardstick) -> Vec<SumRow> {
        let of_row = |row| self.sum_of_partials(yardstick, row, &self.outputs.result_lanes(row)?);
        self.rows().filter(|_| self.terms.is_sharded()).filter_map(of_row).collect()
    }

    /// Where the partials were not seen, the reference's stand in for them.
    fn of_unseen(&self, yardstick: &Yardstick) -> Vec<SumRow> {
        let ranks = &self.terms.rank_of_term;
        let of_row = |row: usize| {
            let results = self.outputs.result_lanes(row)?;
            let term = |&rank: &usize| self.expected.with_share(rank, row, 0.0);
            let mut sum =
                self.sum(yardstick, row, &Vec::from_iter(ranks.iter().map(term)), 1.0, &results);
            sum.noise =
                ranks.iter().fold(sum.noise, |noise, &at| noise.hypot(yardstick.at(at, row)));
            Some(sum)
        };
        self.rows().filter(|row| !self.outputs.has_partials(*row)).filter_map(of_row).collect()
    }

    /// Returns the additions of results to the residual. Where no result was seen, what the residual
    /// grew by stands in for it, and those sums are returned second. The residual is divided by the
    /// `multiplier` that the model applies to each result.
    fn of_additions(
        &self,
        yardstick: &Yardstick,
        [before, after]: [&ByRank<Sketch>; 2],
        multiplier: f32,
    ) -> [Vec<SumRow>; 2] {
        let (mut additions, mut deferred) = (Vec::new(), Vec::new());
        for row in self.rows() {
            let growth = before.iter().zip(after).map(|(a, b)| b[row].lanes.minus(a[row].lanes));
            let growth = growth.map(|grown| Lanes::default().plus(multiplier.recip(), grown));
            let size = before[0][row].norm / multiplier;
            if let Some(results) = self.outputs.result_lanes(row) {
                additions.push(SumRow {
                    position: self.first + row,
                    excess: growth.zip(&results).map(|(grown, sum)| grown.minus(*sum)).collect(),
                    noise: self.rounding * (size + results[0].length() as f32),
                    terms: vec![results[0]],
                    bias: Lanes::default(),
                });
            } else if let Some(mut sum) =
                self.sum_of_partials(yardstick, row, &Vec::from_iter(growth))
            {
                sum.noise += self.rounding * size;
                deferred.push(sum);
            }
        }
        [additions, deferred]
    }
}
