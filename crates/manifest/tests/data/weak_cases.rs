//! `weaknesses` names the ways in which a case could pass although the engine is wrong.

use serde_json::json;
use tpgate_manifest::weaknesses;
use tpgate_testing::files::in_repository;

use crate::Folder;

#[test]
fn a_case_that_cannot_fail_for_its_purpose_is_flagged() {
    let alternating = [vec![9], [1, 2].repeat(200)].concat();
    for (case, words, flagged) in [
        (json!({"prompt": "a ".repeat(300)}), "all alike", true),
        (json!({"prompt": "a b c ".repeat(300)}), "all alike", false),
        (json!({"expected_prompt_token_ids": alternating}), "all alike", true),
        (json!({"expected_prompt_token_ids": Vec::from_iter(0..400)}), "all alike", false),
        (json!({"temperature": 0.7}), "never repeats", true),
        (json!({"do_sample": true, "top_k": 1}), "greedy", true),
        (json!({"expected_answers": ["x"]}), "oracle for its output", false),
        (json!({"expected_answers": ["x"]}), "oracle for its prompt", true),
    ] {
        let manifest = Folder::with(&case, &json!({})).load().unwrap();
        let found = weaknesses(&manifest, &manifest.testcases[0]).join("\n");
        assert_eq!(found.contains(words), flagged, "{words:?} for {case} in: {found}");
    }
}

#[test]
fn none_of_our_own_cases_has_chunks_that_are_all_alike() {
    for manifest in tpgate_manifest::load_all(&[in_repository("manifests")]).unwrap() {
        for case in &manifest.testcases {
            let found = weaknesses(&manifest, case).join("\n");
            assert!(!found.contains("alike"), "{}: {found}", case.name);
        }
    }
}
