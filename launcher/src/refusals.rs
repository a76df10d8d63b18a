//! Tells a launcher or a scheduler that turns a job down from a host that fails it.

use tpgate_base::text::{printable, shorten};

/// How the error begins for a job that was turned down.
pub const TURNED_DOWN: &str = "the launcher or the scheduler turned the job down";

const PHRASES: &[&str] = &[
    // Slurm.
    "srun: fatal: ",
    "srun: error: Invalid ",
    "srun: error: Only allocated ",
    "srun: error: Unable to allocate resources",
    "srun: error: Unable to confirm allocation",
    "srun: error: Unable to create step",
    "srun: error: Slurm job ",
    "srun: invalid option",
    "srun: unrecognized option",
    "queued and waiting for resources",
    "step creation temporarily disabled",
    // Open MPI.
    "All nodes which are allocated for this job are already filled",
    "An unrecognized option was included",
    "Error: unknown option",
    "hosts was requested that is not included in the current allocation",
    "requested hosts are not included in the current allocation",
    "that is not in your",
    "There are not enough slots",
    // MPICH.
    "): unrecognized argument",
];

/// The error for a job that never started, if this line of its launcher's stderr says why.
pub fn in_line(line: &str) -> Option<String> {
    let is_refusal = PHRASES.iter().any(|phrase| line.contains(phrase));
    // Open MPI breaks one of its sentences at this word.
    let rest = if line.trim_end().ends_with("not in your") { " allocation" } else { "" };
    is_refusal.then(|| format!("{TURNED_DOWN}: {}{rest}", printable(&shorten(line.trim(), 300))))
}
