//! A file or a value that the user gave is either used or refused.

use std::fs;

use serde_json::{Value, json};
use tpgate_testing::{assert_refused, files::merged};

use crate::{Folder, golden};

#[test]
fn a_golden_is_accepted_only_for_the_kind_of_case_that_it_was_made_for() {
    let kinds = [
        ("a greedy", json!({}), json!({}), json!({})),
        ("a sampled", json!({"temperature": 0.7}), json!({}), json!({"steps": []})),
        (
            "an embedding",
            json!({}),
            json!({"task": "embedding"}),
            json!({"steps": [], "embedding": [1.0]}),
        ),
    ];
    for (own, case, top, _) in &kinds {
        for (made_for, _, _, changes) in &kinds {
            let folder = Folder::with(case, top);
            folder.write("goldens/case.json", &golden(changes));
            if own == made_for {
                assert!(folder.load().unwrap().testcases[0].golden.is_some());
            } else {
                let why = format!("made for {made_for} case, and this is {own} one");
                assert_refused(folder.load(), &["goldens/case.json", &why]);
            }
        }
    }
}

#[test]
fn a_golden_of_version_2_must_pin_the_config() {
    for key in ["config", "eos_token_ids"] {
        let folder = Folder::plain();
        folder.write("goldens/case.json", &golden(&json!({key: null})));
        assert_refused(folder.load(), &["goldens/case.json", key]);
    }
}

#[test]
fn a_golden_or_a_threshold_file_that_names_no_case_is_refused() {
    for file in
        ["goldens/old.json", "thresholds/h1.json", "goldens/case.json.bak", "goldens/case.JSON"]
    {
        let folder = Folder::plain();
        folder.write(file, &json!({}));
        assert_refused(folder.load(), &[file, "checks nothing"]);
    }
}

#[test]
fn files_of_manifests_that_are_not_in_the_run_and_backups_of_used_files_are_left_alone() {
    let folder = Folder::plain();
    let manifest = |case: &str| json!({"testcases": [{"name": case, "prompt": "Hi"}]});
    folder.write("a/first.json", &manifest("first"));
    folder.write("b/second.json", &merged(manifest("x/y"), &json!({"unknown": 1})));
    for name in ["case.json", "case.json~", "first.json", "x%2Fy.json", ".draft.json", "README.md"]
    {
        folder.write(&format!("goldens/{name}"), &golden(&json!({})));
    }
    let load = |name| tpgate_manifest::load_all(&[folder.path(name)]);
    for name in ["case.json", "a/first.json"] {
        assert!(load(name).unwrap()[0].testcases[0].golden.is_some());
    }
    fs::remove_file(folder.path("b/second.json")).unwrap();
    assert_refused(load("a/first.json"), &["goldens/x%2Fy.json"]);
}

#[test]
fn a_key_that_is_given_twice_is_refused_at_any_depth() {
    let digests = golden(&json!({"digests": {"w": "0f"}})).to_string();
    for (file, text, key) in [
        (
            "thresholds/case.json",
            r#"{"threshold_overrides": {"contract_ned_threshold": 0.1, "contract_ned_threshold": 0.9}}"#,
            "contract_ned_threshold",
        ),
        ("goldens/case.json", &digests.replace(r#""w":"0f""#, r#""w":"0f","w":"1f""#), "`w`"),
        (
            "case.json",
            r#"{"bundle": [{"a": 1, "a": 2}], "testcases": [{"name": "case", "prompt": "Hi"}]}"#,
            "`a`",
        ),
    ] {
        let folder = Folder::plain();
        folder.write(file, &json!({}));
        fs::write(folder.path(file), text).unwrap();
        assert_refused(folder.load(), &[file, key, "twice"]);
    }
}

#[test]
fn a_threshold_for_a_comparison_that_the_case_does_not_make_is_listed_as_ignored() {
    let ignored = |case: Value| {
        let folder = Folder::with(&case, &json!({}));
        let overrides = json!({"threshold_overrides": {"contract_ned_threshold": 0.1}});
        folder.write("thresholds/case.json", &overrides);
        folder.load().unwrap().ignored
    };
    assert_eq!(ignored(json!({})), ["threshold_overrides.contract_ned_threshold"]);
    assert!(ignored(json!({"expected_continuation_text": "Hi"})).is_empty());
}
