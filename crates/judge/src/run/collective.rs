//! The `collective` check. The ranks must make the same collective calls, and each all-reduce must
//! give every rank the sum of its inputs.

use tpgate_base::{host, ids::Rank, text, vote::Vote};
use tpgate_evidence::{Call, Check, Finding, FindingKind, ProbeCall, Sum, bounds};

use super::{
    case::{CaseEvidence, Fault, Step},
    experts, parity,
    roll_call::RollCall,
};
use crate::verdict::{CheckResult, Examined, RankInfo};

/// The finding for a failed link check, which runs before the cases and belongs to none of them.
pub fn link(roll_call: &RollCall) -> Option<Finding> {
    let failed = roll_call
        .present
        .iter()
        .filter_map(|log| Some((log.rank, log.link?.iter().find(|probe| probe.wrong > 0)?)));
    let (ranks, probes): (Vec<Rank>, Vec<_>) = failed.unzip();
    let probe = probes.first()?;
    let what = match probe.call {
        ProbeCall::AllReduce => "a wrong sum",
        ProbeCall::AllReduceFp16 => "a wrong sum in fp16",
        ProbeCall::AllReduceBf16 => "a wrong sum in bf16",
        ProbeCall::AllReduceInt64 => "a wrong sum of 64-bit integers",
        ProbeCall::AllToAll | ProbeCall::AllToAllInt64 => "wrong values from an all-to-all",
    };
    let message = format!(
        "{} got {what} in the link check\n{} of {} elements are wrong, from element {} on",
        roll_call.name(&ranks),
        probe.wrong,
        probe.elements,
        probe.first_wrong.unwrap_or_default()
    );
    Some(Finding::new(FindingKind::WrongSum, ranks, message))
}

/// A note for a link check that left out some of the large sizes that it was asked for.
pub fn untried_sizes(roll_call: &RollCall) -> Option<String> {
    let (max_bytes, probes) = (roll_call.agenda?.link_max_bytes?, roll_call.present.first()?.link?);
    let asked: usize = ProbeCall::all().iter().map(|call| call.sizes(Some(max_bytes)).len()).sum();
    (probes.len() < asked).then(|| {
        format!(
            "the link check left out its {} largest messages, which could have outlasted --timeout",
            asked - probes.len()
        )
    })
}

pub fn first_bad_sum(evidence: &CaseEvidence) -> Option<Fault> {
    let (setup, world) = (evidence.setup, evidence.roll_call.world);
    let sums = evidence.windows().flat_map(|(run, window)| {
        let breach = move |sum| Some((run, bounds::sum_breach(setup, world, sum)?, sum));
        window.sums.iter().filter_map(breach)
    });
    let (run, position, sum) =
        sums.min_by_key(|&(run, position, sum)| evidence.order(run, position, sum.site))?;
    let (ranks, detail) = assign_blame(evidence, sum, position);
    let what = format!(
        "holds a wrong all-reduce result at {}\n{detail}",
        evidence.describe_position(sum.site, position)
    );
    let finding = evidence.blame(FindingKind::WrongSum, &ranks, &what)?;
    let finding = evidence.locate(finding, sum.site, position);
    Some(Fault { order: evidence.order(run, position, sum.site), step: Step::AllReduce, finding })
}

fn assign_blame(evidence: &CaseEvidence, sum: &Sum, position: usize) -> (Vec<Rank>, String) {
    let world = evidence.roll_call.world;
    let (everyone, bound) = (Rank::all(world), bounds::sum(evidence.setup, sum.site, world));
    let off =
        |error| format!("it is off the sum of the inputs by {error}; the bound is {bound:.1e}");
    let Some(split) = sum.split.as_ref().filter(|split| split.position == position) else {
        let error = sum.error.first_beyond(bound).map(|peak| peak.1).unwrap_or_default();
        let detail = off(error) + "; all ranks hold the same result, so none stands out";
        return (everyone.collect(), detail);
    };
    let results = everyone.clone().zip(&split.results);
    let over = results.clone().filter(|(_, (_, error))| error.exceeds(bound));
    let (wrong, errors): (Vec<Rank>, Vec<_>) =
        over.map(|(rank, (_, error))| (rank, *error)).unzip();
    if !wrong.is_empty() && wrong.len() < split.results.len() {
        return (wrong, off(errors[0]) + "; the other ranks hold that sum");
    }
    let bits = Vote::of(results.map(|(rank, (digest, _))| (rank, digest)));
    let Some(dissent) = bits.dissent() else {
        return (everyone.collect(), "the ranks' results differ".to_owned());
    };
    let (others, tie_note) = (text::ranks(dissent.majority), dissent.tie_note());
    (dissent.blamed, format!("its bits differ from those of {others}{tie_note}"))
}

