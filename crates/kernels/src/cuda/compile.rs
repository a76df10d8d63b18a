//! Assembles the CUDA source of the kernels, and compiles it with NVRTC for the GPU in use.

use std::{
    ffi::{CString, c_char},
    ptr,
};

use anyhow::{Context, Result, bail, ensure};
use cudarc::nvrtc::sys::nvrtcProgram;
use tpgate_base::{cache::Cache, digest::Digest};
use tpgate_numerics::{FIXED_LIMIT, FIXED_ONE, SKETCH};

use super::{
    api::{Nvrtc, Status},
    array::Kind,
    libraries::Found,
};

/// The kernels are compiled once for each source, GPU architecture and version of NVRTC.
const IMAGES: Cache = Cache("kernels/1");
/// One thread block of `product` computes this many tokens by this many weight rows.
pub const TILE: usize = 32;
/// How many columns `product` holds in shared memory at a time.
pub const DEPTH: usize = 128;
/// How many query tokens one thread block of `attend` handles.
pub const QUERIES: usize = 16;
/// How many keys one thread block of `attend` handles.
pub const SEGMENT: usize = 256;
/// How many query tokens one thread block of `attend_mma` handles. Each warp takes 16.
pub const MMA_QUERIES: usize = 64;
/// Its weights are scaled up by this power of two, so that small ones are not lost to fp16's range.
pub const MMA_WEIGHT_SCALE: usize = 16384;
pub const MMA_THREADS: usize = MMA_QUERIES / 16 * 32;
/// How many elements of the keys, and of the values, `attend_mma` holds in shared memory at a time.
pub const MMA_TILE_ELEMENTS: usize = 64 * 128;
/// How many elements of one column of DeltaNet's state each thread keeps in registers.
pub const CELLS: usize = 16;
/// How many columns `summarize` holds in shared memory at a time.
pub const STRETCH: usize = 2048;
/// The shared memory for a reduction over a thread block: 8 bytes for each of up to 32 warps.
pub const FOLD_BYTES: usize = 256;

pub const KERNELS: [&str; 29] = [
    "add",
    "attend_128",
    "attend_256",
    "attend_512",
    "attend_mma_bf16_128",
    "attend_mma_bf16_256",
    "attend_mma_fp16_128",
    "attend_mma_fp16_256",
    "convolve",
    "delta_128",
    "delta_256",
    "delta_512",
    "delta_steps",
    "gate_clamped",
    "gate_sigmoid",
    "gate_swish",
    "index_add",
    "join_segments",
    "perturb",
    "pick_cols",
    "pick_rows",
    "product",
    "rms_norm",
    "rope",
    "row_digests",
    "sample",
    "scale_rows",
    "summarize",
    "window",
];

fn source() -> String {
    macro_rules! files {
        ($($name:literal),*) => {
            concat!($("#line 1 \"", $name, "\"\n", include_str!(concat!("source/", $name))),*)
        };
    }
    let [fp32, fp16, bf16, fixed] =
        [Kind::Fp32, Kind::Fp16, Kind::Bf16, Kind::Fixed].map(|k| k as u8);
    format!(
        "constexpr int FP32 = {fp32}, FP16 = {fp16}, BF16 = {bf16}, FIXED = {fixed};\n\
         constexpr int TILE = {TILE}, DEPTH = {DEPTH}, QUERIES = {QUERIES}, SEGMENT = {SEGMENT};\n\
         constexpr int CELLS = {CELLS}, STRETCH = {STRETCH}, SKETCH = {SKETCH};\n\
         constexpr int FOLD_BYTES = {FOLD_BYTES}, MMA_QUERIES = {MMA_QUERIES};\n\
         constexpr float MMA_WEIGHT_SCALE = {MMA_WEIGHT_SCALE};\n\
         constexpr int MMA_THREADS = {MMA_THREADS}, MMA_TILE_ELEMENTS = {MMA_TILE_ELEMENTS};\n\
         constexpr double FIXED_ONE = {FIXED_ONE:?};\n\
         constexpr float FIXED_LIMIT = {FIXED_LIMIT:?}f;\n{}",
        files!(
            "common.cu",
            "pointwise.cu",
            "product.cu",
            "attention.cu",
            "attention_mma.cu",
            "delta.cu",
            "summary.cu",
            "sample.cu"
        )
    )
}

