//! The statistics that tell a fault from rounding, at one chance of a false alarm for a whole run.
//!
//! Each comparison is assumed to have a tail that is no heavier than a normal one. The chance for
//! the run is divided evenly among its comparisons, which holds however they depend on each other.

use std::ops::Range;

/// The most that the chance is of failing a correct run on its tensors.
pub const FALSE_ALARM: f64 = 9.9e-5;
/// At most this many comparisons begin at one token of one site on one rank.
const COMPARISONS_PER_ROW: f64 = 256.0;

/// How many standard deviations a comparison must exceed to fail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Threshold(pub f32);

impl Threshold {
    /// `rows` is the product of the run's tokens, sites and ranks.
    pub fn for_run(rows: usize) -> Self {
        Self::for_comparisons(COMPARISONS_PER_ROW * rows.max(1) as f64)
    }

    pub fn for_comparisons(count: f64) -> Self {
        Self((2.0 * (2.0 * count.max(1.0) / FALSE_ALARM).ln()).sqrt() as f32)
    }

    /// The same for a standard deviation that was estimated with these degrees of freedom. It is
    /// the value of Student's t whose likelihood ratio is that of the normal threshold.
    pub fn estimated_with(self, freedom: f32) -> f32 {
        match freedom > 0.0 {
            true => (freedom * (self.0 * self.0 / freedom).exp_m1()).sqrt(),
            false => f32::INFINITY,
        }
    }
}

/// How many independent samples some tokens amount to, given the group of each. The tokens of a
/// group may all be rounded alike.
pub fn independent_count(groups: impl Iterator<Item = usize>) -> f32 {
    let mut tokens = Vec::from_iter(groups);
    tokens.sort_unstable();
    let squares: usize = tokens.chunk_by(|a, b| a == b).map(|same| same.len().pow(2)).sum();
    (tokens.len() as f32).powi(2) / squares.max(1) as f32
}

/// The stretches in which the values are above `level` on balance. Each runs from where the sum of
/// their excess leaves zero to where that sum is largest, so it starts where a change does.
pub fn stretches_above(level: f32, values: impl Iterator<Item = f32>) -> Vec<Range<usize>> {
    let (mut found, mut sum, mut peak) = (Vec::<Range<usize>>::new(), 0.0, 0.0);
    for (at, value) in values.enumerate() {
        let is_new = sum == 0.0;
        sum = (sum + f64::from(value - level)).max(0.0);
        if is_new && sum > 0.0 {
            found.push(at..at + 1);
            peak = sum;
        } else if let Some(last) = found.last_mut().filter(|_| sum > peak) {
            (last.end, peak) = (at + 1, sum);
        }
    }
    found
}

/// One token's error, seen along the direction in which a cause would move its row. Both products
/// are relative to the square of the row's norm.
#[derive(Clone, Copy, Debug)]
pub struct Along {
    /// The same for tokens that may be rounded alike.
    pub group: usize,
    /// The dot product of the error and the direction.
    pub error: f64,
    /// The dot product of the direction with itself.
    pub direction: f64,
    /// How much the token counts. It must not depend on the error's sign.
    pub weight: f64,
}

impl Along {
    #[inline]
    pub fn new(group: usize, error: f64, direction: f64) -> Self {
        Self { group, error, direction, weight: 1.0 }
    }

    /// `error` is the length of the error, and `noise` the least that it is taken to be. Each token
    /// then counts by the angle between its error and the direction, so that none outweighs the
    /// rest.
    #[inline]
    pub fn by_angle(self, error: f64, noise: f32) -> Self {
        let lengths = error.max(noise.into()) * self.direction.sqrt();
        Self { weight: if lengths > 0.0 { lengths.recip() } else { 0.0 }, ..self }
    }
}

/// The regression of many tokens' errors on a cause's direction.
#[derive(Clone, Copy, Debug)]
pub struct Fit {
    /// The multiple of the direction that fits best.
    pub size: f32,
    /// The standard error of that, by the scatter between the tokens.
    pub standard_error: f32,
    /// How far from the true size it may be, at the threshold.
    pub margin: f32,
    /// The unweighted sums of the tokens' two products.
    sums: [f64; 2],
}

/// The sums over some tokens that a [`Fit`] is made from.
#[derive(Clone, Copy, Default)]
pub struct FitSums {
    /// Those of the two products, without the weights and with them.
    plain: [f64; 2],
    weighted: [f64; 2],
    /// Those of the weighted error squared, of it times the weighted direction, and of that squared.
    squares: [f64; 3],
}

