//! An NCCL communicator, and the calls that are queued on it.
//!
//! The host does not wait after a call. It records an event on either side of it, and waits for those
//! when it needs a result or is too far ahead. An error or a hang is still attributed to the call and
//! the site at which it happened.

use std::{
    collections::VecDeque,
    ffi::c_int,
    ptr,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail};
use cudarc::driver::sys::CUstream;
use tpgate_base::{
    ids::Rank,
    progress::{self, Progress},
};
use tpgate_kernels::cuda::{Event, Gpu};

use super::api::{Api, Config, Handle, IN_PROGRESS, UniqueId, api};

/// How long before the timeout a wait is given up. The watchdog ends the job at the timeout, and
/// the communicator must be aborted before that.
const ABORT_MARGIN: Duration = Duration::from_millis(250);
/// How many calls the host may be ahead of the GPU. With many more, the driver's queue of launches would
/// fill up, and the host would block where it cannot notice an error.
const MAX_QUEUED_CALLS: usize = 8;

struct QueuedCall {
    name: &'static str,
    made_at: Progress,
    /// The events before and after the call.
    events: [Event; 2],
}

pub struct Communicator {
    api: &'static Api,
    gpu: Arc<Gpu>,
    /// `None` once aborted.
    handle: Option<Handle>,
    /// Why it was aborted. No result on the GPU can be trusted after that.
    failure: Option<String>,
    world: usize,
    timeout: Duration,
    /// The likely cause of a failure on this host, which is added to each of NCCL's errors.
    hint: &'static str,
    queued: VecDeque<QueuedCall>,
    spare_events: Vec<[Event; 2]>,
}

// SAFETY: NCCL allows any thread to use a communicator, if only one does at a time.
unsafe impl Send for Communicator {}

impl Communicator {
    /// Every rank must call this together. `hint` is added to each error.
    pub fn join(
        gpu: Arc<Gpu>,
        id: &[u8],
        (rank, world): (Rank, usize),
        timeout: Duration,
        hint: &'static str,
    ) -> Result<Self> {
        const NAME: &str = "ncclCommInitRankConfig";
        let (api, id) = (api()?, UniqueId(id.try_into()?));
        let (mut handle, mut config) = (ptr::null_mut(), Config::for_version(api.version));
        gpu.stream()?;
        progress::waiting(|| {
            // SAFETY: this thread is bound to the GPU, and the pointers are to a handle and a config.
            let status = unsafe {
                (api.init_rank)(&mut handle, world as c_int, id, rank.0 as c_int, &mut config)
            };
            let joining = Self {
                api,
                gpu,
                handle: (!handle.is_null()).then_some(handle),
                failure: None,
                world,
                timeout,
                hint,
                queued: VecDeque::new(),
                spare_events: Vec::new(),
            };
            let joined = api.check(NAME, status).and_then(|()| joining.poll(NAME, || Ok(true)));
            match joined {
                Ok(true) => Ok(joining),
                Ok(false) => bail!("{NAME} did not finish within {timeout:?}{hint}"),
                Err(error) => bail!("{error}{hint}"),
            }
        })
    }

    /// Queues a call on the GPU's stream. If it or an earlier one fails, the communicator is aborted.
    pub fn queue(
        &mut self,
        name: &'static str,
        start: impl FnOnce(Handle, CUstream) -> Result<()>,
    ) -> Result<()> {
        self.finish(MAX_QUEUED_CALLS - 1)?;
        let handle = self.handle.context("NCCL has no communicator")?;
        let events = match self.spare_events.pop() {
            Some(events) => events,
            None => [self.gpu.new_event()?, self.gpu.new_event()?],
        };
        self.gpu.record(&events[0])?;
        // The first call connects to the other ranks, and so may wait for them. No call is on the
        // stream until NCCL says that it is no longer in progress.
        progress::waiting(|| {
            let started = start(handle, self.gpu.stream()?);
            started.map_err(|error| self.abort_for(error))?;
            self.wait(name, name, None)
        })?;
        self.gpu.record(&events[1])?;
        self.queued.push_back(QueuedCall { name, made_at: progress::snapshot(), events });
        Ok(())
    }

    /// Waits for the oldest calls until only `keep` are left.
    pub fn finish(&mut self, keep: usize) -> Result<()> {
        if let Some(failure) = &self.failure {
            bail!("an earlier failure left NCCL unusable: {failure}");
        }
        while self.queued.len() > keep
            && let Some(QueuedCall { name, made_at, events }) = self.queued.pop_front()
        {
            let now = progress::snapshot();
            let show = |place: &Progress| {
                progress::update(|shown| (shown.chunk, shown.site) = (place.chunk, place.site));
            };
            show(&made_at);
            // Until it reaches the first event, the GPU is running this rank's own kernels. A GPU that
            // hangs there is this rank's fault, so that wait is not one for other ranks.
            self.wait(name, &format!("the work before {name}"), Some(&events[0]))?;
            match self.world {
                1 => self.wait(name, name, Some(&events[1]))?,
                _ => progress::waiting_for_slowest(|| self.wait(name, name, Some(&events[1])))?,
            }
            show(&now);
            self.spare_events.push(events);
        }
        Ok(())
    }

    fn wait(&mut self, call: &str, what: &str, event: Option<&Event>) -> Result<()> {
        match self.poll(call, || event.map_or(Ok(true), |event| self.gpu.has_reached(event))) {
            Ok(true) => Ok(()),
            Ok(false) => {
                let error =
                    self.abort_for(anyhow!("{what} did not finish within {:?}", self.timeout));
                // All ranks time out at once. Making no progress for a little longer lets the
                // watchdog, which sees them all, name the rank that held up the others.
                thread::sleep(6 * ABORT_MARGIN);
                Err(error)
            }
            Err(error) => Err(self.abort_for(error)),
        }
    }

    /// Waits until `done` and until NCCL has nothing in progress. Returns false at the timeout.
    fn poll(&self, call: &str, done: impl Fn() -> Result<bool>) -> Result<bool> {
        let (began, handle) = (Instant::now(), self.handle.context("NCCL has no communicator")?);
        loop {
            // Errors are checked after `done`, so that one raised just as the work ends is not
            // missed.
            let (done, mut state) = (done()?, 0);
            // SAFETY: the communicator has not been aborted.
            let asked = unsafe { (self.api.async_error)(handle, &mut state) };
            self.api.check("ncclCommGetAsyncError", asked)?;
            self.api.check(call, state)?;
            match began.elapsed() {
                _ if done && state != IN_PROGRESS => return Ok(true),
                waited if waited + ABORT_MARGIN > self.timeout => return Ok(false),
                waited if waited < Duration::from_millis(2) => thread::yield_now(),
                waited => thread::sleep((waited / 32).min(Duration::from_millis(2))),
            }
        }
    }

    fn abort_for(&mut self, error: anyhow::Error) -> anyhow::Error {
        self.abort();
        self.failure = Some(error.to_string());
        anyhow!("{error}; the communicator was aborted{}", self.hint)
    }

    /// Stops NCCL's kernels, which would otherwise spin on the GPU for ever.
    fn abort(&mut self) {
        self.queued.clear();
        if let Some(handle) = self.handle.take() {
            // SAFETY: the communicator is live, and is not used again.
            unsafe { (self.api.abort)(handle) };
        }
    }
}

/// The communicator is aborted, because `ncclCommDestroy` would wait for ranks that may be gone.
impl Drop for Communicator {
    fn drop(&mut self) {
        self.abort();
    }
}
