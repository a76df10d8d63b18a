//! `collective`: the ranks made the same calls, and each holds the sum of what went in.

use tpgate_base::{ids::Rank, text, vote::Vote};
use tpgate_evidence::{Call, Check, Finding, FindingKind, Sum, bounds};

use super::{
    case::{CaseEvidence, Moment},
    parity,
    roll_call::Roll,
};
use crate::verdict::{CheckResult, Examined};

/// The link check, which belongs to no case.
pub fn link(roll: &Roll) -> Option<Finding> {
    let failed = roll
        .present
        .iter()
        .filter_map(|own| Some((own.rank, own.link?.iter().find(|probe| probe.wrong > 0)?)));
    let (ranks, probes): (Vec<Rank>, Vec<_>) = failed.unzip();
    let probe = probes.first()?;
    let message = format!(
        "{} got a wrong sum in the link check\n{} of {} elements are wrong, from element {} on",
        roll.name(&ranks),
        probe.wrong,
        probe.elements,
        probe.first_wrong.unwrap_or_default()
    );
    Some(Finding::new(FindingKind::WrongSum, ranks, message))
}

pub fn first_bad_sum(evidence: &CaseEvidence) -> Option<(Moment, Finding)> {
    let sums = evidence.runs().flat_map(|run| {
        let sums =
            evidence.run(run).flat_map(|(_, file)| &file.windows).flat_map(|window| &window.sums);
        sums.filter_map(move |sum| Some((run, bounds::sum_breach(sum)?, sum)))
    });
    let (run, position, sum) =
        sums.min_by_key(|&(run, position, sum)| evidence.moment(run, position, sum.site))?;
    let (ranks, detail) = culprits(evidence, sum, position);
    let what = format!(
        "holds a wrong all-reduce result at {}\n{detail}",
        evidence.place(sum.site, position)
    );
    let finding = evidence.blame(FindingKind::WrongSum, &ranks, &what)?;
    Some((evidence.moment(run, position, sum.site), evidence.pin(finding, sum.site, position)))
}

fn culprits(evidence: &CaseEvidence, sum: &Sum, position: usize) -> (Vec<Rank>, String) {
    let (everyone, bound) = (Rank::all(evidence.roll.world), bounds::SUM);
    let off =
        |error| format!("it is off the sum of the inputs by {error}; the bound is {bound:.1e}");
    let Some(split) = sum.split.as_ref().filter(|split| split.position == position) else {
        let error = sum.error.first_beyond(bound).map(|peak| peak.1).unwrap_or_default();
        return (
            everyone.collect(),
            format!("{}; all ranks hold the same result, so none stands out", off(error)),
        );
    };
    let results = everyone.clone().zip(&split.results);
    let (wrong, errors): (Vec<Rank>, Vec<_>) = results
        .clone()
        .filter(|(_, (_, error))| error.exceeds(bound))
        .map(|(rank, (_, error))| (rank, *error))
        .unzip();
    if !wrong.is_empty() && wrong.len() < split.results.len() {
        return (wrong, off(errors[0]) + "; the other ranks hold that sum");
    }
    match Vote::of(results.map(|(rank, (digest, _))| (rank, digest))).dissent() {
        Some(dissent) => {
            let detail = format!(
                "its bits differ from those of {}{}",
                text::ranks(dissent.majority),
                dissent.caveat()
            );
            (dissent.blamed, detail)
        }
        None => (everyone.collect(), "the ranks' results differ".to_owned()),
    }
}

/// A rank that gave up has an error of its own, which the `runtime` check reports.
fn out_of_step(evidence: &CaseEvidence) -> Option<Finding> {
    let calls = evidence.files.iter().find_map(|(_, file)| file.out_of_step)?;
    let vote =
        Vote::of(Rank::all(calls.len()).zip(calls).filter(|(_, call)| **call != Call::GaveUp));
    let dissent = vote.dissent()?;
    let what = format!(
        "is in another collective call than the rest\n{}: {}\n{}: {}{}",
        text::ranks(dissent.minority),
        dissent.odd,
        text::ranks(dissent.majority),
        dissent.usual,
        dissent.caveat()
    );
    let finding = evidence.blame(FindingKind::OutOfStep, &dissent.blamed, &what)?;
    let place = |call: &&Call| {
        if let Call::AllReduce(it) = call { Some((it.start, it.site)) } else { None }
    };
    Some(match [dissent.usual, dissent.odd].into_iter().filter_map(place).min() {
        Some((start, site)) => evidence.pin(finding, site, start),
        None => finding,
    })
}

/// Each rank's own digest of all its results, which does not rest on whoever checked the sums.
fn other_results(evidence: &CaseEvidence) -> Option<Finding> {
    evidence.runs().find_map(|run| {
        let most = evidence.run(run).map(|(_, file)| file.windows.len()).max()?;
        (0..most).find_map(|index| {
            let windows =
                evidence.run(run).filter_map(|(rank, file)| Some((rank, file.windows.get(index)?)));
            let vote =
                Vote::of(windows.map(|(rank, it)| (rank, (&it.positions, it.calls, it.results))));
            let dissent = vote.dissent()?;
            let what = format!(
                "holds other all-reduce results than the rest for tokens {:?}{}",
                dissent.usual.0,
                dissent.caveat()
            );
            evidence.blame(FindingKind::WrongSum, &dissent.blamed, &what)
        })
    })
}

/// `doubted` if parity found something earlier than any bad sum.
pub fn check(
    evidence: &CaseEvidence,
    bad_sum: Option<Finding>,
    earlier_mismatch: bool,
) -> CheckResult {
    let first = if earlier_mismatch { None } else { bad_sum.or_else(|| other_results(evidence)) };
    let world = evidence.roll.world;
    // A rank that did not open the case is reported for its windows, and not for its link check.
    let unlinked = |rank: &Rank| {
        let log = evidence.files.binary_search_by_key(rank, |(own, _)| own.rank);
        log.is_ok_and(|at| evidence.files[at].0.link.is_none_or(<[_]>::is_empty))
    };
    let links =
        Examined::by_rank("link check", world, Rank::all(world).filter(|rank| !unlinked(rank)));
    let sums = parity::coverage(evidence, |windows, site, rows| {
        let mut sums = windows.iter().flat_map(|(_, window)| &window.sums);
        let summed = sums.any(|sum| sum.site == site && sum.error.rows == rows);
        if summed { Rank::all(world).collect() } else { Vec::new() }
    });
    let alone = (world == 1).then(|| "there is no second rank".to_owned());
    let findings = first.into_iter().chain(out_of_step(evidence));
    CheckResult::ran(Examined::all("all-reduce", [links, sums]), findings)
        .unless_skipped(evidence.skips(Check::Collective).or(alone))
}
