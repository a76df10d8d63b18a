//! The bounds that the manual states, each tried from just inside and from just outside.

use super::{
    super::noise::{NoiseModel, TensorDiff, gain},
    *,
};

const ATTENTION: Site = Site { op: Op::Attention, ..MLP };

fn diff_of(errors: &[f32], tokens: &[TokenId]) -> TensorDiff {
    let (zero, rows) = (row(0.0), Vec::from_iter(errors.iter().map(|&error| row(error))));
    let zeros = (0..errors.len()).map(|at| (at, &zero)).collect();
    TensorDiff::between(&zeros, &rows.iter().enumerate().collect(), tokens)
}

/// The difference between two runs that have these errors on as many different tokens.
fn diff(errors: &[f32]) -> TensorDiff {
    diff_of(errors, &Vec::from_iter((0..errors.len() as u32).map(TokenId)))
}

/// Asserts that `bound` is the largest error that passes, if `diff` turns it into a difference.
#[track_caller]
fn assert_bound(noise: &NoiseModel, site: Site, bound: f32, diff: impl Fn(f32) -> TensorDiff) {
    assert!(noise.breach(site, &diff(bound * 0.99)).is_none());
    let beyond = diff(bound * 1.01);
    let breach = noise.breach(site, &beyond).unwrap();
    assert!((breach.bound / bound - 1.0).abs() < 1e-4, "{}", breach.bound);
    assert!((noise.ratio(site, &beyond).0 - 1.01).abs() < 1e-4);
}

#[test]
fn the_median_of_eight_tokens_is_held_to_a_few_times_the_noise() {
    for (precision, level) in
        [(Precision::Fp32, 2e-5), (Precision::Fp16, 1e-3), (Precision::Bf16, 8e-3)]
    {
        let noise = NoiseModel::new(precision);
        assert_bound(&noise, MLP, 3.0 * level, |error| diff(&[error; 8]));
        assert_bound(&noise, ATTENTION, 4.0 * level, |error| diff(&[error; 8]));
        assert_eq!([MLP, ATTENTION].map(|site| noise.gain_bound(site)), [0.7 * level, 4.0 * level]);
    }
    let noise = NoiseModel::new(Precision::Fp16);
    let breach =
        |errors: &[f32]| noise.breach(MLP, &diff(errors)).map(|it| (it.positions, it.steady));
    assert_eq!(breach(&[0.01; 7]), None);
    assert_eq!(breach(&[[0.0, 0.01]; 4].concat()), None);
    assert_eq!(
        breach(&[0.0, 0.01, 0.0, 0.01, 0.0, 0.01, 0.01, 0.01]),
        Some((vec![1, 3, 5, 6, 7], true))
    );
    assert!(noise.breach(MLP, &diff_of(&[0.01; 9], &[TokenId(1); 9])).is_none());
}

#[test]
fn one_token_is_held_to_a_multiple_of_the_error_that_it_inherits() {
    let mut noise = NoiseModel::new(Precision::Fp16);
    for (site, multiple) in
        [(Site::EMBED, 1.0), (Site::LOGITS, 5.0), (MLP, 40.0), (ATTENTION, 40.0)]
    {
        assert_bound(&noise, site, multiple * 1e-3, |error| diff(&[0.0, error]));
    }
    noise.update(&diff(&[0.0, 0.01]));
    noise.update(&diff(&[0.0, 0.0]));
    assert_bound(&noise, MLP, 0.04, |error| diff(&[error, 0.0]));
    assert_bound(&noise, MLP, 0.4, |error| diff(&[0.0, error]));
}

#[test]
fn a_jump_is_limited_unless_the_token_repeats_the_one_before() {
    let mut noise = NoiseModel::new(Precision::Bf16);
    noise.update(&diff(&[0.1; 3]));
    let tokens = [1, 1, 2].map(TokenId);
    assert_bound(&noise, MLP, 0.9, |error| diff_of(&[error, 0.0, 0.0], &tokens));
    assert_bound(&noise, MLP, 4.0, |error| diff_of(&[0.0, error, 0.0], &tokens));
    assert_bound(&noise, MLP, 0.9, |error| diff_of(&[0.0, 0.0, error], &tokens));
}

#[test]
fn the_noise_follows_the_median_up_to_a_limit_and_never_falls() {
    let mut noise = NoiseModel::new(Precision::Fp32);
    for (median, level) in [(5e-5, 5e-5), (0.0, 5e-5), (1.0, 16.0 * 2e-5)] {
        noise.update(&diff(&[median; 8]));
        assert_eq!(noise.level, level);
    }
    assert_bound(&noise, MLP, 40.0 * 40.0 * 16.0 * 2e-5, |error| diff(&[error]));
}

#[test]
fn a_gain_needs_sixteen_tokens_and_six_standard_errors() {
    // The values are 3 in size, so the standard error of the factor is `scatter` / 12 for 16 tokens.
    let fit = |count: usize, factor: f32, scatter: f32| {
        let pair = |at: usize| {
            let value = [3.0, -3.0][at % 2];
            [value, value * factor + [scatter, -scatter][at / 2 % 2]]
        };
        gain(&Vec::from_iter((0..count).map(pair))).map(|size| (size * 1e3).round())
    };
    assert_eq!((fit(16, 1.25, 0.0), fit(15, 1.25, 0.0)), (Some(750.0), None));
    assert_eq!((fit(16, 0.9, 0.19), fit(16, 0.9, 0.21)), (Some(300.0), None));
    assert_eq!(fit(16, 1.0, 0.0), None);
}
