//! A weight matrix in panels, and its products with rows of activations.

use std::ops::Range;

use anyhow::Result;
use half::{bf16, f16};

use super::{
    Cores, Level, Path,
    product::{Dot, Element, PANEL, Pair, Product, TILE},
};
use crate::{
    kernels::Values,
    precision::Precision,
    weight::{Weight, column_key, fold_word},
};

/// Panels are taken in groups of about this size, and rows this many at a time, so that both stay
/// in a core's second-level cache.
const GROUP_BYTES: usize = 128 << 10;
const ROWS: usize = 16 * TILE;

pub struct Packed {
    rows: usize,
    cols: usize,
    precision: Precision,
    words: Vec<u32>,
}

/// Runs `$body` with `$element` as the type of a matrix's elements.
macro_rules! with_element {
    ($packed:expr, $element:ident => $body:expr) => {
        match $packed.precision {
            Precision::Fp32 => {
                type $element = f32;
                $body
            }
            Precision::Fp16 => {
                type $element = f16;
                $body
            }
            Precision::Bf16 if $packed.paired() => {
                type $element = Pair;
                $body
            }
            Precision::Bf16 => {
                type $element = bf16;
                $body
            }
        }
    };
}

/// The left operand of a product.
struct Left<'a> {
    values: &'a [f32],
    /// The same as pairs of bf16, if that loses nothing and the processor can use them.
    pairs: Option<&'a [f32]>,
}

/// Turns each run of 16 rows into a panel, in place.
fn pack<T: bytemuck::Pod>(path: Path, elements: &mut [T], cols: usize, prepare: impl Fn(T) -> T) {
    let mut rows = Vec::with_capacity(PANEL * cols);
    for panel in elements.chunks_exact_mut(PANEL * cols) {
        rows.clear();
        path.run(
            #[inline(always)]
            || rows.extend(panel.iter().map(|&element| prepare(element))),
        );
        let done = match path.0 {
            Level::Portable => 0,
            // SAFETY: `path` vouches for the features.
            #[cfg(target_arch = "x86_64")]
            _ => unsafe { super::avx2::transpose(&rows, panel) },
            #[cfg(not(target_arch = "x86_64"))]
            _ => 0,
        };
        for col in done..cols {
            (0..PANEL).for_each(|row| panel[col * PANEL + row] = rows[row * cols + col]);
        }
    }
}

impl Packed {
    pub fn new(path: Path, weight: Weight) -> Self {
        let (rows, cols, precision) = (weight.rows, weight.cols, weight.precision);
        let mut packed = Self { rows, cols, precision, words: weight.into_padded_words() };
        match precision {
            Precision::Fp32 => pack(path, &mut packed.words, cols, |word| word),
            _ if packed.paired() => {
                pack(path, &mut packed.words, cols / 2, |word| word.rotate_left(16))
            }
            _ => pack::<u16>(path, bytemuck::cast_slice_mut(&mut packed.words), cols, |half| half),
        }
        packed
    }

    fn paired(&self) -> bool {
        self.precision == Precision::Bf16 && self.cols.is_multiple_of(2)
    }

