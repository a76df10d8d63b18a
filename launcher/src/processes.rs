//! Making sure that nothing which a job started outlives it.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use nix::{
    sys::{
        signal::{Signal, kill},
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::Pid,
};

/// The processes below this one, and whether each is stopped. The supervisor is a subreaper, so an
/// orphan stays below it.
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

fn wait_until(seconds: u64, done: impl Fn() -> bool) -> bool {
    let deadline = Instant::now() + Duration::from_secs(seconds);
    while !done() {
        if Instant::now() > deadline {
            return false;
        }
        thread::sleep(Duration::from_millis(10));
    }
    true
}

/// Lets the launcher end by itself, since it then clears up its shared memory and its other hosts;
/// then asks it to; then kills whatever is left.
pub fn end(launcher: Pid, has_ended: impl Fn() -> bool) {
    for (pid, _) in descendants().into_iter().filter(|(_, stopped)| *stopped) {
        let _ = kill(pid, Signal::SIGKILL);
    }
    if !wait_until(3, &has_ended) {
        let _ = kill(launcher, Signal::SIGTERM);
        wait_until(3, &has_ended);
    }
    wait_until(5, || {
        let left = descendants();
        left.iter().for_each(|(pid, _)| _ = kill(*pid, Signal::SIGKILL));
        // The launcher's own status belongs to the thread that waits for it.
        while has_ended()
            && waitpid(None, Some(WaitPidFlag::WNOHANG))
                .is_ok_and(|status| status != WaitStatus::StillAlive)
        {}
        left.is_empty()
    });
}
