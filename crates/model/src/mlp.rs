//! The gated MLP, up to its down projection.

use anyhow::Result;
use tpgate_checkpoint::layout::Projection;
use tpgate_kernels::{Activation, Kernels, Tensor};

use super::loaded::{ColumnParallel, Parts};

pub struct Mlp {
    gate_proj: ColumnParallel,
    up_proj: ColumnParallel,
}

impl Mlp {
    pub fn new(parts: &Parts) -> Result<Self> {
        Ok(Self {
            gate_proj: parts.linear(Projection::GateProj)?,
            up_proj: parts.linear(Projection::UpProj)?,
        })
    }

    pub fn forward(&self, k: &dyn Kernels, x: &Tensor) -> Result<Tensor> {
        k.gate(&self.up_proj.apply(k, x)?, &self.gate_proj.apply(k, x)?, Activation::Silu)
    }
}
