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
    Cores, InstructionSet, Path,
    cores::Block,
    packed::{Packed, with_element},
    product::{self, Bf16Dot, Element, PANEL, Product, Sums, TILE},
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

impl LeftOperand<'_> {
    /// The cost of a product in multiply-adds. With few tokens, memory bandwidth is the limit, so
    /// loading a weight counts as 4 of them.
    fn work(&self, outputs: usize) -> usize {
        (self.rows + 4) * outputs * self.values.len() / self.rows.max(1)
    }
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
    let work = x.work(outputs);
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
        read(block.cols.clone())?.multiply_range(
            cores.path,
            &x,
            ranges,
            Sums::Overwrite(out),
            block.stride(),
        );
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
        c: Sums,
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
        self.multiply_from(cores, &self.left_operand(cores.path, x), None, epilogue)
    }

    /// Adds the product of `x - near` to `known`. The matrix must be `paired`.
    pub fn multiply_near(
        &self,
        cores: &Cores,
        [x, near, known]: [&[f32]; 3],
        epilogue: Epilogue,
    ) -> Result<Vec<f32>> {
        let (rows, differences) = (x.len() / self.cols, product::differences(cores.path, x, near));
        let x = match cores.path.0 {
            InstructionSet::Avx512Bf16 => LeftOperand { rows, values: x, pairs: Some(differences) },
            _ => LeftOperand { rows, values: &differences, pairs: None },
        };
        self.multiply_from(cores, &x, Some(known), epilogue)
    }

    /// The sums start from `start`, if that is given.
    fn multiply_from(
        &self,
        cores: &Cores,
        x: &LeftOperand,
        start: Option<&[f32]>,
        epilogue: Epilogue,
    ) -> Result<Vec<f32>> {
        let (path, width) = (cores.path, self.rows);
        let height =
            x.rows.div_ceil(x.rows.div_ceil(MAX_ROWS).max(1)).max(1).next_multiple_of(TILE);
        // With less than one tile of rows, each weight is read only once, so grouping gains nothing.
        let group = if x.rows < TILE { width } else { self.panels_per_group() };
        let multiply = |block: &Block, c: Sums, stride: usize| {
            self.multiply_range(
                path,
                x,
                [block.rows.clone(), 0..self.cols, block.panels()],
                c,
                stride,
            )
        };
        if cores.task_count(x.work(width)) > 1 || !width.is_multiple_of(PANEL) || width == 0 {
            return in_blocks(cores, x, width, [height, group], &|block, out| {
                for (row, to) in block.rows.clone().zip(out.chunks_exact_mut(block.stride())) {
                    start.inspect(|it| {
                        to[..block.cols.len()]
                            .copy_from_slice(&it[row * width..][block.cols.clone()])
                    });
                }
                multiply(
                    block,
                    if start.is_some() { Sums::AddTo(out) } else { Sums::Overwrite(out) },
                    block.stride(),
                );
                epilogue.apply(path, block, out);
                Ok(())
            });
        }
        // One thread can write whole panels straight into the output.
        let mut out = Vec::with_capacity(x.rows * width);
        for rows in (0..x.rows).step_by(height).map(|it| it..x.rows.min(it + height)) {
            tpgate_base::progress::tick();
            for col in (0..width).step_by(group * PANEL) {
                let block = Block { rows: rows.clone(), cols: col..width.min(col + group * PANEL) };
                let start = start.map(|it| &it[rows.start * width + col..]);
                multiply(&block, Sums::Fill(&mut out.spare_capacity_mut()[col..], start), width);
            }
            // SAFETY: those blocks have filled all columns of these rows, which follow the earlier ones.
            unsafe { out.set_len(rows.end * width) };
            let first = rows.start * width;
            epilogue.apply(path, &Block { rows, cols: 0..width }, &mut out[first..]);
        }
        Ok(out)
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
                    self.multiply_range(cores.path, x, ranges, Sums::Overwrite(&mut sums), width);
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
