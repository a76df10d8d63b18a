//! Sets and reads the environment variables that configure NCCL.

use std::{
    env,
    fs::{self, File},
    os::fd::AsRawFd,
    sync::OnceLock,
};

use anyhow::{Result, ensure};

use super::api::{api, version};

const SHARE_GPU_VARIABLE: &str = "NCCL_MULTI_RANK_GPU_ENABLE";
const NVLS_VARIABLE: &str = "NCCL_NVLS_ENABLE";

/// Whether `NCCL_ALGO` names NVLS, and whether it allows it. `None` if the variable is not set.
fn nvls_in_algorithms() -> Option<(bool, bool)> {
    let list = env::var("NCCL_ALGO").ok()?.to_lowercase();
    // A list with `^` or with an entry for one collective leaves other algorithms open.
    let (is_named, is_open) = (list.contains("nvls"), list.contains(['^', ':']));
    Some((is_named && !list.contains('^'), is_named || is_open))
}

/// Whether NCCL may sum in the NVLink switch. The switch's order of summation can change from one call
/// to the next, which that of the other algorithms does not.
pub fn may_use_nvls() -> bool {
    !env::var(NVLS_VARIABLE).is_ok_and(|value| value == "0")
        && nvls_in_algorithms().is_none_or(|(_, is_allowed)| is_allowed)
}

/// Checks that NCCL can put this many ranks on one GPU. Its manual promises two, and warns of a
/// hang if there are more than the GPU can hold.
pub fn allows_sharing(ranks: usize) -> Result<()> {
    ensure!(api()?.version >= 23_000, "NCCL {} takes one rank to a GPU", version()?);
    ensure!(ranks <= 2, "NCCL takes at most two ranks to a GPU");
    ensure!(
        env::var(SHARE_GPU_VARIABLE).is_ok_and(|value| value == "1"),
        "{SHARE_GPU_VARIABLE} is not 1"
    );
    Ok(())
}

/// An unlinked temporary file to which NCCL writes its warnings, and its path under `/proc`.
static LOG: OnceLock<(File, String)> = OnceLock::new();

/// Sets NCCL's variables, except those that the user has set. If `repeats_need_same_bits`, NVLS is
/// turned off unless the user asked for it.
///
/// # Safety
/// No other thread may be running, since it could be reading the environment.
pub unsafe fn prepare(share_gpu: bool, repeats_need_same_bits: bool) {
    // SAFETY: the caller guarantees that no other thread is running.
    let set = |name: &str, value: &str| unsafe { env::set_var(name, value) };
    let unset = |name: &str| env::var_os(name).is_none();
    if share_gpu && unset(SHARE_GPU_VARIABLE) {
        set(SHARE_GPU_VARIABLE, "1");
    }
    let wants_nvls = nvls_in_algorithms().is_some_and(|(is_named, _)| is_named);
    if repeats_need_same_bits && unset(NVLS_VARIABLE) && !wants_nvls {
        set(NVLS_VARIABLE, "0");
    }
    if !(unset("NCCL_DEBUG") && unset("NCCL_DEBUG_FILE")) {
        return;
    }
    let name = env::temp_dir().join(format!("tpgate-nccl-{}", std::process::id()));
    if let Ok(file) = File::create_new(&name) {
        let _ = fs::remove_file(name);
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        set("NCCL_DEBUG", "WARN");
        set("NCCL_DEBUG_FILE", &LOG.get_or_init(|| (file, path)).1);
    }
}

/// What NCCL has logged in this process.
pub fn log() -> String {
    match LOG.get().and_then(|(_, path)| fs::read(path).ok()) {
        Some(text) => format!("NCCL's log:\n{}\n", String::from_utf8_lossy(&text).trim()),
        None => "NCCL's log is where NCCL_DEBUG and NCCL_DEBUG_FILE sent it.\n".into(),
    }
}
