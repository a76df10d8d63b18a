//! gpt-oss. Attention has a sink for each head, and every other layer slides. Every layer has
//! experts, whose projections have biases and whose activation is clamped.

use serde_json::json;

use super::*;

pub const GPT_OSS: Family = Family {
    prepare: Some(prepare),
    positions: 131_072,
    head_dim: Some(64),
    kv_heads: Some(8),
    rope_theta: 150_000.0,
    rms_norm_eps: 1e-5,
    ..Family::new("gpt_oss", layers)
};

fn prepare(fields: &mut Fields) -> Result<()> {
    let yarn = json!({"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096});
    if fields.0.get("rope_scaling").is_none_or(Value::is_null) {
        fields.assume(json!({"rope_parameters": yarn}));
    }
    // The published configs repeat two settings under other names.
    fields.0.retain(|key, _| key != "experts_per_token" && key != "initial_context_length");
    Ok(())
}

fn layers(fields: &mut Fields, config: &mut Config, count: usize) -> Result<Vec<Layer>> {
    let alpha = fields.positive("swiglu_alpha", Some(1.702))? as f32;
    let limit = fields.positive("swiglu_limit", Some(7.0))? as f32;
    config.activation = Activation::ClampedSwiglu { alpha, limit };
    let names = ExpertNames {
        router: "router",
        is_fused: true,
        is_transposed: true,
        is_interleaved: true,
        ..ExpertNames::QWEN
    };
    let usual = UsualExperts { names, ..UsualExperts::new(128, 4, None) };
    config.moe = Some(MoeConfig { has_biases: true, ..usual.read_for_every_layer(fields)? });
    let bias = fields.or("attention_bias", true)?;
    let attention =
        Attention { qkv_bias: bias, output_bias: bias, sinks: true, ..Attention::default() };
    let window = fields.window(128)?;
    let dense = with_windows(fields, (attention, window), count, |at| at % 2 == 0)?;
    Ok(dense
        .into_iter()
        .map(|layer| Layer { feed_forward: FeedForward::Experts, ..layer })
        .collect())
}
