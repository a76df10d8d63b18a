//! Tests of the checker's decisions, on made-up samples whose noise is known.

use std::cell::{Cell, RefCell};

use tpgate_base::ids::{Expert, Op, Site, TokenId};
use tpgate_evidence::{
    bounds::CONFIRMS,
    cause::{Cause, Scaled},
    measurement::{Measurement, Phase, Stage, Statistic, Statistic::*},
    rounding::Rounding,
    statistic::Threshold,
    tap::Arithmetic,
};
use tpgate_numerics::{precision::Precision, seeded::SplitMix64};

use crate::{
    causes::{no_other_cause, spread},
    groups::Groups,
    sample::Sample,
    series::{Series, phases},
    yardstick::Yardstick,
};

/// The series of an MLP in bf16. Position `at` has the token `token(at)`.
pub fn series(rows: usize, prompt: usize, token: fn(usize) -> usize) -> Series {
    Series {
        site: Site::at(0, Op::Mlp),
        rounding: Rounding::of_ranks(Precision::Bf16),
        threshold: Threshold::for_run(rows * 60),
        phases: phases(0..rows, Phase::Prefill, prompt),
        groups: Groups::of(0, &Vec::from_iter((0..rows).map(|at| TokenId(token(at) as u32))), &[]),
    }
}

/// Samples whose error is all in their factor.
fn scaled(factors: &[f32], noise: f32) -> Vec<Sample> {
    let sample = |(position, &factor): (usize, &f32)| Sample {
        position,
        size: 2.0,
        error: factor.abs(),
        factor,
        noise,
        factor_noise: noise,
    };
    factors.iter().enumerate().map(sample).collect()
}

/// The statistic, the first token and the number of tokens of the first breach.
fn place(series: &Series, measured: &Measurement) -> Option<(Statistic, usize, usize)> {
    let breach = measured.breach(series.threshold);
    assert_eq!(measured.ratio(series.threshold).exceeds(1.0), breach.is_some());
    breach.map(|it| (it.reading.statistic, it.reading.position, it.reading.tokens()))
}

fn breach(factors: &[f32], token: fn(usize) -> usize) -> Option<(Statistic, usize, usize)> {
    let series = series(factors.len(), factors.len(), token);
    place(&series, &series.measure(Stage::Partial, 0, &scaled(factors, 1.0)))
}

#[test]
fn a_small_factor_counts_only_if_it_is_steady_over_different_tokens() {
    assert_eq!(breach(&[-0.5; 36], |at| at), Some((Factor, 0, 36)));
    assert_eq!(breach(&[0.5, -0.5].repeat(18), |at| at), None);
    assert_eq!(breach(&[0.5; 36], |_| 7), None);
    assert_eq!(breach(&[2.0, -2.0].repeat(18), |at| at), Some((Error, 0, 36)));
}

#[test]
fn a_fault_is_placed_where_it_starts() {
    assert_eq!(breach(&[[0.0; 20], [9.0; 20]].concat(), |at| at), Some((Error, 20, 1)));
    let growing = [[0.0; 20], [1.0; 20], [9.0; 20]].concat();
    assert_eq!(breach(&growing, |at| at), Some((Factor, 20, 20)));
    assert_eq!(breach(&[0.0, f32::NAN, 0.0], |at| at), Some((Error, 1, 1)));
}

#[test]
fn a_fault_that_starts_and_stops_is_found_wherever_it_lies_among_clean_tokens() {
    let random = &mut SplitMix64(1);
    let clean = Vec::from_iter((0..8000).map(|_| 0.1 * random.centred()));
    assert_eq!(breach(&clean, |at| at), None);
    for (start, by) in (0..=8000 - 64).step_by(992).zip([0.6, -0.6].repeat(5)) {
        let mut factors = clean.clone();
        factors[start..start + 64].iter_mut().for_each(|it| *it += by);
        let (_, position, tokens) = breach(&factors, |at| at).unwrap();
        assert!(position.abs_diff(start) < 3 && tokens.abs_diff(64) < 5, "{position} for {start}");
    }
}

#[test]
fn decode_is_measured_apart_and_a_noisy_token_counts_for_less() {
    let (series, mut samples) = (series(40, 30, |at| at), scaled(&[0.8; 40], 1.0));
    samples[..30].iter_mut().for_each(|it| *it = it.with_noise(100.0));
    samples[35] = Sample { factor: -50.0, error: 50.0, ..samples[35] }.with_noise(1000.0);
    let reading =
        series.measure(Stage::Partial, 0, &samples).breach(series.threshold).unwrap().reading;
    assert_eq!((reading.phase, reading.position, reading.last), (Phase::Decode, 30, 39));
    assert!((reading.value.0 - 0.794).abs() < 1e-3 && (reading.noise.0 - 1.11).abs() < 1e-2);
}

