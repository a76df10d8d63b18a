//! Multiplies activations by a weight matrix. The work is split among threads, and into blocks that
//! fit a core's cache.

use std::ops::Range;

use anyhow::Result;
use tpgate_numerics::{
    Values,
    precision::Precision,
    weight::{LazyWeight, Weight},
};

use super::{
    Cores, Path,
    packed::{Packed, with_element},
    product::{self, Bf16Dot, Element, PANEL, Product, TILE},
};

/// The weight's panels are processed in groups of about `GROUP_BYTES`, and the activations
/// `MAX_ROWS` rows at a time, so that both stay in a core's L2 cache.
const GROUP_BYTES: usize = 128 << 10;
const MAX_ROWS: usize = 16 * TILE;

/// The activations in a product.
struct LeftOperand<'a> {
    rows: usize,
    values: &'a [f32],
    /// The same values packed as bf16 pairs, if the bf16 dot product instruction can be used.
    pairs: Option<Vec<f32>>,
}

/// Splits the panels of a matrix with `outputs` rows among threads, and joins the threads' output
/// columns. Each call of `task` gets a range of at most `rows` rows of `x`, a range of at most
/// `group` panels, the buffer to write to, and that buffer's row stride.
fn split_across_threads<T: Copy + Default + Send>(
    cores: &Cores,
    x: &LeftOperand,
    outputs: usize,
    [rows, group]: [usize; 2],
    task: impl Fn(Range<usize>, Range<usize>, &mut [T], usize) -> Result<()> + Send + Sync,
) -> Result<Vec<T>> {
    let (tokens, panels) = (x.rows, outputs.div_ceil(PANEL));
    // With few tokens, memory bandwidth is the limit. The 4 counts loading a weight as the cost of
    // that many multiply-adds.
    let threads =
        cores.task_count((tokens + 4) * outputs * x.values.len() / tokens.max(1)).min(panels);
    let parts = cores.map(threads, |thread| {
        let own = thread * panels / threads..(thread + 1) * panels / threads;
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
    if threads == 1 && outputs.is_multiple_of(PANEL) {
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

/// Multiplies by a matrix that is not loaded. It reads, packs and multiplies one group of panels at
/// a time, so that the weights stay in the core's cache between those steps.
pub fn multiply_unread(cores: &Cores, w: &LazyWeight, x: &[f32]) -> Result<Vec<f32>> {
    let read = |rows| w.read(rows).map(|weight| Packed::new(cores.path, weight));
    let empty = read(0..0)?;
    let x = empty.left_operand(cores.path, x);
    split_across_threads(
        cores,
        &x,
        w.rows,
        [x.rows.max(1), empty.panels_per_group()],
        |rows, panels, out, stride| {
            let group = read(panels.start * PANEL..w.rows.min(panels.end * PANEL))?;
            group.multiply_range(cores.path, &x, [rows, 0..w.cols, 0..panels.len()], out, stride);
            Ok(())
        },
    )
}

impl Packed {
    fn left_operand<'a>(&self, path: Path, values: &'a [f32]) -> LeftOperand<'a> {
        let pairs = self.paired().then(|| product::pairs(path, values)).flatten();
        LeftOperand { rows: values.len() / self.cols, values, pairs }
    }

    /// Multiplies the given rows and columns of `x` by the given panels, and writes the result to
    /// `c`.
    fn multiply_range(
        &self,
        path: Path,
        x: &LeftOperand,
        [rows, cols, panels]: [Range<usize>; 3],
        c: &mut [f32],
        c_stride: usize,
    ) {
        // One element of `a` holds `$per_word` columns, and one element of `b` holds `$steps`.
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
                    accumulate: false,
                }
                .run(path)
            };
        }
        match &x.pairs {
            Some(pairs) => product!(Bf16Dot, pairs, 2, 2),
            None => with_element!(self, E => product!(E, x.values, 1, E::STEPS)),
        }
    }

    /// How many panels can stay in a core's L2 cache while every row is multiplied by them.
    fn panels_per_group(&self) -> usize {
        (GROUP_BYTES / (PANEL * self.cols * self.precision.bytes())).max(1).next_multiple_of(4)
    }

    pub fn multiply(&self, cores: &Cores, x: &[f32]) -> Result<Vec<f32>> {
        let x = self.left_operand(cores.path, x);
        // With less than one tile of rows, each weight is read only once, so grouping gains
        // nothing.
        let group = if x.rows < TILE { self.rows } else { self.panels_per_group() };
        split_across_threads(
            cores,
            &x,
            self.rows,
            [MAX_ROWS, group],
            |rows, panels, out, stride| {
                self.multiply_range(cores.path, &x, [rows, 0..self.cols, panels], out, stride);
                Ok(())
            },
        )
    }

    /// Sums each group of `block` columns separately, and adds those sums in fixed point.
    pub fn multiply_fixed(&self, cores: &Cores, x: &[f32], block: usize) -> Result<Vec<i64>> {
        if self.paired() && block % 2 == 1 {
            return self.unpaired().multiply_fixed(cores, x, block);
        }
        let x = &self.left_operand(cores.path, x);
        split_across_threads(
            cores,
            x,
            self.rows,
            [MAX_ROWS, self.panels_per_group()],
            |rows, panels, out: &mut [i64], stride| {
                let width = panels.len() * PANEL;
                let (mut sums, mut totals) = (vec![0.0; TILE.min(rows.len()) * width], Vec::new());
                for first in rows.clone().step_by(TILE) {
                    let tile = first..rows.end.min(first + TILE);
                    totals.clear();
                    totals.resize(tile.len() * width, 0);
                    for start in (0..self.cols).step_by(block) {
                        let cols = start..self.cols.min(start + block);
                        self.multiply_range(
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
            },
        )
    }

    /// Returns an f32 copy of the matrix. It is needed when the block size is odd, because a block
    /// boundary would then fall inside a bf16 pair.
    fn unpaired(&self) -> Self {
        let mut values = vec![0.0; self.rows * self.cols];
        values.chunks_exact_mut(self.cols).enumerate().for_each(|(row, to)| self.read_row(row, to));
        Self::new(Path::PORTABLE, Weight::from_f32(self.rows, self.cols, Precision::Fp32, &values))
    }
}
