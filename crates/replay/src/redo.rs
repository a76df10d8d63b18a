//! One site at a time: the rank's own code on its own shard, launch by launch, and the reference.

use anyhow::{Context, Result, ensure};
use tpgate_base::ids::Site;
use tpgate_checkpoint::{
    Checkpoint,
    layout::TensorSpec,
    plan::{Plan, ShardSpec},
};
use tpgate_evidence::{DisputedRow, Real, Series};
use tpgate_kernels::{Kernels, Tensor};
use tpgate_model::{
    LayerState, LoadedWeights, Partials, Positions, Reference, Rows, SiteInputs, Stage, Stored,
    Weights, audit_site,
};
use tpgate_numerics::precision::Precision;
use tpgate_runtime::fault::{FaultInjector, Faulty, Side};

use super::recorded::Recorded;

/// One site, computed again and audited.
pub struct Redone {
    /// The rank's partial, as its own code gives it now.
    pub replayed: Rows,
    /// What each rank's partial should be.
    pub expected: Vec<Rows>,
    /// The errors of `replayed`, and then those of the recorded partial if one was given.
    pub errors: Vec<Series>,
}

pub struct Replayer<'a> {
    pub recorded: &'a Recorded,
    pub checkpoint: &'a Checkpoint,
    k: &'a dyn Kernels,
    injector: &'a FaultInjector<'a>,
    weights: Stored<'a>,
    share: ShardSpec,
}

impl<'a> Replayer<'a> {
    pub fn new(
        recorded: &'a Recorded,
        checkpoint: &'a Checkpoint,
        k: &'a dyn Kernels,
        injector: &'a FaultInjector<'a>,
    ) -> Result<Self> {
        let share =
            Plan::new(&checkpoint.config, recorded.header.world)?.share(recorded.rank).clone();
        let weights = Stored(checkpoint, recorded.model.setup.numerics.precision);
        Ok(Self { recorded, checkpoint, k, injector, weights, share })
    }

    fn loaded(&self, specs: &[TensorSpec]) -> Result<LoadedWeights> {
        let weights = Faulty(&self.weights as &dyn Weights, self.injector);
        LoadedWeights::load(self.k, &weights, specs, |spec| {
            self.share.cut(&self.checkpoint.config, spec)
        })
    }

    /// A disputed row, read again in the way that the rank read it.
    pub fn reload(&self, row: &DisputedRow) -> Result<Vec<Real>> {
        let config = &self.checkpoint.config;
        let spec = self
            .checkpoint
            .layout
            .all(config)
            .into_iter()
            .find(|spec| spec.name == row.tensor && row.row < spec.shape[0]);
        let spec = spec.with_context(|| {
            format!("the checkpoint has no row {} of `{}`", row.row, row.tensor)
        })?;
        let index = self
            .share
            .cut(config, &spec)
            .and_then(|cut| cut.rows.into_iter().flatten().position(|own| own == row.row));
        let values = match index.filter(|_| !row.on_disk) {
            Some(index) => self.k.read(&self.k.rows(
                &self.loaded(std::slice::from_ref(&spec))?.0[&spec.name],
                &[Some(index)],
            )?)?,
            None => self
                .checkpoint
                .tensors
                .read(&spec, &spec.some_rows(row.row..row.row + 1), Precision::Fp32)?
                .row(0)
                .split_off(row.first_column.min(spec.width())),
        };
        Ok(Real::all(&values))
    }

    /// Rounds as an activation is rounded.
    fn activation(&self, rows: usize, cols: usize, values: Vec<f32>) -> Result<Tensor> {
        self.k.add(&self.k.zeros(rows, cols)?, &self.k.tensor(rows, cols, values)?)
    }

    /// Redoes this rank's work at one site and audits it: over the rows of `held`, which is the
    /// partial that the run recorded, or else over all the tokens.
    pub fn site(&self, site: Site, input: Option<&Rows>, held: Option<&Rows>) -> Result<Redone> {
        let end = held.map_or(self.recorded.tokens.len(), |held| held.positions().end);
        let (k, config, recorded) = (self.k, &self.checkpoint.config, self.recorded);
        let (schedule, world) = (recorded.case.schedule(), recorded.header.world);
        let fits = |input: &Rows| input.cols == config.hidden_size && input.positions().end >= end;
        ensure!(
            end <= recorded.tokens.len() && input.map_or(site == Site::EMBED, fits),
            "the run folder lacks the input or the tokens of {site}"
        );
        let specs = self.checkpoint.layout.at(config, site);
        let loaded = self.loaded(&specs)?;
        let stage = Stage::new(&loaded.parts(k, config, specs), site, &self.share)?;
        let (mut own_state, mut batches, mut replayed) =
            (LayerState::default(), Vec::new(), None::<Rows>);
        let first = input.map_or(0, |input| input.start);
        self.injector.begin(schedule);
        for step in schedule
            .steps(end)
            .map(|step| schedule.at(site, step))
            .filter(|step| !step.is_empty() && step.start >= first)
        {
            let rows = |input: &Rows| {
                input.values[(step.start - first) * input.cols..][..step.len() * input.cols]
                    .to_vec()
            };
            let x = self.activation(
                step.len(),
                config.hidden_size,
                input.map_or_else(|| vec![0.0; step.len() * config.hidden_size], rows),
            )?;
            let tokens = &recorded.tokens[step.clone()];
            let fed = if step.end <= schedule.prompt {
                self.injector.chunk(&recorded.tokens, schedule, step.clone()).0
            } else {
                tokens
            };
            self.injector.enter(site, step.clone());
            let own = stage.partial(
                &Faulty((k, Side::Model), self.injector),
                fed,
                &x,
                &Positions::new(config, step.clone()),
                &mut own_state,
            )?;
            let rows = Rows::new(step.start, own.cols, &*k.download(&own)?);
            match &mut replayed {
                Some(earlier) => earlier.append(rows),
                None => replayed = Some(rows),
            }
            batches.push((Positions::new(config, step), x));
        }
        let replayed = replayed.context("the run folder has no tokens for this site")?;
        let start = held.map_or(replayed.start, |held| held.start);
        let replayed = replayed.from(start);

        let reference =
            Reference { kernels: k, checkpoint: self.checkpoint, weights: &self.weights, world };
        let batches: Vec<_> = batches.iter().map(|(positions, x)| (positions, Some(x))).collect();
        let inputs = SiteInputs { tokens: &recorded.tokens, batches: &batches, held_by: k, start };
        let partials: Vec<_> =
            [&replayed].into_iter().chain(held).map(|rows| (recorded.rank, rows)).collect();
        let (setup, mut state) = (&recorded.model.setup, LayerState::default());
        let audit = audit_site(
            &reference.load(site, 0..world)?,
            setup,
            &inputs,
            &mut state,
            Partials::Rows(&partials),
        )?;
        Ok(Redone { replayed, expected: audit.expected, errors: audit.errors })
    }

    /// The residual stream after a site.
    pub fn next_input(&self, input: Option<&Rows>, partials: &[Rows]) -> Result<Rows> {
        let Rows { cols, ref values, .. } = partials[0];
        let total = |at: usize| partials.iter().chain(input).map(|rows| rows.values[at]).sum();
        let x =
            self.activation(values.len() / cols, cols, (0..values.len()).map(total).collect())?;
        Ok(Rows::new(0, cols, &*self.k.download(&x)?))
    }
}
