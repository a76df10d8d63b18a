//! `parity`: each rank's partial is within the bound around the reference, as other ranks see it.

use std::collections::BTreeMap;

use tpgate_base::{
    ids::{Op, Rank, Site},
    text,
    vote::TIE,
};
use tpgate_evidence::{
    Check, Finding, FindingKind, Parity, Real, Window,
    bounds::{Bounds, Breach},
    rank_log::RunLog,
};

use super::case::{CaseEvidence, Moment};
use crate::verdict::{CheckResult, Examined, SiteErrors};

/// The earliest measurements that are out of bounds: by whom, of whom, and how far.
pub struct Mismatch {
    pub moment: Moment,
    charges: Vec<(Rank, Rank, Breach)>,
}

fn breach(evidence: &CaseEvidence, run: usize, measured: &Parity) -> Option<(Moment, Breach)> {
    let breach = Bounds::at(evidence.setup, measured.site).breach(&measured.error)?;
    Some((evidence.moment(run, breach.position, measured.site), breach))
}

/// Every first measurement, with its run and its checker.
fn measurements<'a>(evidence: &'a CaseEvidence) -> impl Iterator<Item = (usize, Rank, &'a Parity)> {
    evidence.runs().flat_map(move |run| {
        evidence.run(run).flat_map(move |(checker, file)| {
            file.windows.iter().flat_map(|window| &window.parity).map(move |it| (run, checker, it))
        })
    })
}

pub fn first_mismatch(evidence: &CaseEvidence) -> Option<Mismatch> {
    let charges: Vec<_> = measurements(evidence)
        .filter_map(|(run, checker, it)| Some((breach(evidence, run, it)?, checker, it.subject)))
        .collect();
    let moment = charges.iter().map(|((moment, _), ..)| *moment).min()?;
    let earliest = charges.into_iter().filter(|((when, _), ..)| *when == moment);
    Some(Mismatch {
        moment,
        charges: earliest.map(|((_, breach), by, of)| (by, of, breach)).collect(),
    })
}

pub fn check(evidence: &CaseEvidence, mismatch: Option<&Mismatch>) -> CheckResult {
    let world = evidence.roll.world;
    let measured = coverage(evidence, |windows, site, rows| {
        let all =
            windows.iter().flat_map(|(by, window)| window.parity.iter().map(move |it| (*by, it)));
        let whole = all.filter(|(_, it)| it.site == site && it.error.rows == rows);
        // No rank vouches for itself, unless it is alone.
        whole.filter(|(by, it)| it.subject != *by || world == 1).map(|(_, it)| it.subject).collect()
    });
    CheckResult::ran(measured, mismatch.and_then(|mismatch| resolve(evidence, mismatch)))
        .unless_skipped(evidence.skips(Check::Parity))
}

