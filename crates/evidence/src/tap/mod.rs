//! Reads what a tap recorded of another engine: its requests, its steps and their tensors.
//! `docs/tap-format.md` has the format.

mod journal;
mod layout;
pub mod requests;
mod tensors;
#[cfg(test)]
mod tests;
mod traces;

pub use journal::{EngineCheckpoint, Extent, Segment, Step, TapJournal};
pub use layout::TensorName;

/// The version of a run folder that a tap writes. Those of version 1 have traces alone.
pub const SCHEMA: u32 = 3;