#[test]
fn a_measurement_keeps_what_confirms_a_fault_its_breach_and_its_worst() {
    let (series, errors) = (series(9, 9, |at| at), [0.1, 0.2, 0.6, 0.7, 1.5, 0.0, 2.0, 3.0, 2.5]);
    let measured = series.measure(Stage::Embedding, 0, &scaled(&errors, 1.0));
    assert!(measured.readings.iter().map(|it| it.position).eq([2, 4, 7]) && measured.rows == 9);
    assert_eq!(measured.first_above(CONFIRMS, series.threshold).unwrap().reading.position, 2);
    assert!(series.measure(Stage::PartialBits, 0, &scaled(&[0.0; 9], 0.0)).readings.is_empty());
}

/// The noise that a token ends with if it is off by `factor`, and perturbed runs move it by these
/// amounts; whether it then fails; and how many runs that took.
fn with_yardstick(factor: f32, moves: [f32; 2], has_failed_before: bool) -> (f32, bool, usize) {
    let (series, runs) = (series(40, 40, |at| at), Cell::new(0));
    let mut samples = vec![scaled(&[&[0.0; 35][..], &[factor], &[0.0; 4]].concat(), 0.0)];
    let run = |spans: &[std::ops::Range<usize>], _| {
        runs.set(runs.get() + 1);
        assert!(spans.len() == 1 && spans[0] == (32..40));
        let [error, factor] = moves;
        let moved = |position| Sample { position, size: 2.0, error, factor, ..Sample::default() };
        Ok(vec![spans[0].clone().map(moved).collect()])
    };
    let mut yardstick = Yardstick::new(&run, 0..40, 16);
    yardstick.set_noise(&series, Stage::Partial, &mut samples, has_failed_before).unwrap();
    let fails = place(&series, &series.measure(Stage::Partial, 0, &samples[0])).is_some();
    ((samples[0][35].noise * 1e4).round() / 1e4, fails, runs.get())
}

#[test]
fn the_yardstick_is_refined_only_where_and_while_a_token_is_near_its_bound() {
    assert_eq!(with_yardstick(0.004, [0.05; 2], false), (0.0023, false, 0));
    assert_eq!(with_yardstick(0.02, [0.05; 2], false), (0.03, false, 2));
    assert_eq!(with_yardstick(0.02, [0.05, 0.005], false), (0.03, true, 24));
    assert_eq!(with_yardstick(0.1, [0.05; 2], true), (0.03, true, 24));
    assert_eq!(with_yardstick(0.5, [0.05; 2], false), (0.03, true, 8));
    assert_eq!(with_yardstick(0.5, [0.05; 2], true), (0.03, true, 2));
    assert_eq!(with_yardstick(0.02, [f32::INFINITY; 2], false), (0.0023, true, 24));
}

#[test]
fn another_engines_factor_may_be_several_times_its_yardstick_at_one_token() {
    let arithmetic = Arithmetic { precision: Precision::Bf16, ..Arithmetic::default() };
    let rounding = Rounding::of_engine(&arithmetic, Op::Attention);
    let series = Series { rounding, ..series(1, 1, |at| at) };
    let run = |_: &[std::ops::Range<usize>], _| {
        Ok(vec![vec![Sample { size: 2.0, error: 0.1, factor: 0.012, ..Sample::default() }]])
    };
    let fails = |factor: f32| {
        let mut samples = vec![scaled(&[factor], 0.0)];
        let mut yardstick = Yardstick::new(&run, 0..1, 16);
        yardstick.set_noise(&series, Stage::Heads, &mut samples, false).unwrap();
        place(&series, &series.measure(Stage::Heads, 0, &samples[0]))
    };
    assert_eq!([0.04, 0.08].map(fails), [None, Some((Factor, 0, 1))]);
}

#[test]
fn a_factor_is_named_above_the_bounds_and_below_them_and_a_clean_rank_says_what_it_would_show() {
    let (series, random) = (series(400, 400, |at| at), &mut SplitMix64(2));
    let mut check = |factors: [f32; 2], noise: f32| {
        let mut rank = |by: f32| {
            scaled(&Vec::from_iter((0..400).map(|_| by + 2e-3 * random.centred())), noise)
        };
        let all =
            series.check(Stage::Partial, &factors.map(&mut rank).into(), Some(&no_other_cause));
        <[Measurement; 2]>::try_from(all.unwrap()).unwrap()
    };
    for (noise, found) in [(0.004, (Error, 0, 1)), (1.0, (Statistic::Cause, 0, 400))] {
        let [clean, wrong] = check([0.0, 0.02], noise);
        assert_eq!((place(&series, &clean), clean.cause), (None, None));
        assert_eq!(place(&series, &wrong), Some(found));
        assert!(
            matches!(wrong.cause, Some(Cause::Factor(Scaled::Output, it)) if (it - 1.02).abs() < 1e-3)
        );
    }
    let smallest = check([0.0; 2], 1.0)[0].smallest_fault.unwrap();
    let [below, above] = [0.9, 1.1].map(|it| place(&series, &check([it * smallest, 0.0], 1.0)[0]));
    assert!(below.is_none() && above.is_some(), "{smallest}");
}

