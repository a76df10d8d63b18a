//! The `output` check. The ranks must agree on the generated tokens, which must obey the case's
//! sampling settings and match its expected outputs.

use tpgate_base::{
    ids::{Rank, Site},
    text,
    vote::Vote,
};
use tpgate_evidence::{
    Finding,
    FindingKind::{InvalidOutput, OutputDiffers, WrongOutput},
    Output, Pick, Real, Task,
};
use tpgate_numerics::{precision::Precision, standing::Standing};

use super::{case::CaseEvidence, prompt::excerpt};
use crate::{oracles, verdict::CheckResult};

/// What is wrong with an output on which the ranks agree, and at which generated token.
type Miss = (String, Option<usize>);

pub fn check(evidence: &CaseEvidence) -> CheckResult {
    let (oracle, settings) = (&evidence.record.oracle, &evidence.record.settings);
    let runs: Vec<_> = evidence.runs().map(|run| evidence.outputs(run)).collect();
    let mut findings = Vec::from_iter(runs.iter().find_map(|run| disagreement(evidence, run)));
    // A fault that all ranks have in common names no rank.
    let mut add = |kind, miss: Option<Miss>| {
        let Some((message, token_index)) = miss else { return };
        findings.push(Finding { token_index, ..Finding::new(kind, [], message) });
    };
    let outputs: Vec<&Output> = runs.iter().filter_map(|run| Some(run.first()?.1)).collect();
    add(InvalidOutput, outputs.iter().find_map(|output| violates_settings(evidence, output)));
    if let Some(first) = outputs.first() {
        let mut repeats = outputs.iter().enumerate().filter(|_| !evidence.setup.sum_order_varies);
        add(OutputDiffers, repeats.find_map(|(run, repeat)| repeat_differs(first, run, repeat)));
        add(WrongOutput, against_golden(evidence, first));
        for miss in oracles::text_misses(oracle, Some(&first.tokens()), Some(&first.text)) {
            add(WrongOutput, Some((miss, None)));
        }
    }
    let examined = evidence.on_each_rank("output", |_, case_log| {
        case_log.runs.iter().filter(|run| run.output.is_some()).count() == settings.runs.max(1)
    });
    let golden = oracle
        .golden
        .as_ref()
        .is_some_and(|golden| !golden.steps.is_empty() || golden.embedding.is_some());
    let listed = oracle.continuation_token_ids.is_some()
        || oracle.continuation_text.is_some()
        || oracle.answers.is_some();
    let no_oracle = (!golden && !listed && settings.sampling.is_none()).then(|| {
        let were_compared = settings.runs > 1 && !evidence.setup.sum_order_varies;
        let repeats = if were_compared { "the repeats agree, but " } else { "" };
        format!("{repeats}no golden or expected continuation vouches for the answer")
    });
    CheckResult::ran(examined, findings).unless_vacuous(no_oracle)
}

fn disagreement(evidence: &CaseEvidence, outputs: &[(Rank, &Output)]) -> Option<Finding> {
    let longest = outputs.iter().map(|(_, output)| output.picks.len()).max()?;
    let by_token = (0..longest).find_map(|index| {
        let vote = Vote::of(outputs.iter().map(|(rank, output)| {
            (*rank, output.picks.get(index).map(|pick| (pick.own, pick.taken)))
        }));
        let dissent = vote.dissent()?;
        let shown = |pick: &Option<(_, _)>| {
            pick.map_or("nothing".to_owned(), |(picked, _)| format!("id {picked}"))
        };
        let what = format!(
            "picked {} as generated token {index}, and {} picked {}",
            shown(dissent.odd),
            text::ranks(dissent.majority),
            shown(dissent.usual)
        );
        let finding = evidence.outvoted(OutputDiffers, &dissent, &what)?;
        Some(finding.at(Site::LOGITS).at_token(index))
    });
    by_token.or_else(|| {
        let vote = Vote::of(
            outputs.iter().map(|(rank, output)| (*rank, (output.logits_digest, &output.text))),
        );
        let dissent = vote.dissent()?;
        let what = if dissent.odd.0 == dissent.usual.0 {
            "decodes the same tokens to other text"
        } else {
            "ends with other logits"
        };
        evidence.outvoted(OutputDiffers, &dissent, &format!("{what} than the rest"))
    })
}

/// Finds an output that the case's settings rule out, such as a token outside `top_k`.
fn violates_settings(evidence: &CaseEvidence, output: &Output) -> Option<Miss> {
    let settings = &evidence.record.settings;
    let fault = |pick: &Pick| match settings.sampling {
        _ if !pick.finite => Some("comes from logits that are not finite".to_owned()),
        None => (pick.above > 0).then(|| "is not the likeliest one, in a greedy case".to_owned()),
        Some(sampling) => {
            let (mass_above, relative) = (pick.mass_above.0, pick.relative.0);
            let filter = sampling.rules_out(&Standing { above: pick.above, mass_above, relative });
            filter.map(|filter| format!("is one that `{filter}` rules out"))
        }
    };
    for (index, pick) in output.picks.iter().enumerate() {
        if let Some(what) = fault(pick) {
            return Some((format!("generated token {index} {what}"), Some(index)));
        }
    }
    let end = output.picks.iter().position(|pick| settings.eos.contains(&pick.taken));
    let length = end.map_or(usize::MAX, |end| end + 1).min(settings.max_new_tokens);
    let count = output.picks.len();
    if count != length {
        let message = format!("{count} tokens were generated where the settings call for {length}");
        return Some((message, None));
    }
    let finite =
        !output.embedding.is_empty() && output.embedding.iter().all(|value| value.0.is_finite());
    (settings.task == Task::Embedding && !finite)
        .then(|| ("the embedding is not finite".to_owned(), None))
}

