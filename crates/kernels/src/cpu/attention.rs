//! Causal attention with an online softmax, over a KV cache that is stored in blocks.
//!
//! Blocks start at fixed positions, so a token's result does not depend on how the prompt is
//! chunked. Keys and values are stored as panels, so both of attention's products use the ordinary
//! matrix kernel in [`super::product`].

use std::ops::Range;

use bytemuck::Pod;
use half::{bf16, f16, slice::HalfFloatSliceExt};
use tpgate_numerics::{
    heap::AlignedWords,
    precision::{Precision, round_bf16},
};

use super::{
    Cores, Path,
    pointwise::{exp, lanes, tanh},
    product::{self, Bf16Dot, Bf16Pair, Element, PANEL, Product, Sums, TILE},
};
use crate::{AttentionInputs, Tensor};

/// The number of positions in one block of the cache.
const BLOCK: usize = 256;
/// The maximum number of queries that one parallel task handles.
const QUERIES: usize = 96;

struct Block {
    /// The keys, in panels that each hold 16 positions.
    keys: AlignedWords,
    /// The values, in panels that each hold 16 dimensions.
    values: AlignedWords,
}

pub struct KvBlocks {
    precision: Precision,
    dim: usize,
    heads: Vec<Vec<Block>>,
}

/// One query head of one token.
#[derive(Clone)]
struct Query {
    /// Its index in the input and the output, counted in heads.
    slot: usize,
    visible: Range<usize>,
    sink: Option<f32>,
}

/// The queries that one parallel task handles, in token order, with their KV head's blocks.
#[derive(Clone, Copy)]
struct Task<'a> {
    blocks: &'a [Block],
    queries: &'a [Query],
    cap: Option<f32>,
}

fn narrow_fp16(values: &[f32]) -> Vec<f16> {
    let mut halves = vec![f16::ZERO; values.len()];
    halves.convert_from_f32_slice(values);
    halves
}

#[inline(always)]
fn narrow_bf16(values: &[f32]) -> Vec<u16> {
    let mut halves = vec![0; values.len()];
    for (half, value) in halves.iter_mut().zip(values) {
        *half = (round_bf16(*value).to_bits() >> 16) as u16;
    }
    halves
}

impl KvBlocks {
    pub fn new(heads: usize, dim: usize, precision: Precision) -> Self {
        Self { precision, dim, heads: (0..heads).map(|_| Vec::new()).collect() }
    }

    /// Whether each word holds two neighbouring dimensions of a key, as a `Bf16Pair`.
    fn paired(&self) -> bool {
        self.precision == Precision::Bf16 && self.dim.is_multiple_of(2)
    }

    #[inline(always)]
    pub fn store(&mut self, start: usize, k: &Tensor, v: &Tensor) {
        let (k, v) = (k.host(), v.host());
        match self.precision {
            Precision::Fp32 => self.put(start, &k, &v),
            Precision::Fp16 => self.put(start, &narrow_fp16(&k), &narrow_fp16(&v)),
            Precision::Bf16 if self.paired() => {
                let mut keys = narrow_bf16(&k);
                keys.as_chunks_mut::<2>().0.iter_mut().for_each(|pair| pair.reverse());
                self.put(start, keys.as_chunks::<2>().0, &narrow_bf16(&v));
            }
            Precision::Bf16 => self.put(start, &narrow_bf16(&k), &narrow_bf16(&v)),
        }
    }

    #[inline(always)]
    fn put<K: Pod, V: Pod>(&mut self, start: usize, k: &[K], v: &[V]) {
        let (dim, heads) = (self.dim, self.heads.len());
        let words = BLOCK * dim.next_multiple_of(PANEL) * size_of::<V>() / 4;
        let depth = dim * size_of::<V>() / size_of::<K>();
        for (index, (key, value)) in k.chunks_exact(depth).zip(v.chunks_exact(dim)).enumerate() {
            let (position, blocks) = (start + index / heads, &mut self.heads[index % heads]);
            while blocks.len() <= position / BLOCK {
                let zeros = || AlignedWords::zeros(words);
                blocks.push(Block { keys: zeros(), values: zeros() });
            }
            let (block, at) = (&mut blocks[position / BLOCK], position % BLOCK);
            let keys = bytemuck::cast_slice_mut::<_, K>(&mut block.keys).as_chunks_mut::<PANEL>().0;
            for (column, element) in keys[at / PANEL * depth..].iter_mut().zip(key) {
                column[at % PANEL] = *element;
            }
            let values: &mut [V] = bytemuck::cast_slice_mut(&mut block.values);
            let (whole, rest) = value.as_chunks::<PANEL>();
            for (panel, part) in whole.iter().enumerate() {
                values[(panel * BLOCK + at) * PANEL..][..PANEL].copy_from_slice(part);
            }
            if !rest.is_empty() {
                values[(whole.len() * BLOCK + at) * PANEL..][..rest.len()].copy_from_slice(rest);
            }
        }
    }

