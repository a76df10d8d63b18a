//! The causes that a finding can name.

use serde::{Deserialize, Serialize};
use tpgate_base::ids::Site;
use tpgate_numerics::{coarse::Coarse, precision::Precision, quantizer::Quantized};

/// What a wrong factor applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scaled {
    /// All that the stage gives on the rank.
    Output,
    /// One head, numbered as in the whole model.
    Head(usize),
    Expert(usize),
    /// The experts that one rank holds for all replicas. It is numbered through the replicas.
    ExpertsOf(usize),
    /// What a LoRA adapter adds to the rank's partial.
    Adapter,
    /// Attention's scores.
    Softmax,
}

/// A setting that the engine seems to have, in place of the one that it should.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Setting {
    RopeBase(f64),
    /// The type that rope's frequencies were rounded to.
    RopeRounding(Precision),
    NormEpsilon(f32),
    /// How many of the latest tokens attention sees.
    Window(usize),
    /// Attention sees all tokens, in spite of its window.
    NoWindow,
    /// The softmax leaves out the sinks.
    NoSinks,
    Cache(Coarse),
    Weights(Coarse),
    /// Quantised values are read with a scale that is this many times the one that they were made with.
    Scale(Quantized, f32),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// Something is this many times what it should be.
    Factor(Scaled, f32),
    Setting(Setting),
    /// The blamed rank's term was counted this many times in the sum, and not once.
    Term(f32),
    /// The projection's bias, or the shared expert, was counted this many times, and not once.
    Bias(f32),
    /// Every rank went on with its own partial.
    NotSummed,
    /// The fault is at the measured site, at this one, or between them.
    UpTo(Site),
    /// The rank chose one expert, although the router rules that out in favour of another.
    Route {
        chosen: usize,
        passed_over: usize,
    },
}
