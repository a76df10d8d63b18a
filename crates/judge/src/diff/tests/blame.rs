//! Which ranks `diff` names for a result that differs, and what it says about the others.

use super::*;

/// A run whose ranks hold one column each, which adds `pieces[rank]` to every token's result.
/// The result is `result` away from that of a clean run, and has a norm of 2.
fn split(label: &str, precision: Precision, result: f32, pieces: &[f32]) -> Run {
    let run = edited(flat_in(pieces.len(), precision), |rank, it| {
        let traced = trace(it, MLP);
        traced.result = each_token(|_| Row(row(result).0.map(|value| 2.0 * value)));
        traced.columns = vec![rank, rank + 1];
        traced.pieces = each_token(|_| vec![2.0 * pieces[rank]]);
    });
    Run { label: label.to_owned(), ..run }
}

fn good(world: usize) -> Run {
    split("good", Precision::Fp16, 0.0, &vec![1.0; world])
}

/// A run in fp16, whose noise is 1e-3, with these errors in its result and in its ranks' pieces.
fn bad(result: f32, errors: &[f32]) -> Run {
    split("bad", Precision::Fp16, result, &Vec::from_iter(errors.iter().map(|error| 1.0 + error)))
}

#[track_caller]
fn assert_blames(a: &Run, b: &Run, ranks: &[usize], words: &str) {
    assert_reports(a, b, Outcome::Fail, &[words]);
    assert_eq!(cause(a, b).unwrap().1, ranks);
}

/// The ratio of error to bound that the verdict gives each rank, in percent.
fn percentages(a: &Run, b: &Run) -> Vec<Option<f32>> {
    let ratios = &verdict(a, b).cases[0].error_over_bound[0].ranks;
    ratios.iter().map(|ratio| ratio.map(|ratio| (ratio.0 * 100.0).round())).collect()
}

#[test]
fn a_rank_is_blamed_if_its_error_is_near_the_largest_or_far_above_the_noise() {
    let others = "the other ranks' partials agree";
    assert_blames(&good(3), &bad(0.01, &[0.01, 0.0039, -0.0041]), &[0, 2], others);
    assert_blames(&good(3), &bad(0.5, &[0.5, 0.011, 0.009]), &[0, 1], others);
    assert_blames(&good(3), &bad(0.5, &[0.0, f32::NAN, 0.0]), &[1], others);
    let names = "rank 1 of bad and rank 1 of good diverge at layer 0 mlp, token 0";
    assert_blames(&good(2), &bad(0.5, &[0.0, 0.5]), &[1], names);
    assert_blames(&good(2), &bad(0.5, &[0.5, 0.5]), &[], "every rank's partial differs");
    assert_blames(&good(2), &bad(0.5, &[0.5, 0.5]), &[], "  bad and good diverge");
}

#[test]
fn the_all_reduce_is_suspected_if_the_partials_explain_little_of_the_error() {
    assert_blames(&good(2), &bad(0.4, &[0.0, 0.049]), &[], "look at the all-reduce");
    assert_blames(&good(2), &bad(0.4, &[0.0, 0.051]), &[1], "off by 4.0e-1 over most tokens");
    assert_blames(&good(2), &bad(0.5, &[0.0, 0.0625]), &[1], "the other ranks' partials agree");
}

#[test]
fn a_steady_factor_is_blamed_on_the_ranks_that_have_more_than_half_of_the_largest() {
    let steady = "that is a steady factor on one shard's partial";
    assert_blames(&good(3), &bad(0.0, &[0.002, 0.0011, 0.0009]), &[0, 1], steady);
    assert_blames(&good(2), &bad(0.0, &[0.002, 0.002]), &[], steady);
    assert_blames(&good(3), &bad(0.0, &[0.5, 0.25, 0.0]), &[0], steady);
    assert_eq!(percentages(&good(2), &bad(0.0, &[0.0, 0.0014])), [None, Some(200.0)]);
    assert_eq!(percentages(&good(2), &bad(0.0, &[0.0, 0.00063])), [Some(90.0); 2]);
    assert_eq!(cause(&good(2), &bad(0.0, &[0.0, 0.00063])), None);
}

#[test]
fn no_rank_is_named_unless_both_runs_split_the_same_columns() {
    let unsplit = "the traces do not split this result by rank";
    let faulty = bad(0.5, &[0.0, 0.0, 0.5]);
    assert_blames(&good(1), &bad(0.5, &[0.5]), &[], unsplit);
    assert_blames(&good(2), &faulty, &[], unsplit);
    for lost in [0, 1] {
        let [a, b] = [good(3), faulty.clone()]
            .map(|run| edited(run, |rank, it| trace(it, MLP).columns.retain(|_| rank != lost)));
        assert_blames(&a, &b, &[], unsplit);
    }
    let bare = edited(faulty, |rank, it| trace(it, MLP).pieces.retain(|_, _| rank != 0));
    assert_blames(&good(3), &bare, &[], unsplit);
}

#[test]
fn ranks_that_hold_the_same_columns_are_blamed_together() {
    let paired =
        |run| edited(run, |rank, it| trace(it, MLP).columns = vec![rank / 2, rank / 2 + 1]);
    let faulty = paired(bad(0.5, &[0.0, 0.0, 0.5, 0.5]));
    assert_blames(&good(2), &faulty, &[2, 3], "ranks 2 and 3 of bad");
}

#[test]
fn a_range_without_columns_is_left_out() {
    let padded = edited(bad(0.5, &[0.0, 0.5]), |rank, it| {
        let traced = trace(it, MLP);
        traced.columns.push(rank + 1);
        traced.pieces.values_mut().for_each(|pieces| pieces.push(9.0));
    });
    assert_blames(&good(2), &padded, &[1], "rank 1 of bad");
}

#[test]
fn the_partial_that_a_rank_sent_outweighs_its_recomputed_pieces() {
    let sent = |run, wrong: Option<usize>| {
        edited(run, |rank, it| {
            trace(it, MLP).partial =
                each_token(|_| row(if Some(rank) == wrong { 3.0 } else { 2.0 }))
        })
    };
    let faulty = sent(bad(0.5, &[0.0; 3]), Some(1));
    assert_blames(&good(3), &faulty, &[1], "rank 1 of bad");
    let only_partials = |run| {
        edited(run, |_, it| (trace(it, MLP).columns, trace(it, MLP).pieces) = Default::default())
    };
    let [a, b] = [sent(good(3), None), faulty].map(only_partials);
    assert_blames(&a, &b, &[1], "rank 1 of bad");
}

#[test]
fn pieces_are_used_where_they_separate_more_ranks_than_partials_do() {
    let whole = edited(good(1), |_, it| {
        let traced = trace(it, MLP);
        traced.columns = vec![0, 1, 2];
        (traced.pieces, traced.partial) = (each_token(|_| vec![2.0; 2]), each_token(|_| row(4.0)));
    });
    assert_blames(&whole, &bad(0.5, &[0.0, 0.5]), &[1], "rank 1 of bad and good diverge");
}

#[test]
fn the_pieces_of_one_rank_are_added_up_before_they_are_compared() {
    let fine = |run, moved: f32| {
        edited(run, |rank, it| {
            let traced = trace(it, MLP);
            traced.columns = vec![2 * rank, 2 * rank + 1, 2 * rank + 2];
            traced.pieces.values_mut().for_each(|it| *it = vec![it[0] - moved, moved]);
        })
    };
    assert_blames(&fine(good(2), 0.0), &fine(bad(0.5, &[0.0, 0.5]), 1.0), &[1], "rank 1 of bad");
}
