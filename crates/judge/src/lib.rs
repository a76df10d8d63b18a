//! Turns evidence into a verdict, and a verdict into reports.
//!
//! There are five kinds of evidence: tpgate's own runs, another engine's logs, a tapped run's
//! audit, a server's answers, and a pair of traced runs. Each has its own checks, and all report them to the one
//! builder in [`verdict`]. The checks are pure functions that know nothing of files, MPI, devices, models
//! or what was injected.

pub mod audit;
mod choices;
pub mod diff;
mod distribution;
pub mod logs;
mod measured;
mod oracles;
pub mod probe;
pub mod report;
mod run;
mod traced;
pub mod verdict;

pub use oracles::ned;
pub use run::judge;
