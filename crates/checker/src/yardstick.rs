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
/// The same for a token that has had only one run, whose yardstick may be too long by chance.
const NEAR_AFTER_ONE_RUN: f32 = 0.6;
/// A value above this multiple of its bound is far beyond it.
const FAR_BEYOND: f32 = 4.0;

/// Without jumps, this share of the largest move is still below the root mean square.
const SHARE_OF_A_JUMP: f32 = 0.6;

/// The kernels of one perturbed run.
pub fn perturbed(k: &dyn Kernels, rounding: Rounding, seed: u64) -> Perturbed<'_> {
    Perturbed::new(k, seed, rounding.step, rounding.rounds_scores)
}

/// Runs the reference over some spans of positions, on the [`perturbed`] kernels of a seed, and
/// compares each rank's rows with those that it had without them.
pub type PerturbedRun<'a> = dyn Fn(&[Range<usize>], u64) -> Result<Samples> + 'a;

/// How far the perturbed runs so far have moved each row.
pub struct Moves {
    positions: Range<usize>,
    /// This many neighbouring tokens are refined together, since they cost no more than one.
    group: usize,
    /// For each row, the sums of the squares of how far it moved and of how far along itself, and
    /// the largest of the first.
    squares: ByRank<[f32; 3]>,
    /// Whether a run may jump, by another expert. One jump among many runs then counts nearly whole.
    pub may_jump: bool,
    /// How many runs each group of rows has had.
    runs: Vec<u64>,
}

impl Moves {
    pub fn new(positions: Range<usize>, group: usize) -> Self {
        let runs = vec![0; positions.len().div_ceil(group)];
        Self { positions, group, squares: Vec::new(), may_jump: false, runs }
    }

    fn of(&self, rank: usize, row: usize) -> [f32; 2] {
        let [error, factor, largest] = self.squares.get(rank).map_or([0.0; 3], |rows| rows[row]);
        let mean = |sum: f32| (sum / self.runs[row / self.group].max(1) as f32).sqrt();
        let jump = if self.may_jump { SHARE_OF_A_JUMP * largest.sqrt() } else { 0.0 };
        [mean(error).max(jump), mean(factor)]
    }

    /// The fewest runs that any of the wanted groups has had.
    fn fewest(&self, wanted: &[bool]) -> Option<u64> {
        self.runs.iter().zip(wanted).filter(|it| *it.1).map(|it| *it.0).min()
    }

    /// Whether the wanted groups have had all the runs that they can get.
    pub fn is_refined(&self, wanted: &[bool]) -> bool {
        self.fewest(wanted).is_none_or(|runs| runs == RUNS[RUNS.len() - 1])
    }

    /// Whether any of the wanted groups has had no run.
    pub fn is_unmeasured(&self, wanted: &[bool]) -> bool {
        self.fewest(wanted) == Some(0)
    }

    /// The seed of one run for all rows, where most are sure to need it. It counts as done from here on.
    pub fn first_run(&mut self) -> Range<u64> {
        self.runs.fill(1);
        0..1
    }

    /// A flag for each group.
    pub fn none_wanted(&self) -> Vec<bool> {
        vec![false; self.runs.len()]
    }

    /// The spans and the seeds of the next runs, which are for those of the wanted groups that have
    /// had the fewest. They count as done from here on. There are none if all have had enough.
    pub fn next_runs(&mut self, wanted: &[bool]) -> Option<(Vec<Range<usize>>, Range<u64>)> {
        let groups = || (0..wanted.len()).filter(|group| wanted[*group]);
        let done = self.fewest(wanted)?;
        let next = *RUNS.iter().find(|runs| **runs > done)?;
        let due = Vec::from_iter(groups().filter(|group| self.runs[*group] == done));
        due.iter().for_each(|group| self.runs[*group] = next);
        let edge = |group: usize| self.positions.end.min(self.positions.start + group * self.group);
        let spans = due.chunk_by(|a, b| a + 1 == *b).map(|it| edge(it[0])..edge(it[0] + it.len()));
        Some((spans.collect(), done..next))
    }

