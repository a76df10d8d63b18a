//! The first place where two runs part, whatever their sharding and chunking. It reads journals,
//! and knows nothing of the engines that wrote them.

mod noise;
mod run;
mod shares;
mod side;
mod tensors;
#[cfg(test)]
mod tests;

use anyhow::{Context, Result, bail, ensure};
pub use run::Run;
use side::Side;
use tensors::Walk;
use tpgate_base::{
    ids::Site,
    text::{nearest, printable},
};
use tpgate_evidence::{Check, Finding, FindingKind, Real, trace_journal::Sequence};
use tpgate_numerics::precision::Precision;

use crate::verdict::{
    CaseBuilder, CheckResult, Examined, RankInfo, RunInfo, Verdict, VerdictBuilder,
};

/// The checks that every compared case must report.
const CHECKS: &[Check] = &[Check::RollCall, Check::Prompt, Check::Parity, Check::Output];

/// The run whose ranks the verdict speaks of: the more finely sharded, or else the second.
fn suspect(runs: [&Run; 2]) -> usize {
    usize::from(runs[1].world >= runs[0].world)
}

pub fn compare(
    runs: [&Run; 2],
    only: Option<&str>,
    precision: Option<Precision>,
) -> Result<Verdict> {
    let ours = runs[suspect(runs)];
    let hellos = || ours.journals.values().filter_map(|journal| journal.hello.as_ref());
    let first = hellos().next();
    let mut verdict = VerdictBuilder::new(RunInfo {
        world_size: ours.world,
        backend: first.map_or("unknown".to_owned(), |hello| hello.backend.to_string()),
        collective: first.map_or("unknown", |hello| &hello.collective).to_owned(),
        ranks: hellos().map(RankInfo::of).collect(),
    });
    verdict.missing_ranks(ours.missing.clone());
    verdict.invalidate(runs.iter().flat_map(|run| run.findings.clone()));
    let compared = cases(runs, only, precision, &mut verdict);
    // A broken run explains why there is nothing to compare, and fails the gate for it.
    if runs.iter().all(|run| run.findings.is_empty()) {
        compared?;
    }
    let mut verdict = verdict.finish();
    verdict.injected = runs.iter().find_map(|run| run.injected.clone());
    Ok(verdict)
}

fn cases(
    runs: [&Run; 2],
    only: Option<&str>,
    precision: Option<Precision>,
    verdict: &mut VerdictBuilder,
) -> Result<()> {
    let [a, b] = runs.map(Run::cases);
    for (run, cases) in runs.iter().zip([&a, &b]) {
        ensure!(!cases.is_empty(), "{}: it ran no case, so there is nothing to compare", run.label);
    }
    let (mut pairs, mut unpaired) = pair(a, b);
    if let Some(name) = only {
        let known = pairs
            .iter()
            .flatten()
            .chain(unpaired.iter().map(|it| &it.1))
            .map(|case| case.name.as_str());
        let near = nearest(name, known);
        ensure!(near == name, "--case {name:?} selects nothing; did you mean {near:?}?");
        pairs.retain(|pair| pair.iter().any(|case| case.name == name));
        unpaired.retain(|(_, case)| case.name == name && pairs.is_empty());
    }
    if pairs.is_empty() {
        bail!("{} and {} have no case with the same name or prompt", runs[0].label, runs[1].label);
    }
    for [a, b] in pairs {
        let (case, note) = case(&[Side::new(runs[0], a), Side::new(runs[1], b)], precision)?;
        verdict.case(case);
        verdict.notes(note);
    }
    for (side, Sequence { name, .. }) in unpaired {
        let why = format!("only {} has this case; --case compares one alone", runs[side].label);
        let mut case = CaseBuilder::new(name, CHECKS);
        case.finding(Finding::new(FindingKind::MissingEvidence, [], why.clone()));
        verdict.case_not_run(case, &why, false);
    }
    Ok(())
}