fn check(status: Status) -> Result<()> {
    ensure!(status == 0, "NVRTC failed with error {status}");
    Ok(())
}

struct Program<'a>(&'a Nvrtc, nvrtcProgram);

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: the program was created, and is destroyed once.
        unsafe { (self.0.nvrtcDestroyProgram)(&mut self.1) };
    }
}

impl Program<'_> {
    /// Reads one of the program's outputs, given NVRTC's pair of functions for it.
    fn output(
        &self,
        size: unsafe extern "C" fn(nvrtcProgram, *mut usize) -> Status,
        read: unsafe extern "C" fn(nvrtcProgram, *mut c_char) -> Status,
    ) -> Result<Vec<u8>> {
        let mut count = 0;
        // SAFETY: the program is alive, and the output is as long as NVRTC says it must be.
        unsafe {
            check(size(self.1, &mut count))?;
            let mut bytes = vec![0u8; count];
            check(read(self.1, bytes.as_mut_ptr().cast())).map(|()| bytes)
        }
    }
}

/// The newest architecture that NVRTC supports and that a GPU of `architecture` can run.
fn target(api: &Nvrtc, architecture: i32) -> Result<i32> {
    let mut count = 0;
    // SAFETY: the list is as long as NVRTC says it must be.
    let known = unsafe {
        check((api.nvrtcGetNumSupportedArchs)(&mut count))?;
        let mut known = vec![0; count as usize];
        check((api.nvrtcGetSupportedArchs)(known.as_mut_ptr()))?;
        known
    };
    known.into_iter().filter(|&known| known <= architecture).max().with_context(|| {
        format!("this NVRTC no longer compiles for sm_{architecture}; use the one of CUDA 12")
    })
}

/// Returns the compiled kernels. If NVRTC supports the GPU's architecture, they are machine code,
/// because a driver rejects PTX from a newer NVRTC even within one major version. For a GPU that is
/// newer than NVRTC, they are PTX, which the driver compiles.
pub fn image(Found { api, version }: &Found<Nvrtc>, architecture: i32) -> Result<Vec<u8>> {
    let (target, source) = (target(api, architecture)?, source());
    let native = target == architecture;
    let flag = format!("--gpu-architecture={}_{target}", if native { "sm" } else { "compute" });
    let flag = CString::new(flag)?;
    let options = [&flag, c"--std=c++17", c"--fmad=false", c"--device-as-default-execution-space"];
    let key = Digest::of(format!("{version} {options:?} {source}").as_bytes());
    if let Some(image) = IMAGES.get(key) {
        return Ok(image);
    }
    let (source, options) = (CString::new(&*source)?, options.map(|option| option.as_ptr()));
    let (mut handle, name, none) = (ptr::null_mut(), c"tpgate.cu".as_ptr(), ptr::null());
    // SAFETY: the strings end in zeros, and there are no headers.
    check(unsafe { (api.nvrtcCreateProgram)(&mut handle, source.as_ptr(), name, 0, none, none) })?;
    let program = Program(api, handle);
    // SAFETY: the program is alive, and NVRTC is told the number of options.
    if unsafe { (api.nvrtcCompileProgram)(handle, options.len() as _, options.as_ptr()) } != 0 {
        let log = program.output(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog)?;
        let log = String::from_utf8_lossy(&log);
        bail!("NVRTC cannot compile for sm_{architecture}: {}", log.trim_end_matches('\0'));
    }
    let image = match native {
        true => program.output(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN),
        false => program.output(api.nvrtcGetPTXSize, api.nvrtcGetPTX),
    }?;
    IMAGES.put(key, &image);
    Ok(image)
}
