//! Utilities that the other crates share: ids, digests, file access, terminal text and exit codes.

pub mod cache;
pub mod colour;
pub mod command_line;
pub mod digest;
pub mod duration;
pub mod exit;
pub mod files;
pub mod host;
pub mod ids;
pub mod invocation;
pub mod launch;
mod launcher_words;
pub mod lock;
pub mod progress;
pub mod refusal;
pub mod sync;
pub mod table;
pub mod text;
mod unique_keys;
pub mod vote;
