//! The `parity` check. Each rank's partial must be within the bound of the unsharded reference, as
//! measured by another rank, which is called its checker.

use std::{
    cmp::Ordering,
    collections::{BTreeMap, BTreeSet},
};

use tpgate_base::{
    ids::{Rank, Site},
    text,
    vote::TIE,
};
use tpgate_evidence::{
    Check, Finding, FindingKind, Window,
    bounds::{CONFIRMS, Comparison},
    measurement::Measurement,
    rank_log::RunLog,
};

use super::{
    case::{CaseEvidence, ExecutionOrder, Fault, Step},
    experts,
};
use crate::{
    measured,
    verdict::{CaseVerdict, CheckResult, Examined},
};

/// A value that a checker found to be above its bound, or near it.
#[derive(Clone, Copy)]
struct Report<'a> {
    checker: Rank,
    measured: &'a Measurement,
    breach: Comparison,
    order: ExecutionOrder,
}

/// Every measurement in the windows, with its run and its checker. Rechecks are not included.
fn measurements<'a>(
    evidence: &'a CaseEvidence,
) -> impl Iterator<Item = (usize, Rank, &'a Measurement)> {
    evidence.runs().flat_map(move |run| {
        evidence.run(run).flat_map(move |(checker, run_log)| {
            let measured = run_log.windows.iter().flat_map(|window| &window.parity);
            measured.map(move |it| (run, checker, it))
        })
    })
}

fn report<'a>(
    evidence: &CaseEvidence,
    (run, checker, measured): (usize, Rank, &'a Measurement),
    fraction: f32,
) -> Option<Report<'a>> {
    let breach = measured.first_above(fraction, evidence.threshold())?;
    let order = evidence.order(run, breach.reading.position, measured.site);
    Some(Report { checker, measured, breach, order })
}

pub fn first_mismatch(evidence: &CaseEvidence) -> Option<Fault> {
    let mut reports =
        Vec::from_iter(measurements(evidence).filter_map(|it| report(evidence, it, 1.0)));
    let order = reports.iter().map(|it| it.order).min()?;
    reports.retain(|it| it.order == order);
    Some(Fault { order, step: Step::Partial, finding: assign_blame(evidence, &reports)? })
}

pub fn check(evidence: &CaseEvidence, finding: Option<Finding>) -> CheckResult {
    let world = evidence.roll_call.world;
    let measured = coverage(evidence, |windows, site, rows| {
        let all = windows.iter().flat_map(|(checker, window)| {
            window.parity.iter().map(move |parity| (*checker, parity))
        });
        let has_routing = experts::is_covered(evidence, Check::Parity, windows, site, rows);
        let wanted = (site, evidence.setup.partial_stage(site), rows);
        let complete = all.filter(|(_, it)| has_routing && (it.site, it.stage, it.rows) == wanted);
        // A rank's measurement of itself does not count, unless it is the only rank.
        complete
            .filter(|(checker, it)| it.rank != *checker || world == 1)
            .map(|(_, it)| it.rank)
            .collect()
    });
    let unchecked = evidence.model.parity_unchecked.clone().filter(|_| finding.is_none());
    CheckResult::ran(measured, finding).unless_skipped(evidence.skips(Check::Parity).or(unchecked))
}

/// Examines whether every rank's windows cover every token of every run, and whether each window
/// has a measurement of every rank at every site. `measured` gives the ranks that the windows
/// measure at one site, given the number of rows that the site must have.
pub fn coverage(
    evidence: &CaseEvidence,
    measured: impl Fn(&[(Rank, &Window)], Site, usize) -> Vec<Rank>,
) -> Examined {
    const WHAT: &str = "measurements for some of the tokens";
    let (schedule, world) = (evidence.record.schedule(), evidence.roll_call.world);
    let is_gapless = |run: &RunLog| {
        let mut positions = run.windows.iter().map(|window| &window.positions);
        let end = positions.try_fold(0, |next, range| (range.start == next).then_some(range.end));
        run.output.is_some_and(|output| {
            end == Some(schedule.prompt + output.picks.len().saturating_sub(1))
        })
    };
    let of_run = |run| {
        let gapless: Vec<_> = evidence.run(run).filter(|(_, run)| is_gapless(run)).collect();
        let of_window = |(index, first): (usize, &&Window)| {
            let each =
                gapless.iter().filter_map(|(rank, run)| Some((*rank, *run.windows.get(index)?)));
            let windows: Vec<_> =
                each.filter(|(_, window)| window.positions == first.positions).collect();
            let of_site = |&site: &Site| {
                let rows = schedule.at(site, first.positions.clone()).len();
                (rows > 0).then(|| Examined::by_rank(WHAT, world, measured(&windows, site, rows)))
            };
            Examined::all(WHAT, evidence.setup.sites.iter().filter_map(of_site))
        };
        let ranks = Examined::by_rank(WHAT, world, gapless.iter().map(|(rank, _)| *rank));
        let windows = gapless.iter().take(1).flat_map(|(_, run)| &run.windows).enumerate();
        Examined::all(WHAT, [ranks, Examined::all(WHAT, windows.map(of_window))])
    };
    Examined::all(WHAT, (0..evidence.record.settings.runs.max(1)).map(of_run))
}

