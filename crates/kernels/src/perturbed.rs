//! A back end whose every rounding goes one step wrong, in a random direction.
//!
//! Two correct devices sum in different orders, so now and then they round a value to different
//! neighbours. Running a block on these kernels shows how far that can move its result.

use std::{f32::consts::SQRT_2, sync::Mutex};

use anyhow::Result;
use tpgate_base::sync::lock;
use tpgate_numerics::{seeded::SplitMix64, weight::column_key};

use crate::{
    Activation, AttentionInputs, DeltaRuleInputs, Kernels, KvCache, Matrix, Quantizer, Tensor,
    Wrapper, cpu::Path,
};

pub struct Perturbed<'a> {
    kernels: &'a dyn Kernels,
    random: Mutex<SplitMix64>,
    /// The relative size of a step, if it is not that of the back end's own precision.
    step: Option<f32>,
    rounds_scores: bool,
    grid: Option<Grid>,
    /// With a key, each step's direction follows from that and from the value alone.
    key: Option<u32>,
}

/// Values that are a step apart, to which some tokens' results are rounded. Equal results then get
/// equal errors, as they do in a real engine, and others get unrelated ones.
#[derive(Clone, Copy)]
pub struct Grid {
    /// It is relative to the value.
    pub step: f32,
    /// Where the values lie, as a share of a step.
    pub offset: f32,
    /// How many leading tokens are rounded, and how many tokens there are.
    pub tokens: [usize; 2],
}

impl Grid {
    fn round(self, k: &dyn Kernels, x: &Tensor) -> Result<Tensor> {
        let (Self { step, offset, tokens: [leading, all] }, mut values) = (self, k.read(x)?);
        // A norm may be given a row for each head, and an expert has only some tokens' rows.
        let count = x.cols * leading * (x.rows / all).max(1);
        for value in values.iter_mut().take(count).filter(|it| it.is_normal()) {
            let place = f64::from(value.abs()).ln() / f64::from(step) + f64::from(offset);
            *value *= 1.0 + step * (place.round() - place) as f32;
        }
        k.tensor(x.rows, x.cols, values)
    }
}

impl<'a> Perturbed<'a> {
    /// A `step` is for an engine that computes more coarsely than it stores. `rounds_scores` also
    /// perturbs attention's scores, for an engine that rounds them before the softmax.
    pub fn new(k: &'a dyn Kernels, seed: u64, step: Option<f32>, rounds_scores: bool) -> Self {
        Self {
            kernels: k,
            random: Mutex::new(SplitMix64(seed)),
            step,
            rounds_scores,
            grid: None,
            key: None,
        }
    }

    /// A row's steps are the same whatever other rows are computed with it, and whatever was computed
    /// before. The kernels must compute in fp32.
    pub fn by_value(k: &'a dyn Kernels, seed: u64, step: f32) -> Self {
        Self { key: Some(SplitMix64(seed).bits() as u32), ..Self::new(k, seed, Some(step), false) }
    }

    /// The kernels must compute in fp32.
    pub fn on_grid(k: &'a dyn Kernels, grid: Grid) -> Self {
        Self { grid: Some(grid), ..Self::new(k, 0, None, false) }
    }

