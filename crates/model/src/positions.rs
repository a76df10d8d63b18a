//! Token positions, and the rotary tables that are computed from them.

use std::{cell::OnceCell, ops::Range};

use anyhow::Result;
use tpgate_checkpoint::{Config, layer::Attention};
use tpgate_kernels::{Kernels, Tensor};

/// The positions of the tokens in one batch, with their rotary tables.
pub struct Positions<'a> {
    pub range: Range<usize>,
    config: &'a Config,
    /// One for the model's rope, and one for that of its sliding layers.
    cos_sin: [OnceCell<Tensor>; 2],
}

/// Hidden states, with a row for each of the positions.
#[derive(Clone, Copy)]
pub struct Hidden<'a> {
    pub rows: &'a Tensor,
    pub positions: &'a Positions<'a>,
}

impl<'a> Positions<'a> {
    pub fn of(&'a self, rows: &'a Tensor) -> Hidden<'a> {
        Hidden { rows, positions: self }
    }

    pub fn new(config: &'a Config, range: Range<usize>) -> Self {
        Self { range, config, cos_sin: Default::default() }
    }

    /// Returns the rotary cosines and sines. They are computed on the first call and then reused,
    /// so every call must pass the same back end.
    pub fn cos_sin(&self, k: &dyn Kernels, of: Attention) -> Result<&Tensor> {
        let (rope, rows) = (self.config.rope_of(of), self.range.len());
        let own = &self.cos_sin[usize::from(!std::ptr::eq(rope, &self.config.rope))];
        if let Some(cos_sin) = own.get() {
            return Ok(cos_sin);
        }
        let cos_sin =
            k.tensor(rows, 2 * rope.frequencies.len(), rope.cos_sin(self.range.clone()))?;
        Ok(own.get_or_init(|| cos_sin))
    }
}
