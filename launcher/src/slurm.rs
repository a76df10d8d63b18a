//! Fits a job into the Slurm allocation that this process is in.
//!
//! A step inherits the allocation's request, which is for the whole allocation and seldom suits one
//! job. `mpirun` and `mpiexec` start their daemons with `srun`, so the step is described by `srun`'s
//! input variables, which reach it under every launcher.

use std::{
    env,
    process::{Command, Stdio},
    sync::LazyLock,
};

use super::hostfile::Hosts;

/// The prefixes of the variables that ask for GPUs, bind them, or size something by them.
const GPU_REQUESTS: &[&str] = &[
    "SLURM_CPUS_PER_GPU",
    "SLURM_GPUS",
    "SLURM_GPU_BIND",
    "SLURM_MEM_PER_GPU",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_TRES_",
];
/// These would hold a rank to a few cores, or to those of an outer step. tpgate divides them itself.
const CPU_REQUESTS: &[&str] = &["SLURM_CPUS_PER_TASK", "SLURM_CPU_BIND", "SRUN_CPUS_PER_TASK"];
/// These would contradict a list of the ranks' hosts.
const LAYOUT_REQUESTS: &[&str] = &["SLURM_DISTRIBUTION", "SLURM_NTASKS_PER_"];
const SHARING: [&str; 4] = [
    // Without this, a step waits until the others have left its nodes.
    "SLURM_OVERLAP=1",
    // An allocation may have fewer tasks on a node than GPUs.
    "SLURM_OVERCOMMIT=1",
    // Without these, Open MPI 4 and 5 discard what `srun` says when it turns a step down.
    "OMPI_MCA_orte_leave_session_attached=1",
    "PRTE_MCA_prte_leave_session_attached=1",
];

/// Each node of the allocation with its number of GPUs. It is empty if Slurm gave it none, or cannot
/// be asked. No variable has these numbers.
static GPUS: LazyLock<Vec<(String, usize)>> = LazyLock::new(|| {
    let ask = |id| {
        let mut scontrol = Command::new("scontrol");
        scontrol.args(["--details", "show", "job"]).arg(id).stdin(Stdio::null()).output().ok()
    };
    let shown = env::var_os("SLURM_JOB_ID").and_then(ask).map(|it| it.stdout).unwrap_or_default();
    gpus_in(&String::from_utf8_lossy(&shown))
});

/// Reads lines such as `Nodes=n[1-2] CPU_IDs=0-15 Mem=1600 GRES=gpu:h100:4(IDX:0-3),nic:1(IDX:0)`.
fn gpus_in(job: &str) -> Vec<(String, usize)> {
    let count = |item: &str| {
        let name = item.trim_start_matches(',').split('(').next()?.strip_prefix("gpu:")?;
        name.rsplit(':').next()?.parse::<usize>().ok()
    };
    let of_line = |line: &str| {
        let nodes = line.trim().strip_prefix("Nodes=")?.split(' ').next()?;
        let gpus: usize = line.split_once(" GRES=")?.1.split(')').filter_map(count).sum();
        Some(Vec::from_iter(Hosts::parse_list(nodes).ok()?.names().map(|it| (it.to_owned(), gpus))))
    };
    // The id of one task of an array may show the others too, and its own record comes first.
    let own = job.split("\n\n").next().unwrap_or_default();
    let nodes = Vec::from_iter(own.lines().filter_map(of_line).flatten());
    if nodes.iter().any(|(_, gpus)| *gpus > 0) { nodes } else { Vec::new() }
}

/// How many of a node's GPUs the allocation has, if it has any on any node.
pub fn gpus_of(node: &str) -> Option<usize> {
    GPUS.iter().find(|(name, _)| name == node).map(|(_, gpus)| *gpus)
}

/// How many GPUs a step can have on each of its nodes. Slurm takes one number for them all.
pub fn gpus_on_each() -> Option<usize> {
    GPUS.iter().map(|(_, gpus)| *gpus).min()
}

/// The allocation's nodes, with the counts in the first of these variables that is set.
pub fn nodes(counts: &[&str]) -> Option<anyhow::Result<Hosts>> {
    let nodes = env::var("SLURM_JOB_NODELIST").ok()?;
    let counts = counts.iter().find_map(|name| env::var(name).ok().filter(|value| value != "0"));
    // A count of GPUs may follow their type, as in `h100:8`.
    Some(match counts.as_deref().and_then(|it| it.rsplit(':').next()) {
        Some(counts) => Hosts::of_allocation(&nodes, counts),
        None => Hosts::parse_list(&nodes),
    })
}

