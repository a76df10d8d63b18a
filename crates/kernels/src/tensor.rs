//! Handles to tensors, weights and KV caches. Only the back end that created a handle can read the
//! data behind it.

use std::{any::Any, borrow::Cow, ops::Range, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use tpgate_numerics::Values;

type BackendData = dyn Any + Send + Sync;
const WRONG_BACKEND: &str = "a handle is only given to the back end that made it";

/// An immutable two-dimensional tensor of floats or of fixed-point numbers. Clones share the data.
#[derive(Clone)]
pub struct Tensor {
    pub rows: usize,
    pub cols: usize,
    pub fixed: bool,
    data: Arc<BackendData>,
}

impl Tensor {
    pub(super) fn new(rows: usize, cols: usize, fixed: bool, data: impl Any + Send + Sync) -> Self {
        Self { rows, cols, fixed, data: Arc::new(data) }
    }

    pub fn len(&self) -> usize {
        self.rows * self.cols
    }

    /// Whether the two are clones of each other.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.data, &other.data) && self.cols == other.cols
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns the same elements, arranged in rows of `cols` columns.
    pub fn reshape(&self, cols: usize) -> Self {
        assert_eq!(self.len() % cols, 0);
        Self { rows: self.len() / cols, cols, ..self.clone() }
    }

    pub(super) fn data<T: Any>(&self) -> &T {
        self.data.downcast_ref().expect(WRONG_BACKEND)
    }

    pub(super) fn on_host(rows: usize, cols: usize, values: Values) -> Self {
        assert_eq!(rows * cols, values.len());
        tpgate_numerics::heap::advise_huge_pages();
        Self::new(rows, cols, matches!(values, Values::Fixed(_)), values)
    }

    pub(super) fn host(&self) -> Cow<'_, [f32]> {
        self.data::<Values>().real()
    }

    /// Leaves the tensor empty if it returns the values.
    pub(super) fn take_from_host(&mut self) -> Option<Vec<f32>> {
        match Arc::get_mut(&mut self.data)?.downcast_mut()? {
            Values::Real(values) => Some(std::mem::take(values)),
            Values::Fixed(_) => None,
        }
    }

    pub(super) fn host_view(&self, rows: Range<usize>, first: isize, width: usize) -> Self {
        let mut out = Vec::with_capacity(rows.len() * width);
        let (skipped, padding) = (first.max(0) as usize, (-first).max(0) as usize);
        let kept = (self.cols - skipped).min(width - padding);
        let source = self.host();
        for row in rows.clone() {
            let end = out.len() + width;
            out.resize(out.len() + padding, 0.0);
            out.extend_from_slice(&source[row * self.cols + skipped..][..kept]);
            out.resize(end, 0.0);
        }
        Self::on_host(rows.len(), width, Values::Real(out))
    }

    pub(super) fn host_gather(&self, rows: &[usize]) -> Self {
        let (source, mut out) = (self.host(), Vec::with_capacity(rows.len() * self.cols));
        rows.iter().for_each(|row| out.extend_from_slice(&source[row * self.cols..][..self.cols]));
        Self::on_host(rows.len(), self.cols, Values::Real(out))
    }

    pub(super) fn host_gather_cols(&self, cols: &[Option<usize>]) -> Self {
        let mut out = Vec::with_capacity(self.rows * cols.len());
        for row in self.host().chunks_exact(self.cols) {
            out.extend(cols.iter().map(|col| col.map_or(0.0, |col| row[col])));
        }
        Self::on_host(self.rows, cols.len(), Values::Real(out))
    }

    /// The data of a tensor that is about to be given the rows of `x`, after checking that they fit.
    pub(super) fn data_to_add_to<T: Any>(&mut self, rows: &[usize], x: &Tensor) -> Result<&mut T> {
        ensure!((rows.len(), self.cols, self.fixed) == (x.rows, x.cols, x.fixed));
        ensure!(rows.iter().all(|row| *row < self.rows));
        let data = Arc::get_mut(&mut self.data).context("a shared tensor cannot be added to")?;
        Ok(data.downcast_mut().expect(WRONG_BACKEND))
    }

    pub(super) fn host_index_add(&mut self, rows: &[usize], x: &Tensor) -> Result<()> {
        fn add<T: Copy>(
            total: &mut [T],
            rows: &[usize],
            x: &[T],
            cols: usize,
            plus: impl Fn(T, T) -> T,
        ) {
            for (row, terms) in rows.iter().zip(x.chunks_exact(cols)) {
                let sums = total[row * cols..][..cols].iter_mut();
                sums.zip(terms).for_each(|(sum, term)| *sum = plus(*sum, *term));
            }
        }
        match (self.data_to_add_to(rows, x)?, x.data()) {
            (Values::Real(total), Values::Real(terms)) => {
                add(total, rows, terms, x.cols, |a, b| a + b)
            }
            (Values::Fixed(total), Values::Fixed(terms)) => {
                add(total, rows, terms, x.cols, i64::wrapping_add)
            }
            _ => bail!("floats and fixed-point values cannot be added"),
        }
        Ok(())
    }

    pub(super) fn host_stack(parts: &[Tensor]) -> Self {
        if let [only] = parts {
            return only.clone();
        }
        let (rows, cols) = (parts.iter().map(|part| part.rows).sum(), parts[0].cols);
        let mut all = Vec::with_capacity(rows * cols);
        parts.iter().for_each(|part| all.extend_from_slice(&part.host()));
        Self::on_host(rows, cols, Values::Real(all))
    }
}

/// A weight matrix, stored in whatever layout its back end prefers.
#[derive(Clone)]
pub struct Matrix {
    pub rows: usize,
    pub cols: usize,
    data: Arc<BackendData>,
}

impl Matrix {
    pub(super) fn new(rows: usize, cols: usize, data: impl Any + Send + Sync) -> Self {
        Self { rows, cols, data: Arc::new(data) }
    }

    pub(super) fn data<T: Any>(&self) -> &T {
        self.data.downcast_ref().expect(WRONG_BACKEND)
    }

    /// Whether the two are clones of each other.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.data, &other.data)
    }

    pub(super) fn unread(&self) -> Option<&tpgate_numerics::weight::LazyWeight> {
        self.data.downcast_ref()
    }
}

/// One layer's KV cache, in the run's precision. It grows as rows are stored.
pub struct KvCache {
    pub heads: usize,
    pub head_dim: usize,
    capacity: usize,
    rows: usize,
    data: Box<BackendData>,
}

impl KvCache {
    pub(super) fn new(
        heads: usize,
        head_dim: usize,
        capacity: usize,
        data: impl Any + Send + Sync,
    ) -> Self {
        Self { heads, head_dim, capacity, rows: 0, data: Box::new(data) }
    }

    /// How many positions it can hold.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// How many positions it holds.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Forgets the positions from this one on.
    pub fn truncate(&mut self, rows: usize) {
        self.rows = self.rows.min(rows);
    }

    pub(super) fn data<T: Any>(&self) -> &T {
        self.data.downcast_ref().expect(WRONG_BACKEND)
    }

    /// Returns the back end's data, so that it can store the rows before position `end`.
    pub(super) fn extend_to<T: Any>(&mut self, end: usize) -> Result<&mut T> {
        ensure!(end <= self.capacity, "the KV cache is full at {} rows", self.capacity);
        self.rows = self.rows.max(end);
        Ok(self.data.downcast_mut().expect(WRONG_BACKEND))
    }
}
