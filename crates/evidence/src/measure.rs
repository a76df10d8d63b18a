//! Errors as measured, before any bound is applied to them.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tpgate_base::{
    digest::Digest,
    ids::{Op, Rank, Site},
};

use super::Real;

/// How a case's positions fall into launches: the prompt in chunks, then one token at a time.
#[derive(Clone, Copy)]
pub struct Schedule {
    pub prompt: usize,
    pub chunk: usize,
}

impl Schedule {
    pub fn chunks(self) -> usize {
        self.prompt.div_ceil(self.chunk)
    }

    /// `None` for a generated token.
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

    /// Those of `positions` that a site works on. The head starts at the prompt's last token.
    pub fn at(self, site: Site, positions: Range<usize>) -> Range<usize> {
        let first = if site.op == Op::Logits { self.prompt.saturating_sub(1) } else { 0 };
        positions.start.max(first).min(positions.end)..positions.end
    }
}

/// The errors of a run of tokens, in a few numbers.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Series {
    pub rows: usize,
    pub median: Real,
    /// Each error that is larger than all before it, with its position. For any bound, the first
    /// token beyond it is among these.
    pub peaks: Vec<(usize, Real)>,
}

impl Series {
    pub fn of(start: usize, mut errors: Vec<f32>) -> Self {
        let (mut peaks, mut worst) = (Vec::new(), Real(0.0));
        for (position, &error) in (start..).zip(&errors) {
            if !worst.0.is_nan() && Real(error).exceeds(worst.0) {
                worst = Real(error);
                peaks.push((position, worst));
            }
        }
        errors.sort_by(|a, b| a.abs().total_cmp(&b.abs()));
        let median = Real(errors.get(errors.len().saturating_sub(1) / 2).copied().unwrap_or(0.0));
        Self { rows: errors.len(), median, peaks }
    }

    pub fn worst(&self) -> Real {
        self.peaks.last().map_or(Real(0.0), |peak| peak.1)
    }

    pub fn first_beyond(&self, bound: f32) -> Option<(usize, Real)> {
        self.peaks.iter().copied().find(|peak| peak.1.exceeds(bound))
    }
}

/// How far one rank's partials are from the reference's, relative to their size.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Parity {
    pub site: Site,
    pub subject: Rank,
    pub error: Series,
}

/// The first token for which ranks hold different results.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Split {
    pub position: usize,
    /// For each rank, its result's digest and distance from the sum of the inputs.
    pub results: Vec<(Digest, Real)>,
}

/// How far the all-reduce's results are from the sum of its inputs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sum {
    pub site: Site,
    pub error: Series,
    pub split: Option<Split>,
}

/// What one rank measured over a run of positions.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Window {
    pub positions: Range<usize>,
    /// The all-reduces that this rank made, and a digest of their sizes and results, in order.
    pub calls: usize,
    pub results: Digest,
    pub parity: Vec<Parity>,
    pub sums: Vec<Sum>,
}

/// A second opinion on a disputed site in the latest window.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recheck {
    pub parity: Vec<Parity>,
}
