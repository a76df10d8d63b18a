//! One GPU: its context, the kernels compiled for it, and the single stream that all work runs on.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::{CString, c_void},
    ptr,
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use cudarc::driver::{
    DriverError, result as driver,
    sys::{self, CUdevice_attribute::*, CUresult},
};

use super::{
    array::Argument,
    blas::Blas,
    compile,
    libraries::{self, NameCall},
};

/// An open GPU. Its handles are never destroyed, and the driver frees them when the process ends.
/// Destroying them would wait for the GPU, which may be hung.
pub struct Gpu {
    pub facts: BTreeMap<String, String>,
    /// The compute capability as one number, such as 80 for 8.0.
    pub(super) architecture: i32,
    pub(super) blas: Blas,
    context: sys::CUcontext,
    stream: sys::CUstream,
    mark: sys::CUevent,
    kernels: HashMap<&'static str, sys::CUfunction>,
    shared_limit: usize,
    /// Whether the GPU has a stream-ordered allocator. Some virtual GPUs do not.
    pooled: bool,
}

// SAFETY: the driver's calls are thread-safe, each use binds the context to the calling thread,
// and the cuBLAS handle is behind a lock.
unsafe impl Send for Gpu {}
// SAFETY: as for `Send`.
unsafe impl Sync for Gpu {}

/// A launch configuration: the grid's size in blocks, the threads per block, and the bytes of
/// shared memory per block.
pub(super) struct Grid(pub [usize; 3], pub usize, pub usize);

impl Gpu {
    /// Opens a GPU and compiles the kernels for it. `ordinal` is its index in the list from
    /// [`super::VisibleGpus::find`].
    pub fn open(ordinal: usize) -> Result<Arc<Self>> {
        let cuda = libraries::driver().context("no NVIDIA driver is found")?;
        let (nvrtc, cublas) = (libraries::nvrtc()?, libraries::cublas()?);
        let device = driver::device::get(ordinal as i32).name_call("cuDeviceGet")?;
        let attribute = |what| {
            // SAFETY: the driver gave this device.
            unsafe { driver::device::get_attribute(device, what) }.name_call("cuDeviceGetAttribute")
        };
        let architecture = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let shared_limit = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
        let pooled = attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? == 1;
        // SAFETY: as above. cuBLAS and NCCL use the primary context too.
        let context = unsafe {
            let context =
                driver::primary_ctx::retain(device).name_call("cuDevicePrimaryCtxRetain")?;
            driver::ctx::set_current(context).name_call("cuCtxSetCurrent")?;
            context
        };
        if pooled {
            keep_freed_memory(device).name_call("setting up the memory pool")?;
        }
        let stream = driver::stream::create(driver::stream::StreamKind::NonBlocking)
            .name_call("cuStreamCreate")?;
        let mark = driver::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)
            .name_call("cuEventCreate")?;
        let kernels = load_kernels(&compile::image(architecture)?, shared_limit)?;
        tpgate_base::progress::tick();
        let name = driver::device::get_name(device).name_call("cuDeviceGetName")?;
        let facts = [
            ("gpu", format!("{name} (sm_{architecture})")),
            ("cuda", cuda.to_string()),
            ("nvrtc", nvrtc.to_string()),
            ("cublas", cublas.to_string()),
        ];
        Ok(Arc::new(Self {
            facts: facts.into_iter().map(|(key, value)| (key.to_owned(), value)).collect(),
            architecture,
            blas: Blas::new(stream)?,
            context,
            stream,
            mark,
            kernels,
            shared_limit: shared_limit as usize,
            pooled,
        }))
    }

    /// Makes the GPU's context current on the calling thread, and returns the stream.
    pub fn stream(&self) -> Result<sys::CUstream> {
        // SAFETY: the context is never released.
        unsafe { driver::ctx::set_current(self.context) }.name_call("cuCtxSetCurrent")?;
        Ok(self.stream)
    }

    pub(super) fn allocate(&self, bytes: usize) -> Result<sys::CUdeviceptr> {
        let (stream, bytes) = (self.stream()?, bytes.max(1));
        // SAFETY: the stream is alive, and the host never reads through the pointer.
        let got = unsafe {
            if self.pooled {
                driver::malloc_async(stream, bytes)
            } else {
                driver::malloc_sync(bytes)
            }
        };
        if got == Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) {
            let (free, total) = driver::mem_get_info().name_call("cuMemGetInfo")?;
            bail!(
                "the GPU is out of memory: {bytes} more bytes were needed, and {free} of its \
                 {total} are free; use more GPUs, a smaller --chunk or a 16-bit --precision"
            );
        }
        got.name_call("allocating on the GPU")
    }

    /// # Safety
    /// `at` came from `allocate`, and no later work uses it.
    pub(super) unsafe fn free(&self, at: sys::CUdeviceptr) -> Result<()> {
        if !self.pooled {
            self.synchronize()?;
        }
        let stream = self.stream()?;
        // SAFETY: the caller guarantees that no later work uses the memory. Earlier work is either
        // ahead of the free in the stream or already finished.
        unsafe { if self.pooled { driver::free_async(at, stream) } else { driver::free_sync(at) } }
            .name_call("freeing on the GPU")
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
        let mut pointers: Vec<*mut c_void> = slots
            .iter_mut()
            .map(|slot| slot.as_mut_ptr().cast())
            .chain([ptr::null_mut()])
            .collect();
        let blocks = (blocks[0].try_into()?, blocks[1].try_into()?, blocks[2].try_into()?);
        let (kernel, threads, stream) =
            (self.kernels[name], (threads as u32, 1, 1), self.stream()?);
        // SAFETY: no parameter is larger than a slot, and the driver copies them before it
        // returns. Kernels are given device memory only.
        unsafe {
            driver::launch_kernel(kernel, blocks, threads, shared as u32, stream, &mut pointers)
        }
        .name_call(name)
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

    /// Waits for all queued work. This never waits on another rank, because the code that starts an
    /// all-reduce also waits for it to finish.
    pub(super) fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { driver::stream::synchronize(self.stream()?) }.name_call("work on the GPU")?;
        tpgate_base::progress::tick();
        Ok(())
    }

    /// Records an event after the work queued so far. `reached_mark` tells whether that work is
    /// done.
    pub fn record_event(&self) -> Result<()> {
        // SAFETY: the event and the stream are alive.
        unsafe { driver::event::record(self.mark, self.stream()?) }.name_call("cuEventRecord")
    }

    pub fn event_done(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        is_complete(unsafe { sys::cuEventQuery(self.mark) })
    }

    pub fn idle(&self) -> Result<bool> {
        // SAFETY: the stream is alive.
        is_complete(unsafe { sys::cuStreamQuery(self.stream()?) })
    }
}

