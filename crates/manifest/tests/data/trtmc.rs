//! The keys of TensorRT-Model-Connect's two layouts mean what they mean there.

use serde_json::{Value, json};
use tpgate_manifest::{Case, Manifest};
use tpgate_numerics::precision::Precision;
use tpgate_testing::files::merged;

use crate::Folder;

fn older(case: Value, top: Value) -> Manifest {
    let top = merged(json!({"task_strategy": "text_generation_causal"}), &top);
    Folder::with(&case, &top).load().unwrap()
}

fn older_case(case: Value) -> Case {
    older(case, json!({"family": "llama"})).testcases.remove(0)
}

fn newer_case(family: &str, case: Value) -> Case {
    Folder::with(&case, &json!({"family": family})).load().unwrap().testcases.remove(0)
}

#[test]
fn the_reference_family_or_the_contract_turns_the_template_on() {
    let chat = json!({"use_chat_template": true, "enable_thinking": false});
    let plain = json!({"use_chat_template": false, "enable_thinking": true});
    let qwen3 = "chat_qwen3_posttrained";
    for (case, wanted) in [
        (json!({"reference_family": qwen3, "contract_config": plain}), (true, Some(false), true)),
        (json!({"reference_family": qwen3, "prompt": "<|im_start|>user"}), (false, None, false)),
        (json!({"reference_family": "multimodal_chat_qwen35"}), (true, Some(false), false)),
        (json!({"reference_family": "chat_instruct_template"}), (false, None, false)),
        (json!({"metadata": {"contract_config": chat}}), (true, Some(false), true)),
        (json!({"contract_config": chat}), (true, Some(false), true)),
        (json!({"task_eval": {"reference_family": qwen3}}), (false, None, false)),
    ] {
        let read = older_case(case.clone());
        let forbids_thinking = read.oracle().no_thinking;
        assert_eq!(
            (read.uses_template(), read.enable_thinking, forbids_thinking),
            wanted,
            "{case}"
        );
    }
}

#[test]
fn the_world_comes_from_the_build_or_from_a_launcher_that_is_enabled() {
    let world = |top| older(json!({}), top).tensor_parallel_size;
    assert_eq!(world(json!({"build_args": {"parallel": {"tp_size": 4}}})), Some(4));
    assert_eq!(world(json!({"distributed_runtime": {"enabled": true, "world_size": 2}})), Some(2));
    assert_eq!(world(json!({"distributed_runtime": {"world_size": 2}})), None);
}

#[test]
fn the_older_layout_has_defaults_of_its_own() {
    let case = json!({"max_new_tokens": null, "seed": 1, "expected_prefill_chunk_limit": 512});
    let top = json!({"precision": "fp16", "max_cache_length": 256, "seed": 2, "top_k": 5});
    let manifest = older(case, top);
    let case = &manifest.testcases[0];
    assert_eq!((case.max_new_tokens, case.seed, case.top_k), (Some(30), Some(1), Some(5)));
    assert_eq!(case.reference_precision, Some(Precision::Fp16));
    assert_eq!((manifest.max_sequence_length, manifest.chunk(case)), (Some(256), 512));

    let own =
        Folder::with(&json!({"expected_prefill_chunk_limit": 512}), &json!({})).load().unwrap();
    assert_eq!((own.chunk(&own.testcases[0]), own.testcases[0].premerge), (64, false));
}

#[test]
fn the_tier_decides_premerge() {
    for (case, premerge) in [
        (json!({}), true),
        (json!({"ci_tier": "default"}), true),
        (json!({"ci_tier": "l0_only"}), true),
        (json!({"ci_tier": "nightly_only"}), false),
        (json!({"ci_tier": "multi_device"}), false),
        (json!({"l0_replacement": "smaller"}), false),
        (json!({"ci_tier": "nightly_only", "test_category": "regression"}), true),
    ] {
        assert_eq!(older_case(case.clone()).premerge, premerge, "{case}");
    }
}

#[test]
fn the_expected_count_leaves_out_the_bos_where_no_reference_is_run() {
    let counts = |family, case| {
        let oracle =
            newer_case(family, merged(json!({"expected_prompt_tokens": 9}), &case)).oracle();
        (oracle.prompt_tokens, oracle.bare_prompt_tokens)
    };
    assert_eq!(counts("llama", json!({})), (Some(9), None));
    assert_eq!(counts("llama", json!({"reference_backend": "invariant_only"})), (None, Some(9)));
    assert_eq!(
        counts("llama", json!({"expected_runtime_prefill_tokens": 10})),
        (Some(10), Some(9))
    );
    assert_eq!(counts("qwen", json!({"reference_mode": "contract_only"})), (Some(9), None));
    assert_eq!(counts("qwen", json!({"use_chat_template": true})), (Some(9), None));
}

#[test]
fn the_newer_oracles_are_kept_and_build_keys_are_listed() {
    let case = json!({
        "minimum_prompt_tokens": 65, "expected_runtime_kv_cache_rows": 192, "kv_cache_size": "4096",
        "reference_mode": "contract_only", "notes": "",
    });
    let manifest = Folder::with(&case, &json!({"strip_weights": true})).load().unwrap();
    let (case, oracle) = (&manifest.testcases[0], manifest.testcases[0].oracle());
    assert_eq!((oracle.min_bare_prompt_tokens, oracle.kv_cache_rows), (Some(65), Some(192)));
    assert_eq!((oracle.new_tokens, case.trtmc.kv_cache_bytes), (Some(2), Some(4096)));
    assert_eq!(manifest.ignored, ["notes", "strip_weights"]);
}