    /// Returns the keys and the values of the first `rows` positions, as `store` was given them.
    pub fn read(&self, rows: usize) -> [Vec<f32>; 2] {
        let element = |words: &AlignedWords, at: usize| match self.precision {
            Precision::Fp32 => bytemuck::cast_slice::<_, f32>(words)[at],
            Precision::Fp16 => bytemuck::cast_slice::<_, f16>(words)[at].to_f32(),
            Precision::Bf16 => bytemuck::cast_slice::<_, bf16>(words)[at].to_f32(),
        };
        let (mut keys, mut values) = (Vec::new(), Vec::new());
        let per_word = if self.paired() { 2 } else { 1 };
        for position in 0..rows {
            for blocks in &self.heads {
                let (block, at) = (&blocks[position / BLOCK], position % BLOCK);
                for d in 0..self.dim {
                    let column = (at / PANEL * self.dim + d) / per_word;
                    let within_word = per_word - 1 - d % per_word;
                    let key = (column * PANEL + at % PANEL) * per_word + within_word;
                    let value = (d / PANEL * BLOCK + at) * PANEL + d % PANEL;
                    keys.push(element(&block.keys, key));
                    values.push(element(&block.values, value));
                }
            }
        }
        [keys, values]
    }

    pub fn attend(&self, cores: &Cores, inputs: AttentionInputs) -> Vec<f32> {
        let AttentionInputs { q, kv_head_of, softmax, .. } = inputs;
        let (mut by_head, sinks) =
            (vec![Vec::new(); self.heads.len()], softmax.sinks.map(Tensor::host));
        for slot in 0..q.rows * kv_head_of.len() {
            let (visible, head) =
                (inputs.visible(slot / kv_head_of.len()), slot % kv_head_of.len());
            let sink = sinks.as_ref().map(|it| it[head]);
            by_head[kv_head_of[head]].push(Query { slot, visible, sink });
        }
        let tasks: Vec<Task> = (self.heads.iter().zip(&by_head))
            .flat_map(|(blocks, all)| {
                all.chunks(QUERIES).map(|queries| Task { blocks, queries, cap: softmax.cap })
            })
            .collect();
        let (input, dim) = (q.host(), self.dim);
        let pairs = self.paired().then(|| product::pairs(cores.path, &input)).flatten();
        let results = cores.map(tasks.len(), |task| {
            let task = tasks[task];
            tpgate_base::progress::tick();
            let (path, x) = (cores.path, &input);
            path.run(
                #[inline(always)]
                || match (self.precision, &pairs) {
                    (Precision::Fp32, _) => attend_head::<f32, f32>(path, task, x, dim),
                    (Precision::Fp16, _) => attend_head::<f16, f16>(path, task, x, dim),
                    (_, Some(x)) => attend_head::<Bf16Dot, bf16>(path, task, x, dim),
                    _ if self.paired() => attend_head::<Bf16Pair, bf16>(path, task, x, dim),
                    _ => attend_head::<bf16, bf16>(path, task, x, dim),
                },
            )
        });
        let mut out = vec![0.0; q.len()];
        for (Task { queries, .. }, result) in tasks.iter().zip(&results) {
            for (query, row) in queries.iter().zip(result.chunks(dim.next_multiple_of(PANEL))) {
                out[query.slot * dim..][..dim].copy_from_slice(&row[..dim]);
            }
        }
        out
    }
}

