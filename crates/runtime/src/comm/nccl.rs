//! NCCL's all-reduce, on the stream that computes the partials.
//!
//! The library is opened here, because cudarc's binding does not look for `libnccl.so.2`, the only
//! name that NVIDIA's run-time packages install.

use std::{
    cell::Cell,
    env,
    ffi::{CStr, c_char, c_int, c_void},
    fs::{self, File},
    os::fd::AsRawFd,
    ptr,
    sync::{Arc, LazyLock, OnceLock, mpsc},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use cudarc::driver::sys::CUstream;
use libloading::Library;
use tpgate_base::{ids::Rank, progress};
use tpgate_kernels::{
    Kernels, Tensor,
    cuda::{Array, Gpu},
};

use super::{ProcessGroup, Reducer};

/// `ncclResult_t`, as an integer because new releases add values.
type Status = c_int;
type Communicator = *mut c_void;
/// `ncclInt64`, `ncclFloat32` and `ncclSum`.
const INT64: c_int = 4;
const FLOAT32: c_int = 7;
const SUM: c_int = 0;

#[repr(C)]
struct UniqueId([u8; 128]);

/// How long before the timeout a wait is given up. The watchdog ends the job at the timeout, and
/// the communicator must be aborted before that.
const ABORT_MARGIN: Duration = Duration::from_millis(250);
const SHARE_GPU_VARIABLE: &str = "NCCL_MULTI_RANK_GPU_ENABLE";

struct Api {
    unique_id: unsafe extern "C" fn(*mut UniqueId) -> Status,
    init_rank: unsafe extern "C" fn(*mut Communicator, c_int, UniqueId, c_int) -> Status,
    all_reduce: unsafe extern "C" fn(
        *const c_void,
        *mut c_void,
        usize,
        c_int,
        c_int,
        Communicator,
        CUstream,
    ) -> Status,
    async_error: unsafe extern "C" fn(Communicator, *mut Status) -> Status,
    abort: unsafe extern "C" fn(Communicator) -> Status,
    error_string: unsafe extern "C" fn(Status) -> *const c_char,
    last_error: unsafe extern "C" fn(Communicator) -> *const c_char,
    version: c_int,
    _library: Library,
}

static API: LazyLock<Result<Api>> = LazyLock::new(|| {
    // SAFETY: each type is the one that nccl.h declares, and `Api` keeps the library open.
    unsafe {
        let library = Library::new("libnccl.so.2")?;
        let mut version = 0;
        library.get::<unsafe extern "C" fn(*mut c_int) -> Status>("ncclGetVersion")?(&mut version);
        Ok(Api {
            unique_id: *library.get("ncclGetUniqueId")?,
            init_rank: *library.get("ncclCommInitRank")?,
            all_reduce: *library.get("ncclAllReduce")?,
            async_error: *library.get("ncclCommGetAsyncError")?,
            abort: *library.get("ncclCommAbort")?,
            error_string: *library.get("ncclGetErrorString")?,
            last_error: *library.get("ncclGetLastError")?,
            version,
            _library: library,
        })
    }
});

fn api() -> Result<&'static Api> {
    API.as_ref().map_err(|why| {
        anyhow!(
            "NCCL 2.13 or later is not found ({}); put the folder of libnccl.so.2 on \
             LD_LIBRARY_PATH (it is in pip's nvidia-nccl-cu12 and nvidia-nccl-cu13)",
            why.root_cause()
        )
    })
}

