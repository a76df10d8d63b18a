//! Matrix products with cuBLAS, accumulated in f32.

use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use cudarc::{
    cublas::sys::{self, cublasComputeType_t::*, cublasOperation_t::*, cudaDataType},
    driver::sys::CUstream,
};
use tpgate_base::sync::lock;

use super::{
    api::{Cublas, Status},
    array::{Array, Kind},
};

pub struct Blas {
    api: Cublas,
    handle: Mutex<sys::cublasHandle_t>,
}

fn check(call: &str, status: Status) -> Result<()> {
    let name = match status {
        1 => "CUBLAS_STATUS_NOT_INITIALIZED",
        3 => "CUBLAS_STATUS_ALLOC_FAILED",
        7 => "CUBLAS_STATUS_INVALID_VALUE",
        8 => "CUBLAS_STATUS_ARCH_MISMATCH",
        13 => "CUBLAS_STATUS_EXECUTION_FAILED",
        14 => "CUBLAS_STATUS_INTERNAL_ERROR",
        15 => "CUBLAS_STATUS_NOT_SUPPORTED",
        _ => "an error",
    };
    ensure!(status == 0, "{call} failed: {name} ({status})");
    Ok(())
}

fn data_type(array: &Array) -> cudaDataType {
    match array.kind {
        Kind::Fp32 => cudaDataType::CUDA_R_32F,
        Kind::Fp16 => cudaDataType::CUDA_R_16F,
        Kind::Bf16 => cudaDataType::CUDA_R_16BF,
        Kind::Fixed => unreachable!("exact mode does not use cuBLAS"),
    }
}

impl Blas {
    /// The stream's context must be current, here and in `multiply`.
    pub fn new(api: Cublas, stream: CUstream) -> Result<Self> {
        let mut handle = std::ptr::null_mut();
        // Without this, cuBLAS may add up the parts of a split-K product in 16 bits.
        let mode = sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
        // SAFETY: the handle is used only once it is created, and the stream is never destroyed.
        unsafe {
            check("cublasCreate", (api.cublasCreate_v2)(&mut handle))?;
            check("cublasSetStream", (api.cublasSetStream_v2)(handle, stream.cast()))?;
            check("cublasSetMathMode", (api.cublasSetMathMode)(handle, mode))?;
        }
        Ok(Self { api, handle: Mutex::new(handle) })
    }

    /// `out = x·wᵀ`, all row-major. cuBLAS is column-major, so it is asked for `outᵀ = w·xᵀ`.
    pub(super) fn multiply(
        &self,
        out: &Array,
        x: &Array,
        w: &Array,
        shape: [usize; 3],
    ) -> Result<()> {
        let [tokens, rows, cols] = shape;
        ensure!([out.len(), x.len(), w.len()] == [tokens * rows, tokens * cols, rows * cols]);
        let int = |size: usize| i32::try_from(size).context("a matrix is too large for cuBLAS");
        let (tokens, rows, cols) = (int(tokens)?, int(rows)?, int(cols)?);
        // The pedantic mode rules out TF32 and emulated f32, whatever the environment asks for.
        let compute =
            if w.kind == Kind::Fp32 { CUBLAS_COMPUTE_32F_PEDANTIC } else { CUBLAS_COMPUTE_32F };
        let (one, zero) = (1f32, 0f32);
        let handle = lock(&self.handle);
        // SAFETY: the array lengths were checked above. The scalars `one` and `zero` are f32, as
        // the compute type requires, and are read from the host before the call returns.
        check("cublasGemmEx", unsafe {
            (self.api.cublasGemmEx)(
                *handle,
                CUBLAS_OP_T,
                CUBLAS_OP_N,
                rows,
                tokens,
                cols,
                (&raw const one).cast(),
                w.address() as _,
                data_type(w),
                cols,
                x.address() as _,
                data_type(x),
                cols,
                (&raw const zero).cast(),
                out.address() as _,
                data_type(out),
                rows,
                compute,
                sys::cublasGemmAlgo_t::CUBLAS_GEMM_DFALT,
            )
        })
    }
}
