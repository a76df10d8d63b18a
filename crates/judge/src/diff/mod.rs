//! `tpgate diff`: finds the first point at which two traced runs diverge, even if they are sharded
//! or chunked differently. It reads only journals, and knows nothing about the engines that wrote
//! them.

mod noise;
mod run_case;
mod shards;
mod tensors;
#[cfg(test)]
mod tests;
mod tokens;

use anyhow::{Context, Result, bail, ensure};
use run_case::RunCase;
use tensors::SiteComparison;
use tpgate_base::{
    ids::{Op, Site},
    text::{printable, ranks, shell_word, suggest_name},
};
use tpgate_evidence::{Check, Finding, FindingKind, Real, trace_journal::Sequence};
use tpgate_numerics::precision::Precision;

pub use crate::traced::Run;
use crate::{
    traced::origin,
    verdict::{CaseBuilder, CheckResult, Examined, UsersText, Verdict, VerdictBuilder},
};

/// The checks that every compared case must report.
const CHECKS: &[Check] = &[Check::RollCall, Check::Prompt, Check::Parity, Check::Output];

/// The index of the run whose ranks the verdict reports on. That is the run with more ranks, or the
/// second run if they have equally many.
fn subject_index(runs: [&Run; 2]) -> usize {
    usize::from(runs[1].world >= runs[0].world)
}

pub fn compare(
    runs: [&Run; 2],
    only: Option<&str>,
    precision: Option<Precision>,
    text: UsersText,
) -> Result<Verdict> {
    let overlap = origin::overlap(runs)?;
    let subject = runs[subject_index(runs)];
    let mut verdict = VerdictBuilder::new(subject.info());
    verdict.missing_ranks(subject.missing.clone());
    // tpgate's own runs have only the prompts that whoever compares them gave it.
    let has_users = runs.iter().any(|run| run.is_tapped);
    let text = if has_users { text } else { UsersText::Shown };
    if has_users {
        verdict.users_text(text);
    }
    let damage = runs.iter().flat_map(|run| [run.findings.clone(), run.endings(text)].concat());
    let damage = Vec::from_iter(damage);
    verdict.invalidate(damage.clone());
    let failures = runs.iter().filter_map(|run| own_failure(run, text));
    let failures: Vec<Finding> = failures.chain(overlap.finding).collect();
    verdict.invalidate(failures.clone());
    verdict.notes(runs.iter().flat_map(|run| run.notes.clone()).chain(overlap.note));
    if let Err(error) = cases(runs, only, precision, text, &mut verdict) {
        // A run that is broken or failed fails the gate, even if there was nothing to compare.
        if failures.is_empty() && damage.is_empty() {
            return Err(error);
        }
        verdict.notes([printable(&format!("{error:#}"))]);
    }
    // The first finding is taken as the cause, and it should say where the runs diverge.
    verdict.sort_findings(|finding| failures.contains(finding));
    let mut verdict = verdict.finish();
    verdict.injected = runs.iter().find_map(|run| run.injected.clone());
    Ok(verdict)
}

/// Why one of tpgate's own runs failed its checks. It may have had a recorded request's prompt, so
/// a message that can quote that is left to `tpgate check`.
fn own_failure(run: &Run, text: UsersText) -> Option<Finding> {
    let (cause, label) = (run.failure.clone()?, &run.label);
    let may_quote = matches!(cause.check, Check::Prompt | Check::Output | Check::Weights);
    let why = match may_quote && text == UsersText::Hidden {
        true => format!("its {} check did", cause.check),
        false => cause.message.clone(),
    };
    let message = format!(
        "{label} failed its own checks: {why}\n`tpgate check {}` gives its whole report",
        shell_word(label)
    );
    Some(Finding { message, ..cause })
}

