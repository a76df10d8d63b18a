//! Holds slices of weights in memory, so that later reads within them do not go to the file.

use std::sync::Arc;

use anyhow::Result;
use tpgate_numerics::{precision::Precision, weight::Weight};

use super::Tensors;
use crate::{
    layout::{TensorSlice, TensorSpec},
    lock,
};

/// A slice as it was read for a run of this precision.
pub(super) struct Held {
    slice: TensorSlice,
    precision: Precision,
    weight: Weight,
}

impl Held {
    /// Returns `None` unless all of `wanted` is here.
    fn copy(&self, wanted: &TensorSlice) -> Option<Weight> {
        let first_col = wanted.cols.start.checked_sub(self.slice.cols.start)?;
        let mut runs = Vec::new();
        for run in wanted.rows.iter().filter(|run| !run.is_empty()) {
            let contains =
                |held: &std::ops::Range<usize>| held.start <= run.start && run.end <= held.end;
            let index = self.slice.rows.iter().position(contains)?;
            let before: usize = self.slice.rows[..index].iter().map(|held| held.len()).sum();
            let first = before + run.start - self.slice.rows[index].start;
            runs.push(first..first + run.len());
        }
        (wanted.cols.end <= self.slice.cols.end)
            .then(|| self.weight.select(&runs, first_col..first_col + wanted.cols.len()))
    }
}

impl Tensors {
    /// Reads a slice and holds it until [`Self::release`]. It replaces any other slice of the matrix.
    pub fn hold(&self, spec: &TensorSpec, slice: TensorSlice, precision: Precision) -> Result<()> {
        let weight = self.read(spec, &slice, precision)?;
        lock(&self.held).insert(spec.name.clone(), Arc::new(Held { slice, precision, weight }));
        Ok(())
    }

    pub fn release(&self, spec: &TensorSpec) {
        lock(&self.held).remove(&spec.name);
    }

    pub fn release_all(&self) {
        lock(&self.held).clear();
    }

    pub(super) fn read_held(
        &self,
        spec: &TensorSpec,
        slice: &TensorSlice,
        precision: Precision,
    ) -> Option<Weight> {
        let held = lock(&self.held).get(&spec.name)?.clone();
        if held.precision == precision { held.copy(slice) } else { None }
    }
}
