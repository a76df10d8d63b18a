//! The faults that `controls` injects, and the verdict that the judge must reach for each.

use anyhow::Result;
use tpgate_base::{ids::Rank, text};
use tpgate_evidence::{CaseRecord, Check, Finding, FindingKind};
use tpgate_judge::verdict::Verdict;
use tpgate_manifest::fault::{Fault, Kind};
use tpgate_numerics::precision::Precision;
use tpgate_runtime::fault::site_of;

use crate::TrialRunner;

/// The faults, written as for `--inject`. A fault that names no rank is injected on each rank in
/// turn.
const CATALOGUE: &[&str] = &[
    "drop",
    "scale:by=1.05",
    "scale:by=1.01",
    "scale:by=2,op=attention",
    "scale:by=1.05,op=deltanet",
    "scale:by=1.05,op=embed",
    "scale:by=1.05,op=logits",
    "nan:chunk=1",
    "ulp:chunk=1",
    "stale:chunk=1",
    "swap_columns",
    "swap_columns:op=logits",
    "permute_columns",
    "cancel",
    "double_bias",
    "vocab_edge",
    "swap_heads",
    "zero_kv:chunk=1",
    "short_cache",
    "restart_positions:chunk=1",
    "rope_base",
    "norm_span",
    "wrong_window",
    "no_sink",
    "overflow",
    "stale_state",
    "drop_state:chunk=1",
    "misroute",
    "misroute:rank=all",
    "scale_expert",
    "double_shared",
    "double_shared:rank=all",
    "drop_token",
    "double_token",
    "wrong_owner",
    "corrupt_dispatch:chunk=1",
    "corrupt_combine:chunk=1",
    "wrong_row",
    "zero_row",
    "flip_bit",
    "wrong_heads",
    "slab",
    "shift_experts",
    "split_block",
    "split_block:op=attention",
    "ignore_g_idx",
    "fused_scale",
    "wrong_prompt",
    "long_prompt",
    "replay_chunk:chunk=2",
    "replay_chunk:chunk=2,rank=all",
    "misfeed:chunk=2",
    "wrong_token",
    "zero_buffer",
    "wrong_element:chunk=1",
    "wrong_element:chunk=1,rank=all",
    "swap_result",
    "swap_result:rank=all",
    "swap_result:op=logits,rank=all",
    "cancel_result:rank=all",
    "partial_sum",
    "skip_collective",
    "wrong_size",
    "bad_reference",
    "device_error",
    "silent",
    "shared_gpu",
];

/// Small faults that few tokens show. Each is tried on these tokens alone.
const ON_FEW_TOKENS: [(&str, Extent); 3] = [
    ("scale:by=1.02", Extent::Decode),
    ("scale:by=1.02", Extent::LastToken),
    ("scale:by=1.02", Extent::SixTokenRun),
];

/// The tokens that a control's fault affects.
#[derive(Clone, Copy, PartialEq, strum::Display)]
pub enum Extent {
    /// Those that its spec names.
    #[strum(serialize = "")]
    AsSpecified,
    #[strum(serialize = "@decode")]
    Decode,
    #[strum(serialize = "@last-token")]
    LastToken,
    /// All the tokens of a run that is too short to have a median.
    #[strum(serialize = "@six-token-run")]
    SixTokenRun,
    /// All the tokens of a run that is longer than the model's sliding window of this size.
    #[strum(serialize = "")]
    BeyondWindow(usize),
}

pub struct Control {
    spec: String,
    pub extent: Extent,
}

/// `window` is the model's sliding window, if a case can go beyond it.
pub fn all(window: Option<usize>) -> Vec<Control> {
    let specs = CATALOGUE.iter().map(|&spec| (spec, Extent::AsSpecified)).chain(ON_FEW_TOKENS);
    let control = |(spec, extent): (&str, _)| match window.filter(|_| spec == "wrong_window") {
        // In a long window, one more token may change a result by less than rounding does.
        Some(size) => Control {
            spec: format!("{spec}:by={}", size.div_ceil(32)),
            extent: Extent::BeyondWindow(size),
        },
        None => Control { spec: spec.to_owned(), extent },
    };
    specs.map(control).collect()
}

/// Returns the check that must detect a kind of fault. It is `None` for a kind that ends the run or
/// only slows it down.
fn expected_check(kind: Kind, exact: bool, expert_parallel: bool) -> Option<Check> {
    use Kind::*;
    Some(match kind {
        Slow | Hang | Stop | Kill => return None,
        _ if kind.affects_weights() => Check::Weights,
        Silent | SharedGpu => Check::RollCall,
        WrongPrompt | LongPrompt => Check::Prompt,
        Misfeed | ShortCache => Check::Chunks,
        WrongToken => Check::Output,
        ZeroBuffer | WrongElement | SwapResult | CancelResult | PartialSum | SkipCollective
        | WrongSize => Check::Collective,
        WrongOwner | CorruptDispatch | CorruptCombine | WrongRow => Check::Collective,
        DropToken | DoubleToken if expert_parallel => Check::Collective,
        DeviceError => Check::Runtime,
        // In exact mode, a value that does not fit in fixed point is a runtime error.
        Overflow if exact => Check::Runtime,
        _ => Check::Parity,
    })
}

