//! The JSON results in a log, against each other and against what the case expects.

use serde_json::json;
use tpgate_base::ids::TokenId;
use tpgate_evidence::{
    Check::{Output, Prompt},
    Oracle,
};
use tpgate_judge::logs::{Expected, Generation};
use tpgate_numerics::precision::Precision;

use crate::{Assertions, log_lines::*};

/// Four ranks that generate at most two tokens, greedily and in fp32.
fn generating(oracle: Oracle) -> Expected {
    let precision = Some(Precision::Fp32);
    let generation = Generation { max_new_tokens: 2, repeatable: true, runs: 1, precision };
    Expected { oracle, generation: Some(generation), ..world(4) }
}

fn answers_paris() -> Expected {
    generating(Oracle { answers: Some(vec!["paris".into()]), ..four_ranks().oracle })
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
fn a_golden_gives_the_count_and_allows_only_a_near_tie() {
    let step = json!({"token": 7, "top": [[7, 9.0], [5, 8.9999], [6, 8.0]], "rms": 1.0});
    let golden = json!({
        "schema": 1, "made_by": "test", "precision": "fp32", "prompt_token_ids": vec![1; 20],
        "steps": [step, step], "text": "Paris", "digests": {},
    });
    let golden = Some(serde_json::from_value(golden).unwrap());
    let expected = generating(Oracle { golden, ..Oracle::default() });
    let judged = |tokens, ids| judge(receipts(ALL, tokens) + &result(0, ids, "Paris"), &expected);
    judged(20, &[7, 7]).passes();
    judged(20, &[5, 1]).passes();
    judged(20, &[7, 6]).blames(Output, &[0]);
    judged(20, &[7]).blames(Output, &[0]);
    judged(24, &[7, 7]).blames(Prompt, ALL);
}

#[test]
fn a_log_with_too_many_different_results_to_hold_fails() {
    let varied: String = (0..40_000).map(|id| result(0, &[id], "Paris")).collect();
    judge(receipts(ALL, 20) + &varied, &four_ranks()).fails().says("too many");
}
