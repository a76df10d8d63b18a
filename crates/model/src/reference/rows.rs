//! Rows of a tensor in host memory, and the search for the first element in which two sets of rows
//! differ.

use std::ops::Range;

use anyhow::Result;
use tpgate_evidence::{ErrorSeries, Real, capture::Capture};
use tpgate_numerics::{FIXED_ONE, Values};

#[derive(Clone)]
pub struct Rows {
    /// The position of the first row.
    pub start: usize,
    pub cols: usize,
    pub values: Vec<f32>,
    /// The fixed-point values under `--exact`, whose lowest bits do not fit in `values`. It is
    /// empty otherwise.
    pub fixed: Vec<i64>,
}

#[derive(Clone, Copy)]
pub struct Difference {
    pub position: usize,
    pub column: usize,
    /// The error of the whole row, relative to the row's norm.
    pub error: Real,
}

impl Rows {
    pub fn new(start: usize, cols: usize, values: &Values) -> Self {
        let fixed = if let Values::Fixed(fixed) = values { fixed.clone() } else { Vec::new() };
        Self { start, cols, values: values.real().into_owned(), fixed }
    }

    pub fn from_capture(capture: &Capture, name: &str) -> Result<Self> {
        capture.table(name).map(|table| Self::new(capture.place.start, table.cols, &table.values))
    }

    pub fn positions(&self) -> Range<usize> {
        self.start..self.start.saturating_add(self.values.len() / self.cols)
    }

    /// Drops the rows before `position`.
    pub fn starting_at(mut self, position: usize) -> Self {
        let skipped = (position.saturating_sub(self.start) * self.cols).min(self.values.len());
        self.values.drain(..skipped);
        self.fixed.drain(..skipped.min(self.fixed.len()));
        Self { start: position, ..self }
    }

    pub fn append(&mut self, more: Rows) {
        self.values.extend(more.values);
        self.fixed.extend(more.fixed);
    }

    pub fn at(&self, difference: &Difference) -> f32 {
        self.values[(difference.position - self.start) * self.cols + difference.column]
    }

    fn exact_value(&self, at: usize) -> f64 {
        self.fixed.get(at).map_or(self.values[at].into(), |&fixed| fixed as f64 / FIXED_ONE)
    }

    pub fn norms(&self) -> Vec<f64> {
        let norm =
            |row: &[f32]| row.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
        self.values.chunks(self.cols).map(norm).collect()
    }

    /// Returns each row's distance from the expected row, divided by its entry in `norms`.
    pub fn errors(&self, expected: &Rows, norms: &[f64]) -> ErrorSeries {
        let rows = self.values.len().min(expected.values.len()) / self.cols;
        let error = |(row, &norm): (usize, &f64)| {
            let distance =
                self.abs_errors(expected, row).map(|error| error * error).sum::<f64>().sqrt();
            if distance == 0.0 { 0.0 } else { (distance / norm) as f32 }
        };
        ErrorSeries::of(self.start, norms.iter().take(rows).enumerate().map(error).collect())
    }

    /// Finds the first row whose error exceeds the bound. In that row, it finds the first element
    /// that is off by more than the bound would allow if the error were spread evenly. `errors`
    /// comes from [`Rows::errors`].
    pub fn locate(
        &self,
        expected: &Rows,
        norms: &[f64],
        errors: &ErrorSeries,
        bound: f32,
    ) -> Option<Difference> {
        let (position, error) = errors.first_beyond(bound)?;
        let row = position - self.start;
        let per_element = f64::from(bound) * norms[row] / (self.cols as f64).sqrt();
        let column =
            self.abs_errors(expected, row).position(|error| error.is_nan() || error > per_element);
        Some(Difference { position, column: column.unwrap_or(0), error })
    }

    fn abs_errors(&self, expected: &Rows, row: usize) -> impl Iterator<Item = f64> {
        (row * self.cols..(row + 1) * self.cols)
            .map(|at| (self.exact_value(at) - expected.exact_value(at)).abs())
    }
}
