//! The floating-point types that weights are stored in and activations are rounded to.

use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::weight::column_key;

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    JsonSchema,
    strum::Display,
)]
#[strum(serialize_all = "lowercase")]
#[serde(try_from = "String", into = "String")]
#[schemars(description = "fp32, bf16 or fp16; float32, bfloat16, half and the like also work")]
pub enum Precision {
    // Declared from finest to coarsest, so that `max` gives the coarser of two.
    #[default]
    Fp32,
    Fp16,
    Bf16,
}

impl Precision {
    pub fn bytes(self) -> usize {
        if self == Self::Fp32 { 4 } else { 2 }
    }

    /// The most that rounding changes a normal value, relative to its size.
    pub fn roundoff(self) -> f32 {
        match self {
            Self::Fp32 => f32::EPSILON / 2.0,
            Self::Fp16 => 1.0 / 2048.0,
            Self::Bf16 => 1.0 / 256.0,
        }
    }

    /// The norm of a row of the smallest normal values, if activations come near those. A smaller
    /// row is rounded as coarsely as that one.
    pub fn underflow_norm(self, cols: usize) -> f64 {
        if self == Self::Fp16 { (cols as f64).sqrt() / 16_384.0 } else { 0.0 }
    }

    /// How far to move a value so that it rounds to one of its two neighbours: by the first number
    /// times its size, and by at least the second, which is the step between subnormal values.
    pub fn perturbation(self) -> (f32, f32) {
        match self {
            Self::Fp32 => (0.75 * f32::EPSILON, 0.0),
            Self::Fp16 => (0.75 / 1024.0, 1.0 / 16_777_216.0),
            Self::Bf16 => (0.75 / 128.0, 0.0),
        }
    }

    /// Moves each value up or down by about one step of this type, as `key` decides.
    #[inline(always)]
    pub fn perturb_all(self, values: &mut [f32], key: u32) {
        let (relative, smallest) = self.perturbation();
        for (at, value) in values.iter_mut().enumerate() {
            let sign = column_key(key.wrapping_add(at as u32) as usize) & 1 << 31;
            *value += f32::from_bits((value.abs() * relative).max(smallest).to_bits() | sign);
        }
        self.round_all(values);
    }

    /// Rounds to the nearest value of this type, ties to even.
    #[inline(always)]
    pub fn round_all(self, values: &mut [f32]) {
        match self {
            Self::Fp32 => {}
            Self::Fp16 => values.iter_mut().for_each(|value| *value = round_fp16(*value)),
            Self::Bf16 => values.iter_mut().for_each(|value| *value = round_bf16(*value)),
        }
    }
}

// The `half` crate gives the same results, but its branches stop the compiler from vectorising the
// loops in `round_all`.
#[inline(always)]
pub fn round_bf16(value: f32) -> f32 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + ((bits >> 16) & 1)) & 0xffff_0000;
    if value.is_nan() { f32::NAN } else { f32::from_bits(rounded) }
}

#[inline(always)]
fn round_fp16(value: f32) -> f32 {
    // fp16 has 13 fewer mantissa bits than f32. Adding a power of two whose exponent is 13 higher
    // than that of the value rounds those bits away, and subtracting it again leaves the result.
    let exponent = (value.to_bits() & 0x7f80_0000).clamp(0x3880_0000, 0x4780_0000);
    let shifter = f32::from_bits(exponent + (13 << 23));
    let rounded = (value.abs() + shifter) - shifter;
    (if rounded > 65504.0 { f32::INFINITY } else { rounded }).copysign(value)
}

impl FromStr for Precision {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_lowercase().trim_start_matches("torch.") {
            "fp32" | "f32" | "float32" | "float" => Ok(Self::Fp32),
            "fp16" | "f16" | "float16" | "half" => Ok(Self::Fp16),
            "bf16" | "bfloat16" => Ok(Self::Bf16),
            _ => Err(format!("{text:?} is not a precision; use fp32, bf16 or fp16")),
        }
    }
}

impl TryFrom<String> for Precision {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Precision> for String {
    fn from(precision: Precision) -> String {
        precision.to_string()
    }
}

/// How a run does its arithmetic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Numerics {
    pub precision: Precision,
    /// Whether partials are summed in fixed point, which makes the logits independent of how the
    /// model is sharded.
    pub exact: bool,
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;

    #[test]
    fn rounding_agrees_with_the_half_crate_on_ties_subnormals_and_overflow() {
        let ties = (0..=u32::MAX).step_by(1 << 12);
        for bits in ties.chain((0..=u32::MAX).step_by(10_007)) {
            let value = f32::from_bits(bits);
            for (ours, theirs) in [
                (round_bf16(value), bf16::from_f32(value).to_f32()),
                (round_fp16(value), f16::from_f32(value).to_f32()),
            ] {
                assert!(ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan());
            }
        }
    }

    #[test]
    fn a_perturbed_value_is_one_step_away_in_either_direction() {
        let bits = |precision, value| match precision {
            Precision::Bf16 => i32::from(bf16::from_f32(value).to_bits()),
            _ => i32::from(f16::from_f32(value).to_bits()),
        };
        for precision in [Precision::Fp16, Precision::Bf16] {
            let mut before: Vec<f32> = (0..2000).map(|at| 2e-7 * 1.013f32.powi(at)).collect();
            precision.round_all(&mut before);
            let mut after = before.clone();
            precision.perturb_all(&mut after, 5);
            let moved = before.iter().zip(after);
            let steps: Vec<i32> =
                moved.map(|(&from, to)| bits(precision, to) - bits(precision, from)).collect();
            // Just below a power of two the steps are half as long, so a value may take two.
            assert!(steps.iter().all(|step| [-2, -1, 1].contains(step)));
            assert!((900..1100).contains(&steps.iter().filter(|&&step| step == 1).count()));
        }
    }
}
