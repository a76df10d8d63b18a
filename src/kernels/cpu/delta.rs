//! The gated delta rule, a strip of the state at a time.
//!
//! Columns of the state do not interact, so a strip that fits the first-level cache is carried
//! through the whole chunk before the next is touched.

use super::{
    Cores,
    pointwise::{exp, sigmoid, sum_of_squares},
};
use crate::kernels::Delta;

const STRIP: usize = 32;

/// What one token asks of one head.
struct Step<'a> {
    query: Vec<f32>,
    key: Vec<f32>,
    value: &'a [f32],
    decay: f32,
    strength: f32,
}

pub fn run(cores: &Cores, inputs: &Delta, state: &[f32]) -> (Vec<f32>, Vec<f32>) {
    let (dv, cells) = (inputs.value_dim, inputs.key_dim * inputs.value_dim);
    let heads = cores.map(inputs.key_of.len(), |head| {
        cores.path.run(
            #[inline(always)]
            || one_head(inputs, head, &state[head * cells..][..cells]),
        )
    });
    let mut out = Vec::with_capacity(inputs.qkv.rows * heads.len() * dv);
    for token in 0..inputs.qkv.rows {
        heads.iter().for_each(|(rows, _)| out.extend_from_slice(&rows[token * dv..][..dv]));
    }
    let mut next = Vec::with_capacity(state.len());
    heads.iter().for_each(|(_, state)| next.extend_from_slice(state));
    (out, next)
}

#[inline(always)]
fn unit(values: &[f32], length: f32) -> Vec<f32> {
    let scale = length / (sum_of_squares(values) + 1e-6).sqrt();
    values.iter().map(|value| value * scale).collect()
}

#[inline(always)]
fn one_head(inputs: &Delta, head: usize, state: &[f32]) -> (Vec<f32>, Vec<f32>) {
    let (dk, dv, keys) = (inputs.key_dim, inputs.value_dim, inputs.key_heads());
    let (qkv, a, b) = (inputs.qkv.host(), inputs.a.host(), inputs.b.host());
    let (speed, bias) = (exp(inputs.a_log.host()[head]), inputs.dt_bias.host()[head]);
    let mut steps = Vec::with_capacity(inputs.qkv.rows);
    for (token, row) in qkv.chunks_exact(inputs.qkv.cols).enumerate() {
        let (key, at) = (inputs.key_of[head], token * inputs.key_of.len() + head);
        let rate = a[at] + bias;
        steps.push(Step {
            query: unit(&row[key * dk..][..dk], 1.0 / (dk as f32).sqrt()),
            key: unit(&row[(keys + key) * dk..][..dk], 1.0),
            value: &row[2 * keys * dk + head * dv..][..dv],
            decay: exp(-speed * if rate > 20.0 { rate } else { exp(rate).ln_1p() }),
            strength: sigmoid(b[at]),
        });
    }
    let (mut out, mut next) = (vec![0.0; steps.len() * dv], vec![0.0; dk * dv]);
    let mut strip = vec![[0.0f32; STRIP]; dk];
    for first in (0..dv).step_by(STRIP) {
        let width = STRIP.min(dv - first);
        for (to, from) in strip.iter_mut().zip(state.chunks_exact(dv)) {
            to[..width].copy_from_slice(&from[first..][..width]);
        }
        for (step, out) in steps.iter().zip(out.chunks_exact_mut(dv)) {
            let mut value = [0.0; STRIP];
            value[..width].copy_from_slice(&step.value[first..][..width]);
            out[first..][..width].copy_from_slice(&advance(&mut strip, step, value)[..width]);
        }
        for (to, from) in next.chunks_exact_mut(dv).zip(&strip) {
            to[first..][..width].copy_from_slice(&from[..width]);
        }
    }
    (out, next)
}

#[inline(always)]
fn advance(strip: &mut [[f32; STRIP]], step: &Step, value: [f32; STRIP]) -> [f32; STRIP] {
    let mut change = [0.0f32; STRIP];
    for (row, key) in strip.iter().zip(&step.key) {
        for (recalled, cell) in change.iter_mut().zip(row) {
            *recalled = cell.mul_add(*key, *recalled);
        }
    }
    for (change, value) in change.iter_mut().zip(value) {
        *change = (value - *change * step.decay) * step.strength;
    }
    let mut read = [0.0f32; STRIP];
    for ((row, &key), &query) in strip.iter_mut().zip(&step.key).zip(&step.query) {
        let mut cells = *row;
        for lane in 0..STRIP {
            cells[lane] = key.mul_add(change[lane], cells[lane] * step.decay);
            read[lane] = cells[lane].mul_add(query, read[lane]);
        }
        *row = cells;
    }
    read
}
