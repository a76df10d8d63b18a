//! Tests of following requests through a tap's journal.

use proptest::prelude::*;
use serde_json::{Value, json};
use tpgate_base::{files::from_value, ids::TokenId};
use tpgate_testing::assert_refused;

use super::{
    requests::{LostPlace, Partial, Request, WrongToken, follow},
    *,
};

fn request(name: &str, prompt: &[u32]) -> Value {
    json!({"request": {"name": name, "prompt": prompt}})
}

fn segment(request: &str, start: usize, tokens: &[u32], cached: &[(u32, u32)]) -> Value {
    json!({"request": request, "start": start, "tokens": tokens, "cached": cached})
}

/// A step in which every row has logits.
fn step(segments: &[Value]) -> Value {
    let rows: usize = segments.iter().map(|it| it["tokens"].as_array().unwrap().len()).sum();
    json!({"step": {"segments": segments, "rows": rows, "logits": Vec::from_iter(0..rows),
                    "offset": 0, "digest": "0000000000000000"}})
}

fn feed(request: &str, start: usize, tokens: &[u32]) -> Value {
    step(&[segment(request, start, tokens, &[])])
}

fn sampled(request: &str, start: usize, tokens: &[u32]) -> Value {
    json!({"sampled": {"request": request, "start": start, "tokens": tokens}})
}

fn ended(request: &str) -> Value {
    json!({"ended": request})
}

fn read(records: &[Value], schema: u32) -> anyhow::Result<TapJournal> {
    let model = json!({"model": {"setup": {"numerics": {"precision": "bf16", "exact": false}}}});
    let mut journal = None;
    for record in
        [json!({"tap": {"shards": {}}}), model, json!({"layout": []})].iter().chain(records)
    {
        TapJournal::add(&mut journal, from_value(record)?)?;
    }
    let mut journal = journal.unwrap();
    journal.finish(schema, true).map(|()| journal)
}

/// Follows the requests as far as another rank has them, which recorded only this many rows.
fn follow_up_to(records: &[Value], rows: usize) -> anyhow::Result<Vec<Request>> {
    let journal = read(records, SCHEMA)?;
    let mut other = journal.clone();
    other.steps.retain(|step| step.first_row < rows);
    other.steps.iter_mut().for_each(|step| step.rows = step.rows.min(rows - step.first_row));
    Ok(follow(&journal, &Extent::common(&[&journal, &other])))
}

fn followed(records: &[Value]) -> Vec<Request> {
    follow_up_to(records, usize::MAX).unwrap()
}

/// Each pass's rows, and the position at which its own begin.
fn passes(request: &Request) -> Vec<(Vec<usize>, usize)> {
    request.passes.iter().map(|pass| (pass.rows.clone(), pass.first_own)).collect()
}

#[test]
fn a_hit_may_be_on_rows_that_come_later_in_the_same_step() {
    let both = step(&[segment("b", 2, &[9], &[(1, 2)]), segment("a", 0, &[1, 2, 3], &[])]);
    let records = [request("a", &[1, 2, 3]), request("b", &[1, 2, 9]), both];
    let b = &followed(&records)[1];
    assert_eq!((passes(b), b.wrong_token), (vec![(vec![1, 2, 0], 2)], None));
    assert!(b.passes[0].after_cache_hit);
    // If the budget ends before those rows, the request lacks its prefix, and that is no failure.
    let b = &follow_up_to(&records, 2).unwrap()[1];
    assert!(!b.passes[0].has_prefix() && b.unfollowed.is_none() && b.wrong_token.is_none());
}

#[test]
fn a_cached_block_with_the_right_tokens_after_other_tokens_is_wrong() {
    let requests = followed(&[
        request("a", &[1, 2]),
        request("b", &[7, 2]),
        step(&[segment("a", 0, &[1, 2], &[]), segment("b", 0, &[7, 2], &[])]),
        request("c", &[1, 2, 3]),
        step(&[segment("c", 2, &[3], &[(0, 1), (3, 1)])]),
    ]);
    let wrong = WrongToken { position: 1, expected: TokenId(2), fed: None };
    assert_eq!(requests[2].wrong_token, Some(wrong));
}

#[test]
fn a_preempted_request_is_checked_in_both_its_passes() {
    for (resumed, second) in [
        (feed("a", 0, &[1, 2, 5, 6]), (vec![3, 4, 5, 6], 0)),
        (step(&[segment("a", 2, &[5, 6], &[(0, 2)])]), (vec![0, 1, 3, 4], 2)),
    ] {
        let a = &followed(&[
            request("a", &[1, 2]),
            feed("a", 0, &[1, 2]),
            sampled("a", 2, &[5]),
            feed("a", 2, &[5]),
            sampled("a", 3, &[6]),
            resumed,
            sampled("a", 4, &[7]),
        ])[0];
        let chosen_from: Vec<_> = a.choices.iter().map(|choice| choice.row.unwrap()).collect();
        assert_eq!(chosen_from, [1, 2, second.0[3]]);
        assert_eq!(passes(a), [(vec![0, 1, 2], 0), second]);
        assert_eq!((a.rejected, a.wrong_token), (0, None));
    }
}

