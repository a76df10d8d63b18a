//! Recomputes one site at a time. It runs the rank's own code on the rank's shard, in the same
//! steps as the run, and measures the result against the reference.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use tpgate_base::ids::Site;
use tpgate_checker::{
    ranks::{Rows, SiteCheck},
    reference::{Loading, Reference},
};
use tpgate_checkpoint::{
    Checkpoint,
    layout::TensorSpec,
    plan::{Plan, ShardSpec},
};
use tpgate_evidence::{DisputedRow, Real, bounds::Comparison};
use tpgate_kernels::{Kernels, Tensor};
use tpgate_model::{
    CheckpointWeights, LayerState, LoadedWeights, Positions, SiteModule, WeightSource,
};
use tpgate_numerics::precision::Precision;
use tpgate_runtime::fault::{FaultInjector, Faulty, KernelUse};

use super::recorded::RecordedRun;

/// One site, computed again and measured.
pub struct ReplayedSite {
    /// The rank's partial, as the replay computed it.
    pub replayed: Rows,
    /// What each rank's partial should be. For a captured partial, it has only this rank's.
    pub expected: Vec<Rows>,
    /// Where `replayed` first exceeds a bound, and then where the recorded partial does if one was
    /// given.
    pub breaches: Vec<Option<Comparison>>,
}

pub struct Replayer<'a> {
    pub recorded: &'a RecordedRun,
    pub checkpoint: &'a Checkpoint,
    k: &'a dyn Kernels,
    injector: &'a FaultInjector<'a>,
    plan: Plan,
}

impl<'a> Replayer<'a> {
    pub fn new(
        recorded: &'a RecordedRun,
        checkpoint: &'a Checkpoint,
        k: &'a dyn Kernels,
        injector: &'a FaultInjector<'a>,
    ) -> Result<Self> {
        let plan = Plan::new(&checkpoint.config, recorded.parallelism())?;
        Ok(Self { recorded, checkpoint, k, injector, plan })
    }

    fn shard(&self) -> &ShardSpec {
        self.plan.shard(self.recorded.rank)
    }

    fn load_weights(&self, specs: &[TensorSpec]) -> Result<LoadedWeights> {
        let clean =
            CheckpointWeights(self.checkpoint, self.recorded.model.setup.numerics.precision);
        let weights = Faulty(&clean as &dyn WeightSource, self.injector);
        LoadedWeights::load(self.k, &weights, specs, |spec| {
            self.shard().slice(&self.checkpoint.config, spec)
        })
    }

    /// Reads a disputed weight row again, in the same way as the rank did.
    pub fn reload(&self, row: &DisputedRow) -> Result<Vec<Real>> {
        let Checkpoint { config, layout, tensors, .. } = self.checkpoint;
        let has_row = |spec: &TensorSpec| spec.name == row.tensor && row.row < spec.shape[0];
        let spec = layout.all(config).into_iter().find(has_row);
        let spec = spec.with_context(|| {
            format!("the checkpoint has no row {} of `{}`", row.row, row.tensor)
        })?;
        let index = self
            .shard()
            .slice(config, &spec)
            .and_then(|slice| slice.rows.into_iter().flatten().position(|own| own == row.row));
        let values = match index.filter(|_| !row.on_disk) {
            Some(index) => {
                let loaded = self.load_weights(std::slice::from_ref(&spec))?;
                self.k.read(&self.k.rows(&loaded.0[&spec.name], &[Some(index)])?)?
            }
            None => {
                let stored =
                    tensors.read(&spec, &spec.row_slice(row.row..row.row + 1), Precision::Fp32)?;
                stored.row(0).split_off(row.first_column.min(spec.width()))
            }
        };
        Ok(Real::all(&values))
    }

    /// The input at these positions, rounded to the run's precision as activations are. The
    /// embedding has no input, and gets zeros.
    fn activation(&self, input: Option<&Rows>, step: &Range<usize>) -> Result<Tensor> {
        let (rows, cols) = (step.len(), self.checkpoint.config.hidden_size);
        let values = match input {
            Some(input) => {
                input.values[(step.start - input.start) * cols..][..rows * cols].to_vec()
            }
            None => vec![0.0; rows * cols],
        };
        self.k.add(&self.k.zeros(rows, cols)?, &self.k.tensor(rows, cols, values)?)
    }

