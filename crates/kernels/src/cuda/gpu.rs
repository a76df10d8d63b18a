//! One card: its context, the kernels compiled for it, and the one stream that orders all work.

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
    libraries::{self, Named},
};

/// Its handles last until the process ends, when the driver frees them. Destroying them sooner
/// would wait for a card that may be stuck.
pub struct Gpu {
    pub facts: BTreeMap<String, String>,
    /// 80 for compute capability 8.0.
    pub(super) architecture: i32,
    pub(super) blas: Blas,
    context: sys::CUcontext,
    stream: sys::CUstream,
    mark: sys::CUevent,
    kernels: HashMap<&'static str, sys::CUfunction>,
    shared_limit: usize,
    /// Some virtual GPUs have no stream-ordered allocator.
    pooled: bool,
}

// SAFETY: the driver's calls are thread-safe, each use binds the context to the calling thread,
// and the cuBLAS handle is behind a lock.
unsafe impl Send for Gpu {}
// SAFETY: as for `Send`.
unsafe impl Sync for Gpu {}

/// Blocks, threads in each, and bytes of shared memory for each.
pub(super) struct Grid(pub [usize; 3], pub usize, pub usize);

impl Gpu {
    /// `ordinal` indexes what [`super::VisibleGpus::find`] saw.
    pub fn open(ordinal: usize) -> Result<Arc<Self>> {
        let cuda = libraries::driver().context("no NVIDIA driver is found")?;
        let (nvrtc, cublas) = (libraries::nvrtc()?, libraries::cublas()?);
        let device = driver::device::get(ordinal as i32).named("cuDeviceGet")?;
        let ask = |what| {
            // SAFETY: the driver gave this device.
            unsafe { driver::device::get_attribute(device, what) }.named("cuDeviceGetAttribute")
        };
        let architecture = 10 * ask(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + ask(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let shared_limit = ask(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
        let pooled = ask(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? == 1;
        // SAFETY: as above. cuBLAS and NCCL use the primary context too.
        let context = unsafe {
            let context = driver::primary_ctx::retain(device).named("cuDevicePrimaryCtxRetain")?;
            driver::ctx::set_current(context).named("cuCtxSetCurrent")?;
            context
        };
        if pooled {
            keep_freed_memory(device).named("setting up the memory pool")?;
        }
        let stream = driver::stream::create(driver::stream::StreamKind::NonBlocking)
            .named("cuStreamCreate")?;
        let mark = driver::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)
            .named("cuEventCreate")?;
        let kernels = load(&compile::image(architecture)?, shared_limit)?;
        tpgate_base::progress::tick();
        let name = driver::device::get_name(device).named("cuDeviceGetName")?;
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

    /// The stream, once this thread is bound to its context.
    pub fn stream(&self) -> Result<sys::CUstream> {
        // SAFETY: the context is never released.
        unsafe { driver::ctx::set_current(self.context) }.named("cuCtxSetCurrent")?;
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
            let (free, total) = driver::mem_get_info().named("cuMemGetInfo")?;
            bail!(
                "the GPU is out of memory: {bytes} more bytes were needed, and {free} of its \
                 {total} are free; use more GPUs, a smaller --chunk or a 16-bit --precision"
            );
        }
        got.named("allocating on the GPU")
    }

    /// # Safety
    /// `at` came from `allocate`, and no later work uses it.
    pub(super) unsafe fn free(&self, at: sys::CUdeviceptr) -> Result<()> {
        if !self.pooled {
            self.finish()?;
        }
        let stream = self.stream()?;
        // SAFETY: the caller's promise. Earlier work comes first in the stream, or is finished.
        unsafe { if self.pooled { driver::free_async(at, stream) } else { driver::free_sync(at) } }
            .named("freeing on the GPU")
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
        // The null makes a missing argument a plain failure and not a read of other memory.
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
        .named(name)
    }

    /// Launches a kernel that has a thread for each of `count` results, and takes that count first.
    pub(super) fn each(&self, name: &str, count: usize, arguments: &[&dyn Argument]) -> Result<()> {
        let grid = Grid([count.div_ceil(256), 1, 1], 256, 0);
        self.launch(name, grid, &[&[&count as &dyn Argument], arguments].concat())
    }

    /// Waits for all work so far. Only this card's own can be pending: an all-reduce is awaited
    /// where it is started.
    pub(super) fn finish(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { driver::stream::synchronize(self.stream()?) }.named("work on the GPU")?;
        tpgate_base::progress::tick();
        Ok(())
    }

    /// Marks the end of the work so far, for `reached_mark`.
    pub fn mark(&self) -> Result<()> {
        // SAFETY: the event and the stream are alive.
        unsafe { driver::event::record(self.mark, self.stream()?) }.named("cuEventRecord")
    }

    pub fn reached_mark(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        done(unsafe { sys::cuEventQuery(self.mark) })
    }

    pub fn idle(&self) -> Result<bool> {
        // SAFETY: the stream is alive.
        done(unsafe { sys::cuStreamQuery(self.stream()?) })
    }
}

fn done(status: CUresult) -> Result<bool> {
    match status {
        CUresult::CUDA_ERROR_NOT_READY => Ok(false),
        status => status.result().named("work on the GPU").map(|()| true),
    }
}

/// By default the pool hands its memory back at every wait, and has to map it again after.
fn keep_freed_memory(device: sys::CUdevice) -> Result<(), DriverError> {
    let (threshold, mut all) =
        (sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
    // SAFETY: the driver gave the device and its pool, and this attribute is a `u64`.
    unsafe {
        let pool = driver::device::get_default_mem_pool(device)?;
        driver::mem_pool::set_attribute(pool, threshold, (&raw mut all).cast())
    }
}

fn load(image: &[u8], shared_limit: i32) -> Result<HashMap<&'static str, sys::CUfunction>> {
    let shared = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    // SAFETY: NVRTC made the image, and ends PTX with a zero.
    let module =
        unsafe { driver::module::load_data(image.as_ptr().cast()) }.named("loading the kernels")?;
    let find = |name| {
        // SAFETY: the module is never unloaded. No kernel has static shared memory, so each may
        // ask for all there is.
        unsafe {
            let kernel = driver::module::get_function(module, CString::new(name)?).named(name)?;
            driver::function::set_function_attribute(kernel, shared, shared_limit).named(name)?;
            Ok((name, kernel))
        }
    };
    compile::KERNELS.into_iter().map(find).collect()
}
