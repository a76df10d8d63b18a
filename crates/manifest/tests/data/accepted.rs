//! A sound file is read whole, however it was saved and whichever release it was written for.

use serde_json::json;
use tpgate_base::ids::TokenId;
use tpgate_manifest::FamilyNotes;
use tpgate_numerics::precision::Precision;
use tpgate_testing::files::{WAYS_TO_SAVE, save_again, stored_releases};

use crate::{Folder, golden};

#[test]
fn a_manifest_and_the_files_beside_it_may_be_saved_another_way() {
    let prompt = "Größe\n東京";
    let thresholds = json!({"contract_ned_threshold": 0.6, "another_engines_key": 1});
    let golden = golden(&json!({"prompt_token_ids": [4, 5], "steps": []}));
    for (way, encode) in WAYS_TO_SAVE {
        let folder = Folder::with(&json!({"prompt": prompt, "do_sample": true}), &json!({}));
        folder.write("thresholds/case.json", &json!({"threshold_overrides": thresholds}));
        folder.write("goldens/case.json", &golden);
        folder.write("family.json", &json!({"schema": 1, "performance": ["case"]}));
        let clean = folder.load().unwrap();

        for name in ["case.json", "thresholds/case.json", "goldens/case.json", "family.json"] {
            save_again(&folder.path(name), encode);
        }
        let saved = folder.load().expect(way);
        assert_eq!(format!("{saved:?}"), format!("{clean:?}"), "{way}");

        let (case, oracle) = (&saved.testcases[0], saved.testcases[0].oracle());
        assert_eq!(case.text(), prompt, "{way}");
        assert_eq!(oracle.thresholds.ned, 0.6, "{way}");
        assert_eq!(oracle.golden.expect(way).prompt_token_ids, [4, 5].map(TokenId), "{way}");
        let notes = FamilyNotes::beside(&folder.path("case.json")).expect(way);
        assert_eq!(notes.performance, ["case"], "{way}");
    }
}

#[test]
fn a_precision_may_be_spelt_the_usual_ways() {
    for (spelling, meant) in [
        ("BF16", Precision::Bf16),
        ("bfloat16", Precision::Bf16),
        ("torch.BFloat16", Precision::Bf16),
        ("Half", Precision::Fp16),
        ("torch.float32", Precision::Fp32),
    ] {
        let manifest = Folder::with(&json!({}), &json!({"precision": spelling})).load();
        assert_eq!(manifest.expect(spelling).precision, Some(meant), "{spelling}");
    }
}

#[test]
fn the_expected_counts_and_answers_reach_the_oracle() {
    let case = json!({
        "expected_prompt_tokens": 65, "expected_prefill_chunks": 2,
        "expected_prefill_chunk_limit": 64, "expected_kv_cache_rows": 256,
        "expected_answers": ["paris"],
    });
    let oracle = Folder::with(&case, &json!({})).load().unwrap().testcases[0].oracle();
    assert_eq!((oracle.prompt_tokens, oracle.kv_cache_rows), (Some(65), Some(256)));
    assert_eq!((oracle.prefill_chunks, oracle.prefill_chunk_limit), (Some(2), Some(64)));
    assert_eq!(oracle.answers.unwrap(), ["paris"]);
}

#[test]
fn the_manifests_that_each_release_stored_load_with_their_goldens() {
    for release in stored_releases() {
        let manifests = tpgate_manifest::load_all(&[release.join("manifests")]).unwrap();
        for case in manifests.iter().flat_map(|manifest| &manifest.testcases) {
            let has_steps = case.oracle().golden.is_some_and(|golden| !golden.steps.is_empty());
            assert!(has_steps, "{}: {}", release.display(), case.name);
        }
    }
}
