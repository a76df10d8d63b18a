//! The `parity` check. Each rank's partial must be within the bound of the unsharded reference, as
//! measured by another rank, which is called its checker.

use std::collections::BTreeMap;

use tpgate_base::{
    ids::{Op, Rank, Site},
    text,
    vote::TIE,
};
use tpgate_evidence::{
    Check, Finding, FindingKind, Parity, Real, Window,
    bounds::{Bounds, Comparison, NEAR_BOUND, Statistic},
    rank_log::RunLog,
};

use super::{
    case::{CaseEvidence, ExecutionOrder, Fault, Stage},
    experts,
};
use crate::verdict::{CheckResult, Examined, SiteErrors};

/// The earliest measurements that exceed their bounds.
struct Mismatch {
    order: ExecutionOrder,
    /// For each measurement, the checker, the rank that it measured, and the breach.
    breaches: Vec<(Rank, Rank, Comparison)>,
}

/// The earliest value of a measurement that is above `limit` times its bound.
fn first_above(
    evidence: &CaseEvidence,
    run: usize,
    limit: f32,
    measured: &Parity,
) -> Option<(ExecutionOrder, Comparison)> {
    let first = Bounds::at(evidence.setup, measured.site).first_above(limit, measured)?;
    Some((evidence.order(run, first.position, measured.site), first))
}

/// Every measurement in the windows, with its run and its checker. Rechecks are not included.
fn measurements<'a>(evidence: &'a CaseEvidence) -> impl Iterator<Item = (usize, Rank, &'a Parity)> {
    evidence.runs().flat_map(move |run| {
        evidence.run(run).flat_map(move |(checker, run_log)| {
            run_log
                .windows
                .iter()
                .flat_map(|window| &window.parity)
                .map(move |parity| (run, checker, parity))
        })
    })
}

pub fn first_mismatch(evidence: &CaseEvidence) -> Option<Fault> {
    let breaches: Vec<_> = measurements(evidence)
        .filter_map(|(run, checker, parity)| {
            Some((first_above(evidence, run, 1.0, parity)?, checker, parity.subject))
        })
        .collect();
    let order = breaches.iter().map(|((order, _), ..)| *order).min()?;
    let earliest = breaches.into_iter().filter(|((breach_order, _), ..)| *breach_order == order);
    let breaches = earliest.map(|((_, breach), checker, subject)| (checker, subject, breach));
    let finding = assign_blame(evidence, &Mismatch { order, breaches: breaches.collect() })?;
    Some(Fault { order: (order, Stage::Partial), finding })
}

