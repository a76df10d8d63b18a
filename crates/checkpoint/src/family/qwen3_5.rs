//! Qwen3.5, 3.6 and 3.8, dense and with experts. Most layers have a gated DeltaNet, and the others
//! have Qwen3's attention with a gate on each head.

use super::*;
use crate::DeltaConfig;

pub const QWEN3_5: Family = Family {
    claims: Some(|model_type, text| is_named(model_type, "qwen3_5") && !is_qwen3_8(text)),
    head_dim: Some(256),
    partial_rotary: Some(0.25),
    has_mrope: true,
    alias: Some("qwen3_6"),
    ..Family::new("qwen3_5", layers)
};

pub const QWEN3_8: Family = Family {
    name: "qwen3_8",
    claims: Some(|model_type, text| is_named(model_type, "qwen3_5") && is_qwen3_8(text)),
    ..QWEN3_5
};

pub const QWEN3_5_MOE: Family = Family {
    name: "qwen3_5_moe",
    claims: Some(|model_type, _| is_named(model_type, "qwen3_5_moe")),
    alias: Some("qwen3_6_moe"),
    kv_heads: Some(2),
    layers: moe_layers,
    ..QWEN3_5
};

fn is_qwen3_8(text: &Value) -> bool {
    text.get("output_gate_type").is_some() && text.get("mlp_only_layers").is_none()
}

fn layers(fields: &mut Fields, config: &mut Config, count: usize) -> Result<Vec<Layer>> {
    fields.require_one_of("attn_output_gate", &[true.into()])?;
    (config.zero_centred_norms, config.deltanet) = (true, Some(DeltaConfig::read(fields)?));
    let full = Layer::dense(Attention { gated: true, ..qwen3::attention(fields)? });
    let interval = fields.size("full_attention_interval", Some(4), 1024)?;
    let listed = fields.layer_types(count, &["full_attention", "linear_attention"])?;
    let is_full = |at: usize| match &listed {
        Some(types) => types[at] == "full_attention",
        None => (at + 1).is_multiple_of(interval),
    };
    let layer = |at| if is_full(at) { full } else { Layer { mixer: Mixer::DeltaNet, ..full } };
    Ok((0..count).map(layer).collect())
}

fn moe_layers(fields: &mut Fields, config: &mut Config, count: usize) -> Result<Vec<Layer>> {
    let names = ExpertNames { is_fused: true, ..ExpertNames::QWEN };
    let usual =
        UsualExperts { shared_width: Some(512), names, ..UsualExperts::new(256, 8, Some(512)) };
    config.moe = Some(usual.read_for_every_layer(fields)?);
    let sparse = |layer| Layer { feed_forward: FeedForward::Experts, ..layer };
    Ok(layers(fields, config, count)?.into_iter().map(sparse).collect())
}
