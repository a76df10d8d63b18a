//! The gated MLP, up to its down projection.

use anyhow::Result;
use tpgate_checkpoint::layout::Projection;
use tpgate_kernels::{Activation, Kernels, Tensor};

use super::{layers::ColumnParallelLinear, weights::SiteWeights};

pub struct Mlp {
    gate_proj: ColumnParallelLinear,
    up_proj: ColumnParallelLinear,
    activation: Activation,
}

impl Mlp {
    pub fn new(weights: &SiteWeights) -> Result<Self> {
        Ok(Self {
            gate_proj: weights.linear(Projection::GateProj)?,
            up_proj: weights.linear(Projection::UpProj)?,
            activation: weights.config.activation,
        })
    }

    pub fn forward(&self, k: &dyn Kernels, x: &Tensor) -> Result<Tensor> {
        k.gate(&self.up_proj.apply(k, x)?, &self.gate_proj.apply(k, x)?, self.activation)
    }
}
