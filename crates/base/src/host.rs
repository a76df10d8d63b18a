//! Describes the host and its environment, so that a failing rank can be compared with the others.

use std::{collections::BTreeMap, env, fs, os::unix::fs::MetadataExt};

/// Prefixes of the environment variables that configure tpgate and the libraries that it uses.
const SHOWN_PREFIXES: &[&str] = &[
    "CUBLAS_",
    "CUDA_",
    "FI_",
    "HF_HOME",
    "HF_HUB_",
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "MPIR_CVAR_",
    "NCCL_",
    "NVIDIA_",
    "OMPI_MCA_btl",
    "OMPI_MCA_coll",
    "OMPI_MCA_pml",
    "OMP_",
    "TPGATE_INSTRUCTIONS",
    "TPGATE_SPARE_MEMORY",
    "TPGATE_THREADS",
    "UCX_",
    "VLLM_",
];
/// A variable whose name contains one of these words is never recorded.
const SECRET_WORDS: &[&str] = &["AUTH", "COOKIE", "CRED", "KEY", "PASS", "SECRET", "TOKEN"];

pub fn name() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

/// An id of this host's running kernel. Unlike a name, no other host can have it too.
pub fn boot_id() -> Option<String> {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()
}

pub fn is_secret(name: &str, value: &str) -> bool {
    let has_login = value.split_once("://").is_some_and(|(_, rest)| rest.contains(['@', '?']));
    has_login || SECRET_WORDS.iter().any(|word| name.to_uppercase().contains(word))
}

pub fn may_be_shown(name: &str, value: &str) -> bool {
    SHOWN_PREFIXES.iter().any(|start| name.starts_with(start))
        && !is_secret(name, value)
        // Each rank sets this to a log file of its own, so it always differs between ranks.
        && name != "NCCL_DEBUG_FILE"
}

/// The fact that identifies the running program: its architecture, and the digest of its file.
pub const PROGRAM: &str = "program";

pub fn program() -> Option<String> {
    let digest = crate::digest::Digest::of_reader(fs::File::open("/proc/self/exe").ok()?).ok()?;
    Some(format!("{} {digest}", env::consts::ARCH))
}

/// It is the same for two processes only if they run the same file on the same host.
pub fn program_identity() -> Option<(String, u64, u64)> {
    let file = fs::metadata("/proc/self/exe").ok()?;
    Some((boot_id()?, file.dev(), file.ino()))
}

/// All the facts but [`PROGRAM`].
pub fn facts() -> BTreeMap<String, String> {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let cpus = read("/proc/cpuinfo");
    let cpu = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    let own = [
        ("tpgate", env!("CARGO_PKG_VERSION").to_owned()),
        ("cpu", cpu.map_or(env::consts::ARCH, |(_, name)| name.trim()).to_owned()),
        ("linux", read("/proc/sys/kernel/osrelease").trim().to_owned()),
        ("folder", env::current_dir().unwrap_or_default().display().to_string()),
    ];
    let variables = env::vars_os()
        .map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into()))
        .filter(|(name, value): &(String, String)| may_be_shown(name, value));
    own.into_iter().map(|(name, value)| (name.to_owned(), value)).chain(variables).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_are_shown_and_secrets_are_not() {
        assert!(may_be_shown("NCCL_ALGO", "Ring"));
        for (name, value) in [
            ("HF_TOKEN", "x"),
            ("NCCL_auth_x", "x"),
            ("NVIDIA_API_KEY", "x"),
            ("HF_HUB_MIRROR", "https://me:x@example.org"),
            ("DATABASE", "x"),
        ] {
            assert!(!may_be_shown(name, value), "{name}");
        }
    }
}
