//! One rank's life: it starts MPI, joins the keeper, does its work and waits for the verdict. It
//! does not know how that is reached.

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
use job::Job;
use tpgate_base::refusal::{Refusal, RefusalKind, RefuseAs};
use tpgate_base::{
    exit::Exit,
    ids::Rank,
    launch::{launched, let_the_first_rank_speak},
    progress,
};
use tpgate_collector::{CollectorAddress, CollectorClient};
use tpgate_manifest::options::Options;

use crate::comm::{OutOfStep, Peers, Transport};

/// What a command does after the cases have run.
type Sequel<'a> = &'a dyn Fn(&Job, &CollectorClient) -> Result<()>;

/// The message with which a rank refuses the run. A rank that only saw another give up has none.
fn refusal(error: anyhow::Error) -> Option<Refusal> {
    (!error.is::<OutOfStep>()).then(|| Refusal::of(&error))
}

/// The library that connects the ranks. The program supplies it, so that this crate needs no MPI.
pub struct TransportLibrary {
    /// Sets environment variables, so it must run before the process has a second thread.
    pub prepare: unsafe fn(),
    pub start: fn() -> Result<Box<dyn Transport>>,
}

pub fn rank(
    library: &TransportLibrary,
    manifests: &[PathBuf],
    options: &Options,
    sequel: Sequel,
) -> Exit {
    // SAFETY: this is the first thing that a rank does, so it has no other thread yet.
    unsafe {
        (library.prepare)();
        crate::comm::nccl::prepare(options.share_gpu);
    }
    let launched = launched().map_or(Rank(0), |launched| launched.rank);
    // A launcher's keeper is there before MPI, and so sees a rank that dies while MPI starts.
    let early = CollectorAddress::from_environment()
        .map(|it| CollectorClient::join(&it, launched, options.timeout));
    let early = match early.transpose() {
        Ok(line) => line,
        Err(error) => return Exit::refuse(&error),
    };
    let mpi = match (progress::waiting(library.start).refuse_as(RefusalKind::Environment), &early) {
        (Ok(mpi), _) => mpi,
        (Err(error), Some(line)) => return line.leave(refusal(error)),
        (Err(error), None) => return refuse_once(launched, &error),
    };
    let peers = Peers::new(&*mpi);
    let line = match early.map_or_else(|| host_collector(&peers, options), Ok) {
        Ok(line) => line,
        Err(exit) => return exit,
    };
    let work = || {
        let job = Job::open(&peers, &line, manifests, options)?;
        job.run(&line)?;
        peers.together(|| sequel(&job, &line), |_| ())
    };
    line.leave(work().err().and_then(refusal))
}

fn refuse_once(rank: Rank, error: &anyhow::Error) -> Exit {
    if rank != Rank(0) {
        let_the_first_rank_speak();
        return Exit::Refused;
    }
    Exit::refuse(error)
}

/// Starts the keeper on a thread of rank 0, and connects every rank to it.
fn host_collector(peers: &Peers, options: &Options) -> Result<CollectorClient, Exit> {
    let mut hosted = None;
    let mut connect = || {
        let local = peers.agree("place", &tpgate_collector::place())?;
        let mut offer = Err(String::new());
        if peers.rank == Rank(0) {
            let arguments =
                env::args_os().skip(1).map(|word| word.to_string_lossy().into()).collect();
            offer = tpgate_collector::open_for_run(
                options,
                options.out.as_deref(),
                peers.world,
                local,
                arguments,
            )
            .map_err(|error| format!("{error:#}"))
            .map(|collector| {
                let (address, handle) = (collector.address.clone(), collector.handle.clone());
                hosted = Some((handle, thread::spawn(|| collector.keep())));
                address
            });
        }
        let address =
            peers.all_gather("invitation", &offer)?.swap_remove(0).map_err(|why| anyhow!(why))?;
        let line = CollectorClient::join(&address, peers.rank, options.timeout);
        let failures =
            peers.all_gather("joined", &line.as_ref().err().map(|error| format!("{error:#}")))?;
        failures.into_iter().flatten().next().map_or(line, |why| Err(anyhow!(why)))
    };
    connect().map_err(|error| match hosted {
        Some((handle, thread)) => {
            handle.abandon(RefusalKind::Environment.because(&error));
            thread.join().map_or(Exit::Refused, |kept| kept.exit)
        }
        None => refuse_once(peers.rank, &error),
    })
}
