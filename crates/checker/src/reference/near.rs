//! Back ends for a run that stays near the reference's own, so that its products need to be computed
//! only on the differences.

use std::sync::{
    Mutex,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use anyhow::Result;
use tpgate_base::sync::lock;
use tpgate_kernels::{Kernels, Matrix, Operands, Tensor, Wrapper};

/// A product's matrix, input and result.
pub type Product = (Matrix, [Tensor; 2]);

/// Keeps the products of the reference's run, in order. The kernels must compute in fp32.
pub struct Keeping<'a> {
    kernels: &'a dyn Kernels,
    products: Mutex<Vec<Product>>,
}

impl<'a> Keeping<'a> {
    pub fn new(kernels: &'a dyn Kernels) -> Self {
        Self { kernels, products: Mutex::default() }
    }

    pub fn take(&self) -> Vec<Product> {
        std::mem::take(&mut lock(&self.products))
    }
}

impl Wrapper for Keeping<'_> {
    fn inner(&self) -> &dyn Kernels {
        self.kernels
    }

    fn linear(&self, x: &Tensor, w: &Matrix, bias: Option<&Tensor>) -> Result<Tensor> {
        let result = self.kernels.linear(x, w, bias)?;
        lock(&self.products).push((w.clone(), [x.clone(), result.clone()]));
        Ok(result)
    }

    /// The caller gets a copy, since it may add to a partial in place.
    fn partial(&self, Operands { x, w, bias }: Operands, _: usize) -> Result<Tensor> {
        self.kernels.take_cols(&Wrapper::linear(self, x, w, bias)?, 0..w.rows)
    }
}

/// The kernels for one other run of the same rows. It must give each expert the same rows too.
pub struct Near<'a> {
    kernels: &'a dyn Kernels,
    products: &'a [Product],
    /// How many of those it has gone past.
    done: AtomicUsize,
}

impl<'a> Near<'a> {
    pub fn new(kernels: &'a dyn Kernels, products: &'a [Product]) -> Self {
        Self { kernels, products, done: AtomicUsize::new(0) }
    }
}

impl Wrapper for Near<'_> {
    fn inner(&self) -> &dyn Kernels {
        self.kernels
    }

    fn linear(&self, x: &Tensor, w: &Matrix, bias: Option<&Tensor>) -> Result<Tensor> {
        let mut later = self.products.iter().enumerate().skip(self.done.load(Relaxed));
        let Some((at, (_, known))) = later.find(|(_, it)| it.0.is(w)) else {
            return self.kernels.linear(x, w, bias);
        };
        self.done.store(at + 1, Relaxed);
        self.kernels.product_near(Operands { x, w, bias }, known.each_ref())
    }

    fn partial(&self, Operands { x, w, bias }: Operands, _: usize) -> Result<Tensor> {
        Wrapper::linear(self, x, w, bias)
    }
}
