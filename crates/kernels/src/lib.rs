//! The [`Kernels`] trait, which lists the tensor operations that a back end provides, and its CPU,
//! CUDA and plain implementations. Nothing here knows about models.
//!
//! Every back end must round at the same points: a kernel computes in f32 and rounds its result
//! once to the run's precision. Only partials, logits and DeltaNet's recurrent state are left
//! unrounded.

pub mod against_plain;
pub mod cpu;
pub mod cuda;
mod experts;
mod perturbed;
pub mod plain;
mod tensor;
#[cfg(test)]
mod tests;
mod wrapper;

use std::{borrow::Cow, ops::Range};

use anyhow::Result;
pub use experts::{ExpertInput, ExpertOutput, ExpertWeights, Experts, group_by_expert};
pub use perturbed::{Grid, Perturbed};
pub use tensor::{KvCache, Matrix, Tensor};
use tpgate_base::ids::TokenId;
pub use tpgate_numerics::activation::Activation;
use tpgate_numerics::{
    Sampling, SketchKey, Summary, Values,
    precision::Numerics,
    quantizer::Quantizer,
    routing::Route,
    weight::{LazyWeight, Weight},
};
pub use wrapper::Wrapper;

/// The operands of `x·wᵀ + bias`.
#[derive(Clone, Copy)]
pub struct Operands<'a> {
    pub x: &'a Tensor,
    pub w: &'a Matrix,
    pub bias: Option<&'a Tensor>,
}

/// The inputs of causal attention, for the tokens from position `start` on.
#[derive(Clone, Copy)]
pub struct AttentionInputs<'a> {
    pub q: &'a Tensor,
    pub cache: &'a KvCache,
    pub start: usize,
    /// For each query head, the index of the KV head that it reads.
    pub kv_head_of: &'a [usize],
    pub softmax: Softmax<'a>,
}

/// How attention's weights differ from a plain softmax over all tokens so far.
#[derive(Clone, Copy, Default)]
pub struct Softmax<'a> {
    /// How many of the latest tokens a query sees, its own included.
    pub window: Option<usize>,
    /// Each score becomes `cap * tanh(score / cap)`.
    pub cap: Option<f32>,
    /// One more score for each query head. It takes its share of the weight, and has no value.
    pub sinks: Option<&'a Tensor>,
}

impl<'a> AttentionInputs<'a> {
    fn plain(q: &'a Tensor, cache: &'a KvCache, start: usize, kv_head_of: &'a [usize]) -> Self {
        Self { q, cache, start, kv_head_of, softmax: Softmax::default() }
    }

    /// The positions that the token in a row of `q` attends to.
    fn visible(&self, row: usize) -> Range<usize> {
        let end = self.start + row + 1;
        end.saturating_sub(self.softmax.window.unwrap_or(end))..end
    }
}

/// The inputs of the gated delta rule, one row for each token.
pub struct DeltaRuleInputs<'a> {
    /// Each row holds the query heads, then the key heads, then the value heads.
    pub qkv: &'a Tensor,
    /// The input to the decay rate of each value head, before `dt_bias` and softplus are applied.
    pub a: &'a Tensor,
    /// The input to beta, the strength of the update of each value head, before the sigmoid.
    pub b: &'a Tensor,
    pub a_log: &'a Tensor,
    pub dt_bias: &'a Tensor,
    /// For each value head, the index of the key head that it reads.
    pub key_head_of: &'a [usize],
    pub key_dim: usize,
    pub value_dim: usize,
}

impl DeltaRuleInputs<'_> {
    pub fn key_heads(&self) -> usize {
        (self.qkv.cols - self.key_head_of.len() * self.value_dim) / (2 * self.key_dim)
    }
}

pub trait Kernels: Send + Sync {
    fn numerics(&self) -> Numerics;
    /// How many bytes of partials and results may be kept on this device while they wait to be
    /// checked against the reference.
    fn check_budget(&self) -> usize;

