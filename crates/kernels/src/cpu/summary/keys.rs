//! What the vector code needs to make a row's keys one group of columns at a time.

use tpgate_numerics::{
    SKETCH, SketchKey,
    weight::{KEY_FACTORS, column_key},
};

pub struct KeySchedule {
    /// The first step of [`column_key`] for the first group. That step is linear in the column, so
    /// each later group adds [`Self::STEP`].
    pub first_spread: [u32; SKETCH],
    /// The bits of a column's key that go into its weight.
    pub weight_bits: u32,
    pub rotations: usize,
}

impl KeySchedule {
    pub const STEP: u32 = KEY_FACTORS[0].wrapping_mul(SKETCH as u32);

    #[inline(always)]
    pub fn of(key: SketchKey) -> Self {
        let (offset, weight_bits, rotations) = match key {
            SketchKey::Fixed => (0, 0x8000_0000, 1),
            SketchKey::Keyed(row_key) => (column_key(row_key as usize), 0x801f_ffff, SKETCH),
        };
        let spread = |lane| offset.wrapping_add(lane as u32 + 1).wrapping_mul(KEY_FACTORS[0]);
        Self { first_spread: std::array::from_fn(spread), weight_bits, rotations }
    }

    /// By how many entries a group is rotated, from the key of its first column.
    #[inline(always)]
    pub fn rotation(&self, first_key: i32) -> usize {
        (first_key as u32 >> 24) as usize & (self.rotations - 1)
    }
}