pub fn check(evidence: &CaseEvidence, finding: Option<Finding>) -> CheckResult {
    let world = evidence.roll_call.world;
    let measured = coverage(evidence, |windows, site, rows| {
        let all = windows.iter().flat_map(|(checker, window)| {
            window.parity.iter().map(move |parity| (*checker, parity))
        });
        let bounds = Bounds::at(evidence.setup, site);
        let has_routing = experts::is_covered(evidence, Check::Parity, windows, site, rows);
        let complete = all.filter(|(_, parity)| {
            has_routing && parity.site == site && bounds.is_complete(parity, rows)
        });
        // A rank's measurement of itself does not count, unless it is the only rank.
        complete
            .filter(|(checker, parity)| parity.subject != *checker || world == 1)
            .map(|(_, parity)| parity.subject)
            .collect()
    });
    let setup = evidence.setup;
    let needs_yardsticks = setup.sites.iter().any(|site| Bounds::at(setup, *site).uses_yardstick);
    let is_too_old = setup.is_version_1() && needs_yardsticks && finding.is_none();
    let too_old = is_too_old.then(|| "a run folder of version 1 has no yardsticks".to_owned());
    CheckResult::ran(measured, finding).unless_skipped(evidence.skips(Check::Parity).or(too_old))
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
fn assign_blame(evidence: &CaseEvidence, mismatch: &Mismatch) -> Option<Finding> {
    let (run, _, site) = mismatch.order;
    let rechecks: Vec<_> = evidence
        .run(run)
        .filter_map(|(checker, run_log)| Some((checker, run_log.recheck?)))
        .collect();
    let rechecks = rechecks
        .iter()
        .filter(|(_, recheck)| recheck.parity.first().is_some_and(|parity| parity.site == site));
    let mut reports_by_subject: BTreeMap<Rank, Vec<(Rank, Comparison)>> = BTreeMap::new();
    for (checker, recheck) in rechecks.clone() {
        for measured in &recheck.parity {
            let above = |limit| {
                let first = first_above(evidence, run, limit, measured);
                first.filter(|(order, _)| *order <= mismatch.order).map(|(_, breach)| breach)
            };
            let accusation = mismatch.breaches.iter().find(|breach| breach.1 == measured.subject);
            // Each rank's yardstick is an estimate of its own, so a fault just above the checker's
            // bound may be just below another rank's. That still confirms it.
            let confirmed = || Some(above(NEAR_BOUND).and(accusation)?.2);
            if let Some(breach) = above(1.0).or_else(confirmed) {
                reports_by_subject.entry(measured.subject).or_default().push((*checker, breach));
            }
        }
    }
    let voters = rechecks.count();
    if voters == 0 {
        mismatch.breaches.iter().for_each(|&(checker, subject, breach)| {
            reports_by_subject.entry(subject).or_default().push((checker, breach))
        });
    }
    let select_subjects = |wanted: fn(usize, usize) -> bool| -> Vec<_> {
        reports_by_subject.iter().filter(|(_, reports)| wanted(2 * reports.len(), voters)).collect()
    };
    let (confirmed, tied) = (
        select_subjects(|twice_votes, voters| twice_votes > voters),
        select_subjects(|twice_votes, voters| twice_votes == voters),
    );
    let (checker, subject, first) = *mismatch.breaches.first()?;
    let (mut ranks, breach, what): (Vec<Rank>, _, _) = if let Some((_, reports)) = confirmed.first()
    {
        let ranks: Vec<Rank> = confirmed.iter().map(|(rank, _)| **rank).collect();
        let within: Vec<Rank> = Rank::all(evidence.roll_call.world)
            .filter(|rank| !reports_by_subject.contains_key(rank))
            .collect();
        let rest = if within.is_empty() {
            String::new()
        } else {
            format!("; within it: {}", text::ranks(&within))
        };
        (ranks, reports[0].1, format!("{}{rest}", describe(site, "its", reports[0].1)))
    } else if let Some((_, reports)) = tied.first() {
        let sides = tied.iter().flat_map(|(rank, reports)| {
            reports.iter().map(|(checker, _)| *checker).chain([**rank])
        });
        (
            sides.collect(),
            reports[0].1,
            format!("{}{TIE}", describe(site, "one side's", reports[0].1)),
        )
    } else {
        let detail = describe(site, &format!("rank {subject}'s"), first);
        let what = format!(
            "as a checker, rank {checker} found that {detail}\n\
             the other ranks did not, so its own reference is at fault"
        );
        (mismatch.breaches.iter().map(|(checker, ..)| *checker).collect(), first, what)
    };
    ranks.sort();
    ranks.dedup();
    let place = evidence.describe_position(site, breach.position);
    let (expert, hint) = suspect_expert(evidence, mismatch, &ranks).unzip();
    let what = format!("is wrong at {place}\n{what}{}", hint.unwrap_or_default());
    let finding = Finding { expert, ..evidence.blame(FindingKind::WrongPartial, &ranks, &what)? };
    Some(evidence.locate(finding, site, breach.position))
}

/// The expert that every measurement of the blamed ranks points to, with a line that says why.
fn suspect_expert(
    evidence: &CaseEvidence,
    mismatch: &Mismatch,
    blamed: &[Rank],
) -> Option<(usize, String)> {
    let suspects = measurements(evidence).filter_map(|(run, _, measured)| {
        let (order, breach) = first_above(evidence, run, 1.0, measured)?;
        let of_route =
            measured.wrong_route.filter(|_| breach.statistic == Statistic::Routing).map(|it| {
                (
                    it.chosen,
                    format!("\nit chose expert {} over expert {}", it.chosen, it.passed_over),
                )
            });
        let of_tokens =
            measured.expert.map(|it| (it, format!("\nthe wrong tokens are those of expert {it}")));
        (order == mismatch.order && blamed.contains(&measured.subject))
            .then(|| of_route.or(of_tokens))
    });
    suspects
        .reduce(|first, next| first.filter(|first| next.is_some_and(|next| next.0 == first.0)))?
}

fn describe(site: Site, whose: &str, breach: Comparison) -> String {
    let (value, bound) = (breach.value, Real(breach.bound));
    let hint = if site.op == Op::Embed {
        " (an embedding is a copy, so other tokens were fed or other rows read)"
    } else {
        ""
    };
    let (factor, percent) = (1.0 + value.0, 100.0 * breach.bound);
    let what = match breach.statistic {
        Statistic::Routing => format!(
            "is from an expert whose logit is {value} below another's, relative to the largest; a tie here is at most {bound}"
        ),
        _ if !value.0.is_finite() => "is not finite".to_owned(),
        Statistic::Error => format!("is off by {value}; the bound here is {bound}{hint}"),
        Statistic::ErrorForYardstick => {
            format!("is off by {value}; rounding can explain {bound} at this token")
        }
        Statistic::Factor => format!(
            "is {factor:.4} times the reference's; rounding can explain {percent:.2}% at this token"
        ),
        Statistic::Bits => {
            format!("has other bits than the reference's, which here must be the same{hint}")
        }
        Statistic::Median => {
            format!("is off by {value} on the median token; the bound for that is {bound}")
        }
        Statistic::SteadyFactor => format!(
            "is on average {factor:.4} times the reference's; rounding can explain {percent:.2}%"
        ),
    };
    format!("{whose} partial {what}")
}

/// The worst ratio of error to bound, for each site and rank.
pub fn error_ratios(evidence: &CaseEvidence) -> Vec<SiteErrors> {
    let mut sites: BTreeMap<Site, Vec<Option<Real>>> = BTreeMap::new();
    for (_, _, measured @ Parity { site, subject, .. }) in measurements(evidence) {
        let ratio = Bounds::at(evidence.setup, *site).ratio(measured);
        let row = sites.entry(*site).or_insert_with(|| vec![None; evidence.roll_call.world]);
        if let Some(cell) = row.get_mut(subject.0) {
            *cell = Some(cell.map_or(ratio, |earlier| earlier.worse(ratio)));
        }
    }
    sites.into_iter().map(|(site, ranks)| SiteErrors { site, ranks }).collect()
}
