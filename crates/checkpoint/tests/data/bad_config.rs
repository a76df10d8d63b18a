//! A config that tpgate cannot run faithfully is refused by the name of the key.

use anyhow::Result;
use serde_json::{Value, json};
use tpgate_checkpoint::{Config, find_config, plan::Plan};
use tpgate_testing::assert_refused;

use crate::Model;

/// Reads the small model's config with these keys added or replaced.
fn config_with(keys: &Value) -> Result<Config> {
    let model = Model::with_config(keys);
    find_config(model.folder.to_str().unwrap()).map(|(config, _)| config)
}

#[test]
fn an_option_that_changes_the_maths_is_refused_by_name() {
    for (keys, word) in [
        (json!({"hidden_act": "gelu"}), "hidden_act"),
        (
            json!({"use_sliding_window": true, "sliding_window": 8, "max_window_layers": 1}),
            "sliding",
        ),
        (json!({"model_type": "mistral"}), "`sliding_window` is 4096"),
        (json!({"layer_types": ["full_attention", "sliding_attention"]}), "sliding_attention"),
        (json!({"rope_scaling": {"rope_type": "longrope"}}), "longrope"),
        (json!({"rope_scaling": {"rope_type": "linear", "factor": 2, "alpha": 3}}), "alpha"),
        (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        (json!({"final_logit_softcapping": 30}), "final_logit_softcapping"),
        (json!({"mlp_bias": true}), "mlp_bias"),
        (json!({"quantization_config": {"quant_method": "awq"}}), "awq"),
        (json!({"num_key_value_heads": 3}), "num_key_value_heads"),
        (json!({"model_type": "gemma"}), "no family claims"),
        (json!({"model_type": "qwen3_5", "output_gate_type": "sigmoid"}), "qwen3_8"),
    ] {
        assert_refused(config_with(&keys), &["config.json", word]);
    }
}

#[test]
fn a_mixture_of_experts_or_a_vision_model_is_refused_as_such() {
    let experts = Model::with_config(&json!({"model_type": "qwen3_moe", "num_experts": 8}));
    assert_refused(experts.open(), &["MoE"]);
    let vision = Model::with_config(&json!({"model_type": "vit", "patch_size": 16}));
    assert_refused(vision.open(), &["vision", "\"vit\""]);
}

#[test]
fn an_absurd_size_is_refused_by_name() {
    for key in ["num_hidden_layers", "hidden_size", "vocab_size", "head_dim"] {
        assert_refused(config_with(&json!({key: 10u64.pow(12)})), &[key]);
    }
}

#[test]
fn more_ranks_than_query_heads_are_refused() {
    let narrow = json!({"num_attention_heads": 2, "head_dim": 32, "num_key_value_heads": 1});
    let config = config_with(&narrow).unwrap();
    assert!(Plan::new(&config, 2).is_ok());
    assert_refused(Plan::new(&config, 3), &["3 ranks", "2 query"]);
}
