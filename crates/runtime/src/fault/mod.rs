//! Faults on purpose, as wrappers around the traits that a rank works through. Nothing here knows
//! how a fault is found, and the judge never hears of one.

mod collective;
mod feed;
mod kernels;
mod site;
mod weights;

use std::{
    ops::Range,
    sync::{Mutex, MutexGuard, PoisonError},
};

use anyhow::Result;
pub use feed::FaultySink;
pub use kernels::Side;
pub use site::site_of;
use tpgate_base::ids::{Rank, Site};
use tpgate_checkpoint::Checkpoint;
use tpgate_evidence::Schedule;
use tpgate_kernels::{Kernels, Tensor};
use tpgate_manifest::fault::{Fault, Kind};
use tpgate_numerics::Values;

/// Commits one fault on one rank; or, without one, nothing.
pub struct FaultInjector<'a> {
    aim: Option<(&'a Fault, Site)>,
    checkpoint: &'a Checkpoint,
    rank: Rank,
    world: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The position at which the fault starts in this run, if it does.
    from: Option<usize>,
    site: Option<Site>,
    launch: Range<usize>,
    /// Whether a value has been changed, in this run and ever.
    struck: bool,
    fired: bool,
    /// The partial of the launch before.
    previous: Option<Tensor>,
}

/// One of a rank's parts, with a saboteur in front of it.
pub struct Faulty<'a, T>(pub T, pub &'a FaultInjector<'a>);

impl<'a> FaultInjector<'a> {
    pub fn new(
        fault: Option<&'a Fault>,
        checkpoint: &'a Checkpoint,
        rank: Rank,
        world: usize,
    ) -> Result<Self> {
        let aim = fault
            .map(|fault| anyhow::Ok((fault, site_of(fault, &checkpoint.config)?)))
            .transpose()?;
        let aim = aim.filter(|(fault, _)| fault.strikes(rank));
        Ok(Self { aim, checkpoint, rank, world, state: Mutex::default() })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether the fault has really changed anything.
    pub fn fired(&self) -> bool {
        self.state().fired
    }

    fn fire(&self) {
        let mut state = self.state();
        (state.struck, state.fired) = (true, true);
    }

    /// Called before each run of a case.
    pub fn begin(&self, schedule: Schedule) {
        let Some((fault, _)) = self.aim else { return };
        let usual = if matches!(fault.kind, Kind::ReplayChunk | Kind::Misfeed) { 2 } else { 0 };
        let chunk = fault.chunk.unwrap_or(usual);
        let from =
            fault.token.or_else(|| (chunk < schedule.chunks()).then(|| chunk * schedule.chunk));
        let mut state = self.state();
        *state = State { from, fired: state.fired, ..State::default() };
    }

    /// Called before the work of each site.
    pub fn enter(&self, site: Site, launch: Range<usize>) {
        if self.aim.is_some() {
            let mut state = self.state();
            (state.site, state.launch) = (Some(site), launch);
        }
    }

    fn kind(&self) -> Option<Kind> {
        self.aim.map(|(fault, _)| fault.kind)
    }

    pub fn spoils_reference(&self) -> bool {
        self.kind() == Some(Kind::BadReference)
    }

    fn by(&self, usual: f64) -> f64 {
        self.aim.and_then(|(fault, _)| fault.by).unwrap_or(usual)
    }

    fn at_its_site(&self) -> bool {
        self.aim.is_some_and(|(_, site)| self.state().site == Some(site))
    }

    /// The fault to commit here and now.
    fn due(&self) -> Option<Kind> {
        use Kind::*;
        let kind = self.kind().filter(|_| self.at_its_site())?;
        let once = matches!(
            kind,
            Nan | Ulp | Overflow | ZeroKv | ZeroBuffer | WrongElement | SkipCollective | WrongToken
        );
        let state = self.state();
        (state.launch.end > state.from? && !(once && state.struck)).then_some(kind)
    }

    /// Gives `spoiled`, and notes whether it is any different.
    fn swap(&self, k: &dyn Kernels, honest: &Tensor, spoiled: Tensor) -> Result<Tensor> {
        if k.download(honest)? != k.download(&spoiled)? {
            self.fire();
        }
        Ok(spoiled)
    }

    /// Changes elements, given their indices, whether they are floats or fixed-point.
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
            Values::Fixed(all) => Values::Fixed(
                all.iter()
                    .enumerate()
                    .map(|(at, &v)| (change(at, v as f64 / one) * one) as i64)
                    .collect(),
            ),
        };
        self.swap(k, x, k.upload(x.rows, x.cols, values)?)
    }

    /// Changes one element, in the middle row.
    fn edit_one(&self, k: &dyn Kernels, x: &Tensor, change: impl Fn(f64) -> f64) -> Result<Tensor> {
        let chosen = x.rows / 2 * x.cols + x.cols / 3;
        self.edit(k, x, |at, value| if at == chosen { change(value) } else { value })
    }
}
