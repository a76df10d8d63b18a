//! Finding NVIDIA's libraries and cards. cudarc panics on an absent library or symbol, so nothing
//! else calls it until the function for that library here has succeeded.

use std::fmt;

use anyhow::{Result, anyhow, ensure};
use cudarc::{
    cublas::sys as blas,
    driver::{DriverError, result as driver, sys},
    nvrtc::sys as nvrtc,
};

const OLDEST: i32 = 12;

#[derive(Clone, Copy)]
pub struct Version(pub i32, pub i32);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// Names the call and gives the driver's own words.
pub(super) trait Named<T> {
    fn named(self, call: &str) -> Result<T>;
}

impl<T> Named<T> for Result<T, DriverError> {
    fn named(self, call: &str) -> Result<T> {
        self.map_err(|error| {
            let words = error.error_string().unwrap_or(c"unknown error").to_string_lossy();
            let name = error.error_name().unwrap_or(c"?").to_string_lossy();
            anyhow!("{call} failed: {words} ({name})")
        })
    }
}

/// The newest CUDA that the driver runs. `None` without a driver.
pub fn driver() -> Option<Version> {
    let mut code = 0;
    // SAFETY: the library is asked for first, and this call needs no `cuInit`.
    let found =
        unsafe { sys::is_culib_present() && sys::cuDriverGetVersion(&mut code).result().is_ok() };
    found.then_some(Version(code / 1000, code % 1000 / 10))
}

fn usable(name: &str, package: &str, found: Option<Version>) -> Result<Version> {
    let (driver, file) = (driver().map_or(OLDEST, |version| version.0), name.to_lowercase());
    let fix = format!(
        "put the folder of lib{file}.so.{} on LD_LIBRARY_PATH (it is in the CUDA toolkit, and in \
         pip's {package}{})",
        driver.min(OLDEST + 1),
        if driver == OLDEST { "-cu12" } else { "" }
    );
    let found = found.ok_or_else(|| anyhow!("{name} is not found; {fix}"))?;
    ensure!(found.0 >= OLDEST, "{name} {found} is too old; {fix}");
    ensure!(found.0 <= driver, "{name} {found} is too new for a CUDA {driver} driver; {fix}");
    Ok(found)
}

pub(super) fn nvrtc() -> Result<Version> {
    let mut version = Version(0, 0);
    // SAFETY: the library is asked for first, and both pointers are to integers.
    let found = unsafe {
        nvrtc::is_culib_present()
            && nvrtc::nvrtcVersion(&mut version.0, &mut version.1).result().is_ok()
    };
    usable("NVRTC", "nvidia-cuda-nvrtc", found.then_some(version))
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
    usable("cuBLAS", "nvidia-cublas", found.then_some(version))
}

/// What a process sees of its host's GPUs.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum VisibleGpus {
    /// UUIDs, by CUDA's ordinal. The driver has applied `CUDA_VISIBLE_DEVICES`.
    Seen(Vec<String>),
    /// The host shows no sign of a GPU.
    Absent(String),
    /// There is a driver, and it does not work.
    Broken(String),
}

impl VisibleGpus {
    pub fn find() -> Self {
        use sys::CUresult::{CUDA_ERROR_NO_DEVICE, CUDA_ERROR_STUB_LIBRARY};
        match driver() {
            None => return Self::Absent("no NVIDIA driver (libcuda.so.1) is found".into()),
            Some(version) if version.0 < OLDEST => {
                return Self::Broken(format!("the driver is for CUDA {version}; update it to 12"));
            }
            Some(_) => {}
        }
        let uuids = match driver::init() {
            Err(DriverError(CUDA_ERROR_NO_DEVICE | CUDA_ERROR_STUB_LIBRARY)) => Ok(Vec::new()),
            started => started.named("cuInit").and_then(|()| uuids().named("listing the GPUs")),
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

/// Spelt as `nvidia-smi -L` spells them.
fn uuids() -> Result<Vec<String>, DriverError> {
    let uuid = |ordinal| {
        let bytes = driver::device::get_uuid(driver::device::get(ordinal)?)?.bytes;
        let hex = format!("{:032x}", u128::from_be_bytes(bytemuck::cast(bytes)));
        Ok(["GPU", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"))
    };
    (0..driver::device::get_count()?).map(uuid).collect()
}
