//! Summarises one token's row of a tensor as a sketch, a norm and a digest. Ranks exchange and
//! compare these summaries instead of whole rows.

use serde::{Deserialize, Serialize};

use super::Values;
use crate::weight::column_key;

/// The number of entries in a sketch.
pub const SKETCH: usize = 16;

/// Decides how each column is weighted in a sketch, and to which entry it is added.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SketchKey {
    /// The sketch that traces store. Column `i` is added to entry `i % SKETCH`, after being negated
    /// if the top bit of its [`column_key`] is set. Every row is treated alike, so two columns that
    /// share an entry and a sign can be swapped unseen.
    Fixed,
    /// Each row has weights and entries of its own, so no fault is hidden by its address. The value
    /// is the key of the first row, and each later row's key is one higher. A weight has a random
    /// sign, and a size between 8/9 and 10/9.
    Keyed(u32),
}

impl SketchKey {
    /// The key of the row that comes `rows` rows later.
    pub fn skip(self, rows: usize) -> Self {
        match self {
            Self::Fixed => Self::Fixed,
            Self::Keyed(first) => Self::Keyed(first.wrapping_add(rows as u32)),
        }
    }
}

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Serialize,
    Deserialize,
    bytemuck::Pod,
    bytemuck::Zeroable,
)]
#[repr(C)]
pub struct Summary {
    /// A random projection of the row. It is linear, so under one key the sketch of a sum is the
    /// sum of the sketches, and an error in one element appears at about its full size.
    pub sketch: [f32; SKETCH],
    pub norm: f64,
    /// The sum over the row of each element's bits times its column's key. Changing any one element
    /// changes it, except that the two signs of zero count as the same.
    pub digest: u64,
}

impl Summary {
    /// Estimates the L2 distance between the two rows, which is at least the difference of their
    /// norms. The result is not finite if either row holds a value that is not finite.
    pub fn distance(&self, other: &Summary) -> f64 {
        let norms = (self.norm - other.norm).abs();
        if norms.is_finite() { self.sketch_distance(other).max(norms) } else { norms }
    }

    /// Estimates the L2 distance from the sketches alone.
    pub fn sketch_distance(&self, other: &Summary) -> f64 {
        let square = |(a, b): (&f32, &f32)| (f64::from(*a) - f64::from(*b)).powi(2);
        self.sketch.iter().zip(&other.sketch).map(square).sum::<f64>().sqrt()
    }

    #[inline(always)]
    pub fn of_rows(values: &Values, cols: usize, key: SketchKey) -> Vec<Summary> {
        let mut keys: Vec<u32> = (0..cols).map(column_key).collect();
        let mut summaries = Vec::with_capacity(values.len() / cols);
        for (index, row) in values.real().chunks_exact(cols).enumerate() {
            let (sketch, norm) = match key.skip(index) {
                SketchKey::Fixed => project::<false>(row, &keys),
                SketchKey::Keyed(row_key) => {
                    let offset = column_key(row_key as usize);
                    for (column, key) in keys.iter_mut().enumerate() {
                        *key = column_key(offset.wrapping_add(column as u32) as usize);
                    }
                    project::<true>(row, &keys)
                }
            };
            let mut digest = 0u64;
            match values {
                Values::Real(_) => {
                    for (value, &key) in row.iter().zip(&keys) {
                        let bits = (value + 0.0).to_bits();
                        digest = digest.wrapping_add(u64::from(bits) * u64::from(key));
                    }
                }
                Values::Fixed(all) => {
                    for (&value, &key) in all[index * cols..].iter().zip(&keys) {
                        digest = digest.wrapping_add((value as u64).wrapping_mul(key.into()));
                    }
                }
            }
            summaries.push(Summary { sketch, norm, digest });
        }
        summaries
    }

    /// Finishes a keyed sketch. `by_rotation[n]` is the sum of the groups that are to be rotated by
    /// `n` entries.
    #[inline(always)]
    pub fn keyed_sketch(by_rotation: &[[f32; SKETCH]; SKETCH]) -> [f32; SKETCH] {
        let mut sketch = by_rotation[0];
        for (rotation, &sums) in by_rotation.iter().enumerate().skip(1) {
            // A rotated group is a run of entries in two copies of the group.
            let twice = [sums; 2];
            let rotated = &twice.as_flattened()[SKETCH - rotation..][..SKETCH];
            sketch.iter_mut().zip(rotated).for_each(|(sum, term)| *sum += term);
        }
        sketch.map(|sum| sum * (8.0 / 9.0))
    }
}

