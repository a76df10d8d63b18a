//! A back end that keeps the projections of a pass's recorded inputs.
//!
//! The yardstick and the causes run attention many times on those same inputs, and would otherwise
//! spend most of their time on the same queries, keys and values.

use std::sync::Mutex;

use anyhow::Result;
use tpgate_base::sync::lock;
use tpgate_kernels::{Kernels, Matrix, Tensor, Wrapper};

pub struct Projections<'a> {
    kernels: &'a dyn Kernels,
    kept: Mutex<Kept>,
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
        Self { kernels, kept: Mutex::default() }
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
