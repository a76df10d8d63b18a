//! The arithmetic that a device provides. Nothing here knows what a model is.
//!
//! The rounding points are part of the contract, on every back end: a kernel computes in f32 and
//! rounds its result once to the run's precision. Only `partial`, `logits` and recurrent state are
//! left unrounded.

pub mod against_plain;
pub mod cpu;
pub mod cuda;
pub mod plain;
mod tensor;
#[cfg(test)]
mod tests;

use std::{borrow::Cow, ops::Range};

use anyhow::Result;
pub use tensor::{Cache, Matrix, Tensor};
use tpgate_base::ids::TokenId;
use tpgate_numerics::{
    Sampling, Summary, Values,
    precision::Numerics,
    weight::{Unread, Weight},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    Sigmoid,
}

/// The inputs of the gated delta rule, one row for each token.
pub struct Delta<'a> {
    /// Query heads, key heads and value heads, side by side.
    pub qkv: &'a Tensor,
    /// For each value head: the raw decay rate and the raw write strength.
    pub a: &'a Tensor,
    pub b: &'a Tensor,
    pub a_log: &'a Tensor,
    pub dt_bias: &'a Tensor,
    /// The key head of each value head.
    pub key_of: &'a [usize],
    pub key_dim: usize,
    pub value_dim: usize,
}

impl Delta<'_> {
    pub fn key_heads(&self) -> usize {
        (self.qkv.cols - self.key_of.len() * self.value_dim) / (2 * self.key_dim)
    }
}

pub trait Kernels: Send + Sync {
    fn numerics(&self) -> Numerics;
    /// How many bytes of partials and results may wait on this device for the reference.
    fn audit_budget(&self) -> usize;

    fn upload(&self, rows: usize, cols: usize, values: Values) -> Result<Tensor>;
    fn download<'a>(&self, x: &'a Tensor) -> Result<Cow<'a, Values>>;
    /// Some rows of `x`, `width` columns from `first` on. Columns outside `x` read as zero.
    fn view(&self, x: &Tensor, rows: Range<usize>, first: isize, width: usize) -> Result<Tensor>;
    /// The rows of all `parts`, in order.
    fn stack(&self, parts: &[Tensor]) -> Result<Tensor>;

    fn load(&self, weight: Weight) -> Result<Matrix>;
    /// A matrix for `linear` or `logits` alone, which a back end may read anew for each product.
    fn load_lazily(&self, weight: Unread) -> Result<Matrix> {
        self.load(weight.read(0..weight.rows)?)
    }
    /// [`Weight::row_digests`] of the matrix as the device holds it.
    fn row_digests(&self, matrix: &Matrix) -> Result<Vec<u32>>;
    /// The chosen rows of a matrix; zeros for `None`.
    fn rows(&self, matrix: &Matrix, rows: &[Option<usize>]) -> Result<Tensor>;

    /// `x·wᵀ + bias`.
    fn linear(&self, x: &Tensor, w: &Matrix, bias: Option<&Tensor>) -> Result<Tensor>;
    /// `x·wᵀ`, unrounded.
    fn logits(&self, x: &Tensor, w: &Matrix) -> Result<Tensor>;
    /// `x·wᵀ + bias`, unrounded. In exact mode each `block` columns of `x` are summed on their
    /// own, and the blocks are added in fixed point.
    fn partial(
        &self,
        x: &Tensor,
        w: &Matrix,
        bias: Option<&Tensor>,
        block: usize,
    ) -> Result<Tensor>;
    /// `x + sum`, where `sum` may be fixed-point.
    fn add(&self, x: &Tensor, sum: &Tensor) -> Result<Tensor>;
    /// Each row over its root mean square, times `offset + weight`.
    fn rms_norm(&self, x: &Tensor, weight: &Tensor, offset: f32, eps: f32) -> Result<Tensor>;
    /// `x` times the activation of `gate`.
    fn gate(&self, x: &Tensor, gate: &Tensor, activation: Activation) -> Result<Tensor>;
    /// Turns the leading pairs of each head. A row of `turns` holds cosines, then sines.
    fn rope(&self, x: &Tensor, cos_sin: &Tensor, head_dim: usize) -> Result<Tensor>;

    fn new_cache(&self, heads: usize, head_dim: usize) -> Cache;
    /// Stores keys and values from position `start` on.
    fn store(&self, cache: &mut Cache, start: usize, k: &Tensor, v: &Tensor) -> Result<()>;
    /// Causal attention for the tokens from `start` on. `kv_of` maps query heads to cache heads.
    fn attend(&self, q: &Tensor, cache: &Cache, start: usize, kv_of: &[usize]) -> Result<Tensor>;

    /// SiLU of a causal convolution of each column. `x` starts with `taps.cols - 1` rows of history.
    fn convolve(&self, x: &Tensor, taps: &Tensor) -> Result<Tensor>;
    /// The outputs and the next state, which is `[value heads × key_dim, value_dim]`.
    fn delta(&self, inputs: &Delta, state: &Tensor) -> Result<(Tensor, Tensor)>;

    fn summarize(&self, x: &Tensor) -> Result<Vec<Summary>>;
    /// Picks from one row of logits: the largest, or by `draw` in `[0, 1)` under `sampling`.
    fn sample(&self, logits: &Tensor, sampling: Option<&Sampling>, draw: f32) -> Result<TokenId>;
}

