//! Fault injection. Each fault is a wrapper around one of the traits that a rank works through: its
//! kernels, weights, all-reduce, observer or evidence sink. Nothing here knows how a fault is detected,
//! and the judge is never told that one was injected.

mod collective;
mod columns;
mod experts;
mod feed;
mod kernels;
mod process;
mod sink;
mod site;
mod weights;

use std::{
    ops::Range,
    sync::{Mutex, MutexGuard},
};

use anyhow::Result;
use tpgate_base::ids::{Rank, Site};
use tpgate_checkpoint::{Checkpoint, plan::Parallelism};
use tpgate_evidence::ChunkSchedule;
use tpgate_kernels::{Kernels, Tensor};
use tpgate_manifest::fault::{Fault, Kind};
use tpgate_numerics::Values;

pub use self::{kernels::KernelUse, sink::FaultySink, site::site_of};

/// Injects one fault on one rank. It does nothing if there is no fault, or if the fault is for
/// another rank or for a site that the model lacks.
pub struct FaultInjector<'a> {
    target: Option<(&'a Fault, Site)>,
    checkpoint: &'a Checkpoint,
    rank: Rank,
    parallelism: Parallelism,
    state: Mutex<InjectorState>,
}

#[derive(Default)]
struct InjectorState {
    /// The position at which the fault starts in this run, if it does.
    start_position: Option<usize>,
    site: Option<Site>,
    step: Range<usize>,
    /// Whether the fault has changed a value during this run of the case.
    fired_in_run: bool,
    /// Whether the fault has changed a value during any run.
    fired: bool,
    /// The partial of the previous step, which the `stale` fault reuses.
    previous: Option<Tensor>,
    /// The expert that the fault has settled on, if it affects just one.
    expert: Option<usize>,
}

/// Wraps a rank's kernels, weights, all-reduce or observer so that the injector can corrupt it.
pub struct Faulty<'a, T>(pub T, pub &'a FaultInjector<'a>);

impl<'a> FaultInjector<'a> {
    pub fn new(
        fault: Option<&'a Fault>,
        checkpoint: &'a Checkpoint,
        rank: Rank,
        parallelism: Parallelism,
    ) -> Self {
        let own = fault.filter(|fault| fault.affects(rank));
        let target = own.and_then(|fault| Some((fault, site_of(fault, &checkpoint.config).ok()?)));
        Self { target, checkpoint, rank, parallelism, state: Mutex::default() }
    }

    fn state(&self) -> MutexGuard<'_, InjectorState> {
        tpgate_base::sync::lock(&self.state)
    }

    /// Whether the fault has really changed anything.
    pub fn fired(&self) -> bool {
        self.state().fired
    }

    fn mark_fired(&self) {
        let mut state = self.state();
        (state.fired_in_run, state.fired) = (true, true);
    }

    /// Resets the injector before each run of a case.
    pub fn begin(&self, schedule: ChunkSchedule) {
        let Some((fault, _)) = self.target else { return };
        let default = if matches!(fault.kind, Kind::ReplayChunk | Kind::Misfeed) { 2 } else { 0 };
        let chunk = fault.chunk.unwrap_or(default);
        let start_position =
            fault.token.or_else(|| (chunk < schedule.chunks()).then(|| chunk * schedule.chunk));
        let mut state = self.state();
        *state = InjectorState { start_position, fired: state.fired, ..InjectorState::default() };
    }

    /// Tells the injector which site and step the rank is about to work on.
    pub fn enter(&self, site: Site, step: Range<usize>) {
        if self.target.is_some() {
            let mut state = self.state();
            (state.site, state.step) = (Some(site), step);
        }
    }

    fn kind(&self) -> Option<Kind> {
        self.target.map(|(fault, _)| fault.kind)
    }

    pub fn affects_reference(&self) -> bool {
        self.kind() == Some(Kind::BadReference)
    }

    /// Returns the fault's `by=` setting, or `default` if it has none.
    fn magnitude(&self, default: f64) -> f64 {
        self.target.and_then(|(fault, _)| fault.by).unwrap_or(default)
    }

    /// Whether a fault that affects just one expert affects this one. Unless the fault names one, the
    /// first that is asked about is taken.
    fn affects_expert(&self, expert: usize) -> bool {
        let named = self.target.and_then(|(fault, _)| fault.expert);
        *self.state().expert.get_or_insert(named.unwrap_or(expert)) == expert
    }

    fn at_target_site(&self) -> bool {
        self.target.is_some_and(|(_, site)| self.state().site == Some(site))
    }

    /// Returns the fault to inject at the current site and step, if there is one.
    fn active_fault(&self) -> Option<Kind> {
        use Kind::*;
        let kind = self.kind().filter(|_| self.at_target_site())?;
        let once = matches!(
            kind,
            Nan | Ulp
                | Overflow
                | ZeroKv
                | ZeroBuffer
                | WrongElement
                | SkipCollective
                | WrongToken
                | CorruptDispatch
                | CorruptCombine
        );
        let state = self.state();
        (state.step.end > state.start_position? && !(once && state.fired_in_run)).then_some(kind)
    }

    /// Returns `corrupted`, and marks the fault as fired if that differs from `correct`.
    fn substitute(&self, k: &dyn Kernels, correct: &Tensor, corrupted: Tensor) -> Result<Tensor> {
        if k.download(correct)? != k.download(&corrupted)? {
            self.mark_fired();
        }
        Ok(corrupted)
    }

    /// Maps each element through `change`, which is also given its index. It works on both floats
    /// and fixed-point values.
    fn edit(
        &self,
        k: &dyn Kernels,
        x: &Tensor,
        change: impl Fn(usize, f64) -> f64,
    ) -> Result<Tensor> {
        let one = tpgate_numerics::FIXED_ONE;
        let values = match &*k.download(x)? {
            Values::Real(all) => Values::Real(
                all.iter().enumerate().map(|(at, &v)| change(at, v.into()) as f32).collect(),
            ),
            Values::Fixed(all) => {
                let change = |at, v: i64| (change(at, v as f64 / one) * one) as i64;
                Values::Fixed(all.iter().enumerate().map(|(at, &v)| change(at, v)).collect())
            }
        };
        self.substitute(k, x, k.upload(x.rows, x.cols, values)?)
    }

    /// Changes one element, in the middle row.
    fn edit_one(&self, k: &dyn Kernels, x: &Tensor, change: impl Fn(f64) -> f64) -> Result<Tensor> {
        let chosen = x.rows / 2 * x.cols + x.cols / 3;
        self.edit(k, x, |at, value| if at == chosen { change(value) } else { value })
    }
}
