//! Measures a server against a model that another program runs, and of which only logits are seen.
//!
//! The yardstick is the gap between that program's own precisions. No directions are known, so a
//! small fault shows only if all other error is kept small: the reference has its weights rounded
//! as the server's are, and the last rounding of the logits is taken out where they show it.

use std::ops::Range;

use anyhow::Result;
use serde::Serialize;
use tpgate_base::{ids::TokenId, vote::median};
use tpgate_evidence::{measurement::Stage, probe::Round};
use tpgate_numerics::precision::Precision;

use super::{Progress, refine, request::Work, row::length, server_rounding, store};

/// The server's weights are told from about this many positions.
const TRIED_ROWS: usize = 256;
/// Logits lie on the grid of their type if their steps from it have a mean cosine above this.
const ON_GRID: f64 = 0.9;

/// A server may choose another expert for any token, and the runs show that only for some. So with
/// experts, every token has this share of the largest noise, which allows twice the largest gap.
const SHARE_OF_LARGEST: f32 = 0.25;

/// Which of the weights that are stored in a finer type a server has rounded to its own.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Rounded {
    All,
    Matrices,
    None,
}

pub trait OutsideModel {
    fn stored_as(&self) -> Precision;
    fn has_experts(&self) -> bool;

    /// Passes on the logits in fp32 of each position from `first` on.
    fn logits(
        &mut self,
        weights: (Rounded, Precision),
        tokens: &[TokenId],
        first: usize,
        each: &mut dyn FnMut(&[f32]),
    ) -> Result<()>;

    /// For each seed, how far a run in this precision moves the logits of the ids that are wanted
    /// at some positions, one after the other. It leaves out their last rounding.
    fn gaps(
        &mut self,
        precision: Precision,
        tokens: &[TokenId],
        wanted: &[(usize, &[TokenId])],
        seeds: Range<u64>,
    ) -> Result<Vec<Vec<f32>>>;
}

pub struct Outside<'a> {
    pub model: &'a mut dyn OutsideModel,
    /// The precision that the server should compute in.
    pub precision: Precision,
    pub progress: Progress<'a>,
}

fn largest_noise(work: &mut Work) -> f32 {
    work.moves.give_noise(&work.series, 0, &mut work.samples);
    work.samples[0].iter().map(|it| it.noise).fold(0.0, f32::max)
}

impl Outside<'_> {
    /// Adds the measurements to a round.
    pub fn measure(&mut self, round: &mut Round) -> Result<()> {
        let rounding = server_rounding(self.precision).by_gaps();
        let begin = || Work::all(round, rounding, None);
        let (rounded, mut all) = (self.weights(begin)?, begin());
        let count = all.len();
        for (done, work) in all.iter_mut().enumerate() {
            (self.progress)("computing the reference", done, count);
            work.stage = Stage::OutsideLogprobs;
            self.observe(work, rounded)?;
        }
        let fits = all.iter().flat_map(|it| it.rows.values());
        let fit = median(fits.filter_map(|it| it.fit_to_grid(self.precision)));
        tracing::info!(?fit, "the logits' fit to the grid of their type");
        for (done, work) in all.iter_mut().enumerate() {
            (self.progress)("measuring the yardstick", done, count);
            if self.precision != Precision::Fp32 && fit.is_none_or(|it| it > ON_GRID) {
                work.allow_for_rounded_logits(self.precision);
            }
            let every = vec![true; work.moves.none_wanted().len()];
            let runs = work.moves.next_runs(&every);
            runs.map_or(Ok(()), |runs| self.add_gaps(work, runs))?;
        }
        if self.model.has_experts() {
            let largest = all.iter_mut().map(largest_noise).fold(0.0, f32::max);
            all.iter_mut().for_each(|it| it.least_noise = SHARE_OF_LARGEST * largest);
        }
        refine::measure_yardsticks(&mut all, |due| {
            due.into_iter().try_for_each(|(runs, work)| self.add_gaps(work, runs))
        })?;
        let measured = Vec::from_iter(all.iter().map(Work::measurement));
        let results = Work::results(all);
        store(round, results, measured);
        Ok(())
    }

    fn observe(&mut self, work: &mut Work, rounded: Rounded) -> Result<()> {
        let tokens = work.tokens.clone();
        work.observe(|mut positions, each| {
            self.model.logits((rounded, self.precision), &tokens, positions.start, &mut |row| {
                positions.next().into_iter().for_each(|at| each(at, row));
            })
        })
    }

    /// The way of rounding the weights that comes nearest to the shortest requests' logprobs.
    fn weights<'w>(&mut self, begin: impl Fn() -> Vec<Work<'w>>) -> Result<Rounded> {
        match self.precision {
            Precision::Fp32 => return Ok(Rounded::None),
            own if own == self.model.stored_as() => return Ok(Rounded::All),
            _ => {}
        }
        let mut nearest = (Rounded::All, f64::INFINITY);
        for rounded in [Rounded::All, Rounded::Matrices, Rounded::None] {
            let mut errors = Vec::new();
            for mut work in begin().into_iter().filter(Work::suits_directions) {
                if errors.len() < TRIED_ROWS {
                    self.observe(&mut work, rounded)?;
                    errors.extend(work.rows.values().map(|it| f64::from(length(it.error.clone()))));
                }
            }
            let error: f64 = errors.iter().sum();
            if error < nearest.1 {
                nearest = (rounded, error);
            }
        }
        Ok(nearest.0)
    }

    fn add_gaps(&mut self, work: &mut Work, (spans, seeds): refine::Runs) -> Result<()> {
        let wanted = Vec::from_iter(work.wanted(&spans));
        let Some(&(last, _)) = wanted.last() else { return Ok(()) };
        let mut moved = Vec::new();
        for gaps in self.model.gaps(self.precision, &work.tokens[..=last], &wanted, seeds)? {
            let mut gaps = gaps.iter().copied();
            for (at, ids) in &wanted {
                let (row, own) = (&work.rows[at], Vec::from_iter(gaps.by_ref().take(ids.len())));
                moved.push(row.sample_with(*at, &row.effect_of(own.into_iter())));
            }
        }
        work.moves.add(0, vec![moved]);
        Ok(())
    }
}
