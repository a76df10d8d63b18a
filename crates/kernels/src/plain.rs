//! The plain kernels. Each follows its formula directly and sums in f64, with no tiling.
//!
//! The fast back ends are tested against them, and they can serve as the parity reference.

use std::{borrow::Cow, f64::consts::FRAC_2_PI, ops::Range};

use anyhow::Result;
use tpgate_base::ids::TokenId;
use tpgate_numerics::{Sampling, SketchKey, Summary, Values, precision::Numerics, weight::Weight};

use super::{Activation, DeltaRuleInputs, Kernels, KvCache, Matrix, Tensor};
use crate::{AttentionInputs, Operands};

pub struct Plain(pub Numerics);

/// The KV cache: the keys and the values, each with one row for each position.
type KvRows = (Vec<f32>, Vec<f32>);

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(a, b)| f64::from(*a) * f64::from(*b)).sum()
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn fill(rows: usize, cols: usize, element: impl Fn(usize, usize) -> f64) -> Vec<f32> {
    (0..rows * cols).map(|at| element(at / cols, at % cols) as f32).collect()
}

fn product(x: &Tensor, w: &Matrix, cols: Range<usize>, bias: Option<&Tensor>) -> Vec<f32> {
    let (input, bias) = (x.host(), bias.map(Tensor::host));
    let mut out = vec![0.0; x.rows * w.rows];
    for n in 0..w.rows {
        let (row, bias) = (w.data::<Weight>().row(n), bias.as_ref().map_or(0.0, |bias| bias[n]));
        for m in 0..x.rows {
            let sum = dot(&input[m * x.cols..][cols.clone()], &row[cols.clone()]);
            out[m * w.rows + n] = (sum + f64::from(bias)) as f32;
        }
    }
    tpgate_base::progress::tick();
    out
}

impl Plain {
    fn rounded(&self, rows: usize, cols: usize, mut values: Vec<f32>) -> Result<Tensor> {
        self.0.precision.round_all(&mut values);
        self.upload(rows, cols, Values::Real(values))
    }

    fn elementwise(&self, like: &Tensor, element: impl Fn(usize, usize) -> f64) -> Result<Tensor> {
        self.rounded(like.rows, like.cols, fill(like.rows, like.cols, element))
    }
}

impl Kernels for Plain {
    super::host_methods!();

    fn numerics(&self) -> Numerics {
        self.0
    }

    fn load(&self, weight: Weight) -> Result<Matrix> {
        Ok(Matrix::new(weight.rows, weight.cols, weight))
    }

    fn row_digests(&self, matrix: &Matrix) -> Result<Vec<u32>> {
        Ok(matrix.data::<Weight>().row_digests())
    }

    fn rows(&self, matrix: &Matrix, rows: &[Option<usize>]) -> Result<Tensor> {
        let row = |row: &Option<usize>| match row {
            Some(row) => matrix.data::<Weight>().row(*row),
            None => vec![0.0; matrix.cols],
        };
        self.upload(rows.len(), matrix.cols, Values::Real(rows.iter().flat_map(row).collect()))
    }

    fn linear(&self, x: &Tensor, w: &Matrix, bias: Option<&Tensor>) -> Result<Tensor> {
        self.rounded(x.rows, w.rows, product(x, w, 0..w.cols, bias))
    }

    fn logits(&self, x: &Tensor, w: &Matrix) -> Result<Tensor> {
        self.upload(x.rows, w.rows, Values::Real(product(x, w, 0..w.cols, None)))
    }

    fn partial(&self, of: Operands, block: usize) -> Result<Tensor> {
        let Operands { x, w, bias } = of;
        if !self.0.exact {
            return self.upload(x.rows, w.rows, Values::Real(product(x, w, 0..w.cols, bias)));
        }
        let mut totals = vec![0; x.rows * w.rows];
        Values::accumulate(&mut totals, &product(x, w, 0..0, bias))?;
        for start in (0..w.cols).step_by(block) {
            let cols = start..w.cols.min(start + block);
            Values::accumulate(&mut totals, &product(x, w, cols, None))?;
        }
        self.upload(x.rows, w.rows, Values::Fixed(totals))
    }

