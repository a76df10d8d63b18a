//! A back end that keeps the projections of a pass's recorded inputs.
//!
//! The yardstick and the causes run attention many times on those same inputs, and would otherwise
//! spend most of their time on the same queries, keys and values. A short pass takes them from the
//! products of its batch.

use std::{
    ops::Range,
    sync::{Arc, Mutex, OnceLock},
};

use anyhow::Result;
use tpgate_base::sync::lock;
use tpgate_kernels::{Kernels, Matrix, Tensor, Wrapper};

pub struct Projections<'a> {
    kernels: &'a dyn Kernels,
    kept: Mutex<Kept>,
    /// The batch that the pass is in, with the positions that it has there and the row of the first.
    batch: OnceLock<(Arc<Batch>, Range<usize>, usize)>,
}

/// The inputs of several passes, and each matrix's product with all of them.
pub struct Batch {
    input: Tensor,
    products: Mutex<Vec<(Matrix, Tensor)>>,
}

impl Batch {
    pub fn new(input: Tensor) -> Arc<Self> {
        Self { input, products: Mutex::default() }.into()
    }

    fn product(&self, k: &dyn Kernels, w: &Matrix, bias: Option<&Tensor>) -> Result<Tensor> {
        let products = &mut *lock(&self.products);
        if let Some((_, known)) = products.iter().find(|it| it.0.is(w)) {
            return Ok(known.clone());
        }
        let product = k.linear(&self.input, w, bias)?;
        products.push((w.clone(), product.clone()));
        Ok(product)
    }
}

#[derive(Default)]
struct Kept {
    /// The latest input, with the position of its first row.
    input: Option<(Tensor, usize)>,
    /// Each matrix's products, in pieces that follow each other from position 0.
    products: Vec<(Matrix, Vec<Tensor>)>,
    bytes: usize,
}

impl<'a> Projections<'a> {
    pub fn new(kernels: &'a dyn Kernels) -> Self {
        Self { kernels, kept: Mutex::default(), batch: OnceLock::new() }
    }

    /// Says that the batch has the inputs of these positions from `first_row` on.
    pub fn join(&self, batch: &Arc<Batch>, positions: Range<usize>, first_row: usize) {
        self.batch.get_or_init(|| (batch.clone(), positions, first_row));
    }

    /// The batch and its rows, if it has all these positions.
    fn in_batch(&self, at: &Range<usize>) -> Option<(&Batch, Range<usize>)> {
        let (batch, own, first_row) = self.batch.get().filter(|it| at.end <= it.1.end)?;
        let first = first_row + at.start.checked_sub(own.start)?;
        Some((batch, first..first + at.len()))
    }

    pub fn input_from_batch(&self, at: &Range<usize>) -> Option<Result<Tensor>> {
        self.in_batch(at).map(|(batch, rows)| self.kernels.take_rows(&batch.input, rows))
    }

    /// Says that `x` has the recorded inputs from position `first` on.
    pub fn set_input(&self, x: &Tensor, first: usize) {
        lock(&self.kept).input = Some((x.clone(), first));
    }
}

impl Wrapper for Projections<'_> {
    fn inner(&self) -> &dyn Kernels {
        self.kernels
    }

    fn linear(&self, x: &Tensor, w: &Matrix, bias: Option<&Tensor>) -> Result<Tensor> {
        let Kept { input, products, bytes } = &mut *lock(&self.kept);
        let Some(&(_, first)) = input.as_ref().filter(|it| it.0.is(x)) else {
            return self.kernels.linear(x, w, bias);
        };
        if let Some((batch, rows)) = self.in_batch(&(first..first + x.rows)) {
            return self.kernels.take_rows(&batch.product(self.kernels, w, bias)?, rows);
        }
        if !products.iter().any(|it| it.0.is(w)) {
            products.push((w.clone(), Vec::new()));
        }
        let pieces = &mut products.iter_mut().find(|it| it.0.is(w)).expect("it was added").1;
        let known: usize = pieces.iter().map(|it| it.rows).sum();
        if first + x.rows <= known {
            *pieces = vec![self.kernels.stack(pieces)?];
            return self.kernels.take_rows(&pieces[0], first..first + x.rows);
        }
        let product = self.kernels.linear(x, w, bias)?;
        if first == known && *bytes < self.kernels.check_budget() {
            *bytes += product.len() * size_of::<f32>();
            pieces.push(product.clone());
        }
        Ok(product)
    }
}
