//! `tpgate run`: runs cases on every rank, and has them judged.

use tpgate_base::exit::Exit;
use tpgate_manifest::options::Cases;
use tpgate_runtime::RankCommand;

pub fn run(cases: Cases) -> Exit {
    tpgate_runtime::run_rank(
        &tpgate_mpi::LIBRARY,
        RankCommand::Run,
        &cases.manifests,
        &cases.options,
        &|_, _| Ok(()),
    )
}
