//! Words the finding for the first place at which a request exceeds a bound.

use tpgate_base::{
    ids::{Op, Rank},
    text,
};
use tpgate_evidence::{
    Finding, FindingKind, Real,
    audit::{Breach, Comparison, Phase, RequestAudit, Statistic},
    cause::{Cause, Scaled, Setting},
    stage::Stage,
    tap::CoarseTensor,
};
use tpgate_numerics::precision::Precision;

use crate::verdict::RankInfo;

/// What was measured, and where to look for the fault.
fn describe(stage: Stage, op: Op) -> (&'static str, &'static str) {
    match (stage, op) {
        (Stage::Embedding, _) => ("the embedding", "look at the table's shards and their sum"),
        (Stage::Addition, _) => (
            "what was added to the residual",
            "the site before it is right, so look at the residual addition between them",
        ),
        (Stage::ResidualCopies, _) => {
            ("its copy of the residual", "all ranks should have the same")
        }
        (Stage::Norm, Op::Logits) => {
            ("the final norm", "it is computed from the engine's residual")
        }
        (Stage::Norm, _) => ("the norm before it", "it is computed from the engine's residual"),
        (Stage::InputCopies, _) => {
            ("its copy of the norm's output", "all ranks should have the same")
        }
        (Stage::Heads, Op::Deltanet) => (
            "the input of out_proj",
            "the block's input is right, so look at its projections and its recurrent state",
        ),
        (Stage::Heads, _) => (
            "the input of o_proj",
            "the block's input is right, so look at qkv_proj, rope and the KV cache",
        ),
        (Stage::Projection, Op::Logits) => ("the LM head's output", "the final norm is right"),
        (Stage::Projection, _) => {
            ("its partial", "the heads are right, so look at the projection after them")
        }
        (Stage::Partial, Op::Moe) => (
            "its partial",
            "the block's input is right, so look at the routing and the rank's experts",
        ),
        (Stage::Partial, _) => ("its partial", "the block's input is right"),
        (Stage::UnseenPartials, _) => (
            "the block's result",
            "the tap saw no partials, so the fault may be in the block or in its all-reduce",
        ),
        (Stage::Sum, _) => ("the sum", "every partial is right, so look at the all-reduce"),
        (Stage::ResultCopies, _) => {
            ("its copy of the sum", "an all-reduce should give all ranks the same")
        }
        (Stage::Gather, _) => ("its copy of all the logits", "each rank's own logits are right"),
    }
}

fn measurement(what: &str, comparison: &Comparison) -> String {
    let (value, bound) = (comparison.value, Real(comparison.bound));
    match comparison.statistic {
        Statistic::Token => format!("{what} is off by {value}; the bound here is {bound}"),
        Statistic::Cause => format!(
            "{what} is within rounding at each token, but leans one way over tokens {} to {}: by \
             {value}, where the bound is {bound}",
            comparison.position, comparison.last
        ),
        Statistic::MeanError(count) => {
            format!("{what} is off by {value} over {count} tokens; the bound here is {bound}")
        }
        Statistic::SteadyFactor(count) => format!(
            "{what} is {} too {} over {count} tokens; the bound here is {bound}",
            Real(value.0.abs()),
            if value.0 < 0.0 { "small" } else { "large" }
        ),
    }
}

fn factor(scaled: Scaled, times: f32) -> String {
    let what = match scaled {
        Scaled::Output => "all of it".to_owned(),
        Scaled::Head(head) => format!("the output of head {head}"),
        Scaled::Expert(expert) => format!("the output of expert {expert}"),
        Scaled::Softmax => "the softmax scale".to_owned(),
    };
    format!("{what} is {times:.3} times what it should be")
}

