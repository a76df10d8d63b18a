//! A seeded random number generator. Its output must be the same on every platform and in every
//! release, because the goldens of synthetic checkpoints depend on it.

/// The SplitMix64 generator. The field is its state, which starts as the seed.
pub struct SplitMix64(pub u64);

impl SplitMix64 {
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    /// Uniform in `[0, 1)`.
    pub fn unit(&mut self) -> f32 {
        (self.bits() >> 40) as f32 / (1 << 24) as f32
    }

    /// Uniform with mean 0 and variance 1.
    pub fn centred(&mut self) -> f32 {
        (self.unit() - 0.5) * 12f32.sqrt()
    }
}
