//! One half of a layer: a norm and a mixer, then the projection whose results the ranks sum.

use std::{cell::OnceCell, ops::Range};

use anyhow::{Context, Result, bail};
use tpgate_base::ids::{Op, Site};
use tpgate_checkpoint::layout::Role;
use tpgate_checkpoint::{Config, DeltaConfig, plan::ShardSpec};
use tpgate_kernels::{Cache, Kernels, Matrix, Tensor};

use super::{
    attention::Attention,
    deltanet::{DeltaNet, State},
    loaded::{Norm, Parts},
    mlp::Mlp,
};

/// The positions of the rows being fed.
pub struct Positions<'a> {
    pub positions: Range<usize>,
    config: &'a Config,
    cos_sin: OnceCell<Tensor>,
}

impl<'a> Positions<'a> {
    pub fn new(config: &'a Config, positions: Range<usize>) -> Self {
        Self { positions, config, cos_sin: OnceCell::new() }
    }

    /// The rotary angles, worked out for the first site that asks. All must ask of one back end.
    pub fn cos_sin(&self, k: &dyn Kernels) -> Result<&Tensor> {
        if let Some(cos_sin) = self.cos_sin.get() {
            return Ok(cos_sin);
        }
        let (rope, rows) = (&self.config.rope, self.positions.len());
        let cos_sin =
            k.tensor(rows, 2 * rope.frequencies.len(), rope.cos_sin(self.positions.clone()))?;
        Ok(self.cos_sin.get_or_init(|| cos_sin))
    }
}

/// What a block remembers of earlier tokens. It is kept apart from the weights, so that a new
/// case cannot inherit it.
#[derive(Default)]
pub struct LayerState {
    cache: Option<Cache>,
    recurrent: Option<State>,
}

enum Mixer {
    Attention(Box<Attention>),
    DeltaNet(Box<DeltaNet>),
    Mlp(Box<Mlp>),
}

pub struct Block {
    norm: Norm,
    mixer: Mixer,
}

fn delta_sizes(config: &Config) -> Result<DeltaConfig> {
    config.deltanet.context("the model has no DeltaNet layer")
}

impl Block {
    pub fn new(parts: &Parts, site: Site, share: &ShardSpec) -> Result<Self> {
        let mixer = match site.op {
            Op::Attention => Mixer::Attention(Attention::new(parts, &share.attention)?.into()),
            Op::Deltanet => Mixer::DeltaNet(
                DeltaNet::new(parts, delta_sizes(parts.config)?, &share.deltanet)?.into(),
            ),
            Op::Mlp => Mixer::Mlp(Mlp::new(parts)?.into()),
            Op::Embed | Op::Logits => bail!("{site} is not part of a layer"),
        };
        Ok(Self { norm: parts.norm(Role::Norm)?, mixer })
    }

    /// The input of the closing projection: this share's heads or MLP rows, side by side.
    pub fn forward(
        &self,
        k: &dyn Kernels,
        x: &Tensor,
        span: &Positions,
        state: &mut LayerState,
    ) -> Result<Tensor> {
        let x = self.norm.apply(k, x)?;
        match &self.mixer {
            Mixer::Attention(attention) => attention.forward(k, &x, span, &mut state.cache),
            Mixer::DeltaNet(deltanet) => deltanet.forward(k, &x, &mut state.recurrent),
            Mixer::Mlp(mlp) => mlp.forward(k, &x),
        }
    }
}

pub struct RowParallel {
    pub weight: Matrix,
    pub bias: Option<Tensor>,
    /// Columns that no split ever divides.
    pub block: usize,
}

impl RowParallel {
    pub fn new(parts: &Parts, site: Site) -> Result<Self> {
        let (weight, bias) = (parts.matrix(Role::Out)?, parts.optional(Role::OutBias)?);
        Ok(Self { weight, bias, block: Self::block(parts.config, site)? })
    }

    pub fn block(config: &Config, site: Site) -> Result<usize> {
        Ok(match site.op {
            Op::Attention => config.head_dim,
            Op::Deltanet => delta_sizes(config)?.value_dim,
            Op::Mlp => config.mlp_block(),
            Op::Embed | Op::Logits => bail!("{site} has no row-parallel projection"),
        })
    }

    pub fn partial(&self, k: &dyn Kernels, x: &Tensor) -> Result<Tensor> {
        k.partial(x, &self.weight, self.bias.as_ref(), self.block)
    }
}
