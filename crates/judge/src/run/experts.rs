//! The checks that only a block of experts needs. The ranks must agree on the routing and, under
//! expert parallelism, each token must reach each of its experts once and come back to its own row.

use std::collections::BTreeSet;

use tpgate_base::{
    ids::{Op, Rank, Site},
    text,
    vote::Vote,
};
use tpgate_evidence::{
    Check, Finding, FindingKind, Window, bounds,
    experts::{Dispatch, RoutingSplit, TransferFault, WrongTransfer},
};

use super::{
    case::{CaseEvidence, Fault, Step},
    roll_call::RollCall,
};
use crate::verdict::VerdictBuilder;

/// The first fault of each kind at each site, in each window.
pub fn faults(evidence: &CaseEvidence) -> Vec<Fault> {
    let mut faults = Vec::new();
    for (run, window) in evidence.windows() {
        let mut add = |site, position, step, finding: Option<Finding>| {
            let order = evidence.order(run, position, site);
            let finding = finding.map(|finding| evidence.locate(finding, site, position));
            faults.extend(finding.map(|finding| Fault { order, step, finding }));
        };
        for routing in &window.routing {
            let (site, Some(split)) = (routing.site, &routing.split) else { continue };
            add(site, split.position, Step::Routing, routing_split(evidence, site, split));
        }
        for dispatch in &window.dispatch {
            let [outward, back, summed] = bounds::dispatch_breaches(dispatch);
            for (position, part) in [(outward, Step::Dispatch), (back, Step::Return)] {
                let Some(at) = position else { continue };
                add(dispatch.site, at, part, wrong_transfer(evidence, dispatch, at, part));
            }
            if let Some(at) = summed {
                add(dispatch.site, at, Step::Combine, wrong_combination(evidence, dispatch, at));
            }
        }
    }
    faults
}

fn routing_split(evidence: &CaseEvidence, site: Site, split: &RoutingSplit) -> Option<Finding> {
    let vote = Vote::of(Rank::all(split.routes.len()).zip(&split.routes));
    let dissent = vote.dissent()?;
    let ((odd, _), (usual, _), majority) =
        (dissent.odd, dissent.usual, text::ranks(dissent.majority));
    let expert = odd.iter().copied().find(|expert| !usual.contains(expert));
    let detail = match expert {
        Some(_) => format!("it routes the token to experts {odd:?}, and {majority} to {usual:?}"),
        None => format!(
            "it chooses the same experts as {majority}, but from another input or with other weights"
        ),
    };
    let what =
        format!("is wrong at {}\n{detail}", evidence.describe_position(site, split.position));
    Some(Finding { expert, ..evidence.outvoted(FindingKind::WrongPartial, &dissent, &what)? })
}

fn wrong_transfer(
    evidence: &CaseEvidence,
    dispatch: &Dispatch,
    position: usize,
    part: Step,
) -> Option<Finding> {
    let step = evidence.record.schedule().step(position);
    let is_here = |it: &&WrongTransfer| {
        step.contains(&it.position)
            && (it.fault == TransferFault::Returned) == (part == Step::Return)
    };
    let all: Vec<&WrongTransfer> = dispatch.wrong.iter().filter(is_here).collect();
    // A token that is sent to the wrong rank is also missing at the right one.
    let first = all
        .iter()
        .min_by_key(|it| (it.position, !matches!(it.fault, TransferFault::Misdirected(_))))?;
    // A changed row is its receiver's fault, unless several ranks got one from the same sender alone.
    let has_one_sender = all.iter().all(|it| it.sender == first.sender);
    let is_senders = has_one_sender && all.iter().any(|it| it.receiver != first.receiver);
    let culprit = |it: &&WrongTransfer| match it.fault {
        TransferFault::Dispatched | TransferFault::Returned if !is_senders => it.receiver,
        _ => it.sender,
    };
    let WrongTransfer { sender, receiver, fault, .. } = **first;
    let expert = match fault {
        TransferFault::Count(expert, _) | TransferFault::Misdirected(expert) => expert.index(),
        TransferFault::Dispatched | TransferFault::Returned => None,
    };
    let detail = match fault {
        TransferFault::Count(expert, 0) => {
            format!("the token never reached {expert} on rank {receiver}")
        }
        TransferFault::Count(expert, count) => {
            format!("the token reached {expert} on rank {receiver} {count} times")
        }
        TransferFault::Misdirected(expert) => format!(
            "the token went to rank {receiver} for {expert}, against its route and the plan"
        ),
        TransferFault::Dispatched => format!(
            "rank {receiver}'s experts got another row than rank {sender} had for the token"
        ),
        TransferFault::Returned => format!(
            "rank {receiver} did not get back what rank {sender}'s experts made of the token"
        ),
    };
    let ranks = Vec::from_iter(BTreeSet::from_iter(all.iter().map(culprit)));
    let what = format!(
        "is wrong in the all-to-all at {}\n{detail}",
        evidence.describe_position(dispatch.site, position)
    );
    Some(Finding { expert, ..evidence.blame(FindingKind::WrongDispatch, &ranks, &what)? })
}

