//! Writes the commands with which a scheduler takes hosts out of service.

use std::env;

use tpgate_base::text::shell_line;

/// The scheduler is the one whose job this is, and otherwise Slurm.
pub fn command(host: &str, reason: &str) -> String {
    let is_set = |name| env::var_os(name).is_some();
    let reason = format!("tpgate: {reason}");
    if is_set("PBS_JOBID") {
        shell_line(["pbsnodes", "-o", host])
    } else if is_set("LSB_JOBID") {
        shell_line(["badmin", "hclose", "-C", &reason, host])
    } else if is_set("PE_HOSTFILE") {
        shell_line(["qmod", "-d", &format!("*@{host}")])
    } else {
        format!(
            "scontrol update NodeName={} State=DRAIN Reason={}",
            shell_line([host]),
            shell_line([reason])
        )
    }
}