    fn add(&self, x: &Tensor, sum: &Tensor) -> Result<Tensor> {
        let (a, b) = (x.host(), sum.host());
        self.elementwise(x, |r, c| f64::from(a[r * x.cols + c] + b[r * x.cols + c]))
    }

    fn scale_rows(&self, x: &Tensor, factors: &[f32]) -> Result<Tensor> {
        let input = x.host();
        self.elementwise(x, |r, c| f64::from(input[r * x.cols + c]) * f64::from(factors[r]))
    }

    fn rms_norm(&self, x: &Tensor, weight: &Tensor, offset: f32, eps: f32) -> Result<Tensor> {
        let (input, weight) = (x.host(), weight.host());
        let rms = |row| (dot(row, row) / x.cols as f64 + f64::from(eps)).sqrt();
        let rms: Vec<f64> = input.chunks(x.cols).map(rms).collect();
        self.elementwise(x, |r, c| {
            f64::from(input[r * x.cols + c]) / rms[r] * f64::from(offset + weight[c])
        })
    }

    fn gate(&self, x: &Tensor, gate: &Tensor, activation: Activation) -> Result<Tensor> {
        let (input, gate) = (x.host(), gate.host());
        self.elementwise(x, |r, c| {
            let [x, gate] = [&input, &gate].map(|it| f64::from(it[r * x.cols + c]));
            match activation {
                Activation::Silu => x * gate * sigmoid(gate),
                Activation::Sigmoid => x * sigmoid(gate),
                Activation::Gelu => {
                    let inner = FRAC_2_PI.sqrt() * (gate + 0.044715 * gate.powi(3));
                    x * 0.5 * gate * (1.0 + inner.tanh())
                }
                Activation::ClampedSwiglu { alpha, limit } => {
                    let (alpha, limit) = (f64::from(alpha), f64::from(limit));
                    let gate = gate.clamp(f64::NEG_INFINITY, limit);
                    (x.clamp(-limit, limit) + 1.0) * gate * sigmoid(alpha * gate)
                }
            }
        })
    }

    fn rope(&self, x: &Tensor, cos_sin: &Tensor, head_dim: usize) -> Result<Tensor> {
        let (input, table, pairs) = (x.host(), cos_sin.host(), cos_sin.cols / 2);
        self.elementwise(x, |r, c| {
            let value = |c: usize| f64::from(input[r * x.cols + c]);
            let table_at = |i: usize| f64::from(table[r * cos_sin.cols + i]);
            match c % head_dim {
                i if i < pairs => value(c) * table_at(i) - value(c + pairs) * table_at(i + pairs),
                i if i < 2 * pairs => {
                    value(c) * table_at(i - pairs) + value(c - pairs) * table_at(i)
                }
                _ => value(c),
            }
        })
    }

    fn new_cache(&self, heads: usize, head_dim: usize, capacity: usize) -> KvCache {
        KvCache::new(heads, head_dim, capacity, KvRows::default())
    }

    fn store(&self, cache: &mut KvCache, start: usize, k: &Tensor, v: &Tensor) -> Result<()> {
        let (keys, values) = cache.extend_to::<KvRows>(start + k.rows)?;
        for (all, new) in [(keys, k), (values, v)] {
            all.resize(all.len().max((start + new.rows) * new.cols), 0.0);
            all[start * new.cols..][..new.len()].copy_from_slice(&new.host());
        }
        Ok(())
    }

    fn read_cache(&self, cache: &KvCache, rows: usize) -> Result<[Tensor; 2]> {
        let ((keys, values), cols) = (cache.data::<KvRows>(), cache.heads * cache.head_dim);
        let first = |all: &Vec<f32>| Values::Real(all[..rows * cols].to_vec());
        Ok([keys, values].map(|all| Tensor::on_host(rows, cols, first(all))))
    }

