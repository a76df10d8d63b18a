//! A weight matrix, or a cut of one, in host memory and in its stored type.

use std::ops::Range;

use anyhow::Result;
use half::{bf16, f16, slice::HalfFloatSliceExt};

use crate::{heap::Words, precision::Precision};

/// Row-major elements. A vector of `n` values is a matrix of `n` rows and one column.
#[derive(Clone, Debug)]
pub struct Weight {
    pub rows: usize,
    pub cols: usize,
    pub precision: Precision,
    words: Words,
}

impl Weight {
    pub fn zeros(rows: usize, cols: usize, precision: Precision) -> Self {
        // Spare rows let a back end pad the matrix without moving it.
        let words =
            Words::zeros((rows.next_multiple_of(16) * cols * precision.bytes()).div_ceil(4));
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
    pub fn into_padded_words(self) -> Words {
        self.words
    }

    /// Stores `values`, rounded, from element `start` on.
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

    /// Fills the rows from `first_row` on with those of `from`, starting at its `first_col`.
    pub fn fill(&mut self, first_row: usize, from: &Weight, first_col: usize) {
        let size = self.precision.bytes();
        let width = self.cols * size;
        let rows = self.bytes_mut()[first_row * width..].chunks_exact_mut(width);
        for (to, from) in rows.zip(from.bytes().chunks_exact(from.cols * size)) {
            to.copy_from_slice(&from[first_col * size..][..width]);
        }
    }

    /// One number for each row, which any change to a single element alters. It is a sum, so a
    /// back end gets the same number from its own layout and in its own order.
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

/// A matrix that is still in its file.
pub struct Unread {
    pub rows: usize,
    pub cols: usize,
    reader: Box<dyn Fn(Range<usize>) -> Result<Weight> + Send + Sync>,
}

impl Unread {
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

/// The values that aligned `bytes` of this type stand for.
pub fn widen(precision: Precision, bytes: &[u8]) -> Vec<f32> {
    match precision {
        Precision::Fp32 => bytemuck::cast_slice(bytes).to_vec(),
        Precision::Fp16 => bytemuck::cast_slice::<_, f16>(bytes).to_f32_vec(),
        Precision::Bf16 => bytemuck::cast_slice::<_, bf16>(bytes).to_f32_vec(),
    }
}

/// An odd, well-mixed multiplier for a column. Odd, so that multiplying by it loses nothing.
#[inline(always)]
pub fn column_key(column: usize) -> u32 {
    let mixed = (column as u32).wrapping_add(1).wrapping_mul(0x9e37_79b1);
    let mixed = (mixed ^ (mixed >> 15)).wrapping_mul(0x85eb_ca6b);
    (mixed ^ (mixed >> 13)) | 1
}

/// Moves the high bits down, where two flipped signs cannot cancel in a 32-bit sum.
#[inline(always)]
pub fn fold_word(bits: u32) -> u32 {
    bits ^ (bits >> 16)
}
