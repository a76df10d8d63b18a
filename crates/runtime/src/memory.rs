//! Finds how much memory a rank may use beyond what it needs.

use std::{env, fs, path::Path};

use anyhow::{Result, anyhow};
use nix::sys::resource::{Resource, getrlimit};

use crate::comm::Peers;

const SPARE_MEMORY: &str = "TPGATE_SPARE_MEMORY";

/// The number after `key` in a file such as `/proc/meminfo`.
fn number(file: &Path, key: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse().ok()
}

/// The least room that this process's control groups leave. Schedulers and containers set these limits.
/// Cached files do not count as used, because the kernel drops them when it must.
fn room_in_cgroups(root: &Path, memberships: &str) -> Option<u64> {
    let of_line = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (mount, limit, used) = match controllers {
            "" => (root.to_owned(), "memory.max", "anon "),
            "memory" => (root.join("memory"), "memory.limit_in_bytes", "total_rss "),
            _ => return None,
        };
        let own = mount.join(group.trim_start_matches('/'));
        let groups = own.ancestors().take_while(|group| group.starts_with(&mount));
        let room = |group: &Path| {
            let limit = number(&group.join(limit), "")?;
            Some(limit.saturating_sub(number(&group.join("memory.stat"), used)?))
        };
        groups.filter_map(room).min()
    };
    memberships.lines().filter_map(of_line).min()
}

/// Returns this rank's share of half of its host's free memory. Every rank must call this together,
/// once its shard is loaded.
pub fn spare(peers: &Peers) -> Result<usize> {
    let own_host = tpgate_base::host::name();
    let hosts = peers.all_gather("memory", &own_host)?;
    let neighbours = hosts.iter().filter(|host| **host == own_host).count() as u64;
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let free = 1024 * number(Path::new("/proc/meminfo"), "MemAvailable:").unwrap_or(0);
    let free = free.min(room_in_cgroups(Path::new("/sys/fs/cgroup"), &memberships).unwrap_or(free));
    let mapped = 1024 * number(Path::new("/proc/self/status"), "VmSize:").unwrap_or(0);
    let addresses = getrlimit(Resource::RLIMIT_AS)?.0.saturating_sub(mapped);
    // No rank starts to use its share before all have looked.
    peers.all_gather("memory measured", &())?;
    let spare = match env::var(SPARE_MEMORY) {
        Ok(text) => {
            let wrong = |_| anyhow!("{SPARE_MEMORY} is {text:?}; give a size such as 0 or 4GiB");
            text.trim().parse::<bytesize::ByteSize>().map_err(wrong)?.0
        }
        Err(_) => (free / neighbours).min(addresses) / 2,
    };
    Ok(spare as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_enclosing_cgroup_sets_the_room() {
        let root = tempfile::tempdir().unwrap();
        for (group, limit, stat) in [
            ("job/memory.max", "1000\n", "anon 300\nfile 600\nanon_thp 7\n"),
            ("job/step/memory.max", "max\n", "anon 100\n"),
            ("memory/old/memory.limit_in_bytes", "500\n", "rss 1\ntotal_rss 50\n"),
        ] {
            let file = root.path().join(group);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file.with_file_name("memory.stat"), stat).unwrap();
            fs::write(file, limit).unwrap();
        }
        assert_eq!(room_in_cgroups(root.path(), "0::/job/step\n"), Some(700));
        assert_eq!(room_in_cgroups(root.path(), "5:cpu:/job\n4:memory:/old\n"), Some(450));
        assert_eq!(room_in_cgroups(root.path(), "0::/other\n"), None);
    }
}
