//! Unpacks the integers of AWQ and GPTQ, which store a matrix transposed.

use std::ops::Range;

use super::Scales;
use crate::quantization::{PackedFormat, Packing};

pub struct Packed {
    pub packing: Packing,
    pub rows: usize,
    pub words: Vec<u32>,
    pub zeros: Vec<u32>,
}

impl Packed {
    /// Where a row's field is, among words that each hold neighbouring rows: a word and a shift.
    /// AWQ puts the even rows into the low half of a word, and the odd rows into the high half.
    fn place_of_row(&self, row: usize) -> (usize, usize) {
        let per_word = 32 / self.packing.bits;
        let field = match self.packing.format {
            PackedFormat::Awq => row % per_word / 2 + row % 2 * per_word / 2,
            PackedFormat::Gptq | PackedFormat::GptqV2 => row % per_word,
        };
        (row / per_word, field * self.packing.bits)
    }

    pub fn unpack(&self, scales: &Scales, rows: &[usize], cols: Range<usize>) -> Vec<f32> {
        let Packing { format, bits, .. } = self.packing;
        let (mask, per_word) = ((1u32 << bits) - 1, 32 / bits);
        let (row_words, width) = (self.rows.div_ceil(per_word), cols.len());
        let places: Vec<_> = rows.iter().map(|&row| self.place_of_row(row)).collect();
        // GPTQModel stores each zero point less 1, by subtracting from the whole word. A zero point
        // of 0 then borrows from the next field, so the ones are added back to the whole word too.
        let ones = if format == PackedFormat::Gptq { u32::MAX / mask } else { 0 };
        let of_group = |group: usize| {
            rows.iter().zip(&places).map(move |(&row, &(word, shift))| {
                let zero = self.zeros[group * row_words + word].wrapping_add(ones) >> shift & mask;
                (zero as f32, scales.at(row, group))
            })
        };
        let groups: Vec<_> = (0..self.zeros.len() / row_words).flat_map(of_group).collect();
        let mut values = vec![0.0; rows.len() * width];
        for (at, col) in cols.enumerate() {
            let group = &groups[scales.group_of[col] * rows.len()..][..rows.len()];
            let (first_word, col_shift) = (col / per_word * self.rows, col % per_word * bits);
            for (index, &(zero, scale)) in group.iter().enumerate() {
                let field = match format {
                    PackedFormat::Awq => {
                        self.words[col * row_words + places[index].0] >> places[index].1
                    }
                    _ => self.words[first_word + rows[index]] >> col_shift,
                };
                values[index * width + at] = ((field & mask) as f32 - zero) * scale;
            }
        }
        values
    }
}
