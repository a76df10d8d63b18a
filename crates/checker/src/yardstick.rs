//! Estimates how far rounding can move each token's result, from perturbed runs of the reference.
//!
//! A yardstick can only widen a bound, so it is measured, and then refined, only for the tokens
//! that are near theirs without it. It never reads the engine's results, so a fault cannot widen
//! it.

use std::ops::Range;

use anyhow::Result;
use tpgate_evidence::{measurement::Stage, rounding::Rounding};
use tpgate_kernels::{Kernels, Perturbed};

use crate::{
    ByRank,
    sample::{MIN_NORM, Samples},
    series::Series,
};

/// How many perturbed runs a token has had after each refinement.
const RUNS: [u64; 3] = [2, 8, 24];
/// A value above this fraction of its bound is near it.
const NEAR_BOUND: f32 = 0.8;
/// A value above this multiple of its bound is far beyond it.
const FAR_BEYOND: f32 = 4.0;

/// The kernels of one perturbed run.
pub fn perturbed(k: &dyn Kernels, rounding: Rounding, seed: u64) -> Perturbed<'_> {
    Perturbed::new(k, seed, rounding.step, rounding.rounds_scores)
}

/// Runs the reference over some spans of positions, on the [`perturbed`] kernels of a seed, and
/// compares each rank's rows with those that it had without them.
pub type PerturbedRun<'a> = dyn Fn(&[Range<usize>], u64) -> Result<Samples> + 'a;

pub struct Yardstick<'a> {
    run: &'a PerturbedRun<'a>,
    positions: Range<usize>,
    /// This many neighbouring tokens are refined together, since they cost no more than one.
    group: usize,
    /// For each row, the sums of the squares of how far it moved, and of how far along itself.
    squares: ByRank<[f32; 2]>,
    /// How many runs each group of rows has had.
    runs: Vec<u64>,
}

impl<'a> Yardstick<'a> {
    pub fn new(run: &'a PerturbedRun<'a>, positions: Range<usize>, group: usize) -> Self {
        let runs = vec![0; positions.len().div_ceil(group)];
        Self { run, positions, group, squares: Vec::new(), runs }
    }

    fn moves(&self, rank: usize, row: usize) -> [f32; 2] {
        let squares = self.squares.get(rank).map_or([0.0; 2], |rows| rows[row]);
        squares.map(|it| (it / self.runs[row / self.group].max(1) as f32).sqrt())
    }

    /// The distance that rounding moves a row by, or 0 if it has not been measured.
    pub fn at(&self, rank: usize, row: usize) -> f32 {
        self.moves(rank, row)[0]
    }

    /// Gives more runs to those of the wanted groups that have had the fewest. Returns false if
    /// they have all had enough.
    fn refine(&mut self, wanted: &[bool]) -> Result<bool> {
        let groups = || (0..wanted.len()).filter(|group| wanted[*group]);
        let Some(done) = groups().map(|group| self.runs[group]).min() else { return Ok(false) };
        let Some(&next) = RUNS.iter().find(|runs| **runs > done) else { return Ok(false) };
        let due = Vec::from_iter(groups().filter(|group| self.runs[*group] == done));
        due.iter().for_each(|group| self.runs[*group] = next);
        let edge = |group: usize| self.positions.end.min(self.positions.start + group * self.group);
        let spans = due.chunk_by(|a, b| a + 1 == *b).map(|it| edge(it[0])..edge(it[0] + it.len()));
        let spans = Vec::from_iter(spans);
        for seed in done..next {
            let moved = (self.run)(&spans, seed)?;
            self.squares.resize(moved.len(), vec![[0.0; 2]; self.positions.len()]);
            for (squares, moved) in self.squares.iter_mut().zip(moved) {
                // A run that overflows says nothing of the noise, and must not excuse anything.
                for it in moved.iter().filter(|it| (it.error * it.size).is_finite()) {
                    let sums = &mut squares[it.position - self.positions.start];
                    sums[0] += (it.error * it.size).powi(2);
                    sums[1] += (it.factor * it.size).powi(2);
                }
            }
        }
        Ok(true)
    }

    /// Measures every token, for a check that cannot say which ones need it.
    pub fn measure_all(&mut self) -> Result<()> {
        while self.runs.iter().any(|runs| *runs < RUNS[1]) {
            self.refine(&vec![true; self.runs.len()])?;
        }
        Ok(())
    }

    /// Gives each rank's samples their noise, and refines that for as long as any is near its
    /// bound. No more runs could excuse a value that is far beyond it. Once an earlier site has
    /// failed, even a rough yardstick is enough for the heat map.
    pub fn set_noise(
        &mut self,
        series: &Series,
        stage: Stage,
        ranks: &mut Samples,
        has_failed_before: bool,
    ) -> Result<()> {
        let enough = if has_failed_before { RUNS[0] } else { RUNS[1] };
        loop {
            let mut wanted = vec![false; self.runs.len()];
            for (rank, samples) in ranks.iter_mut().enumerate() {
                for it in samples {
                    let moves = self.moves(rank, it.position - self.positions.start);
                    let [error, factor] = moves.map(|moved| moved / it.size.max(MIN_NORM as f32));
                    it.noise = series.rounding.noise(error);
                    it.factor_noise = series.rounding.factor_noise(factor);
                }
            }
            for samples in &*ranks {
                for reading in series.readings(stage, samples) {
                    let ratio = series.ratio(stage, reading);
                    let group = |position: usize| (position - self.positions.start) / self.group;
                    let groups = group(reading.position)..=group(reading.last);
                    let is_sure = ratio.exceeds(FAR_BEYOND)
                        && self.runs[groups.clone()].iter().all(|it| *it >= enough);
                    if is_sure && has_failed_before {
                        return Ok(());
                    }
                    if ratio.exceeds(NEAR_BOUND) && !is_sure {
                        wanted[groups].fill(true);
                    }
                }
            }
            if !self.refine(&wanted)? {
                return Ok(());
            }
        }
    }
}