type Paired<'a> = (Vec<[&'a Sequence; 2]>, Vec<(usize, &'a Sequence)>);

/// Pairs cases by name, then by prompt; two lone cases are a pair in any event.
fn pair<'a>(mut a: Vec<&'a Sequence>, mut b: Vec<&'a Sequence>) -> Paired<'a> {
    let lone = a.len() == 1 && b.len() == 1;
    let named = |x: &Sequence, y: &Sequence| lone || x.name == y.name;
    let prompted = |x: &Sequence, y: &Sequence| x.tokens[..x.prompt] == y.tokens[..y.prompt];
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
fn case(sides: &[Side; 2], precision: Option<Precision>) -> Result<(CaseBuilder, Option<String>)> {
    let ours = &sides[suspect(sides.each_ref().map(|side| side.run))];
    let [a, b] = sides.each_ref().map(|side| side.sequence);
    let mut case = CaseBuilder::new(&ours.sequence.name, CHECKS);
    let (prompt, generated) = ours.sequence.tokens.split_at(ours.sequence.prompt);
    (case.details.prompt_token_ids, case.details.token_ids) = (prompt.into(), generated.into());

    let shared = a.tokens.iter().zip(&b.tokens).take_while(|(a, b)| a == b).count();
    let mut astray = sides.iter().find_map(Side::astray);
    let absent = astray.take_if(|finding| finding.check == Check::RollCall);
    let other_prompt = astray.take_if(|finding| finding.check == Check::Prompt).or_else(|| {
        let differs = absent.is_none() && shared < a.prompt.max(b.prompt);
        differs.then(|| other_token(sides, FindingKind::WrongPrompt, shared, ""))
    });
    case.check(Check::RollCall, CheckResult::ran(ours.journals(), absent));
    case.check(Check::Prompt, CheckResult::ran(Examined::records("prompt", shared), other_prompt));
    if case.failed(Check::RollCall) || case.failed(Check::Prompt) {
        return Ok((case, None));
    }

    let precision = noise_of(sides, precision)?;
    let mut walk = Walk::new(sides, &a.tokens[..shared], precision);
    let found = walk.first_difference().or(astray);
    case.check(Check::Parity, CheckResult::ran(Examined::records("trace", walk.heat.len()), found));
    if !case.failed(Check::Parity) {
        case.check(Check::Output, continuation(sides, shared, &walk));
    }
    let agree = !(case.failed(Check::Parity) || case.failed(Check::Output));
    let note = agree.then(|| coverage(&walk, shared, &ours.sequence.name));
    (case.details.precision, case.details.error_over_bound) = (Some(precision), walk.heat);
    Ok((case, note))
}

/// The precision whose rounding the two runs may differ by.
fn noise_of(sides: &[Side; 2], asked: Option<Precision>) -> Result<Precision> {
    let numerics = |side: &Side| {
        let (label, name) = (&side.run.label, &side.sequence.name);
        ensure!(
            side.traced() > 0,
            "{label}: case {name:?} has no layer's result, so there is nothing to compare; run it with tracing on"
        );
        side.numerics().with_context(|| format!("{label}: no `model` line gives the precision"))
    };
    let (a, b) = (numerics(&sides[0])?, numerics(&sides[1])?);
    ensure!(
        sides.iter().all(|side| !side.sequence.tokens.is_empty()),
        "no `fed` line gives the tokens"
    );
    let backend =
        |side: &Side| Some(side.run.journals.values().next()?.hello.as_ref()?.backend.clone());
    let exact = a == b && a.exact && backend(&sides[0]) == backend(&sides[1]);
    Ok(asked.unwrap_or(if exact { Precision::Fp32 } else { a.precision.max(b.precision) }))
}

fn other_token(sides: &[Side; 2], kind: FindingKind, position: usize, evidence: &str) -> Finding {
    let [a, b] = sides.each_ref().map(|Side { run, sequence, .. }| {
        let token =
            sequence.tokens.get(position).map_or("nothing".to_owned(), |id| format!("id {id}"));
        format!("{} has {token}, with a prompt of {} tokens", run.label, sequence.prompt)
    });
    let what = if kind == FindingKind::WrongPrompt { "prompts" } else { "continuations" };
    let message = format!("the {what} differ at token {position}\n{a}\n{b}{evidence}");
    Finding { token_index: Some(position), ..Finding::new(kind, [], message) }
}

fn continuation(sides: &[Side; 2], shared: usize, walk: &Walk) -> CheckResult {
    let all = |test: &dyn Fn(&Sequence) -> bool| sides.iter().all(|side| test(side.sequence));
    let prompt = sides.iter().map(|side| side.sequence.prompt).fold(0, usize::max);
    let generated = Examined::records("generated token", shared.saturating_sub(prompt));
    if !all(&|it| it.tokens.len() > shared) {
        let why =
            (shared <= prompt).then(|| "the runs do not both go on past the prompt".to_owned());
        return CheckResult::ran(generated, []).unless_skipped(why);
    }
    // If each took its largest logit and the logits agree, the two tokens nearly tie.
    if all(&|it| it.greedy.contains(&shared)) && walk.scored.contains(&shared.saturating_sub(1)) {
        return CheckResult::not_run(format!(
            "the runs take different sides of a near tie at token {shared}"
        ));
    }
    let evidence =
        "\nwhat was traced before it agrees, and nothing shows a near tie; is either run sampled?";
    CheckResult::ran(generated, [other_token(sides, FindingKind::OutputDiffers, shared, evidence)])
}

fn coverage(walk: &Walk, shared: usize, case: &str) -> String {
    let unseen = [Site::EMBED, Site::LOGITS]
        .into_iter()
        .filter(|site| walk.heat.iter().all(|heat| heat.site != *site));
    format!(
        "{}: {} sites agree on {} of {shared} tokens, with noise of {}{}",
        printable(case),
        walk.heat.len(),
        walk.traced,
        Real(walk.noise.level),
        unseen.map(|site| format!("; {site} not compared")).collect::<String>()
    )
}
