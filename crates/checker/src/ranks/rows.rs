//! Rows of a tensor in host memory, and the search for the first element in which two sets of rows
//! differ.

use std::ops::Range;

use anyhow::Result;
use tpgate_evidence::{Peaks, Real, capture::Capture};
use tpgate_numerics::{FIXED_ONE, SketchKey, Summary, Values};

use super::SiteSummaries;
use crate::sample::{dot, relative};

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
        self.values.chunks(self.cols).map(|row| dot(row, row).sqrt()).collect()
    }

    /// Returns each row's distance from the expected row, divided by its entry in `norms`.
    pub fn errors(&self, expected: &Rows, norms: &[f64]) -> Peaks {
        let rows = self.values.len().min(expected.values.len()) / self.cols;
        Peaks::of(self.start, (0..rows).map(|row| self.error(expected, row, norms[row])).collect())
    }

    /// Finds the first element of a row that is off by more than `bound` would allow, if the row's
    /// error were spread evenly. `norms` are those of [`Rows::errors`].
    pub fn locate(
        &self,
        expected: &Rows,
        norms: &[f64],
        position: usize,
        bound: f32,
    ) -> Difference {
        let row = position - self.start;
        let per_element = f64::from(bound) * norms[row] / (self.cols as f64).sqrt();
        let column = self.abs_errors(expected, row).position(|it| it.is_nan() || it > per_element);
        let error = Real(self.error(expected, row, norms[row]));
        Difference { position, column: column.unwrap_or(0), error }
    }

    /// What a rank would have sent of these rows. `key` is that of position 0.
    pub fn summaries(&self, key: SketchKey) -> SiteSummaries {
        let values = match self.fixed.is_empty() {
            true => Values::Real(self.values.clone()),
            false => Values::Fixed(self.fixed.clone()),
        };
        let partials = Summary::of_rows(&values, self.cols, key.skip(self.start));
        SiteSummaries { partials, ..SiteSummaries::default() }
    }

    fn error(&self, expected: &Rows, row: usize, norm: f64) -> f32 {
        relative(self.abs_errors(expected, row).map(|it| it * it).sum::<f64>().sqrt(), norm)
    }

    fn abs_errors(&self, expected: &Rows, row: usize) -> impl Iterator<Item = f64> {
        (row * self.cols..(row + 1) * self.cols)
            .map(|at| (self.exact_value(at) - expected.exact_value(at)).abs())
    }
}