fn cases(
    runs: [&Run; 2],
    only: Option<&str>,
    precision: Option<Precision>,
    text: UsersText,
    verdict: &mut VerdictBuilder,
) -> Result<()> {
    let [a, b] = runs.map(Run::cases);
    for (run, cases) in runs.iter().zip([&a, &b]) {
        ensure!(!cases.is_empty(), "{}: it ran no case, so there is nothing to compare", run.label);
    }
    let has_gaps = runs.map(|run| run.taps().iter().any(|tap| tap.has_gaps()));
    let (mut pairs, mut unpaired) = pair(a, b, has_gaps == [false; 2]);
    if let Some(name) = only {
        let cases = pairs.iter().flatten().chain(unpaired.iter().map(|entry| &entry.1));
        let known = cases.map(|case| case.name.as_str());
        ensure!(
            known.clone().any(|case| case == name),
            "--case {name:?} selects nothing; {}",
            suggest_name(name, known)
        );
        pairs.retain(|pair| pair.iter().any(|case| case.name == name));
        unpaired.clear();
    }
    if pairs.is_empty() {
        bail!("{} and {} have no case with the same name or prompt", runs[0].label, runs[1].label);
    }
    for [a, b] in pairs {
        if let Some(why) = a.unfollowed.as_ref().or(b.unfollowed.as_ref()) {
            not_compared(verdict, &b.name, &printable(why));
            continue;
        }
        if a.lacks_prefix || b.lacks_prefix {
            let why = "a recording lacks the rows that computed its cached prefix";
            verdict.case_not_run(CaseBuilder::new(&b.name, CHECKS), why, true);
            continue;
        }
        let sides = [RunCase::new(runs[0], a, text), RunCase::new(runs[1], b, text)];
        let (mut case, note) = case(&sides, precision)?;
        case.partial = (a.is_cut || b.is_cut).then(|| "a recording ends before it does".to_owned());
        verdict.case(case);
        verdict.notes(note);
        verdict.notes(sides.iter().filter_map(untraced_ranks));
    }
    for (side, Sequence { name, .. }) in unpaired {
        if has_gaps[1 - side] {
            let why = format!("the budget of {} has left it out", runs[1 - side].label);
            verdict.case_not_run(CaseBuilder::new(name, CHECKS), &why, true);
            continue;
        }
        let why = format!("only {} has this case; --case compares one alone", runs[side].label);
        not_compared(verdict, name, &why);
    }
    Ok(())
}

fn not_compared(verdict: &mut VerdictBuilder, name: &str, why: &str) {
    let mut case = CaseBuilder::new(name, CHECKS);
    case.finding(Finding::new(FindingKind::MissingEvidence, [], why.to_owned()));
    verdict.case_not_run(case, why, false);
}

