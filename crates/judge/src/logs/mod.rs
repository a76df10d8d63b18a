//! The judge for logs, which hold receipts, results and error lines but no tensors.

mod output;
mod prefill;
mod roll_call;

use std::collections::{BTreeMap, BTreeSet};

pub use output::Generation;
use strum::VariantArray;
use tpgate_base::{
    ids::{Rank, TokenId},
    text::{self, word},
    vote::Vote,
};
use tpgate_evidence::{
    Check, DeviceId, Finding, FindingKind, Oracle,
    log::{Flaw, Log, Prefill, Seen, Tally},
};

use crate::verdict::{
    CaseBuilder, CheckResult, Examined, RankInfo, RunInfo, Verdict, VerdictBuilder,
};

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
    kind: FindingKind,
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
    Vec::from_iter((!lines.is_empty()).then(|| Finding::new(kind, blamed, lines.join("\n"))))
}

fn who(ranks: &[Rank]) -> String {
    if ranks.is_empty() { "the engine".to_owned() } else { text::ranks(ranks) }
}

/// A complaint about each statement whose `key` is not the commonest; in a tie, about all.
fn dissent<T, K: Ord>(
    kind: FindingKind,
    all: &[Said<T>],
    key: impl Fn(&T) -> K,
    show: impl Fn(&K) -> String,
) -> Vec<Finding> {
    let vote = Vote::weighted(all.iter().map(|said| (key(said.what), said.seen.count)));
    complaints(kind, all, |what| match (vote.winner(), key(what)) {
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

    let (backend, collective) = ("log".to_owned(), "unknown".to_owned());
    let mut verdict = VerdictBuilder::new(RunInfo {
        world_size: world,
        backend,
        collective,
        ranks: seats(log, world),
    });
    verdict.invalidate(roll_call::whole_log(log, expected));
    verdict.invalidate(runtime(log, world));
    let (alone, mut missing) = (cases.len() == 1, Vec::new());
    for (name, receipts) in cases {
        let mut case = CaseBuilder::new(&name, Check::VARIANTS);
        let ranks =
            Examined::by_rank("receipt", world, receipts.iter().filter_map(|said| said.rank));
        let found = roll_call::case(log, &receipts, world, &mut missing);
        case.check(Check::RollCall, CheckResult::ran(ranks, found));
        prefill::prompt(&receipts, expected, &mut case);
        case.check(Check::Chunks, prefill::chunks(log, &receipts, expected));
        for check in [Check::Weights, Check::Collective, Check::Parity] {
            skip(&mut case, check, "a log holds no tensors");
        }
        match alone {
            true => output::check(log, expected, &mut case),
            false => skip(&mut case, Check::Output, "the log has several cases; pass --case"),
        }
        // An error line belongs to no case, so it has been reported for the whole run above.
        case.check(Check::Runtime, CheckResult::ran(Examined::records("log", log.lines), []));
        verdict.case(case);
    }
    // An error that kept ranks from reporting is the cause. Otherwise the prompt comes first.
    let erred = log.flaws.iter().any(|flawed| flawed.flaw == Flaw::Error);
    let fatal = erred && !missing.is_empty();
    verdict.sort_findings(|finding| match finding.check {
        Check::Runtime if fatal => None,
        Check::Runtime => Some(Check::Parity),
        check => Some(check),
    });
    verdict.missing_ranks(missing);
    let echo = log.echo.as_ref();
    verdict.notes(
        echo.map(|at| format!("{at}: a receipt on stdout or within other text is not counted")),
    );
    verdict.finish()
}

fn skip(case: &mut CaseBuilder, check: Check, why: &str) {
    case.check(check, CheckResult::not_run(why));
}

fn seats(log: &Log, world: usize) -> Vec<RankInfo> {
    let seat = |Said { what: (host, device), rank, .. }: Said<(String, DeviceId)>| {
        let (rank, host, device) =
            (rank?, text::printable(host), text::printable(&device.to_string()).into());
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
            Finding::new(FindingKind::RuntimeError, ranks, message)
        })
    })
}
