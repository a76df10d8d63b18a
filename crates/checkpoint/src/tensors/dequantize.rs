//! Turns quantised weights into floats.
//!
//! An element's scale is found from its position in the whole matrix, so a slice may start or end
//! inside a block or a group.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use safetensors::Dtype;
use tpgate_numerics::{
    precision::Precision,
    weight::{Weight, widen},
};

use super::{
    Tensors,
    encoding::{ByRows, Element, Encoding, GlobalScale, Order},
    float_type,
    packed::Packed,
};
use crate::layout::{TensorSlice, TensorSpec};

/// How many rows are unpacked together. Their words are neighbours in a packed tensor.
const ROWS_AT_ONCE: usize = 16;

/// The scales of one matrix.
pub struct Scales {
    /// How many columns make a group.
    pub group_size: usize,
    /// The group that each column belongs to.
    pub group_of: Vec<usize>,
    values: Vec<f32>,
    rows_per_scale: usize,
    /// The distances in `values` from one block of rows to the next, and from one group to the next.
    strides: [usize; 2],
}

impl Scales {
    fn index(&self, row: usize, group: usize) -> usize {
        row / self.rows_per_scale * self.strides[0] + group * self.strides[1]
    }

    pub fn at(&self, row: usize, group: usize) -> f32 {
        self.values[self.index(row, group)]
    }

    fn groups(&self) -> usize {
        self.group_of.len().div_ceil(self.group_size)
    }
}

pub(super) struct Quantized {
    scales: Scales,
    values: Values,
}

enum Values {
    Packed(Packed),
    /// They are read as they are needed. The zero points, if there are any, lie as the scales do.
    ByRows(Box<ByRows>, Vec<f32>),
}

impl Element {
    fn decode(self, field: u8) -> f32 {
        match self {
            Self::E4m3 => {
                let (exponent, fraction) = (i32::from(field >> 3 & 15), f32::from(field & 7) / 8.0);
                let size = match (exponent, field & 7) {
                    (15, 7) => f32::NAN,
                    (0, _) => fraction / 64.0,
                    _ => (1.0 + fraction) * 2f32.powi(exponent - 7),
                };
                if field >= 128 { -size } else { size }
            }
            Self::E2m1 => {
                let size = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(field & 7)];
                if field & 8 > 0 { -size } else { size }
            }
            Self::Signed => f32::from(field as i8),
            Self::Offset(bits) => f32::from(field) - (1 << (bits - 1)) as f32,
        }
    }

    /// One of the fields in some bytes, which are counted from the lowest bits up.
    fn field(self, bytes: &[u8], index: usize) -> u8 {
        let bits = self.bits();
        bytes[index * bits / 8] >> (index * bits % 8) & u8::MAX >> (8 - bits)
    }
}

fn decode_e8m0(byte: u8) -> f32 {
    if byte == u8::MAX { f32::NAN } else { 2f64.powi(i32::from(byte) - 127) as f32 }
}

impl Tensors {
    /// A tensor's bytes, or those of one expert's part, padded to whole words.
    pub(super) fn words(&self, name: &str, expert: Option<usize>) -> Result<Vec<u32>> {
        let entry = self.entry(name)?;
        let part = entry.part(expert);
        let mut words = vec![0; part.len().div_ceil(4)];
        let bytes = &mut bytemuck::cast_slice_mut(&mut words)[..part.len()];
        self.unless_changed(entry, self.read_at(entry, part.start, bytes))?;
        Ok(words)
    }

    /// The values of a tensor of scales. A byte stands for a power of two.
    pub(super) fn floats(&self, name: &str, expert: Option<usize>) -> Result<Vec<f32>> {
        let (dtype, words) = (self.entry(name)?.dtype, self.words(name, expert)?);
        let bytes: &[u8] = bytemuck::cast_slice(&words);
        Ok(match float_type(dtype) {
            Some(precision) => widen(precision, bytes),
            None if dtype == Dtype::F8_E4M3 => {
                bytes.iter().map(|it| Element::E4m3.decode(*it)).collect()
            }
            None => bytes.iter().copied().map(decode_e8m0).collect(),
        })
    }

    /// The group of each column.
    fn group_of(&self, order: Option<&Order>, cols: usize, size: usize) -> Result<Vec<usize>> {
        let in_order = Vec::from_iter((0..cols).map(|col| col / size));
        let Some(Order { tensor, denial, is_reordered }) = order else { return Ok(in_order) };
        let (stored, label, groups) = (self.words(tensor, None)?, &self.label, cols.div_ceil(size));
        // compressed-tensors fills the tensor with -1 until it has an order.
        if !is_reordered && stored.iter().all(|it| *it == u32::MAX) {
            return Ok(in_order);
        }
        let stored = Vec::from_iter(stored.into_iter().map(|it| it as usize));
        ensure!(
            *is_reordered || stored == in_order,
            "{label}: tensor `{tensor}` reorders the columns, and {denial}; engines differ in \
             which they follow, so correct the config"
        );
        ensure!(
            stored.iter().all(|group| *group < groups),
            "{label}: tensor `{tensor}` names a group beyond the {groups} that have scales; copy or \
             download it again"
        );
        Ok(stored)
    }

