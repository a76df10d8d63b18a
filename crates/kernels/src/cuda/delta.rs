//! Launches the kernels of the gated delta rule.

use anyhow::{Result, ensure};

use super::{
    Cuda,
    array::{Array, Buffer, Kind},
    attention::compiled_head_dim,
    compile::CELLS,
    gpu::Grid,
};
use crate::{DeltaRuleInputs, Tensor};

impl Cuda {
    pub(super) fn recurrence(
        &self,
        inputs: &DeltaRuleInputs,
        state: &Tensor,
    ) -> Result<(Tensor, Tensor)> {
        let &DeltaRuleInputs { qkv, a, b, a_log, dt_bias, key_head_of, key_dim, value_dim } =
            inputs;
        let (gpu, tokens, heads, key_heads) =
            (&self.gpu, qkv.rows, key_head_of.len(), inputs.key_heads());
        ensure!(
            state.len() == heads * key_dim * value_dim
                && key_head_of.iter().all(|&key| key < key_heads)
        );
        ensure!(
            [a, b, a_log, dt_bias].map(Tensor::len)
                == [tokens * heads, tokens * heads, heads, heads]
        );
        let steps = Buffer::new(gpu, tokens * heads * (2 * key_dim + 2) * size_of::<f32>())?;
        let (key_map, cols) = (self.head_map(key_head_of)?, qkv.cols);
        gpu.launch(
            "delta_steps",
            Grid([tokens * heads, 1, 1], 32, 0),
            &[&steps, qkv, a, b, a_log, dt_bias, &*key_map, &cols, &heads, &key_heads, &key_dim],
        )?;
        let out = Array::new(gpu, self.kind, tokens * heads * value_dim)?;
        let compiled_dim = compiled_head_dim(key_dim)?;
        let next = Array::new(gpu, Kind::Fp32, state.len())?;
        gpu.launch(
            &format!("delta_{compiled_dim}"),
            Grid([(value_dim * compiled_dim / CELLS).div_ceil(64), heads, 1], 64, 0),
            &[&out, &next, state, &steps, qkv, &tokens, &cols, &key_dim, &value_dim],
        )?;
        Ok((out.into_tensor(tokens, heads * value_dim), next.into_tensor(state.rows, state.cols)))
    }
}
