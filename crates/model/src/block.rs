//! The part of a sublayer before its row-parallel projection: a norm, and then attention, DeltaNet
//! or the MLP.

use anyhow::{Context, Result, bail};
use tpgate_base::ids::{Op, Site};
use tpgate_checkpoint::{Config, DeltaConfig, layout::Role, plan::ShardSpec};
use tpgate_kernels::{Kernels, KvCache, Tensor};

use super::{
    Positions,
    attention::Attention,
    deltanet::{DeltaNet, DeltaNetState},
    layers::RmsNorm,
    mlp::Mlp,
    weights::SiteWeights,
};

/// A block's KV cache or recurrent state. It is kept apart from the weights, so that a new case
/// cannot inherit it.
#[derive(Default)]
pub struct LayerState {
    cache: Option<KvCache>,
    recurrent: Option<DeltaNetState>,
}

enum Mixer {
    Attention(Box<Attention>),
    DeltaNet(Box<DeltaNet>),
    Mlp(Box<Mlp>),
}

pub struct Block {
    norm: RmsNorm,
    mixer: Mixer,
}

pub(crate) fn delta_sizes(config: &Config) -> Result<DeltaConfig> {
    config.deltanet.context("the model has no DeltaNet layer")
}

impl Block {
    pub fn new(weights: &SiteWeights, site: Site, shard: &ShardSpec) -> Result<Self> {
        let mixer = match site.op {
            Op::Attention => Mixer::Attention(Attention::new(weights, &shard.attention)?.into()),
            Op::Deltanet => Mixer::DeltaNet(
                DeltaNet::new(weights, delta_sizes(weights.config)?, &shard.deltanet)?.into(),
            ),
            Op::Mlp => Mixer::Mlp(Mlp::new(weights)?.into()),
            Op::Embed | Op::Logits => bail!("{site} is not part of a layer"),
        };
        Ok(Self { norm: weights.norm(Role::Norm)?, mixer })
    }

    /// Returns the input of the row-parallel projection: the outputs of this shard's heads or MLP
    /// rows, side by side.
    pub fn forward(
        &self,
        k: &dyn Kernels,
        x: &Tensor,
        positions: &Positions,
        state: &mut LayerState,
    ) -> Result<Tensor> {
        let x = self.norm.apply(k, x)?;
        match &self.mixer {
            Mixer::Attention(attention) => attention.forward(k, &x, positions, &mut state.cache),
            Mixer::DeltaNet(deltanet) => deltanet.forward(k, &x, &mut state.recurrent),
            Mixer::Mlp(mlp) => mlp.forward(k, &x),
        }
    }
}
