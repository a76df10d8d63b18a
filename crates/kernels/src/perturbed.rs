//! A back end whose every rounding goes one step wrong, in a random direction.
//!
//! Two correct devices sum in different orders, so now and then they round a value to different
//! neighbours. Running a block on these kernels shows how far that can move its result.

use std::sync::Mutex;

use anyhow::Result;
use tpgate_base::sync::lock;
use tpgate_numerics::seeded::SplitMix64;

use crate::{
    Activation, AttentionInputs, DeltaRuleInputs, Kernels, KvCache, Matrix, Tensor, Wrapper,
};

pub struct Perturbed<'a> {
    kernels: &'a dyn Kernels,
    random: Mutex<SplitMix64>,
    /// The relative size of a step, if it is not that of the back end's own precision.
    step: Option<f32>,
    rounds_scores: bool,
}

impl<'a> Perturbed<'a> {
    /// A `step` is for an engine that computes more coarsely than it stores. `rounds_scores` also
    /// perturbs attention's scores, for an engine that rounds them before the softmax.
    pub fn new(k: &'a dyn Kernels, seed: u64, step: Option<f32>, rounds_scores: bool) -> Self {
        Self { kernels: k, random: Mutex::new(SplitMix64(seed)), step, rounds_scores }
    }

    /// Perturbs a tensor, in other directions on each call.
    pub fn apply(&self, x: Tensor) -> Result<Tensor> {
        let key = lock(&self.random).bits();
        let Some(step) = self.step else { return self.kernels.perturb(&x, key as u32) };
        let (mut values, mut signs) = (self.kernels.read(&x)?, SplitMix64(key));
        values.iter_mut().for_each(|value| *value *= 1.0 + step.copysign(signs.centred()));
        self.kernels.tensor(x.rows, x.cols, values)
    }
}

impl Wrapper for Perturbed<'_> {
    fn inner(&self) -> &dyn Kernels {
        self.kernels
    }

    fn linear(&self, x: &Tensor, w: &Matrix, bias: Option<&Tensor>) -> Result<Tensor> {
        self.apply(self.kernels.linear(x, w, bias)?)
    }

    fn add(&self, x: &Tensor, sum: &Tensor) -> Result<Tensor> {
        self.apply(self.kernels.add(x, sum)?)
    }

    fn scale_rows(&self, x: &Tensor, factors: &[f32]) -> Result<Tensor> {
        self.apply(self.kernels.scale_rows(x, factors)?)
    }

    fn rms_norm(&self, x: &Tensor, weight: &Tensor, offset: f32, eps: f32) -> Result<Tensor> {
        self.apply(self.kernels.rms_norm(x, weight, offset, eps)?)
    }

    fn gate(&self, x: &Tensor, gate: &Tensor, activation: Activation) -> Result<Tensor> {
        self.apply(self.kernels.gate(x, gate, activation)?)
    }

    fn rope(&self, x: &Tensor, cos_sin: &Tensor, head_dim: usize) -> Result<Tensor> {
        self.apply(self.kernels.rope(x, cos_sin, head_dim)?)
    }

    fn store(&self, cache: &mut KvCache, start: usize, k: &Tensor, v: &Tensor) -> Result<()> {
        if !self.rounds_scores {
            return self.kernels.store(cache, start, k, v);
        }
        // Moving all of a key's elements by a step in one sense moves each of its scores by a step.
        let step = self.step.unwrap_or(self.kernels.numerics().precision.perturbation().0);
        let mut random = lock(&self.random);
        let factors = Vec::from_iter((0..k.rows).map(|_| 1.0 + step.copysign(random.centred())));
        self.kernels.store(cache, start, &self.kernels.scale_rows(k, &factors)?, v)
    }

    fn attend(&self, inputs: AttentionInputs) -> Result<Tensor> {
        self.apply(self.kernels.attend(inputs)?)
    }

    fn convolve(&self, x: &Tensor, taps: &Tensor) -> Result<Tensor> {
        self.apply(self.kernels.convolve(x, taps)?)
    }

    fn delta(&self, inputs: &DeltaRuleInputs, state: &Tensor) -> Result<(Tensor, Tensor)> {
        let (output, next) = self.kernels.delta(inputs, state)?;
        Ok((self.apply(output)?, next))
    }
}
