//! Tests that each expected value is used for all that it covers, and claims no more.

use tpgate_base::ids::TokenId;
use tpgate_evidence::{Check, Evidence, FindingKind, Oracle};

use super::fixtures::*;
use crate::{judge, oracles::text_misses};

fn has_note(evidence: &Evidence, words: &str) -> bool {
    assert!(passes(evidence));
    judge(evidence).notes.iter().any(|note| note.contains(words))
}

#[test]
fn a_golden_with_fewer_steps_judges_those_and_the_rest_are_noted() {
    let short = || with!(ALL, Case(case) => case.oracle.golden.as_mut().unwrap().steps.truncate(1));
    assert!(has_note(&short(), "only the first 1 of 2 generated tokens"));
    assert!(!has_note(&clean(4), "unchecked"));
    let mut wrong = short();
    edit!(wrong, ALL, Case(case) => case.oracle.golden.as_mut().unwrap().steps[0].token = TokenId(9));
    fails(&wrong, Check::Output, &[], "where the golden has id 9");
    let no_steps = with!(ALL, Case(case) => case.oracle.golden.as_mut().unwrap().steps.clear());
    assert!(!has_note(&no_steps, "only the first"));
}

#[test]
fn a_golden_with_more_steps_than_the_output_fails() {
    let long = with!(ALL, Case(case) => {
        let steps = &mut case.oracle.golden.as_mut().unwrap().steps;
        steps.push(steps[0].clone())
    });
    fails(&long, Check::Output, &[], "2 tokens were generated and the golden has 3");
}

#[test]
fn a_longer_run_must_start_with_the_expected_continuation() {
    let starting = |tokens: Option<u32>, text: Option<&str>, only_start| {
        with!(ALL, Case(case) => case.oracle = Oracle {
            continuation_token_ids: tokens.map(|id| ids([id])),
            continuation_text: text.map(str::to_owned),
            only_start,
            ..Oracle::default()
        })
    };
    assert!(has_note(&starting(Some(1), None, true), "only the first 1 of 2"));
    assert!(has_note(&starting(None, Some("paris"), true), "any text after"));
    assert!(!has_note(&starting(None, Some("Paris, France"), false), "unchecked"));
    assert!(!has_note(&starting(None, None, true), "unchecked"));
    fails(&starting(Some(2), None, true), Check::Output, &[], "token 0 is id 1");
    fails(&starting(None, Some("France"), true), Check::Output, &[], "edit distance");
    fails(&starting(None, Some("Paris"), false), Check::Output, &[], "edit distance");
}

#[test]
fn ranks_whose_config_is_not_the_goldens_are_blamed_even_if_they_are_most() {
    let mut evidence = with!(1..4, Case(case) => {
        case.golden_config_differences = vec!["`rope_theta` is 5 and not 10".into()]
    });
    edit!(evidence, 1..4, Model(model) => model.setup.config.clear());
    let cause = fails(&evidence, Check::Weights, &[1, 2, 3], "`rope_theta` is 5 and not 10");
    assert_eq!(cause.kind, Some(FindingKind::ConfigDiffers));
    let old = with!(ALL, Case(case) => case.oracle.golden.as_mut().unwrap().config = None);
    assert!(has_note(&old, "leaves the config unchecked"));
}

#[test]
fn the_cache_that_a_rank_really_has_is_compared_with_the_case_and_the_prompt() {
    let small = with!([2], Receipt(receipt) => receipt.kv_rows = 63);
    fails(&small, Check::Chunks, &[2], "63 KV cache rows where the case has 64");
    let lacking = with!([1], Receipt(receipt) => receipt.kv_rows_used.push(16));
    fails(&lacking, Check::Chunks, &[1], "16 tokens in a KV cache where the prompt has 20");
}

#[test]
fn an_answer_does_not_match_inside_a_longer_word_or_number() {
    for (answer, text, found) in [
        ("C", "cat", false),
        ("C", "The cat chose (c).", true),
        ("Paris", "comparison", false),
        ("Paris", "Parisian", false),
        ("12", "In 2012", false),
        ("12", "12.", true),
        ("a a", "aa a a", true),
        ("$5", "US$5", true),
        ("C++", "C++17", true),
        ("東京", "首都は東京です", true),
        ("Paris", "首都はParisです", true),
    ] {
        let oracle = Oracle { answers: Some(vec![answer.into()]), ..Oracle::default() };
        assert_eq!(text_misses(&oracle, None, Some(text)).is_empty(), found, "{answer} in {text}");
    }
}

#[test]
fn thinking_fails_a_case_that_turns_it_off_unless_the_golden_thinks_too() {
    let with = |no_thinking, text: &str, golden_text: &str| {
        let mut evidence = with!(ALL, Output(output) => output.text = text.into());
        edit!(evidence, ALL, Case(case) => {
            case.oracle.no_thinking = no_thinking;
            case.oracle.golden.as_mut().unwrap().text = golden_text.into()
        });
        evidence
    };
    fails(&with(true, "<think>Paris", ""), Check::Output, &[], "`enable_thinking` is false");
    assert!(passes(&with(false, "<think>Paris", "")) && passes(&with(true, "Paris", "")));
    assert!(passes(&with(true, "<think>Paris", "<think>Paris")));
}

#[test]
fn the_bare_prompt_is_counted_apart_from_what_is_fed() {
    let counted = |count, exactly, at_least| {
        with!(ALL, Case(case) => {
            case.bare_prompt_tokens = count;
            (case.oracle.bare_prompt_tokens, case.oracle.min_bare_prompt_tokens) = (exactly, at_least)
        })
    };
    assert!(
        passes(&counted(Some(7), Some(7), Some(7))) && passes(&counted(Some(7), None, Some(6)))
    );
    for (evidence, words) in [
        (counted(Some(7), Some(6), None), "`expected_prompt_tokens` is 6"),
        (counted(Some(7), None, Some(8)), "`minimum_prompt_tokens` is 8"),
        (counted(None, None, Some(1)), "an unknown number"),
    ] {
        fails(&evidence, Check::Prompt, &ALL, words);
    }
}

#[test]
fn a_case_may_ask_for_an_exact_number_of_new_tokens() {
    let asking = |count| with!(ALL, Case(case) => case.oracle.new_tokens = Some(count));
    assert!(passes(&asking(2)));
    fails(&asking(3), Check::Output, &[], "calls for exactly 3");
}

#[test]
fn settings_and_configs_that_differ_are_shown_as_keys_and_values() {
    let penalty = with!([2], Case(case) => case.settings.repetition_penalty = 1.1);
    fails(&penalty, Check::Prompt, &[2], "case\n`repetition_penalty` is 1.1 and not 1");
    let seed = with!([2], Case(case) => case.settings.seed = 16_777_217);
    fails(&seed, Check::Prompt, &[2], "`seed` is 16777217 and not");
    let kernels = with!([1], Model(model) => model.setup.same_kernels ^= true);
    fails(&kernels, Check::Weights, &[1], "--reference");
    let with_keys = |keys: &[&str]| {
        with!([1], Model(model) => {
            model.setup.config.extend(keys.iter().map(|key| (key.to_string(), "5".to_owned())))
        })
    };
    fails(&with_keys(&["rope", "rope_theta"]), Check::Weights, &[1], "config: `rope_theta` is 5");
    fails(&with_keys(&["rope"]), Check::Weights, &[1], "config: `rope_scaling` or");
}
