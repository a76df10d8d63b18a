//! Rescales the logits of one position so that rounding moves them alike in every direction.
//!
//! A logit is rounded itself, and all of them move together with the rounding of earlier layers.
//! The partials' directions show how the second kind spreads.

/// The Cholesky factor of a covariance, row by row.
pub struct Whitening(Vec<Vec<f64>>);

impl Whitening {
    /// The covariance has `variances` on its diagonal, which must be above 0, and `weight` times the
    /// outer product of each of the `directions`.
    pub fn new(variances: &[f64], directions: &[Vec<f32>], weight: f64) -> Self {
        let mut factor = Vec::<Vec<f64>>::new();
        for (row, variance) in variances.iter().enumerate() {
            let mut own = Vec::new();
            for column in 0..=row {
                let shared: f64 =
                    directions.iter().map(|it| f64::from(it[row]) * f64::from(it[column])).sum();
                let other = factor.get(column).unwrap_or(&own);
                let left = weight * shared - own.iter().zip(other).map(|(a, b)| a * b).sum::<f64>();
                own.push(if column < row {
                    left / other[column]
                } else {
                    (left.max(0.0) + variance).sqrt()
                });
            }
            factor.push(own);
        }
        Self(factor)
    }

    pub fn apply(&self, values: &[f32]) -> Vec<f32> {
        let mut solved = Vec::<f32>::with_capacity(values.len());
        for (row, value) in self.0.iter().zip(values) {
            let known: f64 = row.iter().zip(&solved).map(|(a, b)| a * f64::from(*b)).sum();
            solved.push(((f64::from(*value) - known) / row[solved.len()]) as f32);
        }
        solved
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sample::dot;

    #[test]
    fn a_length_is_in_standard_deviations_along_and_across_a_direction() {
        let whitening = Whitening::new(&[4.0; 3], &[vec![1.0, 2.0, 2.0]], 5.0);
        for (values, variance) in [([1.0, 2.0, 2.0], 49.0), ([2.0, 1.0, -2.0], 4.0)] {
            let white = whitening.apply(&values);
            assert!((dot(&white, &white) - 9.0 / variance).abs() < 1e-6);
        }
    }
}
