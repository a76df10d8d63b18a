//! A tensor's elements in host memory, as floats or in the fixed point of exact mode.

use std::borrow::Cow;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

/// The fixed-point value of 1.
pub const FIXED_ONE: f64 = (1u64 << 30) as f64;
/// The magnitude of one block's sum must stay below this limit. That leaves 13 bits of an `i64`
/// free for adding the blocks together.
pub const FIXED_LIMIT: f32 = (1 << 20) as f32;
pub const OVERFLOW: &str = "a partial sum is not finite or is beyond ±1,048,576, which --exact \
                            cannot hold in fixed point; run without --exact to locate it";

/// A tensor's elements on the host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Values {
    Real(Vec<f32>),
    Fixed(Vec<i64>),
}

impl Values {
    pub fn len(&self) -> usize {
        match self {
            Self::Real(values) => values.len(),
            Self::Fixed(values) => values.len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn real(&self) -> Cow<'_, [f32]> {
        match self {
            Self::Real(values) => Cow::Borrowed(values),
            Self::Fixed(values) => values.iter().copied().map(Self::to_real).collect(),
        }
    }

    #[inline(always)]
    pub fn to_real(fixed: i64) -> f32 {
        (fixed as f64 / FIXED_ONE) as f32
    }

    /// Adds a block's sums to fixed-point totals, rounding to the nearest step.
    #[inline(always)]
    pub fn accumulate(totals: &mut [i64], block: &[f32]) -> Result<()> {
        // Consecutive f64 values near this constant are one fixed-point step apart. Adding it to a
        // value therefore leaves the rounded fixed-point integer in the low bits of the sum. The
        // compiler can vectorise that, which it does not do for a cast.
        const SHIFTER: f64 = 1.5 * (1u64 << 52) as f64 / FIXED_ONE;
        let mut fits = true;
        for (total, &value) in totals.iter_mut().zip(block) {
            fits &= value.abs() < FIXED_LIMIT;
            let steps = (f64::from(value) + SHIFTER).to_bits().wrapping_sub(SHIFTER.to_bits());
            *total = total.wrapping_add(steps as i64);
        }
        ensure!(fits, OVERFLOW);
        Ok(())
    }
}
