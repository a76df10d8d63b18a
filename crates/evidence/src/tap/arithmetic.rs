//! The arithmetic that an engine was asked for, from which the audit takes its bounds.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use tpgate_base::ids::{Op, Rank, Site};
use tpgate_numerics::{precision::Precision, quantizer::Quantizing};

use super::{Step, TapJournal, TensorName, requests::Request};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Arithmetic {
    #[serde(skip)]
    pub precision: Precision,
    /// The operations whose products in fp32 may keep only the ten bits of TF32.
    pub tf32: Vec<Op>,
    /// Whether a product may be split, and its parts rounded to 16 bits before they are added up.
    pub split_sums_in_16_bits: bool,
    /// Whether attention's scores are known to stay in fp32, as they do in fused kernels.
    pub fp32_scores: bool,
    /// The type in which DeltaNet's state is kept from one step to the next.
    pub state: Precision,
    #[serde(flatten)]
    pub quantizing: Quantizing,
}

/// A tensor that some ranks had in a coarser type than the engine was asked for.
#[derive(Clone, Debug, PartialEq)]
pub struct CoarseTensor {
    pub site: Site,
    pub name: TensorName,
    pub precision: Precision,
    pub ranks: Vec<Rank>,
}

/// One index for each different value that the steps of a request have on a rank.
fn distinct(rank: &TapJournal, request: &Request, index: fn(&Step) -> usize) -> BTreeSet<usize> {
    request.own_rows().filter_map(|row| rank.step_with(row)).map(index).collect()
}

impl Arithmetic {
    /// The arithmetic of a request. If that changed while it ran, the coarser counts. If ranks
    /// differ, the finer does, so that one rank cannot widen the others' bounds.
    pub fn of(ranks: &[&TapJournal], request: &Request) -> Self {
        let coarseness = |it: &&Self| (it.precision, it.tf32.len(), it.state);
        let of_rank = |rank: &&'_ TapJournal| {
            let own = distinct(rank, request, |step| step.arithmetic).into_iter();
            own.map(|index| &rank.arithmetics[index]).max_by_key(coarseness).cloned()
        };
        ranks.iter().filter_map(of_rank).min_by_key(|it| it.precision).unwrap_or_default()
    }

    /// The precision whose rounding may set this run apart from another. TF32 has fp16's bits.
    pub(super) fn between_runs(&self) -> Precision {
        self.precision.max(if self.tf32.is_empty() { Precision::Fp32 } else { Precision::Fp16 })
    }

    /// The request's first tensor that was in a coarser type than this.
    pub fn coarser_tensor(&self, ranks: &[&TapJournal], request: &Request) -> Option<CoarseTensor> {
        let first_of = |rank: &&TapJournal| {
            let layouts = distinct(rank, request, |step| step.layout).into_iter();
            let slots = layouts.flat_map(|index| &rank.layouts[index].slots);
            let coarse = slots.filter(|(_, slot)| slot.of > self.precision);
            coarse.map(|(&(site, name, _), slot)| (site, name, slot.of)).min()
        };
        let firsts = Vec::from_iter(ranks.iter().map(first_of));
        let first @ (site, name, precision) = *firsts.iter().flatten().min()?;
        let ranks = Rank::all(ranks.len()).filter(|rank| firsts[rank.0] == Some(first)).collect();
        Some(CoarseTensor { site, name, precision, ranks })
    }
}
