//! What passes between a launcher and its ranks outside MPI: the rank and the world size in the
//! environment, and the choice of GPUs.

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

/// The variables in which launchers give a process its rank and the world size. Slurm's come last,
/// because a process that `mpirun` starts inside a Slurm job has both sets, and `mpirun`'s are
/// right.
const LAUNCHERS: [(&str, &str); 3] = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
];

/// The rank and world size according to the launcher. They are known before MPI is initialised.
#[derive(Clone, Copy)]
pub struct LauncherEnv {
    pub rank: Rank,
    pub world: usize,
    /// The environment variable that `world` was read from.
    pub variable: &'static str,
}

impl LauncherEnv {
    /// Whether `srun` started this process.
    pub fn is_slurm(&self) -> bool {
        env::var("SLURM_STEP_NUM_TASKS").is_ok_and(|tasks| tasks == self.world.to_string())
    }

    /// Whether this is the first rank that has its arguments. Open MPI says how many ranks each
    /// part of a command such as `mpirun -n 1 A : -n 2 B` has.
    pub fn is_first_of_its_command(&self) -> bool {
        let counts = env::var("OMPI_APP_CTX_NUM_PROCS").unwrap_or_default();
        let mut counts = counts.split(' ').flat_map(str::parse::<usize>);
        let mut firsts = std::iter::successors(Some(0), |first| Some(first + counts.next()?));
        firsts.any(|first| first == self.rank.0)
    }
}

pub fn launched() -> Option<LauncherEnv> {
    let number = |name| env::var(name).ok()?.parse().ok();
    LAUNCHERS.iter().find_map(|&(rank, variable)| {
        Some(LauncherEnv { rank: Rank(number(rank)?), world: number(variable)?, variable })
    })
}

/// Waits briefly so that rank 0 has time to print an error. The other ranks call this before they
/// exit, because a launcher may kill the whole job as soon as one rank exits.
pub fn wait_for_rank_0_to_print() {
    thread::sleep(std::time::Duration::from_millis(500));
}

/// If this variable is set, each rank takes the GPU after the one that it would have had. The ranks do
/// this themselves, because Slurm overwrites `CUDA_VISIBLE_DEVICES` and only they know how many GPUs
/// their host has.
pub const ROTATE_GPUS: &str = "TPGATE_ROTATE_GPUS";

/// If this variable is set, each rank lists the GPUs that it sees among its facts, and opens none for
/// that. The fact is [`GPUS_FACT`].
pub const LIST_GPUS: &str = "TPGATE_LIST_GPUS";
pub const GPUS_FACT: &str = "visible GPUs";
const NO_GPUS: &str = "none: ";

/// Writes the UUIDs that a rank sees, or why it sees none, as a fact.
pub fn list_gpus(seen: Result<&[String], &str>) -> String {
    match seen {
        Ok([]) => format!("{NO_GPUS}the driver shows no GPU"),
        Ok(uuids) => uuids.join(","),
        Err(why) => format!("{NO_GPUS}{why}"),
    }
}

pub fn parse_gpus(fact: &str) -> Result<Vec<String>, &str> {
    fact.strip_prefix(NO_GPUS).map_or_else(|| Ok(fact.split(',').map(Into::into).collect()), Err)
}

/// The words by which a fleet knows the error of [`no_such_gpu`].
pub const NO_SUCH_GPU: &str = "GPUs, so none has index";

pub fn no_such_gpu(count: usize, index: usize) -> String {
    format!("the driver shows {count} {NO_SUCH_GPU} {index}")
}
