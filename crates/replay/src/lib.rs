//! `tpgate replay`, which recomputes one rank's work from a run folder or a pack, in a single process.
//!
//! It compares the result with the reference and with what the rank recorded, and names the first
//! value that differs. A fault that appears again is in the code or the data. One that does not
//! came from the device, the transport or chance.

mod pack;
mod recorded;
pub mod recording;
mod replayer;
mod report;
mod same_model;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use tpgate_base::{
    ids::Rank,
    text::{self, printable},
};
use tpgate_checkpoint::Checkpoint;
use tpgate_evidence::Task;
use tpgate_manifest::{fault::Fault, options::BackendChoice};
use tpgate_runtime::{cores, device::Device, fault::FaultInjector};

use self::{pack::Unpacked, recorded::RecordedRun, replayer::Replayer, same_model::Match};
pub use self::{pack::pack, report::ReplayReport};

/// What to replay, and how.
pub struct Request {
    /// A run folder or a pack.
    pub run: PathBuf,
    pub rank: Rank,
    /// The case to replay. The default is the first case that failed, or else the first of all.
    pub case: Option<String>,
    /// The checkpoint to use. The default is the one that the rank had.
    pub model: Option<String>,
    pub backend: BackendChoice,
    /// Whether the fault that the run was given with `--inject` is injected again.
    pub inject: bool,
}

/// Opens the checkpoint that `model` names, or else the pack's or the rank's own, and makes sure that
/// it is the one that the run used.
fn open_checkpoint(
    recorded: &RecordedRun,
    model: Option<&str>,
    pack: Option<&Unpacked>,
) -> Result<(Checkpoint, Match)> {
    let needs_head = recorded.case.settings.task != Task::Embedding;
    let mut checkpoint = match pack.filter(|_| model.is_none()) {
        Some(pack) => Checkpoint::open(pack.source(recorded)?, needs_head)?,
        None => recorded
            .open_checkpoint(model)
            .context("the run's checkpoint cannot be opened; say where it is with --model")?,
    };
    let matched = same_model::check(recorded, &checkpoint, model.is_some())?;
    checkpoint.quantize(recorded.model.setup.quantizing)?;
    Ok((checkpoint, matched))
}

fn replay_recording(
    request: &Request,
    packed: recording::PackedRecording,
    pack: &mut Unpacked,
) -> Result<ReplayReport> {
    let label = request.run.display();
    ensure!(
        request.model.is_none() && request.case.is_none(),
        "{label}: the pack of a recording has one request and its own weights; leave out --model and --case"
    );
    let (site, excerpt) = packed.site.zip(pack.contents.checkpoint.take()).with_context(|| {
        let finding = printable(packed.finding.lines().next().unwrap_or_default());
        format!("no one site can be computed again to show this finding: {finding}")
    })?;
    let device = Device::for_single_process(cores::for_single_process()?, request.backend)?;
    site.replay(pack.folder.path(), pack.excerpt(excerpt)?, request.rank, &device)
}

/// Replays the rank and returns what it found. It first prints what it is about to do, since that
/// can take a while.
pub fn replay(request: &Request) -> Result<ReplayReport> {
    let mut pack = request.run.is_file().then(|| Unpacked::open(&request.run)).transpose()?;
    if let Some((packed, pack)) =
        pack.as_mut().and_then(|it| Some((it.contents.recording.take()?, it)))
    {
        return replay_recording(request, packed, pack);
    }
    let folder = pack.as_ref().map_or(&*request.run, |pack| pack.folder.path());
    let mut recorded = RecordedRun::read(folder, request.rank, request.case.as_deref())?;
    let device = Device::for_single_process(cores::for_single_process()?, request.backend)?;
    // A back end other than the run's sums in a different order, so the bounds for identical
    // kernels do not apply.
    recorded.model.setup.same_kernels &= recorded.model.setup.backend == device.backend;
    let (checkpoint, matched) =
        open_checkpoint(&recorded, request.model.as_deref(), pack.as_ref())?;
    let setup = &recorded.model.setup;
    let vocabulary = checkpoint.config.vocab_size;
    ensure!(
        recorded.tokens.iter().all(|id| id.index() < vocabulary),
        "{}: the journal has tokens that the model lacks",
        request.run.display()
    );
    let injected = recorded.header.injected.as_ref().filter(|_| request.inject);
    let fault: Option<Fault> = injected.map(|spec| spec.parse()).transpose()?;
    let injector =
        FaultInjector::new(fault.as_ref(), &checkpoint, recorded.rank, recorded.parallelism());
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
    let mut report = report::explain(&replayer)?;
    match matched {
        Match::Same => {}
        Match::OtherCopy => {
            report.conclusion = Some(
                "the fault does not reproduce with this copy of the checkpoint, so it is in the rank's own",
            );
        }
        Match::Unverified => report.lines.push(
            "note: the run has no digests of its weights, so what follows holds only if this is the \
             checkpoint that the rank read"
                .to_owned(),
        ),
    }
    Ok(report)
}
