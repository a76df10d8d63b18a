//! Summarises one token's row of a tensor as a sketch, a norm and a digest. Ranks exchange and
//! compare these summaries instead of whole rows.

use serde::{Deserialize, Serialize};

use super::Values;
use crate::weight::column_key;

/// The number of entries in a sketch.
pub const SKETCH: usize = 16;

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
    /// A random projection of the row. Column `i` is added to entry `i % SKETCH`, after being
    /// negated if the top bit of its [`column_key`] is set. The projection is linear, so the sketch
    /// of a sum is the sum of the sketches, and an error in one element appears in the sketch at
    /// its full size.
    pub sketch: [f32; SKETCH],
    pub norm: f64,
    /// The sum over the row of each element's bits times its column's key. Changing any one element
    /// changes it.
    pub digest: u64,
}

impl Summary {
    /// Estimates the L2 distance between the two rows. The result is not finite if either row holds
    /// a value that is not finite.
    pub fn distance(&self, other: &Summary) -> f64 {
        let square = |(a, b): (&f32, &f32)| (f64::from(*a) - f64::from(*b)).powi(2);
        self.sketch.iter().zip(&other.sketch).map(square).sum::<f64>().sqrt()
    }

    #[inline(always)]
    pub fn of_rows(values: &Values, cols: usize) -> Vec<Summary> {
        let keys: Vec<u32> = (0..cols).map(column_key).collect();
        let mut summaries = Vec::with_capacity(values.len() / cols);
        for (index, row) in values.real().chunks_exact(cols).enumerate() {
            let (mut sketch, mut squares) = ([0.0; SKETCH], [0.0f32; SKETCH]);
            let mut add = |values: &[f32], keys: &[u32]| {
                for lane in 0..values.len() {
                    sketch[lane] += f32::from_bits(values[lane].to_bits() ^ (keys[lane] & 1 << 31));
                    squares[lane] += values[lane] * values[lane];
                }
            };
            let ((whole, rest), (whole_keys, rest_keys)) =
                (row.as_chunks::<SKETCH>(), keys.as_chunks::<SKETCH>());
            for (values, keys) in whole.iter().zip(whole_keys) {
                add(values, keys);
            }
            add(rest, rest_keys);
            let mut digest = 0u64;
            match values {
                Values::Real(_) => {
                    for (value, &key) in row.iter().zip(&keys) {
                        digest = digest.wrapping_add(u64::from(value.to_bits()) * u64::from(key));
                    }
                }
                Values::Fixed(all) => {
                    for (&value, &key) in all[index * cols..].iter().zip(&keys) {
                        digest = digest.wrapping_add((value as u64).wrapping_mul(key.into()));
                    }
                }
            }
            let norm = f64::from(squares.iter().sum::<f32>()).sqrt();
            summaries.push(Summary { sketch, norm, digest });
        }
        summaries
    }
}
