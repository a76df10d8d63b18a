//! What is kept of the cases that passed in a soak. Their records are judged and then dropped, so
//! that the run folder does not grow with the soak's length.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tpgate_base::text;

use crate::Real;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Soak {
    pub seconds: f64,
    /// How many cases passed. The other fields count only those.
    pub cases: usize,
    /// Prompt tokens and generated ones.
    pub tokens: usize,
    /// The bytes that all ranks gave to the model's collective calls.
    pub bytes: usize,
    pub worst_error_over_bound: Option<Real>,
}

impl fmt::Display for Soak {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seconds, cases, tokens, bytes, .. } = *self;
        write!(
            f,
            "the soak passed {cases} cases in {seconds:.0} s, and checked {tokens} tokens and {} of \
             collective calls",
            text::bytes(bytes)
        )
    }
}
