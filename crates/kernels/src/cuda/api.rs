//! The functions of the driver, NVRTC and cuBLAS that tpgate calls.
//!
//! cudarc provides the types, and each signature here is checked against its own at compile time.
//! Its loader is not used, because it tries each name in every folder before the next name, and so
//! can take a toolkit's stub for the driver.

#![allow(non_snake_case)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use anyhow::{Result, bail};
use cudarc::{
    cublas::sys::{
        self as blas, cublasComputeType_t, cublasGemmAlgo_t, cublasHandle_t, cublasMath_t,
        cublasOperation_t, cublasStatus_t, cudaDataType, cudaStream_t, libraryPropertyType,
    },
    driver::sys::{
        self as driver, CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUfunction,
        CUfunction_attribute, CUmemPool_attribute, CUmemoryPool, CUmodule, CUresult, CUstream,
        CUuuid,
    },
    nvrtc::sys::{self as nvrtc, nvrtcProgram, nvrtcResult},
};
use libloading::Library;

/// What a function returns. It is an integer and not an enum, because new releases add values.
pub type Status = c_int;

macro_rules! functions {
    ($table:ident, $sys:ident, $status:ty; $($name:ident($($parameter:ty),*);)*) => {
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> Status,)*
            _library: Library,
        }

        $(const _: unsafe fn($($parameter),*) -> $status = $sys::$name;)*

        impl TryFrom<Library> for $table {
            type Error = libloading::Error;

            fn try_from(library: Library) -> Result<Self, Self::Error> {
                // SAFETY: each type is the one that NVIDIA's header declares, and the table keeps
                // the library open.
                unsafe {
                    Ok(Self { $($name: *library.get(stringify!($name))?,)* _library: library })
                }
            }
        }
    };
}

functions! {
    Driver, driver, CUresult;
    cuCtxSetCurrent(CUcontext);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGetDefaultMemPool(*mut CUmemoryPool, CUdevice);
    cuDeviceGetName(*mut c_char, c_int, CUdevice);
    cuDeviceGetUuid_v2(*mut CUuuid, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDriverGetVersion(*mut c_int);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventQuery(CUevent);
    cuEventRecord(CUevent, CUstream);
    cuEventSynchronize(CUevent);
    cuFuncSetAttribute(CUfunction, CUfunction_attribute, c_int);
    cuGetErrorName(CUresult, *mut *const c_char);
    cuGetErrorString(CUresult, *mut *const c_char);
    cuInit(c_uint);
    cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream,
        *mut *mut c_void, *mut *mut c_void
    );
    cuMemAllocAsync(*mut CUdeviceptr, usize, CUstream);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFreeAsync(CUdeviceptr, CUstream);
    cuMemFree_v2(CUdeviceptr);
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute, *mut c_void);
    cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream);
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuModuleLoadData(*mut CUmodule, *const c_void);
    cuStreamCreate(*mut CUstream, c_uint);
    cuStreamSynchronize(CUstream);
}

functions! {
    Nvrtc, nvrtc, nvrtcResult;
    nvrtcCompileProgram(nvrtcProgram, c_int, *const *const c_char);
    nvrtcCreateProgram(
        *mut nvrtcProgram, *const c_char, *const c_char, c_int, *const *const c_char,
        *const *const c_char
    );
    nvrtcDestroyProgram(*mut nvrtcProgram);
    nvrtcGetCUBIN(nvrtcProgram, *mut c_char);
    nvrtcGetCUBINSize(nvrtcProgram, *mut usize);
    nvrtcGetNumSupportedArchs(*mut c_int);
    nvrtcGetPTX(nvrtcProgram, *mut c_char);
    nvrtcGetPTXSize(nvrtcProgram, *mut usize);
    nvrtcGetProgramLog(nvrtcProgram, *mut c_char);
    nvrtcGetProgramLogSize(nvrtcProgram, *mut usize);
    nvrtcGetSupportedArchs(*mut c_int);
    nvrtcVersion(*mut c_int, *mut c_int);
}

functions! {
    Cublas, blas, cublasStatus_t;
    cublasCreate_v2(*mut cublasHandle_t);
    cublasGemmEx(
        cublasHandle_t, cublasOperation_t, cublasOperation_t, c_int, c_int, c_int, *const c_void,
        *const c_void, cudaDataType, c_int, *const c_void, cudaDataType, c_int, *const c_void,
        *mut c_void, cudaDataType, c_int, cublasComputeType_t, cublasGemmAlgo_t
    );
    cublasGetProperty(libraryPropertyType, *mut c_int);
    cublasSetMathMode(cublasHandle_t, cublasMath_t);
    cublasSetStream_v2(cublasHandle_t, cudaStream_t);
}

/// Calls a function that writes its result through a pointer, and returns its status and that result.
///
/// # Safety
/// All zeros must be a value of `T`, as it is for numbers and handles.
pub unsafe fn written<T>(call: impl FnOnce(*mut T) -> Status) -> (Status, T) {
    // SAFETY: the caller guarantees it.
    let mut value = unsafe { std::mem::zeroed() };
    (call(&raw mut value), value)
}

impl Driver {
    /// Turns a status into an error with the name of the failed call and the driver's description.
    pub fn check(&self, call: &str, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        type Describe = unsafe extern "C" fn(Status, *mut *const c_char) -> Status;
        let [words, name] = [self.cuGetErrorString, self.cuGetErrorName].map(|function| {
            // SAFETY: a C enum is passed as an integer. Both functions give a static string, or null
            // for a status that they do not know.
            unsafe {
                let function = std::mem::transmute::<*const (), Describe>(function as _);
                let (_, text) = written(|text| function(status, text));
                if text.is_null() { c"unknown" } else { CStr::from_ptr(text) }.to_string_lossy()
            }
        });
        bail!("{call} failed: {words} ({name})")
    }

    /// Like [`written`], but a failure is an error.
    ///
    /// # Safety
    /// As for [`written`].
    pub unsafe fn get<T>(&self, call: &str, function: impl FnOnce(*mut T) -> Status) -> Result<T> {
        // SAFETY: the caller guarantees it.
        let (status, value) = unsafe { written(function) };
        self.check(call, status).map(|()| value)
    }

    pub fn device_name(&self, device: CUdevice) -> Result<String> {
        // SAFETY: the driver is told the buffer's length.
        let name: [u8; 256] = unsafe {
            self.get("cuDeviceGetName", |name: *mut [u8; 256]| {
                (self.cuDeviceGetName)(name.cast(), 255, device)
            })?
        };
        Ok(CStr::from_bytes_until_nul(&name)?.to_string_lossy().into())
    }
}
