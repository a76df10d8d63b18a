//! Handles to data on a device. Only the back end that made one can look inside it.

use std::{any::Any, borrow::Cow, ops::Range, sync::Arc};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

/// The fixed-point value of 1.
pub const FIXED_ONE: f64 = (1u64 << 30) as f64;
/// No block's sum may reach this. It leaves 13 bits of an `i64` for adding blocks.
pub const FIXED_LIMIT: f32 = (1 << 20) as f32;
pub const OVERFLOW: &str = "a partial sum is not finite or is beyond ±1,048,576, which --exact \
                            cannot hold in fixed point; run without --exact to locate it";

/// A tensor's elements on the host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Values {
    Real(Vec<f32>),
    Fixed(Vec<i64>),
}

impl Values {
    pub fn len(&self) -> usize {
        match self {
            Self::Real(values) => values.len(),
            Self::Fixed(values) => values.len(),
        }
    }

    pub fn real(&self) -> Cow<'_, [f32]> {
        match self {
            Self::Real(values) => Cow::Borrowed(values),
            Self::Fixed(values) => values.iter().map(|&v| (v as f64 / FIXED_ONE) as f32).collect(),
        }
    }

    /// Adds a block's sums to fixed-point totals, rounding to the nearest step.
    #[inline(always)]
    pub(super) fn accumulate(totals: &mut [i64], block: &[f32]) -> Result<()> {
        // At this magnitude one step of an f64 is one fixed-point step, so its low bits are the
        // rounded integer. Unlike a cast, that vectorises.
        const SHIFTER: f64 = 1.5 * (1u64 << 52) as f64 / FIXED_ONE;
        let mut fits = true;
        for (total, &value) in totals.iter_mut().zip(block) {
            fits &= value.abs() < FIXED_LIMIT;
            let steps = (f64::from(value) + SHIFTER).to_bits().wrapping_sub(SHIFTER.to_bits());
            *total = total.wrapping_add(steps as i64);
        }
        ensure!(fits, OVERFLOW);
        Ok(())
    }
}

type Held = dyn Any + Send + Sync;
const FOREIGN: &str = "a handle is only given to the back end that made it";

/// Immutable rows of f32, or of fixed-point numbers. Cloning shares the data.
#[derive(Clone)]
pub struct Tensor {
    pub rows: usize,
    pub cols: usize,
    pub fixed: bool,
    data: Arc<Held>,
}

impl Tensor {
    pub(super) fn new(rows: usize, cols: usize, fixed: bool, data: impl Any + Send + Sync) -> Self {
        Self { rows, cols, fixed, data: Arc::new(data) }
    }

    pub fn len(&self) -> usize {
        self.rows * self.cols
    }

    /// The same elements in rows of `cols`.
    pub fn reshape(&self, cols: usize) -> Self {
        assert_eq!(self.len() % cols, 0);
        Self { rows: self.len() / cols, cols, ..self.clone() }
    }

    pub(super) fn data<T: Any>(&self) -> &T {
        self.data.downcast_ref().expect(FOREIGN)
    }

    pub(super) fn on_host(rows: usize, cols: usize, values: Values) -> Self {
        assert_eq!(rows * cols, values.len());
        Self::new(rows, cols, matches!(values, Values::Fixed(_)), values)
    }

    pub(super) fn host(&self) -> Cow<'_, [f32]> {
        self.data::<Values>().real()
    }

    pub(super) fn host_view(&self, rows: Range<usize>, first: isize, width: usize) -> Self {
        let mut out = vec![0.0; rows.len() * width];
        let (skipped, padding) = (first.max(0) as usize, (-first).max(0) as usize);
        let kept = (self.cols - skipped).min(width - padding);
        let source = self.host();
        for (to, row) in out.chunks_exact_mut(width).zip(rows.clone()) {
            to[padding..][..kept].copy_from_slice(&source[row * self.cols + skipped..][..kept]);
        }
        Self::on_host(rows.len(), width, Values::Real(out))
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

/// A weight in the device's own layout.
#[derive(Clone)]
pub struct Matrix {
    pub rows: usize,
    pub cols: usize,
    data: Arc<Held>,
}

impl Matrix {
    pub(super) fn new(rows: usize, cols: usize, data: impl Any + Send + Sync) -> Self {
        Self { rows, cols, data: Arc::new(data) }
    }

    pub(super) fn data<T: Any>(&self) -> &T {
        self.data.downcast_ref().expect(FOREIGN)
    }

    pub(super) fn unread(&self) -> Option<&crate::weight::Unread> {
        self.data.downcast_ref()
    }
}

/// One layer's keys and values, in the run's precision. It grows as rows are stored.
pub struct Cache {
    pub heads: usize,
    pub head_dim: usize,
    data: Box<Held>,
}

impl Cache {
    pub(super) fn new(heads: usize, head_dim: usize, data: impl Any + Send + Sync) -> Self {
        Self { heads, head_dim, data: Box::new(data) }
    }

    pub(super) fn data<T: Any>(&self) -> &T {
        self.data.downcast_ref().expect(FOREIGN)
    }

    pub(super) fn data_mut<T: Any>(&mut self) -> &mut T {
        self.data.downcast_mut().expect(FOREIGN)
    }
}
