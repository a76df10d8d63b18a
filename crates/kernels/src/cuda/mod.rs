//! The CUDA back end. Weights, activations and caches stay on the GPU, and the host waits only when
//! it reads something back.
//!
//! tpgate's kernels for CUDA cores sum in one fixed order, whatever the chunk size or the shard. cuBLAS
//! and attention on tensor cores choose their order from the shapes, so `--exact` uses neither.

mod api;
mod array;
mod attention;
mod blas;
mod compile;
mod delta;
mod gpu;
mod health;
mod libraries;
mod self_test;
mod upload;

use std::{
    borrow::Cow,
    collections::HashMap,
    ops::Range,
    sync::{Arc, Mutex},
};

use anyhow::{Result, ensure};
pub use array::Array;
use array::{Argument, Buffer, Kind};
use compile::{DEPTH, FOLD_BYTES, STRETCH, TILE};
use gpu::Grid;
pub use gpu::{Event, Gpu};
use half::{bf16, f16, slice::HalfFloatSliceExt};
pub use health::Health;
pub use libraries::{MIG_PREFIX, VisibleGpus, driver};
pub use self_test::SelfTest;
use tpgate_base::{ids::TokenId, sync::lock};
use tpgate_numerics::{
    OVERFLOW, Sampling, SketchKey, Summary, Values, precision::Numerics, weight::Weight,
};

use super::{Activation, DeltaRuleInputs, Kernels, KvCache, Matrix, Tensor};
use crate::{AttentionInputs, Operands};

pub struct Cuda {
    gpu: Arc<Gpu>,
    numerics: Numerics,
    /// The element type of results that are rounded to the run's precision.
    kind: Kind,
    /// Cached GPU copies of the head mappings (`kv_head_of` and `key_head_of`). There are only a
    /// few, and every layer reuses them.
    head_maps: Mutex<HashMap<Vec<usize>, Arc<Buffer>>>,
}

impl Cuda {
    pub fn new(gpu: Arc<Gpu>, numerics: Numerics) -> Self {
        Self { gpu, numerics, kind: numerics.precision.into(), head_maps: Mutex::default() }
    }

    fn indices(&self, entries: &[usize]) -> Result<Buffer> {
        let ints: Vec<i32> = entries.iter().map(|&entry| entry as i32).collect();
        Buffer::from_host(&self.gpu, &ints)
    }

    fn head_map(&self, entries: &[usize]) -> Result<Arc<Buffer>> {
        let mut head_maps = lock(&self.head_maps);
        if !head_maps.contains_key(entries) {
            head_maps.insert(entries.to_vec(), self.indices(entries)?.into());
        }
        Ok(head_maps[entries].clone())
    }

    /// Launches an elementwise kernel whose first argument after the count is its output, and
    /// returns that output.
    fn elementwise(
        &self,
        name: &str,
        kind: Kind,
        [rows, cols]: [usize; 2],
        inputs: &[&dyn Argument],
    ) -> Result<Tensor> {
        let out = Array::new(&self.gpu, kind, rows * cols)?;
        let arguments = [&[&out as &dyn Argument], inputs].concat();
        self.gpu.launch_elementwise(name, rows * cols, &arguments)?;
        Ok(out.into_tensor(rows, cols))
    }

    /// Computes `x·wᵀ + bias` with elements of type `kind`. For a fixed-point result, each group of
    /// `span` columns is summed separately.
    fn product(&self, of: Operands, kind: Kind, span: usize) -> Result<Tensor> {
        let Operands { x, w, bias } = of;
        let (gpu, weights, shape) = (&self.gpu, w.data::<Array>(), [x.rows, w.rows, w.cols]);
        ensure!(x.cols == w.cols && bias.is_none_or(|bias| bias.len() == w.rows));
        // cuBLAS needs both matrices to have the same type, and supports bf16 only from Ampere on.
        let by_cublas = !self.numerics.exact
            && weights.kind == self.kind
            && (self.kind != Kind::Bf16 || gpu.architecture >= 80)
            && !shape.contains(&0);
        if by_cublas {
            // With a bias, the product stays in f32, so that the result is rounded only once.
            let out = Array::new(gpu, bias.map_or(kind, |_| Kind::Fp32), x.rows * w.rows)?;
            gpu.blas.multiply(&out, &x.data::<Array>().to(self.kind)?, weights, shape)?;
            let Some(bias) = bias else { return Ok(out.into_tensor(x.rows, w.rows)) };
            return self.elementwise("add", kind, [x.rows, w.rows], &[&out, bias, &w.rows]);
        }
        self.product_in_order(of, kind, span)
    }

