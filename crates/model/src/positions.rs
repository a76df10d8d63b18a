//! Token positions, and the rotary tables that are computed from them.

use std::{cell::OnceCell, ops::Range};

use anyhow::Result;
use tpgate_checkpoint::{Config, layer::Attention};
use tpgate_kernels::{Kernels, Tensor};

/// The positions of the tokens in one batch, with their rotary tables.
pub struct Positions<'a> {
    /// If there are several `spans`, it only counts their rows.
    pub range: Range<usize>,
    pub spans: Vec<Range<usize>>,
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
        Self::of_spans(config, vec![range])
    }

    /// The spans may be of different sequences. Only [`crate::Attention::attend_with`] keeps those apart.
    pub fn of_spans(config: &'a Config, spans: Vec<Range<usize>>) -> Self {
        let range = match &spans[..] {
            [only] => only.clone(),
            all => 0..all.iter().map(Range::len).sum(),
        };
        Self { range, spans, config, cos_sin: Default::default() }
    }

    /// Returns the rotary cosines and sines. They are computed on the first call and then reused,
    /// so every call must pass the same back end.
    pub fn cos_sin(&self, k: &dyn Kernels, of: Attention) -> Result<&Tensor> {
        let (rope, rows) = (self.config.rope_of(of), self.range.len());
        let own = &self.cos_sin[usize::from(!std::ptr::eq(rope, &self.config.rope))];
        if let Some(cos_sin) = own.get() {
            return Ok(cos_sin);
        }
        let cos_sin = k.tensor(
            rows,
            2 * rope.frequencies.len(),
            rope.cos_sin(self.spans.iter().cloned().flatten()),
        )?;
        Ok(own.get_or_init(|| cos_sin))
    }
}
