//! What `mpirun` or `srun` tells a process about its place in the job.

use std::{env, thread};

use crate::ids::Rank;

/// The two families of MPI, whose launchers take different flags.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum MpiFlavor {
    #[default]
    OpenMpi,
    /// MPICH, and the libraries that are derived from it.
    Mpich,
}

/// The variables in which launchers give a process its rank and the world size. The nearest
/// launcher comes first: `mpirun` inside a Slurm job sets both its own and Slurm's.
const LAUNCHERS: [(&str, &str); 3] = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
];

/// What the launcher says of this process, before MPI is asked.
#[derive(Clone, Copy)]
pub struct Launched {
    pub rank: Rank,
    pub world: usize,
    pub variable: &'static str,
}

pub fn launched() -> Option<Launched> {
    let number = |name| env::var(name).ok()?.parse().ok();
    LAUNCHERS.iter().find_map(|&(rank, variable)| {
        Some(Launched { rank: Rank(number(rank)?), world: number(variable)?, variable })
    })
}

/// A launcher ends the job at the first exit, which must not come before rank 0's message.
pub fn let_the_first_rank_speak() {
    thread::sleep(std::time::Duration::from_millis(500));
}
