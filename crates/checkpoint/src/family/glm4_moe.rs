//! GLM-4.5 and its successors. They have DeepSeek V3's experts, and attention that rotates half of
//! each head.

use serde_json::json;

use super::*;

pub const GLM4_MOE: Family = Family {
    alias: Some("glm"),
    prepare: Some(prepare),
    positions: 131_072,
    kv_heads: Some(8),
    partial_rotary: Some(0.5),
    rms_norm_eps: 1e-5,
    ..Family::new("glm4_moe", layers)
};

fn prepare(fields: &mut Fields) -> Result<()> {
    fields.assume(
        json!({"n_routed_experts": 128, "moe_intermediate_size": 1408, "first_k_dense_replace": 1}),
    );
    Ok(())
}

fn layers(fields: &mut Fields, config: &mut Config, count: usize) -> Result<Vec<Layer>> {
    let (qkv_bias, qk_norm) =
        (fields.or("attention_bias", false)?, fields.or("use_qk_norm", false)?);
    llama::limit_context(fields, config)?;
    let attention = Attention { qkv_bias, qk_norm, ..Attention::default() };
    deepseek_v3::with_grouped_router(fields, config, attention, count)
}
