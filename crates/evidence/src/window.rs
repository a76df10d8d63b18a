//! What one of tpgate's own ranks measures over a window of tokens.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tpgate_base::{
    digest::Digest,
    ids::{Op, Site},
};

use super::{
    Real,
    experts::{Dispatch, Routing},
    measurement::Measurement,
};

/// How a case's token positions are divided into forward passes. The prompt is fed in chunks, and
/// generated tokens are fed one at a time.
#[derive(Clone, Copy)]
pub struct ChunkSchedule {
    pub prompt: usize,
    pub chunk: usize,
}

impl ChunkSchedule {
    pub fn chunks(self) -> usize {
        self.prompt.div_ceil(self.chunk)
    }

    /// The index of the prefill chunk that holds `position`, or `None` for a generated token.
    pub fn chunk_of(self, position: usize) -> Option<usize> {
        (position < self.prompt).then(|| position / self.chunk)
    }

    /// The positions that are fed together with this one.
    pub fn step(self, position: usize) -> Range<usize> {
        match self.chunk_of(position) {
            Some(chunk) => {
                chunk * self.chunk..self.prompt.min((chunk + 1).saturating_mul(self.chunk))
            }
            None => position..position + 1,
        }
    }

    pub fn steps(self, end: usize) -> impl Iterator<Item = Range<usize>> {
        std::iter::successors(Some(self.step(0)), move |last| Some(self.step(last.end)))
            .take_while(move |step| step.end <= end)
    }

    /// The part of `positions` that a site computes. The LM head starts at the prompt's last token,
    /// and the other sites compute every position.
    pub fn at(self, site: Site, positions: Range<usize>) -> Range<usize> {
        let first = if site.op == Op::Logits { self.prompt.saturating_sub(1) } else { 0 };
        positions.start.max(first).min(positions.end)..positions.end
    }
}

/// The errors of consecutive sums. Their terms are known, so they have a bound that always holds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Peaks {
    pub rows: usize,
    /// Each error that is larger than all those before it, with its position. Whatever the bound,
    /// the first token that exceeds it is in this list.
    pub peaks: Vec<(usize, Real)>,
}

impl Peaks {
    pub fn of(start: usize, errors: Vec<f32>) -> Self {
        let (mut peaks, mut worst) = (Vec::new(), Real(0.0));
        for (position, &error) in (start..).zip(&errors) {
            if !worst.0.is_nan() && Real(error).exceeds(worst.0) {
                worst = Real(error);
                peaks.push((position, worst));
            }
        }
        Self { rows: errors.len(), peaks }
    }

    pub fn first_beyond(&self, bound: f32) -> Option<(usize, Real)> {
        self.peaks.iter().copied().find(|peak| peak.1.exceeds(bound))
    }
}

/// The first token for which ranks hold different results.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Split {
    pub position: usize,
    /// For each rank, the digest of its result and that result's distance from the sum of the
    /// inputs.
    pub results: Vec<(Digest, Real)>,
}

/// How far the all-reduce's results are from the sum of its inputs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sum {
    pub site: Site,
    pub error: Peaks,
    pub split: Option<Split>,
}

/// What one rank measured over a range of token positions.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Window {
    pub positions: Range<usize>,
    /// The number of all-reduces that this rank made.
    pub calls: usize,
    /// A digest of the sizes and results of those all-reduces, in order.
    pub results: Digest,
    pub parity: Vec<Measurement>,
    pub sums: Vec<Sum>,
    pub routing: Vec<Routing>,
    pub dispatch: Vec<Dispatch>,
}

/// One rank's repeat of the parity measurements at a site that exceeded its bound in the latest
/// window.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recheck {
    pub parity: Vec<Measurement>,
}
