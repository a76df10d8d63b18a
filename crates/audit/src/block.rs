//! Audits one attention, DeltaNet or MLP block, its sum, and the addition that follows it.

mod recompute;
mod recorded;
mod yardstick;

use std::ops::Range;

use anyhow::Result;
use recompute::{Expected, Weights};
use recorded::Outputs;
use tpgate_base::ids::Site;
use tpgate_evidence::{
    audit::{Sample, Stage},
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
    weights: Option<Weights>,
    next: Site,
}

/// What a block's samples are made from, whatever the yardstick.
struct Evidence<'a> {
    weights: &'a Weights,
    expected: &'a Expected,
    outputs: &'a Outputs,
    /// The share of the bias that each rank put into its partial.
    bias_shares: Vec<f32>,
    rounding: f32,
    first: usize,
}

impl BlockAudit {
    pub fn load(auditor: &Auditor, site: Site, next: Site) -> Result<Self> {
        Ok(Self { weights: Weights::load(auditor, site)?, next })
    }

    pub fn check(&self, pass: &mut PassAudit) -> Result<()> {
        let site = pass.site;
        let weights = self.weights.as_ref().ok_or_else(|| {
            Missing(format!(
                "the tap did not find the projection that ends {site} on every rank; if it is not \
                 called `o_proj`, `out_proj` or `down_proj`, give the tap `names`"
            ))
        })?;
        let residual = stream::check_norm(pass, &weights.block.norm)?;
        let outputs = Outputs::read(pass, weights.is_sharded())?;
        let expected = weights.expected(pass)?;
        let evidence = Evidence::new(pass, weights, &expected, &outputs);

        let stage = if expected.heads.is_some() { Stage::Heads } else { Stage::Partial };
        let (mut yardstick, block) = (Yardstick::new(pass), (weights, &expected));
        if expected.heads.is_none() && outputs.has_unseen_partials() {
            yardstick.measure_all(pass, block)?;
        }
        let compared = yardstick.compare(pass, block, stage, |it| evidence.of_block(it))?;
        pass.record(site, stage, &compared, None);
        if expected.heads.is_some() {
            // The partials were computed from the engine's own heads, and are rounded just once.
            yardstick = Yardstick::new(pass);
            pass.judge(Stage::Projection, &evidence.of_partials(&yardstick, evidence.rounding));
        }

        let term_of = &weights.term_of;
        sums::check(pass, site, Stage::UnseenPartials, &evidence.of_unseen(&yardstick), term_of);
        let all_reduces = evidence.of_all_reduces();
        sums::check(pass, site, Stage::Sum, &all_reduces, term_of);
        stream::check_copies(pass, Stage::ResultCopies, |rank, row| outputs.results[rank][row]);
        let after = pass.required(self.next, TensorName::Residual)?;
        let [additions, deferred] = evidence.of_additions(&residual, &after);
        sums::check(pass, site, Stage::Sum, &deferred, term_of);
        sums::check(pass, self.next, Stage::Addition, &additions, &[]);
        pass.audit.sums_checked += all_reduces.len() + deferred.len();
        Ok(())
    }
}

impl<'a> Evidence<'a> {
    fn new(
        pass: &PassAudit,
        weights: &'a Weights,
        expected: &'a Expected,
        outputs: &'a Outputs,
    ) -> Self {
        // Engines add the bias on one rank, or a part of it on each, or after the all-reduce.
        let share = |rank: usize| {
            let distance = |share: &f32| -> f64 {
                let rows = outputs.partials[rank].iter().enumerate();
                rows.filter_map(|(row, got)| {
                    Some(got.as_ref()?.distance(&expected.partial(weights, rank, row, *share)))
                })
                .filter(|distance| distance.is_finite())
                .sum()
            };
            let shares = [0.0, 1.0, 1.0 / weights.term_of.len() as f32];
            match (weights.is_sharded(), weights.bias.is_some()) {
                (false, _) => 1.0,
                (true, false) => 0.0,
                (true, true) => shares
                    .into_iter()
                    .min_by(|a, b| distance(a).total_cmp(&distance(b)))
                    .unwrap_or(0.0),
            }
        };
        let bias_shares = (0..weights.term_of.len()).map(share).collect();
        let (rounding, first) = (pass.auditor.rounding(), pass.positions().start);
        Self { weights, expected, outputs, bias_shares, rounding, first }
    }

    fn rows(&self) -> Range<usize> {
        0..self.outputs.partials[0].len()
    }