    /// The zero point that goes with each scale. Packed ones have neighbouring rows in one word.
    fn zero_points(&self, of: &ByRows, blocks: [usize; 2]) -> Result<Vec<f32>> {
        let Some(name) = &of.zero_points else { return Ok(Vec::new()) };
        let (words, [rows, groups]) = (self.words(name, None)?, blocks);
        let is_packed = self.entry(name)?.dtype == Dtype::I32;
        let (element, per_word) = (of.element, 32 / of.element.bits());
        let zero = |at: usize| match (is_packed, at / groups) {
            (true, row) => {
                let word = words[row / per_word * groups + at % groups].to_le_bytes();
                element.decode(element.field(&word, row % per_word))
            }
            (false, _) => Element::Signed.decode(bytemuck::cast_slice(&words)[at]),
        };
        Ok((0..rows * groups).map(zero).collect())
    }

    fn read_quantized(&self, spec: &TensorSpec) -> Result<Quantized> {
        let ([rows, cols], (expert, is_transposed)) = (spec.stored_matrix(), spec.place());
        match self.encoding(spec)? {
            Encoding::Float => bail!("`{}` is not quantised", spec.name),
            Encoding::ByRows(of) => {
                let [rows_per_scale, group_size] = of.block;
                let blocks = [rows.div_ceil(rows_per_scale), cols.div_ceil(group_size)];
                let mut values = self.floats(&of.scales, expert)?;
                if let Some(GlobalScale { tensor, divides }) = &of.global_scale {
                    let by = self.floats(tensor, None)?[0];
                    values
                        .iter_mut()
                        .for_each(|it| *it = if *divides { *it / by } else { *it * by });
                }
                let strides = if is_transposed { [1, blocks[0]] } else { [blocks[1], 1] };
                let group_of = self.group_of(of.order.as_ref(), cols, group_size)?;
                let scales = Scales { group_size, group_of, values, rows_per_scale, strides };
                let zeros = self.zero_points(&of, blocks)?;
                Ok(Quantized { scales, values: Values::ByRows(of, zeros) })
            }
            Encoding::Packed(module, packing, order) => {
                let name = |part| format!("{module}.{part}");
                let group_size = packing.group_size.unwrap_or(cols);
                let group_of = self.group_of(order.as_ref(), cols, group_size)?;
                let (values, strides) = (self.floats(&name("scales"), None)?, [1, rows]);
                let scales = Scales { group_size, group_of, values, rows_per_scale: 1, strides };
                let (words, zeros) =
                    (self.words(&name("qweight"), None)?, self.words(&name("qzeros"), None)?);
                Ok(Quantized {
                    scales,
                    values: Values::Packed(Packed { packing, rows, words, zeros }),
                })
            }
        }
    }

    fn quantized(&self, spec: &TensorSpec) -> Result<Arc<Quantized>> {
        self.last_quantized.get(spec, || self.read_quantized(spec))
    }

    /// The scales of a matrix, if it is quantised.
    pub fn scales(&self, spec: &TensorSpec) -> Result<Option<Scales>> {
        if self.stored_as(spec.stored().0).is_some() {
            return Ok(None);
        }
        let all = &self.quantized(spec)?.scales;
        let rows = spec.stored_slice(&spec.whole()).rows.into_iter().flatten();
        let of_row = |row| (0..all.groups()).map(move |group| all.at(row, group));
        Ok(Some(Scales {
            group_size: all.group_size,
            group_of: all.group_of.clone(),
            values: rows.flat_map(of_row).collect(),
            rows_per_scale: 1,
            strides: [all.groups(), 1],
        }))
    }

    /// The slice's rows are those of the stored tensor.
    pub(super) fn dequantize(
        &self,
        spec: &TensorSpec,
        slice: &TensorSlice,
        precision: Precision,
    ) -> Result<Weight> {
        let (Quantized { scales, values }, cols) = (&*self.quantized(spec)?, &slice.cols);
        let rows = Vec::from_iter(slice.rows.iter().cloned().flatten());
        let mut weight = Weight::zeros(rows.len(), cols.len(), precision);
        let (of, zeros) = match values {
            Values::ByRows(of, zeros) => (of, zeros),
            Values::Packed(packed) => {
                for (index, rows) in rows.chunks(ROWS_AT_ONCE).enumerate() {
                    let values = packed.unpack(scales, rows, cols.clone());
                    weight.set(index * ROWS_AT_ONCE * cols.len(), &values);
                }
                return Ok(weight);
            }
        };
        // A slice may begin or end in the middle of a byte.
        let (element, per_byte) = (of.element, 8 / of.element.bits());
        let span = cols.start / per_byte..cols.end.div_ceil(per_byte);
        let mut bytes = vec![0; rows.len() * span.len()];
        self.copy(self.entry(&of.values)?, spec, &slice.rows, span.clone(), &mut bytes)?;
        let table = Vec::from_iter((0..=u8::MAX).map(|it| element.decode(it)));
        for (index, (&row, bytes)) in
            rows.iter().zip(bytes.chunks_exact(span.len().max(1))).enumerate()
        {
            let places = (0..scales.groups()).map(|group| scales.index(row, group));
            let of_group = Vec::from_iter(
                places.map(|at| (*zeros.get(at).unwrap_or(&0.0), scales.values[at])),
            );
            let value = |(at, &group): (usize, &usize)| {
                let (zero, scale) = of_group[group];
                (table[usize::from(element.field(bytes, at))] - zero) * scale
            };
            let groups = &scales.group_of[cols.clone()];
            let mut values = Vec::from_iter((cols.start % per_byte..).zip(groups).map(value));
            of.unpacked_to.round_all(&mut values);
            weight.set(index * cols.len(), &values);
        }
        Ok(weight)
    }
}
