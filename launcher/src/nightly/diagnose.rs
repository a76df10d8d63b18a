//! Whether a failure follows the rank, follows the device, or comes and goes.

use std::{
    collections::{BTreeMap, BTreeSet},
    env, fmt,
};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tpgate_evidence::{DeviceId, FindingKind};
use tpgate_judge::verdict::{Outcome, Verdict};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Diagnosis {
    FollowsRank,
    /// It came back on the same rank, which had nowhere else to go.
    FollowsRankUnmoved,
    FollowsDevice,
    Flaky,
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::FollowsRank => "follows the rank (code or data)",
            Self::FollowsRankUnmoved => {
                "follows the rank, but there was no other device or host to try it on"
            }
            Self::FollowsDevice => "follows the device (its hardware, or that host's files)",
            Self::Flaky => "flaky: it did not fail in the same way again",
        })
    }
}

/// Whether the only thing wrong with a run is that the whole job was ended.
pub fn was_cut_off(verdict: &Verdict) -> bool {
    verdict
        .findings
        .first()
        .is_some_and(|cause| cause.kind == Some(FindingKind::Interrupted) && cause.ranks.is_empty())
}

/// The setting that moves each rank on to the next card of its host.
pub fn rotated_gpus(verdict: &Verdict) -> Option<(&'static str, String)> {
    const CARDS: &str = "CUDA_VISIBLE_DEVICES";
    let mut used: BTreeMap<&str, BTreeSet<&DeviceId>> = BTreeMap::new();
    for seat in verdict.ranks.iter().filter(|seat| seat.device != DeviceId::Cpu) {
        used.entry(&seat.host).or_default().insert(&seat.device);
    }
    let count = used.values().map(BTreeSet::len).max()?;
    let mut gpus: Vec<String> = match env::var(CARDS) {
        Ok(listed) => listed.split(',').map(str::to_owned).collect(),
        Err(_) => (0..count).map(|gpu| gpu.to_string()).collect(),
    };
    gpus.rotate_left(1);
    Some((CARDS, gpus.join(",")))
}

/// Where the ranks that `blaming` blames sat in `run`.
fn seats<'a>(run: &'a Verdict, blaming: &Verdict) -> BTreeSet<(&'a str, &'a DeviceId)> {
    let blamed = run.ranks.iter().filter(|seat| blaming.blamed_ranks.contains(&seat.rank));
    blamed.map(|seat| (seat.host.as_str(), &seat.device)).collect()
}

/// `rerun(moved)` runs the job again; it gives `None` if that could not be done.
pub fn diagnose(
    first: &Verdict,
    mut rerun: impl FnMut(bool) -> Result<Option<Verdict>>,
) -> Result<Option<Diagnosis>> {
    let check = |verdict: &Verdict| verdict.findings.first().map(|cause| cause.check);
    let alike = |other: &Verdict| other.verdict == Outcome::Fail && check(other) == check(first);
    let same = |other: &Verdict| alike(other) && other.blamed_ranks == first.blamed_ranks;
    // A job that never started says nothing about code or cards.
    let second = if first.ranks.is_empty() { None } else { rerun(true)? };
    let Some(second) = second else { return Ok(None) };
    // A fault that names no rank or every rank points at no device.
    let general = first.blamed_ranks.is_empty()
        || (first.blamed_ranks.len() == first.world_size && first.world_size > 1);
    let moved = seats(&second, first) != seats(first, first);
    Ok(Some(if same(&second) {
        if moved || general { Diagnosis::FollowsRank } else { Diagnosis::FollowsRankUnmoved }
    } else if !moved {
        Diagnosis::Flaky
    } else if alike(&second) && seats(&second, &second) == seats(first, first) {
        Diagnosis::FollowsDevice
    } else {
        // The move may have left the bad device idle, so it gets its rank back.
        let Some(third) = rerun(false)? else { return Ok(None) };
        if same(&third) { Diagnosis::FollowsDevice } else { Diagnosis::Flaky }
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use tpgate_base::ids::Rank;
    use tpgate_evidence::Finding;
    use tpgate_judge::verdict::{CaseVerdict, RankInfo, RunInfo};

    fn run(gpus: &str, blamed: Option<usize>) -> Verdict {
        let seat = |(rank, gpu): (usize, char)| RankInfo {
            rank: Rank(rank),
            device: DeviceId::Gpu(gpu.into()),
            ..RankInfo::default()
        };
        let ranks = gpus.chars().enumerate().map(seat).collect();
        let finding = |rank| Finding::new(FindingKind::WrongPartial, [Rank(rank)], String::new());
        Verdict::combine(
            RunInfo { world_size: gpus.len(), ranks, ..RunInfo::default() },
            vec![CaseVerdict { verdict: Outcome::Pass, ..CaseVerdict::default() }],
            blamed.map(finding).into_iter().collect(),
        )
    }

    #[test]
    fn reruns_tell_code_from_hardware_from_chance() {
        for (moved, back, wanted) in [
            (run("bca", Some(1)), None, Diagnosis::FollowsRank),
            (run("abc", Some(1)), None, Diagnosis::FollowsRankUnmoved),
            (run("bca", Some(0)), None, Diagnosis::FollowsDevice),
            (run("cde", None), Some(run("abc", Some(1))), Diagnosis::FollowsDevice),
            (run("bca", None), Some(run("abc", None)), Diagnosis::Flaky),
            (run("abc", None), None, Diagnosis::Flaky),
        ] {
            let rerun = |is_moved| Ok(if is_moved { Some(moved.clone()) } else { back.clone() });
            assert_eq!(diagnose(&run("abc", Some(1)), rerun).unwrap(), Some(wanted));
        }
    }
}