/// Decides which ranks to blame for a mismatch. The checker itself may be the faulty rank, so every
/// rank rechecks the site and the majority decides. A tie blames both sides. If the recheck
/// confirms no breach, the original checker is blamed.
fn assign_blame(evidence: &CaseEvidence, accusations: &[Report]) -> Option<Finding> {
    let first = *accusations.first()?;
    let (run, _, site) = first.order;
    let rechecks =
        evidence.run(run).filter_map(|(checker, log)| Some((checker, &log.recheck?.parity)));
    let rechecks = rechecks.filter(|(_, all)| all.first().is_some_and(|it| it.site == site));
    let confirm = |checker: Rank, measured| {
        let above = |limit| {
            report(evidence, (run, checker, measured), limit).filter(|it| it.order <= first.order)
        };
        let accusation = accusations.iter().find(|it| it.measured.rank == measured.rank);
        // Each rank's yardstick is an estimate of its own, so a fault just above the checker's
        // bound may be just below another rank's. That still confirms it.
        above(1.0).or_else(|| above(CONFIRMS).and(accusation).map(|it| Report { checker, ..*it }))
    };
    let (voters, mut by_rank) = (rechecks.clone().count(), BTreeMap::<Rank, Vec<Report>>::new());
    let reports =
        rechecks.flat_map(|(checker, all)| all.iter().filter_map(move |it| confirm(checker, it)));
    for report in reports.chain(accusations.iter().copied().filter(|_| voters == 0)) {
        by_rank.entry(report.measured.rank).or_default().push(report);
    }
    let with_votes =
        |share| Vec::from_iter(by_rank.values().filter(|it| (2 * it.len()).cmp(&voters) == share));
    let (confirmed, tied) = (with_votes(Ordering::Greater), with_votes(Ordering::Equal));
    let describe =
        |whose: &str, it: Report| measured::describe(&format!("{whose} partial"), it.breach);
    let (ranks, shown, what): (BTreeSet<Rank>, _, _) = if let Some(reports) = confirmed.first() {
        let world = Rank::all(evidence.roll_call.world);
        let within = Vec::from_iter(world.filter(|rank| !by_rank.contains_key(rank)));
        let rest = (!within.is_empty()).then(|| format!("; within it: {}", text::ranks(&within)));
        let ranks = confirmed.iter().map(|reports| reports[0].measured.rank).collect();
        (ranks, reports[0], describe("its", reports[0]) + &rest.unwrap_or_default())
    } else if let Some(reports) = tied.first() {
        let sides = tied.iter().copied().flatten().flat_map(|it| [it.checker, it.measured.rank]);
        (sides.collect(), reports[0], describe("one side's", reports[0]) + TIE)
    } else {
        let what = format!(
            "as a checker, rank {} found that {}\nthe other ranks did not, so its own reference is at fault",
            first.checker,
            describe(&format!("rank {}'s", first.measured.rank), first)
        );
        (accusations.iter().map(|it| it.checker).collect(), first, what)
    };
    let blamed = accusations.iter().map(|it| it.measured).filter(|it| ranks.contains(&it.rank));
    let (position, expert) = (shown.breach.reading.position, measured::expert(blamed));
    let mut lines =
        vec![format!("is wrong at {}", evidence.describe_position(site, position)), what];
    match site == Site::EMBED {
        true => {
            lines.push("an embedding is a copy, so other tokens were fed or other rows read".into())
        }
        false => lines.extend(measured::explain(shown.measured, shown.breach, expert)),
    }
    let finding =
        evidence.blame(FindingKind::WrongPartial, &Vec::from_iter(ranks), &lines.join("\n"))?;
    Some(evidence.locate(Finding { expert, ..finding }, site, position))
}

/// Says how near the measurements came to their bounds, and what they could have shown.
pub fn summarize(evidence: &CaseEvidence, case: &mut CaseVerdict) {
    let all = || measurements(evidence).map(|(.., measured)| measured);
    case.error_over_bound =
        measured::error_ratios(all(), evidence.roll_call.world, evidence.threshold());
    case.smallest_fault = measured::smallest_fault(all());
}
