//! Tests of the bounds on a partial: equal bits, yardsticks, and prefill apart from decode.

use tpgate_base::ids::Site;
use tpgate_evidence::{Check, ErrorSeries, Evidence, Parity, Phase, Reading, Real};
use tpgate_numerics::precision::Precision;

use super::fixtures::*;
use crate::judge;

fn on_gpus(precision: Precision) -> Evidence {
    with!(ALL, Model(model) => {
        (model.setup.backend, model.setup.numerics.precision) = ("cuda".into(), precision)
    })
}

/// Changes what rank 0 measured of rank 1 at a site, in the first window.
fn measured(mut evidence: Evidence, site: Site, change: impl Fn(&mut Parity)) -> Evidence {
    edit!(evidence, [0], Window(window) => for parity in &mut window.parity {
        if window.positions.start == 0 && (parity.site, parity.subject.0) == (site, 1) {
            change(parity);
        }
    });
    evidence
}

fn reading(position: usize, value: f32, yardstick: f32) -> Reading {
    Reading { position, value: Real(value), yardstick: Real(yardstick) }
}

fn in_bf16(change: impl Fn(&mut Phase)) -> Evidence {
    measured(on_gpus(Precision::Bf16), MLP, |parity| change(&mut parity.phases[0]))
}

fn ratio(evidence: &Evidence) -> f32 {
    judge(evidence).cases[0].worst_ratio().unwrap().0
}

#[test]
fn each_statistic_is_held_to_its_yardstick_and_to_no_less_than_its_floor() {
    type Set = fn(&mut Phase, Reading);
    let statistics: [(Set, f32, &str); 3] = [
        (
            |phase, it| phase.errors = vec![it],
            5e-3,
            "off by 2.0e-2; rounding can explain 1.5e-2 at",
        ),
        (
            |phase, it| phase.factors = vec![it],
            5e-3,
            "is 1.0200 times the reference's; rounding can explain 1.50% at",
        ),
        (
            |phase, it| phase.steady = it,
            2.5e-3,
            "on average 1.0200 times the reference's; rounding can explain 1.50%",
        ),
    ];
    for (set, floor, words) in statistics {
        let with = |value, yardstick| in_bf16(|phase| set(phase, reading(9, value, yardstick)));
        let cause = fails(&with(0.02, 0.01), Check::Parity, &[1], words);
        assert_eq!((cause.site(), cause.token_index), (Some(MLP), Some(9)));
        assert!(passes(&with(0.02, 0.014)) && !passes(&with(-0.02, 0.013)));
        assert!(passes(&with(floor, 0.0)) && !passes(&with(floor * 1.01, 0.0)));
        assert!(!passes(&with(f32::NAN, 1.0)) && !passes(&with(0.02, f32::NAN)));
        assert_eq!(ratio(&with(-floor / 2.0, 0.0)), 0.5);
    }
}

#[test]
fn no_yardstick_lifts_the_bound_on_a_token() {
    let evidence = in_bf16(|phase| phase.errors = vec![reading(3, 0.11, 1.0)]);
    let evidence = measured(evidence, MLP, |parity| parity.error = errors(3..4, 0.11));
    fails(&evidence, Check::Parity, &[1], "the bound here is 1.0e-1");
}

#[test]
fn a_phase_has_a_median_of_its_own_if_it_has_eight_tokens() {
    let ending_in = |tokens: usize| {
        measured(on_gpus(Precision::Fp16), MLP, |parity| {
            let phase =
                |start, errors| Phase { error: ErrorSeries::of(start, errors), ..Phase::default() };
            let start = 16 - tokens;
            parity.phases = vec![phase(0, vec![0.0; start]), phase(start, vec![2e-3; tokens])];
        })
    };
    assert_eq!(fails(&ending_in(8), Check::Parity, &[1], "median").token_index, Some(8));
    assert!(passes(&ending_in(7)));
}

#[test]
fn one_token_locates_a_fault_better_than_many() {
    let evidence = in_bf16(|phase| {
        phase.steady = reading(0, 0.01, 0.0);
        phase.errors = vec![reading(12, 0.05, 0.0)];
        phase.factors = vec![reading(2, 1e-3, 0.0), reading(10, 0.02, 0.0)];
    });
    assert_eq!(fails(&evidence, Check::Parity, &[1], "1.0200 times").token_index, Some(10));
}

#[test]
fn other_bits_fail_and_give_way_to_a_measured_error_at_the_same_token() {
    let with = |error: ErrorSeries| {
        measured(clean(4), MLP, |parity| {
            (parity.other_bits, parity.error) = (Some(3), error.clone())
        })
    };
    for (error, words, worst) in [
        (errors(0..0, 0.0), "has other bits", f32::INFINITY),
        (errors(9..10, 4e-4), "has other bits", 2.0),
        (errors(4..16, 4e-5), "has other bits", 2.0),
        (errors(3..4, 4e-4), "is off by 4.0e-4", 2.0),
        (errors(3..16, 4e-5), "median", 2.0),
    ] {
        let evidence = with(error);
        assert_eq!(fails(&evidence, Check::Parity, &[1], words).token_index, Some(3));
        assert_eq!(ratio(&evidence), worst);
    }
}

#[test]
fn a_run_in_half_precision_on_gpus_needs_its_phases_unless_it_is_of_version_1() {
    let without = |evidence, site| measured(evidence, site, |parity| parity.phases.clear());
    fails(&without(on_gpus(Precision::Bf16), MLP), Check::RollCall, &[1], "no measurements");
    assert!(passes(&without(on_gpus(Precision::Bf16), Site::EMBED)));
    assert!(passes(&without(on_gpus(Precision::Fp32), MLP)));
    let old = judge(&as_version_1(on_gpus(Precision::Bf16)));
    assert!(old.findings.is_empty() && old.notes.iter().any(|note| note.contains("version 1")));
    assert!(!old.cases[0].checks_run.contains(&Check::Parity));
    let wrong = measured(on_gpus(Precision::Bf16), MLP, |it| {
        it.error = ErrorSeries::of(0, vec![0.5; it.error.rows])
    });
    fails(&as_version_1(wrong), Check::Parity, &[1], "layer 0 mlp");
}

#[test]
fn a_recheck_near_the_bound_confirms_the_accused_rank_and_no_other() {
    let rechecked = |size| {
        let mut evidence = clean(4);
        set_parity_error(&mut evidence, 1, MLP, &errors(9..10, 2.1e-4));
        recheck(&mut evidence, MLP, &errors(9..10, size), |_, subject| subject >= 1);
        evidence
    };
    fails(&rechecked(1.1e-4), Check::Parity, &[1], "off by 2.1e-4");
    fails(&rechecked(0.9e-4), Check::Parity, &[0], "its own reference");
}

#[test]
fn a_recheck_of_another_site_or_of_later_tokens_confirms_nothing() {
    let rechecked = |site, positions| {
        let mut evidence = clean(4);
        set_parity_error(&mut evidence, 1, MLP, &errors(3..4, 0.3));
        recheck(&mut evidence, site, &errors(positions, 0.3), |_, subject| subject == 2);
        evidence
    };
    fails(&rechecked(ATTENTION, 3..4), Check::Parity, &[1], "off by");
    fails(&rechecked(MLP, 9..10), Check::Parity, &[0], "its own reference");
}
