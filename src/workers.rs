//! Runs `audit` or `probe` on the ranks that an MPI launcher started. Rank 0 runs the command as one
//! process would, and gives the others their shares of its arithmetic.

use std::{cell::RefCell, path::Path};

use anyhow::{Context, Result, anyhow};
use tpgate_base::{
    exit::Exit,
    ids::Rank,
    launch::{launched, wait_for_rank_0_to_print},
    text,
};
use tpgate_checker::Workers;
use tpgate_collector::{CollectorClient, RollCall, SILENCE, loopback_id};
use tpgate_evidence::Finding;
use tpgate_judge::{report, verdict::Verdict};
use tpgate_manifest::options::BackendChoice;
use tpgate_runtime::comm::{OutOfStep, Peers, Transport};

use crate::device::ReferenceDevice;

thread_local! {
    /// Only the thread that started MPI may call it.
    static TRANSPORT: RefCell<Option<Box<dyn Transport>>> = const { RefCell::new(None) };
}

fn with_peers<T>(call: impl FnOnce(&Peers) -> Result<T>) -> Result<T> {
    TRANSPORT.with_borrow(|it| call(&Peers::new(it.as_deref().context("MPI is not running here")?)))
}

/// This process's part in a command.
pub struct Part {
    pub workers: Workers,
    backend: BackendChoice,
    /// The ranks choose their devices together. One process opens its own only if it has work.
    device: Option<ReferenceDevice>,
}

impl Part {
    pub fn alone(backend: BackendChoice) -> Self {
        Self { workers: Workers::ALONE, backend, device: None }
    }

    pub fn device(&mut self) -> Result<ReferenceDevice> {
        self.device.take().map_or_else(|| ReferenceDevice::open(self.backend), Ok)
    }
}

fn report_lost(finding: Finding, world: usize, out: Option<&Path>) {
    let verdict = Verdict::of_lost_checker(finding, world);
    text::print(report::terminal::render(&verdict, tpgate_base::colour::is_wanted()).trim_end());
    let Some(out) = out.filter(|it| !it.join("verdict.json").exists()) else { return };
    let written = std::fs::create_dir_all(out).map_err(Into::into);
    if let Err(error) = written.and_then(|()| report::publish(out, &verdict)) {
        Exit::refuse(&error);
    }
}

/// Rank 0 gets the roll call, and each other rank its connection to that.
fn call_the_roll(
    peers: &Peers,
    out: Option<&Path>,
) -> Result<(Option<RollCall>, Option<CollectorClient>)> {
    let local = peers.all_equal("loopback id", &loopback_id())?;
    let (world, out) = (peers.world, out.map(Path::to_owned));
    let report = move |finding| report_lost(finding, world, out.as_deref());
    let roll_call =
        (peers.rank == Rank(0)).then(|| RollCall::open(local, world, report)).transpose()?;
    let addresses =
        peers.all_gather("roll call", &roll_call.as_ref().map(|it| it.address.clone()))?;
    let address = addresses[0].as_ref().filter(|_| roll_call.is_none());
    let client = address.map(|it| CollectorClient::join(it, peers.rank, SILENCE)).transpose()?;
    Ok((roll_call, client))
}

/// Runs collective work. If it fails on any rank, all get the error of the first such rank.
fn on_all_ranks<T>(peers: &Peers, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let result = peers.run_collectively(work, |_| ());
    let own = result.as_ref().err().filter(|it| !it.is::<OutOfStep>()).map(|it| format!("{it:#}"));
    let mut errors = peers.all_gather("errors", &own)?.into_iter().enumerate();
    match errors.find_map(|(rank, it)| Some((rank, it?))) {
        Some((0, why)) => Err(anyhow!(why)),
        Some((rank, why)) => Err(anyhow!("rank {rank}: {why}")),
        None => result,
    }
}

fn run_rank(
    peers: &Peers,
    backend: BackendChoice,
    out: Option<&Path>,
    command: impl FnOnce(Part) -> Result<Exit>,
) -> Exit {
    let exchange = |topic: &str, payloads| with_peers(|it| it.exchange_bytes(topic, payloads));
    let workers = Workers { rank: peers.rank.0, world: peers.world, exchange };
    let mut connected = (None, None);
    let done = on_all_ranks(peers, || {
        connected = call_the_roll(peers, out)?;
        let words = std::env::args_os().skip(1).map(|it| it.into_encoded_bytes());
        workers.ensure_same("their arguments", &Vec::from_iter(words))?;
        let device = Some(ReferenceDevice::for_rank(peers, backend)?);
        let exit = command(Part { workers, backend, device })?;
        if workers.rank == 0 {
            workers.dismiss()?;
        }
        Ok(exit)
    });
    match connected {
        (_, Some(client)) => client.finish_and_wait(None),
        (None, None) if workers.rank > 0 => {
            wait_for_rank_0_to_print();
            Exit::Refused
        }
        (roll_call, None) => {
            let exit = done.unwrap_or_else(|error| Exit::refuse(&error));
            roll_call.into_iter().for_each(|it| it.close(exit));
            exit
        }
    }
}

/// On any rank but 0, `command` must do the work that it is assigned until there is no more.
pub fn run(
    backend: BackendChoice,
    out: Option<&Path>,
    command: impl FnOnce(Part) -> Result<Exit>,
) -> Result<Exit> {
    if launched().is_none_or(|it| it.world == 1) {
        return command(Part::alone(backend));
    }
    // SAFETY: the process has no other thread yet.
    unsafe { (tpgate_mpi::LIBRARY.prepare)() };
    TRANSPORT.set(Some((tpgate_mpi::LIBRARY.start)()?));
    let exit = with_peers(|peers| Ok(run_rank(peers, backend, out, command)));
    TRANSPORT.take();
    exit
}
