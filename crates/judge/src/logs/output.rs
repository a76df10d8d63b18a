//! The `output` check for logs. It compares the engine's JSON results with each other and with the
//! case's expected outputs.

use std::collections::{BTreeMap, BTreeSet};

use tpgate_base::{ids::Rank, text::ranks, vote::Vote};
use tpgate_evidence::{Check, Finding, FindingKind};
use tpgate_logs::log::{Answer, Log, ProblemKind};

use super::{
    Expected, Generation, Receipts, Reported, answer, grouped_finding, lines_by_rank,
    reported_values, skip,
};
use crate::verdict::{CaseBuilder, CheckResult, Examined};

pub fn check(log: &Log, receipts: &Receipts, expected: &Expected, case: &mut CaseBuilder) {
    if expected.prefill_only {
        return skip(case, Check::Output, "--prefill-only was given");
    }
    let generation = expected.generation.as_ref();
    let finding =
        |ranks: Option<Rank>, message| Finding::new(FindingKind::InvalidOutput, ranks, message);
    let torn = log.problems.iter().find(|problem| problem.kind == ProblemKind::TornAnswer);
    let mut found = Vec::from_iter(torn.map(|torn| {
        let message = format!("a JSON result is torn or malformed ({})\n{}", torn.at, torn.text);
        finding(torn.rank, message)
    }));
    let has_oracle = generation.is_some() && answer::has_oracle(&expected.oracle);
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
    let compare = |answer: &Answer| Some(answer::compare(answer, expected, generation?));
    let missed = grouped_finding(FindingKind::WrongOutput, &answers, |answer| {
        Some(format!("gave a wrong result: {}", compare(answer)?.err()?))
    });
    found.extend(missed.or_else(|| disagreement(&answers, generation)));

    let mut unchecked = BTreeSet::new();
    if has_oracle || !found.is_empty() {
        let examined = Examined::records("JSON result", answers.len());
        case.check(Check::Output, CheckResult::ran(examined, found));
        unchecked.extend(answers.iter().filter_map(|report| compare(report.value)?.ok()).flatten());
    } else if answers.is_empty() {
        skip(case, Check::Output, "the log has no JSON result");
    } else {
        skip(case, Check::Output, "no golden or expected continuation vouches for the answer");
    }
    if let Some(results) = lines_by_rank(&answers).into_values().max() {
        let wanted = generation.map_or(0, |generation| generation.runs);
        let runs = lines_by_rank(receipts).into_values().max().unwrap_or(0).max(wanted);
        unchecked.extend(
            (results < runs).then(|| format!("the log has results for {results} of {runs} runs")),
        );
    }
    unchecked.iter().for_each(|why| skip(case, Check::Output, why));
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
        let (minority, majority) = (ranks(dissent.minority), ranks(dissent.majority));
        let tie_note = dissent.tie_note();
        let message = format!("{minority} gave another result than {majority} ({at}){tie_note}");
        return Some(Finding::new(FindingKind::OutputDiffers, dissent.blamed, message));
    }
    let other = answers.iter().find(|report| report.value != answers[0].value)?;
    let message = format!(
        "repeats gave different results ({} and {})",
        answers[0].occurrences.first, other.occurrences.first
    );
    generation?.repeatable.then(|| Finding::new(FindingKind::OutputDiffers, [], message))
}
