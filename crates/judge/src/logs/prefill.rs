//! The `prompt` and `chunks` checks for logs. Every rank feeds the whole prompt, so each receipt is
//! checked alone, and the counts of different ranks are never added up.

use std::collections::{BTreeMap, BTreeSet};

use tpgate_base::{
    digest::Digest,
    ids::{Rank, TokenId},
    text::ranks,
    vote::Vote,
};
use tpgate_evidence::{Check, Finding, FindingKind};
use tpgate_logs::log::{Log, Prefill};

use super::{
    Expected, Receipts, Reported, grouped_finding, lines_by_rank, minority_finding,
    reported_values, skip, who,
};
use crate::{
    oracles::bare_prompt_miss,
    verdict::{CaseBuilder, CheckResult, Examined},
};

pub fn prompt(log: &Log, receipts: &Receipts, expected: &Expected, case: &mut CaseBuilder) {
    if receipts.is_empty() {
        return skip(case, Check::Prompt, "there is no receipt");
    }
    let tokenised = expected.prompt.as_deref().map(|ids| ("the checkpoint's tokenizer", ids));
    let known: Vec<(&str, &[TokenId])> = expected.oracle.prompts().chain(tokenised).collect();
    let counts =
        || expected.oracle.prompt_tokens.into_iter().chain(known.iter().map(|(_, ids)| ids.len()));
    let digests: Vec<_> =
        known.iter().map(|(source, ids)| (source, Digest::of_tokens(ids))).collect();
    let digest = |prefill: &Prefill| prefill.tpgate.as_ref().map(|fields| fields.digest);
    let unexpected = grouped_finding(FindingKind::WrongPrompt, receipts, |prefill| {
        if let Some(count) = counts().find(|&count| count != prefill.tokens) {
            return Some(format!("fed {} prompt tokens, not the expected {count}", prefill.tokens));
        }
        let fed = digest(prefill)?;
        let (source, _) = digests.iter().find(|(_, digest)| *digest != fed)?;
        Some(format!("fed as many tokens as expected, but other ids than {source} gives"))
    });
    let fed = |prefill: &Prefill| (prefill.tokens, digest(prefill));
    let show = |(tokens, digest): &(usize, Option<Digest>)| match digest {
        Some(digest) => format!("{tokens} prompt tokens with digest {digest}"),
        None => format!("{tokens} prompt tokens"),
    };
    let listed: Vec<_> = reported_values(&log.prompt_ids, expected.world).collect();
    let wrong = unexpected
        .or_else(|| minority_finding(FindingKind::WrongPrompt, receipts, fed, show))
        .or_else(|| wrong_ids(&listed, receipts[0].value.tokens, &known));
    let mut found = Vec::from_iter(wrong);
    if expected.bare_prompt_tokens.is_none() && expected.oracle.counts_bare_prompt() {
        skip(case, Check::Prompt, "the bare prompt was not counted; pass --model");
    } else if let Some(what) = bare_prompt_miss(&expected.oracle, expected.bare_prompt_tokens) {
        let message = format!("the checkpoint's tokenizer {what}");
        found.push(Finding::new(FindingKind::WrongPrompt, [], message));
    }

    let lists_ids = |rank| listed.iter().any(|report| report.rank == rank);
    let has_count = counts().next().is_some();
    let has_digests =
        receipts.iter().all(|report| report.value.tpgate.is_some() || lists_ids(report.rank));
    if has_count || receipts.len() > 1 || !found.is_empty() {
        let examined = Examined::records("receipt", receipts.len());
        case.check(Check::Prompt, CheckResult::ran(examined, found));
    }
    if !has_count {
        skip(case, Check::Prompt, "no count is expected; pass --expect-tokens or --manifest");
    }
    if !has_digests {
        skip(case, Check::Prompt, "prompt identity was not checked: the receipts have no digest");
    } else if known.is_empty() {
        let why = "prompt identity was not checked against known ids, only between receipts";
        skip(case, Check::Prompt, why);
    } else if !case.failed(Check::Prompt) {
        case.details.prompt_token_ids = known[0].1.to_vec();
    }
}

