//! The fast CPU back end.
//!
//! Every output element is summed in one fixed order, whatever the chunk size, the shard, the
//! thread count or the instruction set. `--exact` depends on that.

mod attention;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod delta;
mod gemm;
mod packed;
mod pointwise;
mod product;

use std::{borrow::Cow, ops::Range, sync::Arc};

use anyhow::Result;
use packed::Packed;
use rayon::prelude::*;
use tpgate_base::ids::TokenId;
use tpgate_numerics::{
    Sampling, SketchKey, Summary, Values,
    precision::Numerics,
    weight::{LazyWeight, Weight},
};

use super::{Activation, DeltaRuleInputs, Kernels, KvCache, Matrix, Tensor};

#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
#[strum(serialize_all = "kebab-case")]
enum InstructionSet {
    Portable,
    Avx2,
    Avx512,
    Avx512Bf16,
}

/// An instruction set that this processor supports. Apart from `PORTABLE`, only `available` creates
/// one, so unsafe code may rely on a `Path` as proof that its CPU features are present.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Path(InstructionSet);

impl Path {
    pub const PORTABLE: Path = Path(InstructionSet::Portable);

    /// The instruction sets that this processor supports, slowest first.
    pub fn available() -> Vec<Path> {
        let sets = [
            (InstructionSet::Portable, true),
            #[cfg(target_arch = "x86_64")]
            (
                InstructionSet::Avx2,
                is_x86_feature_detected!("avx2")
                    && is_x86_feature_detected!("fma")
                    && is_x86_feature_detected!("f16c"),
            ),
            #[cfg(target_arch = "x86_64")]
            (InstructionSet::Avx512, is_x86_feature_detected!("avx512f")),
            #[cfg(target_arch = "x86_64")]
            (InstructionSet::Avx512Bf16, is_x86_feature_detected!("avx512bf16")),
        ];
        sets.into_iter().map_while(|(set, has)| has.then_some(Path(set))).collect()
    }

    pub fn detect() -> Path {
        Self::available().pop().unwrap_or(Path::PORTABLE)
    }

    pub fn name(self) -> &'static str {
        self.0.into()
    }

    /// Runs `work`, compiled with AVX2 unless this path is the portable one. `work` must be
    /// `#[inline(always)]`, or it is compiled without those features.
    #[inline(always)]
    pub fn run<T>(self, work: impl FnOnce() -> T) -> T {
        #[cfg(target_arch = "x86_64")]
        if self != Path::PORTABLE {
            // SAFETY: `available` found the features.
            return unsafe { avx2::run(work) };
        }
        work()
    }
}

/// The instruction set and the thread pool that one rank computes with.
#[derive(Clone)]
pub struct Cores {
    pub path: Path,
    pool: Option<Arc<rayon::ThreadPool>>,
}

impl Cores {
    pub fn new(path: Path, threads: usize) -> Result<Self> {
        // The calling thread joins the pool, because handing each product to another thread would
        // cost a wake-up. A thread can belong to only one pool.
        let builder = rayon::ThreadPoolBuilder::new().num_threads(threads);
        let builder = if rayon::current_thread_index().is_none() {
            builder.use_current_thread()
        } else {
            builder
        };
        let pool = (threads > 1).then(|| builder.build());
        Ok(Self { path, pool: pool.transpose()?.map(Arc::new) })
    }

    pub fn threads(&self) -> usize {
        self.pool.as_ref().map_or(1, |pool| pool.current_num_threads())
    }

    /// How many parallel tasks to split `work` multiply-adds into. Waking a thread costs about as
    /// much as 100,000 of them.
    fn task_count(&self, work: usize) -> usize {
        self.threads().min(work / 100_000).max(1)
    }

    fn map<T: Send>(&self, count: usize, task: impl Fn(usize) -> T + Send + Sync) -> Vec<T> {
        match &self.pool {
            Some(pool) if count > 1 => {
                pool.install(|| (0..count).into_par_iter().map(task).collect())
            }
            _ => (0..count).map(task).collect(),
        }
    }
}

pub struct Cpu {
    pub cores: Cores,
    pub numerics: Numerics,
}

impl Cpu {
    /// Runs `work` through [`Path::run`], and rounds its result to the run's precision.
    #[inline(always)]
    fn rounded(&self, rows: usize, cols: usize, work: impl FnOnce() -> Vec<f32>) -> Result<Tensor> {
        let values = self.cores.path.run(
            #[inline(always)]
            || {
                let mut values = work();
                self.numerics.precision.round_all(&mut values);
                values
            },
        );
        self.upload(rows, cols, Values::Real(values))
    }

    fn product(&self, x: &Tensor, w: &Matrix, bias: Option<&Tensor>) -> Result<Vec<f32>> {
        let mut out = match w.unread() {
            Some(w) => gemm::multiply_unread(&self.cores, w, &x.host()),
            None => w.data::<Packed>().multiply(&self.cores, &x.host()),
        }?;
        if let Some(bias) = bias.map(Tensor::host) {
            for row in out.chunks_exact_mut(w.rows) {
                row.iter_mut().zip(bias.iter()).for_each(|(value, bias)| *value += bias);
            }
        }
        Ok(out)
    }
}

/// Calls `Cpu::rounded` with `$call` wrapped in the always-inlined closure that it needs.
macro_rules! rounded {
    ($cpu:expr, $rows:expr, $cols:expr, $call:expr) => {
        $cpu.rounded(
            $rows,
            $cols,
            #[inline(always)]
            || $call,
        )
    };
}

