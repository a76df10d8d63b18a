//! The judge for logs, which hold receipts, results and error lines but no tensors.

mod output;
mod prefill;
mod roll_call;

use std::collections::{BTreeMap, BTreeSet};

pub use output::Generation;
use tpgate_base::{
    ids::{Rank, TokenId},
    text::{self, word},
};
use tpgate_evidence::{
    Check, Finding, Oracle,
    log::{Flaw, Log, Prefill, Seen, Tally},
};

use crate::verdict::{CaseVerdict, NotRun, Outcome, RankInfo, Verdict};

/// What the logs ought to show.
#[derive(Default)]
pub struct Expected {
    pub world: usize,
    /// Judge only this case. Receipts that name no case are taken to be its.
    pub case: Option<String>,
    pub oracle: Oracle,
    /// The prompt as the checkpoint's tokenizer and template give it.
    pub prompt: Option<Vec<TokenId>>,
    /// `max_sequence_length`, which a logged cache must match.
    pub capacity: Option<usize>,
    pub generation: Option<Generation>,
    pub share_gpu: bool,
    pub prefill_only: bool,
}

/// One thing that one rank said.
struct Said<'a, T> {
    what: &'a T,
    rank: Option<Rank>,
    seen: &'a Seen,
}

type Receipts<'a> = [Said<'a, Prefill>];

fn statements<T>(tally: &Tally<T>, world: usize) -> impl Iterator<Item = Said<'_, T>> {
    let alone = (world == 1).then_some(Rank(0));
    tally.entries.iter().flat_map(move |(what, ranks)| {
        ranks.iter().map(move |(rank, seen)| Said { what, rank: rank.or(alone), seen })
    })
}

/// One finding for all the ranks of which `complaint` says the same.
fn complaints<T>(
    check: Check,
    all: &[Said<T>],
    complaint: impl Fn(&T) -> Option<String>,
) -> Vec<Finding> {
    const MOST: usize = 8;
    let mut groups = BTreeMap::<String, Vec<&Said<T>>>::new();
    for said in all {
        if let Some(complaint) = complaint(said.what) {
            groups.entry(complaint).or_default().push(said);
        }
    }
    let ranks = |group: &[&Said<T>]| -> Vec<Rank> {
        BTreeSet::from_iter(group.iter().filter_map(|said| said.rank)).into_iter().collect()
    };
    let line = |(complaint, group): (&String, &Vec<&Said<T>>)| {
        format!("{} {complaint} ({})", who(&ranks(group)), group[0].seen.first)
    };
    let mut lines: Vec<String> = groups.iter().take(MOST).map(line).collect();
    lines.extend((groups.len() > MOST).then(|| format!("and {} more", groups.len() - MOST)));
    let blamed = groups.values().flat_map(|group| ranks(group));
    Vec::from_iter((!lines.is_empty()).then(|| Finding::new(check, blamed, lines.join("\n"))))
}

fn who(ranks: &[Rank]) -> String {
    if ranks.is_empty() { "the engine".to_owned() } else { text::ranks(ranks) }
}

/// The value that more of the votes have than any other. `None` for a tie.
fn commonest<K: Ord>(votes: impl IntoIterator<Item = (K, usize)>) -> Option<K> {
    let mut counts = BTreeMap::<K, usize>::new();
    for (key, weight) in votes {
        *counts.entry(key).or_default() += weight;
    }
    let most = counts.values().copied().max()?;
    counts.retain(|_, count| *count == most);
    counts.pop_first().filter(|_| counts.is_empty()).map(|(key, _)| key)
}

/// A complaint about each statement whose `key` is not the commonest; in a tie, about all.
fn dissent<T, K: Ord>(
    check: Check,
    all: &[Said<T>],
    key: impl Fn(&T) -> K,
    show: impl Fn(&K) -> String,
) -> Vec<Finding> {
    let usual = commonest(all.iter().map(|said| (key(said.what), said.seen.count)));
    complaints(check, all, |what| match (&usual, key(what)) {
        (Some(usual), own) if *usual == own => None,
        (Some(usual), own) => Some(format!("had {}, where most had {}", show(&own), show(usual))),
        (None, own) => Some(format!("had {}; they differ, with no majority", show(&own))),
    })
}

