//! One GPU: its context, the kernels compiled for it, and the single stream that all work runs on.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::{CString, c_void},
    ptr,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use anyhow::{Result, bail, ensure};
use cudarc::driver::sys::{self, CUdevice_attribute::*, CUresult};

use super::{
    api::{Driver, written},
    array::Argument,
    blas::Blas,
    compile, libraries,
    upload::PinnedBuffers,
};

type Wait = Box<dyn Fn() -> Result<()> + Send + Sync>;

/// An open GPU. Its handles are never destroyed, and the driver frees them when the process ends.
/// Destroying them would wait for the GPU, which may be hung.
pub struct Gpu {
    pub facts: BTreeMap<String, String>,
    /// The compute capability as one number, such as 80 for 8.0.
    pub(super) architecture: i32,
    pub(super) blas: Blas,
    pub(super) api: &'static Driver,
    pub(super) pinned: Mutex<PinnedBuffers>,
    context: sys::CUcontext,
    stream: sys::CUstream,
    /// Waits for the collective calls that are queued on the stream.
    finish_collectives: OnceLock<Wait>,
    tensor_core_attention: AtomicBool,
    kernels: HashMap<&'static str, sys::CUfunction>,
    shared_limit: usize,
    /// Whether the GPU has a stream-ordered allocator. Some virtual GPUs do not.
    pooled: bool,
}

// SAFETY: the driver's calls are thread-safe, each use binds the context to the calling thread,
// and the cuBLAS handle and the pinned buffers are behind locks.
unsafe impl Send for Gpu {}
// SAFETY: as for `Send`.
unsafe impl Sync for Gpu {}

/// A mark in the stream, which can be recorded again and again. It is never destroyed.
pub struct Event(sys::CUevent);

// SAFETY: the driver's calls are thread-safe.
unsafe impl Send for Event {}

/// A launch configuration: the grid's size in blocks, the threads per block, and the bytes of
/// shared memory per block.
pub(super) struct Grid(pub [usize; 3], pub usize, pub usize);

impl Gpu {
    /// Opens a GPU and compiles the kernels for it. `ordinal` is its index in the list from
    /// [`super::VisibleGpus::find`].
    pub fn open(ordinal: usize) -> Result<Arc<Self>> {
        let cuda = libraries::open_driver()?;
        let (api, nvrtc, cublas) = (&cuda.api, libraries::open_nvrtc()?, libraries::open_cublas()?);
        // SAFETY: the result is an integer.
        let device = unsafe { api.get("cuDeviceGet", |it| (api.cuDeviceGet)(it, ordinal as i32))? };
        // SAFETY: the result is an integer, and the driver gave this device.
        let attribute = |what| unsafe {
            api.get("cuDeviceGetAttribute", |it| (api.cuDeviceGetAttribute)(it, what, device))
        };
        let architecture = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let shared_limit = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
        let pooled = attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? == 1;
        let non_blocking = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the results are handles. cuBLAS and NCCL use the primary context too.
        let (context, stream) = unsafe {
            let retain = |context| (api.cuDevicePrimaryCtxRetain)(context, device);
            let context = api.get("cuDevicePrimaryCtxRetain", retain)?;
            api.check("cuCtxSetCurrent", (api.cuCtxSetCurrent)(context))?;
            (context, api.get("cuStreamCreate", |it| (api.cuStreamCreate)(it, non_blocking))?)
        };
        if pooled {
            keep_freed_memory(api, device)?;
        }
        let image = tpgate_base::progress::ticking(|| compile::image(&nvrtc, architecture))?;
        let kernels = load_kernels(api, &image, shared_limit)?;
        tpgate_base::progress::tick();
        let name = api.device_name(device)?;
        let facts = [
            ("gpu", format!("{name} (sm_{architecture})")),
            ("cuda", cuda.version.to_string()),
            ("nvrtc", nvrtc.version.to_string()),
            ("cublas", cublas.version.to_string()),
        ];
        Ok(Arc::new(Self {
            facts: facts.into_iter().map(|(key, value)| (key.to_owned(), value)).collect(),
            architecture,
            blas: Blas::new(cublas.api, stream)?,
            api,
            pinned: Mutex::default(),
            context,
            stream,
            finish_collectives: OnceLock::new(),
            tensor_core_attention: AtomicBool::new(architecture >= 80),
            kernels,
            shared_limit: shared_limit as usize,
            pooled,
        }))
    }

