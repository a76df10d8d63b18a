//! Launches the kernels that mix information across tokens: attention and the gated delta rule.

use anyhow::{Context, Result, ensure};

use super::{
    Cuda,
    array::{Array, Buffer, Kind},
    compile::{CELLS, QUERIES, SEGMENT},
    gpu::Grid,
};
use crate::{DeltaRuleInputs, KvCache, Tensor};

/// The limit on the GPU memory that attention's per-segment results take in one launch.
const MAX_SEGMENT_RESULT_BYTES: usize = 128 << 20;

/// The KV cache: the keys and the values, each laid out as `[position][head][dim]`. It is `None`
/// until the first rows are stored.
pub type KvArrays = Option<[Array; 2]>;

pub fn stored(cache: &KvCache) -> Result<&[Array; 2]> {
    cache.data::<KvArrays>().as_ref().context("the cache is empty")
}

/// Rounds a head size up to one that a kernel is compiled for: 128, 256 or 512. The size must be
/// known at compile time because the kernels keep a head in registers.
fn compiled_head_dim(dim: usize) -> Result<usize> {
    ensure!(dim <= 512, "heads of {dim} are wider than the 512 that the CUDA kernels take");
    Ok(dim.next_power_of_two().max(128))
}

impl Cuda {
    pub(super) fn store_rows(
        &self,
        cache: &mut KvCache,
        start: usize,
        new: [&Tensor; 2],
    ) -> Result<()> {
        let (width, end) = (cache.heads * cache.head_dim, start + new[0].rows);
        let stored = cache.extend_to::<KvArrays>(end)?;
        let capacity = stored.as_ref().map_or(0, |[keys, _]| keys.len() / width);
        if end > capacity {
            let rows = end.max(capacity + capacity / 4).next_multiple_of(SEGMENT);
            let grow = |which: usize| {
                let buffer = Buffer::zeroed(&self.gpu, rows * width * self.kind.bytes())?;
                let grown = Array::of(buffer, self.kind);
                stored.iter().try_for_each(|old| grown.write(&old[which]))?;
                anyhow::Ok(grown)
            };
            *stored = Some([grow(0)?, grow(1)?]);
        }
        let mut pairs = stored.iter().flatten().zip(new);
        pairs.try_for_each(|(all, new)| all.skip(start * width).write(new.data()))
    }

    pub(super) fn attention(
        &self,
        q: &Tensor,
        cache: &KvCache,
        start: usize,
        kv_head_of: &[usize],
    ) -> Result<Tensor> {
        let [keys, values] = stored(cache)?;
        let (gpu, heads, dim, end) = (&self.gpu, kv_head_of.len(), cache.head_dim, start + q.rows);
        ensure!(q.cols == heads * dim && end * cache.heads * dim <= keys.len());
        ensure!(kv_head_of.iter().all(|&head| head < cache.heads));
        let (kernel, kv_head_of) =
            (format!("attend_{}", compiled_head_dim(dim)?), self.head_map(kv_head_of)?);
        let shared = 16 * ((QUERIES + 32) * (dim.div_ceil(4) | 1) + QUERIES / 4 * 32);
        let (all, scale) = (Array::new(gpu, self.kind, q.len())?, 1.0 / (dim as f32).sqrt());
        let per_segment = heads * (dim + 2) * size_of::<f32>();
        let tokens_per_launch = (MAX_SEGMENT_RESULT_BYTES
            / (per_segment * end.div_ceil(SEGMENT).max(1)))
        .clamp(QUERIES, 256);
        for first in (0..q.rows).step_by(tokens_per_launch) {
            let (tokens, start) = (tokens_per_launch.min(q.rows - first), start + first);
            let (out, queries) = (all.skip(first * q.cols), q.data::<Array>().skip(first * q.cols));
            let segments = (start + tokens).div_ceil(SEGMENT);
            let segment_results = (segments > 1)
                .then(|| Buffer::new(gpu, tokens * segments * per_segment))
                .transpose()?;
            gpu.launch(
                &kernel,
                Grid([tokens.div_ceil(QUERIES), heads, segments], QUERIES * 8, shared),
                &[
                    &out,
                    &queries,
                    keys,
                    values,
                    &*kv_head_of,
                    &segment_results.as_ref(),
                    &tokens,
                    &start,
                    &heads,
                    &cache.heads,
                    &dim,
                    &scale,
                ],
            )?;
            if let Some(segment_results) = &segment_results {
                gpu.launch_elementwise(
                    "join_segments",
                    tokens * q.cols,
                    &[&out, segment_results, &start, &heads, &dim, &segments],
                )?;
            }
        }
        Ok(all.into_tensor(q.rows, q.cols))
    }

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
        gpu.launch(
            "delta_steps",
            Grid([tokens * heads, 1, 1], 32, 0),
            &[
                &steps,
                qkv,
                a,
                b,
                a_log,
                dt_bias,
                &*self.head_map(key_head_of)?,
                &qkv.cols,
                &heads,
                &key_heads,
                &key_dim,
            ],
        )?;
        let out = Array::new(gpu, self.kind, tokens * heads * value_dim)?;
        let compiled_dim = compiled_head_dim(key_dim)?;
        let next = Array::new(gpu, Kind::Fp32, state.len())?;
        gpu.launch(
            &format!("delta_{compiled_dim}"),
            Grid([(value_dim * compiled_dim / CELLS).div_ceil(64), heads, 1], 64, 0),
            &[&out, &next, state, &steps, qkv, &tokens, &qkv.cols, &key_dim, &value_dim],
        )?;
        Ok((out.into_tensor(tokens, heads * value_dim), next.into_tensor(state.rows, state.cols)))
    }
}