/// The pairs of matching cases, and the unmatched cases with the index of their run.
type Paired<'a> = (Vec<[&'a Sequence; 2]>, Vec<(usize, &'a Sequence)>);

/// Pairs cases by name, and then by prompt. If the runs `have_all` their cases and each has only
/// one, the two are always paired.
fn pair<'a>(mut a: Vec<&'a Sequence>, mut b: Vec<&'a Sequence>, have_all: bool) -> Paired<'a> {
    let lone = have_all && a.len() == 1 && b.len() == 1;
    let named = |x: &Sequence, y: &Sequence| lone || x.name == y.name;
    let prompted =
        |x: &Sequence, y: &Sequence| x.tokens[..x.prompt_len] == y.tokens[..y.prompt_len];
    let mut pairs = Vec::new();
    for alike in [&named as &dyn Fn(&Sequence, &Sequence) -> bool, &prompted] {
        a.retain(|&x| {
            let partner = b.iter().position(|y| alike(x, y)).map(|at| b.remove(at));
            pairs.extend(partner.map(|y| [x, y]));
            partner.is_none()
        });
    }
    (pairs, a.into_iter().map(|x| (0, x)).chain(b.into_iter().map(|y| (1, y))).collect())
}

/// Compares one case. If the runs agree, it also gives a note on how much was compared.
fn case(
    sides: &[RunCase; 2],
    precision: Option<Precision>,
) -> Result<(CaseBuilder, Option<String>)> {
    let subject = &sides[subject_index(sides.each_ref().map(|side| side.run))];
    let [a, b] = sides.each_ref().map(|side| side.sequence);
    let mut case = CaseBuilder::new(&subject.sequence.name, CHECKS);
    let (prompt, generated) = subject.sequence.tokens.split_at(subject.sequence.prompt_len);
    (case.details.prompt_token_ids, case.details.token_ids) = (prompt.into(), generated.into());

    let common_len = a.tokens.iter().zip(&b.tokens).take_while(|(a, b)| a == b).count();
    let mut rank_mismatch = sides.iter().find_map(RunCase::rank_mismatch);
    let absent = rank_mismatch.take_if(|finding| finding.check == Check::RollCall);
    let other_prompt =
        rank_mismatch.take_if(|finding| finding.check == Check::Prompt).or_else(|| {
            let differs = absent.is_none() && common_len < a.prompt_len.max(b.prompt_len);
            let differs = differs && !tokens::recording_ends(sides, common_len);
            differs.then(|| tokens::prompts_differ(sides, common_len))
        });
    case.check(Check::RollCall, CheckResult::ran(subject.journals(), absent));
    let prompt = Examined::records("prompt", common_len);
    case.check(Check::Prompt, CheckResult::ran(prompt, other_prompt));
    if case.failed(Check::RollCall) || case.failed(Check::Prompt) {
        return Ok((case, None));
    }

    let precision = noise_precision(sides, precision)?;
    let mut comparison = SiteComparison::new(sides, &a.tokens[..common_len], precision);
    let found = comparison.first_difference().or(rank_mismatch);
    let found = found.or_else(|| sides.iter().find_map(RunCase::not_finite));
    let traces = Examined::records("trace", comparison.site_errors.len());
    case.check(Check::Parity, CheckResult::ran(traces, found));
    if !case.failed(Check::Parity) {
        let noise = comparison.noise.level;
        case.check(Check::Output, tokens::check(sides, common_len, precision, noise));
    }
    let agree = !(case.failed(Check::Parity) || case.failed(Check::Output));
    let note = agree.then(|| coverage(&comparison, common_len, &subject.sequence.name));
    (case.details.precision, case.details.error_over_bound) =
        (Some(precision), comparison.site_errors);
    Ok((case, note))
}

/// The precision whose rounding error is allowed between the two runs.
fn noise_precision(sides: &[RunCase; 2], asked: Option<Precision>) -> Result<Precision> {
    let numerics = |side: &RunCase| {
        let (label, name) = (&side.run.label, &side.sequence.name);
        ensure!(
            side.traced_len() > 0,
            "{label}: case {name:?} has no layer's result, so there is nothing to compare; run \
             it with tracing on"
        );
        side.numerics().with_context(|| format!("{label}: no `model` line gives the precision"))
    };
    let (a, b) = (numerics(&sides[0])?, numerics(&sides[1])?);
    ensure!(
        sides.iter().all(|side| !side.sequence.tokens.is_empty()),
        "no `fed` line gives the tokens"
    );
    let backend =
        |side: &RunCase| Some(side.run.journals.values().next()?.hello.as_ref()?.backend.clone());
    let exact = a == b && a.exact && backend(&sides[0]) == backend(&sides[1]);
    Ok(asked.unwrap_or(if exact { Precision::Fp32 } else { a.precision.max(b.precision) }))
}

fn untraced_ranks(side: &RunCase) -> Option<String> {
    let (untraced, label) = (side.untraced_ranks(), &side.run.label);
    let who = (!untraced.is_empty()).then(|| ranks(&untraced))?;
    Some(format!("{who} of {label} traced nothing, so only tokens were compared there"))
}

fn coverage(comparison: &SiteComparison, common_len: usize, case: &str) -> String {
    let unseen = [Site::EMBED, Site::LOGITS]
        .into_iter()
        .filter(|site| comparison.site_errors.iter().all(|errors| errors.site != *site));
    let has_experts = comparison.site_errors.iter().any(|errors| errors.site.op == Op::Moe);
    let rerouted = match has_experts && comparison.noise.rounds_to_16_bits {
        true => "; at blocks of experts, a minority of tokens may differ, as near ties cause",
        false => "",
    };
    format!(
        "{}: {} sites agree on {} of {common_len} tokens, with noise of {}{}{rerouted}",
        printable(case),
        comparison.site_errors.len(),
        comparison.traced_len,
        Real(comparison.noise.level),
        unseen.map(|site| format!("; {site} not compared")).collect::<String>()
    )
}
