//! What the verdict of `tpgate-launch fleet` adds to that of a run.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Fleet {
    /// It is empty on a pass, and if the fault is in the software that all hosts share.
    pub suspects: Vec<Suspect>,
    /// The hosts whose every slot passed.
    pub cleared: Vec<String>,
    /// Those of them that have more GPUs than slots. Their other GPUs did not run.
    #[serde(default)]
    pub cleared_in_part: Vec<String>,
    pub rounds: usize,
    pub links: Links,
    /// The scheduler's commands that would take the suspects out of service. None has been run.
    pub drain: Vec<String>,
    #[serde(skip)]
    pub map: Map,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Suspect {
    /// As the hostfile spells it.
    pub host: String,
    /// A GPU's UUID, or else "slot N". It is null if no one device of the host is at fault.
    pub device: Option<String>,
    pub why: String,
    /// The run folders that show it, relative to the fleet's folder.
    pub runs: Vec<String>,
}

/// A link is a pair of hosts or, if there is only one host, a pair of its devices.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Links {
    /// Those whose ends were in one job.
    pub ran: usize,
    pub total: usize,
}

/// The states are ordered by how much attention they need.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Untested,
    /// It has run only in jobs that failed, and is not held to be their cause.
    Uncleared,
    Cleared,
    Slow,
    Suspect,
}

/// What the report draws.
#[derive(Clone, Debug, Default)]
pub struct Map {
    /// Each host's name, and the name and state of each of its devices.
    pub hosts: Vec<(String, Vec<(String, State)>)>,
    /// The links that ran, by the places of their hosts in `hosts`, the lower one first.
    pub links: BTreeMap<(usize, usize), State>,
}

impl Fleet {
    pub fn coverage(&self) -> String {
        let Links { ran, total } = self.links;
        // It is rounded down, so that 100% means all.
        let percent = (1000 * ran).checked_div(total).unwrap_or(1000) as f64 / 10.0;
        let rounds = if self.rounds == 1 { "round" } else { "rounds" };
        format!("{ran} of the {total} links ran ({percent}%), in {} {rounds}", self.rounds)
    }
}
