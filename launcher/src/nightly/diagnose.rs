//! Reruns a failed job on other devices, to tell whether the failure follows the rank, follows the
//! device, or is flaky.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tpgate_evidence::{DeviceId, Finding, FindingKind};
use tpgate_judge::verdict::{Outcome, RankInfo, Verdict};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
pub enum Diagnosis {
    #[strum(to_string = "follows the rank (code or data)")]
    FollowsRank,
    /// The same rank failed again, but there was no other device or host to move it to.
    #[strum(to_string = "follows the rank, but there was no other device or host to try it on")]
    FollowsRankUnmoved,
    #[strum(to_string = "follows the device (its hardware, or that host's files)")]
    FollowsDevice,
    /// It failed in the same way again, and names no rank or all of them.
    #[strum(to_string = "it failed in the same way again, and singles out no rank")]
    Repeats,
    #[strum(to_string = "flaky: it did not fail in the same way again")]
    Flaky,
    #[strum(
        to_string = "it needs the compiled code: it passed in eager mode, and then failed again"
    )]
    NeedsCompiledCode,
    #[strum(to_string = "it fails in eager mode too, so it does not need the compiled code")]
    FailsInEagerMode,
}

/// Whether the whole job was interrupted before it had found anything wrong.
pub fn was_only_interrupted(verdict: &Verdict) -> bool {
    let is_interruption = |finding: &Finding| {
        finding.kind == Some(FindingKind::Interrupted) && finding.ranks.is_empty()
    };
    !verdict.findings.is_empty() && verdict.findings.iter().all(is_interruption)
}

/// Returns the environment variable that moves each rank to the next GPU of its host.
pub fn rotated_gpus(verdict: &Verdict) -> Option<(&'static str, String)> {
    let has_gpus = verdict.ranks.iter().any(|info| info.device != DeviceId::Cpu);
    has_gpus.then(|| (tpgate_base::launch::ROTATE_GPUS, "1".to_owned()))
}

/// Returns what the ranks that the verdict `blaming` blames really ran on in `run`: a GPU's UUID, or
/// else a host's name. If it blames no rank, any of them could be at fault.
fn blamed_devices<'a>(run: &'a Verdict, blaming: &Verdict) -> BTreeSet<&'a str> {
    let ranks = &blaming.blamed_ranks;
    let blamed = run.ranks.iter().filter(|info| ranks.is_empty() || ranks.contains(&info.rank));
    let device = |info: &'a RankInfo| match &info.device {
        DeviceId::Gpu(uuid) => uuid.as_str(),
        _ => info.host.as_str(),
    };
    blamed.map(device).collect()
}

/// Diagnoses the failure in `first`. `rerun(moved)` runs the job again, with the ranks moved to
/// other devices if `moved` is true, and returns `None` if it could not.
pub fn diagnose(
    first: &Verdict,
    mut rerun: impl FnMut(bool) -> Result<Option<Verdict>>,
) -> Result<Option<Diagnosis>> {
    let check = |verdict: &Verdict| verdict.findings.first().map(|cause| cause.check);
    let same_check =
        |other: &Verdict| other.verdict == Outcome::Fail && check(other) == check(first);
    let same_check_and_ranks =
        |other: &Verdict| same_check(other) && other.blamed_ranks == first.blamed_ranks;
    // A job that never started, or that lacks a golden, says nothing about the code or the GPUs.
    let lacks_golden = |cause: &Finding| cause.kind == Some(FindingKind::NoPromptOracle);
    if first.ranks.is_empty() || first.findings.first().is_some_and(lacks_golden) {
        return Ok(None);
    }
    let Some(second) = rerun(true)? else { return Ok(None) };
    // A fault that names no rank or every rank points at no device.
    let not_device_specific = first.blamed_ranks.is_empty()
        || (first.blamed_ranks.len() == first.world_size && first.world_size > 1);
    let moved = blamed_devices(&second, first) != blamed_devices(first, first);
    Ok(Some(if same_check_and_ranks(&second) {
        if not_device_specific {
            Diagnosis::Repeats
        } else if moved {
            Diagnosis::FollowsRank
        } else {
            Diagnosis::FollowsRankUnmoved
        }
    } else if !moved {
        Diagnosis::Flaky
    } else if same_check(&second)
        && !not_device_specific
        && blamed_devices(&second, &second) == blamed_devices(first, first)
    {
        Diagnosis::FollowsDevice
    } else {
        // The move may have left the bad device idle, so the job runs once more with the original
        // placement.
        let Some(third) = rerun(false)? else { return Ok(None) };
        if same_check_and_ranks(&third) { Diagnosis::FollowsDevice } else { Diagnosis::Flaky }
    }))
}

#[cfg(test)]
mod tests {
    use tpgate_base::ids::Rank;
    use tpgate_judge::verdict::{CaseVerdict, RunInfo};

    use super::*;

    fn run(gpus: &str, blamed: Option<usize>) -> Verdict {
        let info = |(rank, gpu): (usize, char)| RankInfo {
            rank: Rank(rank),
            device: DeviceId::Gpu(gpu.into()),
            ..RankInfo::default()
        };
        let ranks = gpus.chars().enumerate().map(info).collect();
        let finding = |rank| Finding::new(FindingKind::WrongPartial, [Rank(rank)], String::new());
        Verdict::combine(
            RunInfo { world_size: gpus.len(), ranks, ..RunInfo::default() },
            vec![CaseVerdict { verdict: Outcome::Pass, ..CaseVerdict::default() }],
            blamed.map(finding).into_iter().collect(),
        )
    }

    fn without_rank(gpus: &str, kind: FindingKind) -> Verdict {
        run(gpus, None).with_findings(&[Finding::new(kind, [], String::new())])
    }

    #[test]
    fn a_finding_that_names_no_rank_follows_none() {
        let wrong = |gpus| without_rank(gpus, FindingKind::WrongOutput);
        for (moved, wanted) in [
            (wrong("abc"), Diagnosis::Repeats),
            (wrong("def"), Diagnosis::Repeats),
            (run("bca", None), Diagnosis::Flaky),
            (run("def", None), Diagnosis::FollowsDevice),
        ] {
            let rerun = |is_moved| Ok(Some(if is_moved { moved.clone() } else { wrong("abc") }));
            assert_eq!(diagnose(&wrong("abc"), rerun).unwrap(), Some(wanted));
        }
        let no_golden = without_rank("abc", FindingKind::NoPromptOracle);
        assert_eq!(diagnose(&no_golden, |_| panic!("it was run again")).unwrap(), None);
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