/// Finds ranks that made a different collective call from the rest. A rank that gave up is left
/// out, because the `runtime` check reports its error.
fn out_of_step(evidence: &CaseEvidence) -> Option<Finding> {
    let calls = evidence.case_logs.iter().find_map(|(_, case_log)| case_log.out_of_step)?;
    let vote =
        Vote::of(Rank::all(calls.len()).zip(calls).filter(|(_, call)| **call != Call::GaveUp));
    let dissent = vote.dissent()?;
    let what = format!(
        "is in another collective call than the rest\n{}: {}\n{}: {}",
        text::ranks(dissent.minority),
        dissent.odd,
        text::ranks(dissent.majority),
        dissent.usual
    );
    let finding = evidence.outvoted(FindingKind::OutOfStep, &dissent, &what)?;
    Some(match [dissent.usual, dissent.odd].into_iter().filter_map(|call| call.place()).min() {
        Some((start, site)) => evidence.locate(finding, site, start),
        None => finding,
    })
}

/// Compares the ranks' digests of their all-reduce results. Each rank computes its own, so this
/// does not depend on the rank that checked the sums.
fn digest_mismatch(evidence: &CaseEvidence) -> Option<Finding> {
    evidence.runs().find_map(|run| {
        let window_count = evidence.run(run).map(|(_, run_log)| run_log.windows.len()).max()?;
        (0..window_count).find_map(|index| {
            let vote = Vote::of(evidence.run(run).filter_map(|(rank, run_log)| {
                let window = run_log.windows.get(index)?;
                Some((rank, (&window.positions, window.calls, window.results)))
            }));
            let dissent = vote.dissent()?;
            let usual = dissent.usual.0;
            let what = format!("holds other all-reduce results than the rest for tokens {usual:?}");
            evidence.outvoted(FindingKind::WrongSum, &dissent, &what)
        })
    })
}

/// `first` is the case's earliest wrong value. If `parity` found it, wrong sums may be its
/// consequence, so they are not reported.
pub fn check(evidence: &CaseEvidence, first: Option<Finding>) -> CheckResult {
    let first = first.or_else(|| digest_mismatch(evidence));
    let first = first.filter(|finding| finding.check == Check::Collective);
    let world = evidence.roll_call.world;
    let (setup, agenda) = (evidence.setup, evidence.roll_call.agenda);
    let calls = match agenda.and_then(|agenda| agenda.link_max_bytes) {
        Some(_) => ProbeCall::all(),
        None => {
            // The releases that did not identify their program had no probe of integers either.
            let is_identified = |info: &RankInfo| info.facts.contains_key(host::PROGRAM);
            let exact = setup.numerics.exact && evidence.roll_call.ranks.iter().any(is_identified);
            ProbeCall::all_for(setup.reduce_precision, setup.expert_parallel, exact)
        }
    };
    // A rank that did not open the case is reported for its windows, and not for its link check.
    let lacks_link_check = |rank: &Rank| {
        let found = evidence.case_logs.binary_search_by_key(rank, |(log, _)| log.rank);
        found.is_ok_and(|at| {
            let probes = evidence.case_logs[at].0.link.unwrap_or_default();
            !calls.iter().all(|call| probes.iter().any(|probe| probe.call == *call))
        })
    };
    let linked = Rank::all(world).filter(|rank| !lacks_link_check(rank));
    let links = Examined::by_rank("link check", world, linked);
    let sums = parity::coverage(evidence, |windows, site, rows| {
        let mut sums = windows.iter().flat_map(|(_, window)| &window.sums);
        let summed = sums.any(|sum| sum.site == site && sum.error.rows == rows)
            && experts::is_covered(evidence, Check::Collective, windows, site, rows);
        if summed { Rank::all(world).collect() } else { Vec::new() }
    });
    let alone = (world == 1).then(|| "there is no second rank".to_owned());
    let findings = first.into_iter().chain(out_of_step(evidence));
    CheckResult::ran(Examined::all("all-reduce", [links, sums]), findings)
        .unless_skipped(evidence.skips(Check::Collective).or(alone))
}
