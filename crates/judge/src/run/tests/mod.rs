//! Tests of the judge on synthetic evidence. The top-level `tests/` checks the same claims on real
//! ranks.

mod bounds;
mod checks;
mod completeness;
mod fixtures;
mod oracles;
