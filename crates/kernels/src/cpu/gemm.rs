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
    cores::Block,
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

/// What is done to a product's results while they are in the cache.
#[derive(Clone, Copy)]
pub struct Epilogue<'a> {
    pub bias: Option<&'a [f32]>,
    /// The results are rounded to this type.
    pub precision: Precision,
}

impl Epilogue<'_> {
    fn apply(self, path: Path, block: &Block, out: &mut [f32]) {
        if let Some(bias) = self.bias {
            for row in out.chunks_exact_mut(block.stride()) {
                row.iter_mut().zip(&bias[block.cols.clone()]).for_each(|(sum, bias)| *sum += bias);
            }
        }
        super::round(path, self.precision, out);
    }
}

impl Block {
    fn panels(&self) -> Range<usize> {
        self.cols.start / PANEL..self.cols.end.div_ceil(PANEL)
    }

    /// The width in whole panels.
    fn stride(&self) -> usize {
        self.cols.len().next_multiple_of(PANEL)
    }
}

/// Computes a product with `outputs` columns in blocks of at most `rows` rows and `group` panels.
/// `task` must overwrite the buffer that it is given with a block, whose rows are padded to whole panels.
fn in_blocks<T: Copy + Default + Send>(
    cores: &Cores,
    x: &LeftOperand,
    outputs: usize,
    [rows, group]: [usize; 2],
    task: &(dyn Fn(&Block, &mut [T]) -> Result<()> + Sync),
) -> Result<Vec<T>> {
    // With few tokens, memory bandwidth is the limit. The 4 counts loading a weight as the cost of
    // that many multiply-adds.
    let work = (x.rows + 4) * outputs * x.values.len() / x.rows.max(1);
    let group = group.min(outputs.div_ceil(PANEL * cores.task_count(work)));
    cores.by_blocks([x.rows, outputs], [rows, group * PANEL], work, &|block, buffer| {
        tpgate_base::progress::tick();
        buffer.resize(block.rows.len() * block.stride(), T::default());
        task(&block, buffer).map(|()| block.stride())
    })
}

/// Multiplies by a matrix that is not loaded. It reads, packs and multiplies one group of panels at
/// a time, so that the weights stay in the core's cache between those steps.
pub fn multiply_unread(
    cores: &Cores,
    w: &LazyWeight,
    x: &[f32],
    epilogue: Epilogue,
) -> Result<Vec<f32>> {
    let read = |rows| w.read(rows).map(|weight| Packed::new(cores.path, weight));
    let empty = read(0..0)?;
    let x = empty.left_operand(cores.path, x);
    in_blocks(cores, &x, w.rows, [x.rows, empty.panels_per_group()], &|block, out| {
        let ranges = [block.rows.clone(), 0..w.cols, 0..block.panels().len()];
        read(block.cols.clone())?.multiply_range(cores.path, &x, ranges, out, block.stride());
        epilogue.apply(cores.path, block, out);
        Ok(())
    })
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

    pub fn multiply(&self, cores: &Cores, x: &[f32], epilogue: Epilogue) -> Result<Vec<f32>> {
        let x = self.left_operand(cores.path, x);
        // With less than one tile of rows, each weight is read only once, so grouping gains
        // nothing.
        let group = if x.rows < TILE { self.rows } else { self.panels_per_group() };
        in_blocks(cores, &x, self.rows, [MAX_ROWS, group], &|block, out| {
            let ranges = [block.rows.clone(), 0..self.cols, block.panels()];
            self.multiply_range(cores.path, &x, ranges, out, block.stride());
            epilogue.apply(cores.path, block, out);
            Ok(())
        })
    }

    /// Sums each group of `columns` columns separately, and adds those sums in fixed point.
    pub fn multiply_fixed(&self, cores: &Cores, x: &[f32], columns: usize) -> Result<Vec<i64>> {
        if self.paired() && columns % 2 == 1 {
            return self.unpaired().multiply_fixed(cores, x, columns);
        }
        let x = &self.left_operand(cores.path, x);
        in_blocks(cores, x, self.rows, [MAX_ROWS, self.panels_per_group()], &|block, out| {
            let (width, rows) = (block.stride(), &block.rows);
            let mut sums = vec![0.0; TILE.min(rows.len()) * width];
            for (first, totals) in rows.clone().step_by(TILE).zip(out.chunks_mut(TILE * width)) {
                totals.fill(0);
                for start in (0..self.cols).step_by(columns) {
                    let tile = first..rows.end.min(first + TILE);
                    let ranges = [tile, start..self.cols.min(start + columns), block.panels()];
                    self.multiply_range(cores.path, x, ranges, &mut sums, width);
                    cores.path.run(
                        #[inline(always)]
                        || Values::accumulate(totals, &sums),
                    )?;
                }
            }
            Ok(())
        })
    }

    /// Returns an f32 copy of the matrix. It is needed when the block size is odd, because a block
    /// boundary would then fall inside a bf16 pair.
    fn unpaired(&self) -> Self {
        let mut values = vec![0.0; self.rows * self.cols];
        values.chunks_exact_mut(self.cols).enumerate().for_each(|(row, to)| self.read_row(row, to));
        Self::new(Path::PORTABLE, Weight::from_f32(self.rows, self.cols, Precision::Fp32, &values))
    }
}
