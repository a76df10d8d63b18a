//! Compares a back end with the plain kernels, by running every kernel on awkward shapes.

use anyhow::Result;
use tpgate_base::ids::Expert;
use tpgate_numerics::{
    Sampling, SketchKey, precision::Precision, routing::Route, seeded::SplitMix64, weight::Weight,
};

use super::{Activation, DeltaRuleInputs, ExpertWeights, Kernels, Matrix, Tensor, plain::Plain};
use crate::{AttentionInputs, ExpertInput, ExpertOutput, Operands, Softmax};

pub struct Comparison {
    pub kernel: String,
    /// The relative L2 distance from the plain kernel's result.
    pub error: f64,
    pub bound: f64,
}

impl Comparison {
    pub fn passed(&self) -> bool {
        self.error <= self.bound
    }
}

/// The bound on a kernel's relative error. It allows for a different order of summation, which makes a
/// few results round to the neighbouring value.
pub(super) fn rounding_bound(precision: Precision) -> f64 {
    match precision {
        Precision::Fp32 => 2e-6,
        Precision::Fp16 => 1e-4,
        Precision::Bf16 => 6e-4,
    }
}

pub(super) fn relative_error(values: &[f64], wanted: &[f64]) -> f64 {
    let squared_error: f64 = values.iter().zip(wanted).map(|(a, b)| (a - b).powi(2)).sum();
    let squared_norm: f64 = wanted.iter().map(|value| value.powi(2)).sum();
    if values.len() == wanted.len() { (squared_error / squared_norm).sqrt() } else { f64::INFINITY }
}

pub fn compare(kernels: &dyn Kernels) -> Result<Vec<Comparison>> {
    let rounding = rounding_bound(kernels.numerics().precision);
    let plain_outputs = run_every_kernel(&Plain(kernels.numerics()))?;
    let compare = |(ours, plain): (KernelOutput, KernelOutput)| Comparison {
        kernel: ours.kernel,
        error: relative_error(&ours.values, &plain.values),
        bound: if ours.must_be_equal { 0.0 } else { rounding },
    };
    Ok(run_every_kernel(kernels)?.into_iter().zip(plain_outputs).map(compare).collect())
}

#[derive(PartialEq)]
pub(super) struct KernelOutput {
    kernel: String,
    values: Vec<f64>,
    /// Whether the values must match exactly, as they must for copies, digests and sampled tokens.
    must_be_equal: bool,
}

/// Makes seeded inputs for a back end, and collects its outputs.
pub(super) struct Harness<'a> {
    k: &'a dyn Kernels,
    random: SplitMix64,
    outputs: Vec<KernelOutput>,
}

pub(super) fn run_every_kernel(k: &dyn Kernels) -> Result<Vec<KernelOutput>> {
    let mut harness = Harness::new(k, 7);
    for shape in [(1, 77, 45), (2, 33, 130), (9, 16, 8), (23, 50, 201), (70, 130, 64)] {
        harness.products(shape)?;
    }
    harness.pointwise()?;
    harness.attention(24, &[1, 7, 255, 1, 10], 1.0, Softmax::default())?;
    // These inputs give attention scores far beyond the largest fp16 value.
    harness.attention(160, &[5, 1], 300.0, Softmax::default())?;
    // Heads of 128 are the usual size, and those of 20 are too odd for a GPU's tensor cores.
    harness.attention(128, &[70, 1], 1.0, Softmax::default())?;
    harness.attention(20, &[19, 1], 1.0, Softmax::default())?;
    let sinks = harness.tensor(1, 3)?;
    // One window is shorter than a tile of queries, and the other leaves a whole block of keys behind.
    harness.attention(
        20,
        &[19, 1],
        1.0,
        Softmax { window: Some(3), cap: Some(1.5), sinks: None },
    )?;
    let softmax = Softmax { window: Some(21), cap: None, sinks: Some(&sinks) };
    harness.attention(16, &[2, 285, 1], 1.0, softmax)?;
    harness.causality()?;
    harness.recurrence()?;
    harness.sampling()?;
    harness.experts()?;
    Ok(harness.outputs)
}

impl<'a> Harness<'a> {
    pub fn new(k: &'a dyn Kernels, seed: u64) -> Self {
        Self { k, random: SplitMix64(seed), outputs: Vec::new() }
    }

    pub fn values(&mut self, count: usize, scale: f32) -> Vec<f32> {
        let mut values: Vec<f32> = (0..count).map(|_| self.random.centred() * scale).collect();
        self.k.numerics().precision.round_all(&mut values);
        values
    }

    pub fn tensor(&mut self, rows: usize, cols: usize) -> Result<Tensor> {
        self.k.tensor(rows, cols, self.values(rows * cols, 1.0))
    }

