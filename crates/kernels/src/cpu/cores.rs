//! One rank's threads, and the ways in which a kernel divides its output among them.

use std::{mem::MaybeUninit, ops::Range, sync::Arc};

use anyhow::Result;
use rayon::prelude::*;

use super::Path;

/// A row-wise kernel computes about this many elements at a time, so that they stay in the L1 cache
/// from the first pass over them to the last.
const PIECE_ELEMENTS: usize = 2048;
/// An element of a row-wise kernel takes about as long as this many multiply-adds of a product.
const ELEMENT_COST: usize = 16;

/// The instruction set and the thread pool that one rank computes with.
#[derive(Clone)]
pub struct Cores {
    pub path: Path,
    pool: Option<Arc<rayon::ThreadPool>>,
}

/// A rectangle of a kernel's output.
pub(super) struct Block {
    pub rows: Range<usize>,
    pub cols: Range<usize>,
}

impl Cores {
    pub fn new(path: Path, threads: usize) -> Result<Self> {
        // The calling thread joins the pool, because handing each product to another thread would
        // cost a wake-up. A thread can belong to only one pool.
        let mut builder = rayon::ThreadPoolBuilder::new().num_threads(threads);
        if rayon::current_thread_index().is_none() {
            builder = builder.use_current_thread();
        }
        let pool = (threads > 1).then(|| builder.build());
        Ok(Self { path, pool: pool.transpose()?.map(Arc::new) })
    }

    pub fn threads(&self) -> usize {
        self.pool.as_ref().map_or(1, |pool| pool.current_num_threads())
    }

    /// How many threads should share `work` multiply-adds. Waking a thread costs about as much as
    /// 100,000 of them.
    pub(super) fn task_count(&self, work: usize) -> usize {
        self.threads().min(work / 100_000).max(1)
    }

    pub(super) fn map<T: Send>(
        &self,
        count: usize,
        task: impl Fn(usize) -> T + Send + Sync,
    ) -> Vec<T> {
        match &self.pool {
            Some(pool) if count > 1 => {
                pool.install(|| (0..count).into_par_iter().map(task).collect())
            }
            _ => (0..count).map(task).collect(),
        }
    }

    /// Computes an output of `cols` columns from a copy of `input`, a few whole rows at a time. `task`
    /// gets their range, and changes them in place.
    pub(super) fn by_rows(
        &self,
        input: &[f32],
        cols: usize,
        task: &(dyn Fn(Range<usize>, &mut [f32]) + Sync),
    ) -> Vec<f32> {
        let (mut out, cols) = (Vec::with_capacity(input.len()), cols.max(1));
        let height = (PIECE_ELEMENTS / cols).max(1);
        let compute = |(index, piece): (usize, &mut [MaybeUninit<f32>])| {
            let (first, length) = (index * height, piece.len());
            task(
                first..first + length / cols,
                piece.write_copy_of_slice(&input[first * cols..][..length]),
            );
        };
        let all = &mut out.spare_capacity_mut()[..input.len()];
        match &self.pool {
            Some(pool) if self.task_count(input.len() * ELEMENT_COST) > 1 => {
                pool.install(|| all.par_chunks_mut(height * cols).enumerate().for_each(compute))
            }
            _ => all.chunks_mut(height * cols).enumerate().for_each(compute),
        }
        // SAFETY: the pieces cover that many elements, and `compute` has filled each.
        unsafe { out.set_len(input.len()) };
        out
    }

    /// Computes an output of `rows` by `cols` in blocks of at most the given size. `task` puts a block
    /// in a buffer, and returns its row stride there. A thread reuses its buffer, which therefore stays
    /// in the cache, and the output is written only once. `work` is the cost in multiply-adds.
    pub(super) fn by_blocks<T: Copy + Send>(
        &self,
        [rows, cols]: [usize; 2],
        [height, width]: [usize; 2],
        work: usize,
        task: &(dyn Fn(Block, &mut Vec<T>) -> Result<usize> + Sync),
    ) -> Result<Vec<T>> {
        let mut out = Vec::with_capacity(rows * cols);
        if rows * cols == 0 {
            return Ok(out);
        }
        if rows == 1 && cols <= width {
            task(Block { rows: 0..1, cols: 0..cols }, &mut out)?;
            out.truncate(cols);
            return Ok(out);
        }
        // Each block is paired with its part of each of its rows in the output.
        let mut blocks = Vec::<(Block, Vec<&mut [MaybeUninit<T>]>)>::new();
        for (row, whole) in out.spare_capacity_mut()[..rows * cols].chunks_mut(cols).enumerate() {
            if row % height == 0 {
                blocks.extend((0..cols).step_by(width).map(|col| {
                    let (rows, cols) = (row..rows.min(row + height), col..cols.min(col + width));
                    (Block { rows: rows.clone(), cols }, Vec::with_capacity(rows.len()))
                }));
            }
            let of_row = &mut blocks[row / height * cols.div_ceil(width)..];
            of_row.iter_mut().zip(whole.chunks_mut(width)).for_each(|(it, part)| it.1.push(part));
        }
        let compute = |buffer: &mut Vec<T>, (block, parts): (Block, Vec<&mut [MaybeUninit<T>]>)| {
            let stride = task(block, buffer)?;
            for (row, part) in parts.into_iter().enumerate() {
                part.write_copy_of_slice(&buffer[row * stride..][..part.len()]);
            }
            anyhow::Ok(())
        };
        match &self.pool {
            Some(pool) if blocks.len() > 1 && self.task_count(work) > 1 => {
                pool.install(|| blocks.into_par_iter().try_for_each_init(Vec::new, compute))?
            }
            _ => {
                let mut buffer = Vec::new();
                blocks.into_iter().try_for_each(|block| compute(&mut buffer, block))?
            }
        }
        // SAFETY: the parts cover the first `rows * cols` elements, and `compute` has filled each.
        unsafe { out.set_len(rows * cols) };
        Ok(out)
    }
}
