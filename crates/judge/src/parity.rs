//! `parity`: each rank's partial is within the bound around the reference, as other ranks see it.

use std::collections::BTreeMap;

use tpgate_base::{
    ids::{Op, Rank, Site},
    text,
};
use tpgate_evidence::{
    Check, Finding, Parity, Real, Window,
    bounds::{Bounds, Breach},
};

use super::{
    Ruling,
    case::{Hearing, Moment},
    vote::TIE,
};
use crate::verdict::Heat;

/// The earliest measurements that are out of bounds: by whom, of whom, and how far.
pub struct Doubt {
    pub moment: Moment,
    charges: Vec<(Rank, Rank, Breach)>,
}

fn breach(hearing: &Hearing, run: usize, measured: &Parity) -> Option<(Moment, Breach)> {
    let breach = Bounds::at(hearing.setup, measured.site).breach(&measured.error)?;
    Some((hearing.moment(run, breach.position, measured.site), breach))
}

/// Every first measurement, with its run and its checker.
fn measurements<'a>(hearing: &'a Hearing) -> impl Iterator<Item = (usize, Rank, &'a Parity)> {
    hearing.runs().flat_map(move |run| {
        hearing.run(run).flat_map(move |(checker, file)| {
            file.windows.iter().flat_map(|window| &window.parity).map(move |it| (run, checker, it))
        })
    })
}

pub fn first_doubt(hearing: &Hearing) -> Option<Doubt> {
    let charges: Vec<_> = measurements(hearing)
        .filter_map(|(run, checker, it)| Some((breach(hearing, run, it)?, checker, it.subject)))
        .collect();
    let moment = charges.iter().map(|((moment, _), ..)| *moment).min()?;
    let earliest = charges.into_iter().filter(|((when, _), ..)| *when == moment);
    Some(Doubt {
        moment,
        charges: earliest.map(|((_, breach), by, of)| (by, of, breach)).collect(),
    })
}

pub fn check(hearing: &Hearing, doubt: Option<&Doubt>) -> Ruling {
    let world = hearing.roll.world;
    let lacking = || {
        gaps(hearing, |windows, site, rows| {
            let mut covered = vec![false; world];
            for (checker, window) in windows {
                let whole =
                    window.parity.iter().filter(|it| it.site == site && it.error.rows == rows);
                // No rank vouches for itself, unless it is alone.
                let vouched = whole.filter(|it| it.subject != *checker || world == 1);
                vouched.for_each(|it| {
                    covered.get_mut(it.subject.0).into_iter().for_each(|seen| *seen = true)
                });
            }
            Rank::all(world).filter(|rank| !covered[rank.0]).collect()
        })
    };
    let findings = doubt.and_then(|doubt| resolve(hearing, doubt)).into_iter().collect();
    Ruling::or(findings, hearing.skips(Check::Parity).or_else(lacking))
}

/// Checks that every rank's windows cover every token of every run, and asks `uncovered` for the
/// ranks that a window's measurements leave out at a site with so many rows.
pub fn gaps(
    hearing: &Hearing,
    uncovered: impl Fn(&[(Rank, &Window)], Site, usize) -> Vec<Rank>,
) -> Option<Ruling> {
    const WHAT: &str = "measurements for some of the tokens";
    let schedule = hearing.record.schedule();
    (0..hearing.record.settings.runs.max(1)).find_map(|run| {
        let whole: Vec<_> = hearing
            .run(run)
            .filter(|(_, file)| {
                let end = file.windows.iter().try_fold(0, |next, it| {
                    (it.positions.start == next).then_some(it.positions.end)
                });
                end.is_some()
                    && end
                        == file
                            .output
                            .map(|output| schedule.prompt + output.picks.len().saturating_sub(1))
            })
            .collect();
        let owes = |rank: &Rank| whole.binary_search_by_key(rank, |(rank, _)| *rank).is_err();
        Ruling::lacking(Rank::all(hearing.roll.world).filter(owes), WHAT).or_else(|| {
            whole.first()?.1.windows.iter().enumerate().find_map(|(index, first)| {
                let alike = whole
                    .iter()
                    .filter_map(|(rank, file)| Some((*rank, *file.windows.get(index)?)));
                let windows: Vec<_> =
                    alike.filter(|(_, it)| it.positions == first.positions).collect();
                let sites = hearing
                    .setup
                    .sites
                    .iter()
                    .map(|&site| (site, schedule.at(site, first.positions.clone()).len()));
                sites
                    .filter(|&(_, rows)| rows > 0)
                    .find_map(|(site, rows)| Ruling::lacking(uncovered(&windows, site, rows), WHAT))
            })
        })
    })
}