    fn matrix(&mut self, rows: usize, cols: usize, stored: Precision) -> Result<Matrix> {
        self.k.load(Weight::from_f32(rows, cols, stored, &self.values(rows * cols, 0.1)))
    }

    fn record(
        &mut self,
        kernel: &str,
        must_be_equal: bool,
        values: impl IntoIterator<Item = impl Into<f64>>,
    ) {
        let values = values.into_iter().map(Into::into).collect();
        self.outputs.push(KernelOutput { kernel: kernel.to_owned(), values, must_be_equal });
    }

    fn record_tensor(&mut self, kernel: &str, must_be_equal: bool, x: &Tensor) -> Result<()> {
        self.record(&format!("{kernel} {}x{}", x.rows, x.cols), must_be_equal, self.k.read(x)?);
        Ok(())
    }

    fn products(&mut self, (tokens, rows, cols): (usize, usize, usize)) -> Result<()> {
        let k = self.k;
        let stored: &[Precision] = match k.numerics().precision {
            Precision::Fp32 => &[Precision::Fp32, Precision::Fp16, Precision::Bf16],
            precision => &[precision],
        };
        for &stored in stored {
            let w = self.matrix(rows, cols, stored)?;
            let (x, bias) = (self.tensor(tokens, cols)?, self.tensor(1, rows)?);
            self.record("row_digests", true, k.row_digests(&w)?);
            self.record_tensor("rows", true, &k.rows(&w, &[Some(rows - 1), None, Some(0)])?)?;
            self.record_tensor("linear", false, &k.linear(&x, &w, Some(&bias))?)?;
            // Without a bias, cuBLAS itself rounds the result to 16 bits.
            self.record_tensor("linear, no bias", false, &k.linear(&x, &w, None)?)?;
            self.record_tensor("logits", false, &k.logits(&x, &w)?)?;
            let (partial, residual) = (
                k.partial(Operands { x: &x, w: &w, bias: Some(&bias) }, 16)?,
                self.tensor(tokens, rows)?,
            );
            self.record_tensor("partial", false, &partial)?;
            self.record_tensor("add", false, &k.add(&residual, &partial)?)?;
        }
        Ok(())
    }

    fn pointwise(&mut self) -> Result<()> {
        let k = self.k;
        let (x, y, weight) = (self.tensor(11, 300)?, self.tensor(11, 300)?, self.tensor(1, 300)?);
        self.record_tensor("view", true, &k.view(&x, 2..5, -3, 310)?)?;
        self.record_tensor("view", true, &k.view(&x, 0..11, 7, 9)?)?;
        self.record_tensor("stack", true, &k.stack(&[x.clone(), weight.clone(), y.clone()])?)?;
        self.record_tensor("rms_norm", false, &k.rms_norm(&x, &weight, 1.0, 0.01)?)?;
        self.record_tensor("silu", false, &k.gate(&x, &y, Activation::Silu)?)?;
        self.record_tensor("sigmoid", false, &k.gate(&x, &y, Activation::Sigmoid)?)?;
        self.record_tensor("gelu", false, &k.gate(&x, &y, Activation::Gelu)?)?;
        let clamped = Activation::ClampedSwiglu { alpha: 1.7, limit: 0.8 };
        self.record_tensor("clamped swiglu", false, &k.gate(&x, &y, clamped)?)?;
        self.record_tensor("gather_cols", true, &k.gather_cols(&x, &[Some(299), None, Some(0)])?)?;
        let (cos_sin, taps) = (self.tensor(11, 14)?, self.tensor(300, 4)?);
        self.record_tensor("rope", false, &k.rope(&x, &cos_sin, 20)?)?;
        self.record_tensor("convolve", false, &k.convolve(&x, &taps)?)?;
        let fixed = (0..90).map(|_| self.random.bits() as i64 >> 30).collect();
        self.record_tensor("perturb", true, &k.perturb(&x, u32::MAX - 99)?)?;
        let wide = self.tensor(2, 9001)?;
        let tensors = [x, wide, k.upload(2, 45, super::Values::Fixed(fixed))?];
        let keys = [SketchKey::Fixed, SketchKey::Keyed(u32::MAX - 3)];
        for (x, key) in tensors.iter().flat_map(|x| keys.map(|key| (x, key))) {
            let summaries = k.summarize(x, key)?;
            self.record("sketch", false, summaries.iter().flat_map(|row| row.sketch));
            self.record("norm", false, summaries.iter().map(|row| row.norm));
            let halves =
                summaries.iter().flat_map(|row| [row.digest as u32, (row.digest >> 32) as u32]);
            self.record("digest", true, halves);
        }
        Ok(())
    }

