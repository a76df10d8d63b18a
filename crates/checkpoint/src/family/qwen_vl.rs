//! The text models of Qwen2.5-VL and Qwen3-VL. Without images they compute as Qwen2 and Qwen3 do.

use super::*;

pub const QWEN2_5_VL: Family = Family {
    claims: Some(|model_type, _| is_named(model_type, "qwen2_5_vl")),
    kv_heads: Some(8),
    rope_theta: 1e6,
    rms_norm_eps: 1e-5,
    has_mrope: true,
    alias: Some("qwen_vl"),
    ..Family::new("qwen2_5_vl", qwen2::QWEN2.layers)
};

pub const QWEN3_VL: Family = Family {
    claims: Some(|model_type, _| is_named(model_type, "qwen3_vl")),
    // transformers ignores this key here, and other engines do not.
    prepare: Some(|fields| fields.require_one_of("use_sliding_window", &[false.into()])),
    positions: 128_000,
    head_dim: Some(128),
    kv_heads: Some(32),
    rope_theta: 5e5,
    has_mrope: true,
    alias: Some("qwen_vl"),
    ..Family::new("qwen3_vl", qwen3::QWEN3.layers)
};

pub const QWEN3_VL_MOE: Family = Family {
    name: "qwen3_vl_moe",
    claims: Some(|model_type, _| is_named(model_type, "qwen3_vl_moe")),
    layers: moe_layers,
    head_dim: None,
    kv_heads: Some(16),
    ..QWEN3_VL
};

fn moe_layers(fields: &mut Fields, config: &mut Config, count: usize) -> Result<Vec<Layer>> {
    // transformers renormalises whatever this says, and other engines follow it.
    fields.require_one_of("norm_topk_prob", &[true.into()])?;
    // The published checkpoints are transposed, and those that transformers 5 saves are not.
    let names = ExpertNames { is_fused: true, is_transposed: true, ..ExpertNames::QWEN };
    let usual = UsualExperts { renormalise: true, names, ..UsualExperts::new(60, 4, Some(1408)) };
    let blocks = (qwen3::attention(fields)?, usual);
    qwen2::sparse(fields, config, blocks, count)
}
