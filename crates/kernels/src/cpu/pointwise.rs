//! Elementwise and row-wise kernels, which work in place. They are always inlined, so that the
//! compiler vectorises them for the caller's instruction set.

use tpgate_numerics::{Values, activation::GELU};

use crate::Activation;

const LANES: usize = 16;

/// Reduces `values` into 16 accumulators, with element `i` going to accumulator `i % 16`. The order
/// of operations is therefore the same for every instruction set.
#[inline(always)]
pub fn lanes(values: &[f32], start: f32, fold: impl Fn(f32, f32) -> f32) -> [f32; LANES] {
    let mut lanes = [start; LANES];
    let (whole, rest) = values.as_chunks::<LANES>();
    for group in whole {
        for (lane, value) in lanes.iter_mut().zip(group) {
            *lane = fold(*lane, *value);
        }
    }
    for (lane, value) in lanes.iter_mut().zip(rest) {
        *lane = fold(*lane, *value);
    }
    lanes
}

#[inline(always)]
pub fn sum_of_squares(values: &[f32]) -> f32 {
    lanes(values, 0.0, |sum, value| sum + value * value).iter().sum()
}

/// Computes `e^x` to about two ulps. The result is 0 if `x` is below -87, and is capped at `e^88`.
/// NaN stays NaN.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    const SHIFTER: f32 = 1.5 * (1 << 23) as f32;
    // ln 2 is split into two terms. The first has so few bits that its product with `power` is
    // exact.
    const LN2: (f32, f32) = (355.0 / 512.0, -2.121_944_4e-4);
    let capped = x.clamp(-87.0, 88.0);
    let shifted = capped.mul_add(std::f32::consts::LOG2_E, SHIFTER);
    let power = shifted - SHIFTER;
    let rest = power.mul_add(-LN2.1, power.mul_add(-LN2.0, capped));
    let mut series = 1.0f32 / 720.0;
    for term in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series.mul_add(rest, term);
    }
    let scale = f32::from_bits((shifted.to_bits() << 23).wrapping_add(127 << 23));
    if x < -87.0 { 0.0 } else { series * scale }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// Near 0 it uses a series, since the difference from 1 would lose digits there.
#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let square = x * x;
    let mut series = 62.0f32 / 2835.0;
    for term in [-17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0] {
        series = series.mul_add(square, term);
    }
    if x.abs() < 0.3 { x * series } else { 1.0 - 2.0 / (1.0 + exp(2.0 * x)) }
}

/// Adds the elements of `sum` from index `start` on.
#[inline(always)]
pub fn add(x: &mut [f32], sum: &Values, start: usize) {
    match sum {
        Values::Real(sum) => {
            for (x, sum) in x.iter_mut().zip(&sum[start..]) {
                *x += sum;
            }
        }
        Values::Fixed(sum) => {
            for (x, &sum) in x.iter_mut().zip(&sum[start..]) {
                *x += Values::to_real(sum);
            }
        }
    }
}

#[inline(always)]
pub fn gate(x: &mut [f32], gate: &[f32], activation: Activation) {
    match activation {
        Activation::Silu => {
            for (x, &gate) in x.iter_mut().zip(gate) {
                *x *= gate * sigmoid(gate);
            }
        }
        Activation::Sigmoid => {
            for (x, &gate) in x.iter_mut().zip(gate) {
                *x *= sigmoid(gate);
            }
        }
        Activation::Gelu => {
            for (x, &gate) in x.iter_mut().zip(gate) {
                *x *= gate * sigmoid(gate * (GELU[0] + GELU[1] * gate * gate));
            }
        }
        Activation::ClampedSwiglu { alpha, limit } => {
            for (x, &gate) in x.iter_mut().zip(gate) {
                let gate = if gate > limit { limit } else { gate };
                *x = (x.clamp(-limit, limit) + 1.0) * (gate * sigmoid(alpha * gate));
            }
        }
    }
}

#[inline(always)]
pub fn scale_rows(x: &mut [f32], cols: usize, factors: &[f32]) {
    for (row, factor) in x.chunks_exact_mut(cols).zip(factors) {
        row.iter_mut().for_each(|value| *value *= factor);
    }
}

#[inline(always)]
pub fn rms_norm(x: &mut [f32], weight: &[f32], offset: f32, eps: f32) {
    for row in x.chunks_exact_mut(weight.len()) {
        let scale = 1.0 / (sum_of_squares(row) / row.len() as f32 + eps).sqrt();
        for (value, weight) in row.iter_mut().zip(weight) {
            *value = *value * scale * (offset + weight);
        }
    }
}

/// Rotates the heads of one token.
#[inline(always)]
pub fn rope(row: &mut [f32], cos_sin: &[f32], head_dim: usize) {
    let (cos, sin) = cos_sin.split_at(cos_sin.len() / 2);
    for head in row.chunks_exact_mut(head_dim) {
        let (first, second) = head.split_at_mut(cos.len());
        for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(cos.iter().zip(sin)) {
            (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
        }
    }
}

/// Rearranges a convolution's weights, which list each channel's taps, to list each tap's channels.
pub fn by_tap(weights: &[f32], taps: usize) -> Vec<Vec<f32>> {
    (0..taps).map(|tap| weights[tap..].iter().step_by(taps).copied().collect()).collect()
}

/// Overwrites `out` with the convolution of `input`, whose first row is the oldest that `out` needs.
#[inline(always)]
pub fn convolve(out: &mut [f32], input: &[f32], by_tap: &[Vec<f32>]) {
    let cols = by_tap[0].len();
    out.fill(0.0);
    for (token, row) in out.chunks_exact_mut(cols).enumerate() {
        for (past, weights) in input[token * cols..].chunks_exact(cols).zip(by_tap) {
            for ((sum, value), weight) in row.iter_mut().zip(past).zip(weights) {
                *sum += value * weight;
            }
        }
        for sum in row {
            *sum *= sigmoid(*sum);
        }
    }
}