fn is_complete(status: CUresult) -> Result<bool> {
    match status {
        CUresult::CUDA_ERROR_NOT_READY => Ok(false),
        status => status.result().name_call("work on the GPU").map(|()| true),
    }
}

/// Tells the memory pool to keep freed memory. By default it releases the memory at every
/// synchronisation, and then has to map it again.
fn keep_freed_memory(device: sys::CUdevice) -> Result<(), DriverError> {
    let (threshold, mut all) =
        (sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
    // SAFETY: the driver gave the device and its pool, and this attribute is a `u64`.
    unsafe {
        let pool = driver::device::get_default_mem_pool(device)?;
        driver::mem_pool::set_attribute(pool, threshold, (&raw mut all).cast())
    }
}

fn load_kernels(image: &[u8], shared_limit: i32) -> Result<HashMap<&'static str, sys::CUfunction>> {
    let shared = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    // SAFETY: NVRTC made the image, and ends PTX with a zero.
    let module = unsafe { driver::module::load_data(image.as_ptr().cast()) }
        .name_call("loading the kernels")?;
    let find = |name| {
        // SAFETY: the module is never unloaded. No kernel has static shared memory, so each may
        // ask for all there is.
        unsafe {
            let kernel =
                driver::module::get_function(module, CString::new(name)?).name_call(name)?;
            driver::function::set_function_attribute(kernel, shared, shared_limit)
                .name_call(name)?;
            Ok((name, kernel))
        }
    };
    compile::KERNELS.into_iter().map(find).collect()
}
