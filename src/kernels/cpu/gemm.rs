//! Matrix products over weights packed in panels.
//!
//! A panel is 16 rows of a matrix, stored column by column, so that one load gives the weights of
//! 16 outputs. Each output is one chain of fused multiply-adds from the first column to the last.

use std::ops::Range;

use anyhow::Result;
use half::{bf16, f16};

use super::{Cores, Path};
use crate::{
    kernels::Values,
    precision::Precision,
    weight::{Weight, column_key, fold_word},
};

pub const PANEL: usize = 16;
/// Rows of the left operand that one pass over a panel serves.
pub const TILE: usize = 6;
/// Panels are taken in groups of about this size, which stay in a core's second-level cache.
const GROUP_BYTES: usize = 128 << 10;

pub trait Element: bytemuck::Pod + Send + Sync {
    const TYPE: Precision;
    fn widen(self) -> f32;
    /// Stores a value that is already rounded to this type.
    fn narrow(value: f32) -> Self;
    fn digest_word(self) -> u32;
}

macro_rules! element {
    ($type:ty, $precision:ident, $widen:expr, $narrow:expr, $word:expr) => {
        impl Element for $type {
            const TYPE: Precision = Precision::$precision;
            #[inline(always)]
            fn widen(self) -> f32 {
                $widen(self)
            }
            #[inline(always)]
            fn narrow(value: f32) -> Self {
                $narrow(value)
            }
            #[inline(always)]
            fn digest_word(self) -> u32 {
                $word(self.to_bits())
            }
        }
    };
}
element!(f32, Fp32, f32::from, f32::from, fold_word);
element!(f16, Fp16, f16::to_f32, f16::from_f32, u32::from);
element!(bf16, Bf16, bf16::to_f32, bf16::from_f32, u32::from);

/// Runs `$body` with `$element` as the type that `$precision` names.
macro_rules! with_element {
    ($precision:expr, $element:ident => $body:expr) => {
        match $precision {
            Precision::Fp32 => {
                type $element = f32;
                $body
            }
            Precision::Fp16 => {
                type $element = half::f16;
                $body
            }
            Precision::Bf16 => {
                type $element = half::bf16;
                $body
            }
        }
    };
}
pub(super) use with_element;

/// `c[rows][panels × 16] = a[rows][depth] · b`, each operand with its own stride.
pub struct Product<'a, E> {
    pub a: &'a [f32],
    pub a_stride: usize,
    pub b: &'a [E],
    pub b_stride: usize,
    pub c: &'a mut [f32],
    pub c_stride: usize,
    pub rows: usize,
    pub panels: usize,
    pub depth: usize,
    /// Continue the sums already in `c`.
    pub resume: bool,
}

impl<E: Element> Product<'_, E> {
    pub fn run(self, path: Path) {
        if self.rows == 0 || self.panels == 0 || self.depth == 0 {
            return;
        }
        assert!((self.rows - 1) * self.a_stride + self.depth <= self.a.len());
        assert!((self.panels - 1) * self.b_stride + self.depth * PANEL <= self.b.len());
        assert!((self.rows - 1) * self.c_stride + self.panels * PANEL <= self.c.len());
        match path.avx2 {
            // SAFETY: `path` vouches for the features, and the extents were checked above.
            #[cfg(target_arch = "x86_64")]
            true => unsafe { super::avx2::product(self) },
            _ => self.portable(),
        }
    }

    /// The same chains of operations as the AVX2 code, so the same bits.
    fn portable(self) {
        for panel in 0..self.panels {
            let columns = self.b[panel * self.b_stride..].as_chunks::<PANEL>().0;
            for row in 0..self.rows {
                let out = &mut self.c[row * self.c_stride + panel * PANEL..][..PANEL];
                let mut sums: [f32; PANEL] =
                    std::array::from_fn(|lane| if self.resume { out[lane] } else { 0.0 });
                for (x, column) in self.a[row * self.a_stride..][..self.depth].iter().zip(columns) {
                    for (sum, weight) in sums.iter_mut().zip(column) {
                        *sum = x.mul_add(weight.widen(), *sum);
                    }
                }
                out.copy_from_slice(&sums);
            }
        }
    }
}

pub struct Packed {
    rows: usize,
    cols: usize,
    precision: Precision,
    words: Vec<u32>,
}

impl Packed {
    /// Packs in place: a panel takes the very bytes of its 16 rows.
    pub fn new(path: Path, weight: Weight) -> Self {
        let (rows, cols, precision) = (weight.rows, weight.cols, weight.precision);
        let mut words = weight.into_padded_words();
        with_element!(precision, E => {
            let mut source = Vec::new();
            for panel in bytemuck::cast_slice_mut::<_, E>(&mut words).chunks_exact_mut(PANEL * cols) {
                panel.clone_into(&mut source);
                let done = match path.avx2 && size_of::<E>() == 2 {
                    // SAFETY: `path` vouches for the features.
                    #[cfg(target_arch = "x86_64")]
                    true => unsafe {
                        super::avx2::transpose(bytemuck::cast_slice(&source), bytemuck::cast_slice_mut(panel))
                    },
                    _ => 0,
                };
                for col in done..cols {
                    (0..PANEL).for_each(|row| panel[col * PANEL + row] = source[row * cols + col]);
                }
            }
        });
        Self { rows, cols, precision, words }
    }

