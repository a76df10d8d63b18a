//! The source for a server of which only the logprobs or the greedy tokens were seen.
//!
//! The reference runs in f32 through the whole model, forced through the server's own tokens. Each
//! position's [`row`] of logprobs is a sample like any other. The fixed prompts also have
//! [`directions`], in which each small cause would move their rows, and [`lean`] fits those.

mod bias;
mod directions;
mod explain;
mod fixed;
mod lean;
mod outside;
mod refine;
mod request;
mod row;
mod shares;
mod sweep;
mod ties;
mod unround;
mod whiten;

use anyhow::Result;
use tpgate_base::ids::{Op, Rank, Site};
use tpgate_checkpoint::{Checkpoint, plan::Parallelism};
use tpgate_evidence::{
    audit::MeasuredChoice, measurement::Measurement, probe::Round, rounding::Rounding,
    tap::Arithmetic,
};
use tpgate_kernels::Kernels;
use tpgate_numerics::precision::Precision;

pub use self::outside::{Outside, OutsideModel, Rounded};
use self::{
    request::Work,
    sweep::{Track, Variant},
};
use crate::{
    Workers,
    reference::{Reference, head::HeadReference},
};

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
    pub in_parallel: bool,
    pub workers: Workers,
    pub progress: Progress<'a>,
}

/// Nothing is known of a server's kernels. In fp32 they may use TF32, as a GPU's often do.
fn server_rounding(precision: Precision) -> Rounding {
    let arithmetic = Arithmetic { precision, tf32: vec![Op::Logits], ..Arithmetic::default() };
    Rounding::of_engine(&arithmetic, Site::LOGITS.op)
}

/// Gives each exchange, by its index, its choices and its measurement.
fn store(
    round: &mut Round,
    results: Vec<(usize, Vec<MeasuredChoice>)>,
    measured: Vec<Measurement>,
) {
    for ((index, choices), measured) in results.into_iter().zip(measured) {
        let exchange = &mut round.exchanges[index];
        (exchange.choices, exchange.measured) = (choices, Some(measured).filter(|it| it.rows > 0));
    }
}

impl<'a> Endpoint<'a> {
    /// Adds the measurements to a round. Without `with_directions`, no small cause is sought.
    pub fn measure(&self, round: &mut Round, with_directions: bool) -> Result<()> {
        let threshold = round.threshold();
        let mut all = Work::all(round, self.rounding(), self.checkpoint.quantization_error());
        all.iter_mut().for_each(|it| it.moves.may_jump = self.checkpoint.config.moe.is_some());
        let tracks = all.iter().map(|it| Track::of(&it.tokens, [Variant::Reference])).collect();
        self.sweep("computing the reference", tracks, &mut |first, tracks| {
            let head = HeadReference::whole(&self.reference())?;
            let pairs = Vec::from_iter(all[first..].iter_mut().zip(tracks));
            self.each(pairs, |(work, track)| {
                work.observe(|at, each| self.all_logits(&head, &track.streams[0], at, each))
            })
        })?;
        refine::measure_yardsticks(&mut all, |due| self.run_perturbed(due))?;

        let mut measured = Vec::from_iter(all.iter().map(Work::measurement));
        let is_wrong = Vec::from_iter(measured.iter().map(|it| it.breach(threshold).is_some()));
        let found = with_directions.then(|| self.find_lean(round, &all, &is_wrong));
        let (mut lean, sensitivity) = found.transpose()?.unwrap_or_default();
        // After a norm, more of one of two partials is the same as less of the other.
        let are_alike = self.checkpoint.config.has_post_norms && self.world == Some(2);
        if let Some(lean) = lean.as_mut().filter(|it| are_alike && it.ranks.len() == 1) {
            lean.ranks = Rank::all(2).collect();
        }
        if lean.as_ref().is_none_or(|it| it.cause.is_none()) {
            self.explain(&all, &mut measured)?;
        }

        let results = Work::results(all);
        store(round, results, measured);
        (round.lean, round.sensitivity) = (lean, sensitivity);
        Ok(())
    }

    fn reference(&self) -> Reference<'a> {
        let Self { kernels, checkpoint, .. } = *self;
        Reference { kernels, checkpoint, parallelism: Parallelism::UNSHARDED }
    }

    fn rounding(&self) -> Rounding {
        server_rounding(self.precision).with_quantizers(self.checkpoint.quantization_error())
    }

    fn each<T: Send>(&self, items: Vec<T>, work: impl Fn(T) -> Result<()> + Sync) -> Result<()> {
        crate::each(self.in_parallel, items, work)
    }
}
