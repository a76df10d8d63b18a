//! A weight matrix, or a slice of one, held in host memory as f32, fp16 or bf16.

use std::ops::Range;

use anyhow::Result;
use half::{bf16, f16, slice::HalfFloatSliceExt};

use crate::{heap::AlignedWords, precision::Precision};

/// A matrix in row-major order. A vector of `n` values has `n` rows and one column.
#[derive(Clone, Debug)]
pub struct Weight {
    pub rows: usize,
    pub cols: usize,
    pub precision: Precision,
    words: AlignedWords,
}

impl Weight {
    pub fn zeros(rows: usize, cols: usize, precision: Precision) -> Self {
        // The allocation is rounded up to a multiple of 16 rows, so that a back end can pad the
        // matrix without copying it.
        let words =
            AlignedWords::zeros((rows.next_multiple_of(16) * cols * precision.bytes()).div_ceil(4));
        Self { rows, cols, precision, words }
    }

    pub fn from_f32(rows: usize, cols: usize, precision: Precision, values: &[f32]) -> Self {
        let mut weight = Self::zeros(rows, cols, precision);
        weight.set(0, values);
        weight
    }

    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.rows * self.cols * self.precision.bytes()]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let length = self.bytes().len();
        &mut bytemuck::cast_slice_mut(&mut self.words)[..length]
    }

    /// The elements, followed by zero rows up to a multiple of 16.
    pub fn into_padded_words(self) -> AlignedWords {
        self.words
    }

    /// Rounds `values` to the matrix's precision and stores them, starting at element `start`.
    pub fn set(&mut self, start: usize, values: &[f32]) {
        let (span, words) = (start..start + values.len(), &mut self.words[..]);
        match self.precision {
            Precision::Fp32 => bytemuck::cast_slice_mut(words)[span].copy_from_slice(values),
            Precision::Fp16 => {
                bytemuck::cast_slice_mut::<_, f16>(words)[span].convert_from_f32_slice(values);
            }
            Precision::Bf16 => {
                bytemuck::cast_slice_mut::<_, bf16>(words)[span].convert_from_f32_slice(values);
            }
        }
    }

    pub fn row(&self, row: usize) -> Vec<f32> {
        let width = self.cols * self.precision.bytes();
        widen(self.precision, &self.bytes()[row * width..][..width])
    }

    /// Copies these columns of the given ranges of rows into a new matrix.
    pub fn select(&self, rows: &[Range<usize>], cols: Range<usize>) -> Self {
        let (size, count) = (self.precision.bytes(), rows.iter().map(Range::len).sum());
        let mut selected = Self::zeros(count, cols.len(), self.precision);
        let width = cols.len() * size;
        let to = selected.bytes_mut().chunks_exact_mut(width.max(1));
        for (to, row) in to.zip(rows.iter().cloned().flatten()) {
            to.copy_from_slice(&self.bytes()[(row * self.cols + cols.start) * size..][..width]);
        }
        selected
    }

    /// Copies the rows of `from` into this matrix, starting at row `first_row`. Each row of `from`
    /// is read from column `first_col` on.
    pub fn fill(&mut self, first_row: usize, from: &Weight, first_col: usize) {
        let size = self.precision.bytes();
        let width = self.cols * size;
        let rows = self.bytes_mut()[first_row * width..].chunks_exact_mut(width);
        for (to, from) in rows.zip(from.bytes().chunks_exact(from.cols * size)) {
            to.copy_from_slice(&from[first_col * size..][..width]);
        }
    }

    /// Returns a digest of each row, which changes if any single element does. The digest is a
    /// wrapping sum, so a back end can compute it from its own layout and in any order.
    #[inline(always)]
    pub fn row_digests(&self) -> Vec<u32> {
        #[inline(always)]
        fn digests<T: Copy>(all: &[T], keys: &[u32], word: impl Fn(T) -> u32) -> Vec<u32> {
            let mut digests = vec![0u32; all.len() / keys.len()];
            for (digest, row) in digests.iter_mut().zip(all.chunks_exact(keys.len())) {
                for (&element, &key) in row.iter().zip(keys) {
                    *digest = digest.wrapping_add(word(element).wrapping_mul(key));
                }
            }
            digests
        }
        let keys: Vec<u32> = (0..self.cols).map(column_key).collect();
        match self.precision {
            Precision::Fp32 => digests(bytemuck::cast_slice(self.bytes()), &keys, fold_word),
            _ => digests::<u16>(bytemuck::cast_slice(self.bytes()), &keys, u32::from),
        }
    }
}

/// A weight matrix that has not been loaded. Its rows are read from the checkpoint on demand.
pub struct LazyWeight {
    pub rows: usize,
    pub cols: usize,
    reader: Box<dyn Fn(Range<usize>) -> Result<Weight> + Send + Sync>,
}

impl LazyWeight {
    pub fn new(
        rows: usize,
        cols: usize,
        reader: impl Fn(Range<usize>) -> Result<Weight> + Send + Sync + 'static,
    ) -> Self {
        Self { rows, cols, reader: Box::new(reader) }
    }

    pub fn read(&self, rows: Range<usize>) -> Result<Weight> {
        (self.reader)(rows)
    }
}

/// Converts `bytes`, which hold aligned values of type `precision`, to f32.
pub fn widen(precision: Precision, bytes: &[u8]) -> Vec<f32> {
    match precision {
        Precision::Fp32 => bytemuck::cast_slice(bytes).to_vec(),
        Precision::Fp16 => bytemuck::cast_slice::<_, f16>(bytes).to_f32_vec(),
        Precision::Bf16 => {
            let halves: &[u16] = bytemuck::cast_slice(bytes);
            halves.iter().map(|it| f32::from_bits(u32::from(*it) << 16)).collect()
        }
    }
}

/// The two multipliers in [`column_key`].
pub const KEY_FACTORS: [u32; 2] = [0x9e37_79b1, 0x85eb_ca6b];

/// A pseudo-random multiplier for a column. It is odd, so that two different values still differ
/// after a wrapping multiplication by it.
#[inline(always)]
pub fn column_key(column: usize) -> u32 {
    let mixed = (column as u32).wrapping_add(1).wrapping_mul(KEY_FACTORS[0]);
    let mixed = (mixed ^ (mixed >> 15)).wrapping_mul(KEY_FACTORS[1]);
    (mixed ^ (mixed >> 13)) | 1
}

/// XORs the high half of a word into the low half. Without this, two flipped sign bits in one row
/// would cancel in the 32-bit sum of its digest.
#[inline(always)]
pub fn fold_word(bits: u32) -> u32 {
    bits ^ (bits >> 16)
}