/// Checks the ids that the engine lists against its receipts' count, the known ids and each other.
fn wrong_ids(
    listed: &[Reported<Vec<TokenId>>],
    tokens: usize,
    known: &[(&str, &[TokenId])],
) -> Option<Finding> {
    let found = grouped_finding(FindingKind::WrongPrompt, listed, |ids| {
        if ids.len() != tokens {
            return Some(format!("listed {} prompt ids, and its receipt has {tokens}", ids.len()));
        }
        known.iter().find_map(|(source, known)| {
            let at = ids.iter().zip(*known).position(|(fed, known)| fed != known)?;
            Some(format!("fed id {} as token {at}, where {source} has {}", ids[at], known[at]))
        })
    });
    let digest = |ids: &Vec<TokenId>| Digest::of_tokens(ids);
    let show = |digest: &Digest| format!("ids with digest {digest}");
    found.or_else(|| minority_finding(FindingKind::WrongPrompt, listed, digest, show))
}

fn wrong_launches(count: usize, wanted: usize) -> Option<String> {
    (count != wanted)
        .then(|| format!("fed the prompt with launches={count}, not the expected {wanted}"))
}

/// Checks the count of launches for an engine whose receipts do not give it.
fn separate_launches(
    log: &Log,
    receipts: &Receipts,
    expected: &Expected,
    case: &mut CaseBuilder,
) -> Vec<Finding> {
    skip(case, Check::Chunks, "the engine's prefill lines do not give the size of its chunks");
    let Some(wanted) = expected.oracle.prefill_chunks else { return Vec::new() };
    let launches: Vec<_> = reported_values(&log.launches, expected.world).collect();
    let is_silent = |report: &&Reported<Prefill>| launches.iter().all(|it| it.rank != report.rank);
    let silent: BTreeSet<_> = receipts.iter().filter(is_silent).map(|report| report.rank).collect();
    let describe = |count: &usize| wrong_launches(*count, wanted);
    let mut found = Vec::from_iter(grouped_finding(FindingKind::WrongChunks, &launches, describe));
    if !silent.is_empty() {
        let silent = Vec::from_iter(silent.into_iter().flatten());
        let message =
            format!("{} logged no count of launches, and {wanted} are expected", who(&silent));
        found.push(Finding::new(FindingKind::WrongChunks, silent, message));
    }
    found
}

fn extra_receipts(receipts: &Receipts, most: usize) -> Option<Finding> {
    let mut counts = lines_by_rank(receipts);
    counts.retain(|_, count| *count > most);
    let (count, ranks) = (counts.values().max()?, Vec::from_iter(counts.keys().flatten().copied()));
    let message = format!(
        "{} has {count} receipts, and `expected_runtime_prefill_tokens` allows {most}",
        who(&ranks)
    );
    Some(Finding::new(FindingKind::WrongChunks, ranks, message))
}

pub fn chunks(log: &Log, receipts: &Receipts, expected: &Expected, case: &mut CaseBuilder) {
    if receipts.is_empty() {
        return skip(case, Check::Chunks, "there is no receipt");
    }
    let oracle = &expected.oracle;
    let wrong = grouped_finding(FindingKind::WrongChunks, receipts, |prefill| {
        let (tokens, (launches, max_chunk)) = (prefill.tokens, prefill.chunks?);
        // One chunk has `max_chunk` tokens, and each of the others has from 1 to `max_chunk`.
        let possible = max_chunk.saturating_add(launches.saturating_sub(1))
            ..=max_chunk.saturating_mul(launches);
        if tokens == 0 || !possible.contains(&tokens) {
            Some(format!(
                "cannot have fed {tokens} tokens once with launches={launches} \
                 max_chunk={max_chunk}"
            ))
        } else if let Some(limit) = oracle.prefill_chunk_limit.filter(|&limit| max_chunk > limit) {
            Some(format!("fed a chunk of {max_chunk} tokens, over the limit of {limit}"))
        } else {
            wrong_launches(launches, oracle.prefill_chunks?)
        }
    });
    let mut found = Vec::from_iter(wrong);
    // Prompts of different lengths are chunked differently anyway, so they are not compared.
    if found.is_empty()
        && receipts.iter().all(|report| report.value.tokens == receipts[0].value.tokens)
    {
        found.extend(chunking_mismatch(receipts));
    }
    let has_chunks = receipts.iter().all(|report| report.value.chunks.is_some());
    if !has_chunks {
        found.extend(separate_launches(log, receipts, expected, case));
    }
    found.extend(expected.max_receipts.and_then(|most| extra_receipts(receipts, most)));
    let rows = cache_rows(log, receipts, expected.world);
    found.extend(wrong_cache_rows(&rows, receipts, expected));
    let reporting: BTreeSet<_> = rows.iter().map(|report| report.rank).collect();
    let silent = receipts.iter().filter(|report| !reporting.contains(&report.rank));
    let silent = Vec::from_iter(BTreeSet::from_iter(silent.filter_map(|report| report.rank)));
    if !silent.is_empty() {
        let unlogged = format!("{} wrote no `KV cache rows=` line", ranks(&silent));
        if let Some(wanted) = oracle.kv_cache_rows {
            let message = format!("{unlogged}, and {wanted} rows are expected");
            found.push(Finding::new(FindingKind::WrongKvCache, silent, message));
        } else if expected.capacity.is_some() {
            skip(case, Check::Chunks, &format!("{unlogged} to compare with `max_sequence_length`"));
        }
    }
    if has_chunks || oracle.prefill_chunks.is_some() || !rows.is_empty() || !found.is_empty() {
        let examined = Examined::records("receipt", receipts.len());
        case.check(Check::Chunks, CheckResult::ran(examined, found));
    }
}

