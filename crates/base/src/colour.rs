//! Decides whether the output may have colour.

use std::{env, fs, io::IsTerminal, os::unix::process::parent_id};

/// Open MPI gives every rank a pseudo-terminal, so under a launcher the launcher's own stdout must be
/// a terminal too.
pub fn is_wanted() -> bool {
    let parents = format!("/proc/{}/fd/1", parent_id());
    let parent_on_terminal = || {
        fs::read_link(&parents).is_ok_and(|to| to.starts_with("/dev"))
            && fs::File::open(&parents).is_ok_and(|out| out.is_terminal())
    };
    let unwanted = env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
        || env::var_os("TERM").is_some_and(|term| term == "dumb");
    !unwanted
        && std::io::stdout().is_terminal()
        && (crate::launch::launched().is_none() || parent_on_terminal())
}
