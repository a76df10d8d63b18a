//! A bad file is refused with a message that names the file and the cause.

use std::fs;

use serde_json::{Value, json};
use tpgate_manifest::FamilyNotes;
use tpgate_testing::{
    assert_refused,
    files::{latin1, resize},
};

use crate::Folder;

#[test]
fn a_bad_key_of_a_manifest_is_refused_by_file_and_field() {
    let table: &[(Value, &[&str])] = &[
        (json!({"tensor_paralel_size": 2}), &["did you mean `tensor_parallel_size`"]),
        (json!({"precision": "int8"}), &["`precision`", "line", "bf16"]),
        (json!({"task": "speech"}), &["`task`", "embedding"]),
        (json!({"schema": 2}), &["`schema`", "upgrade"]),
        (json!({"prefill_chunk": 0}), &["`prefill_chunk`"]),
        (
            json!({"max_cache_length": 8, "max_sequence_length": 9}),
            &["`max_cache_length`", "remove"],
        ),
        (json!({"task_strategy": "speech_to_text"}), &["`task_strategy`"]),
        (json!({"max_cache_length": 8, "presicion": "fp16"}), &["presicion"]),
        (json!({"testcases": []}), &["`testcases`", "empty"]),
    ];
    for (top, words) in table {
        assert_refused(Folder::with(&json!({}), top).load(), &[&["case.json"], *words].concat());
    }
}

#[test]
fn a_bad_key_of_a_case_is_refused_by_file_and_field() {
    let repeat = |count: u64| json!({"text": "a", "separator": " ", "count": count});
    let table: &[(Value, &[&str])] = &[
        (json!({"expected_answer": ["x"]}), &["line", "did you mean `expected_answers`"]),
        (json!({"max_new_tokens": "ten"}), &["`testcases[0].max_new_tokens`", "line"]),
        (json!({"top_p": 0}), &["`top_p`"]),
        (json!({"expected_answers": [" "]}), &["`expected_answers`", "checks nothing"]),
        (json!({"prompt_repeat": {"text": "a", "count": 2}}), &["exactly one"]),
        (json!({"prompt": null, "prompt_repeat": repeat(10u64.pow(9))}), &["limit"]),
        (json!({"prompt": null, "prompt_repeat": repeat(10u64.pow(18))}), &["limit"]),
        (json!({"colour": 1}), &["unknown key", "use one of"]),
        (json!({"messages": [{"role": "user"}]}), &["exactly one"]),
        (json!({"prompt": null, "messages": []}), &["`messages`", "empty"]),
        (json!({"prompt": null, "messages": ["Hi"]}), &["`messages[0]`", "`role`"]),
        (json!({"prompt": null, "prompt_token_ids": []}), &["`prompt_token_ids`", "empty"]),
        (json!({"prompt": null, "prompt_token_ids": [1], "tools": []}), &["fed as they are"]),
        (json!({"tools": ["search"]}), &["`tools[0]`"]),
        (
            json!({"system_prompt": "x", "use_chat_template": false}),
            &["`system_prompt`", "template"],
        ),
        (json!({"reference_family": "chat_other"}), &["`reference_family`", "sampling_top_p"]),
        (json!({"contract_config": {"use_chat_templat": true}}), &["did you mean"]),
        (json!({"metadata": {"expected": 1}}), &["`metadata.expected`"]),
        (json!({"reference": "none"}), &["`expected_answers`"]),
        (json!({"kv_cache_size": "lots"}), &["`kv_cache_size`", "bytes"]),
        (json!({"trace_id": "x", "top_kk": 1}), &["did you mean `top_k`"]),
    ];
    for (case, words) in table {
        assert_refused(Folder::with(case, &json!({})).load(), &[&["case.json"], *words].concat());
    }
}

#[test]
fn an_embedding_may_not_expect_an_answer() {
    let folder = Folder::with(&json!({"expected_answers": ["x"]}), &json!({"task": "embedding"}));
    assert_refused(folder.load(), &["case.json", "embedding has no text"]);
}

#[test]
fn a_broken_oracle_is_refused_and_never_dropped() {
    let overrides = |keys| json!({"threshold_overrides": keys});
    for (kind, value, word) in [
        ("thresholds", overrides(json!({"contract_ned_treshold": 0.1})), "did you mean"),
        ("thresholds", overrides(json!({"contract_ned_threshold": 1})), "could miss"),
        ("thresholds", json!({"contract_ned_threshold": 0.1}), "threshold_overrides"),
        ("goldens", json!({"schema": 3}), "upgrade"),
        ("goldens", json!({"schema": 1}), "missing field"),
        ("thresholds", json!({"threshold_overrides": {}, "contract_ned": 0.1}), "`contract_ned`"),
    ] {
        let (folder, file) = (Folder::plain(), format!("{kind}/case.json"));
        folder.write(&file, &value);
        assert_refused(folder.load(), &[&file, word]);
    }
}

#[test]
fn an_exclusion_needs_a_reason() {
    let folder = Folder::plain();
    folder.write("family.json", &json!({"schema": 1, "not_performance": {"case": " "}}));
    let notes = FamilyNotes::beside(&folder.path("case.json"));
    assert_refused(notes, &["family.json", "without a reason"]);
}

#[test]
fn bytes_that_are_not_text_are_refused_with_their_place() {
    let folder = Folder::plain();
    fs::write(folder.path("case.json"), latin1("{\n  \"name\": \"Größe\"}")).unwrap();
    assert_refused(folder.load(), &["case.json", "line 2 column 14", "UTF-8"]);
}

#[test]
fn a_huge_manifest_is_refused() {
    let folder = Folder::plain();
    resize(&folder.path("case.json"), 100 << 20);
    assert_refused(folder.load(), &["case.json", "limit"]);
}

#[test]
fn deep_nesting_does_not_overflow_the_stack() {
    let folder = Folder::plain();
    let nested = format!("{{\"bundle\": {}", "[".repeat(1_000_000));
    fs::write(folder.path("case.json"), nested).unwrap();
    assert_refused(folder.load(), &["case.json", "recursion limit"]);
}
