//! The fast CPU back end.
//!
//! Every output element is summed in one fixed order, whatever the chunk size, the shard, the
//! thread count or the instruction set. `--exact` depends on that.

mod attention;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod cores;
mod delta;
mod gemm;
mod packed;
mod pointwise;
mod product;
mod summary;

use std::{borrow::Cow, ops::Range, sync::OnceLock};

use anyhow::{Result, ensure};
pub use cores::Cores;
use gemm::Epilogue;
use packed::Packed;
use tpgate_base::ids::TokenId;
use tpgate_numerics::{
    Sampling, SketchKey, Summary, Values,
    precision::{Numerics, Precision},
    weight::{LazyWeight, Weight},
};

use super::{Activation, DeltaRuleInputs, Kernels, KvCache, Matrix, Tensor};
use crate::{AttentionInputs, Operands};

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

static DEFAULT_PATH: OnceLock<Path> = OnceLock::new();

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
            (
                InstructionSet::Avx512,
                is_x86_feature_detected!("avx512f")
                    && is_x86_feature_detected!("avx512bw")
                    && is_x86_feature_detected!("avx512dq")
                    && is_x86_feature_detected!("avx512vl"),
            ),
            #[cfg(target_arch = "x86_64")]
            (InstructionSet::Avx512Bf16, is_x86_feature_detected!("avx512bf16")),
        ];
        sets.into_iter().map_while(|(set, has)| has.then_some(Path(set))).collect()
    }

    /// The fastest one, unless another was made the default first.
    pub fn detect() -> Path {
        *DEFAULT_PATH.get_or_init(|| Path::available().pop().unwrap_or(Path::PORTABLE))
    }

    pub fn make_default(self) -> Path {
        DEFAULT_PATH.get_or_init(|| self);
        self
    }

    pub fn name(self) -> &'static str {
        self.0.into()
    }

    /// Runs `work`, compiled for this instruction set. `work` must be `#[inline(always)]`, or it is
    /// compiled without those features.
    #[inline(always)]
    pub fn run<T>(self, work: impl FnOnce() -> T) -> T {
        match self.0 {
            // SAFETY: `available` found the features.
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512 | InstructionSet::Avx512Bf16 => unsafe { avx512::run(work) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2 => unsafe { avx2::run(work) },
            _ => work(),
        }
    }
}

pub struct Cpu {
    pub cores: Cores,
    pub numerics: Numerics,
}

impl Cpu {
    /// Rounds a result to the run's precision.
    fn rounded(&self, rows: usize, cols: usize, mut values: Vec<f32>) -> Result<Tensor> {
        round(self.cores.path, self.numerics.precision, &mut values);
        self.upload(rows, cols, Values::Real(values))
    }

    /// Runs a row-wise kernel and rounds its result. `kernel` gets a range of rows and a copy of them
    /// from `x`, which it changes in place. It must be `#[inline(always)]`; see [`Path::run`].
    fn row_wise(
        &self,
        x: &Tensor,
        rows: usize,
        kernel: impl Fn(Range<usize>, &mut [f32]) + Sync,
    ) -> Result<Tensor> {
        let (path, input) = (self.cores.path, x.host());
        let out = self.cores.by_rows(&input[..rows * x.cols], x.cols, &|rows, values| {
            path.run(
                #[inline(always)]
                || kernel(rows, values),
            );
            round(path, self.numerics.precision, values);
        });
        self.upload(rows, x.cols, Values::Real(out))
    }

    fn product(&self, Operands { x, w, bias }: Operands, precision: Precision) -> Result<Tensor> {
        let bias = bias.map(Tensor::host);
        let epilogue = Epilogue { bias: bias.as_deref(), precision };
        let out = match w.unread() {
            Some(w) => gemm::multiply_unread(&self.cores, w, &x.host(), epilogue),
            None => w.data::<Packed>().multiply(&self.cores, &x.host(), epilogue),
        }?;
        self.upload(x.rows, w.rows, Values::Real(out))
    }
}

fn round(path: Path, precision: Precision, values: &mut [f32]) {
    path.run(
        #[inline(always)]
        || precision.round_all(values),
    );
}

#[inline(always)]
fn rows_of<'a>(values: &'a [f32], cols: usize, rows: &Range<usize>) -> &'a [f32] {
    &values[rows.start * cols..rows.end * cols]
}

