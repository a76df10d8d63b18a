//! When two runs may have different tokens, or different numbers of them.

use tpgate_evidence::trace::{Floats, TopLogits};

use super::*;

const AT: usize = 35;
/// The token that the fixtures have at `AT`, and one that another run takes. They are in lanes 3
/// and 4 of a sketch.
const USUAL: TokenId = TokenId(35);
const OTHER: TokenId = TokenId(100);

/// A run that took `token` at `AT` for having the largest logit, and recorded no gap.
fn took(token: TokenId, precision: Precision) -> Run {
    edited(flat_in(if token == USUAL { 1 } else { 2 }, precision), |_, it| {
        it.tokens[AT] = token;
        it.greedy.insert(AT);
        it.likeliest.insert(AT, token);
    })
}

/// The same in bf16, with a largest logit of 10 and the other token's logit `gap` below it.
fn measured(token: TokenId, gap: f32) -> Run {
    let ids = if token == USUAL { vec![USUAL, OTHER] } else { vec![token, USUAL] };
    let top = TopLogits { ids, logits: Floats(vec![10.0, 10.0 - gap]), rms: Real(1.0) };
    edited(took(token, Precision::Bf16), |_, it| _ = it.top.insert(AT, top.clone()))
}

/// Gives the logits that chose the token at `AT` a sketch that is 0 except in these lanes.
fn sketched(run: Run, lanes: &[(usize, f32)]) -> Run {
    let mut logits = row(0.0);
    lanes.iter().for_each(|&(lane, value)| logits.0[lane] = value);
    edited(run, |_, it| _ = trace(it, Site::LOGITS).result.insert(AT - 1, logits))
}

/// The run as a tap records it if its last token is the one at `len`.
fn tapped(run: Run, len: usize) -> Run {
    edited(run, |_, it| {
        it.tokens.truncate(len);
        it.greedy.split_off(&len);
    })
}

/// The run as tpgate records it if it has `len` tokens.
fn generated(run: Run, len: usize) -> Run {
    edited(tapped(run, len), |_, it| it.has_last_token = true)
}

#[track_caller]
fn assert_fails_at(a: &Run, b: &Run, position: usize, words: &[&str]) {
    for [a, b] in [[a, b], [b, a]] {
        assert_eq!(cause(a, b), Some((Check::Output, vec![], None, Some(position))));
        assert_reports(a, b, Outcome::Fail, words);
    }
}

/// Asserts a pass in which the output is listed as not checked, for a reason with these words.
#[track_caller]
fn assert_unchecked(a: &Run, b: &Run, words: &str) {
    for [a, b] in [[a, b], [b, a]] {
        assert_reports(a, b, Outcome::Pass, &["not checked: output", words]);
    }
}

#[track_caller]
fn assert_checked(a: &Run, b: &Run) {
    for verdict in [verdict(a, b), verdict(b, a)] {
        assert_eq!(verdict.verdict, Outcome::Pass);
        assert!(verdict.cases[0].checks_run.contains(&Check::Output));
    }
}

#[test]
fn another_token_is_a_near_tie_only_if_the_gap_is_small_in_both_runs() {
    let tie = "near tie at token 35, with a gap of 1.5e-1; nothing after it was compared";
    assert_unchecked(&measured(USUAL, 0.0), &measured(OTHER, 0.15), tie);
    let wide = ["in tp2, id 35 is 1.7e-1 below the largest logit; a near tie is at most 1.6e-1"];
    assert_fails_at(&measured(USUAL, 0.0), &measured(OTHER, 0.17), AT, &wide);
    let unlisted =
        ["tp1 has id 35", "tp2 has id 7", "id 7 is not among the 2 largest logits of tp1"];
    assert_fails_at(&measured(USUAL, 0.0), &measured(TokenId(7), 0.0), AT, &unlisted);
}

#[test]
fn one_run_may_measure_the_gap_if_the_other_was_greedy() {
    let greedy = edited(took(OTHER, Precision::Bf16), |_, it| it.likeliest.clear());
    assert_unchecked(&measured(USUAL, 0.1), &greedy, "near tie at token 35");
    let words = ["the continuations differ", "5.0e0 below"];
    assert_fails_at(&measured(USUAL, 5.0), &greedy, AT, &words);
    let sampled = edited(greedy, |_, it| it.greedy.clear());
    let words = ["nothing shows that tp2 took its largest"];
    assert_fails_at(&measured(USUAL, 0.1), &sampled, AT, &words);
}

#[test]
fn top_logits_that_are_not_finite_fail() {
    let found = cause(&measured(USUAL, 0.0), &measured(USUAL, f32::NAN));
    assert_eq!(found, Some((Check::Parity, vec![], None, Some(AT - 1))));
}

