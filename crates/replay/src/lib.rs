//! `tpgate replay`: one rank's work again, in one process, against the reference and against what
//! the rank recorded.

mod recorded;
mod redo;
mod report;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use recorded::Recorded;
use redo::Replayer;
pub use report::ReplayReport;
use tpgate_base::{
    ids::Rank,
    text::{self, printable},
};
use tpgate_manifest::{fault::Fault, options::BackendChoice};
use tpgate_runtime::{cores, device::Device, fault::FaultInjector, suite};

/// What to replay, and how.
pub struct Request {
    pub run: PathBuf,
    pub rank: Rank,
    /// `None` for the first case that failed, or else the first of all.
    pub case: Option<String>,
    /// `None` for the checkpoint that the rank had.
    pub model: Option<String>,
    pub backend: BackendChoice,
    /// Whether the fault that the run was given with `--inject` is injected again.
    pub inject: bool,
}

/// Prints what it is about to do, since that can take a while, and gives what it found.
pub fn replay(request: &Request) -> Result<ReplayReport> {
    let mut recorded = Recorded::read(&request.run, request.rank, request.case.as_deref())?;
    let device = Device::alone(cores::alone()?, request.backend)?;
    // On another back end than the run's, the order of summation is another too.
    recorded.model.setup.same_kernels &= recorded.model.setup.backend == device.backend;
    let (model, setup) =
        (request.model.as_ref().or(recorded.model.model.as_ref()), &recorded.model.setup);
    let revision = recorded.model.revision.as_deref().filter(|_| request.model.is_none());
    let checkpoint =
        suite::checkpoint(model.map(String::as_str), revision, recorded.case.settings.task)
            .context("the run's checkpoint cannot be opened; say where it is with --model")?;
    ensure!(
        checkpoint.config.fields()? == setup.config,
        "{}: not the config that the rank ran; pass the run's checkpoint with --model",
        checkpoint.source.label("config.json")
    );
    let vocabulary = checkpoint.config.vocab_size;
    ensure!(
        recorded.tokens.iter().all(|id| id.index() < vocabulary),
        "{}: the journal has tokens that the model lacks",
        request.run.display()
    );
    let injected = recorded.header.injected.as_ref().filter(|_| request.inject);
    let fault: Option<Fault> = injected.map(|spec| spec.parse()).transpose()?;
    let injector =
        FaultInjector::new(fault.as_ref(), &checkpoint, recorded.rank, recorded.header.world)?;
    let kernels = device.kernels(setup.numerics)?;
    let replayer = Replayer::new(&recorded, &checkpoint, &*kernels, &injector)?;

    let (rank, case) = (recorded.rank, printable(&recorded.case.name));
    text::print(&format!(
        "replaying rank {rank} of {}, case {case}, {}, on {}",
        recorded.header.world, setup.numerics.precision, device.id
    ));
    if let Some(spec) = injected {
        text::print(&format!(
            "the run was given --inject {}, which is applied again; --no-inject leaves it out",
            printable(spec)
        ));
    }
    report::explain(&replayer)
}
