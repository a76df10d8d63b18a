//! Rows of numbers on the host, and the first element in which two sets of them part.

use std::ops::Range;

use anyhow::Result;
use tpgate_evidence::{Real, Series, capture::Capture};
use tpgate_numerics::{FIXED_ONE, Values};

#[derive(Clone)]
pub struct Rows {
    /// The position of the first row.
    pub start: usize,
    pub cols: usize,
    pub values: Vec<f32>,
    /// Under `--exact`, the fixed-point values, whose last steps `values` cannot show.
    pub steps: Vec<i64>,
}

#[derive(Clone, Copy)]
pub struct Difference {
    pub position: usize,
    pub column: usize,
    /// Of the whole row, relative to its size.
    pub error: Real,
}

impl Rows {
    pub fn new(start: usize, cols: usize, values: &Values) -> Self {
        let steps = if let Values::Fixed(steps) = values { steps.clone() } else { Vec::new() };
        Self { start, cols, values: values.real().into_owned(), steps }
    }

    pub fn of(capture: &Capture, name: &str) -> Result<Self> {
        capture.table(name).map(|table| Self::new(capture.place.start, table.cols, &table.values))
    }

    pub fn positions(&self) -> Range<usize> {
        self.start..self.start.saturating_add(self.values.len() / self.cols)
    }

    /// The rows from this position on.
    pub fn from(mut self, position: usize) -> Self {
        let skipped = (position.saturating_sub(self.start) * self.cols).min(self.values.len());
        self.values.drain(..skipped);
        self.steps.drain(..skipped.min(self.steps.len()));
        Self { start: position, ..self }
    }

    pub fn append(&mut self, more: Rows) {
        self.values.extend(more.values);
        self.steps.extend(more.steps);
    }

    pub fn at(&self, difference: &Difference) -> f32 {
        self.values[(difference.position - self.start) * self.cols + difference.column]
    }

    fn exactly(&self, at: usize) -> f64 {
        self.steps.get(at).map_or(self.values[at].into(), |&steps| steps as f64 / FIXED_ONE)
    }

    pub fn norms(&self) -> Vec<f64> {
        let norm =
            |row: &[f32]| row.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
        self.values.chunks(self.cols).map(norm).collect()
    }

    /// Each row's distance from the expected one, over its entry in `sizes`.
    pub fn errors(&self, expected: &Rows, sizes: &[f64]) -> Series {
        let rows = self.values.len().min(expected.values.len()) / self.cols;
        let error = |(row, &size): (usize, &f64)| {
            let distance = self.gaps(expected, row).map(|gap| gap * gap).sum::<f64>().sqrt();
            if distance == 0.0 { 0.0 } else { (distance / size) as f32 }
        };
        Series::of(self.start, sizes.iter().take(rows).enumerate().map(error).collect())
    }

    /// The first row whose error is beyond the bound, and in it the first element that is off by
    /// more than its share of what the bound allows. `errors` comes from [`Rows::errors`].
    pub fn locate(
        &self,
        expected: &Rows,
        sizes: &[f64],
        errors: &Series,
        bound: f32,
    ) -> Option<Difference> {
        let (position, error) = errors.first_beyond(bound)?;
        let row = position - self.start;
        let share = f64::from(bound) * sizes[row] / (self.cols as f64).sqrt();
        let column = self.gaps(expected, row).position(|gap| gap.is_nan() || gap > share);
        Some(Difference { position, column: column.unwrap_or(0), error })
    }

    fn gaps(&self, expected: &Rows, row: usize) -> impl Iterator<Item = f64> {
        (row * self.cols..(row + 1) * self.cols)
            .map(|at| (self.exactly(at) - expected.exactly(at)).abs())
    }
}