#[test]
fn without_a_gap_another_token_passes_only_if_the_logits_differ_as_rounding_makes_them() {
    let pair = |precision, lanes: &[(usize, f32)]| {
        let offset = [(0, 0.5), (3, 0.5), (4, 0.5)];
        let moved = offset.map(|(lane, value)| {
            (lane, value + lanes.iter().filter(|it| it.0 == lane).map(|it| it.1).sum::<f32>())
        });
        (sketched(took(USUAL, precision), &offset), sketched(took(OTHER, precision), &moved))
    };
    for lane in [3, 4] {
        let (a, b) = pair(Precision::Bf16, &[(0, 1e-3), (lane, -3.9e-3)]);
        assert_unchecked(&a, &b, "rounding in bf16 may explain, but neither run recorded the gap");
        assert!(!terminal::render(&verdict(&a, &b), false).contains("tie"));
    }
    for lanes in [&[][..], &[(0, 1e-3)], &[(0, 1e-3), (4, 4.1e-3)]] {
        let (a, b) = pair(Precision::Bf16, lanes);
        assert_fails_at(&a, &b, AT, &["rounding does not explain their sketches"]);
    }
    let (a, b) = pair(Precision::Fp32, &[(0, 1e-6), (3, 1e-6)]);
    assert_fails_at(&a, &b, AT, &["rounding in fp32 hardly ever"]);
}

#[test]
fn without_a_gap_or_traced_logits_the_runs_may_not_go_on_with_different_tokens() {
    let (a, b) = (took(USUAL, Precision::Bf16), took(OTHER, Precision::Bf16));
    assert_fails_at(&a, &b, AT, &["the logits there were not traced"]);
    assert_unchecked(&generated(a, AT + 1), &tapped(b, AT), "neither run recorded the gap");
}

#[test]
fn a_run_that_follows_its_golden_at_a_near_tie_is_not_failed_for_it() {
    let follower = edited(took(OTHER, Precision::Fp32), |_, it| _ = it.likeliest.insert(AT, USUAL));
    assert_unchecked(&took(USUAL, Precision::Fp32), &follower, "follows its golden");
    let [a, b] = [USUAL, OTHER]
        .map(|token| edited(took(token, Precision::Fp32), |_, it| it.likeliest.clear()));
    assert_fails_at(&a, &b, AT, &["neither run recorded the gap"]);
}

#[test]
fn the_last_token_is_compared_although_a_tap_is_never_fed_it() {
    let last = |token, gap| tapped(measured(token, gap), AT);
    assert_checked(&last(USUAL, 5.0), &last(USUAL, 5.0));
    let words = ["the likeliest tokens differ at token 35"];
    assert_fails_at(&last(USUAL, 5.0), &last(OTHER, 5.0), AT, &words);
    assert_unchecked(&last(USUAL, 0.1), &last(OTHER, 0.1), "near tie at token 35");
    let ours = generated(took(OTHER, Precision::Bf16), AT + 1);
    assert_fails_at(&last(USUAL, 5.0), &ours, AT, &["5.0e0 below"]);
}

#[test]
fn runs_that_are_fed_the_same_tokens_must_also_prefer_the_same_ones() {
    let forced = |gap| edited(measured(OTHER, gap), |_, it| it.tokens[AT] = USUAL);
    assert_checked(&measured(USUAL, 0.1), &forced(0.1));
    assert_fails_at(&measured(USUAL, 5.0), &forced(5.0), AT, &["the likeliest tokens differ"]);
}

#[test]
fn a_continuation_that_is_cut_short_fails() {
    let [one, two] = [1, 2].map(flat);
    for len in [30, 39] {
        let words = format!("tp2 stops after {len} tokens, and tp1 goes on to 40");
        assert_fails_at(&one, &tapped(two.clone(), len), len, &[&words]);
    }
    let ours = generated(one.clone(), 40);
    assert_fails_at(&ours, &generated(two.clone(), 39), 39, &["stops after 39"]);
    assert_fails_at(&ours, &tapped(two.clone(), 38), 38, &["stops after 38"]);
    // A tap lacks the last token, unless its engine feeds that token too.
    assert_checked(&ours, &tapped(two.clone(), 39));
    assert_checked(&ours, &two);
    assert_unchecked(&tapped(one, 30), &tapped(two, 30), "do not both go on past the prompt");
}

#[test]
fn a_tap_may_stop_where_it_took_the_other_side_of_a_near_tie() {
    let stopped = tapped(measured(OTHER, 0.1), AT);
    assert_unchecked(&measured(USUAL, 0.1), &stopped, "near tie at token 35");
    let agreeing = tapped(measured(USUAL, 0.1), AT);
    assert_fails_at(&measured(USUAL, 0.1), &agreeing, AT, &["stops after 35"]);
}
