//! The JSON results in a log, against each other and against what the case expects.

use tpgate_base::ids::TokenId;
use tpgate_evidence::{
    Check::{Output, Prompt, RollCall},
    Oracle,
};
use tpgate_judge::logs::Expected;

use crate::{Assertions, log_lines::*};

fn answers_paris() -> Expected {
    generating(Oracle { answers: Some(vec!["paris".into()]), ..four_ranks().oracle }, 2)
}

fn paris(rank: usize) -> String {
    result(rank, &[7, 8], "Paris")
}

#[test]
fn a_right_result_passes_and_its_tokens_are_in_the_verdict() {
    let verdict = judge(receipts(ALL, 20) + &paris(0), &answers_paris());
    assert_eq!(verdict.passes().cases[0].token_ids, [7, 8].map(TokenId));
}

#[test]
fn a_wrong_torn_or_absent_result_fails() {
    let table: [(&str, String, &[usize]); 6] = [
        ("a wrong answer", result(0, &[7, 8], "Lyon"), &[0]),
        ("too many tokens", result(0, &[7, 8, 9], "Paris"), &[0]),
        ("a torn result", paris(0).replace("is\"}\n", ""), &[0]),
        ("repeats that differ", paris(0) + &result(0, &[7], "Paris"), &[]),
        ("one rank that differs", paris(0) + &result(1, &[9], "Paris") + &paris(2), &[1]),
        ("no result", String::new(), &[]),
    ];
    for (what, results, blamed) in table {
        println!("the log has {what}");
        judge(receipts(ALL, 20) + &results, &answers_paris()).blames(Output, blamed);
    }
}

#[test]
fn a_prefill_only_log_needs_no_result() {
    judge(receipts(ALL, 20), &Expected { prefill_only: true, ..answers_paris() }).passes();
}

#[test]
fn a_wrong_prompt_is_reported_before_a_wrong_result_that_was_logged_first() {
    let verdict = judge(result(0, &[7, 8], "Lyon") + &receipts(ALL, 24), &answers_paris());
    let checks: Vec<_> = verdict.fails().findings.iter().map(|finding| finding.check).collect();
    assert_eq!(checks, [Prompt, Output]);
}

#[test]
fn a_log_with_too_many_different_results_to_hold_fails() {
    let varied: String = (0..40_000).map(|id| result(0, &[id], "Paris")).collect();
    judge(receipts(ALL, 20) + &varied, &four_ranks()).fails().says("too many");
}

fn judged(results: &str, expected: &Expected) -> tpgate_judge::verdict::Verdict {
    judge(receipts(ALL, 20) + results, expected)
}

#[test]
fn each_kind_of_expected_output_needs_a_result_that_has_its_field() {
    let base = || four_ranks().oracle;
    let (ids_only, text_only) = (r#"{"token_ids": [7, 8]}"#, r#"{"text": "Paris"}"#);
    let (ids, text) = (Some([7, 8].map(TokenId).into()), Some("Paris".into()));
    for (oracle, enough, lacking, words) in [
        (Oracle { continuation_token_ids: ids, ..base() }, ids_only, text_only, "no `token_ids`"),
        (Oracle { continuation_text: text, ..base() }, text_only, ids_only, "no `text`"),
        (answers_paris().oracle, text_only, ids_only, "no `text`"),
    ] {
        let expected = generating(oracle, 2);
        judged(enough, &expected).passes().checks_fully(Output);
        judged(lacking, &expected).blames(Output, &[]).says(words);
        judged("", &expected).blames(Output, &[]).says("the case expects an answer");
    }
}

#[test]
fn text_that_nothing_ties_to_its_ids_is_listed_as_not_checked() {
    judged(&paris(0), &answers_paris()).passes().says("that the text is what the ids decode to");
}

#[test]
fn a_result_without_tokens_fails() {
    judged(&result(0, &[], "Paris"), &answers_paris()).blames(Output, &[0]).says("0 tokens");
}

#[test]
fn a_torn_result_is_one_finding_even_without_an_oracle() {
    for expected in [answers_paris(), four_ranks()] {
        let verdict = judged("{\"token_ids\": [7,", &expected);
        assert_eq!(verdict.blames(Output, &[]).says("torn").findings.len(), 1);
    }
}

#[test]
fn without_an_oracle_the_output_is_not_checked() {
    judged("", &four_ranks()).passes().says("output (the log has no JSON result)");
    judged(&paris(0), &four_ranks()).passes().says("output (no golden");
    judged(&paris(0), &Expected { generation: None, ..answers_paris() }).says("output (no golden");
}

#[test]
fn a_result_from_beyond_the_world_is_blamed() {
    judged(&paris(3), &answers_paris()).passes();
    judged(&paris(4), &answers_paris()).blames(RollCall, &[4]);
}

#[test]
fn runs_without_a_result_are_listed_as_not_checked() {
    let mut expected = answers_paris();
    let again = receipts(ALL, 20);
    judged(&(paris(0) + &again), &expected).passes().says("results for 1 of 2 runs");
    judged(&(paris(0) + &again + &paris(0)), &expected).passes().omits("results for");
    let generation = expected.generation.as_mut().unwrap();
    (generation.runs, generation.repeatable) = (3, false);
    let two = paris(0) + &result(0, &[9], "Paris");
    judged(&two, &expected).passes().says("results for 2 of 3 runs");
    judged(&(paris(0) + &paris(1)), &expected).passes().says("results for 1 of 3 runs");
}

#[test]
fn a_disagreement_points_at_the_odd_ranks_odd_result() {
    let results = paris(0) + &paris(1) + &paris(2) + &result(1, &[9], "Paris");
    judged(&results, &four_ranks())
        .blames(Output, &[1])
        .says("rank 1 gave another result than ranks 0 and 2")
        .says("ci.log:8)");
    let repeats = paris(0) + &result(0, &[9], "Paris");
    judged(&repeats, &answers_paris()).says("ci.log:5 and ").says("ci.log:6)");
}