/// Each row of the result is padded to a multiple of `PANEL`.
#[inline(always)]
fn attend_head<K: Element, V: Element>(
    path: Path,
    Task { blocks, queries, cap }: Task,
    input: &[f32],
    dim: usize,
) -> Vec<f32> {
    let (width, scale) = (dim.next_multiple_of(PANEL), 1.0 / (dim as f32).sqrt());
    let depth = dim * size_of::<V>() / size_of::<K>();
    let length = depth * K::STEPS;
    let mut q = Vec::with_capacity(queries.len() * length);
    queries.iter().for_each(|query| q.extend_from_slice(&input[query.slot * length..][..length]));
    let mut out = vec![0.0; queries.len() * width];
    let mut running = vec![(f32::NEG_INFINITY, 0.0); queries.len()];
    let mut scores = [0.0; TILE * BLOCK];
    for (index, block) in blocks.iter().enumerate() {
        let within = |position: usize| position.saturating_sub(index * BLOCK).min(BLOCK);
        let visible = |query: &Query| within(query.visible.start)..within(query.visible.end);
        let values: &[V] = bytemuck::cast_slice(&block.values);
        for (tile, queries) in queries.chunks(TILE).enumerate() {
            let (first, rows) = (tile * TILE, queries.len());
            let [earliest, latest] = [0, rows - 1].map(|row| visible(&queries[row]));
            if earliest.start >= latest.end {
                continue;
            }
            let (keys, skipped): (&[K], _) =
                (bytemuck::cast_slice(&block.keys), earliest.start / PANEL);
            Product::<K> {
                a: &q[first * length..],
                a_stride: length,
                b: &keys[skipped * depth * PANEL..],
                b_stride: depth * PANEL,
                c: Sums::Overwrite(&mut scores[skipped * PANEL..]),
                c_stride: BLOCK,
                rows,
                panels: latest.end.div_ceil(PANEL) - skipped,
                depth,
            }
            .run(path);
            for (row, query) in queries.iter().enumerate() {
                let scores = &mut scores[row * BLOCK..][visible(query)];
                if let Some(cap) = cap.map(|it| it / scale) {
                    scores.iter_mut().for_each(|it| *it = cap * tanh(*it / cap));
                }
                let sums = &mut out[(first + row) * width..][..width];
                online_softmax(scores, scale, &mut running[first + row], sums);
            }
            let mut add_values = |row: usize, rows: usize, positions: Range<usize>| {
                if positions.is_empty() {
                    return;
                }
                Product {
                    a: &scores[row * BLOCK + positions.start..],
                    a_stride: BLOCK,
                    b: &values[positions.start * PANEL..],
                    b_stride: BLOCK * PANEL,
                    c: Sums::AddTo(&mut out[(first + row) * width..]),
                    c_stride: width,
                    rows,
                    panels: width / PANEL,
                    depth: positions.len(),
                }
                .run(path);
            };
            // A query must not read a value that it does not see, even with a weight of zero, because
            // a NaN in that value would spread to it. Each query's values are added in order.
            let common = latest.start.min(earliest.end)..earliest.end;
            for (row, query) in queries.iter().enumerate() {
                add_values(row, 1, visible(query).start..common.start);
            }
            add_values(0, rows, common.clone());
            for (row, own) in queries.iter().map(visible).enumerate() {
                add_values(row, 1, common.end.max(own.start)..own.end);
            }
        }
    }
    for ((row, (largest, total)), query) in out.chunks_exact_mut(width).zip(running).zip(queries) {
        let total = query.sink.map_or(total, |sink| total + exp(sink - largest * scale));
        row.iter_mut().for_each(|value| *value /= total);
    }
    out
}

/// One step of the online softmax. It replaces a block's scores with unnormalised weights, updates
/// the running maximum and total, and rescales what earlier blocks added to `sums`.
#[inline(always)]
fn online_softmax(
    scores: &mut [f32],
    scale: f32,
    (largest, total): &mut (f32, f32),
    sums: &mut [f32],
) {
    if scores.is_empty() {
        return;
    }
    let larger = |a: f32, b: f32| if b > a { b } else { a };
    let new_largest = lanes(scores, *largest, larger).into_iter().fold(*largest, larger);
    for score in scores.iter_mut() {
        *score = exp((*score - new_largest) * scale);
    }
    let rescale = exp((*largest - new_largest) * scale);
    sums.iter_mut().for_each(|sum| *sum *= rescale);
    *total = *total * rescale + lanes(scores, 0.0, |sum, weight| sum + weight).iter().sum::<f32>();
    *largest = new_largest;
}