pub fn judge(log: &Log, expected: &Expected) -> Verdict {
    let world = expected.world;
    let mut cases = BTreeMap::<String, Vec<Said<Prefill>>>::new();
    let unnamed = expected.case.as_deref().unwrap_or("prompt");
    for said in statements(&log.receipts, world) {
        let name = match (&said.what.own, &expected.case) {
            (Some(own), Some(case)) if own.case != word(case) => continue,
            (Some(own), None) => &text::printable(&own.case),
            _ => unnamed,
        };
        cases.entry(name.to_owned()).or_default().push(said);
    }
    if cases.is_empty() {
        cases.insert(unnamed.to_owned(), Vec::new());
    }

    let mut verdict = Verdict {
        world_size: world,
        backend: "log".to_owned(),
        collective: "unknown".to_owned(),
        ranks: seats(log, world),
        findings: roll_call::whole_log(log, expected),
        ..Verdict::default()
    };
    let alone = cases.len() == 1;
    for (name, receipts) in cases {
        let mut case = CaseVerdict { name, ..CaseVerdict::default() };
        let mut found = roll_call::case(log, &receipts, world, &mut verdict.missing_ranks);
        case.checks_run.push(Check::RollCall);
        found.extend(prefill::prompt(&receipts, expected, &mut case));
        found.extend(prefill::chunks(log, &receipts, expected, &mut case));
        for check in [Check::Weights, Check::Collective, Check::Parity] {
            skip(&mut case, check, "a log holds no tensors");
        }
        match alone {
            true => found.extend(output::check(log, expected, &mut case)),
            false => skip(&mut case, Check::Output, "the log has several cases; pass --case"),
        }
        case.checks_run.push(Check::Runtime);
        found.iter_mut().for_each(|finding| finding.case = Some(case.name.clone()));
        verdict.findings.extend(found);
        verdict.cases.push(case);
    }
    verdict.missing_ranks.sort();
    verdict.missing_ranks.dedup();
    verdict.findings.extend(runtime(log, world));
    // An error that kept ranks from reporting is the cause. Otherwise the prompt comes first.
    let erred = log.flaws.iter().any(|flawed| flawed.flaw == Flaw::Error);
    let fatal = erred && !verdict.missing_ranks.is_empty();
    verdict.findings.sort_by_key(|finding| match finding.check {
        Check::Runtime if fatal => None,
        Check::Runtime => Some(Check::Parity),
        check => Some(check),
    });
    for case in &mut verdict.cases {
        let clear =
            |finding: &Finding| finding.case.as_ref().is_some_and(|name| *name != case.name);
        case.verdict =
            if verdict.findings.iter().all(clear) { Outcome::Pass } else { Outcome::Fail };
    }
    let echo = log.echo.as_ref();
    verdict.notes.extend(
        echo.map(|at| format!("{at}: a receipt on stdout or within other text is not counted")),
    );
    verdict.conclude()
}

fn skip(case: &mut CaseVerdict, check: Check, why: &str) {
    case.checks_not_run.push(NotRun { check, why: why.to_owned() });
}

fn seats(log: &Log, world: usize) -> Vec<RankInfo> {
    let seat = |Said { what: (host, device), rank, .. }: Said<(String, String)>| {
        let (rank, host, device) = (rank?, text::printable(host), text::printable(device));
        (rank.0 < world).then(|| (rank, RankInfo { rank, host, device, ..RankInfo::default() }))
    };
    BTreeMap::from_iter(statements(&log.seats, world).filter_map(seat)).into_values().collect()
}

/// Errors before deaths, and each in the order of the log: the first is the likeliest cause.
fn runtime(log: &Log, world: usize) -> impl Iterator<Item = Finding> {
    [Flaw::Error, Flaw::Death].into_iter().flat_map(move |flaw| {
        log.flaws.iter().filter(move |flawed| flawed.flaw == flaw).take(8).map(move |flawed| {
            let ranks = Vec::from_iter(flawed.rank.or((world == 1).then_some(Rank(0))));
            let message =
                format!("{} reported an error ({})\n{}", who(&ranks), flawed.at, flawed.text);
            Finding::new(Check::Runtime, ranks, message)
        })
    })
}
