//! Turns quantised weights into floats.
//!
//! An element's scale is found from its position in the whole matrix, so a slice may start or end
//! inside a block or a group.

use std::{ops::Range, sync::Arc};

use anyhow::{Result, bail, ensure};
use tpgate_numerics::{
    precision::Precision,
    weight::{Weight, widen},
};

use super::{Tensors, encoding::Encoding};
use crate::{
    layout::{TensorSlice, TensorSpec},
    lock,
    quantization::{PackedFormat, Packing},
};

/// How many rows are unpacked together. Their words are neighbours in a packed tensor.
const ROWS_AT_ONCE: usize = 16;

/// The scales of one matrix.
#[derive(Clone)]
pub struct Scales {
    /// How many columns make a group.
    pub group_size: usize,
    /// The group that each column belongs to.
    pub group_of: Vec<usize>,
    values: Vec<f32>,
    rows_per_scale: usize,
    /// Where the matrix begins among the rows that the scales cover.
    first_row: usize,
    /// The distances in `values` from one block of rows to the next, and from one group to the next.
    strides: [usize; 2],
}

impl Scales {
    pub fn at(&self, row: usize, group: usize) -> f32 {
        self.values[(self.first_row + row) / self.rows_per_scale * self.strides[0]
            + group * self.strides[1]]
    }
}

pub(super) struct Quantized {
    scales: Scales,
    /// It is absent for FP8, whose values are read as they are needed.
    packed: Option<Packed>,
}

struct Packed {
    packing: Packing,
    rows: usize,
    words: Vec<u32>,
    zeros: Vec<u32>,
}

fn decode_e4m3(byte: u8) -> f32 {
    let (exponent, fraction) = (i32::from(byte >> 3 & 15), f32::from(byte & 7) / 8.0);
    let size = match (exponent, byte & 7) {
        (15, 7) => f32::NAN,
        (0, _) => fraction / 64.0,
        _ => (1.0 + fraction) * 2f32.powi(exponent - 7),
    };
    if byte >= 128 { -size } else { size }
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

    fn unpack(&self, scales: &Scales, rows: &[usize], cols: Range<usize>) -> Vec<f32> {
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

impl Tensors {
    /// A tensor's bytes, or those of one index of its first dimension, padded to whole words.
    pub(super) fn words(&self, name: &str, index: Option<usize>) -> Result<Vec<u32>> {
        let entry = self.entry(name)?;
        let length = entry.bytes.len() / index.map_or(1, |_| entry.shape[0]);
        let (mut words, start) =
            (vec![0; length.div_ceil(4)], entry.bytes.start + index.unwrap_or(0) * length);
        let bytes = &mut bytemuck::cast_slice_mut(&mut words)[..length];
        self.unless_changed(entry, self.read_at(entry, start, bytes))?;
        Ok(words)
    }

    fn floats(&self, name: &str, index: Option<usize>) -> Result<Vec<f32>> {
        let precision = self.stored_as(name).unwrap_or(Precision::Fp32);
        Ok(widen(precision, bytemuck::cast_slice(&self.words(name, index)?)))
    }

    fn read_quantized(&self, spec: &TensorSpec) -> Result<Quantized> {
        let (rows, cols) = (spec.shape[0], spec.width());
        let in_order =
            |group_size: usize| (0..cols).map(|col| col / group_size).collect::<Vec<_>>();
        match self.encoding(spec)? {
            Encoding::Float => bail!("`{}` is not quantised", spec.name),
            Encoding::Fp8(name, [rows_per_scale, group_size]) => {
                let scales = Scales {
                    group_size,
                    group_of: in_order(group_size),
                    values: self.floats(&name, spec.fused.as_ref().map(|part| part.expert))?,
                    rows_per_scale,
                    first_row: spec.fused.as_ref().map_or(0, |part| part.first_row),
                    strides: [cols.div_ceil(group_size), 1],
                };
                Ok(Quantized { scales, packed: None })
            }
            Encoding::Packed(module, packing) => {
                let (name, group_size) =
                    (|part| format!("{module}.{part}"), packing.group_size.unwrap_or(cols));
                let mut group_of = in_order(group_size);
                if self.has(&name("g_idx")) {
                    let stored =
                        self.words(&name("g_idx"), None)?.into_iter().map(|it| it as usize);
                    let (label, groups) = (&self.label, cols.div_ceil(group_size));
                    ensure!(
                        packing.desc_act || stored.clone().eq(group_of),
                        "{label}: tensor `{module}.g_idx` reorders the columns, and `desc_act` is \
                         false; engines differ in which they follow, so correct the config"
                    );
                    group_of = stored.collect();
                    ensure!(
                        group_of.iter().all(|group| *group < groups),
                        "{label}: tensor `{module}.g_idx` names a group beyond the {groups} that \
                         have scales; copy or download it again"
                    );
                }
                let values = self.floats(&name("scales"), None)?;
                let scales = Scales {
                    group_size,
                    group_of,
                    values,
                    rows_per_scale: 1,
                    first_row: 0,
                    strides: [1, rows],
                };
                let (words, zeros) =
                    (self.words(&name("qweight"), None)?, self.words(&name("qzeros"), None)?);
                Ok(Quantized { scales, packed: Some(Packed { packing, rows, words, zeros }) })
            }
        }
    }

    fn quantized(&self, spec: &TensorSpec) -> Result<Arc<Quantized>> {
        let mut last = lock(&self.last_quantized);
        let quantized = match last.take().filter(|(name, _)| *name == spec.name) {
            Some((_, quantized)) => quantized,
            None => Arc::new(self.read_quantized(spec)?),
        };
        *last = Some((spec.name.clone(), quantized.clone()));
        Ok(quantized)
    }

    /// The scales of a matrix, if it is quantised.
    pub fn scales(&self, spec: &TensorSpec) -> Result<Option<Scales>> {
        let is_quantized = self.stored_as(spec.stored().0).is_none();
        is_quantized.then(|| Ok(self.quantized(spec)?.scales.clone())).transpose()
    }

    pub(super) fn dequantize(
        &self,
        spec: &TensorSpec,
        slice: &TensorSlice,
        precision: Precision,
    ) -> Result<Weight> {
        let (quantized, width) = (self.quantized(spec)?, slice.cols.len());
        let (scales, rows) =
            (&quantized.scales, Vec::from_iter(slice.rows.iter().cloned().flatten()));
        let mut weight = Weight::zeros(rows.len(), width, precision);
        if let Some(packed) = &quantized.packed {
            for (index, rows) in rows.chunks(ROWS_AT_ONCE).enumerate() {
                let values = packed.unpack(scales, rows, slice.cols.clone());
                weight.set(index * ROWS_AT_ONCE * width, &values);
            }
            return Ok(weight);
        }
        let (entry, mut bytes) = (self.entry(spec.stored().0)?, vec![0; rows.len() * width]);
        self.unless_changed(entry, self.copy(entry, spec, slice, &mut bytes))?;
        let table: Vec<f32> = (0..=255).map(decode_e4m3).collect();
        for (index, (&row, bytes)) in rows.iter().zip(bytes.chunks_exact(width)).enumerate() {
            let of_row: Vec<f32> =
                (0..scales.strides[0]).map(|group| scales.at(row, group)).collect();
            let value = |(&byte, &group): (&u8, &usize)| table[usize::from(byte)] * of_row[group];
            let groups = &scales.group_of[slice.cols.clone()];
            weight.set(index * width, &Vec::from_iter(bytes.iter().zip(groups).map(value)));
        }
        Ok(weight)
    }
}
