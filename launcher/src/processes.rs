//! Makes sure that no process of a job outlives it.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use nix::{
    sys::{
        prctl,
        signal::{Signal, kill},
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::Pid,
};

/// Returns this process's descendants, and whether each is stopped. The supervisor is a subreaper,
/// so orphans remain its descendants.
fn descendants() -> Vec<(Pid, bool)> {
    let entry = |entry: fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
        let status = fs::read_to_string(entry.path().join("stat")).ok()?;
        let mut fields = status.rsplit_once(')')?.1.split_whitespace();
        let stopped = fields.next()? == "T";
        Some((pid, stopped, Pid::from_raw(fields.next()?.parse().ok()?)))
    };
    let all: Vec<_> =
        fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(entry).collect();
    let (mut found, mut parents) = (Vec::new(), vec![Pid::this()]);
    while let Some(parent) = parents.pop() {
        for &(pid, stopped, _) in all.iter().filter(|(.., of)| *of == parent) {
            found.push((pid, stopped));
            parents.push(pid);
        }
    }
    found
}

/// Has this process sent SIGTERM when its parent ends, even if that is killed.
pub fn end_with_parent(parent: i32) -> Result<()> {
    prctl::set_pdeathsig(Signal::SIGTERM)?;
    ensure!(Pid::parent().as_raw() == parent, "the fleet that started this job has ended");
    Ok(())
}

pub fn wait_until(seconds: u64, done: impl Fn() -> bool) -> bool {
    let deadline = Instant::now() + Duration::from_secs(seconds);
    while !done() {
        if Instant::now() > deadline {
            return false;
        }
        thread::sleep(Duration::from_millis(10));
    }
    true
}

/// Ends all of a job's processes. The launcher first gets time to exit by itself, since it then
/// cleans up its shared memory and its other hosts. If it does not, it is sent SIGTERM. Whatever is
/// left after that is killed.
pub fn end_all(launcher: Pid, has_ended: impl Fn() -> bool) {
    for (pid, _) in descendants().into_iter().filter(|(_, stopped)| *stopped) {
        let _ = kill(pid, Signal::SIGKILL);
    }
    if !wait_until(3, &has_ended) {
        let _ = kill(launcher, Signal::SIGTERM);
        wait_until(3, &has_ended);
    }
    wait_until(5, || {
        let remaining = descendants();
        remaining.iter().for_each(|(pid, _)| _ = kill(*pid, Signal::SIGKILL));
        // Reap children only after the launcher has ended, so that the thread that waits for it
        // gets its exit status.
        while has_ended()
            && waitpid(None, Some(WaitPidFlag::WNOHANG))
                .is_ok_and(|status| status != WaitStatus::StillAlive)
        {}
        remaining.is_empty()
    });
}
