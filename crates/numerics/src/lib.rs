//! Numbers in host memory: precisions, weights, row summaries, routing and sampling.

pub mod activation;
pub mod adjustments;
pub mod coarse;
pub mod heap;
pub mod precision;
pub mod projection;
pub mod quantizer;
pub mod routing;
pub mod sampling;
pub mod seeded;
pub mod standing;
mod summary;
mod values;
pub mod weight;

pub use sampling::Sampling;
pub use summary::{SKETCH, SketchKey, Summary};
pub use values::{FIXED_LIMIT, FIXED_ONE, OVERFLOW, Values};
