//! Everything that one rank does during a run.
//!
//! [`run_rank`] starts the transport, connects to the collector and runs a [`Job`]. The job opens a
//! device, loads the rank's shard of each model and generates tokens for each case. As it goes, it
//! measures the ranks against each other and against the reference, and sends the measurements to
//! the collector as evidence. Then the rank waits for the verdict; this crate does not know how
//! that is reached.
//!
//! [`comm`] has the collective calls between ranks, and [`fault`] injects faults on purpose.

mod builtin;
mod check;
pub mod comm;
mod command;
pub mod cores;
pub mod device;
pub mod fault;
mod generate;
pub mod job;
mod memory;
mod prompt;
mod soak;
mod start_up;
pub mod suite;
pub mod tokenize;

use std::{
    env,
    path::PathBuf,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use anyhow::{Result, anyhow};
use tpgate_base::{
    exit::Exit,
    ids::Rank,
    invocation::Invocation,
    launch::{launched, wait_for_rank_0_to_print},
    progress,
    refusal::{Refusal, RefusalKind, RefuseAs},
    text,
};
use tpgate_collector::{CollectorAddress, CollectorClient, Message};
use tpgate_evidence::Call;
use tpgate_manifest::options::Options;

pub use self::command::RankCommand;
use self::job::Job;
use crate::comm::{OutOfStep, Peers, Transport};

/// What a command does after the cases have run.
type AfterCases<'a> = &'a dyn Fn(&Job, &CollectorClient) -> Result<()>;

/// Returns the reason for which this rank refuses the run. It is `None` if the rank only saw that
/// another rank had failed.
fn refusal(error: anyhow::Error) -> Option<Refusal> {
    let saw_failure =
        error.downcast_ref().is_some_and(|OutOfStep(calls)| calls.contains(&Call::GaveUp));
    (!saw_failure).then(|| Refusal::of(&error))
}

/// Ends this process unless the returned value is dropped in time. Without `tpgate-launch`, nothing
/// else watches the ranks until MPI has started and they have reached the collector.
fn limit_start_up(timeout: Duration) -> mpsc::Sender<()> {
    /// `--timeout` may be shorter than a sound start-up.
    const EXTRA: Duration = Duration::from_secs(10);
    let (started, waiting) = mpsc::channel();
    let seconds = (timeout + EXTRA).as_secs();
    thread::spawn(move || {
        // It counts short waits, so that a job that was suspended does not time out when it resumes.
        let wait =
            |_| waiting.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout);
        if (0..seconds).all(wait) {
            text::print_error(&format!(
                "tpgate: the job did not start within {seconds} s, so the run fails; some rank is \
                 stuck before or in MPI's start-up, and tpgate-launch can tell which"
            ));
            signal_hook::low_level::exit(Exit::Failed as i32);
        }
    });
    started
}

/// The library that connects the ranks. The program supplies it, so that this crate needs no MPI.
pub struct TransportLibrary {
    /// This sets environment variables, so it must run before the process has a second thread.
    pub prepare: unsafe fn(),
    pub start: fn() -> Result<Box<dyn Transport>>,
}

