//! A config that tpgate cannot run faithfully is refused by the name of the key.

use anyhow::Result;
use serde_json::{Value, json};
use tpgate_checkpoint::{
    Config, find_config,
    plan::{Parallelism, Plan},
};
use tpgate_testing::{assert_refused, files::merged};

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
        (json!({"model_type": "mistral", "sliding_window": 0}), "`sliding_window`"),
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
fn experts_in_a_dense_family_or_a_vision_model_are_refused_as_such() {
    let experts = Model::with_config(&json!({"num_experts": 8}));
    assert_refused(experts.open(), &["`num_experts`", "MoE"]);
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
    let plan = |world| Plan::new(&config, Parallelism { world, expert_parallel: false });
    assert!(plan(2).is_ok());
    assert_refused(plan(3), &["3 ranks", "2 query"]);
}

#[test]
fn settings_of_experts_that_cannot_hold_are_refused_by_name() {
    let usual = json!({"model_type": "qwen3_moe", "num_experts": 3, "num_experts_per_tok": 2});
    let moe = |keys: Value| config_with(&merged(usual.clone(), &keys));
    for (keys, word) in [
        (json!({"num_experts_per_tok": 4}), "`num_experts_per_tok` is 4"),
        (json!({"num_local_experts": 4}), "`num_local_experts` differ"),
        (json!({"num_experts": 1 << 30}), "`num_experts`"),
        (json!({"moe_intermediate_size": 0}), "`moe_intermediate_size`"),
        (json!({"mlp_only_layers": "none"}), "`mlp_only_layers`"),
        (json!({"model_type": "qwen3_5_moe", "norm_topk_prob": false}), "`norm_topk_prob`"),
        (json!({"model_type": "qwen3_5_moe", "mlp_only_layers": [0]}), "`mlp_only_layers`"),
        (json!({"model_type": "mixtral"}), "no family claims"),
    ] {
        assert_refused(moe(keys), &["config.json", word]);
    }
    let plan =
        |world| Plan::new(&moe(json!({})).unwrap(), Parallelism { world, expert_parallel: true });
    assert!(plan(3).is_ok());
    assert_refused(plan(4), &["4 ranks", "3 experts", "--expert-parallel"]);
}

#[test]
fn an_unknown_packing_is_refused_by_name() {
    let group = |weights: Value| json!({"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": weights}}});
    let packed = json!({"quant_method": "compressed-tensors", "format": "marlin-24"});
    for (quantization, word) in [
        (json!({"quant_method": "bitsandbytes"}), "\"bitsandbytes\""),
        (json!({"bits": 4}), "`quant_method` is missing"),
        (json!({"quant_method": "awq", "bits": 4, "version": "GEMV"}), "`version` is \"GEMV\""),
        (json!({"quant_method": "awq", "bits": 4, "zero_point": false}), "`zero_point`"),
        (json!({"quant_method": "gptq", "bits": 3}), "`bits` is 3"),
        (json!({"quant_method": "gptq", "bits": 4, "group_size": 0}), "`group_size` is 0"),
        (json!({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}), "\"marlin\""),
        (json!({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*": {"bits": 8}}}), "`dynamic`"),
        (json!({"quant_method": "fp8", "fmt": "e5m2"}), "\"e5m2\""),
        (json!({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}), "\"NVFP4_AWQ\""),
        (
            json!({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 32}),
            "`group_size`",
        ),
        (
            json!({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}),
            "`quantized_layers`",
        ),
        (json!({"quant_method": "auto-round", "bits": 4, "packing_format": "mlx"}), "\"mlx\""),
        (json!({"quant_method": "auto-round", "bits": 4, "data_type": "mx_fp"}), "\"mx_fp\""),
        (
            json!({"quant_method": "auto-round", "bits": 4, "extra_config": {"a": {"bits": 3}}}),
            "`extra_config.a`",
        ),
        (json!({"quant_method": "quark"}), "W4A16, W8A16, W8A8, NVFP4"),
        (packed, "`format` is \"marlin-24\""),
        (group(json!({"type": "int", "num_bits": 3})), "`config_groups.a.weights`"),
        (group(json!({"type": "float", "strategy": "group"})), "`group_size` is missing"),
        (group(json!({"type": "float", "num_bits": 4, "group_size": 8})), "16 or 32"),
    ] {
        let config = config_with(&json!({"quantization_config": quantization}));
        assert_refused(config, &["config.json", word]);
    }
}