    /// Uploads indices that are below `count`, with -1 for `None`.
    fn optional_indices(&self, indices: &[Option<usize>], count: usize) -> Result<Buffer> {
        ensure!(indices.iter().flatten().all(|&it| it < count));
        let ints = Vec::from_iter(indices.iter().map(|it| it.map_or(-1, |it| it as i32)));
        Buffer::from_host(&self.gpu, &ints)
    }

    /// Like [`Self::product`], but never through cuBLAS.
    fn product_in_order(&self, of: Operands, kind: Kind, span: usize) -> Result<Tensor> {
        let Operands { x, w, bias } = of;
        let (gpu, weights) = (&self.gpu, w.data::<Array>());
        let out = Array::new(gpu, kind, x.rows * w.rows)?;
        let overflow =
            (kind == Kind::Fixed).then(|| Buffer::zeroed(gpu, size_of::<i32>())).transpose()?;
        let blocks = x.rows.div_ceil(TILE) * w.rows.div_ceil(TILE);
        gpu.launch(
            "product",
            Grid([blocks, 1, 1], TILE * TILE / 4, 2 * TILE * (DEPTH + 4) * size_of::<f32>()),
            &[&out, x, weights, &bias, &x.rows, &w.rows, &w.cols, &span.max(1), &overflow.as_ref()],
        )?;
        if let Some(overflow) = overflow {
            ensure!(overflow.read::<i32>()? == [0], OVERFLOW);
        }
        Ok(out.into_tensor(x.rows, w.rows))
    }
}

/// The element type for a copy of `x`. Fixed point becomes f32, because only a partial and its
/// all-reduced sum stay in fixed point, as on the host.
fn real_kind(x: &Tensor) -> Kind {
    if x.fixed { Kind::Fp32 } else { x.data::<Array>().kind }
}

impl Kernels for Cuda {
    fn numerics(&self) -> Numerics {
        self.numerics
    }

    /// This is a constant instead of depending on the GPU's free memory, because all ranks must end
    /// a window at the same token.
    fn check_budget(&self) -> usize {
        512 << 20
    }

    fn upload(&self, rows: usize, cols: usize, values: Values) -> Result<Tensor> {
        let array = match &values {
            Values::Real(values) => Array::of(Buffer::from_host(&self.gpu, values)?, Kind::Fp32),
            Values::Fixed(values) => Array::of(Buffer::from_host(&self.gpu, values)?, Kind::Fixed),
        };
        Ok(array.into_tensor(rows, cols))
    }