    fn upload(&self, rows: usize, cols: usize, values: Values) -> Result<Tensor>;
    fn download<'a>(&self, x: &'a Tensor) -> Result<Cow<'a, Values>>;
    /// Copies `width` columns, starting at `first`, from the given rows of `x`. Columns outside `x`
    /// read as zero.
    fn view(&self, x: &Tensor, rows: Range<usize>, first: isize, width: usize) -> Result<Tensor>;
    /// Concatenates the rows of all `parts`, in order.
    fn stack(&self, parts: &[Tensor]) -> Result<Tensor>;
    /// Copies the listed rows of `x`, in that order.
    fn gather_rows(&self, x: &Tensor, rows: &[usize]) -> Result<Tensor>;
    /// Copies the listed columns of `x`, in that order. `None` gives a column of zeros.
    fn gather_cols(&self, x: &Tensor, cols: &[Option<usize>]) -> Result<Tensor>;
    /// Adds each row of `x` in turn to the row of `total` that `rows` lists for it, unrounded. Both
    /// are partials, and nothing else may hold `total`.
    fn index_add(&self, total: &mut Tensor, rows: &[usize], x: &Tensor) -> Result<()>;

    fn load(&self, weight: Weight) -> Result<Matrix>;
    /// Like `load`, but the back end may read the weight again for every product instead of keeping
    /// it. The result can only be passed to `linear` and `logits`.
    fn load_lazily(&self, weight: LazyWeight) -> Result<Matrix> {
        self.load(weight.read(0..weight.rows)?)
    }
    /// Computes [`Weight::row_digests`] from the device's own copy of the matrix.
    fn row_digests(&self, matrix: &Matrix) -> Result<Vec<u32>>;
    /// Gathers rows of a matrix, as an embedding lookup does. `None` gives a row of zeros.
    fn rows(&self, matrix: &Matrix, rows: &[Option<usize>]) -> Result<Tensor>;

    /// `x·wᵀ + bias`.
    fn linear(&self, x: &Tensor, w: &Matrix, bias: Option<&Tensor>) -> Result<Tensor>;
    /// `x·wᵀ`, unrounded.
    fn logits(&self, x: &Tensor, w: &Matrix) -> Result<Tensor>;
    /// A rank's partial of a row-parallel projection: `x·wᵀ + bias`, unrounded. In exact mode, each
    /// group of `block` columns is summed separately, and those sums are added in fixed point.
    fn partial(&self, of: Operands, block: usize) -> Result<Tensor>;
    /// Like `linear`, given another input and its result. A back end may multiply only the difference
    /// between the inputs, rounded to bf16, which is twice as fast as a product in f32.
    fn product_near(&self, of: Operands, _known: [&Tensor; 2]) -> Result<Tensor> {
        self.linear(of.x, of.w, of.bias)
    }
    /// Like `logits`, but summed in an order that is the same on every device of a back end, so that
    /// all ranks choose the same experts.
    fn router_logits(&self, x: &Tensor, w: &Matrix) -> Result<Tensor> {
        self.logits(x, w)
    }
    /// A rank's partial of a block of experts: for each row of `x`, the weighted sum of the outputs
    /// of the experts on its route. An expert that `experts` does not have adds nothing.
    fn fused_experts(&self, x: &Tensor, routes: &[Route], experts: &Experts) -> Result<Tensor> {
        experts::run(self, x, routes, experts)
    }
    /// Multiplies each row by its own factor.
    fn scale_rows(&self, x: &Tensor, factors: &[f32]) -> Result<Tensor>;
    /// `x + sum`, where `sum` may be fixed-point.
    fn add(&self, x: &Tensor, sum: &Tensor) -> Result<Tensor>;
    /// Divides each row by its root mean square, and multiplies it by `offset + weight`.
    fn rms_norm(&self, x: &Tensor, weight: &Tensor, offset: f32, eps: f32) -> Result<Tensor>;
    /// Joins each element of `x` with its `gate`.
    fn gate(&self, x: &Tensor, gate: &Tensor, activation: Activation) -> Result<Tensor>;
    /// Applies rotary position embeddings to the first `cos_sin.cols` dimensions of each head. Each
    /// row of `cos_sin` holds one token's cosines and then its sines.
    fn rope(&self, x: &Tensor, cos_sin: &Tensor, head_dim: usize) -> Result<Tensor>;

    /// An empty KV cache that can hold up to `capacity` positions.
    fn new_cache(&self, heads: usize, head_dim: usize, capacity: usize) -> KvCache;
    /// Stores keys and values from position `start` on.
    fn store(&self, cache: &mut KvCache, start: usize, k: &Tensor, v: &Tensor) -> Result<()>;
    /// Returns the keys and the values of the first `rows` positions, of which there must be some.
    fn read_cache(&self, cache: &KvCache, rows: usize) -> Result<[Tensor; 2]>;
    fn attend(&self, inputs: AttentionInputs) -> Result<Tensor>;

    /// A depthwise causal convolution, followed by SiLU. `taps` has one row of weights for each
    /// column of `x`. The first `taps.cols - 1` rows of `x` belong to earlier tokens and get no
    /// output.
    fn convolve(&self, x: &Tensor, taps: &Tensor) -> Result<Tensor>;
    /// Runs the gated delta rule. Returns the outputs and the next state, whose shape is
    /// `[value heads × key_dim, value_dim]`.
    fn delta(&self, inputs: &DeltaRuleInputs, state: &Tensor) -> Result<(Tensor, Tensor)>;

    fn summarize(&self, x: &Tensor, key: SketchKey) -> Result<Vec<Summary>>;
    /// Summarises the rows of all the tensors, in order. A device sends them back in one copy.
    fn summarize_all(&self, tensors: &[(&Tensor, SketchKey)]) -> Result<Vec<Summary>> {
        let mut all = Vec::new();
        for &(x, key) in tensors {
            all.extend(self.summarize(x, key)?);
        }
        Ok(all)
    }
    /// Moves each element to a neighbouring value of the run's precision, up or down as `key`
    /// decides.
    fn perturb(&self, x: &Tensor, key: u32) -> Result<Tensor>;
    /// Replaces each element by the value that it stands for once it is quantised, as nearly as the
    /// run's precision has that. Every back end does this on the host.
    fn quantize(&self, x: &Tensor, quantizer: Quantizer) -> Result<Tensor> {
        let mut values = self.download(x)?.real().to_vec();
        quantizer.scaling.round_all(&mut values, x.cols);
        self.numerics().precision.round_all(&mut values);
        self.upload(x.rows, x.cols, Values::Real(values))
    }
    /// Picks a token from one row of logits. It is greedy without `sampling`, and otherwise samples
    /// using `draw`, a random number in `[0, 1)`.
    fn sample(&self, logits: &Tensor, sampling: Option<&Sampling>, draw: f32) -> Result<TokenId>;
}

