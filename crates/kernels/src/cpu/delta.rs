//! The gated delta rule, which is DeltaNet's recurrence.
//!
//! The columns of the state are independent of each other. So the state is split into strips of
//! columns that fit the L1 cache, and each strip is run through all of a chunk's tokens before the
//! next.

use super::{
    Cores, Path,
    pointwise::{exp, sigmoid, sum_of_squares},
};
use crate::DeltaRuleInputs;

pub const STRIP: usize = 32;
pub type Strip = [f32; STRIP];

/// One token's inputs for one head.
struct Step<'a> {
    query: Vec<f32>,
    key: Vec<f32>,
    value: &'a [f32],
    decay: f32,
    beta: f32,
}

pub fn run(cores: &Cores, inputs: &DeltaRuleInputs, state: &[f32]) -> (Vec<f32>, Vec<f32>) {
    let (dv, cells) = (inputs.value_dim, inputs.key_dim * inputs.value_dim);
    let heads = cores.map(inputs.key_head_of.len(), |head| {
        cores.path.run(
            #[inline(always)]
            || one_head(cores.path, inputs, head, &state[head * cells..][..cells]),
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
fn l2_normalize(values: &[f32], length: f32) -> Vec<f32> {
    let scale = length / (sum_of_squares(values) + 1e-6).sqrt();
    let mut scaled = values.to_vec();
    scaled.iter_mut().for_each(|value| *value *= scale);
    scaled
}

#[inline(always)]
fn one_head(
    path: Path,
    inputs: &DeltaRuleInputs,
    head: usize,
    state: &[f32],
) -> (Vec<f32>, Vec<f32>) {
    let (dk, dv, keys) = (inputs.key_dim, inputs.value_dim, inputs.key_heads());
    let (qkv, a, b) = (inputs.qkv.host(), inputs.a.host(), inputs.b.host());
    let (decay_scale, bias) = (exp(inputs.a_log.host()[head]), inputs.dt_bias.host()[head]);
    let mut steps = Vec::with_capacity(inputs.qkv.rows);
    for (token, row) in qkv.chunks_exact(inputs.qkv.cols).enumerate() {
        let (key, at) = (inputs.key_head_of[head], token * inputs.key_head_of.len() + head);
        let rate = a[at] + bias;
        let softplus = if rate > 20.0 { rate } else { f64::from(exp(rate)).ln_1p() as f32 };
        steps.push(Step {
            query: l2_normalize(&row[key * dk..][..dk], 1.0 / (dk as f32).sqrt()),
            key: l2_normalize(&row[(keys + key) * dk..][..dk], 1.0),
            value: &row[2 * keys * dk + head * dv..][..dv],
            decay: exp(-decay_scale * softplus),
            beta: sigmoid(b[at]),
        });
    }
    let (mut out, mut next) = (vec![0.0; steps.len() * dv], vec![0.0; dk * dv]);
    let mut strip = vec![[0.0f32; STRIP]; dk];
    for first in (0..dv).step_by(STRIP) {
        let width = STRIP.min(dv - first);
        for (to, from) in strip.iter_mut().zip(state.chunks_exact(dv)) {
            to[..width].copy_from_slice(&from[first..][..width]);
        }
        // An update that leaves the state unchanged gives the product of the state and the first
        // token's key, which the loop needs to start.
        let key = &steps[0].key;
        let mut update =
            StripUpdate { decay: 1.0, change: [0.0; STRIP], key, query: key, next_key: key };
        let [_, mut recalled] = update.run(path, &mut strip);
        for (token, (step, out)) in steps.iter().zip(out.chunks_exact_mut(dv)).enumerate() {
            let Step { query, key, decay, .. } = step;
            let next_key = &steps.get(token + 1).unwrap_or(step).key;
            update = StripUpdate { decay: *decay, key, query, next_key, ..update };
            for ((change, value), recalled) in
                update.change.iter_mut().zip(&step.value[first..]).zip(recalled)
            {
                *change = (value - recalled * step.decay) * step.beta;
            }
            let read;
            [read, recalled] = update.run(path, &mut strip);
            out[first..][..width].copy_from_slice(&read[..width]);
        }
        for (to, from) in next.chunks_exact_mut(dv).zip(&strip) {
            to[first..][..width].copy_from_slice(&from[..width]);
        }
    }
    (out, next)
}

/// One token's update of a strip of the state. While it passes over the strip, it also multiplies
/// the new state by this token's query (`read`) and by the next token's key (`recalled`).
pub struct StripUpdate<'a> {
    pub decay: f32,
    pub change: Strip,
    pub key: &'a [f32],
    pub query: &'a [f32],
    pub next_key: &'a [f32],
}

impl StripUpdate<'_> {
    #[inline(always)]
    fn run(&self, path: Path, strip: &mut [Strip]) -> [Strip; 2] {
        #[cfg(target_arch = "x86_64")]
        if path.0 == super::InstructionSet::Avx2 {
            // SAFETY: a `Path` only exists for features that this processor has.
            return unsafe { super::avx2::delta(self, strip) };
        }
        #[cfg(target_arch = "x86_64")]
        if path != Path::PORTABLE {
            // SAFETY: as above.
            return unsafe { super::avx512::delta(self, strip) };
        }
        let _ = path;
        let [mut read, mut recalled] = [[0.0; STRIP]; 2];
        for (at, row) in strip.iter_mut().enumerate() {
            for (lane, cell) in row.iter_mut().enumerate() {
                *cell = self.key[at].mul_add(self.change[lane], *cell * self.decay);
                read[lane] = cell.mul_add(self.query[at], read[lane]);
                recalled[lane] = cell.mul_add(self.next_key[at], recalled[lane]);
            }
        }
        [read, recalled]
    }
}
