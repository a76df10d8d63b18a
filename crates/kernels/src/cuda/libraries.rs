//! Finds NVIDIA's libraries and GPUs.

use std::{env, fmt, path::PathBuf, sync::LazyLock};

use anyhow::{Result, anyhow, ensure};
use cudarc::{cublas::sys::libraryPropertyType, driver::sys::CUresult};
use libloading::Library;

use super::api::{Cublas, Driver, Nvrtc};

const MIN_CUDA_MAJOR: i32 = 12;
/// Where drivers are installed. These are tried last, in case a stub hides the driver from the loader.
const DRIVER_FOLDERS: [&str; 4] =
    ["/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu", "/usr/lib64", "/usr/lib/wsl/lib"];

#[derive(Clone, Copy)]
pub struct Version(pub i32, pub i32);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// An open library.
pub(super) struct Found<Functions> {
    pub api: Functions,
    pub version: Version,
}

/// The files to try, in order: each folder of `LD_LIBRARY_PATH` under all the names, and then the
/// bare names, which the loader looks up in its own folders.
fn candidates(names: &[String]) -> Vec<PathBuf> {
    let listed = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let folders = env::split_paths(&listed).filter(|folder| !folder.as_os_str().is_empty());
    let folders = folders.chain([PathBuf::new()]);
    folders.flat_map(|folder| names.iter().map(move |name| folder.join(name))).collect()
}

/// Returns the first of the files that opens and that `accept` takes. Otherwise it returns why the
/// first that opened was refused, or `None` if none opened.
fn first_usable<Functions: TryFrom<Library, Error = libloading::Error>>(
    files: impl IntoIterator<Item = PathBuf>,
    accept: impl Fn(&Functions) -> Result<Version>,
) -> Result<Found<Functions>, Option<String>> {
    let mut first_refusal = None;
    for file in files {
        // SAFETY: the initialisers of NVIDIA's libraries ask nothing of the caller.
        let Ok(library) = (unsafe { Library::new(&file) }) else { continue };
        let bound = Functions::try_from(library).map_err(anyhow::Error::new);
        match bound.and_then(|api| Ok(Found { version: accept(&api)?, api })) {
            Ok(found) => return Ok(found),
            Err(why) => {
                first_refusal.get_or_insert(format!("{} ({})", why.root_cause(), file.display()));
            }
        }
    }
    Err(first_refusal)
}

const IS_STUB: &str = "only the CUDA toolkit's stub of the driver is found";

/// `libcuda.so` is never tried. It is for linking, and in a toolkit it is a stub.
static DRIVER: LazyLock<Result<Found<Driver>, Option<String>>> = LazyLock::new(|| {
    let name = "libcuda.so.1";
    let installed = DRIVER_FOLDERS.map(|folder| PathBuf::from(folder).join(name));
    first_usable(candidates(&[name.into()]).into_iter().chain(installed), |api: &Driver| {
        let mut code = 0;
        // SAFETY: the pointer is to an integer, and this call needs no `cuInit`.
        let status = unsafe { (api.cuDriverGetVersion)(&mut code) };
        ensure!(status != CUresult::CUDA_ERROR_STUB_LIBRARY as i32, IS_STUB);
        api.check("cuDriverGetVersion", status)?;
        Ok(Version(code / 1000, code % 1000 / 10))
    })
});

pub(super) fn open_driver() -> Result<&'static Found<Driver>> {
    let absent = "no NVIDIA driver (libcuda.so.1) is found";
    DRIVER.as_ref().map_err(|why| anyhow!("{}", why.as_deref().unwrap_or(absent)))
}

/// The newest CUDA version that the driver supports, or `None` if there is no driver.
pub fn driver() -> Option<Version> {
    open_driver().ok().map(|found| found.version)
}

