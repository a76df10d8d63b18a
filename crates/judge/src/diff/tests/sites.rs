//! Where `diff` finds the first difference, and what it says about sites that were not compared.

use proptest::prelude::*;

use super::*;

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, ..tpgate_testing::seeded() })]
    #[test]
    fn a_wrong_column_is_blamed_on_its_rank_at_any_world_size(
        world in 2..7usize, at in (0..12usize, 0..COLUMNS), from in 0..30usize,
        by in prop::sample::select(&[0.0, 1.05, -1.0, f32::NAN, f32::INFINITY][..]),
    ) {
        let faulty = run(world, Precision::Fp32, |layer, token, column| {
            if (layer, column) == at && token >= from { by } else { 1.0 }
        });
        let owner = (0..world).rfind(|rank| rank * COLUMNS / world <= at.1).unwrap();
        let expected = Some((Check::Parity, vec![owner], Some(at.0), Some(from)));
        prop_assert_eq!(cause(&clean(1), &clean(world)), None);
        prop_assert_eq!(&cause(&clean(1), &faulty), &expected);
        prop_assert_eq!(&cause(&faulty, &clean(1)), &expected);
    }
}

#[test]
fn shardings_with_few_common_edges_blame_every_rank_that_might_be_it() {
    let faulty = run(4, Precision::Fp32, |_, _, column| if column == 11 { 1.1 } else { 1.0 });
    assert_eq!(cause(&clean(2), &faulty).unwrap().1, [2, 3]);
    assert_eq!(cause(&clean(3), &faulty), Some((Check::Parity, vec![], Some(0), Some(0))));
}

#[test]
fn a_steady_factor_within_the_noise_of_bf16_is_seen() {
    let factor = |layer, _, column| if (layer, column) == (3, 7) { 1.03 } else { 1.0 };
    let faulty = run(12, Precision::Bf16, factor);
    assert_eq!(cause(&clean(1), &faulty), Some((Check::Parity, vec![7], Some(3), Some(0))));
}

#[test]
fn an_error_that_doubles_at_each_layer_is_not_taken_for_noise() {
    let creeping = run(2, Precision::Fp32, |layer, token, _| {
        1.0 + [2e-5, -2e-5][token % 2] * 2f32.powi(layer as i32)
    });
    assert_eq!(cause(&clean(1), &creeping), Some((Check::Parity, vec![], Some(6), Some(0))));
}

#[test]
fn one_lost_row_is_seen_in_bf16() {
    let faulty = run(2, Precision::Bf16, |layer, token, _| f32::from((layer, token) != (9, 33)));
    let (_, _, layer, token) = cause(&clean(1), &faulty).unwrap();
    assert_eq!((layer, token), (Some(9), Some(33)));
}

#[test]
fn two_runs_that_are_both_not_finite_do_not_agree() {
    let broken = run(1, Precision::Fp32, |layer, _, _| if layer == 2 { f32::NAN } else { 1.0 });
    assert_eq!(cause(&broken, &broken).unwrap().2, Some(2));
}

#[test]
fn a_rank_with_its_own_result_is_blamed_for_the_all_reduce() {
    let split = edited(clean(3), |rank, sequence| {
        let rows = &mut trace(sequence, Site::at(4, Op::Mlp)).result;
        rows.get_mut(&6).unwrap().0[0] += if rank == 0 { 0.01 } else { 0.0 };
    });
    assert_eq!(cause(&clean(1), &split), Some((Check::Collective, vec![0], Some(4), Some(6))));
}

#[test]
fn a_missing_layer_fails_and_no_trace_at_all_is_refused() {
    let short = edited(clean(2), |_, sequence| drop(sequence.sites.pop_last()));
    assert_eq!(cause(&clean(1), &short).unwrap().2, Some(11));
    let bare = edited(clean(2), |_, sequence| sequence.sites.clear());
    assert!(compared(&clean(1), &bare, None).is_err());
}