#[test]
fn a_lean_in_decode_is_reported_there_on_every_rank_that_shares_it() {
    let series = series(300, 100, |at| at);
    let rank = |by: f32| scaled(&[[0.0; 100], [by; 100], [by * 1.01; 100]].concat(), 1.0);
    let ranks = [0.02, 0.0, 0.015].map(rank).into();
    let all = series.check(Stage::Partial, &ranks, Some(&no_other_cause)).unwrap();
    let lean = Some((Statistic::Cause, 100, 200));
    assert!(all.iter().map(|it| place(&series, it)).eq([lean, None, lean]));
    assert_eq!(all[2].breach(series.threshold).unwrap().reading.phase, Phase::Decode);
    let unsought = series.check(Stage::Norm, &ranks, Some(&no_other_cause)).unwrap();
    assert_eq!(place(&series, &unsought[0]), None);
}

#[test]
fn a_cause_is_fitted_along_its_own_direction() {
    let (series, samples) = (series(3, 3, |at| at), scaled(&[0.0, 1.5, 3.0], 1.0));
    assert_eq!(series.fit_factors(samples.iter(), |at| 3.0 * at as f64).size, 0.5);
}

#[test]
fn a_breach_is_explained_by_the_tokens_from_its_start_on_and_experts_by_all_of_those() {
    let tested_at = |op: Op, fault: f32, prompt: usize| {
        let series = Series { site: Site::at(0, op), ..series(400, prompt, |at| at) };
        let samples = scaled(&[&[0.0; 10][..], &[fault; 100], &[0.0; 290]].concat(), 1.0);
        let seen = RefCell::new(Vec::new());
        let test = |positions: &[usize], _| {
            seen.replace(positions.to_vec());
            Ok(Vec::new())
        };
        series.check(Stage::Partial, &vec![samples], Some(&test)).unwrap();
        let seen = seen.take();
        (seen[0], seen[seen.len() - 1], seen.len())
    };
    assert_eq!(tested_at(Op::Mlp, 9.0, 400), (10, 41, 32));
    assert_eq!(tested_at(Op::Mlp, 9.0, 20), (10, 19, 10));
    assert_eq!(tested_at(Op::Mlp, 0.5, 400), (10, 265, 128));
    assert_eq!(tested_at(Op::Moe, 0.5, 400), (10, 265, 256));
}

#[test]
fn a_projection_would_fail_on_the_factor_that_it_states_and_equal_bits_on_any() {
    let series = series(50, 50, |at| at);
    let check = |stage, by: f32, noise| {
        series.check(stage, &vec![scaled(&[by; 50], noise)], None).unwrap().remove(0)
    };
    let smallest = check(Stage::Projection, 0.0, 0.01).smallest_fault.unwrap();
    let fails = |by: f32| place(&series, &check(Stage::Projection, by * smallest, 0.01)).is_some();
    assert_eq!([0.99, 1.01].map(fails), [false, true]);
    let leaning = check(Stage::Projection, -0.001, 0.01).smallest_fault.unwrap();
    assert!((leaning - smallest - 0.001).abs() < 1e-6);
    assert_eq!(check(Stage::Projection, 0.0, 2.0).smallest_fault, None);
    assert_eq!(check(Stage::PartialBits, 0.0, 0.0).smallest_fault, Some(0.0));
}

#[test]
fn the_expert_is_that_of_the_cause_or_else_that_of_the_wrong_tokens() {
    let series = series(12, 12, |at| at);
    let named = |errors: [f32; 3], cause: Option<Cause>| {
        let samples = scaled(&errors.repeat(4), 0.5);
        let mut measured = Measurement { cause, ..series.measure(Stage::Partial, 0, &samples) };
        let experts = |at: usize| vec![Expert::Routed(at % 3), Expert::Routed(5)];
        series.name_expert(&mut measured, &samples, experts);
        measured.expert
    };
    let cause = Some(Cause::Factor(Scaled::Expert(5), 2.0));
    assert_eq!(named([0.0, 1.0, 2.0], None), Some(2));
    assert_eq!(named([0.0, f32::NAN, 0.0], None), Some(1));
    assert_eq!([named([0.0, 1.0, 2.0], cause), named([0.0; 3], cause)], [Some(5), None]);
}

#[test]
fn a_spread_has_both_ends_and_no_position_twice() {
    for count in [1, 128, 129, 135, 8000] {
        let some = spread(&Vec::from_iter(5..5 + count));
        assert_eq!((some.len(), some[0], some[some.len() - 1]), (count.min(128), 5, 4 + count));
        assert!(some.is_sorted_by(|a, b| a < b));
    }
}
