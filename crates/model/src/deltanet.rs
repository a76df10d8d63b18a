//! Gated DeltaNet, up to its output projection.

use anyhow::Result;
use tpgate_checkpoint::layout::Projection;
use tpgate_checkpoint::layout::Role;
use tpgate_checkpoint::{DeltaConfig, plan::Heads};
use tpgate_kernels::{Activation, Delta, Kernels, Tensor};

use super::loaded::{ColumnParallel, Norm, Parts};

pub struct DeltaNet {
    in_proj_qkv: ColumnParallel,
    in_proj_z: ColumnParallel,
    in_proj_a: ColumnParallel,
    in_proj_b: ColumnParallel,
    conv1d: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    norm: Norm,
    sizes: DeltaConfig,
    key_of: Vec<usize>,
}

pub struct State {
    /// The last inputs of the convolution, which may be from several short chunks.
    recent: Tensor,
    recurrent: Tensor,
}

impl DeltaNet {
    pub fn new(parts: &Parts, sizes: DeltaConfig, heads: &Heads) -> Result<Self> {
        // The one norm of the family that is not centred on zero.
        let mut norm = parts.norm(Role::HeadNorm)?;
        norm.offset = 0.0;
        Ok(Self {
            in_proj_qkv: parts.linear(Projection::InProjQkv)?,
            in_proj_z: parts.linear(Projection::InProjZ)?,
            in_proj_a: parts.linear(Projection::InProjA)?,
            in_proj_b: parts.linear(Projection::InProjB)?,
            conv1d: parts.tensor(Role::Conv1d)?,
            a_log: parts.tensor(Role::ALog)?,
            dt_bias: parts.tensor(Role::DtBias)?,
            norm,
            sizes,
            key_of: heads.shared_of.clone(),
        })
    }

    pub fn forward(
        &self,
        k: &dyn Kernels,
        x: &Tensor,
        state: &mut Option<State>,
    ) -> Result<Tensor> {
        let DeltaConfig { key_dim, value_dim, taps, .. } = self.sizes;
        let before = match state.take() {
            Some(state) => state,
            None => State {
                recent: k.zeros(taps - 1, self.conv1d.rows)?,
                recurrent: k.zeros(self.key_of.len() * key_dim, value_dim)?,
            },
        };
        let extended = k.stack(&[before.recent, self.in_proj_qkv.apply(k, x)?])?;
        let inputs = Delta {
            qkv: &k.convolve(&extended, &self.conv1d)?,
            a: &self.in_proj_a.apply(k, x)?,
            b: &self.in_proj_b.apply(k, x)?,
            a_log: &self.a_log,
            dt_bias: &self.dt_bias,
            key_of: &self.key_of,
            key_dim,
            value_dim,
        };
        let (read, recurrent) = k.delta(&inputs, &before.recurrent)?;
        *state = Some(State { recent: k.take_rows(&extended, x.rows..extended.rows)?, recurrent });
        k.gate(&self.norm.apply(k, &read)?, &self.in_proj_z.apply(k, x)?, Activation::Silu)
    }
}