impl Kernels for Cpu {
    super::host_methods!();

    fn numerics(&self) -> Numerics {
        self.numerics
    }

    fn load(&self, weight: Weight) -> Result<Matrix> {
        Ok(Matrix::new(weight.rows, weight.cols, Packed::new(self.cores.path, weight)))
    }

    fn load_lazily(&self, weight: LazyWeight) -> Result<Matrix> {
        Ok(Matrix::new(weight.rows, weight.cols, weight))
    }

    fn row_digests(&self, matrix: &Matrix) -> Result<Vec<u32>> {
        Ok(matrix.data::<Packed>().row_digests(self.cores.path))
    }

    fn rows(&self, matrix: &Matrix, rows: &[Option<usize>]) -> Result<Tensor> {
        let mut out = vec![0.0; rows.len() * matrix.cols];
        for (to, row) in out.chunks_exact_mut(matrix.cols).zip(rows) {
            row.inspect(|&row| matrix.data::<Packed>().read_row(row, to));
        }
        self.upload(rows.len(), matrix.cols, Values::Real(out))
    }

    fn linear(&self, x: &Tensor, w: &Matrix, bias: Option<&Tensor>) -> Result<Tensor> {
        let product = self.product(x, w, bias)?;
        rounded!(self, x.rows, w.rows, product)
    }

    fn logits(&self, x: &Tensor, w: &Matrix) -> Result<Tensor> {
        self.upload(x.rows, w.rows, Values::Real(self.product(x, w, None)?))
    }

    fn partial(
        &self,
        x: &Tensor,
        w: &Matrix,
        bias: Option<&Tensor>,
        block: usize,
    ) -> Result<Tensor> {
        if !self.numerics.exact {
            return self.upload(x.rows, w.rows, Values::Real(self.product(x, w, bias)?));
        }
        let mut totals = w.data::<Packed>().multiply_fixed(&self.cores, &x.host(), block)?;
        if let Some(bias) = bias.map(Tensor::host) {
            totals.chunks_exact_mut(w.rows).try_for_each(|row| Values::accumulate(row, &bias))?;
        }
        self.upload(x.rows, w.rows, Values::Fixed(totals))
    }

    fn add(&self, x: &Tensor, sum: &Tensor) -> Result<Tensor> {
        rounded!(self, x.rows, x.cols, pointwise::add(&x.host(), &sum.host()))
    }

    fn scale_rows(&self, x: &Tensor, factors: &[f32]) -> Result<Tensor> {
        rounded!(self, x.rows, x.cols, pointwise::scale_rows(&x.host(), x.cols, factors))
    }

    fn rms_norm(&self, x: &Tensor, weight: &Tensor, offset: f32, eps: f32) -> Result<Tensor> {
        rounded!(self, x.rows, x.cols, pointwise::rms_norm(&x.host(), &weight.host(), offset, eps))
    }

    fn gate(&self, x: &Tensor, gate: &Tensor, activation: Activation) -> Result<Tensor> {
        rounded!(self, x.rows, x.cols, pointwise::gate(&x.host(), &gate.host(), activation))
    }

    fn rope(&self, x: &Tensor, cos_sin: &Tensor, head_dim: usize) -> Result<Tensor> {
        rounded!(self, x.rows, x.cols, pointwise::rope(x, cos_sin, head_dim))
    }

    fn new_cache(&self, heads: usize, head_dim: usize, capacity: usize) -> KvCache {
        KvCache::new(
            heads,
            head_dim,
            capacity,
            attention::KvBlocks::new(heads, head_dim, self.numerics.precision),
        )
    }

    fn store(&self, cache: &mut KvCache, start: usize, k: &Tensor, v: &Tensor) -> Result<()> {
        let blocks = cache.extend_to::<attention::KvBlocks>(start + k.rows)?;
        self.cores.path.run(
            #[inline(always)]
            || blocks.store(start, k, v),
        );
        Ok(())
    }

    fn read_cache(&self, cache: &KvCache, rows: usize) -> Result<[Tensor; 2]> {
        let (both, cols) =
            (cache.data::<attention::KvBlocks>().read(rows), cache.heads * cache.head_dim);
        Ok(both.map(|values| Tensor::on_host(rows, cols, Values::Real(values))))
    }

    fn attend(
        &self,
        q: &Tensor,
        cache: &KvCache,
        start: usize,
        kv_head_of: &[usize],
    ) -> Result<Tensor> {
        let blocks = cache.data::<attention::KvBlocks>();
        rounded!(self, q.rows, q.cols, blocks.attend(&self.cores, q, start, kv_head_of))
    }

    fn convolve(&self, x: &Tensor, taps: &Tensor) -> Result<Tensor> {
        rounded!(self, x.rows + 1 - taps.cols, x.cols, pointwise::convolve(x, taps))
    }

    fn delta(&self, inputs: &DeltaRuleInputs, state: &Tensor) -> Result<(Tensor, Tensor)> {
        let (out, next) = delta::run(&self.cores, inputs, &state.host());
        let out =
            rounded!(self, inputs.qkv.rows, inputs.key_head_of.len() * inputs.value_dim, out)?;
        Ok((out, self.upload(state.rows, state.cols, Values::Real(next))?))
    }

    fn summarize(&self, x: &Tensor, key: SketchKey) -> Result<Vec<Summary>> {
        Ok(self.cores.path.run(
            #[inline(always)]
            || Summary::of_rows(x.data(), x.cols, key),
        ))
    }
}