    /// Whether attention in 16 bits may run on the tensor cores.
    pub fn has_tensor_core_attention(&self) -> bool {
        self.tensor_core_attention.load(Relaxed)
    }

    pub fn disable_tensor_core_attention(&self) {
        self.tensor_core_attention.store(false, Relaxed);
    }

    /// Makes the GPU's context current on the calling thread, and returns the stream.
    pub fn stream(&self) -> Result<sys::CUstream> {
        // SAFETY: the context is never released.
        self.api.check("cuCtxSetCurrent", unsafe { (self.api.cuCtxSetCurrent)(self.context) })?;
        Ok(self.stream)
    }

    pub(super) fn allocate(&self, bytes: usize) -> Result<sys::CUdeviceptr> {
        let (api, stream, bytes) = (self.api, self.stream()?, bytes.max(1));
        // SAFETY: the stream is alive, and the host never reads through the pointer.
        let (status, address) = unsafe {
            written(|address| match self.pooled {
                true => (api.cuMemAllocAsync)(address, bytes, stream),
                false => (api.cuMemAlloc_v2)(address, bytes),
            })
        };
        if status == CUresult::CUDA_ERROR_OUT_OF_MEMORY as i32 {
            let (mut free, mut total) = (0, 0);
            // SAFETY: both pointers are to sizes.
            api.check("cuMemGetInfo", unsafe { (api.cuMemGetInfo_v2)(&mut free, &mut total) })?;
            bail!(
                "the GPU is out of memory: {bytes} more bytes were needed, and {free} of its \
                 {total} are free; use more GPUs, a smaller --chunk or a 16-bit --precision"
            );
        }
        api.check("allocating on the GPU", status).map(|()| address)
    }

    /// # Safety
    /// `at` came from `allocate`, and no later work uses it.
    pub(super) unsafe fn free(&self, at: sys::CUdeviceptr) -> Result<()> {
        if !self.pooled {
            self.synchronize()?;
        }
        let (api, stream) = (self.api, self.stream()?);
        // SAFETY: the caller guarantees that no later work uses the memory. Earlier work is either
        // ahead of the free in the stream or already finished.
        api.check("freeing on the GPU", unsafe {
            if self.pooled { (api.cuMemFreeAsync)(at, stream) } else { (api.cuMemFree_v2)(at) }
        })
    }

    pub(super) fn launch(&self, name: &str, grid: Grid, arguments: &[&dyn Argument]) -> Result<()> {
        let Grid(blocks, threads, shared) = grid;
        if blocks.contains(&0) {
            return Ok(());
        }
        ensure!(
            shared <= self.shared_limit,
            "`{name}` needs {shared} bytes of shared memory for this model, and the GPU has {}",
            self.shared_limit
        );
        let mut slots: Vec<[u64; 2]> =
            arguments.iter().map(|each| each.slot()).collect::<Result<_>>()?;
        // If the kernel expects one argument more than it was given, the final null pointer makes
        // the launch fail instead of reading unrelated memory.
        let slot_pointers = slots.iter_mut().map(|slot| slot.as_mut_ptr().cast());
        let mut pointers: Vec<*mut c_void> = slot_pointers.chain([ptr::null_mut()]).collect();
        let [x, y, z] = [blocks[0].try_into()?, blocks[1].try_into()?, blocks[2].try_into()?];
        let (kernel, stream, launch) =
            (self.kernels[name], self.stream()?, self.api.cuLaunchKernel);
        let (threads, shared, none) = (threads as u32, shared as u32, ptr::null_mut());
        // SAFETY: no parameter is larger than a slot, and the driver copies them before it
        // returns. Kernels are given device memory only.
        self.api.check(name, unsafe {
            launch(kernel, x, y, z, threads, 1, 1, shared, stream, pointers.as_mut_ptr(), none)
        })
    }