fn wrong_combination(
    evidence: &CaseEvidence,
    dispatch: &Dispatch,
    position: usize,
) -> Option<Finding> {
    let step = evidence.record.schedule().step(position);
    let firsts = Rank::all(dispatch.combined.len()).zip(&dispatch.combined);
    let firsts =
        firsts.filter_map(|(rank, errors)| Some((rank, errors.first_beyond(bounds::SUM)?)));
    let (ranks, peaks): (Vec<Rank>, Vec<_>) =
        firsts.filter(|(_, (at, _))| step.contains(at)).unzip();
    let what = format!(
        "is wrong at {}\nthe experts' outputs came back whole, but its sum of them is off by {} in \
         this token's row; the bound is {:.1e}",
        evidence.describe_position(dispatch.site, position),
        peaks.iter().min_by_key(|peak| peak.0)?.1,
        bounds::SUM
    );
    evidence.blame(FindingKind::WrongDispatch, &ranks, &what)
}

/// Whether the windows have all that `check` needs to know of a site's experts, for this many rows.
pub fn is_covered(
    evidence: &CaseEvidence,
    check: Check,
    windows: &[(Rank, &Window)],
    site: Site,
    rows: usize,
) -> bool {
    let has_it = |(_, window): &(Rank, &Window)| match check {
        Check::Collective => window.dispatch.iter().any(|it| {
            let of_ranks = it.combined.iter().filter(|errors| errors.rows == rows);
            it.site == site && of_ranks.count() == evidence.roll_call.world
        }),
        _ => window.routing.iter().any(|it| it.site == site && it.rows == rows),
    };
    let is_needed =
        site.op == Op::Moe && (check != Check::Collective || evidence.setup.expert_parallel);
    !is_needed || windows.iter().any(has_it)
}

/// Lists each model's experts that no token went to. If `parity` is off, none is tested anyway.
pub fn list_unreached(roll_call: &RollCall, verdict: &mut VerdictBuilder) {
    let Some(agenda) = roll_call.agenda.filter(|agenda| !agenda.skipped.contains(&Check::Parity))
    else {
        return;
    };
    for cases in agenda.cases.chunk_by(|a, b| a.suite == b.suite) {
        let logs = || roll_call.present.iter();
        let case_logs =
            logs().flat_map(|log| cases.iter().filter_map(|case| log.cases.get(&*case.name)));
        let windows = case_logs.flat_map(|case| &case.runs).flat_map(|run| &run.windows);
        let parts = windows.flat_map(|window| &window.routing).map(|it| (it.site, &it.unreached));
        let model = logs().find_map(|log| log.model(cases[0].suite)?.record.model.as_deref());
        verdict.unreached_experts(model.unwrap_or("the built-in model"), parts);
    }
}
