//! Tracks what this process is doing, so that the heartbeat thread can report it.

use std::{
    cell::Cell,
    sync::{
        Mutex,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use crate::{ids::Site, sync::lock};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// A counter that goes up with every piece of work, however small.
    pub ticks: u64,
    /// The number of collective calls begun plus the number finished. It is odd while the rank is
    /// inside one.
    pub calls: u64,
    pub case: Option<String>,
    /// The current prefill chunk and the number of chunks, or `None` outside the prefill.
    pub chunk: Option<(usize, usize)>,
    pub site: Option<Site>,
}

impl Progress {
    pub fn waiting(&self) -> bool {
        self.calls % 2 == 1
    }

    /// Whether the rank has yet to get through its first call, which starts MPI.
    pub fn starting(&self) -> bool {
        self.calls <= 1
    }
}

impl std::fmt::Display for Progress {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Some(case) = &self.case else { return f.write_str("setting up") };
        write!(f, "case {}", crate::text::printable(case))?;
        match self.chunk {
            Some((chunk, chunks)) => write!(f, ", chunk {chunk} of {chunks}")?,
            None => f.write_str(", past the prefill")?,
        }
        self.site.map_or(Ok(()), |site| write!(f, ", {site}"))
    }
}

static CURRENT: Mutex<Progress> =
    Mutex::new(Progress { ticks: 0, calls: 0, case: None, chunk: None, site: None });

pub fn snapshot() -> Progress {
    lock(&CURRENT).clone()
}

pub fn update(change: impl FnOnce(&mut Progress)) {
    let mut progress = lock(&CURRENT);
    progress.ticks += 1;
    change(&mut progress);
}

pub fn tick() {
    update(|_| ());
}

/// Runs a call that blocks on other ranks. This rank is marked as waiting meanwhile, so that it is
/// not blamed if the call hangs.
pub fn waiting<T>(call: impl FnOnce() -> T) -> T {
    update(|progress| progress.calls += 1);
    let result = call();
    update(|progress| progress.calls += 1);
    result
}

thread_local! {
    static WAITED: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// Like [`waiting`], for a call whose time goes to waiting for the slowest rank.
pub fn waiting_for_slowest<T>(call: impl FnOnce() -> T) -> T {
    let began = Instant::now();
    let result = waiting(call);
    WAITED.set(WAITED.get() + began.elapsed());
    result
}

/// How long this thread has waited for slower ranks so far.
pub fn waited() -> Duration {
    WAITED.get()
}

/// Runs a long call that cannot report its own progress, such as one to a server or a compiler, and
/// reports progress meanwhile, so that this rank is not blamed for the delay. The call must be sure to
/// end.
pub fn ticking<T>(call: impl FnOnce() -> T) -> T {
    let (done, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            while ended.recv_timeout(Duration::from_millis(50)) == Err(RecvTimeoutError::Timeout) {
                tick();
            }
        });
        let _done = done;
        call()
    })
}