impl dyn Kernels + '_ {
    pub fn quantize_if(&self, x: &Tensor, quantizer: Option<Quantizer>) -> Result<Tensor> {
        quantizer.map_or_else(|| Ok(x.clone()), |it| self.quantize(x, it))
    }

    pub fn tensor(&self, rows: usize, cols: usize, values: Vec<f32>) -> Result<Tensor> {
        self.upload(rows, cols, Values::Real(values))
    }

    pub fn zeros(&self, rows: usize, cols: usize) -> Result<Tensor> {
        self.tensor(rows, cols, vec![0.0; rows * cols])
    }

    /// A partial of zeros, which is in fixed point in exact mode.
    pub fn zero_partial(&self, rows: usize, cols: usize) -> Result<Tensor> {
        experts::zero_partial(self, rows, cols)
    }

    /// `x` times a constant. If that is 1, `x` is not rounded.
    pub fn scale(&self, x: &Tensor, factor: f32) -> Result<Tensor> {
        if factor == 1.0 { Ok(x.clone()) } else { self.scale_rows(x, &vec![factor; x.rows]) }
    }

    pub fn read(&self, x: &Tensor) -> Result<Vec<f32>> {
        Ok(self.download(x)?.real().into_owned())
    }

    /// Like `read`, but a tensor in host memory that nothing else holds is not copied.
    pub fn take(&self, mut x: Tensor) -> Result<Vec<f32>> {
        x.take_from_host().map_or_else(|| self.read(&x), Ok)
    }

    pub fn take_rows(&self, x: &Tensor, rows: Range<usize>) -> Result<Tensor> {
        if rows.len() == x.rows { Ok(x.clone()) } else { self.view(x, rows, 0, x.cols) }
    }

    pub fn take_cols(&self, x: &Tensor, cols: Range<usize>) -> Result<Tensor> {
        self.view(x, 0..x.rows, cols.start as isize, cols.len())
    }

    /// Copies a tensor from the back end `from` to this one.
    pub fn fetch(&self, from: &dyn Kernels, x: &Tensor) -> Result<Tensor> {
        if std::ptr::addr_eq(self, from) {
            return Ok(x.clone());
        }
        self.upload(x.rows, x.cols, from.download(x)?.into_owned())
    }
}

/// Implements the methods of [`Kernels`] that are the same for the CPU and plain back ends, which
/// both keep their tensors in host memory.
macro_rules! host_methods {
    () => {
        fn check_budget(&self) -> usize {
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

        fn gather_rows(&self, x: &Tensor, rows: &[usize]) -> Result<Tensor> {
            Ok(x.host_gather(rows))
        }

        fn gather_cols(&self, x: &Tensor, cols: &[Option<usize>]) -> Result<Tensor> {
            Ok(x.host_gather_cols(cols))
        }

        fn index_add(&self, total: &mut Tensor, rows: &[usize], x: &Tensor) -> Result<()> {
            total.host_index_add(rows, x)
        }

        fn perturb(&self, x: &Tensor, key: u32) -> Result<Tensor> {
            let mut values = x.host().into_owned();
            self.numerics().precision.perturb_all(&mut values, key);
            self.upload(x.rows, x.cols, Values::Real(values))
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
