//! The errors that ranks measure, before any bound is applied to them.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tpgate_base::{
    digest::Digest,
    ids::{Op, Rank, Site},
};

use super::{
    Real,
    experts::{Dispatch, Routing, WrongRoute},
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

/// A summary of the errors of consecutive tokens.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ErrorSeries {
    pub rows: usize,
    pub median: Real,
    /// Each error that is larger than all those before it, with its position. Whatever the bound,
    /// the first token that exceeds it is in this list.
    pub peaks: Vec<(usize, Real)>,
}

impl ErrorSeries {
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
    pub error: ErrorSeries,
    /// The first token whose partial has other bits than the reference's, if equal bits are
    /// promised.
    #[serde(default)]
    pub other_bits: Option<usize>,
    /// The prompt's tokens and the generated ones, measured apart, if the bounds use a yardstick.
    #[serde(default)]
    pub phases: Vec<Phase>,
    /// In fp32, the tokens whose yardstick gives them a wider bound. In `error` they count as 0.
    #[serde(default)]
    pub ill_conditioned: Vec<Reading>,
    #[serde(default)]
    pub wrong_route: Option<WrongRoute>,
    /// The expert that the wrong tokens went to and the others did not, if there is just one.
    #[serde(default)]
    pub expert: Option<usize>,
}

impl Parity {
    /// A measurement that consists of the tokens' errors alone.
    pub fn new(site: Site, subject: Rank, error: ErrorSeries) -> Self {
        Self {
            site,
            subject,
            error,
            other_bits: None,
            phases: Vec::new(),
            ill_conditioned: Vec::new(),
            wrong_route: None,
            expert: None,
        }
    }
}

/// A measured value, and the size that rounding alone can give it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    pub position: usize,
    pub value: Real,
    /// The root mean square of the same value over runs of the reference in which every rounding
    /// goes one step wrong. It is 0 if all values were so small that those runs were not needed.
    pub yardstick: Real,
}

/// The measurements of a window's prefill tokens, or of its generated tokens.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Phase {
    pub error: ErrorSeries,
    /// Each token's error that comes closer to its bound than all those before it.
    pub errors: Vec<Reading>,
    /// The same for the tokens' factors. A factor is the slope of the partial's regression on the
    /// reference's, less 1, so it is 0.02 for a partial that is 2% too large.
    pub factors: Vec<Reading>,
    /// The mean of the factors, at the first token that has at least half of it.
    pub steady: Reading,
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
    pub error: ErrorSeries,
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
    pub parity: Vec<Parity>,
    pub sums: Vec<Sum>,
    #[serde(default)]
    pub routing: Vec<Routing>,
    #[serde(default)]
    pub dispatch: Vec<Dispatch>,
}

/// One rank's repeat of the parity measurements at a site that exceeded its bound in the latest
/// window.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recheck {
    pub parity: Vec<Parity>,
}
