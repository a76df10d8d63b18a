//! The `parity` check: each request's logprobs against their bounds, and the cause that the fixed
//! prompts' errors lean towards.

use tpgate_base::text;
use tpgate_evidence::{
    Check, Finding, FindingKind,
    cause::{Cause, Scaled},
    measurement::Phase,
    probe::{Lean, ProbeRun},
};

use super::case::Judged;
use crate::{
    measured,
    verdict::{CaseBuilder, CheckResult, Examined},
};

pub const FITS: &str = "the cause that fits: ";

pub fn during(phases: &[Phase]) -> String {
    Vec::from_iter(phases.iter().copied().map(measured::during)).join(" and ")
}

pub fn check(run: &ProbeRun, requests: &[Judged], case: &mut CaseBuilder) {
    let wrong = requests.iter().filter_map(|it| Some((it.breach?.reading.position, it)));
    let breach = wrong
        .clone()
        .min_by_key(|it| it.0)
        .and_then(|it| of_breach(it.1, wrong.count(), requests.len()));
    let is_fixed = requests.iter().any(|it| it.exchange.request.is_fixed);
    let lean = run.round.lean.as_ref().filter(|it| is_fixed && it.is_beyond());
    let found = match lean {
        Some(lean) if lean.cause.is_some() || breach.is_none() => Some(of_lean(lean)),
        _ => breach,
    };
    let best = run.round.sensitivity.iter().map(|it| it.at_all.0).reduce(f32::min);
    case.details.smallest_fault = best.filter(|it| is_fixed && run.world.is_some() && *it < 1.0);
    let rows =
        requests.iter().filter_map(|it| it.exchange.measured.as_ref()).map(|it| it.rows).sum();
    let none =
        (rows == 0).then(|| "its answers have no logprobs or greedy tokens to compare".to_owned());
    case.partial = case.partial.take().or(none.clone());
    case.check(
        Check::Parity,
        CheckResult::ran(Examined::records("logprob", rows), found).unless_skipped(none),
    );

    let mut after_prefix =
        requests.iter().map(|it| it.exchange).filter(|it| it.request.follows_prefix).peekable();
    if after_prefix.peek().is_some() && !after_prefix.any(|it| it.hit_the_cache()) {
        case.check(
            Check::Parity,
            CheckResult::not_run("the server read nothing from a prefix cache"),
        );
    }
}

fn of_breach(judged: &Judged, wrong: usize, all: usize) -> Option<Finding> {
    let (breach, exchange) = (judged.breach?, judged.exchange);
    let (position, phase) = (breach.reading.position, measured::during(breach.reading.phase));
    let what = match exchange.answer()?.logprobs.is_empty() {
        true => "the logit that its greedy token needs",
        false => "its row of logprobs",
    };
    let mut lines = vec![
        format!("the server is wrong from token {position} on, {phase}"),
        measured::describe(what, breach),
        format!(
            "that prompt has {} tokens; wrong requests: {wrong} of {all}",
            exchange.request.prompt.len()
        ),
    ];
    if let Some(Cause::Setting(setting)) = exchange.measured.as_ref()?.cause {
        lines.push(format!("{FITS}{}", measured::setting(setting)));
    }
    Some(Finding::new(FindingKind::WrongPartial, [], lines.join("\n")).at_token(position))
}

fn of_lean(lean: &Lean) -> Finding {
    let Lean { phases, tokens, size, bound, cause, site, ranks } = lean;
    let who = match ranks.len() {
        0 => "the server".to_owned(),
        1 => text::ranks(ranks),
        _ => format!("each of {}", text::ranks(ranks)),
    };
    let place = site.map(|it| format!(" at {it}")).unwrap_or_default();
    let fits = match cause {
        Some(Cause::Setting(setting)) => format!("{FITS}{}", measured::setting(*setting)),
        Some(Cause::Factor(_, times)) if site.is_some_and(|it| it.layer.is_none()) => {
            format!("{FITS}the logits are {times:.3} times what they should be, as a temperature would make them")
        }
        Some(Cause::Factor(_, times)) if !ranks.is_empty() => format!("{FITS}{}", measured::factor(Scaled::Output, *times)),
        Some(_) if site.is_some() => format!("{FITS}a factor on some of that block's output; --world and more --tokens can name a rank"),
        _ => "no one cause fits better than all others; more --tokens may find it, and so may `tpgate audit`".to_owned(),
    };
    let message = format!(
        "{who} is wrong{place}, {}\nits logprobs lean one way over {tokens} tokens: by {size}, where the bound is {bound}\n{fits}",
        during(phases)
    );
    let finding = Finding::new(FindingKind::WrongPartial, ranks.clone(), message);
    site.iter().fold(finding, |it, site| it.at(*site))
}