/// Calls `Cpu::row_wise` with the always-inlined closure that it needs.
macro_rules! row_wise {
    ($cpu:expr, $x:expr, $count:expr, |$rows:pat_param, $values:ident| $call:expr) => {
        $cpu.row_wise(
            $x,
            $count,
            #[inline(always)]
            |$rows, $values| $call,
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
        self.product(Operands { x, w, bias }, self.numerics.precision)
    }

    fn logits(&self, x: &Tensor, w: &Matrix) -> Result<Tensor> {
        self.product(Operands { x, w, bias: None }, Precision::Fp32)
    }

    fn partial(&self, of: Operands, block: usize) -> Result<Tensor> {
        if !self.numerics.exact {
            return self.product(of, Precision::Fp32);
        }
        let Operands { x, w, bias } = of;
        let mut totals = w.data::<Packed>().multiply_fixed(&self.cores, &x.host(), block)?;
        if let Some(bias) = bias.map(Tensor::host) {
            totals.chunks_exact_mut(w.rows).try_for_each(|row| Values::accumulate(row, &bias))?;
        }
        self.upload(x.rows, w.rows, Values::Fixed(totals))
    }

    fn product_near(&self, of: Operands, [near, known]: [&Tensor; 2]) -> Result<Tensor> {
        let Operands { x, w, .. } = of;
        ensure!((near.rows, near.cols, known.rows, known.cols) == (x.rows, x.cols, x.rows, w.rows));
        let Some(packed) =
            w.unread().is_none().then(|| w.data::<Packed>()).filter(|it| it.paired())
        else {
            return self.linear(x, w, of.bias);
        };
        let epilogue = Epilogue { bias: None, precision: self.numerics.precision };
        let out = packed.multiply_near(
            &self.cores,
            [&x.host(), &near.host(), &known.host()],
            epilogue,
        )?;
        self.upload(x.rows, w.rows, Values::Real(out))
    }

    fn add(&self, x: &Tensor, sum: &Tensor) -> Result<Tensor> {
        let sum = sum.data::<Values>();
        row_wise!(self, x, x.rows, |rows, values| {
            pointwise::add(values, sum, rows.start * x.cols)
        })
    }

    fn scale_rows(&self, x: &Tensor, factors: &[f32]) -> Result<Tensor> {
        row_wise!(self, x, x.rows, |rows, values| {
            pointwise::scale_rows(values, x.cols, &factors[rows])
        })
    }

    fn rms_norm(&self, x: &Tensor, weight: &Tensor, offset: f32, eps: f32) -> Result<Tensor> {
        let weight = weight.host();
        row_wise!(self, x, x.rows, |_, values| pointwise::rms_norm(values, &weight, offset, eps))
    }

    fn gate(&self, x: &Tensor, gate: &Tensor, activation: Activation) -> Result<Tensor> {
        let gate = gate.host();
        row_wise!(self, x, x.rows, |rows, values| {
            pointwise::gate(values, rows_of(&gate, x.cols, &rows), activation)
        })
    }

    fn rope(&self, x: &Tensor, cos_sin: &Tensor, head_dim: usize) -> Result<Tensor> {
        let table = cos_sin.host();
        row_wise!(self, x, x.rows, |rows, values| {
            let angles = rows_of(&table, cos_sin.cols, &rows).chunks_exact(cos_sin.cols);
            for (row, angles) in values.chunks_exact_mut(x.cols).zip(angles) {
                pointwise::rope(row, angles, head_dim);
            }
        })
    }

    fn new_cache(&self, heads: usize, head_dim: usize, capacity: usize) -> KvCache {
        let blocks = attention::KvBlocks::new(heads, head_dim, self.numerics.precision);
        KvCache::new(heads, head_dim, capacity, blocks)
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

    fn attend(&self, inputs: AttentionInputs) -> Result<Tensor> {
        let blocks = inputs.cache.data::<attention::KvBlocks>();
        self.rounded(inputs.q.rows, inputs.q.cols, blocks.attend(&self.cores, inputs))
    }

    fn convolve(&self, x: &Tensor, taps: &Tensor) -> Result<Tensor> {
        let (input, by_tap) = (x.host(), pointwise::by_tap(&taps.host(), taps.cols));
        row_wise!(self, x, x.rows + 1 - taps.cols, |rows, values| {
            pointwise::convolve(values, &input[rows.start * x.cols..], &by_tap)
        })
    }

    fn delta(&self, inputs: &DeltaRuleInputs, state: &Tensor) -> Result<(Tensor, Tensor)> {
        let (out, next) = delta::run(&self.cores, inputs, &state.host());
        let out =
            self.rounded(inputs.qkv.rows, inputs.key_head_of.len() * inputs.value_dim, out)?;
        Ok((out, self.upload(state.rows, state.cols, Values::Real(next))?))
    }

    fn summarize(&self, x: &Tensor, key: SketchKey) -> Result<Vec<Summary>> {
        Ok(summary::of_rows(self.cores.path, x.data(), x.cols, key))
    }
}