/// Slots for `world` ranks that each need a GPU. Slurm lays tasks out by CPUs, and may put more on a
/// node than it has GPUs. Its layout is kept as far as it fits.
pub fn slots_with_gpus(world: usize) -> Option<Hosts> {
    let tasks = nodes(&["SLURM_TASKS_PER_NODE"])?.ok()?;
    let fitting = tasks.with_slots(|node, tasks| tasks.min(gpus_of(node).unwrap_or(0)));
    let all = tasks.with_slots(|node, _| gpus_of(node).unwrap_or(0));
    fitting.filter(|it| it.slots() >= Some(world)).or(all)
}

/// What a job asks of Slurm.
pub struct Step {
    /// The `env` command that goes before the launcher's. It is empty outside an allocation.
    pub prefix: Vec<String>,
    /// Whether Slurm would show each task only its own GPU, which can break NCCL's peer-to-peer
    /// transport.
    pub binds_gpus: bool,
}

impl Step {
    /// Every rank is shown all of its node's GPUs, so that an index means the same GPU in every job.
    /// `arguments` are the user's for the launcher.
    pub fn new(rank_hosts: &[String], arguments: &[String]) -> Self {
        let has_flag = |flags: &[&str]| arguments.iter().any(|it| starts_with_any(it, flags));
        let is_even = GPUS.iter().all(|(_, gpus)| Some(*gpus) == gpus_on_each());
        let most_ranks = rank_hosts.chunk_by(|a, b| a == b).map(<[_]>::len).max().unwrap_or(0);
        // Where one number cannot do for all nodes, the allocation's own request is left in force.
        let gpus = gpus_on_each().filter(|gpus| is_even || most_ranks <= *gpus);
        let gpus =
            gpus.filter(|_| !has_flag(&["--gres", "--gpu", "-G", "--tres", "--ntasks-per-gpu"]));

        let is_dropped = |name: &String| {
            starts_with_any(name, CPU_REQUESTS)
                || starts_with_any(name, GPU_REQUESTS) && gpus.is_some()
                || starts_with_any(name, LAYOUT_REQUESTS) && !rank_hosts.is_empty()
        };
        let mut prefix = Vec::new();
        if env::var_os("SLURM_JOB_ID").is_some() {
            let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
            prefix.push("env".to_owned());
            prefix.extend(names.filter(is_dropped).flat_map(|name| ["-u".to_owned(), name]));
            prefix.extend(SHARING.map(str::to_owned));
            prefix.extend(gpus.map(|gpus| match gpus {
                0 => "SLURM_GRES=none".to_owned(),
                _ => format!("SLURM_GRES=gpu:{gpus}"),
            }));
        }
        let binds = ["SLURM_GPUS_PER_TASK", "SLURM_NTASKS_PER_GPU"].map(env::var_os)
            != [None, None]
            || env::var("SLURM_TRES_PER_TASK").is_ok_and(|value| value.contains("gpu"))
            || has_flag(&["--gpus-per-task", "--ntasks-per-gpu"]);
        Self { prefix, binds_gpus: binds && gpus.is_none() }
    }
}

fn starts_with_any(text: &str, starts: &[&str]) -> bool {
    starts.iter().any(|start| text.starts_with(start))
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_nodes_gpus_are_added_up_over_their_types() {
        let job = "JobId=7\n   NodeList=a[1-2],b,c\n   NumNodes=4\n\
            \x20    Nodes=a[1-2] CPU_IDs=0-3 Mem=9 GRES=gpu:a100:2(IDX:0,2),nic:4(IDX:0-3),gpu:t4:1(IDX:3)\n\
            \x20    Nodes=b CPU_IDs=0 Mem=9 GRES=gpu:8(IDX:0-7)\n\
            \x20    Nodes=c CPU_IDs=0 Mem=9 GRES=\n\n\
            JobId=8\n     Nodes=d CPU_IDs=0 Mem=9 GRES=gpu:1(IDX:0)\n";
        let wanted = [("a1", 3), ("a2", 3), ("b", 8), ("c", 0)].map(|it| (it.0.to_owned(), it.1));
        assert_eq!(super::gpus_in(job), wanted);
        assert_eq!(super::gpus_in("  Nodes=a CPU_IDs=0 Mem=9 GRES=shard:2(0/4,2/4)\n"), []);
    }
}
