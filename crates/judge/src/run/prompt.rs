//! The `prompt` check. Every rank must have the same prompt token ids, and they must be the
//! expected ones.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};
use tpgate_base::{
    ids::{Rank, TokenId},
    text,
    vote::Vote,
};
use tpgate_evidence::{Agenda, Finding, FindingKind, Settings};

use super::case::CaseEvidence;
use crate::{oracles, verdict::CheckResult};

/// How many tokens are shown before and after a difference.
const CONTEXT: usize = 8;

pub fn check(evidence: &CaseEvidence) -> CheckResult {
    let prompts = evidence.records().map(|(rank, record)| (rank, &record.prompt[..]));
    let oracle = &evidence.record.oracle;
    let expected = |ids: &[TokenId]| {
        oracle.prompts().all(|(_, known)| known == ids)
            && oracle.prompt_tokens.is_none_or(|count| count == ids.len())
    };
    // Prompts are compared with the oracle first, so a majority of wrong ranks is still blamed.
    let (right, wrong): (Vec<_>, Vec<_>) = prompts.partition(|(_, ids)| expected(ids));
    let (right, wrong) = (Vote::of(right), Vote::of(wrong).groups);
    let mut findings: Vec<Finding> = Vec::new();
    for (ids, ranks) in &wrong {
        let peers = right.groups.first().map(|(ids, ranks)| (text::ranks(ranks), *ids));
        let known = oracle
            .prompts()
            .find(|(_, known)| known != ids)
            .map(|(source, known)| (source.to_owned(), known));
        findings.extend(match known.or(peers) {
            Some((source, known)) => difference(evidence, ranks, ids, &source, known),
            None => {
                let (count, wanted) = (ids.len(), oracle.prompt_tokens.unwrap_or_default());
                let end = excerpt(evidence, ids, count.saturating_sub(3 * CONTEXT)..count);
                let what = format!(
                    "has {count} prompt tokens where `expected_prompt_tokens` is \
                     {wanted}\nits prompt ends {end}"
                );
                evidence.blame(FindingKind::WrongPrompt, ranks, &what)
            }
        });
    }
    if let Some(dissent) = right.dissent() {
        let others = text::ranks(dissent.majority);
        let finding = difference(evidence, dissent.minority, dissent.odd, &others, dissent.usual);
        findings.extend(finding.map(|finding| {
            let message = finding.message + dissent.tie_note();
            Finding { ranks: dissent.blamed, message, ..finding }
        }));
    }
    if findings.is_empty() {
        let misses = evidence.records().filter_map(|(rank, record)| {
            Some((rank, oracles::bare_prompt_miss(oracle, record.bare_prompt_tokens)?))
        });
        for (what, ranks) in Vote::of(misses).groups {
            findings.extend(evidence.blame(FindingKind::WrongPrompt, &ranks, &what));
        }
    }
    // The verdict blames the ranks of the first finding, so that finding names every rank with a
    // wrong prompt, even if they are wrong in different ways.
    let mut all: Vec<Rank> = findings.iter().flat_map(|finding| finding.ranks.clone()).collect();
    all.sort();
    findings.first_mut().into_iter().for_each(|first| first.ranks.clone_from(&all));
    findings.extend(settings_mismatch(evidence));

    let make = evidence.record.make_golden.as_deref();
    // A soak's prompts are random ids, which no template or tokenizer has touched.
    let needs_oracle = |agenda: &Agenda| agenda.tiered && agenda.cases.contains(evidence.planned);
    if !oracle.knows_prompt() && evidence.roll_call.agenda.is_some_and(needs_oracle) {
        let advice = make
            .map_or("put the case in a manifest, and make a golden for it".to_owned(), |make| {
                format!("make one with: {make}")
            });
        let message = format!(
            "nothing outside tpgate vouches for this prompt, which --tier requires\n{}",
            text::printable(&advice)
        );
        findings.push(Finding::new(FindingKind::NoPromptOracle, [], message));
    }
    let no_oracle = (!oracle.knows_prompt()).then(|| {
        let agree = if evidence.roll_call.world > 1 { "the ranks agree, but " } else { "" };
        format!("{agree}no golden or expected prompt vouches for the template and tokenizer")
    });
    CheckResult::ran(evidence.on_each_rank("prompt", |_, _| true), findings)
        .unless_vacuous(no_oracle)
}

