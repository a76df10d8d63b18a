//! The records of collective calls, and of the link check, which tests those calls on known
//! inputs before any case runs.

use std::fmt;

use serde::{Deserialize, Serialize};
use strum::VariantArray;
use tpgate_base::ids::Site;
use tpgate_numerics::precision::Precision;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Reduction {
    pub site: Site,
    /// The position of the first row.
    pub start: usize,
    pub elements: usize,
}

/// The two all-to-alls of expert parallelism.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Leg {
    /// Tokens go to their experts.
    Dispatch,
    /// The experts' outputs go back.
    Combine,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct AllToAll {
    pub site: Site,
    /// The first position of the forward pass.
    pub start: usize,
    pub leg: Leg,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Call {
    AllReduce(Reduction),
    /// An exchange of tpgate's own bookkeeping data. The number identifies the kind of message.
    Exchange(u64),
    /// The rank met an error and abandoned its current work.
    GaveUp,
    AllToAll(AllToAll),
}

impl Call {
    /// The first position and the site of a call that the model makes.
    pub fn place(&self) -> Option<(usize, Site)> {
        match *self {
            Self::AllReduce(Reduction { site, start, .. })
            | Self::AllToAll(AllToAll { site, start, .. }) => Some((start, site)),
            Self::Exchange(_) | Self::GaveUp => None,
        }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AllReduce(Reduction { site, start, elements }) => {
                write!(f, "the all-reduce of {elements} elements at {site}, token {start}")
            }
            Self::AllToAll(AllToAll { site, start, leg }) => {
                write!(f, "the {leg} all-to-all at {site}, token {start}")
            }
            Self::Exchange(_) => f.write_str("a bookkeeping exchange"),
            Self::GaveUp => f.write_str("no call, having met an error"),
        }
    }
}

/// The collective call that a probe of the link check makes.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Serialize,
    Deserialize,
    schemars::JsonSchema,
    VariantArray,
)]
#[serde(rename_all = "snake_case")]
pub enum ProbeCall {
    #[default]
    AllReduce,
    AllReduceFp16,
    AllReduceBf16,
    AllToAll,
    /// `--exact` sends fixed-point values.
    AllReduceInt64,
    AllToAllInt64,
}

impl ProbeCall {
    /// Every call that a run with these settings makes.
    pub fn all_for(reduce_precision: Precision, expert_parallel: bool, exact: bool) -> Vec<Self> {
        let is_made = |call: &Self| match call {
            Self::AllReduce => true,
            Self::AllReduceFp16 => reduce_precision == Precision::Fp16,
            Self::AllReduceBf16 => reduce_precision == Precision::Bf16,
            Self::AllToAll => expert_parallel,
            Self::AllReduceInt64 => exact,
            Self::AllToAllInt64 => expert_parallel && exact,
        };
        Self::VARIANTS.iter().copied().filter(is_made).collect()
    }

    pub fn is_int64(self) -> bool {
        matches!(self, Self::AllReduceInt64 | Self::AllToAllInt64)
    }

    /// Every call that any run makes.
    pub fn all() -> Vec<Self> {
        Self::VARIANTS.to_vec()
    }

    /// The element counts to try. Libraries choose their algorithm by size, and odd sizes exercise
    /// the handling of remainders. A rank holds 16-bit terms in 32 bits, and `max_bytes` counts those.
    pub fn sizes(self, max_bytes: Option<usize>) -> Vec<usize> {
        let most = max_bytes.unwrap_or(0) / if self.is_int64() { 8 } else { 4 };
        let larger = std::iter::successors(Some(most), |size| (size / 4).checked_sub(1));
        let mut sizes = Vec::from_iter(larger.take_while(|size| *size > 1 << 20));
        sizes.extend(USUAL_SIZES);
        sizes.sort();
        sizes
    }
}

/// The element counts that every run tries.
pub const USUAL_SIZES: [usize; 9] = [1, 2, 7, 64, 509, 4096, 32_771, 131_072, 1 << 20];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Probe {
    #[serde(default)]
    pub call: ProbeCall,
    pub elements: usize,
    pub wrong: usize,
    pub first_wrong: Option<usize>,
    /// The bus bandwidth in bytes per second, as nccl-tests defines it.
    pub bus_bandwidth: u64,
}
