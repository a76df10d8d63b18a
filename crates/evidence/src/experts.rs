//! What ranks measure at a block of experts, besides their partials.

use serde::{Deserialize, Serialize};
use tpgate_base::{
    digest::Digest,
    ids::{Expert, Rank, Site},
};

use crate::Peaks;

/// How the ranks routed a window's tokens at one site.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Routing {
    pub site: Site,
    /// For how many tokens every rank gave a route.
    pub rows: usize,
    /// The experts that no token went to.
    pub unreached: Vec<usize>,
    pub split: Option<RoutingSplit>,
}

/// The first token that the ranks routed differently.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RoutingSplit {
    pub position: usize,
    /// For each rank, the experts that it chose, and a digest of its whole route. Under expert
    /// parallelism, that also covers the row that the experts are to be given.
    pub routes: Vec<(Vec<usize>, Digest)>,
}

/// How a window's tokens travelled to their experts and back, under expert parallelism.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Dispatch {
    pub site: Site,
    /// What went wrong for the first such token, and for the next token of each other rank.
    pub wrong: Vec<WrongTransfer>,
    /// For each rank, how far what it put into the all-reduce is from the sum of the experts'
    /// outputs for its tokens.
    pub combined: Vec<Peaks>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct WrongTransfer {
    pub position: usize,
    pub sender: Rank,
    pub receiver: Rank,
    pub fault: TransferFault,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TransferFault {
    /// The token was sent this many times to an expert that it should reach once.
    Count(Expert, usize),
    /// It was sent for an expert that the receiver is not to run it on, or with a wrong weight.
    Misdirected(Expert),
    /// The row that arrived at the experts is not the one that was sent.
    Dispatched,
    /// The experts' output did not arrive back exactly once, as it was sent.
    Returned,
}
