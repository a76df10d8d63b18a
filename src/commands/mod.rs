//! The commands of `tpgate`, one in each file. They read flags, call the crates and print.

pub mod audit;
pub mod check;
pub mod controls;
pub mod coverage;
pub mod diff;
pub mod golden;
pub mod kernels;
pub mod pack;
pub mod plan;
pub mod probe;
pub mod replay;
pub mod run;
pub mod schema;
pub mod synth;
