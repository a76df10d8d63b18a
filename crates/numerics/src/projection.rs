//! The keyed sketch that a tap stores: a dense random projection of a row, and its norm.
//!
//! A tap sketches all of a step's tensors with one matrix product, so the weights are the same for
//! every row of a run. Every column enters every lane with a weight of its own, so no pair of
//! columns can be swapped unseen.

use crate::SKETCH;

/// A projected row. The length of a difference of two estimates the distance between the rows.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Lanes(pub [f32; SKETCH]);

impl Lanes {
    /// `self + factor × other`.
    pub fn plus(self, factor: f32, other: Lanes) -> Lanes {
        Lanes(std::array::from_fn(|lane| self.0[lane] + factor * other.0[lane]))
    }

    pub fn minus(self, other: Lanes) -> Lanes {
        self.plus(-1.0, other)
    }

    pub fn total(terms: impl IntoIterator<Item = Lanes>) -> Lanes {
        terms.into_iter().fold(Lanes::default(), |total, term| total.plus(1.0, term))
    }

    pub fn dot(self, other: Lanes) -> f64 {
        self.0.iter().zip(other.0).map(|(&a, b)| f64::from(a) * f64::from(b)).sum()
    }

    pub fn length(self) -> f64 {
        self.dot(self).sqrt()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sketch {
    pub lanes: Lanes,
    pub norm: f32,
}

impl Sketch {
    /// Estimates the distance between the two rows. It is not finite unless both rows are.
    pub fn distance(&self, other: &Sketch) -> f64 {
        let norms = (f64::from(self.norm) - f64::from(other.norm)).abs();
        let lanes = self.lanes.minus(other.lanes).length();
        if (norms + lanes).is_finite() { lanes.max(norms) } else { f64::NAN }
    }
}

/// What each column adds to each lane.
#[derive(Clone, Debug)]
pub struct Projection(Vec<[f32; SKETCH]>);

impl Projection {
    /// It can sketch rows of up to `width` columns.
    pub fn new(key: u32, width: usize) -> Self {
        let weight = |index: usize| {
            let bits = key.wrapping_add(index as u32).wrapping_add(1).wrapping_mul(0x9e37_79b1);
            let bits = (bits ^ (bits >> 15)).wrapping_mul(0x85eb_ca6b);
            let size = (96 + (bits >> 25 & 63)) as f32 / 512.0;
            if bits >> 31 == 1 { -size } else { size }
        };
        let column = |column: usize| std::array::from_fn(|lane| weight(column * SKETCH + lane));
        Self((0..width).map(column).collect())
    }

    /// The weights of the first columns, with a row for each.
    pub fn weights(&self, columns: usize) -> Vec<f32> {
        self.0[..columns].as_flattened().to_vec()
    }

    #[inline(always)]
    pub fn sketch(&self, row: &[f32]) -> Sketch {
        // Several sums run side by side, so that an addition need not wait for the one before.
        const CHAINS: usize = 4;
        let (mut sums, mut squares) = ([[0.0f32; SKETCH]; CHAINS], [0.0f64; SKETCH]);
        let mut add = |chain: usize, value: f32, weights: &[f32; SKETCH]| {
            sums[chain] = std::array::from_fn(|lane| sums[chain][lane] + value * weights[lane]);
        };
        let (values, rest) = row.as_chunks::<CHAINS>();
        let (weights, rest_weights) = self.0[..row.len()].as_chunks::<CHAINS>();
        for (values, weights) in values.iter().zip(weights) {
            for chain in 0..CHAINS {
                add(chain, values[chain], &weights[chain]);
            }
        }
        rest.iter().zip(rest_weights).for_each(|(&value, weights)| add(0, value, weights));
        let (groups, rest) = row.as_chunks::<SKETCH>();
        for group in groups {
            squares =
                std::array::from_fn(|at| squares[at] + f64::from(group[at]) * f64::from(group[at]));
        }
        let rest = rest.iter().map(|it| f64::from(*it).powi(2));
        let norm = squares.into_iter().chain(rest).sum::<f64>().sqrt() as f32;
        Sketch { lanes: Lanes::total(sums.map(Lanes)), norm }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_swap_of_two_columns_is_hidden_and_one_wrong_element_shows_at_its_size() {
        let projection = Projection::new(7, 301);
        let unit = |column: usize| {
            projection.sketch(&Vec::from_iter((0..301).map(|at| f32::from(at == column)))).lanes
        };
        let units: Vec<Lanes> = (0..301).map(unit).collect();
        for (column, one) in units.iter().enumerate() {
            assert!((0.85..1.15).contains(&one.length()));
            assert!(units[..column].iter().all(|other| one.minus(*other).length() > 0.05));
        }
    }

    #[test]
    fn a_row_that_is_not_finite_is_at_no_distance_from_itself() {
        for bad in [f32::NAN, f32::INFINITY] {
            let sketch = Projection::new(0, 2).sketch(&[1.0, bad]);
            assert!(sketch.distance(&sketch).is_nan());
        }
    }
}