/// Examines whether every rank's windows cover every token of every run, and whether each window
/// has a measurement of every rank at every site. `measured` gives the ranks that the windows
/// measure at one site, given the number of rows that the site must have.
pub fn coverage(
    evidence: &CaseEvidence,
    measured: impl Fn(&[(Rank, &Window)], Site, usize) -> Vec<Rank>,
) -> Examined {
    const WHAT: &str = "measurements for some of the tokens";
    let (schedule, world) = (evidence.record.schedule(), evidence.roll.world);
    let is_gapless = |run: &RunLog| {
        let mut positions = run.windows.iter().map(|window| &window.positions);
        let end = positions.try_fold(0, |next, it| (it.start == next).then_some(it.end));
        run.output.is_some_and(|it| end == Some(schedule.prompt + it.picks.len().saturating_sub(1)))
    };
    let of_run = |run| {
        let gapless: Vec<_> = evidence.run(run).filter(|(_, run)| is_gapless(run)).collect();
        let of_window = |(index, first): (usize, &&Window)| {
            let each =
                gapless.iter().filter_map(|(rank, run)| Some((*rank, *run.windows.get(index)?)));
            let windows: Vec<_> = each.filter(|(_, it)| it.positions == first.positions).collect();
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

/// Every rank reviews a doubted site, because the checker may be the faulty one.
fn resolve(evidence: &CaseEvidence, mismatch: &Mismatch) -> Option<Finding> {
    let (run, _, site) = mismatch.moment;
    let rechecks: Vec<_> =
        evidence.run(run).filter_map(|(by, file)| Some((by, file.recheck?))).collect();
    let rechecks = rechecks
        .iter()
        .filter(|(_, recheck)| recheck.parity.first().is_some_and(|it| it.site == site));
    let mut accusers: BTreeMap<Rank, Vec<(Rank, Breach)>> = BTreeMap::new();
    for (by, recheck) in rechecks.clone() {
        for measured in &recheck.parity {
            if let Some((_, breach)) =
                breach(evidence, run, measured).filter(|(when, _)| *when <= mismatch.moment)
            {
                accusers.entry(measured.subject).or_default().push((*by, breach));
            }
        }
    }
    let voters = rechecks.count();
    if voters == 0 {
        mismatch
            .charges
            .iter()
            .for_each(|&(by, of, breach)| accusers.entry(of).or_default().push((by, breach)));
    }
    let with = |wanted: fn(usize, usize) -> bool| -> Vec<_> {
        accusers.iter().filter(|(_, by)| wanted(2 * by.len(), voters)).collect()
    };
    let (guilty, tied) =
        (with(|twice, voters| twice > voters), with(|twice, voters| twice == voters));
    let (checker, subject, first) = *mismatch.charges.first()?;
    let (mut ranks, breach, what): (Vec<Rank>, _, _) = if let Some((_, by)) = guilty.first() {
        let ranks: Vec<Rank> = guilty.iter().map(|(rank, _)| **rank).collect();
        let within: Vec<Rank> =
            Rank::all(evidence.roll.world).filter(|rank| !accusers.contains_key(rank)).collect();
        let rest = if within.is_empty() {
            String::new()
        } else {
            format!("; within it: {}", text::ranks(&within))
        };
        (ranks, by[0].1, format!("{}{rest}", describe(site, "its", by[0].1)))
    } else if let Some((_, by)) = tied.first() {
        let sides = tied.iter().flat_map(|(rank, by)| by.iter().map(|(by, _)| *by).chain([**rank]));
        (sides.collect(), by[0].1, format!("{}{TIE}", describe(site, "one side's", by[0].1)))
    } else {
        let charge = describe(site, &format!("rank {subject}'s"), first);
        let what = format!(
            "as a checker, rank {checker} found that {charge}\nthe other ranks did not, so its own reference is at fault"
        );
        (mismatch.charges.iter().map(|(by, ..)| *by).collect(), first, what)
    };
    ranks.sort();
    ranks.dedup();
    let what = format!("is wrong at {}\n{what}", evidence.place(site, breach.position));
    Some(evidence.pin(
        evidence.blame(FindingKind::WrongPartial, &ranks, &what)?,
        site,
        breach.position,
    ))
}

fn describe(site: Site, whose: &str, breach: Breach) -> String {
    let (error, bound) = (breach.error, Real(breach.bound));
    let hint = if site.op == Op::Embed {
        " (an embedding is a copy, so other tokens were fed or other rows read)"
    } else {
        ""
    };
    match breach.of_median {
        _ if !error.0.is_finite() => format!("{whose} partial is not finite"),
        true => format!(
            "{whose} partial is off by {error} on the median token; the bound for that is {bound}"
        ),
        false => format!("{whose} partial is off by {error}; the bound here is {bound}{hint}"),
    }
}

pub fn heat(evidence: &CaseEvidence) -> Vec<SiteErrors> {
    let mut sites: BTreeMap<Site, Vec<Option<Real>>> = BTreeMap::new();
    for (_, _, Parity { site, subject, error }) in measurements(evidence) {
        let ratio = Bounds::at(evidence.setup, *site).ratio(error);
        let row = sites.entry(*site).or_insert_with(|| vec![None; evidence.roll.world]);
        if let Some(cell) = row.get_mut(subject.0) {
            *cell = Some(cell.map_or(ratio, |earlier| earlier.worse(ratio)));
        }
    }
    sites.into_iter().map(|(site, ranks)| SiteErrors { site, ranks }).collect()
}
