//! The CUDA back end. Weights, activations and caches stay on the card, and the host waits only
//! when it reads something back.
//!
//! Our own kernels sum in one fixed order, whatever the chunk or the shard. cuBLAS chooses its
//! order by the shape, so `--exact` does without it.

mod array;
mod blas;
mod compile;
mod gpu;
mod health;
mod libraries;
mod mixers;

use std::{
    borrow::Cow,
    collections::HashMap,
    ops::Range,
    sync::{Arc, Mutex, PoisonError},
};

use anyhow::{Result, ensure};
pub use array::Array;
use array::{Argument, Buffer, Kind};
use compile::{DEPTH, FOLD_BYTES, STRETCH, TILE};
pub use gpu::Gpu;
use gpu::Grid;
use half::{bf16, f16, slice::HalfFloatSliceExt};
pub use health::Health;
pub use libraries::{VisibleGpus, driver};
use tpgate_base::ids::TokenId;
use tpgate_numerics::{OVERFLOW, Sampling, Summary, Values, precision::Numerics, weight::Weight};

use super::{Activation, Cache, Delta, Kernels, Matrix, Tensor};

pub struct Cuda {
    gpu: Arc<Gpu>,
    numerics: Numerics,
    /// What rounded results are stored as.
    kind: Kind,
    /// Maps from heads to heads. There are few, and each is used at every layer.
    tables: Mutex<HashMap<Vec<usize>, Arc<Buffer>>>,
}

impl Cuda {
    pub fn new(gpu: Arc<Gpu>, numerics: Numerics) -> Self {
        Self { gpu, numerics, kind: numerics.precision.into(), tables: Mutex::default() }
    }

    fn table(&self, entries: &[usize]) -> Result<Arc<Buffer>> {
        let mut tables = self.tables.lock().unwrap_or_else(PoisonError::into_inner);
        if !tables.contains_key(entries) {
            let ints: Vec<i32> = entries.iter().map(|&entry| entry as i32).collect();
            tables.insert(entries.to_vec(), Buffer::holding(&self.gpu, &ints)?.into());
        }
        Ok(tables[entries].clone())
    }

    /// The result of a kernel that has a thread for each element, and takes its output first.
    fn map(
        &self,
        name: &str,
        kind: Kind,
        [rows, cols]: [usize; 2],
        inputs: &[&dyn Argument],
    ) -> Result<Tensor> {
        let out = Array::new(&self.gpu, kind, rows * cols)?;
        self.gpu.each(name, rows * cols, &[&[&out as &dyn Argument], inputs].concat())?;
        Ok(out.into_tensor(rows, cols))
    }

