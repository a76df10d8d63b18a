//! How many threads a rank may use, given the cores that it shares with its neighbours.

use std::{env, thread};

use anyhow::{Context, Result};
use nix::{sched, unistd::Pid};
use tpgate_kernels::cpu::{Cores, Path};

use crate::comm::Peers;

const INSTRUCTIONS: &str = "TPGATE_INSTRUCTIONS";
const THREADS: &str = "TPGATE_THREADS";

fn allowed() -> Vec<usize> {
    let set = sched::sched_getaffinity(Pid::this()).ok();
    let has = |core: &usize| set.is_some_and(|set| set.is_set(*core).unwrap_or(false));
    (0..sched::CpuSet::count()).filter(has).collect()
}

/// A core that several ranks may run on counts as a part for each.
fn fair_share(own: &[usize], neighbours: &[Vec<usize>]) -> usize {
    let sharers = |core| neighbours.iter().filter(|theirs| theirs.contains(core)).count().max(1);
    (own.iter().map(|core| 1.0 / sharers(core) as f64).sum::<f64>() + 1e-9) as usize
}

fn cores(share: usize) -> Result<Cores> {
    let threads = match env::var(THREADS) {
        Ok(text) => text
            .parse()
            .ok()
            .filter(|count| (1..=4096).contains(count))
            .with_context(|| format!("{THREADS} must be from 1 to 4096"))?,
        Err(_) => share.max(1),
    };
    let paths = Path::available();
    let path = match env::var(INSTRUCTIONS) {
        Ok(name) => paths.iter().copied().find(|path| path.name() == name).with_context(|| {
            let names: Vec<_> = paths.iter().map(|path| path.name()).collect();
            format!("{INSTRUCTIONS} must be one that this processor has: {}", names.join(", "))
        })?,
        Err(_) => Path::detect(),
    };
    Cores::new(path, threads)
}

/// This counts a container's quota as well as the affinity mask.
fn available() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

pub fn alone() -> Result<Cores> {
    cores(available())
}

/// Every rank calls this together.
pub fn among(peers: &Peers) -> Result<Cores> {
    let (host, own) = (tpgate_base::host::name(), allowed());
    let all = peers.all_gather("cores", &(host.clone(), own.clone()))?;
    let neighbours: Vec<_> =
        all.into_iter().filter(|(other, _)| *other == host).map(|it| it.1).collect();
    let quota = if available() < own.len() { available() / neighbours.len() } else { usize::MAX };
    let share = fair_share(&own, &neighbours).min(quota);
    if share == 0 {
        peers.crowded();
    }
    cores(share)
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
