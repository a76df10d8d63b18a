//! Holds slices of weights in memory, so that later reads within them do not go to the file.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use anyhow::Result;
use tpgate_numerics::{precision::Precision, weight::Weight};

use super::Tensors;
use crate::layout::{TensorSlice, TensorSpec};

/// A slice as it was read for a run of this precision.
pub(super) struct Held {
    slice: TensorSlice,
    precision: Precision,
    weight: Weight,
}

/// The held slices, by the names of their matrices.
pub(super) type HeldSlices = Mutex<BTreeMap<String, Arc<Held>>>;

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
    fn held(&self) -> MutexGuard<'_, BTreeMap<String, Arc<Held>>> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reads a slice and holds it until [`Self::release`]. It replaces any other slice of the matrix.
    pub fn hold(&self, spec: &TensorSpec, slice: TensorSlice, precision: Precision) -> Result<()> {
        let weight = self.read(spec, &slice, precision)?;
        self.held().insert(spec.name.clone(), Arc::new(Held { slice, precision, weight }));
        Ok(())
    }

    pub fn release(&self, spec: &TensorSpec) {
        self.held().remove(&spec.name);
    }

    pub fn release_all(&self) {
        self.held().clear();
    }

    pub(super) fn read_held(
        &self,
        spec: &TensorSpec,
        slice: &TensorSlice,
        precision: Precision,
    ) -> Option<Weight> {
        let held = self.held().get(&spec.name).filter(|held| held.precision == precision).cloned();
        held?.copy(slice)
    }
}
