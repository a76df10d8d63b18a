//! The `output` check for logs. It compares the engine's JSON results with each other and with the
//! case's expected outputs.

use std::collections::{BTreeMap, BTreeSet};

use tpgate_base::{ids::Rank, text::ranks, vote::Vote};
use tpgate_evidence::{Check, Finding, FindingKind, Oracle, golden::Golden};
use tpgate_logs::log::{Answer, Log, ProblemKind};
use tpgate_numerics::precision::Precision;

use super::{Expected, Reported, grouped_findings, reported_values, skip};
use crate::{
    oracles::{ned, quoted, text_misses},
    verdict::{CaseBuilder, CheckResult, Examined},
};

/// The generation settings that the manifest gives for a case.
pub struct Generation {
    pub max_new_tokens: usize,
    /// Whether decoding is greedy or seeded, in which case repeats must agree.
    pub repeatable: bool,
    pub runs: usize,
    /// This is `None` for quantised weights, whose tokens may differ from the golden's even where
    /// there is no near tie.
    pub precision: Option<Precision>,
}

pub fn check(log: &Log, expected: &Expected, case: &mut CaseBuilder) {
    if expected.prefill_only {
        return skip(case, Check::Output, "--prefill-only was given");
    }
    let (oracle, generation) = (&expected.oracle, expected.generation.as_ref());
    let finding =
        |ranks: Option<Rank>, message| Finding::new(FindingKind::InvalidOutput, ranks, message);
    let torn = log.problems.iter().find(|problem| problem.kind == ProblemKind::TornAnswer);
    let mut found = Vec::from_iter(torn.map(|torn| {
        finding(
            torn.rank,
            format!("a JSON result is torn or malformed ({})\n{}", torn.at, torn.text),
        )
    }));
    let has_oracle =
        wants_text(oracle) || oracle.continuation_token_ids.is_some() || golden(oracle).is_some();
    let answers: Vec<Reported<Answer>> = reported_values(&log.answers, expected.world).collect();
    match answers.iter().min_by_key(|report| report.rank) {
        Some(Reported { value: answer, .. }) => {
            case.details.token_ids = answer.token_ids.clone().unwrap_or_default();
            case.details.text = answer.text.clone().unwrap_or_default();
        }
        None if has_oracle && found.is_empty() => {
            let message = "the case expects an answer, and the log has no JSON result\n\
                           add the engine's stdout, or pass --prefill-only";
            found.push(finding(None, message.to_owned()));
        }
        None => {}
    }
    let missed = grouped_findings(FindingKind::WrongOutput, &answers, |answer| {
        Some(format!("gave a wrong result: {}", oracle_mismatch(answer, oracle, generation?)?))
    });
    found.extend(if missed.is_empty() {
        Vec::from_iter(disagreement(&answers, generation))
    } else {
        missed
    });

    if has_oracle || !found.is_empty() {
        let examined = Examined::records("JSON result", answers.len());
        case.check(Check::Output, CheckResult::ran(examined, found));
    } else if answers.is_empty() {
        skip(case, Check::Output, "the log has no JSON result");
    } else {
        skip(case, Check::Output, "no golden or expected continuation vouches for the answer");
    }
    let runs = answers.iter().map(|report| report.occurrences.count).max();
    if let Some((runs, wanted)) = runs.zip(generation).filter(|(runs, wanted)| *runs < wanted.runs)
    {
        skip(
            case,
            Check::Output,
            &format!("the log has {runs} of the case's {} runs", wanted.runs),
        );
    }
}

fn wants_text(oracle: &Oracle) -> bool {
    oracle.continuation_text.is_some() || oracle.answers.is_some()
}

fn golden(oracle: &Oracle) -> Option<&Golden> {
    oracle.golden.as_ref().filter(|golden| !golden.steps.is_empty())
}

fn oracle_mismatch(answer: &Answer, oracle: &Oracle, generation: &Generation) -> Option<String> {
    let (tokens, text, max_new_tokens) =
        (answer.token_ids.as_deref(), answer.text.as_deref(), generation.max_new_tokens);
    match tokens {
        None if oracle.continuation_token_ids.is_some() => {
            return Some("it has no `token_ids`".to_owned());
        }
        Some(ids) if !(max_new_tokens.min(1)..=max_new_tokens).contains(&ids.len()) => {
            return Some(format!(
                "it has {} tokens, and `max_new_tokens` is {max_new_tokens}",
                ids.len()
            ));
        }
        _ if text.is_none() && wants_text(oracle) => return Some("it has no `text`".to_owned()),
        _ => {}
    }
    if let Some(first) = text_misses(oracle, tokens, text).into_iter().next() {
        return Some(first);
    }
    let golden = golden(oracle)?;
    let Some((ids, precision)) = tokens.zip(generation.precision) else {
        let (text, bound) = (text.unwrap_or_default(), oracle.thresholds.ned);
        let distance = ned(text, &golden.text);
        return (distance > bound).then(|| {
            format!(
                "{} is {distance:.2} from the golden's {}; the bound is {bound}",
                quoted(text),
                quoted(&golden.text)
            )
        });
    };
    // Only the first differing token is judged. After a near tie, the engine continues from a token
    // that the golden did not take, so the golden says nothing about the rest.
    if let Some((index, (&id, step))) =
        ids.iter().zip(&golden.steps).enumerate().find(|(_, (id, step))| **id != step.token)
    {
        return (!golden.nearly_ties(step, id, precision)).then(|| {
            format!(
                "generated token {index} is id {id} where the golden has id {}, and they are no \
                 near tie",
                step.token
            )
        });
    }
    // A golden with fewer than `max_new_tokens` tokens ends in EOS, which an engine may leave out.
    let wanted = golden.steps.len();
    let complete = ids.len() == wanted || (wanted < max_new_tokens && ids.len() + 1 == wanted);
    (!complete).then(|| format!("it has {} tokens, and the golden has {wanted}", ids.len()))
}

/// Only ranks that print a result are compared: many engines leave that to rank 0.
fn disagreement(answers: &[Reported<Answer>], generation: Option<&Generation>) -> Option<Finding> {
    let mut given = BTreeMap::<Rank, BTreeSet<&Answer>>::new();
    for (rank, answer) in answers.iter().filter_map(|report| Some((report.rank?, report.value))) {
        given.entry(rank).or_default().insert(answer);
    }
    if let Some(dissent) = Vote::of(given).dissent() {
        let odd = answers.iter().filter(|report| report.rank == dissent.minority.first().copied());
        let at = &odd.min_by_key(|report| dissent.usual.contains(report.value))?.occurrences.first;
        let message = format!(
            "{} gave another result than {} ({at}){}",
            ranks(dissent.minority),
            ranks(dissent.majority),
            dissent.tie_note()
        );
        return Some(Finding::new(FindingKind::OutputDiffers, dissent.blamed, message));
    }
    let other = answers.iter().find(|report| report.value != answers[0].value)?;
    let message = format!(
        "repeats gave different results ({} and {})",
        answers[0].occurrences.first, other.occurrences.first
    );
    generation?.repeatable.then(|| Finding::new(FindingKind::OutputDiffers, [], message))
}
