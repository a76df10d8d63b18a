//! The `chunks` check. The prefill chunks must cover the prompt exactly once and in order, and none
//! may exceed the size limit.

use tpgate_base::{digest::Digest, vote::Vote};
use tpgate_evidence::{
    CaseRecord, Finding,
    FindingKind::{self, WrongChunks, WrongKvCache},
    Receipt,
};

use super::case::CaseEvidence;
use crate::verdict::CheckResult;

pub fn check(evidence: &CaseEvidence) -> CheckResult {
    let mut findings = Vec::new();
    let sizes = Vote::of(evidence.records().map(|(rank, record)| (rank, record.settings.chunk)));
    if let Some(dissent) = sizes.dissent() {
        let what =
            format!("uses prefill chunks of {} tokens and not {}", dissent.odd, dissent.usual);
        findings.extend(evidence.outvoted(WrongChunks, &dissent, &what));
    }
    let faults = evidence.case_logs.iter().filter_map(|(log, case_log)| {
        Some((log.rank, case_log.runs.iter().find_map(|run| fault(case_log.record, run.receipt?))?))
    });
    for ((kind, what, chunk), ranks) in Vote::of(faults).groups {
        findings
            .extend(evidence.blame(kind, &ranks, &what).map(|found| Finding { chunk, ..found }));
    }
    let receipts = evidence.on_each_rank("receipt", |_, case_log| {
        case_log.runs.iter().any(|run| run.receipt.is_some())
    });
    CheckResult::ran(receipts, findings)
}

/// What is wrong with a receipt, and in which chunk.
fn fault(case: &CaseRecord, receipt: &Receipt) -> Option<(FindingKind, String, Option<usize>)> {
    let (oracle, mut next) = (&case.oracle, 0usize);
    let limit = oracle.prefill_chunk_limit.unwrap_or(usize::MAX).min(case.settings.chunk);
    for (chunk, &(start, length)) in receipt.chunks.iter().enumerate() {
        if start != next {
            let what = format!("fed chunk {chunk} at position {start} and not at {next}");
            return Some((WrongChunks, what, Some(chunk)));
        }
        if !(1..=limit).contains(&length) {
            let what = format!("fed {length} tokens in chunk {chunk}, where the limit is {limit}");
            return Some((WrongChunks, what, Some(chunk)));
        }
        next = next.saturating_add(length);
    }
    let (tokens, launches, rows) = (case.prompt.len(), receipt.chunks.len(), receipt.kv_rows);
    let counts = [
        (WrongChunks, "tokens", next, Some(tokens), "the prompt"),
        (WrongChunks, "launches", launches, oracle.prefill_chunks, "`expected_prefill_chunks`"),
        (WrongKvCache, "KV cache rows", rows, oracle.kv_cache_rows, "`expected_kv_cache_rows`"),
        (WrongKvCache, "KV cache rows", rows, Some(case.settings.kv_rows), "the case"),
    ];
    let used = receipt.kv_rows_used.iter();
    let used =
        used.map(|&rows| (WrongKvCache, "tokens in a KV cache", rows, Some(tokens), "the prompt"));
    for (kind, what, count, wanted, source) in counts.into_iter().chain(used) {
        if let Some(wanted) = wanted.filter(|&wanted| wanted != count) {
            return Some((
                kind,
                format!("reports {count} {what} where {source} has {wanted}"),
                None,
            ));
        }
    }
    let (fed, prompt) = (receipt.digest, Digest::of_tokens(&case.prompt));
    let what = format!(
        "fed other tokens than its prompt\n\
         the digest of what it fed is {fed}, and the prompt's is {prompt}"
    );
    (fed != prompt).then_some((WrongChunks, what, None))
}
