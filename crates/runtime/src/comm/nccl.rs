//! NCCL's all-reduce and grouped sends, on the stream that computes the partials.

mod api;

use std::{
    cell::Cell,
    ffi::c_int,
    ptr,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use cudarc::driver::sys::CUstream;
use tpgate_base::{ids::Rank, progress};
use tpgate_kernels::{
    Kernels, Tensor,
    cuda::{Array, Gpu},
};
use tpgate_numerics::precision::Precision;

use self::api::{Api, Communicator, SUM, UniqueId, api, data_type};
pub use self::api::{allows_sharing, log, prepare, unique_id, version};
use super::{Counts, ProcessGroup, Reducer};

/// How long before the timeout a wait is given up. The watchdog ends the job at the timeout, and
/// the communicator must be aborted before that.
const ABORT_MARGIN: Duration = Duration::from_millis(250);

pub struct Nccl {
    api: &'static Api,
    gpu: Arc<Gpu>,
    /// `None` once aborted.
    communicator: Cell<Option<Communicator>>,
    world: usize,
    timeout: Duration,
}

impl Nccl {
    /// Creates the communicator. Every rank must call this together.
    pub fn join(
        gpu: Arc<Gpu>,
        id: &[u8],
        rank: Rank,
        world: usize,
        timeout: Duration,
    ) -> Result<Self> {
        let (api, id) = (api()?, UniqueId(id.try_into()?));
        let ((sender, receiver), own_gpu) = (mpsc::channel(), gpu.clone());
        // `ncclCommInitRank` blocks until every rank has joined, so it runs on a thread that can be
        // abandoned. NCCL's topology search needs more stack than a thread has by default.
        thread::Builder::new().stack_size(16 << 20).spawn(move || {
            sender.send(own_gpu.stream().and_then(|_| {
                let mut handle = ptr::null_mut();
                // SAFETY: this thread is bound to the GPU, and the pointer is to a handle.
                let status =
                    unsafe { (api.init_rank)(&mut handle, world as c_int, id, rank.0 as c_int) };
                api.check("ncclCommInitRank", status).map(|()| handle.expose_provenance())
            }))
        })?;
        let handle =
            progress::waiting(|| receiver.recv_timeout(timeout.saturating_sub(ABORT_MARGIN)))
                .map_err(|_| anyhow!("ncclCommInitRank did not return within {timeout:?}"))??;
        let communicator = Cell::new(Some(ptr::with_exposed_provenance_mut(handle)));
        Ok(Self { api, gpu, communicator, world, timeout })
    }

    /// Starts a call and waits for it, so that an error or a hang is attributed to the right one. If
    /// it fails, the communicator is aborted.
    fn call(
        &self,
        name: &str,
        start: impl FnOnce(Communicator, CUstream) -> Result<()>,
    ) -> Result<()> {
        let communicator =
            self.communicator.get().context("NCCL was aborted by an earlier failure")?;
        let run = || {
            let stream = self.gpu.stream()?;
            if self.world == 1 {
                return start(communicator, stream);
            }
            self.gpu.record_event()?;
            // The first call connects to the other ranks, and so may wait for them.
            progress::waiting(|| start(communicator, stream))?;
            // Until it reaches the mark, the GPU is running this rank's own kernels. A GPU that hangs
            // there is this rank's fault, so this wait must not be reported as waiting for other ranks.
            self.poll(communicator, name, &format!("the work before {name}"), || {
                self.gpu.event_done()
            })?;
            progress::waiting(|| self.poll(communicator, name, name, || self.gpu.idle()))
        };
        run().map_err(|error| {
            self.abort();
            anyhow!("{error}; the communicator was aborted")
        })
    }

    fn poll(
        &self,
        communicator: Communicator,
        call: &str,
        what: &str,
        done: impl Fn() -> Result<bool>,
    ) -> Result<()> {
        let began = Instant::now();
        loop {
            // Errors are checked after `done`, so that one raised just as the work ends is not
            // missed.
            let (done, mut state) = (done()?, 0);
            // SAFETY: the communicator has not been aborted.
            let asked = unsafe { (self.api.async_error)(communicator, &mut state) };
            self.api.check("ncclCommGetAsyncError", asked)?;
            self.api.check(call, state)?;
            match began.elapsed() {
                _ if done => return Ok(()),
                waited if waited + ABORT_MARGIN > self.timeout => {
                    self.abort();
                    // All ranks time out at once. Making no progress for a little longer lets the
                    // watchdog, which sees them all, name the rank that held up the others.
                    thread::sleep(6 * ABORT_MARGIN);
                    bail!("{what} did not finish within {:?}", self.timeout);
                }
                waited if waited < Duration::from_millis(2) => thread::yield_now(),
                waited => thread::sleep((waited / 32).min(Duration::from_millis(2))),
            }
        }
    }

    /// Stops NCCL's kernels, which would otherwise spin on the GPU for ever.
    fn abort(&self) {
        if let Some(communicator) = self.communicator.take() {
            // SAFETY: the communicator is live, and is not used again.
            unsafe { (self.api.abort)(communicator) };
        }
    }
}

/// The communicator is aborted, because `ncclCommDestroy` would wait for ranks that may be gone.
impl Drop for Nccl {
    fn drop(&mut self) {
        self.abort();
    }
}

impl Reducer for Nccl {
    fn name(&self) -> &'static str {
        "nccl"
    }

    /// Both process groups use one communicator, so the link check tests the links that the model
    /// will use.
    fn sum(
        &self,
        _: &dyn Kernels,
        _: ProcessGroup,
        own: &Tensor,
        precision: Precision,
    ) -> Result<Tensor> {
        let (api, kind) = (self.api, data_type(own, precision));
        let (from, to) = Array::collective_buffers(own, precision, own.len())?;
        self.call("ncclAllReduce", |communicator, stream| {
            let (from, to) = (from.address() as _, to.address() as _);
            // SAFETY: both arrays hold this many elements of this type, and are freed in the
            // stream's order.
            api.check("ncclAllReduce", unsafe {
                (api.all_reduce)(from, to, own.len(), kind, SUM, communicator, stream)
            })
        })?;
        Ok(to.into_tensor(own.rows, own.cols))
    }

    fn exchange(
        &self,
        _: &dyn Kernels,
        _: ProcessGroup,
        own: &Tensor,
        counts: &Counts,
    ) -> Result<Tensor> {
        let (api, kind, received) =
            (self.api, data_type(own, Precision::Fp32), counts.receive.iter().sum());
        ensure!(counts.send.iter().sum::<usize>() == own.len());
        let (from, to) = Array::collective_buffers(own, Precision::Fp32, received)?;
        let sides = [
            ("ncclSend", api.send, &from, &counts.send),
            ("ncclRecv", api.receive, &to, &counts.receive),
        ];
        self.call("NCCL's all-to-all", |communicator, stream| {
            // SAFETY: it takes no arguments.
            api.check("ncclGroupStart", unsafe { (api.group_start)() })?;
            let queued = sides.into_iter().try_for_each(|(name, function, array, counts)| {
                let mut rest = array.clone();
                // Both ends know each count, so both leave out an empty message.
                for (peer, &count) in counts.iter().enumerate().filter(|(_, count)| **count > 0) {
                    // SAFETY: the array holds all the counts' elements of this type, and is freed in
                    // the stream's order.
                    api.check(name, unsafe {
                        function(
                            rest.address() as _,
                            count,
                            kind,
                            peer as c_int,
                            communicator,
                            stream,
                        )
                    })?;
                    rest = rest.skip(count);
                }
                Ok(())
            });
            // SAFETY: a group was started on this thread. It must be ended even after an error.
            let ended = unsafe { (api.group_end)() };
            queued.and_then(|()| api.check("ncclGroupEnd", ended))
        })?;
        Ok(to.into_tensor(received / own.cols, own.cols))
    }
}
