//! A back end that keeps the projections of a pass's recorded inputs.
//!
//! The yardstick and the causes run attention many times on those same inputs, and would otherwise
//! spend most of their time on the same queries, keys and values.

use std::{borrow::Cow, ops::Range, sync::Mutex};

use anyhow::Result;
use tpgate_base::{ids::TokenId, sync::lock};
use tpgate_kernels::{
    Activation, AttentionInputs, DeltaRuleInputs, Kernels, KvCache, Matrix, Operands, Tensor,
};
use tpgate_numerics::{Sampling, SketchKey, Summary, Values, precision::Numerics, weight::Weight};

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

    fn inner(&self) -> &'a dyn Kernels {
        self.kernels
    }

    /// Says that `x` has the recorded inputs from position `first` on.
    pub fn set_input(&self, x: &Tensor, first: usize) {
        lock(&self.kept).input = Some((x.clone(), first));
    }

    fn take(&self, pieces: &[Tensor], wanted: Range<usize>) -> Result<Tensor> {
        let (mut start, mut parts) = (0, Vec::new());
        for piece in pieces {
            let own = wanted.start.saturating_sub(start)
                ..piece.rows.min(wanted.end.saturating_sub(start));
            if !own.is_empty() {
                parts.push(self.kernels.take_rows(piece, own)?);
            }
            start += piece.rows;
        }
        self.kernels.stack(&parts)
    }
}

impl Kernels for Projections<'_> {
    tpgate_kernels::forward_data_handling_to_inner!();
    tpgate_kernels::forward_to_inner! {
        fn index_add(total: &mut Tensor, rows: &[usize], x: &Tensor) -> Result<()>;
        fn rows(matrix: &Matrix, rows: &[Option<usize>]) -> Result<Tensor>;
        fn logits(x: &Tensor, w: &Matrix) -> Result<Tensor>;
        fn partial(of: Operands, block: usize) -> Result<Tensor>;
        fn scale_rows(x: &Tensor, factors: &[f32]) -> Result<Tensor>;
        fn add(x: &Tensor, sum: &Tensor) -> Result<Tensor>;
        fn rms_norm(x: &Tensor, weight: &Tensor, offset: f32, eps: f32) -> Result<Tensor>;
        fn gate(x: &Tensor, gate: &Tensor, activation: Activation) -> Result<Tensor>;
        fn rope(x: &Tensor, cos_sin: &Tensor, head_dim: usize) -> Result<Tensor>;
        fn new_cache(heads: usize, head_dim: usize, capacity: usize) -> KvCache;
        fn store(cache: &mut KvCache, start: usize, k: &Tensor, v: &Tensor) -> Result<()>;
        fn attend(inputs: AttentionInputs) -> Result<Tensor>;
        fn convolve(x: &Tensor, taps: &Tensor) -> Result<Tensor>;
        fn delta(inputs: &DeltaRuleInputs, state: &Tensor) -> Result<(Tensor, Tensor)>;
        fn sample(logits: &Tensor, sampling: Option<&Sampling>, draw: f32) -> Result<TokenId>;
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
            return self.take(pieces, first..first + x.rows);
        }
        let product = self.kernels.linear(x, w, bias)?;
        if first == known && *bytes < self.check_budget() {
            *bytes += product.len() * size_of::<f32>();
            pieces.push(product.clone());
        }
        Ok(product)
    }
}
