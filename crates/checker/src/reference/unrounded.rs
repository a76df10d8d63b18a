//! A back end whose quantisers clip and do not round.
//!
//! A reference that runs through many blocks by itself soon rounds to other steps than the engine.
//! Its rounding would then only add to the engine's, and its results would jump with their inputs.
//! So it leaves the rounding out, and its yardstick has it.

use anyhow::Result;
use tpgate_kernels::{Kernels, Tensor, Wrapper};
use tpgate_numerics::quantizer::Quantizer;

pub struct Unrounded<'a>(pub &'a dyn Kernels);

impl Wrapper for Unrounded<'_> {
    fn inner(&self) -> &dyn Kernels {
        self.0
    }

    fn quantize(&self, x: &Tensor, quantizer: Quantizer) -> Result<Tensor> {
        let Some(limit) = quantizer.scaling.limit() else { return Ok(x.clone()) };
        let mut values = self.0.read(x)?;
        values.iter_mut().for_each(|it| *it = it.clamp(-limit, limit));
        self.0.tensor(x.rows, x.cols, values)
    }
}