fn setting(setting: Setting) -> String {
    match setting {
        Setting::RopeBase(base) => format!("rope has a base of {base}"),
        Setting::RopeRounding(to) => format!(
            "rope's frequencies were rounded to {to}, as `model.to(dtype)` rounds `inv_freq`"
        ),
        Setting::NormEpsilon(eps) => format!("the norm has an epsilon of {eps:e}"),
        Setting::Window(tokens) => format!("attention has a sliding window of {tokens} tokens"),
        Setting::Cache(to) => {
            format!("the KV cache was rounded to {to}, which is coarser than declared")
        }
        Setting::Weights(to) => {
            format!("the weights were rounded to {to}, which is coarser than declared")
        }
    }
}

pub fn coarse_tensor(tensor: &CoarseTensor, asked: Precision, known: &[RankInfo]) -> Finding {
    let CoarseTensor { site, name, precision, ranks } = tensor;
    let message = format!(
        "{} is in {precision} at {site}, and the engine should compute in {asked}\nthe first such \
         tensor is its `{name}`; if the engine is meant to be that coarse, pass --precision {precision}",
        RankInfo::describe(known, ranks)
    );
    Finding::new(FindingKind::WrongPartial, ranks.clone(), message).at(*site)
}

pub fn finding(breach: &Breach, audit: &RequestAudit, known: &[RankInfo]) -> Finding {
    let Breach { site, stage, ranks, comparison, cause, expert } = breach;
    let phase = match comparison.phase {
        Phase::Prefill => "in prefill",
        Phase::Decode => "in decode",
        Phase::AfterCacheHit => "after a cache hit",
    };
    let (who, position) = (RankInfo::describe(known, ranks), comparison.position);
    let (what, advice) = describe(*stage, site.op);
    let mut lines = vec![
        format!("{who} is wrong at {site}, token {position}, {phase}"),
        measurement(what, comparison),
    ];
    let others: Vec<Rank> = Rank::all(known.len()).filter(|rank| !ranks.contains(rank)).collect();
    match cause {
        Some(Cause::NotSummed) => lines.push("each rank went on with its own partial".to_owned()),
        Some(Cause::Bias(times)) => {
            let term =
                if site.op == Op::Moe { "the shared expert" } else { "the projection's bias" };
            lines.push(format!("the sum has {term} {:.0} times", times.abs()));
        }
        Some(Cause::Term(times)) if times.abs() < 0.05 => {
            lines.push("its term is missing from the sum".to_owned());
        }
        Some(Cause::Term(times)) => lines.push(format!("the sum has {times:.3} times its term")),
        // The measurement of a steady factor has said this already.
        Some(Cause::Factor(Scaled::Output, _))
            if matches!(comparison.statistic, Statistic::SteadyFactor(_)) => {}
        Some(Cause::Factor(scaled, times)) => {
            lines.push(format!("the cause that fits: {}", factor(*scaled, *times)))
        }
        Some(Cause::Setting(it)) => lines.push(format!("the cause that fits: {}", setting(*it))),
        None => {}
    }
    if !others.is_empty() && matches!(cause, None | Some(Cause::Factor(..) | Cause::Setting(_))) {
        lines[1] += &format!("; within it: {}", text::ranks(&others));
    }
    let has_advice = !matches!(cause, Some(Cause::Bias(_) | Cause::Setting(_)));
    lines.extend(has_advice.then(|| advice.to_owned()));
    let unnamed = expert.filter(|_| !matches!(cause, Some(Cause::Factor(Scaled::Expert(_), _))));
    lines.extend(unnamed.map(|it| format!("the wrong tokens are those of expert {it}")));
    let later = audit.ratios.range(site..).skip(1);
    let mut later = later.filter(|(_, ranks)| ranks.iter().flatten().any(|it| it.exceeds(1.0)));
    lines.extend(later.next().map(|(next, _)| match later.count() {
        0 => format!("{next} is beyond its bound too"),
        more => format!("{next} and {more} more after it are beyond their bounds too"),
    }));
    let kind = match stage {
        Stage::Sum | Stage::ResultCopies | Stage::Gather => FindingKind::WrongSum,
        _ => FindingKind::WrongPartial,
    };
    let finding = Finding::new(kind, ranks.clone(), lines.join("\n")).at(*site);
    Finding { token_index: Some(position), expert: *expert, ..finding }
}