fn repeat_differs(first: &Output, run: usize, repeat: &Output) -> Option<Miss> {
    if first.tokens() != repeat.tokens() {
        let index =
            first.picks.iter().zip(&repeat.picks).take_while(|(a, b)| a.taken == b.taken).count();
        let (first, repeat) = (oracles::quoted(&first.text), oracles::quoted(&repeat.text));
        let message = format!(
            "run {run} differs from run 0 at generated token {index}\nrun 0: {first}\n\
             run {run}: {repeat}"
        );
        return Some((message, Some(index)));
    }
    (first.logits_digest != repeat.logits_digest)
        .then(|| (format!("run {run} has the tokens of run 0 but other logits"), None))
}

fn against_golden(evidence: &CaseEvidence, output: &Output) -> Option<Miss> {
    let golden = evidence.record.oracle.golden.as_ref()?;
    let precision = evidence.setup.coarsest_precision();
    if let Some(wanted) = &golden.embedding {
        let default_cosine = match precision.max(golden.precision) {
            Precision::Fp32 => 0.999_999,
            Precision::Fp16 => 0.999_9,
            Precision::Bf16 => 0.995,
        };
        let min_cosine = evidence.record.oracle.thresholds.cosine.unwrap_or(default_cosine);
        let actual: Vec<f32> = output.embedding.iter().map(|value| value.0).collect();
        let dot = |a: &[f32], b: &[f32]| {
            a.iter().zip(b).map(|(a, b)| f64::from(*a) * f64::from(*b)).sum::<f64>()
        };
        let cosine = dot(&actual, wanted) / (dot(&actual, &actual) * dot(wanted, wanted)).sqrt();
        let close = actual.len() == wanted.len() && cosine >= min_cosine;
        let message = format!(
            "the embedding's cosine with the golden's is {cosine:.7}; it must be at least \
             {min_cosine}"
        );
        return (!close).then_some((message, None));
    }
    for (index, (pick, step)) in output.picks.iter().zip(&golden.steps).enumerate() {
        if pick.taken != step.token
            || (pick.own != step.token && !golden.nearly_ties(step, pick.own, precision))
        {
            let wanted: Vec<_> = golden.steps.iter().map(|step| step.token).collect();
            let message = format!(
                "generated token {index} is id {} where the golden has id {}, and they are no \
                 near tie\ngot {}\nexpected {}",
                pick.own,
                step.token,
                oracles::quoted(&output.text),
                excerpt(evidence, &wanted, 0..wanted.len().min(index + 16))
            );
            return Some((message, Some(index)));
        }
        let error = |(at, (_, wanted)): (usize, &(_, f32))| {
            Real(pick.golden_logits.get(at).map_or(f32::NAN, |actual| (actual.0 - wanted).abs()))
        };
        let error = step.top.iter().enumerate().map(error).fold(Real(0.0), Real::worse);
        let logit_tolerance = golden.logit_tolerance(step, precision);
        if error.exceeds(logit_tolerance) {
            let message = format!(
                "the top logits for generated token {index} are off the golden's by {error}; the \
                 bound is {}",
                Real(logit_tolerance)
            );
            return Some((message, Some(index)));
        }
    }
    let (count, wanted) = (output.picks.len(), golden.steps.len());
    let message = format!(
        "{count} tokens were generated and the golden has {wanted}; if `max_new_tokens` changed, \
         make the golden again"
    );
    (count < wanted).then_some((message, None))
}

/// Notes on the parts of an output that its golden and its expected continuation say nothing about.
pub fn unchecked(evidence: &CaseEvidence, output: &Output) -> Vec<String> {
    let (oracle, case) = (&evidence.record.oracle, text::printable(&evidence.record.name));
    let (mut notes, count) = (Vec::new(), output.picks.len());
    let in_golden = oracle.golden.as_ref().map_or(0, |golden| golden.steps.len());
    let expected = oracle.continuation_token_ids.as_ref().map_or(0, Vec::len).max(in_golden);
    if (1..count).contains(&expected) {
        notes.push(format!(
            "{case}: only the first {expected} of {count} generated tokens have expected values, \
             so the rest are unchecked"
        ));
    } else if oracle.only_start && oracle.continuation_text.is_some() {
        notes.push(format!("{case}: any text after `expected_continuation_text` is unchecked"));
    }
    if oracle.golden.as_ref().is_some_and(|golden| golden.config.is_none()) {
        notes.push(format!(
            "{case}: its golden is of version 1, which leaves the config unchecked; make it again"
        ));
    }
    notes
}
