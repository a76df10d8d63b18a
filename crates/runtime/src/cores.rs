//! Chooses how many threads a rank uses, given the cores that it shares with other ranks on its
//! host.

use std::{env, thread};

use anyhow::{Context, Result};
use nix::{sched, unistd::Pid};
use tpgate_kernels::cpu::{Cores, Path};

use crate::comm::Peers;

const INSTRUCTIONS: &str = "TPGATE_INSTRUCTIONS";
const THREADS: &str = "TPGATE_THREADS";

fn allowed_cores() -> Vec<usize> {
    let set = sched::sched_getaffinity(Pid::this()).ok();
    let has = |core: &usize| set.is_some_and(|set| set.is_set(*core).unwrap_or(false));
    (0..sched::CpuSet::count()).filter(has).collect()
}

/// Returns how many cores are this rank's. A core that `n` ranks may run on counts as `1/n` for
/// each.
fn fair_share(own: &[usize], neighbours: &[Vec<usize>]) -> usize {
    let sharers = |core| neighbours.iter().filter(|theirs| theirs.contains(core)).count().max(1);
    (own.iter().map(|core| 1.0 / sharers(core) as f64).sum::<f64>() + 1e-9) as usize
}

fn cores(core_count: usize) -> Result<Cores> {
    let threads = match env::var(THREADS) {
        Ok(text) => {
            let count = text.parse().ok().filter(|count| (1..=4096).contains(count));
            count.with_context(|| format!("{THREADS} must be from 1 to 4096"))?
        }
        Err(_) => core_count.max(1),
    };
    let paths = Path::available();
    let path = match env::var(INSTRUCTIONS) {
        Ok(name) => paths.iter().copied().find(|path| path.name() == name).with_context(|| {
            let names: Vec<_> = paths.iter().map(|path| path.name()).collect();
            format!("{INSTRUCTIONS} must be one that this processor has: {}", names.join(", "))
        })?,
        Err(_) => Path::detect(),
    };
    Cores::new(path.make_default(), threads)
}

/// Returns the number of usable cores, which respects a container's quota and the affinity mask.
fn available() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

pub fn for_single_process() -> Result<Cores> {
    cores(available())
}

/// Divides each host's cores among its ranks. Every rank must call this together.
pub fn for_rank(peers: &Peers) -> Result<Cores> {
    let (host, own) = (tpgate_base::host::name(), allowed_cores());
    let all = peers.all_gather("cores", &(host.clone(), own.clone()))?;
    let neighbours: Vec<_> =
        all.into_iter().filter(|(other, _)| *other == host).map(|it| it.1).collect();
    let quota = if available() < own.len() { available() / neighbours.len() } else { usize::MAX };
    let core_count = fair_share(&own, &neighbours).min(quota);
    if core_count == 0 {
        peers.transport.set_oversubscribed();
    }
    cores(core_count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bound_ranks_keep_their_cores_and_unbound_ones_divide_them() {
        let all: Vec<usize> = (0..12).collect();
        assert_eq!(fair_share(&all, &vec![all.clone(); 3]), 4);
        assert_eq!(fair_share(&all[..6], &[all[..6].to_vec(), all[6..].to_vec()]), 6);
    }
}