/// The ranks must also have read the same settings and oracles. `chunks` compares chunk sizes.
fn settings_mismatch(evidence: &CaseEvidence) -> Option<Finding> {
    let settings = Vote::of(evidence.records().map(|(rank, record)| {
        (rank, (Settings { chunk: 0, ..record.settings.clone() }, &record.oracle))
    }));
    let dissent = settings.dissent()?;
    let what = match (&dissent.odd.0, &dissent.usual.0) {
        (odd, usual) if odd == usual => {
            "has other oracles or another golden for this case".to_owned()
        }
        (odd, usual) => {
            let differences = text::differences(&settings_by_key(odd), &settings_by_key(usual));
            format!("has other settings for this case\n{}", differences.join("\n"))
        }
    };
    evidence.outvoted(FindingKind::SettingsDiffer, &dissent, &what)
}

/// Each setting as text, under the key that a manifest or a config has for it.
fn settings_by_key(settings: &Settings) -> BTreeMap<String, String> {
    let Settings { task, kv_rows, max_new_tokens, repetition_penalty, seed, runs, eos, .. } =
        settings;
    let own = json!({
        "task": task, "max_sequence_length": kv_rows, "max_new_tokens": max_new_tokens,
        "repetition_penalty": repetition_penalty, "seed": seed, "eos_token_id": eos,
        "determinism_reruns": runs.saturating_sub(1),
    });
    // These numbers are f32, and would show a tail of false digits as f64.
    let shown = |value: &Value| match value.as_f64() {
        Some(number) if value.is_f64() => (number as f32).to_string(),
        _ => value.to_string(),
    };
    let blocks = [own, json!(settings.sampling)];
    let pairs = blocks.iter().filter_map(Value::as_object).flatten();
    pairs.map(|(key, value)| (key.clone(), shown(value))).collect()
}

fn difference(
    evidence: &CaseEvidence,
    ranks: &[Rank],
    ids: &[TokenId],
    source: &str,
    known: &[TokenId],
) -> Option<Finding> {
    let at = ids.iter().zip(known).take_while(|(a, b)| a == b).count();
    let side = |ids: &[TokenId]| {
        let token = ids.get(at).map_or("nothing".to_owned(), |id| format!("id {id}"));
        let around =
            excerpt(evidence, ids, at.saturating_sub(CONTEXT)..ids.len().min(at + CONTEXT));
        format!("{} tokens, {token} at {at}: {around}", ids.len())
    };
    let what = format!(
        "has another prompt than {source}, from token {at} on\n{}: {}\n{source}: {}",
        text::ranks(ranks),
        side(ids),
        side(known)
    );
    let finding = evidence.blame(FindingKind::WrongPrompt, ranks, &what)?;
    Some(Finding { chunk: Some(at / evidence.record.schedule().chunk), ..finding.at_token(at) })
}

/// The text of some tokens, in quotes.
pub fn excerpt(evidence: &CaseEvidence, ids: &[TokenId], part: std::ops::Range<usize>) -> String {
    let shown = &ids[part];
    let known = evidence.records().flat_map(|(_, record)| &record.pieces);
    let pieces: HashMap<_, _> = known.filter(|(id, _)| shown.contains(id)).cloned().collect();
    let piece = |id: &TokenId| pieces.get(id).cloned().unwrap_or_else(|| format!("[{id}]"));
    format!("\"{}\"", text::printable(&shown.iter().map(piece).collect::<String>()))
}
