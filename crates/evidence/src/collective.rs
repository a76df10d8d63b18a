//! The records of collective calls, and of the link check, which tests the all-reduce on known
//! inputs before any case runs.

use std::fmt;

use serde::{Deserialize, Serialize};
use tpgate_base::ids::Site;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Reduction {
    pub site: Site,
    /// The position of the first row.
    pub start: usize,
    pub elements: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Call {
    AllReduce(Reduction),
    /// An exchange of tpgate's own bookkeeping data. The number identifies the kind of message.
    Exchange(u64),
    /// The rank met an error and abandoned its current work.
    GaveUp,
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AllReduce(Reduction { site, start, elements }) => {
                write!(f, "the all-reduce of {elements} elements at {site}, token {start}")
            }
            Self::Exchange(_) => f.write_str("a bookkeeping exchange"),
            Self::GaveUp => f.write_str("no call, having met an error"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Probe {
    pub elements: usize,
    pub wrong: usize,
    pub first_wrong: Option<usize>,
    /// The bus bandwidth in bytes per second, as nccl-tests defines it.
    pub bus_bandwidth: u64,
}
