//! Products of rows of activations with a weight matrix, cut to fit caches and threads.

use std::ops::Range;

use anyhow::Result;
use tpgate_numerics::{
    Values,
    precision::Precision,
    weight::{Unread, Weight},
};

use super::{
    Cores, Path,
    packed::{Packed, with_element},
    product::{self, Dot, Element, PANEL, Product, TILE},
};

/// Panels are taken in groups of about this size, and rows this many at a time, so that both stay
/// in a core's second-level cache.
const GROUP_BYTES: usize = 128 << 10;
const ROWS: usize = 16 * TILE;

/// The left operand of a product.
struct Left<'a> {
    rows: usize,
    values: &'a [f32],
    pairs: Option<Vec<f32>>,
}

/// Deals the panels of a matrix with `outputs` rows to threads, and joins their columns. `task` is
/// given at most `rows` rows of `x` and `group` panels, and where their results go, with its stride.
fn deal<T: Copy + Default + Send>(
    cores: &Cores,
    x: &Left,
    outputs: usize,
    [rows, group]: [usize; 2],
    task: impl Fn(Range<usize>, Range<usize>, &mut [T], usize) -> Result<()> + Send + Sync,
) -> Result<Vec<T>> {
    let (tokens, panels) = (x.rows, outputs.div_ceil(PANEL));
    // One token is bound by memory, where a weight costs as much as several multiply-adds.
    let pieces = cores.pieces((tokens + 4) * outputs * x.values.len() / tokens.max(1)).min(panels);
    let parts = cores.map(pieces, |piece| {
        let own = piece * panels / pieces..(piece + 1) * panels / pieces;
        let width = own.len() * PANEL;
        let mut out = vec![T::default(); tokens * width];
        for row in (0..tokens).step_by(rows) {
            for first in own.clone().step_by(group) {
                let to = &mut out[row * width + (first - own.start) * PANEL..];
                task(row..tokens.min(row + rows), first..own.end.min(first + group), to, width)?;
            }
            tpgate_base::progress::tick();
        }
        Ok(out)
    });
    let mut parts = parts.into_iter().collect::<Result<Vec<_>>>()?;
    if pieces == 1 && outputs.is_multiple_of(PANEL) {
        return Ok(parts.remove(0));
    }
    let mut out = Vec::with_capacity(tokens * outputs + PANEL);
    for token in 0..tokens {
        for part in &parts {
            let width = part.len() / tokens;
            out.extend_from_slice(&part[token * width..][..width]);
        }
        out.truncate((token + 1) * outputs);
    }
    Ok(out)
}

/// Reads, packs and multiplies one group at a time, so the weights never leave the core's cache.
pub fn multiply_unread(cores: &Cores, w: &Unread, x: &[f32]) -> Result<Vec<f32>> {
    let read = |rows| w.read(rows).map(|weight| Packed::new(cores.path, weight));
    let form = read(0..0)?;
    let x = form.left(cores.path, x);
    deal(cores, &x, w.rows, [x.rows.max(1), form.group()], |rows, panels, out, stride| {
        let group = read(panels.start * PANEL..w.rows.min(panels.end * PANEL))?;
        group.span(cores.path, &x, [rows, 0..w.cols, 0..panels.len()], out, stride);
        Ok(())
    })
}

impl Packed {
    fn left<'a>(&self, path: Path, values: &'a [f32]) -> Left<'a> {
        let pairs = self.paired().then(|| product::pairs(path, values)).flatten();
        Left { rows: values.len() / self.cols, values, pairs }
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
        match &x.pairs {
            Some(pairs) => product!(Dot, pairs, 2, 2),
            None => with_element!(self, E => product!(E, x.values, 1, E::STEPS)),
        }
    }

    /// The panels that stay in a core's second-level cache while all the rows pass over them.
    fn group(&self) -> usize {
        (GROUP_BYTES / (PANEL * self.cols * self.precision.bytes())).max(1).next_multiple_of(4)
    }

    pub fn multiply(&self, cores: &Cores, x: &[f32]) -> Result<Vec<f32>> {
        let x = self.left(cores.path, x);
        // A few rows meet each weight once, so they gain nothing from groups.
        let group = if x.rows < TILE { self.rows } else { self.group() };
        deal(cores, &x, self.rows, [ROWS, group], |rows, panels, out, stride| {
            self.span(cores.path, &x, [rows, 0..self.cols, panels], out, stride);
            Ok(())
        })
    }

    /// Sums each `block` columns on their own, and adds those sums in fixed point.
    pub fn multiply_fixed(&self, cores: &Cores, x: &[f32], block: usize) -> Result<Vec<i64>> {
        if self.paired() && block % 2 == 1 {
            return self.unpaired().multiply_fixed(cores, x, block);
        }
        let x = &self.left(cores.path, x);
        deal(cores, x, self.rows, [ROWS, self.group()], |rows, panels, out: &mut [i64], stride| {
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
