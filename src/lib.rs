//! The two programs of tpgate. This library has no other public items; see the README for the
//! commands, and ARCHITECTURE.md for the modules.

mod audit;
mod checkpoint;
mod cli;
mod comm;
mod commands;
mod controls;
mod diff;
mod digest;
mod evidence;
mod exit;
mod fault;
mod files;
mod heap;
mod host;
mod ids;
mod import;
mod judge;
mod kernels;
#[path = "../launcher/mod.rs"]
mod launcher;
mod manifest;
mod model;
mod monitor;
mod plan;
mod precision;
mod progress;
mod replay;
mod report;
mod run;
mod seeded;
mod table;
#[cfg(test)]
mod testing;
mod text;
mod verdict;
mod weight;

#[doc(hidden)]
pub use {cli::main, launcher::main as launch};
