//! Judges another engine's logs, which hold receipts, results and error lines but no tensors.

mod answer;
mod output;
mod prefill;
mod roll_call;
mod runtime;

use std::collections::{BTreeMap, BTreeSet};

pub use answer::{Decoded, Generation, ids_to_decode};
use strum::VariantArray;
use tpgate_base::{
    ids::{Rank, TokenId},
    text::{self, word},
    vote::Vote,
};
use tpgate_evidence::{Check, DeviceId, Finding, FindingKind, Oracle};
use tpgate_logs::log::{Log, Occurrences, Prefill, ProblemKind, ValueCounts};

use crate::verdict::{
    CaseBuilder, CheckResult, Examined, RankInfo, RunInfo, Verdict, VerdictBuilder,
};

/// What the logs ought to show.
#[derive(Default)]
pub struct Expected {
    pub world: usize,
    /// The only case to judge. Receipts that name no case are assumed to belong to it.
    pub case: Option<String>,
    pub oracle: Oracle,
    /// The prompt as the checkpoint's tokenizer and template give it.
    pub prompt: Option<Vec<TokenId>>,
    /// That tokenizer's count of the prompt without template or special tokens.
    pub bare_prompt_tokens: Option<usize>,
    /// The most receipts that a rank may have.
    pub max_receipts: Option<usize>,
    /// The case's `max_sequence_length`, which the logged size of the KV cache must match.
    pub capacity: Option<usize>,
    pub generation: Option<Generation>,
    pub share_gpu: bool,
    pub prefill_only: bool,
    /// What the tokenizer makes of each of [`ids_to_decode`]. It is empty without a tokenizer.
    pub decoded: BTreeMap<Vec<TokenId>, Decoded>,
    /// The job's exit code, if the user gave it.
    pub exit_code: Option<i32>,
    /// What the verdict should say about where these expectations came from.
    pub notes: Vec<String>,
}

/// One distinct value that one rank logged.
struct Reported<'a, T> {
    value: &'a T,
    rank: Option<Rank>,
    occurrences: &'a Occurrences,
}

type Receipts<'a> = [Reported<'a, Prefill>];

fn reported_values<T>(
    counts: &ValueCounts<T>,
    world: usize,
) -> impl Iterator<Item = Reported<'_, T>> {
    let only_rank = (world == 1).then_some(Rank(0));
    counts.entries.iter().flat_map(move |(value, ranks)| {
        ranks.iter().map(move |(rank, occurrences)| Reported {
            value,
            rank: rank.or(only_rank),
            occurrences,
        })
    })
}

/// Applies `describe` to each value to learn what is wrong with it. It returns at most one finding,
/// which has a line for each distinct fault and blames all the ranks that have one.
fn grouped_finding<T>(
    kind: FindingKind,
    all: &[Reported<T>],
    describe: impl Fn(&T) -> Option<String>,
) -> Option<Finding> {
    const MAX_LINES: usize = 8;
    let mut groups = BTreeMap::<String, Vec<&Reported<T>>>::new();
    for report in all {
        if let Some(fault) = describe(report.value) {
            groups.entry(fault).or_default().push(report);
        }
    }
    let ranks = |group: &[&Reported<T>]| -> Vec<Rank> {
        BTreeSet::from_iter(group.iter().filter_map(|report| report.rank)).into_iter().collect()
    };
    let line = |(fault, group): (&String, &Vec<&Reported<T>>)| {
        format!("{} {fault} ({})", who(&ranks(group)), group[0].occurrences.first)
    };
    let mut lines: Vec<String> = groups.iter().take(MAX_LINES).map(line).collect();
    lines.extend(
        (groups.len() > MAX_LINES).then(|| format!("and {} more", groups.len() - MAX_LINES)),
    );
    let blamed = groups.values().flat_map(|group| ranks(group));
    (!lines.is_empty()).then(|| Finding::new(kind, blamed, lines.join("\n")))
}

/// How many lines each rank wrote.
fn lines_by_rank<T>(all: &[Reported<T>]) -> BTreeMap<Option<Rank>, usize> {
    let mut counts = BTreeMap::new();
    for report in all {
        *counts.entry(report.rank).or_default() += report.occurrences.count;
    }
    counts
}

fn who(ranks: &[Rank]) -> String {
    if ranks.is_empty() { "the engine".to_owned() } else { text::ranks(ranks) }
}

