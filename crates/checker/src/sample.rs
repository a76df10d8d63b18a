//! How one token's row differs from the expected one, whether it was seen whole or as a sketch.

use tpgate_evidence::{measurement::Statistic, rounding::Rounding};
use tpgate_kernels::cpu::Path;
use tpgate_numerics::projection::Sketch;

/// An error is taken relative to at least this norm. Near the end of f32's range, correct kernels
/// differ in whether a product underflows to zero, and rows so small have no effect on the model.
pub const MIN_NORM: f64 = 1e-20;
/// The error of a row that is known to have nothing to do with the expected one.
pub const TOTAL_MISMATCH: f32 = 1.0;

/// The samples of each rank that is measured.
pub type Samples = crate::ByRank<Sample>;

#[derive(Clone, Copy, Debug, Default)]
pub struct Sample {
    pub position: usize,
    /// The norm of the expected row. All the rest is relative to it.
    pub size: f32,
    pub error: f32,
    pub factor: f32,
    /// The error and the factor that rounding can cause here. They never depend on the engine's
    /// result.
    pub noise: f32,
    pub factor_noise: f32,
}

pub fn relative(distance: f64, size: f64) -> f32 {
    match size {
        0.0 if distance.is_finite() && distance > MIN_NORM => TOTAL_MISMATCH,
        _ if size.is_finite() => (distance / size.max(MIN_NORM)) as f32,
        _ => f32::NAN,
    }
}

pub fn dot(a: &[f32], b: &[f32]) -> f64 {
    let ((whole, rest), (other, other_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    Path::detect().run(
        #[inline(always)]
        || {
            let mut sums = [0.0; 8];
            for (a, b) in whole.iter().zip(other) {
                for at in 0..8 {
                    sums[at] += f64::from(a[at]) * f64::from(b[at]);
                }
            }
            for (at, (a, b)) in rest.iter().zip(other_rest).enumerate() {
                sums[at] += f64::from(*a) * f64::from(*b);
            }
            sums.iter().sum()
        },
    )
}

impl Sample {
    /// Compares two rows, given the distance between them and their norms.
    pub fn new(position: usize, distance: f64, [got, expected]: [f64; 2]) -> Self {
        // The law of cosines gives the rows' dot product. The norms are exact, and an estimated
        // distance enters only as its square, which is small.
        let twice_excess = got * got - expected * expected - distance * distance;
        let factor = twice_excess / (2.0 * expected.max(MIN_NORM).powi(2));
        let (size, error) = (expected as f32, relative(distance, expected));
        let factor = if expected == 0.0 { 0.0 } else { factor as f32 };
        Self { position, size, error, factor, ..Self::default() }
    }

    pub fn of_sketches(position: usize, got: &Sketch, expected: &Sketch) -> Self {
        Self::new(position, got.distance(expected), [got.norm.into(), expected.norm.into()])
    }

    pub fn of_rows(position: usize, got: &[f32], expected: &[f32]) -> Self {
        let squares = [dot(got, got), dot(expected, expected)];
        let distance = (squares[0] + squares[1] - 2.0 * dot(got, expected)).abs().sqrt();
        Self::new(position, distance, squares.map(f64::sqrt))
    }

    pub fn with_noise(self, noise: f32) -> Self {
        Self { noise, factor_noise: noise, ..self }
    }

    /// Takes out as much of a factor below 1 as the engine's products may cause by cutting values
    /// short.
    pub fn allowing_for(self, rounding: Rounding) -> Self {
        Self { factor: self.factor - self.factor.clamp(-rounding.truncation, 0.0), ..self }
    }

    pub fn value(&self, statistic: Statistic) -> f32 {
        if statistic == Statistic::Factor { self.factor } else { self.error }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_factor_is_the_slope_and_ignores_an_error_at_right_angles() {
        let factor = |got: [f32; 3]| Sample::of_rows(0, &got, &[3.0, 4.0, 0.0]).factor;
        assert!((factor([3.06, 4.08, 0.0]) - 0.02).abs() < 1e-6);
        assert!((factor([2.94, 3.92, 0.0]) + 0.02).abs() < 1e-6);
        assert!(factor([3.0, 4.0, 1.0]).abs() < 1e-6);
    }

    #[test]
    fn an_underflow_is_no_error_and_any_other_row_is_judged() {
        let error = |got: f32, expected: f32| Sample::of_rows(0, &[got; 9], &[expected; 9]).error;
        assert!(error(1e-39, 0.0) < 1e-9 && error(0.0, 1e-38) < 1e-9);
        assert!((error(3e-19, 1e-19) - 2.0).abs() < 1e-6);
        assert_eq!(error(1e-19, 0.0), TOTAL_MISMATCH);
        for bad in [f32::NAN, f32::INFINITY] {
            assert!(
                [error(bad, bad), error(bad, 0.0), error(1.0, bad)].iter().all(|it| it.is_nan())
            );
        }
    }
}
