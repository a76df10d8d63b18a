//! A result's ids against the golden, and its text against its ids.

use serde_json::json;
use tpgate_base::ids::TokenId;
use tpgate_evidence::{
    Check::{Output, Prompt},
    Oracle,
};
use tpgate_judge::{
    logs::{self, Decoded, Expected, ids_to_decode},
    verdict::Verdict,
};

use crate::{Assertions, log_lines::*};

const TEXT_UNCHECKED: &str = "that the text is what the ids decode to";
const EOS: u32 = 2;

/// A case whose golden has these ids and this text. At each step, 5 nearly ties and 6 does not.
fn with_golden(ids: &[u32], text: &str, max_new_tokens: usize) -> Expected {
    let step = |id| json!({"token": id, "top": [[id, 9.0], [5, 8.9999], [6, 8.0]], "rms": 1.0});
    let golden = json!({
        "schema": 1, "made_by": "test", "precision": "fp32", "prompt_token_ids": vec![1; 20],
        "steps": Vec::from_iter(ids.iter().map(step)), "text": text, "digests": {},
    });
    let golden = Some(serde_json::from_value(golden).unwrap());
    generating(Oracle { golden, ..Oracle::default() }, max_new_tokens)
}

fn judged(expected: &Expected, ids: &[u32], text: &str) -> Verdict {
    judge(receipts(ALL, 20) + &result(0, ids, text), expected)
}

/// Judges with a tokenizer in which 7, 8 and 9 are "a", "b" and "c", and 3 is not a token.
fn judged_with_tokenizer(mut expected: Expected, ids: &[u32], text: &str) -> Verdict {
    let piece = |id: &TokenId| match id.0 {
        EOS => "<eos>",
        3 => "",
        7 => "a",
        8 => "b",
        9 => "c",
        _ => "x",
    };
    let decode = |ids: Vec<TokenId>| {
        let with_special_tokens: String = ids.iter().map(piece).collect();
        (ids, Decoded { text: with_special_tokens.replace("<eos>", ""), with_special_tokens })
    };
    let log = read(receipts(ALL, 20) + &result(0, ids, text));
    expected.decoded = ids_to_decode(&log, &expected.oracle).map(decode).collect();
    logs::judge(&log, &expected)
}

#[test]
fn a_golden_gives_the_count_and_allows_only_a_near_tie() {
    let expected = with_golden(&[7, 8], "ab", 2);
    judged(&expected, &[7, 8], "ab").passes().checks_fully(Output);
    judged(&expected, &[7, 6], "ab").blames(Output, &[0]).says("token 1 is id 6");
    judged(&expected, &[7], "a").blames(Output, &[0]).says("the golden has 2");
    judge(receipts(ALL, 24) + &result(0, &[7, 8], "ab"), &expected).blames(Prompt, ALL);
    judge(receipts(ALL, 20), &expected).blames(Output, &[]).says("no JSON result");
}

#[test]
fn the_goldens_ids_with_another_text_fail() {
    let expected = with_golden(&[7, 8], "a b", 2);
    for text in ["complete nonsense", "", "a", "ab", "A b", "a b c", "a b<c d>", "a b<c"] {
        judged(&expected, &[7, 8], text).blames(Output, &[0]).says("its ids give \"a b\"");
    }
    for text in [" a b\n", "a b\u{fffd}", "a b <|im_end|>"] {
        judged(&expected, &[7, 8], text).passes().checks_fully(Output);
    }
    judged(&with_golden(&[7, 8], "a<b>", 2), &[7, 8], "a<b>").passes().checks_fully(Output);
}

#[test]
fn after_a_near_tie_the_rest_is_listed_as_not_checked() {
    let expected = with_golden(&[7, 8, 9], "abc", 3);
    for (ids, index) in [(&[5, 1, 1][..], 0), (&[5], 0), (&[7, 5, 9], 1)] {
        let rest =
            format!("output (the rest of the answer, after a near tie at generated token {index})");
        judged(&expected, ids, "anything").passes().says(&rest).says(TEXT_UNCHECKED);
    }
    judged_with_tokenizer(expected, &[7, 8, 5], "abx").passes().checks_fully(Output);
}

