//! The records of collective calls, and of the link check, which tests those calls on known
//! inputs before any case runs.

use std::fmt;

use serde::{Deserialize, Serialize};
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ProbeCall {
    #[default]
    AllReduce,
    AllReduceFp16,
    AllReduceBf16,
    AllToAll,
}

impl ProbeCall {
    /// Every call that a run with these settings makes.
    pub fn all_for(reduce_precision: Precision, expert_parallel: bool) -> Vec<Self> {
        let half = match reduce_precision {
            Precision::Fp32 => None,
            Precision::Fp16 => Some(Self::AllReduceFp16),
            Precision::Bf16 => Some(Self::AllReduceBf16),
        };
        [Self::AllReduce]
            .into_iter()
            .chain(half)
            .chain(expert_parallel.then_some(Self::AllToAll))
            .collect()
    }
}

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