/// Every rank reviews a doubted site, because the checker may be the faulty one.
fn resolve(hearing: &Hearing, doubt: &Doubt) -> Option<Finding> {
    let (run, _, site) = doubt.moment;
    let reviews: Vec<_> =
        hearing.run(run).filter_map(|(by, file)| Some((by, file.review?))).collect();
    let reviews = reviews
        .iter()
        .filter(|(_, review)| review.parity.first().is_some_and(|it| it.site == site));
    let mut accusers: BTreeMap<Rank, Vec<(Rank, Breach)>> = BTreeMap::new();
    for (by, review) in reviews.clone() {
        for measured in &review.parity {
            if let Some((_, breach)) =
                breach(hearing, run, measured).filter(|(when, _)| *when <= doubt.moment)
            {
                accusers.entry(measured.subject).or_default().push((*by, breach));
            }
        }
    }
    let voters = reviews.count();
    if voters == 0 {
        doubt
            .charges
            .iter()
            .for_each(|&(by, of, breach)| accusers.entry(of).or_default().push((by, breach)));
    }
    let with = |wanted: fn(usize, usize) -> bool| -> Vec<_> {
        accusers.iter().filter(|(_, by)| wanted(2 * by.len(), voters)).collect()
    };
    let (guilty, tied) =
        (with(|twice, voters| twice > voters), with(|twice, voters| twice == voters));
    let (checker, subject, first) = *doubt.charges.first()?;
    let (mut ranks, breach, what): (Vec<Rank>, _, _) = if let Some((_, by)) = guilty.first() {
        let ranks: Vec<Rank> = guilty.iter().map(|(rank, _)| **rank).collect();
        let within: Vec<Rank> =
            Rank::all(hearing.roll.world).filter(|rank| !accusers.contains_key(rank)).collect();
        let rest = if within.is_empty() {
            String::new()
        } else {
            format!("; within it: {}", text::ranks(&within))
        };
        (ranks, by[0].1, format!("{}{rest}", evidence(site, "its", by[0].1)))
    } else if let Some((_, by)) = tied.first() {
        let sides = tied.iter().flat_map(|(rank, by)| by.iter().map(|(by, _)| *by).chain([**rank]));
        (sides.collect(), by[0].1, format!("{}{TIE}", evidence(site, "one side's", by[0].1)))
    } else {
        let charge = evidence(site, &format!("rank {subject}'s"), first);
        let what = format!(
            "as a checker, rank {checker} found that {charge}\nthe other ranks did not, so its own reference is at fault"
        );
        (doubt.charges.iter().map(|(by, ..)| *by).collect(), first, what)
    };
    ranks.sort();
    ranks.dedup();
    let what = format!("is wrong at {}\n{what}", hearing.place(site, breach.position));
    Some(hearing.pin(hearing.blame(Check::Parity, &ranks, &what)?, site, breach.position))
}

fn evidence(site: Site, whose: &str, breach: Breach) -> String {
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

pub fn heat(hearing: &Hearing) -> Vec<Heat> {
    let mut sites: BTreeMap<Site, Vec<Option<Real>>> = BTreeMap::new();
    for (_, _, Parity { site, subject, error }) in measurements(hearing) {
        let ratio = Bounds::at(hearing.setup, *site).ratio(error);
        let row = sites.entry(*site).or_insert_with(|| vec![None; hearing.roll.world]);
        if let Some(cell) = row.get_mut(subject.0) {
            *cell = Some(cell.map_or(ratio, |earlier| earlier.worse(ratio)));
        }
    }
    sites.into_iter().map(|(site, ranks)| Heat { site, ranks }).collect()
}
