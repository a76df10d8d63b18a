//! `chunks`: the launches cover the prompt once, in order, within the limit.

use tpgate_base::digest::Digest;
use tpgate_evidence::{CaseRecord, Check, Finding, Receipt};

use super::{CheckResult, case::CaseEvidence, vote::Vote};

pub fn check(evidence: &CaseEvidence) -> CheckResult {
    let mut findings = Vec::new();
    let sizes =
        Vote::of(evidence.files.iter().map(|(own, file)| (own.rank, file.record.settings.chunk)));
    if let Some(dissent) = sizes.dissent() {
        let what = format!(
            "cuts chunks of {} tokens and not {}{}",
            dissent.odd,
            dissent.usual,
            dissent.caveat()
        );
        findings.extend(evidence.blame(Check::Chunks, &dissent.blamed, &what));
    }
    let faults = evidence.files.iter().filter_map(|(own, file)| {
        Some((own.rank, file.runs.iter().find_map(|run| fault(file.record, run.receipt?))?))
    });
    for ((what, chunk), ranks) in Vote::of(faults).groups {
        findings.extend(
            evidence.blame(Check::Chunks, &ranks, &what).map(|found| Finding { chunk, ..found }),
        );
    }
    let owing =
        evidence.files.iter().filter(|(_, file)| file.runs.iter().all(|run| run.receipt.is_none()));
    CheckResult::or(
        findings,
        CheckResult::lacking(owing.map(|(own, _)| own.rank).chain(evidence.absent()), "receipt"),
    )
}

/// What is wrong with a receipt, and in which chunk.
fn fault(case: &CaseRecord, receipt: &Receipt) -> Option<(String, Option<usize>)> {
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
        return Some((what, Some(chunk)));
    }
    let counts = [
        ("tokens", next, Some(case.prompt.len()), "the prompt"),
        ("launches", receipt.chunks.len(), oracle.prefill_chunks, "`expected_prefill_chunks`"),
        ("KV cache rows", receipt.kv_rows, oracle.kv_cache_rows, "`expected_kv_cache_rows`"),
    ];
    let miscount = counts.into_iter().find_map(|(what, count, wanted, source)| {
        let wanted = wanted.filter(|&wanted| wanted != count)?;
        Some(format!("reports {count} {what} where {source} has {wanted}"))
    });
    let prompt = Digest::of_tokens(&case.prompt);
    let misfed = || {
        let fed = receipt.digest;
        (fed != prompt).then(|| format!("fed other tokens than its prompt\nthe digest of what it fed is {fed}, and the prompt's is {prompt}"))
    };
    Some((miscount.or_else(misfed)?, None))
}
