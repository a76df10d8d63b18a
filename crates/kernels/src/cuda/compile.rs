//! Assembles the CUDA source of the kernels, and compiles it with NVRTC for the GPU in use.

use std::ffi::{CStr, CString};

use anyhow::{Context, Result, bail};
use cudarc::nvrtc::{result as nvrtc, sys};
use tpgate_numerics::{FIXED_LIMIT, FIXED_ONE, SKETCH};

use super::array::Kind;

/// One thread block of `product` computes this many tokens by this many weight rows.
pub const TILE: usize = 32;
/// How many columns `product` holds in shared memory at a time.
pub const DEPTH: usize = 128;
/// How many query tokens one thread block of `attend` handles.
pub const QUERIES: usize = 16;
/// How many keys one thread block of `attend` handles.
pub const SEGMENT: usize = 256;
/// How many elements of one column of DeltaNet's state each thread keeps in registers.
pub const CELLS: usize = 16;
/// How many columns `summarize` holds in shared memory at a time.
pub const STRETCH: usize = 2048;
/// The shared memory for a reduction over a thread block: 8 bytes for each of up to 32 warps.
pub const FOLD_BYTES: usize = 256;

pub const KERNELS: [&str; 22] = [
    "add",
    "attend_128",
    "attend_256",
    "attend_512",
    "convolve",
    "delta_128",
    "delta_256",
    "delta_512",
    "delta_steps",
    "gate",
    "index_add",
    "join_segments",
    "perturb",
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
         constexpr int FOLD_BYTES = {FOLD_BYTES};\n\
         constexpr double FIXED_ONE = {FIXED_ONE:?};\n\
         constexpr float FIXED_LIMIT = {FIXED_LIMIT:?}f;\n{}",
        files!(
            "common.cu",
            "pointwise.cu",
            "product.cu",
            "attention.cu",
            "delta.cu",
            "summary.cu",
            "sample.cu"
        )
    )
}

struct Program(sys::nvrtcProgram);

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program was created, and is destroyed once.
        let _ = unsafe { sys::nvrtcDestroyProgram(&mut self.0) };
    }
}

/// The newest architecture that NVRTC supports and that a GPU of `architecture` can run.
fn target(architecture: i32) -> Result<i32> {
    let mut count = 0;
    // SAFETY: the list is as long as NVRTC says it must be.
    let known = unsafe {
        sys::nvrtcGetNumSupportedArchs(&mut count).result()?;
        let mut known = vec![0; count as usize];
        sys::nvrtcGetSupportedArchs(known.as_mut_ptr()).result()?;
        known
    };
    known.into_iter().filter(|&known| known <= architecture).max().with_context(|| {
        format!("this NVRTC no longer compiles for sm_{architecture}; use the one of CUDA 12")
    })
}

/// Compiles the kernels. If NVRTC supports the GPU's architecture, the result is machine code,
/// because a driver rejects PTX from a newer NVRTC even within one major version. For a GPU that is
/// newer than NVRTC, the result is PTX, which the driver compiles.
pub fn image(architecture: i32) -> Result<Vec<u8>> {
    let target = target(architecture)?;
    let native = target == architecture;
    let flag = format!("--gpu-architecture={}_{target}", if native { "sm" } else { "compute" });
    let options = [&flag, "--std=c++17", "--fmad=false", "--device-as-default-execution-space"];
    let program = Program(nvrtc::create_program(&CString::new(source())?, Some(c"tpgate.cu"))?);
    // SAFETY: the program is alive, and the image is as long as NVRTC says it must be.
    unsafe {
        if let Err(error) = nvrtc::compile_program(program.0, &options) {
            let log = nvrtc::get_program_log(program.0)?;
            let log = CStr::from_bytes_until_nul(bytemuck::cast_slice(&log)).unwrap_or_default();
            bail!(
                "NVRTC cannot compile for sm_{architecture} ({:?}): {}",
                error.0,
                log.to_string_lossy()
            );
        }
        if !native {
            return Ok(bytemuck::cast_slice(&nvrtc::get_ptx(program.0)?).to_vec());
        }
        let mut size = 0;
        sys::nvrtcGetCUBINSize(program.0, &mut size).result()?;
        let mut image = vec![0u8; size];
        sys::nvrtcGetCUBIN(program.0, image.as_mut_ptr().cast()).result()?;
        Ok(image)
    }
}
