//! Linear and norm layers.

use std::ops::Range;

use anyhow::{Result, bail};
use tpgate_base::ids::{Op, Site};
use tpgate_checkpoint::{
    Config, LowRank,
    layout::{Projection, Role},
};
use tpgate_kernels::{Kernels, Matrix, Operands, Tensor};
use tpgate_numerics::quantizer::{Quantized, Quantizer};

use super::{block::delta_sizes, weights::SiteWeights};

pub struct RmsNorm {
    pub(crate) weight: Tensor,
    pub offset: f32,
    pub eps: f32,
}

impl RmsNorm {
    /// Normalises `x` in groups of the weight's length. A group is a whole row, or one head of it.
    pub fn apply(&self, k: &dyn Kernels, x: &Tensor) -> Result<Tensor> {
        Ok(k.rms_norm(&x.reshape(self.weight.len()), &self.weight, self.offset, self.eps)?
            .reshape(x.cols))
    }
}

/// A LoRA adapter's part of a projection. It takes the input before that is quantised.
pub struct Adapter {
    a: Matrix,
    b: Matrix,
    scale: f32,
}

impl Adapter {
    /// `columns` are those of the input that it is given.
    pub fn load(k: &dyn Kernels, of: &LowRank, columns: Range<usize>) -> Result<Self> {
        let [a, b] = of.read(k.numerics().precision)?;
        let a = a.select(std::slice::from_ref(&(0..a.rows)), columns);
        Ok(Self { a: k.load(a)?, b: k.load(b)?, scale: of.scale })
    }

    fn add(own: Option<&Self>, k: &dyn Kernels, x: &Tensor, output: Tensor) -> Result<Tensor> {
        let Some(Self { a, b, scale }) = own else { return Ok(output) };
        k.add(&k.linear(&k.scale(&k.linear(x, a, None)?, *scale)?, b, None)?, &output)
    }
}

pub struct ColumnParallelLinear {
    weight: Matrix,
    bias: Option<Tensor>,
    input: Option<Quantizer>,
    adapter: Option<Adapter>,
}

impl ColumnParallelLinear {
    pub fn apply(&self, k: &dyn Kernels, x: &Tensor) -> Result<Tensor> {
        let output = k.linear(&k.quantize_if(x, self.input)?, &self.weight, self.bias.as_ref())?;
        Adapter::add(self.adapter.as_ref(), k, x, output)
    }
}

pub struct RowParallelLinear {
    pub weight: Matrix,
    pub bias: Option<Tensor>,
    /// The input columns are sharded in blocks of this size, and a block is never split between
    /// ranks.
    pub block_size: usize,
    /// Each rank finds the scales of its own columns.
    pub input: Option<Quantizer>,
    pub adapter: Option<Adapter>,
}

impl RowParallelLinear {
    pub fn new(weights: &SiteWeights, site: Site) -> Result<Self> {
        let (weight, bias) = (weights.matrix(Role::Out)?, weights.optional(Role::OutBias)?);
        let input = weights.quantizer(Role::Out, Quantized::Activations);
        let (block_size, adapter) =
            (Self::block_size(weights.config, site)?, weights.adapter(Role::Out)?);
        Ok(Self { weight, bias, block_size, input, adapter })
    }

    pub fn block_size(config: &Config, site: Site) -> Result<usize> {
        Ok(match site.op {
            Op::Attention => config.head_dim,
            Op::Deltanet => delta_sizes(config)?.value_dim,
            Op::Mlp => config.row_block(config.intermediate_size),
            Op::Embed | Op::Moe | Op::Logits => bail!("{site} has no row-parallel projection"),
        })
    }

    /// Returns this rank's term of the sum. The caller does the all-reduce.
    pub fn partial(&self, k: &dyn Kernels, x: &Tensor) -> Result<Tensor> {
        let (w, bias) = (&self.weight, self.bias.as_ref());
        let output =
            k.partial(Operands { x: &k.quantize_if(x, self.input)?, w, bias }, self.block_size)?;
        Adapter::add(self.adapter.as_ref(), k, x, output)
    }
}

impl SiteWeights<'_> {
    pub fn norm(&self, role: Role) -> Result<RmsNorm> {
        let offset = if self.config.zero_centred_norms { 1.0 } else { 0.0 };
        Ok(RmsNorm { weight: self.tensor(role)?, offset, eps: self.config.rms_norm_eps })
    }

    pub fn linear(&self, projection: Projection) -> Result<ColumnParallelLinear> {
        Ok(ColumnParallelLinear {
            weight: self.matrix(Role::Weight(projection))?,
            bias: self.optional(Role::Bias(projection))?,
            input: self.quantizer(Role::Weight(projection), Quantized::Activations),
            adapter: self.adapter(Role::Weight(projection))?,
        })
    }
}
