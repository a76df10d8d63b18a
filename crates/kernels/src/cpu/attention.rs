//! Attention over a cache kept in blocks, with a running softmax.
//!
//! Blocks start at fixed positions, so a token's result does not depend on its chunk. Keys and
//! values are stored as panels, which makes both products the ordinary matrix kernel.

use bytemuck::Pod;
use half::{bf16, f16, slice::HalfFloatSliceExt};
use tpgate_numerics::{
    heap::Words,
    precision::{Precision, round_bf16},
};

use super::{
    Cores, Path,
    pointwise::{exp, lanes},
    product::{self, Dot, Element, PANEL, Pair, Product, TILE},
};
use crate::Tensor;

/// Positions in a block.
const BLOCK: usize = 256;
/// Queries that one task carries through all the blocks.
const QUERIES: usize = 96;

struct Block {
    /// Panels of 16 positions.
    keys: Words,
    /// Panels of 16 dimensions.
    values: Words,
}

pub struct Blocks {
    precision: Precision,
    dim: usize,
    heads: Vec<Vec<Block>>,
}

/// One query head of one token.
#[derive(Clone, Copy)]
struct Query {
    /// Its place in the input and the output, in heads.
    slot: usize,
    /// How many positions it may see.
    seen: usize,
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

impl Blocks {
    pub fn new(heads: usize, dim: usize, precision: Precision) -> Self {
        Self { precision, dim, heads: (0..heads).map(|_| Vec::new()).collect() }
    }

    /// Whether a key's neighbouring dimensions share a word, as a matrix's columns do.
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
                blocks.push(Block { keys: Words::zeros(words), values: Words::zeros(words) });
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

    pub fn attend(&self, cores: &Cores, q: &Tensor, start: usize, kv_of: &[usize]) -> Vec<f32> {
        let mut by_head = vec![Vec::new(); self.heads.len()];
        for slot in 0..q.rows * kv_of.len() {
            let query = Query { slot, seen: start + slot / kv_of.len() + 1 };
            by_head[kv_of[slot % kv_of.len()]].push(query);
        }
        let tasks: Vec<(&[Block], &[Query])> = (self.heads.iter().zip(&by_head))
            .flat_map(|(blocks, all)| all.chunks(QUERIES).map(|queries| (&blocks[..], queries)))
            .collect();
        let (input, dim) = (q.host(), self.dim);
        let pairs = self.paired().then(|| product::pairs(cores.path, &input)).flatten();
        let results = cores.map(tasks.len(), |task| {
            let (blocks, queries) = tasks[task];
            tpgate_base::progress::tick();
            let path = cores.path;
            match (self.precision, &pairs) {
                (Precision::Fp32, _) => sweep::<f32, f32>(path, blocks, queries, &input, dim),
                (Precision::Fp16, _) => sweep::<f16, f16>(path, blocks, queries, &input, dim),
                (_, Some(pairs)) => sweep::<Dot, bf16>(path, blocks, queries, pairs, dim),
                _ if self.paired() => sweep::<Pair, bf16>(path, blocks, queries, &input, dim),
                _ => sweep::<bf16, bf16>(path, blocks, queries, &input, dim),
            }
        });
        let mut out = vec![0.0; q.len()];
        for ((_, queries), result) in tasks.iter().zip(&results) {
            for (query, row) in queries.iter().zip(result.chunks(dim.next_multiple_of(PANEL))) {
                out[query.slot * dim..][..dim].copy_from_slice(&row[..dim]);
            }
        }
        out
    }
}

/// Attends `queries`, which are in token order, to one head's blocks. Rows are padded to panels.
fn sweep<K: Element, V: Element>(
    path: Path,
    blocks: &[Block],
    queries: &[Query],
    input: &[f32],
    dim: usize,
) -> Vec<f32> {
    path.run(
        #[inline(always)]
        || sweep_inlined::<K, V>(path, blocks, queries, input, dim),
    )
}

#[inline(always)]
fn sweep_inlined<K: Element, V: Element>(
    path: Path,
    blocks: &[Block],
    queries: &[Query],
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
        let visible = |query: &Query| query.seen.saturating_sub(index * BLOCK).min(BLOCK);
        let values: &[V] = bytemuck::cast_slice(&block.values);
        for (tile, queries) in queries.chunks(TILE).enumerate() {
            let (first, rows) = (tile * TILE, queries.len());
            Product::<K> {
                a: &q[first * length..],
                a_stride: length,
                b: bytemuck::cast_slice(&block.keys),
                b_stride: depth * PANEL,
                c: &mut scores,
                c_stride: BLOCK,
                rows,
                panels: visible(&queries[rows - 1]).div_ceil(PANEL),
                depth,
                resume: false,
            }
            .run(path);
            for (row, query) in queries.iter().enumerate() {
                let scores = &mut scores[row * BLOCK..][..visible(query)];
                let sums = &mut out[(first + row) * width..][..width];
                soften(scores, scale, &mut running[first + row], sums);
            }
            let mut weigh = |row: usize, rows: usize, positions: std::ops::Range<usize>| {
                Product {
                    a: &scores[row * BLOCK + positions.start..],
                    a_stride: BLOCK,
                    b: &values[positions.start * PANEL..],
                    b_stride: BLOCK * PANEL,
                    c: &mut out[(first + row) * width..],
                    c_stride: width,
                    rows,
                    panels: width / PANEL,
                    depth: positions.len(),
                    resume: true,
                }
                .run(path);
            };
            // No row touches a later token, not even with weight zero: a NaN must not travel back.
            let common = visible(&queries[0]);
            weigh(0, rows, 0..common);
            for (row, query) in queries.iter().enumerate() {
                weigh(row, 1, common..visible(query));
            }
        }
    }
    for (row, (_, total)) in out.chunks_exact_mut(width).zip(running) {
        row.iter_mut().for_each(|value| *value /= total);
    }
    out
}

/// Turns a block's scores into weights, and rescales what earlier blocks added to `sums`.
#[inline(always)]
fn soften(scores: &mut [f32], scale: f32, (largest, total): &mut (f32, f32), sums: &mut [f32]) {
    if scores.is_empty() {
        return;
    }
    let larger = |a: f32, b: f32| if b > a { b } else { a };
    let peak = lanes(scores, *largest, larger).into_iter().fold(*largest, larger);
    for score in scores.iter_mut() {
        *score = exp((*score - peak) * scale);
    }
    let fade = exp((*largest - peak) * scale);
    sums.iter_mut().for_each(|sum| *sum *= fade);
    *total = *total * fade + lanes(scores, 0.0, |sum, weight| sum + weight).iter().sum::<f32>();
    *largest = peak;
}