impl FitSums {
    #[inline]
    pub fn add(&mut self, token: Along) {
        let (error, direction) = (token.weight * token.error, token.weight * token.direction);
        let add = |sums: &mut [f64], terms: &[f64]| {
            sums.iter_mut().zip(terms).for_each(|(sum, it)| *sum += it)
        };
        add(&mut self.plain, &[token.error, token.direction]);
        add(&mut self.weighted, &[error, direction]);
        add(&mut self.squares, &[error * error, error * direction, direction * direction]);
    }

    /// `repeats` is the number of tokens over their [`independent_count`].
    pub fn fit(self, repeats: f32, threshold: Threshold) -> Fit {
        let Self { plain: sums, weighted: [errors, directions], squares } = self;
        if directions == 0.0 {
            return Fit { size: 0.0, standard_error: f32::INFINITY, margin: f32::INFINITY, sums };
        }
        let size = errors / directions;
        let left = squares[0] - 2.0 * size * squares[1] + size * size * squares[2];
        let scatter = left.abs().sqrt() / directions;
        // Repeated tokens count once, and so does one whose direction outweighs all the others'.
        let count = (directions.powi(2) / squares[2]) as f32 / repeats;
        let standard_error = scatter as f32 * (repeats * count / (count - 1.0)).sqrt();
        let margin = threshold.estimated_with(count - 1.0) * standard_error;
        let margin = if margin >= 0.0 { margin } else { f32::INFINITY };
        Fit { size: size as f32, standard_error, margin, sums }
    }
}

impl Fit {
    pub fn of(tokens: &[Along], threshold: Threshold) -> Self {
        let mut sums = FitSums::default();
        tokens.iter().for_each(|it| sums.add(*it));
        sums.fit(
            tokens.len() as f32 / independent_count(tokens.iter().map(|it| it.group)),
            threshold,
        )
    }

    /// How much of the errors' sum of squares goes away if the cause has this size.
    pub fn explains(&self, size: f32) -> f64 {
        f64::from(size) * (2.0 * self.sums[0] - f64::from(size) * self.sums[1])
    }
}

#[cfg(test)]
mod tests {
    use tpgate_numerics::seeded::SplitMix64;

    use super::*;

    fn normal(random: &mut SplitMix64) -> f64 {
        (0..12).map(|_| f64::from(random.unit())).sum::<f64>() - 6.0
    }

    fn tokens(random: &mut SplitMix64, count: usize, size: f64) -> Vec<Along> {
        let one = |id| {
            let length = 0.5 + f64::from(random.unit());
            let error = length * (size * length + normal(random));
            Along::new(id, error, length * length)
        };
        (0..count).map(one).collect()
    }

    #[test]
    fn the_chances_of_all_comparisons_add_up_to_that_of_the_run_at_any_size() {
        for rows in [1, 1000, 1_000_000 * 200 * 64] {
            let tail = 2.0 * (-f64::from(Threshold::for_run(rows).0).powi(2) / 2.0).exp();
            let chance = tail * COMPARISONS_PER_ROW * rows as f64;
            assert!((chance / FALSE_ALARM - 1.0).abs() < 1e-3, "{rows}: {chance}");
        }
    }

    #[test]
    fn noise_exceeds_its_margin_no_more_often_than_the_threshold_allows() {
        let (random, threshold) = (&mut SplitMix64(1), Threshold(2.5));
        for count in [3, 8, 64] {
            let fits = (0..4000).map(|_| Fit::of(&tokens(random, count, 0.0), threshold));
            let beyond = fits.filter(|fit| fit.size.abs() > fit.margin).count();
            assert!((1..4000 * 44 / 1000).contains(&beyond), "{count}: {beyond}");
        }
    }

    #[test]
    fn a_cause_far_below_one_tokens_noise_shows_over_many() {
        let fit = Fit::of(&tokens(&mut SplitMix64(2), 10_000, 0.1), Threshold(7.0));
        assert!((0.06..0.08).contains(&fit.margin) && (fit.size - 0.1).abs() < 0.025, "{fit:?}");
        assert!(fit.explains(fit.size) > fit.explains(0.15) && fit.explains(0.3) < 0.0);
    }

    #[test]
    fn repeats_of_one_token_or_a_value_that_is_not_finite_are_never_sure() {
        let same = Along::new(7, 1.0, 1.0);
        let mut spoiled = tokens(&mut SplitMix64(3), 100, 5.0);
        spoiled[3].error = f64::NAN;
        for tokens in [&[same; 100][..], &spoiled, &[]] {
            assert_eq!(Fit::of(tokens, Threshold(7.0)).margin, f32::INFINITY);
        }
    }

    #[test]
    fn a_stretch_bridges_a_dip_and_ends_at_its_peak() {
        let values = [0.0, 3.0, 0.0, 3.0, 0.5, 0.0, 0.0, 0.0, 0.0, 2.0];
        assert_eq!(stretches_above(1.0, values.into_iter()), [1..4, 9..10]);
    }
}
