//! Rescales the logits of one position so that rounding moves them alike in every direction.
//!
//! A logit is rounded itself, and all of them move together with the rounding of earlier layers.

/// The two kinds of noise in one row.
pub struct Noise {
    /// Those of the logits' own rounding, which must be above 0.
    variances: Vec<f64>,
    /// The lower triangle of the covariance that earlier layers give, up to a factor.
    shared: Vec<Vec<f64>>,
}

/// The Cholesky factor of a covariance, row by row.
pub struct Whitening(Vec<Vec<f64>>);

impl Noise {
    /// The noise of earlier layers is a random mix of the `directions`.
    pub fn new(variances: Vec<f64>, directions: &[Vec<f32>]) -> Self {
        let product = |a: usize, b: usize| {
            directions.iter().map(|it| f64::from(it[a]) * f64::from(it[b])).sum()
        };
        let of_row = |row| (0..=row).map(|column| product(row, column)).collect();
        Self { shared: (0..variances.len()).map(of_row).collect(), variances }
    }

    /// The weight at which earlier layers add as much as the logits' own rounding.
    pub fn even_weight(&self) -> f64 {
        let shared: f64 = self.shared.iter().filter_map(|row| row.last()).sum();
        self.variances.iter().sum::<f64>() / shared.max(f64::MIN_POSITIVE)
    }

    pub fn whitening(&self, weight: f64) -> Whitening {
        let mut factor = Vec::<Vec<f64>>::new();
        for (shared, variance) in self.shared.iter().zip(&self.variances) {
            let mut own = Vec::new();
            for (column, shared) in shared.iter().enumerate() {
                let other = factor.get(column).unwrap_or(&own);
                let left = weight * shared - own.iter().zip(other).map(|(a, b)| a * b).sum::<f64>();
                own.push(match factor.get(column) {
                    Some(earlier) => left / earlier[column],
                    None => (left.max(0.0) + variance).sqrt(),
                });
            }
            factor.push(own);
        }
        Whitening(factor)
    }
}

impl Whitening {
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
        let noise = Noise::new(vec![4.0; 3], &[vec![1.0, 2.0, 2.0]]);
        assert_eq!(noise.even_weight(), 12.0 / 9.0);
        let whitening = noise.whitening(5.0);
        for (values, variance) in [([1.0, 2.0, 2.0], 49.0), ([2.0, 1.0, -2.0], 4.0)] {
            let white = whitening.apply(&values);
            assert!((dot(&white, &white) - 9.0 / variance).abs() < 1e-6);
        }
    }
}