/// Repeats may be chunked differently, but the ranks of one run may not.
fn chunking_mismatch(receipts: &Receipts) -> Option<Finding> {
    let mut chunkings = BTreeMap::<Rank, BTreeSet<(usize, usize)>>::new();
    for report in receipts {
        chunkings.entry(report.rank?).or_default().insert(report.value.chunks?);
    }
    let usual = Vote::weighted(chunkings.values().map(|chunking| (chunking, 1))).winner().copied();
    let unusual = chunkings.iter().filter(|(_, chunking)| Some(*chunking) != usual);
    let odd: Vec<Rank> = unusual.map(|(rank, _)| *rank).collect();
    let chunking = |report: &&Reported<Prefill>| report.value.chunks.unwrap_or_default();
    let mut odd_receipts = receipts.iter().filter(|report| report.rank == odd.first().copied());
    let report = odd_receipts
        .clone()
        .find(|report| !usual.is_some_and(|usual| usual.contains(&chunking(report))));
    let report = report.or(odd_receipts.next())?;
    let (launches, max_chunk) = chunking(&report);
    let message = format!(
        "{} did not chunk the prompt as the others did\n\
         launches={launches} max_chunk={max_chunk} ({})",
        ranks(&odd),
        report.occurrences.first
    );
    Some(Finding::new(FindingKind::WrongChunks, odd, message))
}

/// The sizes of the KV caches, from the receipts if they have them.
fn cache_rows<'a>(log: &'a Log, receipts: &Receipts<'a>, world: usize) -> Vec<Reported<'a, usize>> {
    let of_receipt = |&Reported { value, rank, occurrences }: &Reported<'a, Prefill>| {
        Some(Reported { value: &value.tpgate.as_ref()?.kv_rows, rank, occurrences })
    };
    let rows = Vec::from_iter(receipts.iter().filter_map(of_receipt));
    if rows.is_empty() { reported_values(&log.cache_rows, world).collect() } else { rows }
}

fn wrong_cache_rows(
    rows: &[Reported<usize>],
    receipts: &Receipts,
    expected: &Expected,
) -> Option<Finding> {
    let tokens = receipts.iter().map(|report| report.value.tokens).min().unwrap_or(0);
    let wanted = expected.oracle.kv_cache_rows.or(expected.capacity);
    let found = grouped_finding(FindingKind::WrongKvCache, rows, |&rows| match wanted {
        Some(wanted) if wanted != rows => {
            Some(format!("had a KV cache of {rows} rows, not the expected {wanted}"))
        }
        _ => (rows < tokens).then(|| format!("had a KV cache of {rows} rows for {tokens} tokens")),
    });
    let show = |rows: &usize| format!("a KV cache of {rows} rows");
    found.or_else(|| minority_finding(FindingKind::WrongKvCache, rows, |&rows| rows, show))
}
