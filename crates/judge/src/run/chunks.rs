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
    let sizes = Vote::of(
        evidence.case_logs.iter().map(|(log, case_log)| (log.rank, case_log.record.settings.chunk)),
    );
    if let Some(dissent) = sizes.dissent() {
        let what = format!(
            "uses prefill chunks of {} tokens and not {}{}",
            dissent.odd,
            dissent.usual,
            dissent.tie_note()
        );
        findings.extend(evidence.blame(WrongChunks, &dissent.blamed, &what));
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
        let what = match length {
            _ if start != next => {
                format!("fed chunk {chunk} at position {start} and not at {next}")
            }
            length if !(1..=limit).contains(&length) => {
                format!("fed {length} tokens in chunk {chunk}, where the limit is {limit}")
            }
            _ => {
                next = next.saturating_add(length);
                continue;
            }
        };
        return Some((WrongChunks, what, Some(chunk)));
    }
    let counts = [
        (WrongChunks, "tokens", next, Some(case.prompt.len()), "the prompt"),
        (
            WrongChunks,
            "launches",
            receipt.chunks.len(),
            oracle.prefill_chunks,
            "`expected_prefill_chunks`",
        ),
        (
            WrongKvCache,
            "KV cache rows",
            receipt.kv_rows,
            oracle.kv_cache_rows,
            "`expected_kv_cache_rows`",
        ),
        (WrongKvCache, "KV cache rows", receipt.kv_rows, Some(case.settings.kv_rows), "the case"),
    ];
    let used = receipt.kv_rows_used.iter().map(|&rows| {
        (WrongKvCache, "tokens in a KV cache", rows, Some(case.prompt.len()), "the prompt")
    });
    let miscount =
        counts.into_iter().chain(used).find_map(|(kind, what, count, wanted, source)| {
            let wanted = wanted.filter(|&wanted| wanted != count)?;
            Some((kind, format!("reports {count} {what} where {source} has {wanted}"), None))
        });
    let prompt = Digest::of_tokens(&case.prompt);
    let wrong_tokens = || {
        let fed = receipt.digest;
        (fed != prompt).then(|| {
            format!(
                "fed other tokens than its prompt\n\
                 the digest of what it fed is {fed}, and the prompt's is {prompt}"
            )
        })
    };
    miscount.or_else(|| Some((WrongChunks, wrong_tokens()?, None)))
}