    fn panel<E: bytemuck::Pod>(&self, panel: usize) -> &[E] {
        bytemuck::cast_slice(&self.words[panel * PANEL * self.cols * self.precision.bytes() / 4..])
    }

    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        with_element!(self, E => {
            let elements = self.panel::<E>(row / PANEL)[row % PANEL..].iter().step_by(PANEL);
            for (to, from) in out.chunks_exact_mut(E::STEPS).zip(elements) {
                to.iter_mut().enumerate().for_each(|(step, to)| *to = from.widen(step));
            }
        });
    }

    pub fn row_digests(&self, path: Path) -> Vec<u32> {
        let keys: Vec<u32> = (0..self.cols).map(column_key).collect();
        match self.precision {
            Precision::Fp32 => {
                self.digests(path, &keys, |word: u32, &key| fold_word(word).wrapping_mul(key))
            }
            _ if self.paired() => {
                self.digests(path, keys.as_chunks().0, |word: u32, &[first, second]| {
                    (word >> 16)
                        .wrapping_mul(first)
                        .wrapping_add((word & 0xffff).wrapping_mul(second))
                })
            }
            _ => self.digests(path, &keys, |half: u16, &key| u32::from(half).wrapping_mul(key)),
        }
    }

    fn digests<T: bytemuck::Pod, K>(
        &self,
        path: Path,
        keys: &[K],
        term: impl Fn(T, &K) -> u32,
    ) -> Vec<u32> {
        let mut digests = vec![[0u32; PANEL]; self.rows.div_ceil(PANEL)];
        path.run(
            #[inline(always)]
            || {
                for (panel, digest) in digests.iter_mut().enumerate() {
                    let mut sums = [0u32; PANEL];
                    for (column, key) in
                        self.panel::<T>(panel).as_chunks::<PANEL>().0.iter().zip(keys)
                    {
                        for (sum, &element) in sums.iter_mut().zip(column) {
                            *sum = sum.wrapping_add(term(element, key));
                        }
                    }
                    *digest = sums;
                }
            },
        );
        digests.as_flattened()[..self.rows].to_vec()
    }

    fn pairs(&self, path: Path, x: &[f32]) -> Option<Vec<f32>> {
        if path.0 != Level::Avx512Bf16 || !self.paired() {
            return None;
        }
        let mut pairs = vec![0.0; x.len() / 2];
        let lost = path.run(
            #[inline(always)]
            || {
                for (pair, [first, second]) in pairs.iter_mut().zip(x.as_chunks().0) {
                    *pair = f32::from_bits(first.to_bits() | second.to_bits() >> 16);
                }
                x.iter().fold(0, |all, value| all | value.to_bits()) & 0xffff
            },
        );
        (lost == 0).then_some(pairs)
    }

    /// Writes the product of some rows and columns of `x` and some panels to `c`.
    fn span(
        &self,
        path: Path,
        x: &Left,
        [rows, cols, panels]: [Range<usize>; 3],
        c: &mut [f32],
        c_stride: usize,
    ) {
        // `$per_word` columns share an element of `a`, and `$steps` an element of `b`.
        macro_rules! product {
            ($element:ty, $a:expr, $per_word:expr, $steps:expr) => {
                Product::<$element> {
                    a: &$a[(rows.start * self.cols + cols.start) / $per_word..],
                    a_stride: self.cols / $per_word,
                    b: &self.panel(panels.start)[cols.start / $steps * PANEL..],
                    b_stride: self.cols / $steps * PANEL,
                    c,
                    c_stride,
                    rows: rows.len(),
                    panels: panels.len(),
                    depth: cols.len() / $steps,
                    resume: false,
                }
                .run(path)
            };
        }
        match x.pairs {
            Some(pairs) => product!(Dot, pairs, 2, 2),
            None => with_element!(self, E => product!(E, x.values, 1, E::STEPS)),
        }
    }

    /// Deals the panels to threads, and joins their columns. `task` is given some rows, a group of
    /// panels, and where their results go, with its stride.
    fn by_groups<T: Copy + Default + Send>(
        &self,
        cores: &Cores,
        x: &[f32],
        task: impl Fn(&Left, Range<usize>, Range<usize>, &mut [T], usize) -> Result<()> + Send + Sync,
    ) -> Result<Vec<T>> {
        let (tokens, panels, pairs) =
            (x.len() / self.cols, self.rows.div_ceil(PANEL), self.pairs(cores.path, x));
        let left = Left { values: x, pairs: pairs.as_deref() };
        let group =
            (GROUP_BYTES / (PANEL * self.cols * self.precision.bytes())).max(1).next_multiple_of(4);
        // One token is bound by memory, where a weight costs as much as several multiply-adds.
        let pieces = cores.pieces((tokens + 4) * self.rows * self.cols).min(panels);
        let parts = cores.map(pieces, |piece| {
            let own = piece * panels / pieces..(piece + 1) * panels / pieces;
            let width = own.len() * PANEL;
            let mut out = vec![T::default(); tokens * width];
            for row in (0..tokens).step_by(ROWS) {
                for first in own.clone().step_by(group) {
                    let to = &mut out[row * width + (first - own.start) * PANEL..];
                    task(
                        &left,
                        row..tokens.min(row + ROWS),
                        first..own.end.min(first + group),
                        to,
                        width,
                    )?;
                }
                crate::progress::tick();
            }
            Ok(out)
        });
        let mut parts = parts.into_iter().collect::<Result<Vec<_>>>()?;
        if pieces == 1 && self.rows.is_multiple_of(PANEL) {
            return Ok(parts.remove(0));
        }
        let mut out = Vec::with_capacity(tokens * self.rows + PANEL);
        for token in 0..tokens {
            for part in &parts {
                let width = part.len() / tokens;
                out.extend_from_slice(&part[token * width..][..width]);
            }
            out.truncate((token + 1) * self.rows);
        }
        Ok(out)
    }

    pub fn multiply(&self, cores: &Cores, x: &[f32]) -> Result<Vec<f32>> {
        self.by_groups(cores, x, |x, rows, panels, out, stride| {
            self.span(cores.path, x, [rows, 0..self.cols, panels], out, stride);
            Ok(())
        })
    }

    /// Sums each `block` columns on their own, and adds those sums in fixed point.
    pub fn multiply_fixed(&self, cores: &Cores, x: &[f32], block: usize) -> Result<Vec<i64>> {
        if self.paired() && block % 2 == 1 {
            return self.unpaired().multiply_fixed(cores, x, block);
        }
        self.by_groups(cores, x, |x, rows, panels, out: &mut [i64], stride| {
            let width = panels.len() * PANEL;
            let (mut sums, mut totals) = (vec![0.0; TILE.min(rows.len()) * width], Vec::new());
            for first in rows.clone().step_by(TILE) {
                let tile = first..rows.end.min(first + TILE);
                totals.clear();
                totals.resize(tile.len() * width, 0);
                for start in (0..self.cols).step_by(block) {
                    let cols = start..self.cols.min(start + block);
                    self.span(
                        cores.path,
                        x,
                        [tile.clone(), cols, panels.clone()],
                        &mut sums,
                        width,
                    );
                    cores.path.run(
                        #[inline(always)]
                        || Values::accumulate(&mut totals, &sums),
                    )?;
                }
                for (to, from) in out[(first - rows.start) * stride..]
                    .chunks_mut(stride)
                    .zip(totals.chunks(width))
                {
                    to[..width].copy_from_slice(from);
                }
            }
            Ok(())
        })
    }

    /// A copy in f32, for the odd shapes whose blocks would cut a pair in two.
    fn unpaired(&self) -> Self {
        let mut values = vec![0.0; self.rows * self.cols];
        values.chunks_exact_mut(self.cols).enumerate().for_each(|(row, to)| self.read_row(row, to));
        Self::new(Path::PORTABLE, Weight::from_f32(self.rows, self.cols, Precision::Fp32, &values))
    }
}