    /// The samples of the part of the block that magnifies rounding errors.
    fn of_block(&self, yardstick: &Yardstick) -> ByRank<Sample> {
        let floor = MIN_YARDSTICK * self.rounding;
        let Some(heads) = &self.expected.heads else { return self.of_partials(yardstick, floor) };
        let of_rank = |rank: usize| {
            let with_noise = |row: usize| {
                let size = f64::from(heads.sketches[rank][row].norm).max(MIN_NORM) as f32;
                let noise = floor.max(yardstick.at(rank, row) / size);
                Sample { noise, ..heads.samples[rank][row] }
            };
            self.rows().map(with_noise).collect()
        };
        (0..self.bias_shares.len()).map(of_rank).collect()
    }

    fn of_partials(&self, yardstick: &Yardstick, floor: f32) -> ByRank<Sample> {
        let of_rank = |rank: usize| {
            let of_row = |row: usize| {
                let got = self.outputs.partials[rank][row]?;
                let expected =
                    self.expected.partial(self.weights, rank, row, self.bias_shares[rank]);
                let size = f64::from(expected.norm).max(MIN_NORM) as f32;
                let noise = floor.max(yardstick.at(rank, row) / size);
                Some(sample_of_sketches(self.first + row, &got, &expected, noise))
            };
            self.rows().filter_map(of_row).collect()
        };
        (0..self.bias_shares.len()).map(of_rank).collect()
    }

    /// A sum of `terms`, to which `bias_share` of the bias is added, and each rank's `results`.
    fn sum(&self, row: usize, terms: &[Sketch], bias_share: f32, results: &[Lanes]) -> SumRow {
        let bias = self.weights.bias.as_ref().map(|bias| bias.sketch).unwrap_or_default();
        let total = Lanes::total(terms.iter().map(|term| term.lanes)).plus(bias_share, bias.lanes);
        let size = terms.iter().map(|term| term.norm).sum::<f32>() + bias_share.abs() * bias.norm;
        SumRow {
            position: self.first + row,
            terms: terms.iter().map(|term| term.lanes).collect(),
            bias: bias.lanes,
            excess: results.iter().map(|result| result.minus(total)).collect(),
            // A library may round after each term that it adds.
            noise: self.rounding * size * (terms.len().max(2) as f32 - 1.0).sqrt(),
        }
    }

    /// The sum of the engine's partials, if it showed them.
    fn sum_of_partials(&self, row: usize, results: &[Lanes]) -> Option<SumRow> {
        let ranks = self.weights.rank_of_term.iter();
        let terms: Option<Vec<_>> =
            ranks.clone().map(|&at| self.outputs.partials[at][row]).collect();
        let bias_share = 1.0 - ranks.map(|&rank| self.bias_shares[rank]).sum::<f32>();
        Some(self.sum(row, &terms?, bias_share, results))
    }

    fn of_all_reduces(&self) -> Vec<SumRow> {
        let of_row = |row| self.sum_of_partials(row, &self.outputs.result_lanes(row)?);
        self.rows().filter(|_| self.weights.is_sharded()).filter_map(of_row).collect()
    }

    /// Where the partials were not seen, the reference's stand in for them.
    fn of_unseen(&self, yardstick: &Yardstick) -> Vec<SumRow> {
        let ranks = &self.weights.rank_of_term;
        let of_row = |row: usize| {
            let results = self.outputs.result_lanes(row)?;
            let term = |&rank: &usize| self.expected.partial(self.weights, rank, row, 0.0);
            let mut sum = self.sum(row, &Vec::from_iter(ranks.iter().map(term)), 1.0, &results);
            sum.noise =
                ranks.iter().fold(sum.noise, |noise, &at| noise.hypot(yardstick.at(at, row)));
            Some(sum)
        };
        self.rows().filter(|row| !self.outputs.has_partials(*row)).filter_map(of_row).collect()
    }

    /// Returns the additions of results to the residual. Where no result was seen, what the residual
    /// grew by stands in for it, and those sums are returned second.
    fn of_additions(&self, before: &ByRank<Sketch>, after: &ByRank<Sketch>) -> [Vec<SumRow>; 2] {
        let (mut additions, mut deferred) = (Vec::new(), Vec::new());
        for row in self.rows() {
            let growth = before.iter().zip(after).map(|(a, b)| b[row].lanes.minus(a[row].lanes));
            let size = before[0][row].norm;
            if let Some(results) = self.outputs.result_lanes(row) {
                additions.push(SumRow {
                    position: self.first + row,
                    excess: growth.zip(&results).map(|(grown, sum)| grown.minus(*sum)).collect(),
                    noise: self.rounding * (size + results[0].length() as f32),
                    terms: vec![results[0]],
                    bias: Lanes::default(),
                });
            } else if let Some(mut sum) = self.sum_of_partials(row, &Vec::from_iter(growth)) {
                sum.noise += self.rounding * size;
                deferred.push(sum);
            }
        }
        [additions, deferred]
    }
}
