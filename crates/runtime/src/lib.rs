//! Everything that one rank does during a run.
//!
//! [`run_rank`] starts the transport, connects to the collector and runs a [`Job`]. The job opens a
//! device, loads the rank's shard of each model and generates tokens for each case. As it goes, it
//! measures the ranks against each other and against the reference, and sends the measurements to
//! the collector as evidence. Then the rank waits for the verdict; this crate does not know how
//! that is reached.
//!
//! [`comm`] has the collective calls between ranks, and [`fault`] injects faults on purpose.

mod audit;
mod builtin;
pub mod comm;
pub mod cores;
pub mod device;
pub mod fault;
mod generate;
pub mod job;
mod prompt;
pub mod suite;

use std::{env, path::PathBuf, thread};

use anyhow::{Result, anyhow};
use tpgate_base::{
    exit::Exit,
    ids::Rank,
    launch::{launched, wait_for_rank_0_to_print},
    progress,
    refusal::{Refusal, RefusalKind, RefuseAs},
};
use tpgate_collector::{CollectorAddress, CollectorClient};
use tpgate_manifest::options::Options;

use self::job::Job;
use crate::comm::{OutOfStep, Peers, Transport};

/// What a command does after the cases have run.
type AfterCases<'a> = &'a dyn Fn(&Job, &CollectorClient) -> Result<()>;

/// Returns the reason for which this rank refuses the run. It is `None` if the rank only saw that
/// another rank had failed.
fn refusal(error: anyhow::Error) -> Option<Refusal> {
    (!error.is::<OutOfStep>()).then(|| Refusal::of(&error))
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
    manifests: &[PathBuf],
    options: &Options,
    after_cases: AfterCases,
) -> Exit {
    // SAFETY: this is the first thing that a rank does, so it has no other thread yet.
    unsafe {
        (library.prepare)();
        crate::comm::nccl::prepare(options.share_gpu);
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
    let mpi =
        match (progress::waiting(library.start).refuse_as(RefusalKind::Environment), &early_client)
        {
            (Ok(mpi), _) => mpi,
            (Err(error), Some(client)) => return client.finish_and_wait(refusal(error)),
            (Err(error), None) => return refuse_once(launched_rank, &error),
        };
    let peers = Peers::new(&*mpi);
    let client = match early_client.map_or_else(|| host_collector(&peers, options), Ok) {
        Ok(client) => client,
        Err(exit) => return exit,
    };
    let work = || {
        let job = Job::open(&peers, &client, manifests, options)?;
        job.run(&client)?;
        peers.run_collectively(|| after_cases(&job, &client), |_| ())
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
            let arguments =
                env::args_os().skip(1).map(|word| word.to_string_lossy().into()).collect();
            own_address = tpgate_collector::Collector::open(
                options,
                options.out.as_deref(),
                peers.world,
                local,
                arguments,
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
            handle.abandon(RefusalKind::Environment.because(&error));
            thread.join().map_or(Exit::Refused, |outcome| outcome.exit)
        }
        None => refuse_once(peers.rank, &error),
    })
}
