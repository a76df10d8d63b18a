//! The `roll_call` check for logs. Every rank must have written a complete receipt for every run,
//! and there must be no receipt from outside the expected world.

use std::collections::{BTreeMap, BTreeSet};

use tpgate_base::{
    ids::Rank,
    text::{printable, ranks},
    vote::Vote,
};
use tpgate_evidence::{DeviceId, Finding, FindingKind};
use tpgate_logs::log::{Log, ProblemKind};

use super::{Expected, Receipts, grouped_finding, reported_values};

/// The findings that concern the whole log, and not one case.
pub fn whole_log(log: &Log, expected: &Expected) -> Vec<Finding> {
    let mut found = Vec::new();
    for (kind, cause, advice) in [
        (
            ProblemKind::TornReceipt,
            "is torn",
            "it is cut short or mixed with other output; a log for each rank avoids the mixing",
        ),
        (
            ProblemKind::MismatchedPrefix,
            "has a rank prefix that does not fit",
            "a file's receipts need one launcher's prefix, and `rank=` must agree with it",
        ),
    ] {
        let all: Vec<_> = log.problems.iter().filter(|problem| problem.kind == kind).collect();
        if let Some(first) = all.first() {
            let whose = first.rank.map_or_else(String::new, |rank| format!(" of rank {rank}"));
            let message =
                format!("a receipt{whose} {cause} ({})\n{}\n{advice}", first.at, first.text);
            let ranks = all.iter().filter_map(|problem| problem.rank);
            found.push(Finding::new(FindingKind::UntrustedEvidence, ranks, message));
        }
    }
    let full = [
        &log.receipts.overflow,
        &log.devices.overflow,
        &log.cache_rows.overflow,
        &log.answers.overflow,
        &log.launches.overflow,
        &log.prompt_ids.overflow,
    ];
    if let Some(at) = full.into_iter().flatten().next() {
        let message = format!(
            "too many different receipts or results to judge ({at}); split the log by case"
        );
        found.push(Finding::new(FindingKind::UntrustedEvidence, [], message));
    }

    let results = reported_values(&log.answers, expected.world);
    let outside = results.filter(|report| report.rank >= Some(Rank(expected.world)));
    found.extend(grouped_finding(FindingKind::WrongWorldSize, &Vec::from_iter(outside), |_| {
        Some(format!("gave a result, in a world of {}", expected.world))
    }));

    let mut users = BTreeMap::<&str, BTreeSet<Rank>>::new();
    for report in reported_values(&log.devices, expected.world) {
        if let DeviceId::Gpu(uuid) = &report.value.1 {
            users.entry(uuid).or_default().extend(report.rank);
        }
    }
    for (device, users) in users {
        if users.len() > 1 && !expected.share_gpu {
            let (who, device) = (ranks(&Vec::from_iter(users.clone())), printable(device));
            let message = format!("{who} share {device}; pass --share-gpu if that is meant");
            found.push(Finding::new(FindingKind::SharedGpu, users, message));
        }
    }
    found
}

pub fn case(log: &Log, receipts: &Receipts, world: usize, missing: &mut Vec<Rank>) -> Vec<Finding> {
    let other_world = grouped_finding(FindingKind::WrongWorldSize, receipts, |prefill| {
        let stated = prefill.tpgate.as_ref()?.world;
        (stated != world).then(|| format!("ran in a world of {stated}, not the expected {world}"))
    });
    let mut found = Vec::from_iter(other_world);
    if let Some(report) = receipts.iter().find(|report| report.rank.is_none()) {
        let advice =
            "launch with mpirun --tag-output, mpiexec -l, srun --label or torchrun --tee 3";
        let message = format!("a receipt has no rank ({})\n{advice}", report.occurrences.first);
        found.push(Finding::new(FindingKind::WrongReceipt, [], message));
    }
    // For each rank, how many receipts it wrote and the last `run` among them.
    let mut counts = BTreeMap::<Rank, (usize, usize)>::new();
    for (rank, occurrences) in
        receipts.iter().filter_map(|report| Some((report.rank?, report.occurrences)))
    {
        let (count, last) = counts.entry(rank).or_default();
        (*count, *last) = (*count + occurrences.count, occurrences.last_run.max(*last));
    }
    let beyond: Vec<Rank> = counts.split_off(&Rank(world)).into_keys().collect();
    if !beyond.is_empty() {
        let message = format!("{} reported, in a world of {world}", ranks(&beyond));
        found.push(Finding::new(FindingKind::WrongWorldSize, beyond, message));
    }

    let silent: Vec<Rank> = Rank::all(world).filter(|rank| !counts.contains_key(rank)).collect();
    if !silent.is_empty() {
        let mut message = format!("{} of {world} wrote no receipt", ranks(&silent));
        if receipts.is_empty() && log.problems.is_empty() {
            message += match log.receipts.entries.is_empty() {
                true => {
                    "\nno line starts with [trtmc.prefill] or [tpgate.prefill]; is stderr in the \
                     log?"
                }
                false => "\nthe log's receipts are all of other cases",
            };
        }
        missing.extend(&silent);
        found.push(Finding::new(FindingKind::RankMissing, silent, message));
    }
    // Without a majority, the largest count is taken as right, because a rank is more likely to
    // have missed a run than to have logged one twice.
    let usual = Vote::weighted(counts.values().map(|&count| (count, 1))).winner().copied();
    let Some(usual) = usual.or(counts.values().copied().max()) else { return found };
    let mut odd = BTreeMap::<(usize, usize), Vec<Rank>>::new();
    for (rank, count) in counts.into_iter().filter(|(_, count)| *count != usual) {
        odd.entry(count).or_default().push(rank);
    }
    for ((count, last), odd) in odd {
        let how = match count == usual.0 {
            true => format!("ended with run {last}, where the others ended with run {}", usual.1),
            false => format!(
                "wrote receipts for {count} of the runs, where the others did for {}",
                usual.0
            ),
        };
        let kind =
            if count < usual.0 { FindingKind::RankMissing } else { FindingKind::WrongReceipt };
        missing.extend(odd.iter().filter(|_| count < usual.0));
        found.push(Finding::new(kind, odd.clone(), format!("{} {how}", ranks(&odd))));
    }
    found
}
