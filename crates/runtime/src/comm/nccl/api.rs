//! Opens NCCL, and sets the variables that it reads.
//!
//! cudarc's binding does not look for `libnccl.so.2`, the only name that NVIDIA's run-time packages
//! install.

use std::{
    env,
    ffi::{CStr, c_char, c_int, c_void},
    fs::{self, File},
    os::fd::AsRawFd,
    ptr,
    sync::{LazyLock, OnceLock},
};

use anyhow::{Result, anyhow, bail, ensure};
use cudarc::driver::sys::CUstream;
use libloading::Library;
use tpgate_kernels::Tensor;
use tpgate_numerics::precision::Precision;

/// `ncclResult_t`, as an integer because new releases add values.
pub type Status = c_int;
pub type Communicator = *mut c_void;
/// `ncclSend` and `ncclRecv`, which take a buffer, a count, a type and a peer.
pub type PointToPoint =
    unsafe extern "C" fn(*mut c_void, usize, c_int, c_int, Communicator, CUstream) -> Status;
/// `ncclSum`.
pub const SUM: c_int = 0;

/// The `ncclDataType_t` in which a tensor travels.
pub fn data_type(x: &Tensor, precision: Precision) -> c_int {
    match precision {
        _ if x.fixed => 4,
        Precision::Fp16 => 6,
        Precision::Fp32 => 7,
        Precision::Bf16 => 9,
    }
}

#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

const SHARE_GPU_VARIABLE: &str = "NCCL_MULTI_RANK_GPU_ENABLE";

pub struct Api {
    unique_id: unsafe extern "C" fn(*mut UniqueId) -> Status,
    pub init_rank: unsafe extern "C" fn(*mut Communicator, c_int, UniqueId, c_int) -> Status,
    pub all_reduce: unsafe extern "C" fn(
        *const c_void,
        *mut c_void,
        usize,
        c_int,
        c_int,
        Communicator,
        CUstream,
    ) -> Status,
    pub send: PointToPoint,
    pub receive: PointToPoint,
    pub group_start: unsafe extern "C" fn() -> Status,
    pub group_end: unsafe extern "C" fn() -> Status,
    pub async_error: unsafe extern "C" fn(Communicator, *mut Status) -> Status,
    pub abort: unsafe extern "C" fn(Communicator) -> Status,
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
            send: *library.get("ncclSend")?,
            receive: *library.get("ncclRecv")?,
            group_start: *library.get("ncclGroupStart")?,
            group_end: *library.get("ncclGroupEnd")?,
            async_error: *library.get("ncclCommGetAsyncError")?,
            abort: *library.get("ncclCommAbort")?,
            error_string: *library.get("ncclGetErrorString")?,
            last_error: *library.get("ncclGetLastError")?,
            version,
            _library: library,
        })
    }
});

pub fn api() -> Result<&'static Api> {
    API.as_ref().map_err(|why| {
        anyhow!(
            "NCCL 2.13 or later is not found ({}); put the folder of libnccl.so.2 on \
             LD_LIBRARY_PATH (it is in pip's nvidia-nccl-cu12 and nvidia-nccl-cu13)",
            why.root_cause()
        )
    })
}

impl Api {
    pub fn check(&self, call: &str, status: Status) -> Result<()> {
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