    /// Recomputes this rank's partial at one site and measures it. If the run captured a partial,
    /// that covers its rows. Otherwise it covers all the tokens.
    pub fn replay_site(
        &self,
        site: Site,
        input: Option<&Rows>,
        captured: Option<&Rows>,
    ) -> Result<ReplayedSite> {
        let end = captured.map_or(self.recorded.tokens.len(), |captured| captured.positions().end);
        let (k, config, recorded) = (self.k, &self.checkpoint.config, self.recorded);
        let (schedule, world) = (recorded.case.schedule(), recorded.header.world);
        let fits = |input: &Rows| input.cols == config.hidden_size && input.positions().end >= end;
        ensure!(
            end <= recorded.tokens.len() && input.map_or(site == Site::EMBED, fits),
            "the run folder lacks the input or the tokens of {site}"
        );
        let specs = self.checkpoint.layout.at(config, site);
        let loaded = self.load_weights(&specs)?;
        let module =
            SiteModule::new(&loaded.at_site(k, config, specs), site, &self.plan, recorded.rank)?;
        let (mut own_state, mut batches, mut replayed) =
            (LayerState::default(), Vec::new(), None::<Rows>);
        let first = input.map_or(0, |input| input.start);
        self.injector.begin(schedule);
        let kernels = Faulty((k, KernelUse::Model), self.injector);
        let steps = schedule.steps(end).map(|step| schedule.at(site, step));
        for step in steps.filter(|step| !step.is_empty() && step.start >= first) {
            let x = self.activation(input, &step)?;
            let positions = Positions::new(config, step.clone());
            let fed = if step.end <= schedule.prompt {
                self.injector.chunk_tokens(&recorded.tokens, schedule, step.clone()).0
            } else {
                &recorded.tokens[step.clone()]
            };
            self.injector.enter(site, step.clone());
            let own = module.partial(&kernels, fed, positions.of(&x), &mut own_state)?;
            let rows = Rows::new(step.start, own.cols, &*k.download(&own)?);
            match &mut replayed {
                Some(earlier) => earlier.append(rows),
                None => replayed = Some(rows),
            }
            batches.push((positions, x));
        }
        let replayed = replayed.context("the run folder has no tokens for this site")?;
        let start = captured.map_or(replayed.start, |captured| captured.start);
        let replayed = replayed.starting_at(start);

        let reference = self.reference();
        let ranks =
            if captured.is_some() { recorded.rank.0..recorded.rank.0 + 1 } else { 0..world };
        let reference = reference.load(site, ranks, Loading::Lazy)?;
        let (setup, case) = (&recorded.model.setup, &recorded.case);
        let check = SiteCheck {
            setup,
            threshold: setup.threshold(case, world),
            tokens: &recorded.tokens,
            prompt: schedule.prompt,
            batches: &Vec::from_iter(batches.iter().map(|(positions, x)| (positions, Some(x)))),
            input_kernels: k,
            start,
            key: setup.sketch_key(&case.name, 0, site),
        };
        let shape = |rows: &Rows| (rows.positions(), rows.cols);
        ensure!(
            captured.is_none_or(|it| shape(it) == shape(&replayed)),
            "the run's captures do not fit this checkpoint"
        );
        let measured_rows = [&replayed].into_iter().chain(captured);
        let summaries = Vec::from_iter(measured_rows.map(|it| it.summaries(check.key)));
        let partials = Vec::from_iter(summaries.iter().map(|it| (recorded.rank, it)));
        let (mut state, mut expected) = (LayerState::default(), Vec::new());
        let measured = check.measure(&reference, &mut state, &partials, Some(&mut expected))?;
        let breaches = measured.iter().map(|it| it.breach(check.threshold)).collect();
        Ok(ReplayedSite { replayed, expected, breaches })
    }

    fn reference(&self) -> Reference<'_> {
        Reference {
            kernels: self.k,
            checkpoint: self.checkpoint,
            parallelism: self.plan.parallelism,
        }
    }

    /// Returns the residual stream after a site, which is its input plus all ranks' partials.
    pub fn next_input(&self, site: Site, input: Option<&Rows>, partials: &[Rows]) -> Result<Rows> {
        let Rows { cols, ref values, .. } = partials[0];
        let (k, rows) = (self.k, values.len() / cols);
        let total = |at: usize| partials.iter().map(|rows| rows.values[at]).sum();
        let sum = k.tensor(rows, cols, (0..values.len()).map(total).collect())?;
        let before = input.map(|input| k.tensor(rows, cols, input.values.clone())).transpose()?;
        let x = self.reference().addition(site)?.apply(k, before.as_ref(), &sum)?;
        Ok(Rows::new(0, cols, &*self.k.download(&x)?))
    }
}
