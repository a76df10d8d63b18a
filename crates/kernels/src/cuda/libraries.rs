//! Finds NVIDIA's libraries and GPUs. cudarc panics if a library or symbol is missing, so other
//! code must not use a library until that library's function in this module has succeeded.

use std::fmt;

use anyhow::{Result, anyhow, ensure};
use cudarc::{
    cublas::sys as blas,
    driver::{DriverError, result as driver, sys},
    nvrtc::sys as nvrtc,
};

const MIN_CUDA_MAJOR: i32 = 12;

#[derive(Clone, Copy)]
pub struct Version(pub i32, pub i32);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// Turns a driver error into a message with the name of the failed call and the driver's
/// description.
pub(super) trait NameCall<T> {
    fn name_call(self, call: &str) -> Result<T>;
}

impl<T> NameCall<T> for Result<T, DriverError> {
    fn name_call(self, call: &str) -> Result<T> {
        self.map_err(|error| {
            let words = error.error_string().unwrap_or(c"unknown error").to_string_lossy();
            let name = error.error_name().unwrap_or(c"?").to_string_lossy();
            anyhow!("{call} failed: {words} ({name})")
        })
    }
}

/// The newest CUDA version that the driver supports, or `None` if there is no driver.
pub fn driver() -> Option<Version> {
    let mut code = 0;
    // SAFETY: the library's presence is checked first, and this call needs no `cuInit`.
    let found =
        unsafe { sys::is_culib_present() && sys::cuDriverGetVersion(&mut code).result().is_ok() };
    found.then_some(Version(code / 1000, code % 1000 / 10))
}

fn check_version(name: &str, package: &str, found: Option<Version>) -> Result<Version> {
    let (driver, file) =
        (driver().map_or(MIN_CUDA_MAJOR, |version| version.0), name.to_lowercase());
    let fix = format!(
        "put the folder of lib{file}.so.{} on LD_LIBRARY_PATH (it is in the CUDA toolkit, and in \
         pip's {package}{})",
        driver.min(MIN_CUDA_MAJOR + 1),
        if driver == MIN_CUDA_MAJOR { "-cu12" } else { "" }
    );
    let found = found.ok_or_else(|| anyhow!("{name} is not found; {fix}"))?;
    ensure!(found.0 >= MIN_CUDA_MAJOR, "{name} {found} is too old; {fix}");
    ensure!(found.0 <= driver, "{name} {found} is too new for a CUDA {driver} driver; {fix}");
    Ok(found)
}

pub(super) fn nvrtc() -> Result<Version> {
    let mut version = Version(0, 0);
    // SAFETY: the library's presence is checked first, and both pointers are to integers.
    let found = unsafe {
        nvrtc::is_culib_present()
            && nvrtc::nvrtcVersion(&mut version.0, &mut version.1).result().is_ok()
    };
    check_version("NVRTC", "nvidia-cuda-nvrtc", found.then_some(version))
}

pub(super) fn cublas() -> Result<Version> {
    use blas::libraryPropertyType::{MAJOR_VERSION, MINOR_VERSION};
    let mut version = Version(0, 0);
    // SAFETY: as for NVRTC. Properties need no handle.
    let found = unsafe {
        blas::is_culib_present()
            && blas::cublasGetProperty(MAJOR_VERSION, &mut version.0).result().is_ok()
            && blas::cublasGetProperty(MINOR_VERSION, &mut version.1).result().is_ok()
    };
    check_version("cuBLAS", "nvidia-cublas", found.then_some(version))
}

/// Which of the host's GPUs this process can see.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum VisibleGpus {
    /// The GPUs' UUIDs, in CUDA's device order. The driver has already applied
    /// `CUDA_VISIBLE_DEVICES`.
    Seen(Vec<String>),
    /// There is no driver, or it shows no GPU. The string says which.
    Absent(String),
    /// There is a driver, but it does not work. The string says why.
    Broken(String),
}

impl VisibleGpus {
    pub fn find() -> Self {
        use sys::CUresult::{CUDA_ERROR_NO_DEVICE, CUDA_ERROR_STUB_LIBRARY};
        match driver() {
            None => return Self::Absent("no NVIDIA driver (libcuda.so.1) is found".into()),
            Some(version) if version.0 < MIN_CUDA_MAJOR => {
                return Self::Broken(format!("the driver is for CUDA {version}; update it to 12"));
            }
            Some(_) => {}
        }
        let uuids = match driver::init() {
            Err(DriverError(CUDA_ERROR_NO_DEVICE | CUDA_ERROR_STUB_LIBRARY)) => Ok(Vec::new()),
            started => {
                started.name_call("cuInit").and_then(|()| uuids().name_call("listing the GPUs"))
            }
        };
        match uuids {
            Ok(uuids) if uuids.is_empty() => {
                let shown = std::env::var("CUDA_VISIBLE_DEVICES");
                let shown = shown.map(|list| format!(" (CUDA_VISIBLE_DEVICES is {list:?})"));
                Self::Absent(format!("the driver shows no GPU{}", shown.unwrap_or_default()))
            }
            Ok(uuids) => Self::Seen(uuids),
            Err(error) => Self::Broken(error.to_string()),
        }
    }
}

/// The UUIDs of the visible GPUs, formatted as `nvidia-smi -L` prints them.
fn uuids() -> Result<Vec<String>, DriverError> {
    let uuid = |ordinal| {
        let bytes = driver::device::get_uuid(driver::device::get(ordinal)?)?.bytes;
        let hex = format!("{:032x}", u128::from_be_bytes(bytemuck::cast(bytes)));
        Ok(["GPU", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"))
    };
    (0..driver::device::get_count()?).map(uuid).collect()
}