impl dyn Kernels + '_ {
    pub fn tensor(&self, rows: usize, cols: usize, values: Vec<f32>) -> Result<Tensor> {
        self.upload(rows, cols, Values::Real(values))
    }

    pub fn zeros(&self, rows: usize, cols: usize) -> Result<Tensor> {
        self.tensor(rows, cols, vec![0.0; rows * cols])
    }

    pub fn read(&self, x: &Tensor) -> Result<Vec<f32>> {
        Ok(self.download(x)?.real().into_owned())
    }

    pub fn take_rows(&self, x: &Tensor, rows: Range<usize>) -> Result<Tensor> {
        if rows.len() == x.rows { Ok(x.clone()) } else { self.view(x, rows, 0, x.cols) }
    }

    pub fn take_cols(&self, x: &Tensor, cols: Range<usize>) -> Result<Tensor> {
        self.view(x, 0..x.rows, cols.start as isize, cols.len())
    }

    /// Copies a tensor here from the device that holds it.
    pub fn fetch(&self, from: &dyn Kernels, x: &Tensor) -> Result<Tensor> {
        if std::ptr::addr_eq(self, from) {
            return Ok(x.clone());
        }
        self.upload(x.rows, x.cols, from.download(x)?.into_owned())
    }
}

/// The methods that only move data, which every back end in host memory shares.
macro_rules! host_methods {
    () => {
        fn audit_budget(&self) -> usize {
            64 << 20
        }

        fn upload(&self, rows: usize, cols: usize, values: Values) -> Result<Tensor> {
            Ok(Tensor::on_host(rows, cols, values))
        }

        fn download<'a>(&self, x: &'a Tensor) -> Result<Cow<'a, Values>> {
            Ok(Cow::Borrowed(x.data()))
        }

        fn view(
            &self,
            x: &Tensor,
            rows: Range<usize>,
            first: isize,
            width: usize,
        ) -> Result<Tensor> {
            Ok(x.host_view(rows, first, width))
        }

        fn stack(&self, parts: &[Tensor]) -> Result<Tensor> {
            Ok(Tensor::host_stack(parts))
        }

        fn sample(
            &self,
            logits: &Tensor,
            sampling: Option<&Sampling>,
            draw: f32,
        ) -> Result<TokenId> {
            Ok(tpgate_numerics::sampling::pick(&logits.host(), sampling, draw))
        }
    };
}
use host_methods;
