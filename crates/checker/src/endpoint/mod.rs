//! The source for a server of which only the logprobs or the greedy tokens were seen.
//!
//! The reference runs in f32 through the whole model, forced through the server's own tokens. Each
//! position's [`row`] of logprobs is a sample like any other. The fixed prompts also have
//! [`directions`], in which each small cause would move their rows, and [`lean`] fits those.

mod directions;
mod explain;
mod fixed;
mod lean;
mod request;
mod row;
mod sweep;
mod whiten;

use anyhow::Result;
use rayon::prelude::*;
use tpgate_base::ids::{Op, Site};
use tpgate_checkpoint::{Checkpoint, plan::Parallelism};
use tpgate_evidence::{measurement::Stage, probe::Round, rounding::Rounding, tap::Arithmetic};
use tpgate_kernels::Kernels;
use tpgate_numerics::precision::Precision;

use self::{
    request::Work,
    sweep::{Track, Variant},
};
use crate::reference::{Reference, head::HeadReference};

/// If this many requests are far beyond their bounds, no more runs are needed to be sure of a fault.
const SURE_REQUESTS: usize = 4;

/// It is told what is being computed, how many steps of that are done, and how many there are.
pub type Progress<'a> = &'a (dyn Fn(&str, usize, usize) + Sync);

pub struct Endpoint<'a> {
    /// They must compute in fp32.
    pub kernels: &'a dyn Kernels,
    pub checkpoint: &'a Checkpoint,
    /// The precision that the server should compute in.
    pub precision: Precision,
    /// Its tensor-parallel size, if that is known.
    pub world: Option<usize>,
    /// Whether to run several streams at once, which suits a CPU's cores.
    pub in_parallel: bool,
    pub progress: Progress<'a>,
}

impl<'a> Endpoint<'a> {
    /// Adds the measurements to a round. Without `with_directions`, no small cause is sought.
    pub fn measure(&self, round: &mut Round, with_directions: bool) -> Result<()> {
        let threshold = round.threshold();
        let begin = |(index, it)| Work::new(self, index, it, threshold);
        let mut all = Vec::from_iter(round.exchanges.iter().enumerate().filter_map(begin));
        let tracks = all.iter().map(|it| Track::of(&it.tokens, [Variant::Reference])).collect();
        self.sweep("computing the reference", tracks, &mut |first, tracks| {
            let head = self.whole_head()?;
            let pairs = Vec::from_iter(all[first..].iter_mut().zip(tracks));
            self.each(pairs, |(work, track)| work.observe(self, &head, &track.streams[0]))
        })?;
        self.measure_yardsticks(&mut all)?;

        let mut measured = Vec::from_iter(all.iter().map(Work::measurement));
        let is_wrong = Vec::from_iter(measured.iter().map(|it| it.breach(threshold).is_some()));
        let found = with_directions.then(|| self.find_lean(round, &all, &is_wrong));
        let (lean, sensitivity) = found.transpose()?.unwrap_or_default();
        if !lean.as_ref().is_some_and(|it| it.cause.is_some()) {
            self.explain(&all, &mut measured)?;
        }

        let results = Vec::from_iter(all.into_iter().map(|it| (it.index, it.choices)));
        for ((index, choices), measured) in results.into_iter().zip(measured) {
            let exchange = &mut round.exchanges[index];
            (exchange.choices, exchange.measured) =
                (choices, Some(measured).filter(|it| it.rows > 0));
        }
        (round.lean, round.sensitivity) = (lean, sensitivity);
        Ok(())
    }

    /// Makes perturbed runs for as long as any token is near its bound, unless the round has surely
    /// failed anyway.
    fn measure_yardsticks(&self, all: &mut [Work]) -> Result<()> {
        loop {
            let (mut far_beyond, mut wanted) = (0, Vec::new());
            for work in all.iter_mut() {
                work.give_noise();
                let Work { moves, series, samples, .. } = work;
                let near = |is_rough, wanted: &mut [bool]| {
                    moves.mark_near(series, Stage::Logprobs, samples, is_rough, wanted)
                };
                far_beyond += usize::from(near(true, &mut moves.none_wanted()));
                let mut own = moves.none_wanted();
                if near(false, &mut own) {
                    own.fill(false);
                }
                wanted.push(own);
            }
            let due = all.iter_mut().zip(wanted).filter(|_| far_beyond < SURE_REQUESTS);
            let mut due = Vec::from_iter(
                due.filter_map(|(it, wanted)| Some((it.moves.next_runs(&wanted)?, it))),
            );
            if due.is_empty() {
                return Ok(());
            }
            let tracks = due.iter().map(|((spans, seeds), work)| {
                let end = spans.last().map_or(0, |it| it.end);
                Track::of(&work.tokens[..end], seeds.clone().map(Variant::Perturbed))
            });
            self.sweep("measuring the yardstick", tracks.collect(), &mut |first, tracks| {
                self.each(
                    Vec::from_iter(due[first..].iter_mut().zip(tracks)),
                    |(((spans, _), work), track)| work.add_moves(self, spans, &track),
                )
            })?;
        }
    }

    fn reference(&self) -> Reference<'a> {
        let Self { kernels, checkpoint, .. } = *self;
        Reference { kernels, checkpoint, parallelism: Parallelism::UNSHARDED }
    }

    fn whole_head(&self) -> Result<HeadReference> {
        let vocabulary = 0..self.checkpoint.config.vocab_size;
        HeadReference::load(&self.reference(), std::slice::from_ref(&vocabulary))
    }

    /// Nothing is known of the server's kernels. In fp32 they may use TF32, as a GPU's often do.
    fn rounding(&self) -> Rounding {
        let arithmetic = Arithmetic {
            precision: self.precision,
            tf32: vec![Op::Logits],
            ..Arithmetic::default()
        };
        Rounding::of_engine(&arithmetic, Site::LOGITS.op)
    }

    fn each<T: Send>(&self, items: Vec<T>, work: impl Fn(T) -> Result<()> + Sync) -> Result<()> {
        match self.in_parallel {
            true => items.into_par_iter().with_max_len(1).try_for_each(&work),
            false => items.into_iter().try_for_each(work),
        }
    }
}
