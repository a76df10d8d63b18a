//! The router of a block of experts.

use anyhow::{Context, Result};
use tpgate_checkpoint::layout::Role;
use tpgate_kernels::{Kernels, Matrix, Tensor};
use tpgate_numerics::routing::{Route, RouterLogits};

use super::weights::SiteWeights;

pub struct Router {
    weight: Matrix,
    shared_gate: Option<Matrix>,
    pub top_k: usize,
    renormalise: bool,
}

impl Router {
    pub fn new(weights: &SiteWeights) -> Result<Self> {
        let moe = weights.config.moe.as_ref().context("the model has no experts")?;
        Ok(Self {
            weight: weights.matrix(Role::Router)?,
            shared_gate: weights.matrix(Role::SharedGate).ok(),
            top_k: moe.top_k,
            renormalise: moe.renormalise,
        })
    }

    /// The logits of each row of `x`, which is the norm's output.
    pub fn logits(&self, k: &dyn Kernels, x: &Tensor) -> Result<Vec<RouterLogits>> {
        self.logits_from(|weight| k.read(&k.router_logits(x, weight)?))
    }

    /// The same, rounded to the run's precision as other engines have them.
    pub fn rounded_logits(&self, k: &dyn Kernels, x: &Tensor) -> Result<Vec<RouterLogits>> {
        self.logits_from(|weight| k.read(&k.linear(x, weight, None)?))
    }

    fn logits_from(
        &self,
        multiply: impl Fn(&Matrix) -> Result<Vec<f32>>,
    ) -> Result<Vec<RouterLogits>> {
        let (routed, shared) =
            (multiply(&self.weight)?, self.shared_gate.as_ref().map(&multiply).transpose()?);
        let of_row = |(row, routed): (usize, &[f32])| RouterLogits {
            routed: routed.to_vec(),
            shared: shared.as_ref().map(|shared| shared[row]),
        };
        Ok(routed.chunks_exact(self.weight.rows).enumerate().map(of_row).collect())
    }

    pub fn route(&self, position: usize, logits: &RouterLogits, chosen: &[usize]) -> Route {
        logits.route(position, chosen, self.renormalise)
    }
}