    fn attention(
        &mut self,
        dim: usize,
        chunks: &[usize],
        scale: f32,
        softmax: Softmax,
    ) -> Result<()> {
        let (k, kv_head_of) = (self.k, [0, 1, 1]);
        let (mut cache, mut start, mut outputs) = (k.new_cache(2, dim, 300), 0, Vec::new());
        for &tokens in chunks {
            let q = k.tensor(tokens, 3 * dim, self.values(tokens * 3 * dim, scale))?;
            let keys = k.tensor(tokens, 2 * dim, self.values(tokens * 2 * dim, scale))?;
            k.store(&mut cache, start, &keys, &self.tensor(tokens, 2 * dim)?)?;
            let inputs =
                AttentionInputs { q: &q, cache: &cache, start, kv_head_of: &kv_head_of, softmax };
            outputs.push(k.attend(inputs)?);
            start += tokens;
        }
        self.record_tensor("read_cache", true, &k.stack(&k.read_cache(&cache, start - 1)?)?)?;
        self.record_tensor("attend", false, &k.stack(&outputs)?)
    }

    /// A NaN must not reach earlier tokens, or a fault would be blamed on the wrong one.
    fn causality(&mut self) -> Result<()> {
        let (k, mut cache) = (self.k, self.k.new_cache(1, 8, 4));
        let x = k.tensor(4, 8, [[1.0; 8], [2.0; 8], [3.0; 8], [f32::NAN; 8]].concat())?;
        let values = k.tensor(4, 8, [[1.0; 8], [2.0; 8], [f32::NAN; 8], [3.0; 8]].concat())?;
        k.store(&mut cache, 0, &x, &values)?;
        let out = k.read(&k.attend(AttentionInputs::plain(&x, &cache, 0, &[0]))?)?;
        self.record("attend past a NaN", true, out.iter().map(|value| u8::from(value.is_nan())));
        Ok(())
    }

    fn recurrence(&mut self) -> Result<()> {
        let (key_dim, value_dim) = (12, 37);
        let inputs = DeltaRuleInputs {
            qkv: &self.tensor(9, 4 * key_dim + 3 * value_dim)?,
            a: &self.tensor(9, 3)?,
            b: &self.tensor(9, 3)?,
            a_log: &self.tensor(1, 3)?,
            dt_bias: &self.tensor(1, 3)?,
            key_head_of: &[0, 0, 1],
            key_dim,
            value_dim,
        };
        let (out, state) = self.k.delta(&inputs, &self.tensor(3 * key_dim, value_dim)?)?;
        self.record_tensor("delta", false, &out)?;
        self.record_tensor("delta state", false, &state)
    }

    fn experts(&mut self) -> Result<()> {
        let (k, x) = (self.k, self.tensor(40, 70)?);
        self.record_tensor("gather_rows", true, &k.gather_rows(&x, &[39, 0, 39, 7])?)?;
        let factors = Vec::from_iter((0..40).map(|row| row as f32 / 7.0));
        self.record_tensor("scale_rows", true, &k.scale_rows(&x, &factors)?)?;
        let mut matrix = |rows, cols| self.matrix(rows, cols, k.numerics().precision);
        let (gate, up, down) = (matrix(35, 70)?, matrix(35, 70)?, matrix(70, 35)?);
        let bias = Some(matrix(70, 1)?);
        self.record_tensor("router_logits", false, &k.router_logits(&x, &gate)?)?;
        let (gate, up) = ((gate, Some(self.tensor(1, 35)?)), (up, None));
        let weights = ExpertWeights {
            input: ExpertInput { gate, up, activation: Activation::Silu, quantizer: None },
            down: ExpertOutput { weight: down, bias, block: 16, quantizer: None },
        };
        // Some tokens go to one expert twice, and some to an expert that the rank does not have.
        let route = |position: usize| {
            let experts =
                [position % 3, position % 4].map(|it| (Expert::Routed(it), 0.1 + it as f32));
            Route { position, experts: experts.into() }
        };
        let held = |expert| Ok((expert != Expert::Routed(3)).then(|| weights.clone()));
        let partial = k.fused_experts(&x, &Vec::from_iter((0..40).map(route)), &held)?;
        self.record_tensor("fused_experts", false, &partial)
    }

    fn sampling(&mut self) -> Result<()> {
        let negative = self.values(1009, 2.0).iter().map(|logit| logit - 8.0).collect();
        let logits = self.k.tensor(1, 1009, negative)?;
        let mut picks = vec![self.k.sample(&logits, None, 0.0)?.0];
        for (top_k, top_p, min_p) in [(0, 1.0, 0.0), (5, 1.0, 0.0), (50, 0.6, 0.0), (0, 0.9, 0.5)] {
            let sampling = Sampling { temperature: 0.7, top_k, top_p, min_p };
            for draw in [0.0, 0.31, 0.77, 0.999] {
                picks.push(self.k.sample(&logits, Some(&sampling), draw)?.0);
            }
        }
        self.record("sample", true, picks);
        Ok(())
    }
}