    /// Launches a kernel with one thread for each of `count` results. `count` is passed as the
    /// kernel's first argument, before `arguments`.
    pub(super) fn launch_elementwise(
        &self,
        name: &str,
        count: usize,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        let grid = Grid([count.div_ceil(256), 1, 1], 256, 0);
        self.launch(name, grid, &[&[&count as &dyn Argument], arguments].concat())
    }

    /// Sets the function that waits for queued collective calls. It runs before each call that can
    /// block on the GPU, because such a call would never return if another rank had stopped.
    pub fn set_collective_wait(&self, wait: Wait) {
        assert!(self.finish_collectives.set(wait).is_ok(), "a GPU has one communicator");
    }

    pub(super) fn finish_collectives(&self) -> Result<()> {
        self.finish_collectives.get().map_or(Ok(()), |wait| wait())
    }

    /// Waits for all queued work.
    pub fn synchronize(&self) -> Result<()> {
        self.finish_collectives()?;
        // SAFETY: the stream is alive.
        self.api.check(WORK, unsafe { (self.api.cuStreamSynchronize)(self.stream()?) })?;
        tpgate_base::progress::tick();
        Ok(())
    }

    pub fn new_event(&self) -> Result<Event> {
        let (api, flags) = (self.api, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        self.stream()?;
        // SAFETY: the result is a handle.
        unsafe { api.get("cuEventCreate", |event| (api.cuEventCreate)(event, flags)) }.map(Event)
    }

    /// Puts the event after the work that is queued so far.
    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: the event and the stream are alive.
        self.api
            .check("cuEventRecord", unsafe { (self.api.cuEventRecord)(event.0, self.stream()?) })
    }

    pub fn has_reached(&self, event: &Event) -> Result<bool> {
        // SAFETY: the event is alive.
        match unsafe { (self.api.cuEventQuery)(event.0) } {
            status if status == CUresult::CUDA_ERROR_NOT_READY as i32 => Ok(false),
            status => self.api.check(WORK, status).map(|()| true),
        }
    }

    pub(super) fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: the event is alive.
        self.api.check(WORK, unsafe { (self.api.cuEventSynchronize)(event.0) })
    }
}

/// What an error is attributed to if it comes from work that was queued earlier.
const WORK: &str = "work on the GPU";

/// Tells the memory pool to keep freed memory. By default it releases the memory at every
/// synchronisation, and then has to map it again.
fn keep_freed_memory(api: &Driver, device: sys::CUdevice) -> Result<()> {
    let (threshold, mut all) =
        (sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
    let call = "setting up the memory pool";
    // SAFETY: the driver gave the device and its pool, and this attribute is a `u64`.
    unsafe {
        let pool = api.get(call, |pool| (api.cuDeviceGetDefaultMemPool)(pool, device))?;
        api.check(call, (api.cuMemPoolSetAttribute)(pool, threshold, (&raw mut all).cast()))
    }
}

fn load_kernels(
    api: &Driver,
    image: &[u8],
    shared_limit: i32,
) -> Result<HashMap<&'static str, sys::CUfunction>> {
    let shared = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    // SAFETY: NVRTC made the image, and ends PTX with a zero.
    let module = unsafe {
        api.get("loading the kernels", |it| (api.cuModuleLoadData)(it, image.as_ptr().cast()))?
    };
    let find = |name| {
        let symbol = CString::new(name)?;
        // SAFETY: the module is never unloaded. No kernel has static shared memory, so each may
        // ask for all there is.
        unsafe {
            let kernel =
                api.get(name, |it| (api.cuModuleGetFunction)(it, module, symbol.as_ptr()))?;
            api.check(name, (api.cuFuncSetAttribute)(kernel, shared, shared_limit))?;
            Ok((name, kernel))
        }
    };
    compile::KERNELS.into_iter().map(find).collect()
}
