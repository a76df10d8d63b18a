//! The commands that need no ranks, other than `replay`.

pub mod check;
pub mod coverage;
pub mod diff;
pub mod kernels;
pub mod plan;
pub mod schema;
pub mod synth;
