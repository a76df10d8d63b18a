//! The checks of one case, which has the requests of one kind.

use tpgate_base::{ids::Site, text::printable};
use tpgate_evidence::{
    Check, Finding, FindingKind,
    bounds::Comparison,
    probe::{Exchange, Outcome, ProbeRun},
};

use super::{parity, prompt};
use crate::{
    choices,
    distribution::Skew,
    measured, oracles,
    verdict::{CaseBuilder, CheckResult, Examined, UsersText, VerdictBuilder},
};

const CHECKS: &[Check] = &[Check::Prompt, Check::Parity, Check::Output, Check::Runtime];

pub struct Judged<'a> {
    pub exchange: &'a Exchange,
    pub breach: Option<Comparison>,
    pub skew: Option<Skew>,
}

pub fn add(verdict: &mut VerdictBuilder, run: &ProbeRun, requests: &[Judged]) {
    let exchanges = || requests.iter().map(|it| it.exchange);
    let mut case = CaseBuilder::new(&requests[0].exchange.request.case, CHECKS);
    let left_out = Vec::from_iter(exchanges().filter_map(|it| match &it.outcome {
        Outcome::LeftOut(why) => Some(why),
        _ => None,
    }));
    if left_out.len() == requests.len() {
        return verdict.case_not_run(case, left_out[0], true);
    }
    case.partial = left_out
        .first()
        .map(|why| printable(&format!("some of its requests were left out: {why}")));
    let details = &mut case.details;
    details.precision = Some(run.precision);
    details.prompt_tokens = exchanges().map(|it| it.request.prompt.len()).sum();
    details.new_tokens = exchanges().filter_map(Exchange::answer).map(|it| it.tokens.len()).sum();
    let measurements = exchanges().filter_map(|it| it.measured.as_ref());
    // A server's ranks cannot be told apart in its logprobs, so they are one row of the heat map.
    details.error_over_bound = measured::error_ratios(measurements, 1, run.round.threshold());
    details.errors = exchanges()
        .flat_map(|it| measured::plotted(&it.measured, run.round.threshold(), it.sent))
        .collect();
    if let ([only], Some(answer)) = (requests, requests[0].exchange.answer()) {
        (details.prompt_token_ids, details.token_ids) =
            (only.exchange.request.prompt.clone(), answer.tokens.clone());
        details.text.clone_from(&answer.text);
    }

    case.check(Check::Runtime, runtime(requests));
    case.check(Check::Prompt, prompt::check(requests));
    for oracle in exchanges().filter_map(|it| it.request.oracle.as_ref()) {
        let of_chunks =
            oracle.prefill_chunks.or(oracle.prefill_chunk_limit).or(oracle.kv_cache_rows);
        if of_chunks.is_some() {
            case.check(Check::Chunks, CheckResult::not_run("a server does not show them"));
        }
        if oracle.counts_bare_prompt() {
            case.check(
                Check::Prompt,
                CheckResult::not_run("a server does not count it without its template"),
            );
        }
    }
    let is_judged = exchanges().any(|it| it.answer_to_the_prompt().is_some());
    let unjudged = || CheckResult::not_run("there is no answer to the right prompt");
    if is_judged {
        parity::check(run, requests, &mut case);
        output(requests, &mut case);
    } else {
        case.check(Check::Parity, unjudged());
        case.check(Check::Output, unjudged());
    }
    verdict.case(case);
}

fn runtime(requests: &[Judged]) -> CheckResult {
    let failed = Vec::from_iter(requests.iter().filter_map(|it| match &it.exchange.outcome {
        Outcome::Failed(why) => Some((why, &it.exchange.request)),
        _ => None,
    }));
    let found = failed.first().map(|(why, request)| {
        let message = format!(
            "{}\n{} of its {} requests failed; the first had {} tokens, and asked for {}",
            printable(why),
            failed.len(),
            requests.len(),
            request.prompt.len(),
            request.max_tokens
        );
        Finding::new(FindingKind::RuntimeError, [], message)
    });
    CheckResult::ran(Examined::records("reply", requests.len()), found)
}

fn output(requests: &[Judged], case: &mut CaseBuilder) {
    let (mut found, mut examined, mut unchecked) = (Vec::new(), 0, None);
    for &Judged { exchange, breach, skew } in requests {
        let (request, Some(answer)) = (&exchange.request, exchange.answer_to_the_prompt()) else {
            continue;
        };
        // The logits after a fault are not those that the reference has.
        let choices = if breach.is_none() { &exchange.choices[..] } else { &[] };
        let wrong = choices::first_wrong(choices, request.sampling, skew, UsersText::Shown);
        found.extend(wrong.map(|(position, message)| {
            let index = position.saturating_sub(request.prompt.len());
            Finding::new(FindingKind::WrongOutput, [], message).at(Site::LOGITS).at_token(index)
        }));
        examined += choices.len();
        if let Some(oracle) = &request.oracle {
            let tokens = Some(&answer.tokens[..]).filter(|_| answer.is_whole);
            let misses = oracles::text_misses(oracle, tokens, Some(&answer.text));
            found.extend(
                misses.into_iter().map(|it| Finding::new(FindingKind::WrongOutput, [], it)),
            );
            examined += usize::from(oracle.answers.is_some() || oracle.continuation_text.is_some());
            if tokens.is_none() && oracle.continuation_token_ids.is_some() {
                unchecked = Some(
                    "the server gave no ids to compare with `expected_continuation_token_ids`",
                );
            }
        }
        if request.sampling.is_some()
            && !choices.is_empty()
            && choices.iter().all(|it| it.place.is_none())
        {
            unchecked = Some("the odds of sampled tokens need at least four logprobs");
        }
        unchecked = request.unknown_sampler.as_deref().or(unchecked);
    }
    found.truncate(3);
    if examined > 0 || !found.is_empty() {
        case.check(Check::Output, CheckResult::ran(Examined::records("choice", examined), found));
    } else if requests.iter().any(|it| it.breach.is_some()) {
        unchecked = Some("its logits are wrong");
    } else {
        unchecked
            .get_or_insert("without the largest logprob, a greedy token is judged by parity alone");
    }
    unchecked.into_iter().for_each(|why| case.check(Check::Output, CheckResult::not_run(why)));
}
