//! The first place where two runs part, whatever their sharding and chunking. It reads journals,
//! and knows nothing of the engines that wrote them.

mod journal;
mod noise;
mod run;
mod shares;
mod side;
mod tensors;
#[cfg(test)]
mod tests;

use anyhow::{Context, Result, bail, ensure};
use journal::Sequence;
pub use run::{Run, is_tapped};
use side::Side;
use tensors::Walk;
use tpgate_base::{
    ids::Site,
    text::{nearest, printable},
};
use tpgate_evidence::{Check, Finding, Real};
use tpgate_numerics::precision::Precision;

use crate::verdict::{CaseVerdict, NotRun, Outcome, RankInfo, Verdict};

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
    let seat = |hello: &tpgate_evidence::Hello| {
        let (host, device, facts) = (hello.host.clone(), hello.device.clone(), hello.facts.clone());
        RankInfo { rank: hello.rank, host, device, facts, ..RankInfo::default() }
    };
    let mut verdict = Verdict {
        world_size: ours.world,
        backend: hellos().next().map_or("unknown", |hello| &hello.backend).to_owned(),
        collective: hellos().next().map_or("unknown", |hello| &hello.collective).to_owned(),
        missing_ranks: ours.missing.clone(),
        ranks: hellos().map(seat).collect(),
        injected: runs.iter().find_map(|run| run.injected.clone()),
        ..Verdict::default()
    };
    let broken: Vec<Finding> = runs.iter().flat_map(|run| run.findings.clone()).collect();
    // A broken run explains why there is nothing to compare, and fails the gate for it.
    let compared = cases(runs, only, precision, &mut verdict);
    if broken.is_empty() {
        compared?;
    } else {
        verdict
            .cases
            .iter_mut()
            .filter(|case| case.verdict == Outcome::Pass)
            .for_each(|case| case.verdict = Outcome::Fail);
    }
    verdict.findings.splice(..0, broken);
    Ok(verdict.conclude())
}

fn cases(
    runs: [&Run; 2],
    only: Option<&str>,
    precision: Option<Precision>,
    verdict: &mut Verdict,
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
        case(&[Side::new(runs[0], a), Side::new(runs[1], b)], precision, verdict)?;
    }
    for (side, Sequence { name, .. }) in unpaired {
        let why = format!("only {} has this case; --case compares one alone", runs[side].label);
        let finding = Finding::new(Check::RollCall, [], why.clone());
        verdict.findings.push(Finding { case: Some(name.clone()), ..finding });
        let name = name.clone();
        verdict.cases.push(CaseVerdict {
            name,
            verdict: Outcome::NotRun,
            why: Some(why),
            ..CaseVerdict::default()
        });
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

fn case(sides: &[Side; 2], precision: Option<Precision>, verdict: &mut Verdict) -> Result<()> {
    let ours = sides[suspect(sides.each_ref().map(|side| side.run))].sequence;
    let [a, b] = sides.each_ref().map(|side| side.sequence);
    let (prompt, generated) = ours.tokens.split_at(ours.prompt);
    let mut case = CaseVerdict {
        name: ours.name.clone(),
        prompt_token_ids: prompt.to_vec(),
        token_ids: generated.to_vec(),
        checks_run: vec![Check::RollCall, Check::Prompt],
        ..CaseVerdict::default()
    };
    let shared = a.tokens.iter().zip(&b.tokens).take_while(|(a, b)| a == b).count();
    let astray = sides.iter().find_map(Side::astray);
    let found = match astray {
        Some(astray) if astray.check != Check::Output => Some(astray),
        _ if shared < a.prompt.max(b.prompt) => Some(other_token(sides, Check::Prompt, shared, "")),
        _ => {
            let precision = noise_of(sides, precision)?;
            case.precision = Some(precision);
            let mut walk = Walk::new(sides, &a.tokens[..shared], precision);
            let found = walk.first_difference().or(astray);
            let found = found.or_else(|| continuation(sides, shared, &walk, &mut case));
            verdict.notes.extend(found.is_none().then(|| coverage(&walk, shared, &case)));
            case.checks_run.push(Check::Parity);
            case.error_over_bound = walk.heat;
            found
        }
    };
    case.verdict = if found.is_none() { Outcome::Pass } else { Outcome::Fail };
    verdict.findings.extend(found.map(|found| Finding { case: Some(case.name.clone()), ..found }));
    verdict.cases.push(case);
    Ok(())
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

fn other_token(sides: &[Side; 2], check: Check, position: usize, evidence: &str) -> Finding {
    let [a, b] = sides.each_ref().map(|Side { run, sequence, .. }| {
        let token =
            sequence.tokens.get(position).map_or("nothing".to_owned(), |id| format!("id {id}"));
        format!("{} has {token}, with a prompt of {} tokens", run.label, sequence.prompt)
    });
    let what = if check == Check::Prompt { "prompts" } else { "continuations" };
    let message = format!("the {what} differ at token {position}\n{a}\n{b}{evidence}");
    Finding { token_index: Some(position), ..Finding::new(check, [], message) }
}

fn continuation(
    sides: &[Side; 2],
    shared: usize,
    walk: &Walk,
    case: &mut CaseVerdict,
) -> Option<Finding> {
    let all = |test: &dyn Fn(&Sequence) -> bool| sides.iter().all(|side| test(side.sequence));
    let mut skip = |why: String| case.checks_not_run.push(NotRun { check: Check::Output, why });
    if all(&|it| it.tokens.len() > shared) {
        // If each took its largest logit and the logits agree, the two tokens nearly tie.
        if !(all(&|it| it.greedy.contains(&shared))
            && walk.scored.contains(&shared.saturating_sub(1)))
        {
            case.checks_run.push(Check::Output);
            let evidence = "\nwhat was traced before it agrees, and nothing shows a near tie; is either run sampled?";
            return Some(other_token(sides, Check::Output, shared, evidence));
        }
        skip(format!("the runs take different sides of a near tie at token {shared}"));
    } else if all(&|it| it.prompt < shared) {
        case.checks_run.push(Check::Output);
    } else {
        skip("the runs do not both go on past the prompt".to_owned());
    }
    None
}

fn coverage(walk: &Walk, shared: usize, case: &CaseVerdict) -> String {
    let unseen = [Site::EMBED, Site::LOGITS]
        .into_iter()
        .filter(|site| walk.heat.iter().all(|heat| heat.site != *site));
    format!(
        "{}: {} sites agree on {} of {shared} tokens, with noise of {}{}",
        printable(&case.name),
        walk.heat.len(),
        walk.traced,
        Real(walk.noise.level),
        unseen.map(|site| format!("; {site} not compared")).collect::<String>()
    )
}
