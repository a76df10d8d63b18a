//! `tpgate run`: runs cases on every rank, and has them judged.

use tpgate_base::exit::Exit;
use tpgate_manifest::options::Cases;
use tpgate_runtime::{RankCommand, run_rank};

pub fn run(Cases { manifests, options }: Cases) -> Exit {
    run_rank(&tpgate_mpi::LIBRARY, RankCommand::Run, &manifests, &options, &|_, _| Ok(()))
}