    fn attend(&self, inputs: AttentionInputs) -> Result<Tensor> {
        let AttentionInputs { q, cache, kv_head_of, softmax, .. } = inputs;
        let ((keys, values), dim) = (cache.data::<KvRows>(), cache.head_dim);
        let (sinks, cap) = (softmax.sinks.map(Tensor::host), softmax.cap.map(f64::from));
        let mut out = Vec::new();
        for (index, query) in q.host().chunks(dim).enumerate() {
            let (visible, head) =
                (inputs.visible(index / kv_head_of.len()), index % kv_head_of.len());
            let at = |position: usize| (position * cache.heads + kv_head_of[head]) * dim;
            let score = |p| dot(query, &keys[at(p)..][..dim]) / (dim as f64).sqrt();
            let capped = |score: f64| cap.map_or(score, |cap| cap * (score / cap).tanh());
            let sink = sinks.as_ref().map(|it| f64::from(it[head]));
            let scores: Vec<f64> = visible.clone().map(score).map(capped).chain(sink).collect();
            let largest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
            let weights: Vec<f64> = scores.iter().map(|score| (score - largest).exp()).collect();
            let total: f64 = weights.iter().sum();
            out.extend(fill(1, dim, |_, d| {
                let terms = visible.clone().zip(&weights);
                terms.map(|(p, weight)| weight * f64::from(values[at(p) + d])).sum::<f64>() / total
            }));
            tpgate_base::progress::tick();
        }
        self.rounded(q.rows, q.cols, out)
    }

    fn convolve(&self, x: &Tensor, taps: &Tensor) -> Result<Tensor> {
        let (input, weights, rows) = (x.host(), taps.host(), x.rows + 1 - taps.cols);
        let out = fill(rows, x.cols, |r, c| {
            let window: Vec<f32> = (0..taps.cols).map(|t| input[(r + t) * x.cols + c]).collect();
            let sum = dot(&window, &weights[c * taps.cols..]);
            sum * sigmoid(sum)
        });
        self.rounded(rows, x.cols, out)
    }

    fn delta(&self, inputs: &DeltaRuleInputs, state: &Tensor) -> Result<(Tensor, Tensor)> {
        let (dk, dv, heads) = (inputs.key_dim, inputs.value_dim, inputs.key_head_of.len());
        let (a, b) = (inputs.a.host(), inputs.b.host());
        let (a_log, dt_bias) = (inputs.a_log.host(), inputs.dt_bias.host());
        let mut cells: Vec<f64> = state.host().iter().copied().map(f64::from).collect();
        let l2_normalize = |x: &[f32]| -> Vec<f64> {
            x[..dk].iter().map(|&v| f64::from(v) / (dot(&x[..dk], x) + 1e-6).sqrt()).collect()
        };
        let mut out = Vec::new();
        for (token, row) in inputs.qkv.host().chunks(inputs.qkv.cols).enumerate() {
            for (head, cells) in cells.chunks_mut(dk * dv).enumerate() {
                let (key, keys) = (inputs.key_head_of[head], inputs.key_heads());
                let (q, k) =
                    (l2_normalize(&row[key * dk..]), l2_normalize(&row[(keys + key) * dk..]));
                let rate = f64::from(a[token * heads + head] + dt_bias[head]).exp().ln_1p();
                let decay = (-f64::from(a_log[head]).exp() * rate).exp();
                let beta = sigmoid(b[token * heads + head].into());
                cells.iter_mut().for_each(|cell| *cell *= decay);
                for j in 0..dv {
                    let recalled: f64 = (0..dk).map(|i| cells[i * dv + j] * k[i]).sum();
                    let value = f64::from(row[2 * keys * dk + head * dv + j]);
                    (0..dk).for_each(|i| cells[i * dv + j] += k[i] * (value - recalled) * beta);
                    let read: f64 = (0..dk).map(|i| cells[i * dv + j] * q[i]).sum();
                    out.push((read / (dk as f64).sqrt()) as f32);
                }
            }
        }
        let cells = Values::Real(cells.into_iter().map(|cell| cell as f32).collect());
        Ok((self.rounded(inputs.qkv.rows, heads * dv, out)?, self.upload(state.rows, dv, cells)?))
    }

    fn summarize(&self, x: &Tensor, key: SketchKey) -> Result<Vec<Summary>> {
        Ok(Summary::of_rows(x.data(), x.cols, key))
    }
}
