//! Attention over a cache kept in blocks, with a running softmax.
//!
//! Blocks start at fixed positions, so a token's result does not depend on its chunk. Keys and
//! values are stored as panels, which makes both products the ordinary matrix kernel.

use super::{
    Cores, Path,
    pointwise::{exp, lanes},
    product::{Element, PANEL, Product, TILE},
};
use crate::{kernels::Tensor, precision::Precision};

/// Positions in a block.
const BLOCK: usize = 256;
/// Queries that one task carries through all the blocks.
const QUERIES: usize = 96;

/// Runs `$body` with `$element` as the type that the cache holds, and `$narrow` to make one.
macro_rules! with_element {
    ($precision:expr, $element:ident, $narrow:pat => $body:expr) => {
        match $precision {
            Precision::Fp32 => {
                type $element = f32;
                let $narrow = <f32 as From<f32>>::from;
                $body
            }
            Precision::Fp16 => {
                type $element = half::f16;
                let $narrow = half::f16::from_f32;
                $body
            }
            Precision::Bf16 => {
                type $element = half::bf16;
                let $narrow = half::bf16::from_f32;
                $body
            }
        }
    };
}

struct Block {
    /// Panels of 16 positions.
    keys: Vec<u32>,
    /// Panels of 16 dimensions.
    values: Vec<u32>,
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

impl Blocks {
    pub fn new(heads: usize, dim: usize, precision: Precision) -> Self {
        Self { precision, dim, heads: (0..heads).map(|_| Vec::new()).collect() }
    }

    pub fn store(&mut self, start: usize, k: &Tensor, v: &Tensor) {
        with_element!(self.precision, E, narrow => self.store_as::<E>(start, &k.host(), &v.host(), narrow));
    }

    fn store_as<E: Element>(
        &mut self,
        start: usize,
        k: &[f32],
        v: &[f32],
        narrow: impl Fn(f32) -> E,
    ) {
        let (dim, heads) = (self.dim, self.heads.len());
        let words = BLOCK * dim.next_multiple_of(PANEL) * size_of::<E>() / 4;
        for (index, (key, value)) in k.chunks_exact(dim).zip(v.chunks_exact(dim)).enumerate() {
            let (position, blocks) = (start + index / heads, &mut self.heads[index % heads]);
            while blocks.len() <= position / BLOCK {
                blocks.push(Block { keys: vec![0; words], values: vec![0; words] });
            }
            let (block, at) = (&mut blocks[position / BLOCK], position % BLOCK);
            let keys: &mut [E] = bytemuck::cast_slice_mut(&mut block.keys);
            let values: &mut [E] = bytemuck::cast_slice_mut(&mut block.values);
            for d in 0..dim {
                keys[(at / PANEL * dim + d) * PANEL + at % PANEL] = narrow(key[d]);
                values[(d / PANEL * BLOCK + at) * PANEL + d % PANEL] = narrow(value[d]);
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
        let results = cores.map(tasks.len(), |task| {
            let (blocks, queries) = tasks[task];
            crate::progress::tick();
            with_element!(self.precision, E, _ => cores.path.run(#[inline(always)] || {
                sweep::<E>(cores.path, blocks, queries, &input, dim)
            }))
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
#[inline(always)]
fn sweep<E: Element>(
    path: Path,
    blocks: &[Block],
    queries: &[Query],
    input: &[f32],
    dim: usize,
) -> Vec<f32> {
    let (width, scale) = (dim.next_multiple_of(PANEL), 1.0 / (dim as f32).sqrt());
    let mut q = Vec::with_capacity(queries.len() * dim);
    queries.iter().for_each(|query| q.extend_from_slice(&input[query.slot * dim..][..dim]));
    let mut out = vec![0.0; queries.len() * width];
    let mut running = vec![(f32::NEG_INFINITY, 0.0); queries.len()];
    let mut scores = [0.0; TILE * BLOCK];
    for (index, block) in blocks.iter().enumerate() {
        let visible = |query: &Query| query.seen.saturating_sub(index * BLOCK).min(BLOCK);
        let values: &[E] = bytemuck::cast_slice(&block.values);
        for (tile, queries) in queries.chunks(TILE).enumerate() {
            let (first, rows) = (tile * TILE, queries.len());
            Product::<E> {
                a: &q[first * dim..],
                a_stride: dim,
                b: bytemuck::cast_slice(&block.keys),
                b_stride: dim * PANEL,
                c: &mut scores,
                c_stride: BLOCK,
                rows,
                panels: visible(&queries[rows - 1]).div_ceil(PANEL),
                depth: dim,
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
