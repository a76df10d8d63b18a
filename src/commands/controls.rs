//! `tpgate controls`: runs the cases with no fault, and then injects every known fault in turn.

use tpgate_base::exit::Exit;
use tpgate_manifest::options::Cases;
use tpgate_runtime::{RankCommand, run_rank};

pub fn run(Cases { manifests, mut options }: Cases) -> Exit {
    // The baseline is always clean. A fault that is named with `--inject` is the only control.
    let only = options.inject.take();
    let command = RankCommand::Controls(only.as_ref());
    run_rank(&tpgate_mpi::LIBRARY, command, &manifests, &options, &|job, collector| {
        tpgate_controls::run(job, collector, only.as_ref())
    })
}
