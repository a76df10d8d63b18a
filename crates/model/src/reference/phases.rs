//! Measures a window's prefill tokens and generated tokens apart, each beside its yardstick. A
//! fault that only decoding has would otherwise be outvoted by the prompt's tokens.

use std::ops::Range;

use tpgate_evidence::{
    ErrorSeries, Phase, Reading, Real,
    bounds::{Bounds, Statistic},
};

use super::measure::Deviation;

/// Applies one statistic to a rank's deviations and to those of each perturbed run.
fn reading(
    position: usize,
    statistic: &dyn Fn(&[Deviation]) -> f32,
    got: &[Deviation],
    perturbed: &[Vec<Deviation>],
) -> Reading {
    let squares: f32 = perturbed.iter().map(|run| statistic(run).powi(2)).sum();
    let yardstick = Real((squares / perturbed.len().max(1) as f32).sqrt());
    Reading { position, value: Real(statistic(got)), yardstick }
}

/// Returns the errors of the tokens that have the usual bound, and the readings of the others. The
/// arguments are those of [`measure`].
pub fn set_apart_ill_conditioned(
    bounds: Bounds,
    start: usize,
    got: &[Deviation],
    perturbed: &[Vec<Deviation>],
) -> (ErrorSeries, Vec<Reading>) {
    let (mut errors, mut apart) = (Vec::new(), Vec::new());
    for row in 0..got.len() {
        let own = reading(start + row, &|run| run[row].error, got, perturbed);
        let bound = bounds.compare(Statistic::ErrorForYardstick, own).bound;
        let is_apart = bound > bounds.token && bound.is_finite();
        errors.push(if is_apart { 0.0 } else { own.value.0 });
        apart.extend(is_apart.then_some(own));
    }
    (ErrorSeries::of(start, errors), apart)
}

/// `got` has a rank's deviations from position `start` on. `perturbed` has the same for each
/// perturbed run of the reference, and may be empty.
pub fn measure(
    bounds: Bounds,
    start: usize,
    decode_start: usize,
    got: &[Deviation],
    perturbed: &[Vec<Deviation>],
) -> Vec<Phase> {
    let read = |row: usize, statistic: &dyn Fn(&[Deviation]) -> f32| {
        reading(start + row, statistic, got, perturbed)
    };
    let phase = |rows: Range<usize>| {
        let peaks = |statistic, of: fn(&Deviation) -> f32| {
            let readings = rows.clone().map(|row| read(row, &|run| of(&run[row])));
            closest_to_bound(bounds, statistic, readings)
        };
        let mean_factor = |run: &[Deviation]| {
            run[rows.clone()].iter().map(|row| row.factor).sum::<f32>() / rows.len() as f32
        };
        let mean = mean_factor(got);
        let first = rows.clone().find(|&row| got[row].factor / mean >= 0.5);
        let errors = got[rows.clone()].iter().map(|row| row.error).collect();
        Phase {
            error: ErrorSeries::of(start + rows.start, errors),
            errors: peaks(Statistic::ErrorForYardstick, |row| row.error),
            factors: peaks(Statistic::Factor, |row| row.factor),
            steady: read(first.unwrap_or(rows.start), &mean_factor),
        }
    };
    let border = decode_start.saturating_sub(start).min(got.len());
    [0..border, border..got.len()].into_iter().filter(|rows| !rows.is_empty()).map(phase).collect()
}

/// Keeps each reading whose ratio to its bound is larger than all those before it.
fn closest_to_bound(
    bounds: Bounds,
    statistic: Statistic,
    readings: impl Iterator<Item = Reading>,
) -> Vec<Reading> {
    let mut worst = Real(0.0);
    let is_peak = |reading: &Reading| {
        let before = worst;
        worst = worst.worse(bounds.compare(statistic, *reading).ratio());
        worst.0.to_bits() != before.0.to_bits()
    };
    readings.filter(is_peak).collect()
}
