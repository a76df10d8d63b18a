//! Finds the first place at which a request exceeds a bound, and words its finding.

use std::collections::BTreeSet;

use tpgate_base::{
    ids::{Op, Rank, Site},
    text,
};
use tpgate_evidence::{
    Finding, FindingKind,
    bounds::Comparison,
    cause::{Cause, Scaled},
    measurement::{Measurement, Stage},
    statistic::Threshold,
    tap::{CoarseTensor, Stages},
};
use tpgate_numerics::precision::Precision;

use crate::{measured, verdict::RankInfo};

pub struct Breach<'a> {
    pub measured: &'a Measurement,
    pub comparison: Comparison,
    /// All the ranks that exceed a bound at that stage.
    pub ranks: Vec<Rank>,
    expert: Option<usize>,
    /// The sites after it that are beyond their bounds too.
    later: BTreeSet<Site>,
}

/// What was measured, and where to look for the fault.
fn describe(stage: Stage, op: Op) -> (&'static str, &'static str) {
    match (stage, op) {
        (Stage::Embedding, _) => ("the embedding", "look at the table's shards and their sum"),
        (Stage::Addition, _) => (
            "what was added to the residual",
            "the site before it is right, so look at the residual addition between them",
        ),
        (Stage::HandOver, _) => (
            "what its stage received",
            "the stage before it is right, so look at what that sends and at how this receives it",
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
        (Stage::Reread, _) => (
            "its KV cache",
            "look at what else writes to the request's blocks, and at its block table",
        ),
        (Stage::Keys, _) => (
            "its part of the cached keys",
            "the layer's input is right, so look at k_proj, rope and the write to the cache",
        ),
        (Stage::Values, _) => (
            "its part of the cached values",
            "the layer's input is right, so look at v_proj and the write to the cache",
        ),
        (Stage::CacheCopies, _) => {
            ("its copy of a KV head", "ranks that hold the same head should have the same rows")
        }
        (Stage::Hidden, _) => ("the last hidden state", "look at the final norm"),
        (Stage::Downstream | Stage::Pooled, _) => (
            "the residual after it",
            "look at that partial and at its share of the all-reduce; a rerun with --enforce-eager tells them apart",
        ),
        (Stage::Unplaced, _) => (
            "the residual after it",
            "a rerun with --enforce-eager names the rank and the operation, unless only the compiled code has the fault",
        ),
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
        (Stage::Partial | Stage::PartialBits, _) => ("its partial", "the block's input is right"),
        (Stage::UnseenPartials, _) => (
            "the block's result",
            "the tap saw no partials, so the fault may be in the block or in its all-reduce",
        ),
        (Stage::Sum, _) => ("the sum", "every partial is right, so look at the all-reduce"),
        (Stage::ResultCopies, _) => {
            ("its copy of the sum", "an all-reduce should give all ranks the same")
        }
        (Stage::Logprobs | Stage::OutsideLogprobs, _) => {
            ("its row of logprobs", "nothing before the logits was seen")
        }
        (Stage::Gather, _) => ("its copy of all the logits", "each rank's own logits are right"),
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

impl<'a> Breach<'a> {
    pub fn first(all: &'a [Measurement], threshold: Threshold) -> Option<Self> {
        let wrong = Vec::from_iter(all.iter().filter_map(|it| Some((it, it.breach(threshold)?))));
        let &(measured, comparison) =
            wrong.iter().min_by_key(|(it, at)| (it.site, it.stage, at.reading.position))?;
        let wrong = wrong.iter().map(|(it, _)| *it);
        let here =
            wrong.clone().filter(|it| (it.site, it.stage) == (measured.site, measured.stage));
        let ranks = Vec::from_iter(BTreeSet::from_iter(here.clone().map(|it| it.rank)));
        let later = wrong.map(|it| it.site).filter(|site| *site > measured.site).collect();
        Some(Self { measured, comparison, ranks, expert: measured::expert(here), later })
    }

    /// Whether it is in experts that the ranks of all replicas share. If so, it gives the replica
    /// and the rank that hold the wrong ones, where those are known.
    fn holder(&self, stages: Stages) -> Option<Option<(usize, Rank)>> {
        use Stage::*;
        let Measurement { site, stage, cause, .. } = *self.measured;
        let is_of_experts = site.op == Op::Moe && matches!(stage, Partial | Downstream | Pooled);
        stages.0.first()?.replica?.experts.filter(|_| is_of_experts)?;
        let Some(Cause::Factor(Scaled::ExpertsOf(holder), _)) = cause else { return Some(None) };
        let own = stages.ranks_at(site);
        Some(Some((holder / own.len(), Rank(own.start + holder % own.len()))))
    }

    pub fn finding(&self, known: &[RankInfo], stages: Stages) -> Finding {
        let Self { measured, comparison, ranks, expert, later } = self;
        let Measurement { site, stage, cause, .. } = measured;
        let phase = measured::during(comparison.reading.phase);
        let (position, (what, advice)) = (comparison.reading.position, describe(*stage, site.op));
        let next_layer = site.layer.map_or(*site, |it| Site::at(it.0 + 1, Op::Attention));
        let may_be_hand_over = matches!(stage, Stage::Downstream | Stage::Pooled | Stage::Unplaced)
            && stages.ranks_at(*site) != stages.ranks_at(next_layer);
        let advice: &str = &match may_be_hand_over {
            true => {
                format!("{advice}\nits stage ends with that layer, so look at the hand-over too")
            }
            false => advice.to_owned(),
        };
        if let Some(Cause::UpTo(last)) = cause {
            let (first, layer) =
                (site.layer.unwrap_or_default(), site.layer.filter(|_| site.layer == last.layer));
            let place = layer
                .map_or(format!("between layer {first} and {last}"), |it| format!("at layer {it}"));
            let lines = [
                &format!("the engine is wrong {place}, token {position}, {phase}"),
                &measured::describe(what, *comparison),
                advice,
            ];
            return Finding {
                layer,
                ..Finding::new(FindingKind::WrongPartial, [], lines.join("\n")).at_token(position)
            };
        }
        let holder = self.holder(stages);
        let (who, ranks) = match holder {
            None => (RankInfo::describe(known, ranks), ranks.clone()),
            Some(Some((_, rank))) => (text::ranks(&[rank]), vec![rank]),
            Some(None) => ("the sum of all replicas' experts".to_owned(), Vec::new()),
        };
        let evidence = match stage {
            Stage::Reread => format!(
                "{what} no longer has the rows that were written to it, from this layer and token on"
            ),
            Stage::Pooled => measured::describe_pooled(what, *comparison),
            _ => measured::describe(what, *comparison),
        };
        let mut lines =
            vec![format!("{who} is wrong at {site}, token {position}, {phase}"), evidence];
        let others =
            Vec::from_iter(stages.ranks_at(*site).map(Rank).filter(|rank| !ranks.contains(rank)));
        let is_measured = holder.is_none() && !matches!(stage, Stage::Reread | Stage::CacheCopies);
        if is_measured
            && !others.is_empty()
            && matches!(cause, None | Some(Cause::Factor(..) | Cause::Setting(_)))
        {
            lines[1] += &format!("; within it: {}", text::ranks(&others));
        }
        lines.extend(measured::explain(measured, *comparison, *expert));
        let has_advice = !matches!(cause, Some(Cause::Bias(_) | Cause::Setting(_)));
        lines.extend(has_advice.then(|| advice.to_owned()));
        lines.extend(later.first().map(|next| match later.len() - 1 {
            0 => format!("{next} is beyond its bound too"),
            more => format!("{next} and {more} more after it are beyond their bounds too"),
        }));
        let kind = match stage {
            Stage::Sum | Stage::ResultCopies | Stage::Gather | Stage::HandOver => {
                FindingKind::WrongSum
            }
            _ => FindingKind::WrongPartial,
        };
        let finding = Finding::new(kind, ranks, lines.join("\n")).at(*site);
        Finding {
            expert: *expert,
            replica: holder.flatten().map(|it| it.0),
            ..finding.at_token(position)
        }
    }
}