#[test]
fn a_result_that_one_run_lacks_is_reported_against_that_run() {
    let gap = edited(flat(2), |_, it| _ = trace(it, MLP).result.remove(&5));
    let words = ["tp2 has no result for layer 0 mlp, token 5"];
    assert_reports(&flat(1), &gap, Outcome::Fail, &words);
    assert_reports(&gap, &flat(1), Outcome::Fail, &words);
    assert_eq!(cause(&gap, &flat(1)).unwrap().3, Some(5));
}

#[test]
fn a_pass_says_which_sites_tokens_and_ranks_it_did_not_compare() {
    let embedded =
        |run| edited(run, |_, it| trace(it, Site::EMBED).result = each_token(|_| row(0.0)));
    let whole = embedded(flat(1));
    let words = [
        "case: 1 sites agree on 40 of 40 tokens, with noise of 2.0e-5; embed not compared; logits not compared\n",
    ];
    assert_reports(&whole, &flat(2), Outcome::Pass, &words);
    assert_eq!(verdict(&whole, &flat(2)).notes.len(), 1);

    let partly = edited(embedded(flat(3)), |rank, it| {
        trace(it, MLP).result.split_off(&10);
        it.sites.retain(|_, _| rank != 1);
    });
    let words = [
        "2 sites agree on 10 of 40 tokens, with noise of 2.0e-5; logits not",
        "rank 1 of tp3 traced nothing",
    ];
    assert_reports(&whole, &partly, Outcome::Pass, &words);
}

#[test]
fn a_value_that_is_not_finite_fails_where_only_one_run_traced_it() {
    let short = edited(flat(1), |_, it| _ = trace(it, MLP).result.split_off(&10));
    for (site, layer) in [(MLP, Some(0)), (Site::LOGITS, None)] {
        let broken = edited(flat(2), |_, it| _ = trace(it, site).result.insert(20, row(f32::NAN)));
        assert_eq!(cause(&short, &broken), Some((Check::Parity, vec![], layer, Some(20))));
        assert_reports(&broken, &short, Outcome::Fail, &["tp2 is not finite at"]);
    }
}

#[test]
fn an_input_that_differs_is_reported_before_the_result() {
    let with_input = |world, first: fn(usize, usize) -> f32| {
        edited(flat(world), |rank, it| {
            trace(it, MLP).input = each_token(|token| row(first(rank, token)))
        })
    };
    let good = with_input(1, |_, _| 0.0);
    let all_ranks = with_input(3, |_, token| f32::from(token == 4));
    assert_eq!(cause(&good, &with_input(3, |_, _| 0.0)), None);
    assert_eq!(cause(&good, &all_ranks), Some((Check::Parity, vec![], Some(0), Some(4))));
    let words = ["the input is off by 1.0e0; the bound", "look at the norm"];
    assert_reports(&good, &all_ranks, Outcome::Fail, &words);
    let one_rank = with_input(3, |rank, token| f32::from((rank, token) == (2, 4)));
    assert_eq!(cause(&good, &one_rank), Some((Check::Parity, vec![2], Some(0), Some(4))));
}

#[test]
fn the_ranks_copies_of_a_result_may_differ_only_by_the_rounding_of_a_sketch() {
    let blamed = |copies: [f32; 3]| {
        let run = edited(flat(3), |rank, it| {
            trace(it, MLP).result.insert(6, row(copies[rank]));
        });
        cause(&flat(1), &run).map(|(check, ranks, ..)| (check, ranks))
    };
    assert_eq!(blamed([0.0, 1.9e-5, 0.0]), None);
    assert_eq!(blamed([0.0, 2.1e-5, 0.0]), Some((Check::Collective, vec![1])));
    assert_eq!(blamed([0.0, 0.0, f32::NAN]), Some((Check::Collective, vec![2])));
    assert_eq!(blamed([f32::NAN; 3]), Some((Check::Parity, vec![])));
}