    /// Adds what one run did to the ranks from `first` on.
    pub fn add(&mut self, first: usize, moved: Samples) {
        let count = self.squares.len().max(first + moved.len());
        self.squares.resize_with(count, || vec![[0.0; 3]; self.positions.len()]);
        for (squares, moved) in self.squares[first..].iter_mut().zip(moved) {
            // A run that overflows says nothing of the noise, and must not excuse anything.
            for it in moved.iter().filter(|it| (it.error * it.size).is_finite()) {
                let sums = &mut squares[it.position - self.positions.start];
                sums[0] += (it.error * it.size).powi(2);
                sums[1] += (it.factor * it.size).powi(2);
                sums[2] = sums[2].max((it.error * it.size).powi(2));
            }
        }
    }

    /// Sets the noise of the ranks from `first` on.
    pub fn give_noise(&self, series: &Series, first: usize, ranks: &mut Samples) {
        for (rank, samples) in (first..).zip(ranks) {
            for it in samples {
                let moves = self.of(rank, it.position - self.positions.start);
                let [error, factor] = moves.map(|moved| moved / it.size.max(MIN_NORM as f32));
                it.noise = series.rounding.noise(error);
                it.factor_noise = series.rounding.factor_noise(factor);
            }
        }
    }

    /// Marks the groups that have a value near its bound. Returns how many values are so far beyond
    /// their bounds that no more runs could excuse them. With `is_rough`, fewer runs show that.
    pub fn mark_near(
        &self,
        series: &Series,
        stage: Stage,
        ranks: &Samples,
        is_rough: bool,
        wanted: &mut [bool],
    ) -> usize {
        let (enough, mut sure) = (if is_rough { RUNS[0] } else { RUNS[1] }, 0);
        for reading in ranks.iter().flat_map(|samples| series.readings(stage, samples)) {
            let ratio = series.ratio(stage, reading);
            let group = |position: usize| (position - self.positions.start) / self.group;
            let groups = group(reading.position)..=group(reading.last);
            let is_sure = ratio.exceeds(FAR_BEYOND)
                && self.runs[groups.clone()].iter().all(|it| *it >= enough);
            let had_one_run = || self.runs[groups.clone()].contains(&1);
            if !is_sure
                && (ratio.exceeds(NEAR_BOUND) || ratio.exceeds(NEAR_AFTER_ONE_RUN) && had_one_run())
            {
                wanted[groups].fill(true);
            }
            sure += usize::from(is_sure);
        }
        sure
    }
}

/// The moves of one site, whose reference can be run again at once.
pub struct Yardstick<'a> {
    run: &'a PerturbedRun<'a>,
    moves: Moves,
}

impl<'a> Yardstick<'a> {
    pub fn new(run: &'a PerturbedRun<'a>, positions: Range<usize>, group: usize) -> Self {
        Self { run, moves: Moves::new(positions, group) }
    }

    /// The distance that rounding moves a row by, or 0 if it has not been measured.
    pub fn at(&self, rank: usize, row: usize) -> f32 {
        self.moves.of(rank, row)[0]
    }

    /// Returns false if the wanted groups have all had enough runs.
    fn refine(&mut self, wanted: &[bool]) -> Result<bool> {
        let Some((spans, seeds)) = self.moves.next_runs(wanted) else { return Ok(false) };
        for seed in seeds {
            self.moves.add(0, (self.run)(&spans, seed)?);
        }
        Ok(true)
    }

    /// Measures every token, for a check that cannot say which ones need it.
    pub fn measure_all(&mut self) -> Result<()> {
        while self.moves.runs.iter().any(|runs| *runs < RUNS[1]) {
            self.refine(&vec![true; self.moves.runs.len()])?;
        }
        Ok(())
    }

    /// Gives each rank's samples their noise, and refines that for as long as any is near its
    /// bound. Once an earlier site has failed, even a rough yardstick is enough for the heat map.
    pub fn set_noise(
        &mut self,
        series: &Series,
        stage: Stage,
        ranks: &mut Samples,
        has_failed_before: bool,
    ) -> Result<()> {
        loop {
            let mut wanted = self.moves.none_wanted();
            self.moves.give_noise(series, 0, ranks);
            let sure = self.moves.mark_near(series, stage, ranks, has_failed_before, &mut wanted);
            if sure > 0 && has_failed_before || !self.refine(&wanted)? {
                return Ok(());
            }
        }
    }
}