impl Api {
    fn check(&self, call: &str, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: both give static strings, and the second ignores its argument.
        let [description, warning] = unsafe {
            [(self.error_string)(status), (self.last_error)(ptr::null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        match warning.trim() {
            "" => bail!("{call} failed: {description}"),
            warning => bail!("{call} failed: {description}: {warning}"),
        }
    }
}

pub fn version() -> Result<String> {
    let code = api()?.version;
    Ok(format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100))
}

/// Checks that NCCL can put this many ranks on one GPU. Its manual promises two, and warns of a
/// hang if there are more than the GPU can hold.
pub fn allows_sharing(ranks: usize) -> Result<()> {
    ensure!(api()?.version >= 23_000, "NCCL {} takes one rank to a GPU", version()?);
    ensure!(ranks <= 2, "NCCL takes at most two ranks to a GPU");
    ensure!(
        env::var(SHARE_GPU_VARIABLE).is_ok_and(|value| value == "1"),
        "{SHARE_GPU_VARIABLE} is not 1"
    );
    Ok(())
}

/// An unlinked temporary file to which NCCL writes its warnings, and its path under `/proc`.
static LOG: OnceLock<(File, String)> = OnceLock::new();

/// Sets NCCL's variables, except those that the user has set.
///
/// # Safety
/// No other thread may be running, since it could be reading the environment.
pub unsafe fn prepare(share_gpu: bool) {
    // SAFETY: the caller guarantees that no other thread is running.
    let set = |name: &str, value: &str| unsafe { env::set_var(name, value) };
    let unset = |name: &str| env::var_os(name).is_none();
    if share_gpu && unset(SHARE_GPU_VARIABLE) {
        set(SHARE_GPU_VARIABLE, "1");
    }
    if !(unset("NCCL_DEBUG") && unset("NCCL_DEBUG_FILE")) {
        return;
    }
    let name = env::temp_dir().join(format!("tpgate-nccl-{}", std::process::id()));
    if let Ok(file) = File::create_new(&name) {
        let _ = fs::remove_file(name);
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        set("NCCL_DEBUG", "WARN");
        set("NCCL_DEBUG_FILE", &LOG.get_or_init(|| (file, path)).1);
    }
}

/// What NCCL has logged in this process.
pub fn log() -> String {
    match LOG.get().and_then(|(_, path)| fs::read(path).ok()) {
        Some(text) => format!("NCCL's log:\n{}\n", String::from_utf8_lossy(&text).trim()),
        None => "NCCL's log is where NCCL_DEBUG and NCCL_DEBUG_FILE sent it.\n".into(),
    }
}

/// Creates the communicator's id. One rank calls this, and all ranks need the id to join.
pub fn unique_id() -> Result<Vec<u8>> {
    let (api, mut id) = (api()?, UniqueId([0; _]));
    // SAFETY: the pointer is to an id.
    api.check("ncclGetUniqueId", unsafe { (api.unique_id)(&mut id) })?;
    Ok(id.0.to_vec())
}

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

    fn reduce(
        &self,
        communicator: Communicator,
        own: &Tensor,
        from: &Array,
        to: &Array,
    ) -> Result<()> {
        let (api, stream) = (self.api, self.gpu.stream()?);
        let kind = if own.fixed { INT64 } else { FLOAT32 };
        let start = || {
            let (from, to) = (from.address() as _, to.address() as _);
            // SAFETY: both arrays hold this many elements of this type, and are freed in the
            // stream's order.
            api.check("ncclAllReduce", unsafe {
                (api.all_reduce)(from, to, own.len(), kind, SUM, communicator, stream)
            })
        };
        if self.world == 1 {
            return start();
        }
        self.gpu.record_event()?;
        // The first call connects to the other ranks, and so may wait for them.
        progress::waiting(start)?;
        // Until it reaches the mark, the GPU is running this rank's own kernels. A GPU that hangs
        // there is this rank's fault, so this wait must not be reported as waiting for other ranks.
        self.poll(communicator, "the work before an all-reduce", || self.gpu.event_done())?;
        progress::waiting(|| self.poll(communicator, "ncclAllReduce", || self.gpu.idle()))
    }

    fn poll(
        &self,
        communicator: Communicator,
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
            self.api.check("ncclAllReduce", state)?;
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
    /// will use. Each call waits for its result, so that an error or a hang is attributed to the
    /// right all-reduce.
    fn sum(&self, _: &dyn Kernels, _: ProcessGroup, own: &Tensor) -> Result<Tensor> {
        let communicator =
            self.communicator.get().context("NCCL was aborted by an earlier failure")?;
        let (from, to) = Array::all_reduce_buffers(own)?;
        if let Err(error) = self.reduce(communicator, own, &from, &to) {
            self.abort();
            bail!("{error}; the communicator was aborted");
        }
        Ok(to.into_tensor(own.rows, own.cols))
    }
}