/// Returns a row's sketch and norm. The columns are taken in groups of `SKETCH`. In a keyed sketch,
/// the key of a group's first column says by how many entries the group is rotated.
#[inline(always)]
fn project<const KEYED: bool>(row: &[f32], keys: &[u32]) -> ([f32; SKETCH], f64) {
    // The squares are summed in f64, because in f32 they would underflow or overflow long before
    // the values do.
    let (mut by_rotation, mut squares) = ([[0.0f32; SKETCH]; SKETCH], [0.0f64; SKETCH]);
    let mut add = |values: &[f32], keys: &[u32]| {
        let rotation = keys.first().filter(|_| KEYED).map_or(0, |key| (key >> 24) as usize);
        let sums = &mut by_rotation[rotation % SKETCH];
        for lane in 0..values.len() {
            // The key gives the sign and, if keyed, the low mantissa bits of a weight below 1.25.
            let bits = keys[lane] & if KEYED { 0x801f_ffff } else { 0x8000_0000 };
            sums[lane] += values[lane] * f32::from_bits(bits | 1f32.to_bits());
            squares[lane] += f64::from(values[lane]) * f64::from(values[lane]);
        }
    };
    let ((whole, rest), (whole_keys, rest_keys)) =
        (row.as_chunks::<SKETCH>(), keys.as_chunks::<SKETCH>());
    for (values, keys) in whole.iter().zip(whole_keys) {
        add(values, keys);
    }
    add(rest, rest_keys);
    let sketch = if KEYED { Summary::keyed_sketch(&by_rotation) } else { by_rotation[0] };
    (sketch, squares.iter().sum::<f64>().sqrt())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::seeded::SplitMix64;

    const COLS: usize = 77;

    fn summaries(row: &[f32], rows: usize, key: SketchKey) -> Vec<Summary> {
        Summary::of_rows(&Values::Real(row.repeat(rows)), row.len(), key)
    }

    fn random_row() -> Vec<f32> {
        let mut random = SplitMix64(3);
        (0..COLS).map(|_| random.centred()).collect()
    }

    #[test]
    fn no_pair_of_columns_can_be_swapped_unseen_in_a_keyed_sketch() {
        let (row, key) = (random_row(), SketchKey::Keyed(u32::MAX - 20));
        let (clean, fixed) = (summaries(&row, 64, key), summaries(&row, 1, SketchKey::Fixed)[0]);
        let mut fixed_blind_spots = 0;
        for (a, b) in (0..COLS).flat_map(|a| (0..a).map(move |b| (a, b))) {
            let mut swapped = row.clone();
            swapped.swap(a, b);
            let size = f64::from((row[a] - row[b]).abs()) * 2f64.sqrt();
            let rows = summaries(&swapped, 64, key).into_iter().zip(&clean);
            assert!(rows.clone().all(|(got, clean)| got.digest != clean.digest));
            let seen = rows.filter(|(got, clean)| got.distance(clean) > 0.8 * size).count();
            assert!(seen >= 52, "columns {a} and {b} show in {seen} of 64 rows");
            let unkeyed = summaries(&swapped, 1, SketchKey::Fixed)[0];
            fixed_blind_spots += usize::from(unkeyed.distance(&fixed) < 0.01 * size);
        }
        assert!(fixed_blind_spots > 50);
    }

    #[test]
    fn a_row_has_the_same_summary_in_whatever_batch_it_comes() {
        let (row, key) = (random_row(), SketchKey::Keyed(9));
        assert_eq!(summaries(&row, 8, key)[5..], summaries(&row, 3, key.skip(5)));
    }

    #[test]
    fn a_wrong_scale_shows_at_its_full_size_however_small_or_large_the_row() {
        for size in [1e-30, 1.0, 1e30] {
            let scaled = |by: f32| {
                let row: Vec<f32> = random_row().iter().map(|value| value * size * by).collect();
                summaries(&row, 32, SketchKey::Keyed(1))
            };
            for (got, clean) in scaled(1.02).iter().zip(scaled(1.0)) {
                let error = got.distance(&clean) / clean.norm;
                assert!((0.0199..0.035).contains(&error), "{error} at size {size}");
            }
        }
    }
}