/// Runs this process as one rank, from start-up to the verdict, and returns its exit code.
pub fn run_rank(
    library: &TransportLibrary,
    command: RankCommand,
    manifests: &[PathBuf],
    options: &Options,
    after_cases: AfterCases,
) -> Exit {
    let repeats_need_same_bits = options.backend != tpgate_manifest::options::BackendChoice::Cpu
        && !options.exact
        && suite::has_repeats(manifests, options);
    // SAFETY: a rank has no other thread yet.
    unsafe {
        (library.prepare)();
        crate::comm::nccl::prepare(options.share_gpu, repeats_need_same_bits);
    }
    let launched_rank = launched().map_or(Rank(0), |launched| launched.rank);
    // When `tpgate-launch` hosts the collector, the rank connects before MPI starts. The collector
    // then sees a rank that dies during MPI's start-up.
    let early_client = CollectorAddress::from_environment()
        .map(|it| CollectorClient::join(&it, launched_rank, options.timeout));
    let early_client = match early_client.transpose() {
        Ok(client) => client,
        Err(error) => return Exit::refuse(&error),
    };
    let start_up_limit = early_client.is_none().then(|| limit_start_up(options.timeout));
    let start = || progress::waiting(library.start).refuse_as(RefusalKind::Environment);
    let (started, tokenizers) = start_up::while_loading(manifests, options, start);
    let mpi = match (started, &early_client) {
        (Ok(mpi), _) => mpi,
        (Err(error), Some(client)) => return client.finish_and_wait(refusal(error)),
        (Err(error), None) => return refuse_once(launched_rank, &error),
    };
    let peers = Peers::new(&*mpi);
    let client = match early_client.map_or_else(|| host_collector(&peers, options), Ok) {
        Ok(client) => client,
        Err(exit) => return exit,
    };
    drop(start_up_limit);
    let work = || {
        let differences = command::agree(&peers, command, options)?;
        let facts = differences.iter().map(|it| (it.flag.to_owned(), it.own.clone()));
        let mut job = Job::open(&peers, &client, manifests, options, facts, tokenizers)?;
        for suite in &job.prepared.suites {
            suite.checkpoint.tensors.on_change(client.checkpoint_changed());
        }
        let ran = job.run(&client);
        command::refuse(&differences).and(ran)?;
        let done = peers.run_collectively(|| after_cases(&job, &client), |_| ());
        // Freeing a vocabulary string by string would only delay the verdict.
        std::mem::forget(std::mem::take(&mut job.prepared.tokenizers));
        done
    };
    client.finish_and_wait(work().err().and_then(refusal))
}

/// Refuses the run when there is no collector. Only rank 0 prints the error.
fn refuse_once(rank: Rank, error: &anyhow::Error) -> Exit {
    if rank != Rank(0) {
        wait_for_rank_0_to_print();
        return Exit::Refused;
    }
    Exit::refuse(error)
}

/// Starts the collector on a thread of rank 0, and connects every rank to it.
fn host_collector(peers: &Peers, options: &Options) -> Result<CollectorClient, Exit> {
    let mut hosted = None;
    let mut connect = || {
        let local = peers.all_equal("loopback id", &tpgate_collector::loopback_id())?;
        let mut own_address = Err(String::new());
        if peers.rank == Rank(0) {
            let arguments: Vec<String> =
                env::args_os().skip(1).map(|word| word.to_string_lossy().into()).collect();
            let tpgate = env::current_exe().unwrap_or_else(|_| "tpgate".into());
            let commands = Invocation::of_own_job(&tpgate, &arguments).commands(&tpgate);
            own_address = tpgate_collector::Collector::open(
                options,
                options.out.as_deref(),
                peers.world,
                local,
                arguments,
                commands,
            )
            .map_err(|error| format!("{error:#}"))
            .map(|collector| {
                let (address, handle) = (collector.address.clone(), collector.handle.clone());
                hosted = Some((handle, thread::spawn(|| collector.run())));
                address
            });
        }
        let address = peers
            .all_gather("collector address", &own_address)?
            .swap_remove(0)
            .map_err(|why| anyhow!(why))?;
        let client = CollectorClient::join(&address, peers.rank, options.timeout);
        let failures =
            peers.all_gather("joined", &client.as_ref().err().map(|error| format!("{error:#}")))?;
        failures.into_iter().flatten().next().map_or(client, |why| Err(anyhow!(why)))
    };
    connect().map_err(|error| match hosted {
        Some((handle, thread)) => {
            handle.send(Message::Abandoned(RefusalKind::Environment.because(&error)));
            thread.join().map_or(Exit::Refused, |outcome| outcome.exit)
        }
        None => refuse_once(peers.rank, &error),
    })
}
