//! Tells a rank that is stuck in Open MPI's start-up from the ranks that wait for it there. Those
//! poll thousands of times a second, so a main thread that sleeps on is waiting for something else.

use std::{
    fs, process,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use tpgate_base::progress;

const INTERVAL: Duration = Duration::from_millis(200);
/// A thread that wakes less often than this in one interval is not polling.
const MIN_WAKE_UPS: u64 = 5;

/// Whether the main thread is running or ready to, and how often it has gone to sleep so far.
fn main_thread() -> Option<(bool, u64)> {
    let status = fs::read_to_string(format!("/proc/self/task/{}/status", process::id())).ok()?;
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    Some((field("State:")?.starts_with('R'), field("voluntary_ctxt_switches:")?.parse().ok()?))
}

/// Runs `start`, which the caller has marked as a wait for other ranks, and takes that mark away
/// for as long as the main thread does not poll.
pub fn watch<T>(start: impl FnOnce() -> T) -> T {
    let (done, ended) = mpsc::channel::<()>();
    let waiting = progress::snapshot().calls;
    thread::scope(|scope| {
        scope.spawn(move || {
            let mut before = 0;
            while ended.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let Some((running, sleeps)) = main_thread() else { break };
                let polls = running || sleeps >= before + MIN_WAKE_UPS;
                before = sleeps;
                progress::update(|progress| progress.calls = if polls { waiting } else { 0 });
            }
            progress::update(|progress| progress.calls = waiting);
        });
        let _done = done;
        start()
    })
}