/// Opens the first copy of one of the toolkit's libraries that the driver can work with.
fn open_toolkit_library<Functions: TryFrom<Library, Error = libloading::Error>>(
    name: &str,
    package: &str,
    version: impl Fn(&Functions) -> Version,
) -> Result<Found<Functions>> {
    let (driver, file) = (open_driver()?.version.0, format!("lib{}.so", name.to_lowercase()));
    let newest_first = (MIN_CUDA_MAJOR..=driver.max(MIN_CUDA_MAJOR + 1)).rev();
    let names = newest_first.map(|major| format!("{file}.{major}")).chain([file.clone()]);
    let accept = |api: &Functions| {
        let found = version(api);
        ensure!(found.0 >= MIN_CUDA_MAJOR, "{name} {found} is too old");
        ensure!(found.0 <= driver, "{name} {found} is too new for a CUDA {driver} driver");
        Ok(found)
    };
    first_usable(candidates(&Vec::from_iter(names)), accept).map_err(|why| {
        anyhow!(
            "{}; put the folder of {file}.{} on LD_LIBRARY_PATH (it is in the CUDA toolkit, and in \
             pip's {package}{})",
            why.unwrap_or(format!("{name} is not found")),
            driver.min(MIN_CUDA_MAJOR + 1),
            if driver == MIN_CUDA_MAJOR { "-cu12" } else { "" }
        )
    })
}

pub(super) fn open_nvrtc() -> Result<Found<Nvrtc>> {
    open_toolkit_library("NVRTC", "nvidia-cuda-nvrtc", |api: &Nvrtc| {
        let mut version = Version(0, 0);
        // SAFETY: both pointers are to integers.
        unsafe { (api.nvrtcVersion)(&mut version.0, &mut version.1) };
        version
    })
}

pub(super) fn open_cublas() -> Result<Found<Cublas>> {
    open_toolkit_library("cuBLAS", "nvidia-cublas", |api: &Cublas| {
        let mut version = Version(0, 0);
        // SAFETY: both pointers are to integers, and properties need no handle.
        unsafe {
            (api.cublasGetProperty)(libraryPropertyType::MAJOR_VERSION, &mut version.0);
            (api.cublasGetProperty)(libraryPropertyType::MINOR_VERSION, &mut version.1);
        }
        version
    })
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

/// How the UUID of a MIG slice begins.
pub const MIG_PREFIX: &str = "MIG";

impl VisibleGpus {
    pub fn find() -> Self {
        let Found { api, version } = match (open_driver(), &*DRIVER) {
            (Ok(found), _) => found,
            (_, Err(Some(why))) if !why.starts_with(IS_STUB) => {
                return Self::Broken(format!("the driver cannot be used: {why}; update it"));
            }
            (Err(why), _) => return Self::Absent(why.to_string()),
        };
        if version.0 < MIN_CUDA_MAJOR {
            return Self::Broken(format!("the driver is for CUDA {version}; update it to 12"));
        }
        // SAFETY: its flags must be 0.
        let uuids = match unsafe { (api.cuInit)(0) } {
            status if status == CUresult::CUDA_ERROR_NO_DEVICE as i32 => Ok(Vec::new()),
            status => api.check("cuInit", status).and_then(|()| uuids(api)),
        };
        match uuids {
            Ok(uuids) if uuids.is_empty() => {
                let shown = env::var("CUDA_VISIBLE_DEVICES");
                let shown = shown.map(|list| format!(" (CUDA_VISIBLE_DEVICES is {list:?})"));
                Self::Absent(format!("the driver shows no GPU{}", shown.unwrap_or_default()))
            }
            Ok(uuids) => Self::Seen(uuids),
            Err(error) => Self::Broken(error.to_string()),
        }
    }
}

/// The UUIDs of the visible GPUs, formatted as `nvidia-smi -L` prints them.
fn uuids(api: &Driver) -> Result<Vec<String>> {
    let call = "listing the GPUs";
    let uuid = |ordinal| {
        // SAFETY: the results are plain data, and the driver gave the device.
        let (device, uuid) = unsafe {
            let device = api.get(call, |device| (api.cuDeviceGet)(device, ordinal))?;
            (device, api.get(call, |uuid| (api.cuDeviceGetUuid_v2)(uuid, device))?)
        };
        // A slice is named after its profile, as in "NVIDIA H100 80GB HBM3 MIG 1g.10gb".
        let prefix = if api.device_name(device)?.contains(" MIG ") { MIG_PREFIX } else { "GPU" };
        let hex = format!("{:032x}", u128::from_be_bytes(bytemuck::cast(uuid.bytes)));
        Ok([prefix, &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"))
    };
    // SAFETY: the result is an integer.
    (0..unsafe { api.get(call, |count| (api.cuDeviceGetCount)(count)) }?).map(uuid).collect()
}