    /// Perturbs a tensor.
    pub fn apply(&self, x: Tensor) -> Result<Tensor> {
        if let Some(grid) = self.grid {
            return grid.round(self.kernels, &x);
        }
        if let Some((key, step)) = self.key.zip(self.step) {
            let (rows, cols, mut values) = (x.rows, x.cols, self.kernels.take(x)?);
            Path::detect().run(
                #[inline(always)]
                || {
                    for value in &mut values {
                        let sign = column_key((value.to_bits() ^ key) as usize) & 1 << 31;
                        *value *= 1.0 + f32::from_bits(step.to_bits() | sign);
                    }
                },
            );
            return self.kernels.tensor(rows, cols, values);
        }
        let key = lock(&self.random).bits();
        let Some(step) = self.step else { return self.kernels.perturb(&x, key as u32) };
        let (mut values, mut signs) = (self.kernels.read(&x)?, SplitMix64(key));
        for run in values.chunks_mut(32) {
            let bits = signs.bits() as u32;
            for (at, value) in run.iter_mut().enumerate() {
                *value *= 1.0 + if bits >> at & 1 == 0 { step } else { -step };
            }
        }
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
        let normed = self.kernels.rms_norm(x, weight, offset, eps)?;
        match self.grid {
            // Many engines round both before the norm's weight and after it.
            Some(grid) => Grid { step: grid.step * SQRT_2, ..grid }.round(self.kernels, &normed),
            None => self.apply(normed),
        }
    }

    fn gate(&self, x: &Tensor, gate: &Tensor, activation: Activation) -> Result<Tensor> {
        self.apply(self.kernels.gate(x, gate, activation)?)
    }

    fn rope(&self, x: &Tensor, cos_sin: &Tensor, head_dim: usize) -> Result<Tensor> {
        self.apply(self.kernels.rope(x, cos_sin, head_dim)?)
    }

    /// A value that is a rounding away from the middle of two coarse steps may go to either.
    fn quantize(&self, x: &Tensor, quantizer: Quantizer) -> Result<Tensor> {
        self.kernels.quantize(&self.apply(x.clone())?, quantizer)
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

#[cfg(test)]
mod tests {
    use tpgate_numerics::precision::Numerics;

    use super::*;
    use crate::plain::Plain;

    #[test]
    fn steps_by_value_go_either_way_and_do_not_depend_on_the_other_rows() {
        let k: &dyn Kernels = &Plain(Numerics { precision: Default::default(), exact: false });
        let values = Vec::from_iter((1..=1000).map(|it| it as f32));
        let moved = |seed, values: &[f32]| {
            let x = k.tensor(values.len() / 10, 10, values.to_vec()).unwrap();
            k.read(&Perturbed::by_value(k, seed, 0.25).apply(x).unwrap()).unwrap()
        };
        let (all, other) = (moved(0, &values), moved(1, &values));
        assert_eq!(all[500..], moved(0, &values[500..]));
        assert!(all.iter().zip(&values).all(|(it, own)| [0.75, 1.25].contains(&(it / own))));
        for than in [&values, &other] {
            let larger = all.iter().zip(than).filter(|(it, than)| it >= than).count();
            let expected = if than == &values { 500 } else { 750 };
            assert!(larger.abs_diff(expected) < 60, "{larger}");
        }
    }

    #[test]
    fn a_grid_gives_nearly_equal_values_of_the_leading_tokens_the_same_error() {
        let k: &dyn Kernels = &Plain(Numerics { precision: Default::default(), exact: false });
        let errors = |offset: f32| {
            let values = [3.0, -3.00001, 7.0, 0.0, 3.0, 3.0, 3.0, 3.0];
            let on_grid = Perturbed::on_grid(k, Grid { step: 0.01, offset, tokens: [1, 2] });
            let rounded = on_grid.apply(k.tensor(4, 2, values.to_vec()).unwrap()).unwrap();
            let rounded = k.read(&rounded).unwrap();
            assert_eq!(rounded[3..], values[3..]);
            [0, 1, 2].map(|at| rounded[at] / values[at] - 1.0)
        };
        let all = Vec::from_iter((0..100).map(|at| errors(at as f32 / 100.0)));
        let mean = |of: fn(&[f32; 3]) -> f32| all.iter().map(of).sum::<f32>() / 100.0;
        assert!((mean(|it| it[0] * it[0]).sqrt() - 0.01 / 12f32.sqrt()).abs() < 1e-4);
        assert!(mean(|it| (it[0] - it[1]).abs()) < 2e-4 && mean(|it| (it[0] - it[2]).abs()) > 2e-3);
    }
}