    /// `x·wᵀ + bias` as `kind`. A fixed-point result is summed `span` columns at a time.
    fn product(
        &self,
        x: &Tensor,
        w: &Matrix,
        bias: Option<&Tensor>,
        kind: Kind,
        span: usize,
    ) -> Result<Tensor> {
        let (gpu, weights, shape) = (&self.gpu, w.data::<Array>(), [x.rows, w.rows, w.cols]);
        ensure!(x.cols == w.cols && bias.is_none_or(|bias| bias.len() == w.rows));
        // cuBLAS wants both factors in one type, and has no bf16 before Ampere.
        let by_cublas = !self.numerics.exact
            && weights.kind == self.kind
            && (self.kind != Kind::Bf16 || gpu.architecture >= 80)
            && !shape.contains(&0);
        if by_cublas {
            // A bias is added before the one rounding.
            let out = Array::new(gpu, bias.map_or(kind, |_| Kind::Fp32), x.rows * w.rows)?;
            gpu.blas.multiply(&out, &x.data::<Array>().to(self.kind)?, weights, shape)?;
            return match bias {
                Some(bias) => self.map("add", kind, [x.rows, w.rows], &[&out, bias, &w.rows]),
                None => Ok(out.into_tensor(x.rows, w.rows)),
            };
        }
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

/// What a copy of `x` is stored as. As on the host, only a partial and its sum stay fixed-point.
fn real_kind(x: &Tensor) -> Kind {
    if x.fixed { Kind::Fp32 } else { x.data::<Array>().kind }
}

impl Kernels for Cuda {
    fn numerics(&self) -> Numerics {
        self.numerics
    }

    /// It cannot follow the card's free memory: all ranks must close a window at the same token.
    fn audit_budget(&self) -> usize {
        512 << 20
    }

    fn upload(&self, rows: usize, cols: usize, values: Values) -> Result<Tensor> {
        let array = match &values {
            Values::Real(values) => Array::of(Buffer::holding(&self.gpu, values)?, Kind::Fp32),
            Values::Fixed(values) => Array::of(Buffer::holding(&self.gpu, values)?, Kind::Fixed),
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
        self.map("window", real_kind(x), [rows.len(), width], &[&from, &x.cols, &first, &width])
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

    fn load(&self, weight: Weight) -> Result<Matrix> {
        let array = Array::of(Buffer::holding(&self.gpu, weight.bytes())?, weight.precision.into());
        Ok(Matrix::new(weight.rows, weight.cols, array))
    }

    fn row_digests(&self, matrix: &Matrix) -> Result<Vec<u32>> {
        let digests = Buffer::new(&self.gpu, matrix.rows * size_of::<u32>())?;
        let grid = Grid([matrix.rows, 1, 1], 32, 0);
        self.gpu.launch("row_digests", grid, &[&digests, matrix.data::<Array>(), &matrix.cols])?;
        digests.read()
    }

    fn rows(&self, matrix: &Matrix, rows: &[Option<usize>]) -> Result<Tensor> {
        ensure!(rows.iter().flatten().all(|&row| row < matrix.rows));
        let ints: Vec<i32> = rows.iter().map(|row| row.map_or(-1, |row| row as i32)).collect();
        let (picked, shape) = (Buffer::holding(&self.gpu, &ints)?, [rows.len(), matrix.cols]);
        self.map("pick_rows", Kind::Fp32, shape, &[matrix.data::<Array>(), &picked, &matrix.cols])
    }

    fn linear(&self, x: &Tensor, w: &Matrix, bias: Option<&Tensor>) -> Result<Tensor> {
        self.product(x, w, bias, self.kind, w.cols)
    }

    fn logits(&self, x: &Tensor, w: &Matrix) -> Result<Tensor> {
        self.product(x, w, None, Kind::Fp32, w.cols)
    }

    fn partial(
        &self,
        x: &Tensor,
        w: &Matrix,
        bias: Option<&Tensor>,
        block: usize,
    ) -> Result<Tensor> {
        match self.numerics.exact {
            true => self.product(x, w, bias, Kind::Fixed, block),
            false => self.product(x, w, bias, Kind::Fp32, w.cols),
        }
    }

    fn add(&self, x: &Tensor, sum: &Tensor) -> Result<Tensor> {
        ensure!(x.len() == sum.len());
        self.map("add", self.kind, [x.rows, x.cols], &[x, sum, &x.len()])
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
        let silu = usize::from(activation == Activation::Silu);
        self.map("gate", self.kind, [x.rows, x.cols], &[x, gate, &silu])
    }

    fn rope(&self, x: &Tensor, cos_sin: &Tensor, head_dim: usize) -> Result<Tensor> {
        ensure!(
            x.rows == cos_sin.rows && x.cols.is_multiple_of(head_dim) && cos_sin.cols <= head_dim
        );
        self.map(
            "rope",
            self.kind,
            [x.rows, x.cols],
            &[x, cos_sin, &x.cols, &head_dim, &(cos_sin.cols / 2)],
        )
    }

    fn new_cache(&self, heads: usize, head_dim: usize) -> Cache {
        Cache::new(heads, head_dim, mixers::Stored::None)
    }

    fn store(&self, cache: &mut Cache, start: usize, k: &Tensor, v: &Tensor) -> Result<()> {
        self.store_rows(cache, start, [k, v])
    }

    fn attend(&self, q: &Tensor, cache: &Cache, start: usize, kv_of: &[usize]) -> Result<Tensor> {
        self.attention(q, cache, start, kv_of)
    }

    fn convolve(&self, x: &Tensor, taps: &Tensor) -> Result<Tensor> {
        ensure!(x.cols == taps.rows && x.rows + 1 >= taps.cols);
        self.map(
            "convolve",
            self.kind,
            [x.rows + 1 - taps.cols, x.cols],
            &[x, taps, &x.cols, &taps.cols],
        )
    }

    fn delta(&self, inputs: &Delta, state: &Tensor) -> Result<(Tensor, Tensor)> {
        self.recurrence(inputs, state)
    }

    fn summarize(&self, x: &Tensor) -> Result<Vec<Summary>> {
        let summaries = Buffer::new(&self.gpu, x.rows * size_of::<Summary>())?;
        let threads = 32 * x.cols.div_ceil(128).clamp(1, 16);
        let grid = Grid([x.rows, 1, 1], threads, FOLD_BYTES + STRETCH * size_of::<f32>());
        self.gpu.launch("summarize", grid, &[&summaries, x, &x.cols])?;
        summaries.read()
    }

    fn sample(&self, logits: &Tensor, sampling: Option<&Sampling>, draw: f32) -> Result<TokenId> {
        let (gpu, count) = (&self.gpu, logits.len());
        ensure!(count > 0);
        let (token, logits) =
            (Buffer::new(gpu, size_of::<u32>())?, logits.data::<Array>().to(Kind::Fp32)?);
        let weights = sampling.map(|_| Buffer::new(gpu, count * size_of::<f64>())).transpose()?;
        let Sampling { temperature, top_k, top_p, min_p } =
            *sampling.unwrap_or(&Sampling { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0 });
        let (top_k, threads) =
            (if top_k < count { top_k } else { 0 }, 32 * count.div_ceil(512).min(32));
        gpu.launch(
            "sample",
            Grid([1; 3], threads, FOLD_BYTES + threads * size_of::<f64>()),
            &[
                &token,
                &logits,
                &weights.as_ref(),
                &count,
                &temperature,
                &top_k,
                &top_p,
                &min_p,
                &draw,
            ],
        )?;
        Ok(TokenId(token.read()?[0]))
    }
}
