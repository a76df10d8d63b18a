//! Tests that a damaged manifest, threshold file or golden gives an error or a usable result, and
//! never a panic.

use proptest::prelude::*;
use serde_json::json;
use tpgate_testing::{damaged, files::write_json};

use super::*;

fn valid_files() -> Value {
    json!({
        "manifest": {"name": "m", "hf_id": "a/b", "precision": "half", "prefill_chunk": 2, "testcases": [{
            "name": "c", "prompt_repeat": {"text": "a", "separator": " ", "count": 9, "suffix": "."},
            "max_new_tokens": 3, "temperature": 1.0, "top_k": 1, "top_p": 1.0, "min_p": 0.0,
            "repetition_penalty": 1.1, "determinism_reruns": 1, "expected_answers": ["a"],
        }]},
        "thresholds": {"threshold_overrides": {"contract_ned_threshold": 0.2}},
        "goldens": {
            "schema": 1, "made_by": "", "precision": "fp32", "prompt_token_ids": [1], "text": "",
            "steps": [{"token": 4, "top": [[4, 2.0], [5, 1.0]], "rms": 1.0}], "digests": {"w": "0f"},
        },
    })
}

fn load(files: &Value) -> Result<Manifest> {
    let folder = tempfile::tempdir()?;
    for kind in ["thresholds", "goldens"] {
        write_json(&folder.path().join(kind).join("c.json"), &files[kind]);
    }
    write_json(&folder.path().join("m.json"), &files["manifest"]);
    Manifest::load(&folder.path().join("m.json"))
}

#[test]
fn thresholds_and_goldens_are_found_by_the_name_of_their_case() {
    let case = &load(&valid_files()).unwrap().testcases[0];
    assert_eq!((case.text().as_str(), case.thresholds.ned), ("a a a a a a a a a.", 0.2));
    assert_eq!(case.golden.as_ref().unwrap().steps.len(), 1);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, ..tpgate_testing::seeded() })]

    #[test]
    fn what_is_accepted_can_run_and_can_fail(files in damaged(valid_files())) {
        let manifest = match load(&files) {
            Ok(manifest) => manifest,
            Err(error) => {
                prop_assert!(format!("{error:#}").contains(".json: "), "{error:#}");
                return Ok(());
            }
        };
        let case = &manifest.testcases[0];
        prop_assert!(!case.text().is_empty() && case.new_tokens(manifest.task) > 0);
        prop_assert!(case.sampling().is_none_or(|it| it.temperature > 0.0 && it.top_p > 0.0));
        prop_assert!(case.thresholds.ned < 1.0);
        let flagged = weaknesses(&manifest, case).concat().contains("no oracle for its prompt");
        prop_assert_eq!(flagged, case.golden.is_none());
        for (golden, step) in case.golden.iter().flat_map(|it| it.steps.iter().map(move |step| (it, step))) {
            prop_assert!(golden.logit_tolerance(step, Precision::Fp32).is_finite());
        }
    }
}