impl Control {
    pub fn only(fault: &Fault) -> Self {
        Self { spec: fault.spec.clone(), extent: Extent::AsSpecified }
    }

    /// The control's name in the table.
    pub fn label(&self) -> String {
        format!("{}{}", self.spec, self.extent)
    }

    /// The faults to inject, one in each trial of `case`.
    pub fn faults(&self, world: usize, case: &CaseRecord) -> Result<Vec<Fault>> {
        // A spec parses only if it says which ranks it affects.
        if let Ok(fault) = self.spec.parse() {
            return Ok(vec![fault]);
        }
        // The last generated token is never fed to the model.
        let last = case.prompt.len() + case.settings.max_new_tokens.saturating_sub(1) - 1;
        let start = match self.extent {
            Extent::AsSpecified | Extent::SixTokenRun | Extent::BeyondWindow(_) => String::new(),
            Extent::Decode => format!(",token={}", case.prompt.len()),
            Extent::LastToken => format!(",token={last}"),
        };
        let separator = if self.spec.contains(':') { ',' } else { ':' };
        Rank::all(world)
            .map(|rank| format!("{}{separator}rank={rank}{start}", self.spec).parse())
            .collect()
    }
}

impl TrialRunner<'_> {
    /// Returns the reason why the fault cannot be tried in this run, if there is one.
    pub fn skip_reason(&self, fault: &Fault) -> Option<String> {
        let (config, setup) = (&self.suite.checkpoint.config, &self.engine.record.setup);
        let numerics = setup.numerics;
        let why = match fault.kind {
            kind if expected_check(kind, numerics.exact, setup.expert_parallel).is_none() => {
                "it ends or only slows the run; use `tpgate --inject`"
            }
            Kind::Ulp if !setup.promises_same_bits() => {
                "it shows only where the reference promises the same bits"
            }
            Kind::Nan if numerics.exact => "fixed point has no NaN",
            Kind::WrongOwner | Kind::CorruptDispatch | Kind::CorruptCombine | Kind::WrongRow
                if config.moe.is_some() && !setup.expert_parallel =>
            {
                "it needs --expert-parallel"
            }
            Kind::WrongElement
                if fault.rank.is_none() && setup.reduce_precision != Precision::Fp32 =>
            {
                "one element that is wrong on all ranks may be within the rounding of a 16-bit sum"
            }
            Kind::SharedGpu if self.job.agenda.share_gpu => "--share-gpu allows it",
            Kind::WrongPrompt | Kind::LongPrompt if self.job.peers.world == 1 => {
                "there is no second rank"
            }
            _ => return site_of(fault, config).err().map(|error| error.to_string()),
        };
        Some(why.to_owned())
    }

    /// Returns a finding if the judge missed the fault, or named the wrong check, rank or site.
    pub fn misjudgement(&self, fault: &Fault, verdict: &Verdict) -> Option<Finding> {
        let (config, setup) = (&self.suite.checkpoint.config, &self.engine.record.setup);
        let check = expected_check(fault.kind, setup.numerics.exact, setup.expert_parallel)?;
        let world = verdict.world_size;
        let mut ranks: Vec<Rank> = Rank::all(world).filter(|&rank| fault.affects(rank)).collect();
        ranks.extend(
            fault.rank.filter(|_| fault.kind == Kind::SharedGpu).map(|rank| rank.next(world)),
        );
        ranks.sort();
        let has_site = matches!(check, Check::Weights | Check::Collective | Check::Parity);
        let site = site_of(fault, config).ok().filter(|_| has_site);
        let failed = |message| Finding::new(FindingKind::ControlFailed(check), [], message);
        let Some(cause) = verdict.findings.first() else {
            return Some(failed(format!("control {} was missed", fault.spec)));
        };
        // With two ranks a vote can only be tied, so a check that votes names both.
        let right_ranks = cause.ranks == ranks
            || (world == 2 && cause.ranks.len() == 2)
            || (world == 1 && cause.ranks.is_empty());
        // A tied LM head is loaded once, as the embedding, so a fault in its weights may be found
        // at either site.
        let right_site = site.is_none_or(|site| {
            cause.site().is_some_and(|found| {
                found == site
                    || check == Check::Weights && found.layer.is_none() && site.layer.is_none()
            })
        });
        let place = site.map(|site| format!(" at {site}")).unwrap_or_default();
        let message = format!(
            "control {} was judged wrongly\nexpected: {check}, {}{place}\nfound: {}, {}",
            fault.spec,
            text::ranks(&ranks),
            cause.check,
            cause.cause()
        );
        let right_expert =
            cause.expert.zip(fault.expert).is_none_or(|(found, asked)| found == asked);
        (cause.check != check || !right_ranks || !right_site || !right_expert)
            .then(|| failed(message))
    }
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::*;

    #[test]
    fn every_kind_of_fault_that_a_rank_survives_is_a_control() {
        let kind = |spec: &&str| Kind::from_str(spec.split(':').next().unwrap(), false).unwrap();
        let tried: Vec<Kind> = CATALOGUE.iter().map(kind).collect();
        for &kind in Kind::value_variants() {
            let is_survived = expected_check(kind, false, false).is_some();
            assert_eq!(tried.contains(&kind), is_survived, "{kind}");
        }
    }
}
