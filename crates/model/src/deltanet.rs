//! Gated DeltaNet, up to its output projection.

use anyhow::Result;
use tpgate_checkpoint::{
    DeltaConfig,
    layout::{Projection, Role},
    plan::Heads,
};
use tpgate_kernels::{Activation, DeltaRuleInputs, Kernels, Tensor};
use tpgate_numerics::precision::Precision;

use super::{
    layers::{ColumnParallelLinear, RmsNorm},
    weights::SiteWeights,
};

pub struct DeltaNet {
    in_proj_qkv: ColumnParallelLinear,
    in_proj_z: ColumnParallelLinear,
    in_proj_a: ColumnParallelLinear,
    in_proj_b: ColumnParallelLinear,
    conv1d: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    norm: RmsNorm,
    sizes: DeltaConfig,
    key_head_of: Vec<usize>,
}

#[derive(Clone)]
pub struct DeltaNetState {
    /// The convolution's last `taps - 1` inputs, which may come from several short chunks.
    conv_inputs: Tensor,
    recurrent: Tensor,
}

impl DeltaNetState {
    pub fn round(&mut self, k: &dyn Kernels, precision: Precision) -> Result<()> {
        let mut values = k.read(&self.recurrent)?;
        precision.round_all(&mut values);
        self.recurrent = k.tensor(self.recurrent.rows, self.recurrent.cols, values)?;
        Ok(())
    }
}

impl DeltaNet {
    pub fn new(weights: &SiteWeights, sizes: DeltaConfig, heads: &Heads) -> Result<Self> {
        // This norm scales by `weight`. The family's other norms scale by `1 + weight`.
        let mut norm = weights.norm(Role::HeadNorm)?;
        norm.offset = 0.0;
        Ok(Self {
            in_proj_qkv: weights.linear(Projection::InProjQkv)?,
            in_proj_z: weights.linear(Projection::InProjZ)?,
            in_proj_a: weights.linear(Projection::InProjA)?,
            in_proj_b: weights.linear(Projection::InProjB)?,
            conv1d: weights.tensor(Role::Conv1d)?,
            a_log: weights.tensor(Role::ALog)?,
            dt_bias: weights.tensor(Role::DtBias)?,
            norm,
            sizes,
            key_head_of: heads.shared_of.clone(),
        })
    }

    pub fn forward(
        &self,
        k: &dyn Kernels,
        x: &Tensor,
        state: &mut Option<DeltaNetState>,
    ) -> Result<Tensor> {
        let DeltaConfig { key_dim, value_dim, taps, .. } = self.sizes;
        let previous = match state.take() {
            Some(state) => state,
            None => DeltaNetState {
                conv_inputs: k.zeros(taps - 1, self.conv1d.rows)?,
                recurrent: k.zeros(self.key_head_of.len() * key_dim, value_dim)?,
            },
        };
        let extended = k.stack(&[previous.conv_inputs, self.in_proj_qkv.apply(k, x)?])?;
        let inputs = DeltaRuleInputs {
            qkv: &k.convolve(&extended, &self.conv1d)?,
            a: &self.in_proj_a.apply(k, x)?,
            b: &self.in_proj_b.apply(k, x)?,
            a_log: &self.a_log,
            dt_bias: &self.dt_bias,
            key_head_of: &self.key_head_of,
            key_dim,
            value_dim,
        };
        let (output, recurrent) = k.delta(&inputs, &previous.recurrent)?;
        let conv_inputs = k.take_rows(&extended, x.rows..extended.rows)?;
        *state = Some(DeltaNetState { conv_inputs, recurrent });
        k.gate(&self.norm.apply(k, &output)?, &self.in_proj_z.apply(k, x)?, Activation::Silu)
    }
}
