//! A back end whose attention has a window, or a coarse cache, that the model should not have.

use std::{borrow::Cow, ops::Range};

use anyhow::Result;
use tpgate_base::ids::TokenId;
use tpgate_evidence::cause::Setting;
use tpgate_kernels::{
    Activation, AttentionInputs, DeltaRuleInputs, Kernels, KvCache, Matrix, Operands, Tensor,
};
use tpgate_numerics::{Sampling, SketchKey, Summary, Values, precision::Numerics, weight::Weight};

/// With any other setting, it computes as the back end that it wraps does.
pub struct Altered<'a>(pub &'a dyn Kernels, pub Setting);

impl Altered<'_> {
    fn inner(&self) -> &dyn Kernels {
        self.0
    }
}

impl Kernels for Altered<'_> {
    tpgate_kernels::forward_data_handling_to_inner!();
    tpgate_kernels::forward_to_inner! {
        fn index_add(total: &mut Tensor, rows: &[usize], x: &Tensor) -> Result<()>;
        fn rows(matrix: &Matrix, rows: &[Option<usize>]) -> Result<Tensor>;
        fn linear(x: &Tensor, w: &Matrix, bias: Option<&Tensor>) -> Result<Tensor>;
        fn logits(x: &Tensor, w: &Matrix) -> Result<Tensor>;
        fn partial(of: Operands, block: usize) -> Result<Tensor>;
        fn scale_rows(x: &Tensor, factors: &[f32]) -> Result<Tensor>;
        fn add(x: &Tensor, sum: &Tensor) -> Result<Tensor>;
        fn rms_norm(x: &Tensor, weight: &Tensor, offset: f32, eps: f32) -> Result<Tensor>;
        fn gate(x: &Tensor, gate: &Tensor, activation: Activation) -> Result<Tensor>;
        fn rope(x: &Tensor, cos_sin: &Tensor, head_dim: usize) -> Result<Tensor>;
        fn new_cache(heads: usize, head_dim: usize, capacity: usize) -> KvCache;
        fn convolve(x: &Tensor, taps: &Tensor) -> Result<Tensor>;
        fn delta(inputs: &DeltaRuleInputs, state: &Tensor) -> Result<(Tensor, Tensor)>;
        fn sample(logits: &Tensor, sampling: Option<&Sampling>, draw: f32) -> Result<TokenId>;
    }

    fn store(&self, cache: &mut KvCache, start: usize, k: &Tensor, v: &Tensor) -> Result<()> {
        let Setting::Cache(coarse) = self.1 else { return self.0.store(cache, start, k, v) };
        let rounded = |x: &Tensor| {
            let mut values = self.0.read(x)?;
            coarse.round_all(&mut values, x.cols);
            self.0.tensor(x.rows, x.cols, values)
        };
        self.0.store(cache, start, &rounded(k)?, &rounded(v)?)
    }

    fn attend(&self, inputs: AttentionInputs) -> Result<Tensor> {
        let (k, AttentionInputs { q, cache, start, .. }) = (self.0, inputs);
        let Setting::Window(window) = self.1 else { return k.attend(inputs) };
        let [keys, values] = k.read_cache(cache, start + q.rows)?;
        let of_row = |row: usize| {
            let seen = (start + row + 1).saturating_sub(window)..start + row + 1;
            let mut own = k.new_cache(cache.heads, cache.head_dim, window);
            k.store(&mut own, 0, &k.take_rows(&keys, seen.clone())?, &k.take_rows(&values, seen)?)?;
            let q = &k.take_rows(q, row..row + 1)?;
            k.attend(AttentionInputs { q, cache: &own, start: own.rows() - 1, ..inputs })
        };
        k.stack(&(0..q.rows).map(of_row).collect::<Result<Vec<_>>>()?)
    }
}
