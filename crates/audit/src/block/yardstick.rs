//! Estimates how far rounding can move each token's result, from perturbed runs of the reference.
//!
//! A yardstick can only widen a bound, so it is measured, and then refined, only for the tokens
//! that are near theirs without it. It never reads the engine's results, so a fault cannot widen it.

use std::ops::Range;

use anyhow::Result;
use tpgate_evidence::{
    audit::{Compared, Comparison, Sample},
    stage::Stage,
};

use super::expected::{BlockReference, Expected};
use crate::pass::{ByRank, PassAudit};

/// How many perturbed runs a token has had after each refinement.
const RUNS: [u64; 3] = [2, 8, 24];
/// A value above this fraction of its bound is near it.
const NEAR_BOUND: f32 = 0.8;
/// A value above this multiple of its bound is far beyond it.
const FAR_BEYOND: f32 = 4.0;
/// Neighbouring tokens are refined together, since a few cost no more than one.
const GROUP_ROWS: usize = 16;

pub struct Yardstick {
    /// The sum, over the runs, of the square of the distance that each row moved.
    squares: ByRank<f32>,
    /// How many runs each group of rows has had.
    runs: Vec<u64>,
}

impl Yardstick {
    pub fn new(pass: &PassAudit) -> Self {
        let rows = pass.positions().len();
        let squares = vec![vec![0.0; rows]; pass.auditor.ranks.len() + 1];
        Self { squares, runs: vec![0; rows.div_ceil(GROUP_ROWS)] }
    }

    /// The distance that rounding moves a row by, or 0 if it has not been measured.
    pub fn at(&self, rank: usize, row: usize) -> f32 {
        (self.squares[rank][row] / self.runs[row / GROUP_ROWS].max(1) as f32).sqrt()
    }

    /// The same for the row's bias.
    pub fn of_bias(&self, row: usize) -> f32 {
        self.at(self.squares.len() - 1, row)
    }

    /// Gives more runs to those of the wanted groups that have had the fewest. Returns false if
    /// they have all had enough.
    fn refine(
        &mut self,
        pass: &PassAudit,
        (reference, expected): (&dyn BlockReference, &Expected),
        wanted: &[bool],
    ) -> Result<bool> {
        let groups = || (0..wanted.len()).filter(|group| wanted[*group]);
        let Some(done) = groups().map(|group| self.runs[group]).min() else { return Ok(false) };
        let Some(&next) = RUNS.iter().find(|runs| **runs > done) else { return Ok(false) };
        let (own, mut spans) = (pass.positions(), Vec::<Range<usize>>::new());
        for group in groups() {
            if self.runs[group] > done {
                continue;
            }
            self.runs[group] = next;
            let start = own.start + group * GROUP_ROWS;
            let end = own.end.min(start + GROUP_ROWS);
            match spans.last_mut() {
                Some(last) if last.end == start => last.end = end,
                _ => spans.push(start..end),
            }
        }
        for seed in done..next {
            reference.add_perturbed_run(pass, expected, &spans, seed, &mut self.squares)?;
        }
        Ok(true)
    }

    /// Measures every token, for a check that cannot say which ones need it.
    pub fn measure_all(
        &mut self,
        pass: &PassAudit,
        block: (&dyn BlockReference, &Expected),
    ) -> Result<()> {
        while self.runs.iter().any(|runs| *runs < RUNS[1]) {
            self.refine(pass, block, &vec![true; self.runs.len()])?;
        }
        Ok(())
    }

    /// Compares each rank's samples with their bounds, and refines the yardstick as that needs.
    pub fn compare(
        &mut self,
        pass: &PassAudit,
        block: (&dyn BlockReference, &Expected),
        stage: Stage,
        samples_with: impl Fn(&Self) -> ByRank<Sample>,
    ) -> Result<Vec<Compared>> {
        let has_failed_before = pass.audit.breach.as_ref().is_some_and(|it| it.site < pass.site);
        loop {
            let of_rank = |samples: &Vec<Sample>| {
                Vec::from_iter(pass.series(stage, samples).flat_map(|it| it.comparisons()))
            };
            let ranks: Vec<Vec<Comparison>> = samples_with(self).iter().map(of_rank).collect();
            let compared = Vec::from_iter(ranks.iter().map(|own| Compared::of_all(own)));
            let above =
                |ratio: f32| ranks.iter().flatten().filter(move |it| it.ratio().exceeds(ratio));
            // Once an earlier site has failed, a rough yardstick is enough for the heat map.
            let is_measured = self.runs.iter().any(|runs| *runs > 0);
            if is_measured && has_failed_before && above(FAR_BEYOND).next().is_some() {
                return Ok(compared);
            }
            let group = |position: usize| (position - pass.positions().start) / GROUP_ROWS;
            let mut wanted = vec![false; self.runs.len()];
            above(NEAR_BOUND).for_each(|it| wanted[group(it.position)..=group(it.last)].fill(true));
            if !self.refine(pass, block, &wanted)? {
                return Ok(compared);
            }
        }
    }
}