    fn elements<E: Element>(&self, panel: usize) -> &[E] {
        &bytemuck::cast_slice(&self.words)[panel * PANEL * self.cols..]
    }

    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        with_element!(self.precision, E => {
            let elements = self.elements::<E>(row / PANEL)[row % PANEL..].iter().step_by(PANEL);
            out.iter_mut().zip(elements).for_each(|(to, from)| *to = from.widen());
        });
    }

    pub fn row_digests(&self, path: Path) -> Vec<u32> {
        let keys: Vec<u32> = (0..self.cols).map(column_key).collect();
        let mut digests = vec![[0u32; PANEL]; self.rows.div_ceil(PANEL)];
        with_element!(self.precision, E => path.run(#[inline(always)] || {
            for (panel, digest) in digests.iter_mut().enumerate() {
                let mut sums = [0u32; PANEL];
                for (column, key) in self.elements::<E>(panel).as_chunks::<PANEL>().0.iter().zip(&keys) {
                    for (sum, element) in sums.iter_mut().zip(column) {
                        *sum = sum.wrapping_add(element.digest_word().wrapping_mul(*key));
                    }
                }
                *digest = sums;
            }
        }));
        digests.as_flattened()[..self.rows].to_vec()
    }

    /// Writes the product of `x[.., cols]` and some panels to `c`.
    fn span(
        &self,
        path: Path,
        x: &[f32],
        cols: Range<usize>,
        panels: Range<usize>,
        c: &mut [f32],
        c_stride: usize,
    ) {
        with_element!(self.precision, E => Product {
            a: &x[cols.start..],
            a_stride: self.cols,
            b: &self.elements::<E>(panels.start)[cols.start * PANEL..],
            b_stride: self.cols * PANEL,
            c,
            c_stride,
            rows: x.len() / self.cols,
            panels: panels.len(),
            depth: cols.len(),
            resume: false,
        }.run(path));
    }

    /// Deals the panels to threads, and joins the columns that `task` gives for each share.
    fn by_panels<T: Copy + Send, E: Send>(
        &self,
        cores: &Cores,
        tokens: usize,
        task: impl Fn(Range<usize>) -> Result<Vec<T>, E> + Send + Sync,
    ) -> Result<Vec<T>, E> {
        let panels = self.rows.div_ceil(PANEL);
        let pieces = cores.pieces(tokens * self.rows * self.cols).min(panels);
        let parts = cores.map(pieces, |i| task(i * panels / pieces..(i + 1) * panels / pieces));
        let mut parts = parts.into_iter().collect::<Result<Vec<_>, E>>()?;
        crate::progress::tick();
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

    fn groups(&self, panels: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let size =
            (GROUP_BYTES / (PANEL * self.cols * self.precision.bytes())).max(1).next_multiple_of(4);
        panels.clone().step_by(size).map(move |first| first..panels.end.min(first + size))
    }

    pub fn multiply(&self, cores: &Cores, x: &[f32]) -> Vec<f32> {
        let tokens = x.len() / self.cols;
        let Ok(out) = self.by_panels(cores, tokens, |panels| {
            let width = panels.len() * PANEL;
            let mut out = vec![0.0; tokens * width];
            for group in self.groups(panels.clone()) {
                let c = &mut out[(group.start - panels.start) * PANEL..];
                self.span(cores.path, x, 0..self.cols, group, c, width);
            }
            Ok::<_, std::convert::Infallible>(out)
        });
        out
    }

    pub fn multiply_fixed(&self, cores: &Cores, x: &[f32], block: usize) -> Result<Vec<i64>> {
        let tokens = x.len() / self.cols;
        self.by_panels(cores, tokens, |panels| {
            let width = panels.len() * PANEL;
            let mut out = vec![0; tokens * width];
            for group in self.groups(panels.clone()) {
                let (first, span) = ((group.start - panels.start) * PANEL, group.len() * PANEL);
                for (x, out) in x.chunks(TILE * self.cols).zip(out.chunks_mut(TILE * width)) {
                    let count = x.len() / self.cols * span;
                    let (mut sums, mut totals) = (vec![0.0; count], vec![0; count]);
                    for start in (0..self.cols).step_by(block) {
                        let cols = start..self.cols.min(start + block);
                        self.span(cores.path, x, cols, group.clone(), &mut sums, span);
                        cores.path.run(
                            #[inline(always)]
                            || Values::accumulate(&mut totals, &sums),
                        )?;
                    }
                    for (to, from) in out.chunks_mut(width).zip(totals.chunks(span)) {
                        to[first..][..span].copy_from_slice(from);
                    }
                }
            }
            Ok(out)
        })
    }
}