    fn download<'a>(&self, x: &'a Tensor) -> Result<Cow<'a, Values>> {
        let Array { buffer, kind, .. } = x.data();
        Ok(Cow::Owned(match kind {
            Kind::Fp32 => Values::Real(buffer.read()?),
            Kind::Fp16 => Values::Real(buffer.read::<f16>()?.to_f32_vec()),
            Kind::Bf16 => Values::Real(buffer.read::<bf16>()?.to_f32_vec()),
            Kind::Fixed => Values::Fixed(buffer.read()?),
        }))
    }

    fn view(&self, x: &Tensor, rows: Range<usize>, first: isize, width: usize) -> Result<Tensor> {
        ensure!(rows.start <= rows.end && rows.end <= x.rows);
        let from = x.data::<Array>().skip(rows.start * x.cols);
        let shape = [rows.len(), width];
        self.elementwise("window", real_kind(x), shape, &[&from, &x.cols, &first, &width])
    }

    fn stack(&self, parts: &[Tensor]) -> Result<Tensor> {
        if let [only] = parts {
            return Ok(only.clone());
        }
        let (rows, cols) = (parts.iter().map(|part| part.rows).sum(), parts[0].cols);
        let alike = parts.iter().all(|part| real_kind(part) == self.kind);
        let all = Array::new(&self.gpu, if alike { self.kind } else { Kind::Fp32 }, rows * cols)?;
        let mut rest = all.clone();
        for part in parts {
            rest.write(part.data())?;
            rest = rest.skip(part.len());
        }
        Ok(all.into_tensor(rows, cols))
    }

    fn gather_rows(&self, x: &Tensor, rows: &[usize]) -> Result<Tensor> {
        ensure!(rows.iter().all(|&row| row < x.rows));
        let inputs: [&dyn Argument; 3] = [x, &self.indices(rows)?, &x.cols];
        self.elementwise("pick_rows", real_kind(x), [rows.len(), x.cols], &inputs)
    }

    fn gather_cols(&self, x: &Tensor, cols: &[Option<usize>]) -> Result<Tensor> {
        let inputs: [&dyn Argument; 4] =
            [x, &self.optional_indices(cols, x.cols)?, &x.cols, &cols.len()];
        self.elementwise("pick_cols", real_kind(x), [x.rows, cols.len()], &inputs)
    }

    fn index_add(&self, total: &mut Tensor, rows: &[usize], x: &Tensor) -> Result<()> {
        let total: &Array = total.data_to_add_to(rows, x)?;
        let indices = self.indices(rows)?;
        self.gpu.launch_elementwise("index_add", x.cols, &[total, x, &indices, &rows.len()])
    }

    fn load(&self, weight: Weight) -> Result<Matrix> {
        let array =
            Array::of(Buffer::from_host(&self.gpu, weight.bytes())?, weight.precision.into());
        Ok(Matrix::new(weight.rows, weight.cols, array))
    }

    fn row_digests(&self, matrix: &Matrix) -> Result<Vec<u32>> {
        let digests = Buffer::new(&self.gpu, matrix.rows * size_of::<u32>())?;
        let grid = Grid([matrix.rows, 1, 1], 32, 0);
        self.gpu.launch("row_digests", grid, &[&digests, matrix.data::<Array>(), &matrix.cols])?;
        digests.read()
    }

    fn rows(&self, matrix: &Matrix, rows: &[Option<usize>]) -> Result<Tensor> {
        let (picked, shape) =
            (self.optional_indices(rows, matrix.rows)?, [rows.len(), matrix.cols]);
        let inputs: [&dyn Argument; 3] = [matrix.data::<Array>(), &picked, &matrix.cols];
        self.elementwise("pick_rows", Kind::Fp32, shape, &inputs)
    }

    fn linear(&self, x: &Tensor, w: &Matrix, bias: Option<&Tensor>) -> Result<Tensor> {
        self.product(Operands { x, w, bias }, self.kind, w.cols)
    }

    fn logits(&self, x: &Tensor, w: &Matrix) -> Result<Tensor> {
        self.product(Operands { x, w, bias: None }, Kind::Fp32, w.cols)
    }

    fn router_logits(&self, x: &Tensor, w: &Matrix) -> Result<Tensor> {
        ensure!(x.cols == w.cols);
        self.product_in_order(Operands { x, w, bias: None }, Kind::Fp32, w.cols)
    }

    fn scale_rows(&self, x: &Tensor, factors: &[f32]) -> Result<Tensor> {
        ensure!(factors.len() == x.rows);
        let inputs: [&dyn Argument; 3] = [x, &Buffer::from_host(&self.gpu, factors)?, &x.cols];
        self.elementwise("scale_rows", self.kind, [x.rows, x.cols], &inputs)
    }

    fn partial(&self, of: Operands, block: usize) -> Result<Tensor> {
        match self.numerics.exact {
            true => self.product(of, Kind::Fixed, block),
            false => self.product(of, Kind::Fp32, of.w.cols),
        }
    }

    fn add(&self, x: &Tensor, sum: &Tensor) -> Result<Tensor> {
        ensure!(x.len() == sum.len());
        self.elementwise("add", self.kind, [x.rows, x.cols], &[x, sum, &x.len()])
    }

    fn rms_norm(&self, x: &Tensor, weight: &Tensor, offset: f32, eps: f32) -> Result<Tensor> {
        ensure!(x.cols == weight.len());
        let out = Array::new(&self.gpu, self.kind, x.len())?;
        let grid = Grid([x.rows, 1, 1], 32 * x.cols.div_ceil(128).clamp(1, 16), FOLD_BYTES);
        self.gpu.launch("rms_norm", grid, &[&out, x, weight, &x.cols, &offset, &eps])?;
        Ok(out.into_tensor(x.rows, x.cols))
    }

    fn gate(&self, x: &Tensor, gate: &Tensor, activation: Activation) -> Result<Tensor> {
        ensure!(x.len() == gate.len());
        let (kernel, [a, b]) = match activation {
            Activation::Silu => ("gate_swish", [1.0, 0.0]),
            Activation::Gelu => ("gate_swish", tpgate_numerics::activation::GELU),
            Activation::Sigmoid => {
                return self.elementwise("gate_sigmoid", self.kind, [x.rows, x.cols], &[x, gate]);
            }
            Activation::ClampedSwiglu { alpha, limit } => ("gate_clamped", [alpha, limit]),
        };
        self.elementwise(kernel, self.kind, [x.rows, x.cols], &[x, gate, &a, &b])
    }

    fn rope(&self, x: &Tensor, cos_sin: &Tensor, head_dim: usize) -> Result<Tensor> {
        ensure!(
            x.rows == cos_sin.rows && x.cols.is_multiple_of(head_dim) && cos_sin.cols <= head_dim
        );
        let inputs: [&dyn Argument; 5] = [x, cos_sin, &x.cols, &head_dim, &(cos_sin.cols / 2)];
        self.elementwise("rope", self.kind, [x.rows, x.cols], &inputs)
    }

    fn new_cache(&self, heads: usize, head_dim: usize, capacity: usize) -> KvCache {
        KvCache::new(heads, head_dim, capacity, attention::KvArrays::None)
    }

    fn store(&self, cache: &mut KvCache, start: usize, k: &Tensor, v: &Tensor) -> Result<()> {
        self.store_rows(cache, start, [k, v])
    }

    fn read_cache(&self, cache: &KvCache, rows: usize) -> Result<[Tensor; 2]> {
        let [keys, values] = attention::stored(cache)?;
        let cols = cache.heads * cache.head_dim;
        ensure!(rows <= cache.rows());
        let first = |all: &Array| {
            self.elementwise("window", self.kind, [rows, cols], &[all, &cols, &0usize, &cols])
        };
        Ok([first(keys)?, first(values)?])
    }

    fn attend(&self, inputs: AttentionInputs) -> Result<Tensor> {
        // The kernel for tensor cores loads 16 bytes at a time, and keeps a head's sums in registers.
        let fits = inputs.cache.head_dim.is_multiple_of(8) && inputs.cache.head_dim <= 256;
        let is_16_bit = self.kind != Kind::Fp32 && !self.numerics.exact;
        match fits && is_16_bit && self.gpu.has_tensor_core_attention() {
            true => self.attention_on_tensor_cores(inputs),
            false => self.attention_on_cuda_cores(inputs),
        }
    }

    fn convolve(&self, x: &Tensor, taps: &Tensor) -> Result<Tensor> {
        ensure!(x.cols == taps.rows && x.rows + 1 >= taps.cols);
        let shape = [x.rows + 1 - taps.cols, x.cols];
        self.elementwise("convolve", self.kind, shape, &[x, taps, &x.cols, &taps.cols])
    }

    fn delta(&self, inputs: &DeltaRuleInputs, state: &Tensor) -> Result<(Tensor, Tensor)> {
        self.recurrence(inputs, state)
    }

    fn summarize(&self, x: &Tensor, key: SketchKey) -> Result<Vec<Summary>> {
        self.summarize_all(&[(x, key)])
    }

    fn summarize_all(&self, tensors: &[(&Tensor, SketchKey)]) -> Result<Vec<Summary>> {
        let bytes = |x: &Tensor| x.rows * size_of::<Summary>();
        let summaries = Buffer::new(&self.gpu, tensors.iter().map(|(x, _)| bytes(x)).sum())?;
        let mut offset = 0;
        for &(x, key) in tensors {
            let threads = 32 * x.cols.div_ceil(128).clamp(1, 16);
            let grid = Grid([x.rows, 1, 1], threads, FOLD_BYTES + STRETCH * size_of::<f32>());
            let (keyed, first_key) = match key {
                SketchKey::Fixed => (0usize, 0),
                SketchKey::Keyed(first) => (1, first),
            };
            let out = (&summaries, offset);
            self.gpu.launch("summarize", grid, &[&out, x, &x.cols, &keyed, &first_key])?;
            offset += bytes(x);
        }
        summaries.read()
    }

    fn perturb(&self, x: &Tensor, key: u32) -> Result<Tensor> {
        let (relative, smallest) = self.numerics.precision.perturbation();
        let inputs: [&dyn Argument; 4] = [x, &key, &relative, &smallest];
        self.elementwise("perturb", self.kind, [x.rows, x.cols], &inputs)
    }

    fn sample(&self, logits: &Tensor, sampling: Option<&Sampling>, draw: f32) -> Result<TokenId> {
        let (gpu, count) = (&self.gpu, logits.len());
        ensure!(count > 0);
        let (token, logits) =
            (Buffer::new(gpu, size_of::<u32>())?, logits.data::<Array>().to(Kind::Fp32)?);
        let weights = sampling.map(|_| Buffer::new(gpu, count * size_of::<f64>())).transpose()?;
        let Sampling { temperature, top_k, top_p, min_p } =
            *sampling.unwrap_or(&Sampling { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0 });
        let top_k = if top_k < count { top_k } else { 0 };
        let threads = 32 * count.div_ceil(512).min(32);
        let grid = Grid([1; 3], threads, FOLD_BYTES + threads * size_of::<f64>());
        let weights = weights.as_ref();
        let arguments: [&dyn Argument; 9] =
            [&token, &logits, &weights, &count, &temperature, &top_k, &top_p, &min_p, &draw];
        gpu.launch("sample", grid, &arguments)?;
        Ok(TokenId(token.read()?[0]))
    }
}
