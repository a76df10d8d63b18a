//! The coarse types in which an engine may keep its weights or its cache without declaring it.

use serde::{Deserialize, Serialize};

use crate::precision::{Precision, round_bf16};

/// The values that share one scale.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Scales {
    Tensor,
    Row,
    /// Squares of 128 rows and columns.
    Block,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::Display)]
pub enum Coarse {
    #[strum(to_string = "bf16")]
    Bf16,
    #[strum(to_string = "FP8 (e4m3)")]
    E4m3(Option<Scales>),
    #[strum(to_string = "FP8 (e5m2)")]
    E5m2,
    #[strum(to_string = "INT8")]
    Int8(Scales),
    /// These two are GGUF's types, in which 32 neighbours in a row share a scale.
    Q8_0,
    Q4_0,
}

/// Rounds a value below 2²² with ties to even. The standard function is a call into libm on x86.
fn to_integer(value: f32) -> f32 {
    const SHIFTER: f32 = 1.5 * (1 << 23) as f32;
    (value + SHIFTER) - SHIFTER
}

/// Rounds to `bits` bits of fraction, in steps no finer than those at `smallest_normal`.
pub(crate) fn round_small_float(value: f32, bits: i32, smallest_normal: f32, largest: f32) -> f32 {
    let power = f32::from_bits(value.to_bits() & 0x7f80_0000).max(smallest_normal);
    let step = power / (1 << bits) as f32;
    (to_integer(value / step) * step).clamp(-largest, largest)
}

impl Coarse {
    pub(crate) fn round(self, value: f32) -> f32 {
        match self {
            Self::Bf16 => round_bf16(value),
            Self::E4m3(_) => round_small_float(value, 3, 1.0 / 64.0, 448.0),
            Self::E5m2 => round_small_float(value, 2, 1.0 / 16_384.0, 57_344.0),
            Self::Int8(_) => to_integer(value.clamp(-128.0, 127.0)),
            Self::Q8_0 => value.round(),
            Self::Q4_0 => (value + 0.5).floor().min(7.0),
        }
    }

    /// The value to which a scale maps the largest of its own, in FP8 (e4m3) or INT8.
    pub(crate) fn largest(self) -> f32 {
        if matches!(self, Self::Int8(_)) { 127.0 } else { 448.0 }
    }

    /// Q8_0 maps the largest size to 127, and Q4_0 maps the value of the largest size to -8. The
    /// scale is stored in fp16.
    fn round_gguf_block(self, block: &mut [f32]) {
        let extreme = block
            .iter()
            .fold(1e-30, |most: f32, it| if it.abs() > most.abs() { *it } else { most });
        let scale = if self == Self::Q8_0 { extreme.abs() / 127.0 } else { extreme / -8.0 };
        let mut stored = [scale];
        Precision::Fp16.round_all(&mut stored);
        block.iter_mut().for_each(|value| *value = self.round(*value / scale) * stored[0]);
    }

    /// Rounds a matrix. A scale maps the largest of its values to the largest of the type.
    pub fn round_all(self, values: &mut [f32], cols: usize) {
        let scales = match self {
            Self::E4m3(Some(scales)) | Self::Int8(scales) => scales,
            Self::Q8_0 | Self::Q4_0 => {
                let blocks = values.chunks_mut(cols).flat_map(|row| row.chunks_mut(32));
                return blocks.for_each(|block| self.round_gguf_block(block));
            }
            _ => return values.iter_mut().for_each(|value| *value = self.round(*value)),
        };
        let (height, width) = match scales {
            Scales::Tensor => (values.len() / cols, cols),
            Scales::Row => (1, cols),
            Scales::Block => (128, 128),
        };
        for rows in values.chunks_mut(height * cols) {
            for columns in (0..cols).step_by(width).map(|first| first..cols.min(first + width)) {
                let group = rows.chunks(cols).flat_map(|row| &row[columns.clone()]);
                let scale = group.fold(1e-30, |most: f32, it| most.max(it.abs())) / self.largest();
                let group = rows.chunks_mut(cols).flat_map(|row| &mut row[columns.clone()]);
                group.for_each(|value| *value = self.round(*value / scale) * scale);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rounded(to: Coarse, mut values: [f32; 4]) -> [f32; 4] {
        to.round_all(&mut values, 2);
        values
    }

    #[test]
    fn ties_go_to_even_and_the_ends_of_the_range_hold() {
        assert_eq!(
            rounded(Coarse::E4m3(None), [1.0625, -1.19, 0.003, 1e3]),
            [1.0, -1.25, 0.00390625, 448.0]
        );
        assert_eq!(rounded(Coarse::E5m2, [1.125, 1.375, 0.0, -5.1]), [1.0, 1.5, 0.0, -5.0]);
    }

    #[test]
    fn q4_0_has_one_step_more_on_the_side_of_its_largest_value() {
        assert_eq!(rounded(Coarse::Q4_0, [8.0, -7.9, -4.0, 1.2]), [8.0, -7.0, -4.0, 1.0]);
        assert_eq!(rounded(Coarse::Q8_0, [127.0, 2.5, 0.0, 0.0]), [127.0, 3.0, 0.0, 0.0]);
    }

    #[test]
    fn a_scale_covers_its_own_values() {
        let values = [254.0, 2.6, 127.0, 2.6];
        assert_eq!(rounded(Coarse::Int8(Scales::Row), values), [254.0, 2.0, 127.0, 3.0]);
        assert_eq!(rounded(Coarse::Int8(Scales::Tensor), values), [254.0, 2.0, 128.0, 2.0]);
    }
}
