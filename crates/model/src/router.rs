//! The router of a block of experts.

use std::sync::Arc;

use anyhow::{Context, Result};
use tpgate_checkpoint::layout::Role;
use tpgate_kernels::{Kernels, Matrix, Tensor};
use tpgate_numerics::routing::{Groups, Route, RouterLogits};

use super::weights::SiteWeights;

pub struct Router {
    weight: Matrix,
    /// It is empty if there is none.
    bias: Vec<f32>,
    groups: Option<Arc<Groups>>,
    shared_gate: Option<Matrix>,
    has_shared_expert: bool,
    pub top_k: usize,
    renormalise: bool,
}

impl Router {
    pub fn new(weights: &SiteWeights) -> Result<Self> {
        let moe = weights.config.moe.as_ref().context("the model has no experts")?;
        let bias = weights.optional(Role::RouterBias)?.map(|it| weights.kernels().read(&it));
        let mut bias = bias.transpose()?.unwrap_or_default();
        let groups = moe.grouped.map(|it| {
            Groups {
                count: it.groups,
                chosen: it.top_groups,
                factor: it.factor,
                bias: std::mem::take(&mut bias),
            }
            .into()
        });
        Ok(Self {
            weight: weights.matrix(Role::Router)?,
            bias,
            groups,
            shared_gate: weights.matrix(Role::SharedGate).ok(),
            has_shared_expert: moe.shared_width > 0,
            top_k: moe.top_k,
            renormalise: moe.renormalise,
        })
    }

    /// The logits of each row of `x`, which is the norm's output.
    pub fn logits(&self, k: &dyn Kernels, x: &Tensor) -> Result<Vec<RouterLogits>> {
        self.logits_from(|weight, bias| {
            let mut logits = k.read(&k.router_logits(x, weight)?)?;
            logits.iter_mut().zip(bias.iter().cycle()).for_each(|(it, bias)| *it += bias);
            Ok(logits)
        })
    }

    /// The same, rounded to the run's precision as other engines have them.
    pub fn rounded_logits(&self, k: &dyn Kernels, x: &Tensor) -> Result<Vec<RouterLogits>> {
        self.logits_from(|weight, bias| {
            let bias =
                (!bias.is_empty()).then(|| k.tensor(bias.len(), 1, bias.into())).transpose()?;
            k.read(&k.linear(x, weight, bias.as_ref())?)
        })
    }

    fn logits_from(
        &self,
        multiply: impl Fn(&Matrix, &[f32]) -> Result<Vec<f32>>,
    ) -> Result<Vec<RouterLogits>> {
        let routed = multiply(&self.weight, &self.bias)?;
        let gates = self.shared_gate.as_ref().map(|it| multiply(it, &[])).transpose()?;
        // A shared expert without a gate has the weight 1, which is the sigmoid of infinity.
        let gate = |row: usize| gates.as_ref().map_or(f32::INFINITY, |it| it[row]);
        let of_row = |(row, routed): (usize, &[f32])| RouterLogits {
            routed: routed.to_vec(),
            shared: self.has_shared_expert.then(|| gate(row)),
            groups: self.groups.clone(),
        };
        Ok(routed.chunks_exact(self.weight.rows).enumerate().map(of_row).collect())
    }

    pub fn route(&self, position: usize, logits: &RouterLogits, chosen: &[usize]) -> Route {
        logits.route(position, chosen, self.renormalise)
    }
}
