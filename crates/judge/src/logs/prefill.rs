//! Each receipt on its own: ranks all feed the whole prompt, so their counts are never added.

use std::collections::{BTreeMap, BTreeSet};

use tpgate_base::{
    digest::Digest,
    ids::{Rank, TokenId},
    text::ranks,
    vote::Vote,
};
use tpgate_evidence::{
    Check, Finding, FindingKind,
    log::{Log, Prefill},
};

use super::{Expected, Receipts, Said, complaints, dissent, skip, statements};
use crate::verdict::{CaseBuilder, CheckResult, Examined};

pub fn prompt(receipts: &Receipts, expected: &Expected, case: &mut CaseBuilder) {
    if receipts.is_empty() {
        return skip(case, Check::Prompt, "there is no receipt");
    }
    let tokenised = expected.prompt.as_deref().map(|ids| ("the checkpoint's tokenizer", ids));
    let known: Vec<(&str, &[TokenId])> = expected.oracle.prompts().chain(tokenised).collect();
    let counts =
        || expected.oracle.prompt_tokens.into_iter().chain(known.iter().map(|(_, ids)| ids.len()));
    let digests: Vec<_> =
        known.iter().map(|(source, ids)| (source, Digest::of_tokens(ids))).collect();
    let digest = |said: &Prefill| said.own.as_ref().map(|own| own.digest);
    let mut found = complaints(FindingKind::WrongPrompt, receipts, |said| {
        if let Some(count) = counts().find(|&count| count != said.tokens) {
            return Some(format!("fed {} prompt tokens, not the expected {count}", said.tokens));
        }
        let fed = digest(said)?;
        let (source, _) = digests.iter().find(|(_, digest)| *digest != fed)?;
        Some(format!("fed as many tokens as expected, but other ids than {source} gives"))
    });
    if found.is_empty() {
        found = dissent(
            FindingKind::WrongPrompt,
            receipts,
            |said| (said.tokens, digest(said)),
            |(tokens, digest)| {
                format!(
                    "{tokens} prompt tokens{}",
                    digest.map_or_else(String::new, |d| format!(" with digest {d}"))
                )
            },
        );
    }

    let (counted, signed) =
        (counts().next().is_some(), receipts.iter().all(|said| said.what.own.is_some()));
    if counted || receipts.len() > 1 {
        case.check(
            Check::Prompt,
            CheckResult::ran(Examined::records("receipt", receipts.len()), found),
        );
    }
    if !counted {
        skip(case, Check::Prompt, "no count is expected; pass --expect-tokens or --manifest");
    }
    match (signed, known.first()) {
        (false, _) => skip(
            case,
            Check::Prompt,
            "prompt identity was not checked: the receipts have no digest",
        ),
        (true, None) => skip(
            case,
            Check::Prompt,
            "prompt identity was not checked against known ids, only between receipts",
        ),
        (true, Some((_, ids))) if !case.failed(Check::Prompt) => {
            case.details.prompt_token_ids = ids.to_vec()
        }
        _ => {}
    }
}

pub fn chunks(log: &Log, receipts: &Receipts, expected: &Expected) -> CheckResult {
    if receipts.is_empty() {
        return CheckResult::not_run("there is no receipt");
    }
    let oracle = &expected.oracle;
    let mut found = complaints(FindingKind::WrongChunks, receipts, |said| {
        let &Prefill { tokens, launches, max_chunk, .. } = said;
        // One launch is the largest, and each of the others has from one token up to as many.
        let possible = max_chunk.saturating_add(launches.saturating_sub(1))
            ..=max_chunk.saturating_mul(launches);
        if tokens == 0 || !possible.contains(&tokens) {
            Some(format!(
                "cannot have fed {tokens} tokens once with launches={launches} max_chunk={max_chunk}"
            ))
        } else if let Some(limit) = oracle.prefill_chunk_limit.filter(|&limit| max_chunk > limit) {
            Some(format!("fed a chunk of {max_chunk} tokens, over the limit of {limit}"))
        } else {
            let wanted = oracle.prefill_chunks.filter(|&wanted| wanted != launches)?;
            Some(format!("fed the prompt with launches={launches}, not the expected {wanted}"))
        }
    });
    // Receipts of different prompts are bound to differ here too.
    if found.is_empty() && receipts.iter().all(|said| said.what.tokens == receipts[0].what.tokens) {
        found.extend(out_of_step(receipts));
    }
    found.extend(cache(log, receipts, expected));
    CheckResult::ran(Examined::records("receipt", receipts.len()), found)
}

/// Repeats may be chunked differently, but the ranks of one run may not.
fn out_of_step(receipts: &Receipts) -> Option<Finding> {
    let mut ways = BTreeMap::<Rank, BTreeSet<(usize, usize)>>::new();
    for said in receipts {
        ways.entry(said.rank?).or_default().insert((said.what.launches, said.what.max_chunk));
    }
    let usual = Vote::weighted(ways.values().map(|way| (way, 1))).winner().copied();
    let odd: Vec<Rank> =
        ways.iter().filter(|(_, way)| Some(*way) != usual).map(|(rank, _)| *rank).collect();
    let way = |said: &&Said<Prefill>| (said.what.launches, said.what.max_chunk);
    let mut theirs = receipts.iter().filter(|said| said.rank == odd.first().copied());
    let said = theirs.clone().find(|said| !usual.is_some_and(|usual| usual.contains(&way(said))));
    let said = said.or(theirs.next())?;
    let (launches, max_chunk) = way(&said);
    let message = format!(
        "{} did not chunk the prompt as the others did\nlaunches={launches} max_chunk={max_chunk} ({})",
        ranks(&odd),
        said.seen.first
    );
    Some(Finding::new(FindingKind::WrongChunks, odd, message))
}

fn cache(log: &Log, receipts: &Receipts, expected: &Expected) -> Vec<Finding> {
    let mut rows = Vec::new();
    for said in receipts {
        rows.extend(said.what.own.as_ref().map(|own| Said {
            what: &own.kv_rows,
            rank: said.rank,
            seen: said.seen,
        }));
    }
    if rows.is_empty() {
        rows.extend(statements(&log.cache_rows, expected.world));
    }
    let tokens = receipts.iter().map(|said| said.what.tokens).min().unwrap_or(0);
    let mut found = complaints(FindingKind::WrongKvCache, &rows, |&rows| {
        match expected.oracle.kv_cache_rows.or(expected.capacity) {
            Some(wanted) if wanted != rows => {
                Some(format!("had a KV cache of {rows} rows, not the expected {wanted}"))
            }
            _ => (rows < tokens)
                .then(|| format!("had a KV cache of {rows} rows for {tokens} tokens")),
        }
    });
    if found.is_empty() {
        found = dissent(
            FindingKind::WrongKvCache,
            &rows,
            |&rows| rows,
            |rows| format!("a KV cache of {rows} rows"),
        );
    }
    let told: BTreeSet<_> = rows.iter().map(|said| said.rank).collect();
    let mute: BTreeSet<Rank> = receipts
        .iter()
        .filter(|said| !told.contains(&said.rank))
        .filter_map(|said| said.rank)
        .collect();
    if let Some(wanted) = expected.oracle.kv_cache_rows.filter(|_| !mute.is_empty()) {
        let mute = Vec::from_iter(mute);
        let message = format!(
            "{} wrote no `KV cache rows=` line, and {wanted} rows are expected",
            ranks(&mute)
        );
        found.push(Finding::new(FindingKind::WrongKvCache, mute, message));
    }
    found
}