/// Blames the ranks whose `key` differs from the most common one. In a tie, it blames them all.
fn minority_finding<T, K: Ord>(
    kind: FindingKind,
    all: &[Reported<T>],
    key: impl Fn(&T) -> K,
    show: impl Fn(&K) -> String,
) -> Option<Finding> {
    let vote =
        Vote::weighted(all.iter().map(|report| (key(report.value), report.occurrences.count)));
    grouped_finding(kind, all, |value| match (vote.winner(), key(value)) {
        (Some(usual), actual) if *usual == actual => None,
        (Some(usual), actual) => {
            Some(format!("had {}, where most had {}", show(&actual), show(usual)))
        }
        (None, actual) => Some(format!("had {}; they differ, with no majority", show(&actual))),
    })
}

pub fn judge(log: &Log, expected: &Expected) -> Verdict {
    let world = expected.world;
    let mut cases = BTreeMap::<String, Vec<Reported<Prefill>>>::new();
    let unnamed = expected.case.as_deref().unwrap_or("prompt");
    for report in reported_values(&log.receipts, world) {
        let name = match (&report.value.tpgate, &expected.case) {
            (Some(fields), Some(case)) if fields.case != word(case) => continue,
            (Some(fields), None) => &text::printable(&fields.case),
            _ => unnamed,
        };
        cases.entry(name.to_owned()).or_default().push(report);
    }
    if cases.is_empty() {
        cases.insert(unnamed.to_owned(), Vec::new());
    }

    let (backend, collective) = ("log".to_owned(), "unknown".to_owned());
    let run = RunInfo { world_size: world, backend, collective, ranks: rank_infos(log, world) };
    let mut verdict = VerdictBuilder::new(run);
    verdict.invalidate(roll_call::whole_log(log, expected));
    verdict.invalidate(runtime::findings(log, expected));
    let (single_case, mut missing) = (cases.len() == 1, Vec::new());
    for (name, receipts) in cases {
        let mut case = CaseBuilder::new(&name, Check::VARIANTS);
        let ranks =
            Examined::by_rank("receipt", world, receipts.iter().filter_map(|report| report.rank));
        let found = roll_call::case(log, &receipts, world, &mut missing);
        case.check(Check::RollCall, CheckResult::ran(ranks, found));
        prefill::prompt(log, &receipts, expected, &mut case);
        prefill::chunks(log, &receipts, expected, &mut case);
        for check in [Check::Weights, Check::Collective, Check::Parity] {
            skip(&mut case, check, "a log holds no tensors");
        }
        match single_case {
            true => output::check(log, &receipts, expected, &mut case),
            false => skip(&mut case, Check::Output, "the log has several cases; pass --case"),
        }
        // An error line belongs to no case, so it has been reported for the whole run above.
        case.check(Check::Runtime, CheckResult::ran(Examined::records("log", log.lines), []));
        verdict.case(case);
    }
    // If an error kept ranks from reporting, it is the cause and goes first. Otherwise it goes
    // after the findings of `roll_call`, `prompt` and `chunks`.
    let has_error = log
        .problems
        .iter()
        .any(|it| it.kind == ProblemKind::Error && !runtime::is_excused(it, expected));
    let fatal = has_error && !missing.is_empty();
    verdict.sort_findings(|finding| match finding.check {
        Check::Runtime if fatal => None,
        Check::Runtime => Some(Check::Parity),
        check => Some(check),
    });
    verdict.missing_ranks(missing);
    verdict.notes(expected.notes.iter().cloned().chain(runtime::notes(log, expected)));
    if let Some(at) = &log.quoted_receipt {
        verdict.notes([format!("{at}: a receipt on stdout or within other text is not counted")]);
    }
    verdict.finish()
}

fn skip(case: &mut CaseBuilder, check: Check, why: &str) {
    case.check(check, CheckResult::not_run(why));
}

fn rank_infos(log: &Log, world: usize) -> Vec<RankInfo> {
    let info = |Reported { value: (host, device), rank, .. }: Reported<(String, DeviceId)>| {
        let (rank, host, device) =
            (rank?, text::printable(host), text::printable(&device.to_string()).into());
        (rank.0 < world).then(|| (rank, RankInfo { rank, host, device, ..RankInfo::default() }))
    };
    BTreeMap::from_iter(reported_values(&log.devices, world).filter_map(info))
        .into_values()
        .collect()
}
