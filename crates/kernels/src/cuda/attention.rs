//! Keeps the KV cache, and launches the attention kernels.

use anyhow::{Context, Result, ensure};

use super::{
    Cuda,
    array::{Argument, Array, Buffer},
    compile::{MMA_QUERIES, MMA_THREADS, MMA_TILE_ELEMENTS, MMA_WEIGHT_SCALE, QUERIES, SEGMENT},
    gpu::Grid,
};
use crate::{AttentionInputs, KvCache, Tensor};

/// The limit on the GPU memory that attention's per-segment results take in one launch.
const MAX_SEGMENT_RESULT_BYTES: usize = 128 << 20;

/// A launch on tensor cores with fewer blocks than this would leave much of a large GPU idle, so it is
/// split over the keys as well.
const MIN_UNSPLIT_BLOCKS: usize = 128;

/// How one of the two attention kernels is launched.
struct AttentionLaunch {
    kernel: String,
    queries_per_block: usize,
    threads: usize,
    shared_bytes: usize,
    tokens_per_launch: usize,
    /// Whether each segment of the keys has blocks of its own.
    is_split: bool,
    /// The weight that the kernel gives to the highest score.
    unit: f32,
}

/// The bytes that one token's results take for each segment of the keys.
fn segment_result_bytes(heads: usize, dim: usize) -> usize {
    heads * (dim + 2) * size_of::<f32>()
}

/// The KV cache: the keys and the values, each laid out as `[position][head][dim]`. It is `None`
/// until the first rows are stored.
pub type KvArrays = Option<[Array; 2]>;

pub fn stored(cache: &KvCache) -> Result<&[Array; 2]> {
    cache.data::<KvArrays>().as_ref().context("the cache is empty")
}

/// Rounds a head size up to one that a kernel is compiled for: 128, 256 or 512. The size must be
/// known at compile time because the kernels keep a head in registers.
pub fn compiled_head_dim(dim: usize) -> Result<usize> {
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

    pub(super) fn attention_on_cuda_cores(&self, inputs: AttentionInputs) -> Result<Tensor> {
        let AttentionInputs { q, cache, start, kv_head_of, .. } = inputs;
        let (dim, segments) = (cache.head_dim, (start + q.rows).div_ceil(SEGMENT).max(1));
        let token_bytes = segments * segment_result_bytes(kv_head_of.len(), dim);
        let launch = AttentionLaunch {
            kernel: format!("attend_{}", compiled_head_dim(dim)?),
            queries_per_block: QUERIES,
            threads: QUERIES * 8,
            shared_bytes: 16 * ((QUERIES + 32) * (dim.div_ceil(4) | 1) + QUERIES / 4 * 32),
            tokens_per_launch: (MAX_SEGMENT_RESULT_BYTES / token_bytes).clamp(QUERIES, 256),
            is_split: true,
            unit: 1.0,
        };
        self.launch_attention(&launch, inputs)
    }

    pub(super) fn attention_on_tensor_cores(&self, inputs: AttentionInputs) -> Result<Tensor> {
        let AttentionInputs { q, cache, start, kv_head_of, .. } = inputs;
        let (heads, dim) = (kv_head_of.len(), compiled_head_dim(cache.head_dim)?);
        let results =
            q.rows * (start + q.rows).div_ceil(SEGMENT) * segment_result_bytes(heads, dim);
        let launch = AttentionLaunch {
            kernel: format!("attend_mma_{}_{dim}", self.numerics.precision),
            queries_per_block: MMA_QUERIES,
            threads: MMA_THREADS,
            shared_bytes: 2 * (MMA_QUERIES + 2 * MMA_TILE_ELEMENTS / dim) * (dim + 8),
            tokens_per_launch: q.rows.max(1),
            is_split: q.rows.div_ceil(MMA_QUERIES) * heads < MIN_UNSPLIT_BLOCKS
                && results <= MAX_SEGMENT_RESULT_BYTES,
            unit: MMA_WEIGHT_SCALE as f32,
        };
        let q = q.data::<Array>().to(self.kind)?.into_tensor(q.rows, q.cols);
        self.launch_attention(&launch, AttentionInputs { q: &q, ..inputs })
    }

    fn launch_attention(
        &self,
        launch: &AttentionLaunch,
        inputs: AttentionInputs,
    ) -> Result<Tensor> {
        let AttentionInputs { q, cache, start, kv_head_of, softmax } = inputs;
        let [keys, values] = stored(cache)?;
        let (gpu, heads, dim, end) = (&self.gpu, kv_head_of.len(), cache.head_dim, start + q.rows);
        ensure!(q.cols == heads * dim && end * cache.heads * dim <= keys.len());
        ensure!(kv_head_of.iter().all(|&head| head < cache.heads));
        ensure!(softmax.sinks.is_none_or(|it| it.len() == heads));
        let (window, cap) = (softmax.window.unwrap_or(end).min(end), softmax.cap.unwrap_or(0.0));
        let kv_head_of = self.head_map(kv_head_of)?;
        let (all, scale) = (Array::new(gpu, self.kind, q.len())?, 1.0 / (dim as f32).sqrt());
        for first in (0..q.rows).step_by(launch.tokens_per_launch) {
            let (tokens, start) = (launch.tokens_per_launch.min(q.rows - first), start + first);
            let (out, queries) = (all.skip(first * q.cols), q.data::<Array>().skip(first * q.cols));
            let segments = if launch.is_split { (start + tokens).div_ceil(SEGMENT) } else { 1 };
            let segment_results = (segments > 1)
                .then(|| Buffer::new(gpu, tokens * segments * segment_result_bytes(heads, dim)))
                .transpose()?;
            let blocks = [tokens.div_ceil(launch.queries_per_block), heads, segments];
            gpu.launch(
                &launch.kernel,
                Grid(blocks, launch.threads, launch.shared_bytes),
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
                    &window,
                    &cap,
                    &softmax.sinks,
                ],
            )?;
            if let Some(segment_results) = &segment_results {
                let arguments: [&dyn Argument; 9] = [
                    &out,
                    segment_results,
                    &start,
                    &heads,
                    &dim,
                    &segments,
                    &window,
                    &softmax.sinks,
                    &launch.unit,
                ];
                gpu.launch_elementwise("join_segments", tokens * q.cols, &arguments)?;
            }
        }
        Ok(all.into_tensor(q.rows, q.cols))
    }
}
