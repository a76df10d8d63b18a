//! Reads what a tap recorded of another engine: its requests, its steps and their tensors.
//! `docs/tap-format.md` has the format.

mod arithmetic;
mod cache;
mod excerpt;
mod journal;
mod layout;
mod passes;
mod recordings;
mod records;
pub mod requests;
mod stages;
mod tensors;
#[cfg(test)]
mod tests;
mod traces;
mod version3;

pub use arithmetic::{Arithmetic, CoarseTensor};
pub use cache::{CacheSetup, ExpertSharding, Reread, checksum};
pub use excerpt::JournalExcerpt;
pub use journal::{Extent, TapJournal};
pub use layout::TensorName;
pub use recordings::Recording;
pub use records::{Adapter, EngineCheckpoint, Replica, Sampler, Segment, Served, Step};
pub use stages::Stages;
pub(crate) use tensors::open_locked;

/// The version of a run folder that a tap writes.
pub const SCHEMA: u32 = 4;

/// Whether a tap wrote the folder, and stored tensors in it. Its version 1 has traces alone.
pub fn has_tensors(id: &crate::RunId, schema: u32) -> bool {
    *id == crate::RunId::Tap && schema >= 3
}
