//! Opens NCCL.
//!
//! cudarc's binding does not look for `libnccl.so.2`, the only name that NVIDIA's run-time packages
//! install.

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    ptr,
    sync::LazyLock,
};

use anyhow::{Result, anyhow, bail};
use cudarc::driver::sys::CUstream;
use libloading::Library;
use tpgate_kernels::Tensor;
use tpgate_numerics::precision::Precision;

/// `ncclResult_t`, as an integer because new releases add values.
pub type Status = c_int;
/// `ncclComm_t`.
pub type Handle = *mut c_void;
/// `ncclSend` and `ncclRecv`, which take a buffer, a count, a type and a peer.
pub type PointToPoint =
    unsafe extern "C" fn(*mut c_void, usize, c_int, c_int, Handle, CUstream) -> Status;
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

/// `ncclInProgress`, which a non-blocking communicator reports until a call has been queued.
pub const IN_PROGRESS: Status = 7;

/// `ncclConfig_t` as NCCL 2.14 has it. Later releases read its size and version, and give the fields
/// that they have added their defaults.
#[repr(C)]
pub struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    /// This is padding in 2.14 and a field later, for which the lowest integer means "not set".
    next_field: c_int,
}

impl Config {
    /// A communicator that does not block can be given up while it connects. NCCL 2.26 hangs at random
    /// in that mode on sound hardware (PyTorch's issue 153960), so there it blocks, as PyTorch's does.
    pub fn for_version(version: c_int) -> Self {
        Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: 21_400,
            blocking: c_int::from(version / 100 == 226),
            next_field: c_int::MIN,
        }
    }
}

pub struct Api {
    unique_id: unsafe extern "C" fn(*mut UniqueId) -> Status,
    pub init_rank: unsafe extern "C" fn(*mut Handle, c_int, UniqueId, c_int, *mut Config) -> Status,
    pub all_reduce: unsafe extern "C" fn(
        *const c_void,
        *mut c_void,
        usize,
        c_int,
        c_int,
        Handle,
        CUstream,
    ) -> Status,
    pub send: PointToPoint,
    pub receive: PointToPoint,
    pub group_start: unsafe extern "C" fn() -> Status,
    pub group_end: unsafe extern "C" fn() -> Status,
    pub async_error: unsafe extern "C" fn(Handle, *mut Status) -> Status,
    pub abort: unsafe extern "C" fn(Handle) -> Status,
    error_string: unsafe extern "C" fn(Status) -> *const c_char,
    last_error: unsafe extern "C" fn(Handle) -> *const c_char,
    pub version: c_int,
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
            init_rank: *library.get("ncclCommInitRankConfig")?,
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
            "NCCL 2.14 or later is not found ({}); put the folder of libnccl.so.2 on \
             LD_LIBRARY_PATH (it is in pip's nvidia-nccl-cu12 and nvidia-nccl-cu13)",
            why.root_cause()
        )
    })
}

impl Api {
    pub fn check(&self, call: &str, status: Status) -> Result<()> {
        if status == 0 || status == IN_PROGRESS {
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

/// Creates the communicator's id. One rank calls this, and all ranks need the id to join.
pub fn unique_id() -> Result<Vec<u8>> {
    let (api, mut id) = (api()?, UniqueId([0; _]));
    // SAFETY: the pointer is to an id.
    api.check("ncclGetUniqueId", unsafe { (api.unique_id)(&mut id) })?;
    Ok(id.0.to_vec())
}