#[test]
fn listed_ids_vouch_for_what_follows_a_near_tie() {
    let mut expected = with_golden(&[7, 8], "ab", 2);
    expected.oracle.continuation_token_ids = Some([5, 9].map(TokenId).into());
    judged(&expected, &[5, 8], "xb").blames(Output, &[0]);
    judged_with_tokenizer(expected, &[5, 9], "xc").passes().checks_fully(Output);
}

#[test]
fn with_a_tokenizer_any_text_must_be_what_its_ids_decode_to() {
    let tied = || with_golden(&[7, 8], "ab", 2);
    judged_with_tokenizer(tied(), &[5, 9], "ab").blames(Output, &[0]).says("ids give \"xc\"");
    let no_oracle = || generating(four_ranks().oracle, 2);
    judged_with_tokenizer(no_oracle(), &[7, 8], "nonsense").blames(Output, &[0]);
    for text in ["a", "a<eos>"] {
        judged_with_tokenizer(no_oracle(), &[7, EOS], text).passes().says("no golden");
    }
}

#[test]
fn a_golden_with_fewer_steps_still_judges_those_steps() {
    let short = || with_golden(&[7, 8], "ab", 4);
    let rest = "the answer from generated token 2 on";
    judged(&short(), &[7, 8, 9, 9], "abcc").passes().says(rest).says(TEXT_UNCHECKED);
    judged(&short(), &[7, 6, 9, 9], "abcc").blames(Output, &[0]);
    judged(&short(), &[7, 8, 9, 9], "nonsense").blames(Output, &[0]);
    judged_with_tokenizer(short(), &[7, 8, 9], "abc").passes().says(rest).omits(TEXT_UNCHECKED);
}

#[test]
fn a_golden_with_more_steps_than_the_limit_judges_the_whole_result() {
    let long = with_golden(&[7, 8, 9], "abc", 2);
    judged(&long, &[7, 8], "ab").passes().says(TEXT_UNCHECKED).omits("the golden has ended");
    judged(&long, &[7, 8], "nonsense").blames(Output, &[0]);
    judged(&long, &[7], "a").blames(Output, &[0]);
    judged_with_tokenizer(long, &[7, 8], "ab").passes().checks_fully(Output);
}

#[test]
fn an_engine_may_leave_out_eos_and_nothing_else() {
    let ended = |limit| with_golden(&[7, 8, EOS], "ab", limit);
    for ids in [&[7, 8, EOS][..], &[7, 8]] {
        judged(&ended(9), ids, "ab").passes().checks_fully(Output);
        judged(&ended(9), ids, "a").blames(Output, &[0]);
        judged_with_tokenizer(ended(3), ids, "ab").passes().checks_fully(Output);
    }
    judged(&ended(9), &[7], "ab").blames(Output, &[0]);
    judged_with_tokenizer(ended(9), &[7, 8, EOS, 9], "abc").blames(Output, &[0]);
    for last in [9, 3] {
        let unended = with_golden(&[7, 8, last], "abc", 9);
        judged_with_tokenizer(unended, &[7, 8], "ab").blames(Output, &[0]);
    }
}

#[test]
fn without_ids_or_with_quantised_weights_the_text_must_be_near_the_goldens() {
    let mut expected = with_golden(&[7, 8], "abcd", 2);
    expected.oracle.thresholds.ned = 0.25;
    let line = |expected: &Expected, line: &str| judge(receipts(ALL, 20) + line, expected);
    line(&expected, r#"{"text": "abcx"}"#).passes().says("with the text only");
    line(&expected, r#"{"text": "abxx"}"#).blames(Output, &[]).says("0.50 from the golden's");
    line(&expected, r#"{"token_ids": [7, 8]}"#).passes().checks_fully(Output);
    expected.generation.as_mut().unwrap().precision = None;
    judged(&expected, &[7, 6], "abcx").passes().says("with the text only");
    judged(&expected, &[7], "abc").passes().says(TEXT_UNCHECKED);
    line(&expected, r#"{"token_ids": [7, 8]}"#).blames(Output, &[]).says("no `text`");
}

#[test]
fn a_golden_without_steps_vouches_for_no_answer() {
    judged(&with_golden(&[], "", 2), &[7, 8], "ab").passes().says("no golden");
}
