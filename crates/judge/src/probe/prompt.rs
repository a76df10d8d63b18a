//! The `prompt` check: the server's ids, or else its count, against the checkpoint's own template
//! and tokenizer.

use tpgate_evidence::{Finding, FindingKind, probe::Exchange};

use super::case::Judged;
use crate::{
    oracles::quoted,
    verdict::{CheckResult, Examined},
};

const ADVICE: &str =
    "look at the server's chat template, its tokenizer and its limit on a prompt's length";

pub fn check(requests: &[Judged]) -> CheckResult {
    let answers = requests.iter().filter_map(|it| it.exchange.answer());
    let told = answers.filter(|it| it.prompt_ids.is_some() || it.prompt_tokens.is_some()).count();
    let found =
        requests.iter().find_map(|it| of_server(it.exchange).or_else(|| of_manifest(it.exchange)));
    let untold =
        (told == 0).then(|| "the server gave neither the prompt's ids nor their count".to_owned());
    CheckResult::ran(Examined::records("prompt", told), found).unless_skipped(untold)
}

fn of_server(exchange: &Exchange) -> Option<Finding> {
    let (answer, right) = (exchange.answer()?, &exchange.request.prompt);
    let finding = |message| Finding::new(FindingKind::WrongPrompt, [], message);
    let Some(ids) = answer.prompt_ids.as_ref().filter(|it| *it != right) else {
        let count = answer.prompt_tokens.filter(|it| *it != right.len())?;
        return Some(finding(format!(
            "the server counts {count} tokens in the prompt, and the checkpoint gives {}\n{ADVICE}",
            right.len()
        )));
    };
    let at = ids.iter().zip(right).take_while(|(a, b)| a == b).count();
    let [own, known] = exchange.difference.clone().unwrap_or_default();
    let message = format!(
        "the server has another prompt than the checkpoint gives, from token {at} on\n\
         the server: {} tokens, {}\nthe checkpoint: {} tokens, {}\n{ADVICE}",
        ids.len(),
        quoted(&own),
        right.len(),
        quoted(&known)
    );
    Some(finding(message).at_token(at))
}

fn of_manifest(exchange: &Exchange) -> Option<Finding> {
    let (oracle, prompt) = (exchange.request.oracle.as_ref()?, &exchange.request.prompt);
    let other =
        oracle.prompts().find(|(_, ids)| ids != prompt).map(|(source, ids)| (source, ids.len()));
    let miscounted = oracle.prompt_tokens.filter(|it| *it != prompt.len());
    let (source, count) = other.or(miscounted.map(|it| ("`expected_prompt_tokens`", it)))?;
    let message = format!(
        "the prompt has {} tokens, and differs from {source}, which has {count}",
        prompt.len()
    );
    Some(Finding::new(FindingKind::WrongPrompt, [], message))
}
