//! Tests of the bounds that the judge holds a rank's measurements to.

use tpgate_base::ids::Site;
use tpgate_evidence::{
    Check, Evidence, Real,
    cause::{Cause, Scaled},
    measurement::{Reading, Stage, Statistic},
};

use super::fixtures::*;
use crate::judge;

/// A run on GPUs, in which rank 1 has this reading at a site. Each rank could show a fault of 1%.
fn on_gpus(site: Site, reading: Reading, cause: Option<Cause>) -> Evidence {
    let mut evidence = with!(ALL, Model(model) => model.setup.backend = "cuda".into());
    edit!(evidence, ALL, Window(window) => for it in window.parity.iter_mut().filter(|it| it.site != Site::EMBED) {
        (it.stage, it.smallest_fault) = (Stage::Partial, Some(0.01));
    });
    measured(&mut evidence, 1, site, |it| (it.readings, it.cause) = (vec![reading], cause));
    evidence
}

#[test]
fn each_statistic_has_its_multiple_of_the_noise_which_falls_with_more_tokens() {
    for (site, statistic, count, bound, words) in [
        (MLP, Statistic::Error, 1, 2.52, "is off by 2.5e-2; the bound here is 2.5e-2"),
        (MLP, Statistic::Error, 16, 1.23, "is off by 1.2e-2 over 16 tokens"),
        (MLP, Statistic::Factor, 16, 0.365, "is 3.7e-3 too large over 16 tokens"),
        (ATTENTION, Statistic::Factor, 16, 0.852, "too large"),
        (MLP, Statistic::Cause, 16, 1.0, "leans one way over tokens 0 to 15"),
        (MLP, Statistic::Routing, 1, 1.0, "a tie here is at most 1.0e-2"),
    ] {
        let with = |value: f32| {
            let first = Reading::of_token(statistic, 0, value * bound / 100.0, 0.01);
            on_gpus(site, Reading { last: count - 1, count: count as f32, ..first }, None)
        };
        assert_eq!(fails(&with(1.005), Check::Parity, &[1], words).site(), Some(site));
        assert!(passes(&with(0.995)) && !passes(&with(-1.005)), "{statistic:?} of {count}");
        assert!((judge(&with(0.5)).cases[0].worst_ratio().unwrap().0 - 0.5).abs() < 0.003);
        fails(&with(f32::NAN), Check::Parity, &[1], "");
    }
    assert!(!passes(&on_gpus(MLP, Reading { noise: Real(f32::NAN), ..error(0, 1e-9) }, None)));
}

#[test]
fn a_run_of_more_cases_has_wider_bounds_except_where_bits_must_be_equal() {
    let mut evidence = on_gpus(MLP, error(3, 6e-4), None);
    assert!(!passes(&evidence));
    edit!(evidence, ALL, Model(model) => model.setup.cases = 1 << 30);
    assert!(passes(&evidence));
    let one_bit = Reading::of_token(Statistic::Error, 3, 1e-9, 0.0);
    set_parity_error(&mut evidence, 1, Site::EMBED, one_bit);
    fails(&evidence, Check::Parity, &[1], "must have the reference's bits");
}

#[test]
fn a_finding_names_its_cause_and_a_pass_what_it_could_have_caught() {
    let wrong = on_gpus(MLP, error(3, 0.05), Some(Cause::Factor(Scaled::Output, 1.05)));
    fails(&wrong, Check::Parity, &[1], "all of it is 1.050 times what it should be");
    let route = on_gpus(MLP, error(3, 0.05), Some(Cause::Route { chosen: 4, passed_over: 2 }));
    assert_eq!(fails(&route, Check::Parity, &[1], "expert 4 over expert 2").expert, Some(4));
    let mut right = on_gpus(MLP, error(3, 0.0), None);
    edit!(right, [0], Window(window) => window.parity[6].smallest_fault = Some(0.03));
    let smallest = |evidence| judge(evidence).cases[0].smallest_fault;
    assert_eq!([&right, &wrong, &clean(4)].map(smallest), [Some(0.03), None, None]);
}

#[test]
fn a_measurement_to_looser_bounds_than_the_run_promises_does_not_count() {
    let mut evidence = clean(4);
    measured(&mut evidence, 1, MLP, |it| it.stage = Stage::Partial);
    fails(&evidence, Check::RollCall, &[1], "no measurements");
}

#[test]
fn a_run_that_lacks_some_evidence_can_fail_but_is_otherwise_not_checked() {
    let mut old = with!(ALL, Model(model) => model.parity_unchecked = Some("too old".into()));
    assert!(passes(&old) && !passes_check(&old, Check::Parity));
    set_parity_error(&mut old, 1, MLP, error(0, 0.5));
    fails(&old, Check::Parity, &[1], "layer 0 mlp");
}

#[test]
fn a_recheck_near_the_bound_confirms_the_accused_rank_and_no_other() {
    let accused = || wrong_at_mlp(error(9, 2.1e-4));
    let at_size = |size| rechecked(accused(), MLP, error(9, size), |_, subject| subject >= 1);
    fails(&at_size(1.1e-4), Check::Parity, &[1], "off by 2.1e-4");
    fails(&at_size(0.9e-4), Check::Parity, &[0], "its own reference");
}

#[test]
fn a_recheck_of_another_site_or_of_later_tokens_confirms_nothing() {
    let accused = || wrong_at_mlp(error(3, 0.3));
    let at = |site, token| rechecked(accused(), site, error(token, 0.3), |_, subject| subject == 2);
    fails(&at(ATTENTION, 3), Check::Parity, &[1], "off by");
    fails(&at(MLP, 9), Check::Parity, &[0], "its own reference");
}
