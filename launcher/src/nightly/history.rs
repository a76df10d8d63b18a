//! Reads earlier nights, reports what has changed since them, and deletes their old run folders.

use std::{
    collections::BTreeMap,
    fs,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result};
use tpgate_base::{text, vote::median};
use tpgate_judge::verdict::{Outcome, Trend, TrendPoint};

use super::night::{self, Entry, Night, Score};

/// A night's folder, and the `night.json` in it.
type StoredNight = (PathBuf, Night);

/// How many earlier passes a case's error and time are compared with.
const RECENT_PASSES: usize = 7;
const TREND_NIGHTS: usize = 30;

/// Reads the earlier nights, oldest first. A night that cannot be read is skipped with a warning,
/// so that it cannot stop this one.
pub fn read(root: &Path) -> Vec<StoredNight> {
    let folders = fs::read_dir(root).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut nights = Vec::new();
    for folder in folders.filter(|folder| folder.join(night::FILE).exists()) {
        match Night::read(&folder) {
            Ok(night) => nights.push((folder, night)),
            Err(error) => text::print_error(&text::printable(&format!(
                "warning: left out of the comparison: {error:#}"
            ))),
        }
    }
    nights.sort_by(|(_, a), (_, b)| a.started.cmp(&b.started));
    nights
}

/// Describes how a case's result differs from its earlier results. `before` is newest first, and
/// has only the nights in which the case ran.
fn change(now: &Score, before: &[&Score], tracked: bool) -> Vec<String> {
    let passes =
        || before.iter().filter(|score| score.verdict == Outcome::Pass).take(RECENT_PASSES);
    let error = |score: &Score| score.error_over_bound.map(|ratio| f64::from(ratio.0));
    let time = |score: &Score| score.timing.prefill_ms + score.timing.decode_ms;
    let mut changes = Vec::new();
    match (before.first().map(|last| last.verdict), now.verdict) {
        (Some(Outcome::Pass), Outcome::Fail) => return vec!["new failure".to_owned()],
        (Some(Outcome::Fail), Outcome::Pass) => changes.push("fixed".to_owned()),
        (_, Outcome::Pass) => {}
        _ => return changes,
    }
    let errors = error(now).zip(median(passes().filter_map(|score| error(score))));
    if let Some((now, usual)) = errors.filter(|&(now, usual)| now > 2.0 * usual + 0.1) {
        changes.push(format!("drifting error, at {now:.2} of its bound where {usual:.2} is usual"));
    }
    let usual = median(passes().map(|score| time(score)));
    if let Some(usual) = usual.filter(|usual| tracked && time(now) > 1.25 * usual + 50.0) {
        changes.push(format!("slower, at {:.0} ms where {usual:.0} ms is usual", time(now)));
    }
    changes
}

/// Each case's results in the nights in which it ran, the oldest first.
pub type History<'a> = BTreeMap<String, Vec<(&'a Night, &'a Entry, &'a Score)>>;

pub fn by_case<'a>(nights: impl Iterator<Item = &'a Night>) -> History<'a> {
    let mut cases = History::new();
    for night in nights {
        for (job, score) in night.scores().filter(|(_, score)| score.verdict != Outcome::NotRun) {
            cases.entry(job.key(&score.name)).or_default().push((night, job, score));
        }
    }
    cases
}

/// `earlier` has the nights on the same back end.
pub fn changes(night: &Night, earlier: &History) -> Vec<String> {
    let mut changes = Vec::new();
    for (job, now) in night.scores() {
        let key = job.key(&now.name);
        let before = Vec::from_iter(earlier.get(&key).into_iter().flatten().rev().map(|it| it.2));
        let found = change(now, &before, job.tracked);
        changes.extend(found.iter().map(|what| format!("{key}: {what}")));
    }
    changes
}

/// The latest results of each of the night's cases, with those that failed in it first. `history`
/// includes the night itself.
pub fn trends(night: &Night, history: &History) -> Vec<Trend> {
    let point = |(night, _, score): &(&Night, &Entry, &Score)| TrendPoint {
        started: night.started.clone(),
        verdict: score.verdict,
        error_over_bound: score.error_over_bound,
        milliseconds: score.timing.prefill_ms + score.timing.decode_ms,
    };
    let mut scores = Vec::from_iter(night.scores());
    scores.sort_by_key(|(_, score)| score.verdict != Outcome::Fail);
    let trend = |case: String| {
        let all = history.get(&case)?;
        let nights = all[all.len().saturating_sub(TREND_NIGHTS)..].iter().map(point).collect();
        Some(Trend { case, nights })
    };
    scores.into_iter().map(|(job, score)| job.key(&score.name)).filter_map(trend).collect()
}

/// Deletes the run folders that these nights made, and nothing else.
pub fn prune<'a>(nights: impl Iterator<Item = &'a StoredNight>) -> Result<()> {
    for (folder, night) in nights {
        let inside = |name: &&String| {
            matches!(Path::new(name).components().collect::<Vec<_>>()[..], [Component::Normal(_)])
        };
        let names = night.jobs.iter().flat_map(|job| &job.runs).filter(inside);
        for run in names.map(|name| folder.join(name)).filter(|run| run.exists()) {
            fs::remove_dir_all(&run)
                .with_context(|| format!("{}: cannot remove it", run.display()))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use tpgate_evidence::{Real, Timing};

    use super::*;

    fn score(verdict: Outcome, error: f32, prefill_ms: f64) -> Score {
        let timing = Timing { prefill_ms, ..Timing::default() };
        Score { verdict, error_over_bound: Some(Real(error)), timing, ..Score::default() }
    }

    #[test]
    fn a_night_is_compared_with_the_usual_and_not_with_one_odd_night() {
        let (usual, odd) = (score(Outcome::Pass, 0.1, 1000.0), score(Outcome::Pass, 0.9, 9000.0));
        let since = |now: Score, tracked| change(&now, &[&odd, &usual, &usual], tracked).join("|");
        assert_eq!(since(score(Outcome::Pass, 0.2, 1200.0), true), "");
        assert_eq!(since(score(Outcome::Fail, 2.0, 1000.0), true), "new failure");
        assert!(since(score(Outcome::Pass, 0.5, 1000.0), true).starts_with("drifting error"));
        assert!(since(score(Outcome::Pass, 0.1, 1400.0), true).starts_with("slower"));
        assert_eq!(since(score(Outcome::Pass, 0.1, 1400.0), false), "");
        assert_eq!(change(&usual, &[&score(Outcome::Fail, 2.0, 0.0)], true), ["fixed"]);
    }
}
