//! Faults at fixed columns of every row, as a bad address line or a wrong stride would cause. They
//! keep the row's sum, and most of them keep its norm.

use anyhow::Result;
use tpgate_kernels::{Kernels, Tensor};
use tpgate_numerics::SKETCH;

use super::FaultInjector;

/// The column that is paired with column 0. An unkeyed sketch cannot tell the two apart.
fn paired_column(x: &Tensor) -> usize {
    SKETCH.min(x.cols - 1)
}

impl FaultInjector<'_> {
    /// Gives each column the value of the column that `source` names.
    pub(super) fn move_columns(
        &self,
        k: &dyn Kernels,
        x: &Tensor,
        source: impl Fn(usize) -> usize,
    ) -> Result<Tensor> {
        let all = k.read(x)?;
        self.edit(k, x, |at, value| match at % x.cols {
            column if source(column) == column => value,
            column => all[at - column + source(column)].into(),
        })
    }

    pub(super) fn swap_columns(&self, k: &dyn Kernels, x: &Tensor) -> Result<Tensor> {
        let paired = paired_column(x);
        self.move_columns(k, x, |column| match column {
            0 => paired,
            _ if column == paired => 0,
            _ => column,
        })
    }

    /// Adds a fraction of the row's norm to one column, and subtracts it from another.
    pub(super) fn add_cancelling_errors(&self, k: &dyn Kernels, x: &Tensor) -> Result<Tensor> {
        let norm = |row: &[f32]| row.iter().map(|&v| f64::from(v).powi(2)).sum::<f64>().sqrt();
        let norms: Vec<f64> = k.read(x)?.chunks(x.cols).map(norm).collect();
        self.edit(k, x, |at, value| {
            let error = self.magnitude(0.05) * norms[at / x.cols];
            match at % x.cols {
                0 => value + error,
                column if column == paired_column(x) => value - error,
                _ => value,
            }
        })
    }
}