#[test]
fn rejected_drafts_leave_the_pass_and_a_token_that_was_not_chosen_is_wrong() {
    let with_next = |next: u32| {
        followed(&[
            request("a", &[1]),
            feed("a", 0, &[1]),
            sampled("a", 1, &[2]),
            feed("a", 1, &[2, 3, 8, 8]),
            sampled("a", 2, &[3, 4]),
            feed("a", 3, &[next, 8]),
            sampled("a", 4, &[5]),
        ])
        .remove(0)
    };
    let a = with_next(4);
    assert_eq!((passes(&a), a.rejected), (vec![(vec![0, 1, 2, 5, 6], 0)], 2));
    assert_eq!((a.generated, a.wrong_token), ([2, 3, 4, 5].map(TokenId).to_vec(), None));
    assert_eq!(with_next(8).wrong_token.map(|wrong| wrong.position), Some(3));
}

#[test]
fn a_gap_is_not_followed_and_a_malformed_journal_is_refused() {
    let a = request("a", &[1, 2, 3]);
    for gap in [vec![feed("a", 2, &[3])], vec![feed("a", 0, &[1]), sampled("a", 4, &[3])]] {
        let found = &followed(&[vec![a.clone()], gap].concat())[0];
        assert!(found.unfollowed.is_some() && found.passes.is_empty());
    }
    assert_refused(follow_up_to(&[feed("a", 0, &[1])], 9), &["no `request`"]);
    assert_refused(follow_up_to(&[a.clone(), a.clone()], 9), &["a second `request`"]);
    assert_refused(follow_up_to(&[a, feed("a", 0, &[])], 9), &["`rows`"]);
}

#[test]
fn a_request_is_whole_only_once_it_has_ended_and_may_then_have_lost_its_place() {
    let outcome = |rest: &[Value]| {
        let start = [request("a", &[1, 1, 1]), feed("a", 0, &[1])];
        let a = followed(&[&start, rest].concat()).remove(0);
        (a.partial, a.lost_place)
    };
    let (rest, end) = (feed("a", 1, &[1, 1]), ended("a"));
    assert_eq!(outcome(&[rest.clone(), end.clone()]), (None, None));
    assert_eq!(outcome(&[]), (Some(Partial::Cut), None));
    assert_eq!(outcome(std::slice::from_ref(&end)), (None, Some(LostPlace::Skipped(1))));
    assert_eq!(outcome(&[feed("a", 2, &[1])]), (Some(Partial::Cut), Some(LostPlace::Skipped(1))));
    assert_eq!(outcome(&[feed("a", 0, &[1]), end.clone()]), (None, Some(LostPlace::Restarted(1))));
    assert_eq!(outcome(&[rest, feed("a", 0, &[5])]).1, Some(LostPlace::Restarted(3)));
    assert_eq!(outcome(&[feed("a", 0, &[1, 1, 1]), end]), (None, None));
}

#[test]
fn a_dropped_request_is_gone_and_one_that_hit_its_rows_lacks_its_prefix() {
    let records = [
        request("a", &[1, 2]),
        feed("a", 0, &[1, 2]),
        request("b", &[1, 2, 3]),
        step(&[segment("b", 2, &[3], &[(0, 2)])]),
        ended("b"),
        json!({"dropped": "a"}),
    ];
    let [b] = &followed(&records)[..] else { panic!("one request is left") };
    assert_eq!((&*b.name, b.partial, b.wrong_token), ("b", Some(Partial::LacksPrefix), None));
    let journal = read(&records, SCHEMA).unwrap();
    assert!(journal.has_gaps() && journal.ending.served.requests == 2);
}

#[test]
fn in_version_3_a_request_is_whole_unless_the_recording_ended_during_it() {
    let partial = |last: Value| {
        let (a, b) = (request("a", &[1]), request("b", &[2]));
        let journal = read(&[a, feed("a", 0, &[1]), b, feed("b", 0, &[2]), last], 3).unwrap();
        let requests = follow(&journal, &Extent::common(&[&journal]));
        Vec::from_iter(requests.iter().map(|request| request.partial.is_some()))
    };
    assert_eq!(partial(json!({"ending": {}})), [false, false]);
    assert_eq!(partial(json!({"ending": {"interrupted": true}})), [false, true]);
    assert_eq!(partial(json!({"stopped": "2 tokens"})), [false, true]);
}

proptest! {
    #![proptest_config(tpgate_testing::seeded())]
    #[test]
    fn any_steps_give_passes_whose_rows_exist(
        feeds in prop::collection::vec(
            (0..2usize, 0..4usize, prop::collection::vec(0..2u32, 1..4), 0..9u32, 0..4u32), 0..9,
        ),
        rows in 0..30usize,
    ) {
        let mut records = vec![request("0", &[0, 1]), json!({"request": {"name": "1"}})];
        for (name, start, tokens, first, count) in feeds {
            let cached = if count < 2 { vec![] } else { vec![(first, count)] };
            records.push(step(&[segment(&name.to_string(), start, &tokens, &cached)]));
            records.extend((count == 1).then(|| sampled("0", start, &tokens)));
        }
        for pass in follow_up_to(&records, rows).unwrap().iter().flat_map(|it| &it.passes) {
            prop_assert!(pass.first_own < pass.rows.len() && pass.rows.len() == pass.tokens.len());
            let own = if pass.has_prefix() { 0 } else { pass.first_own };
            prop_assert!(pass.rows[own..].iter().all(|row| *row < rows));
        }
    }
}
