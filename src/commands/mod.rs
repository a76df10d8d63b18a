//! A file for each command other than `run`.

pub mod coverage;
pub mod plan;
pub mod schema;
pub mod synth;
pub mod table;
