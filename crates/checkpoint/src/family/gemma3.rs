//! Gemma 3's text model. Each block has a norm after it too. Most layers have a sliding window, and
//! those have a rope of their own.

use serde_json::json;

use super::*;
use crate::rope::Rope;

pub const GEMMA3: Family = Family {
    claims: Some(|model_type, _| is_named(model_type, "gemma3")),
    alias: Some("gemma"),
    prepare: Some(prepare),
    positions: 131_072,
    head_dim: Some(256),
    kv_heads: Some(4),
    rope_theta: 1e6,
    ..Family::new("gemma3", layers)
};

/// The key under which `prepare` leaves the settings of the sliding layers' rope.
const LOCAL_ROPE: &str = "rope_parameters.sliding_attention";

/// The published configs leave out most of what is usual.
fn prepare(fields: &mut Fields) -> Result<()> {
    fields.assume(json!({
        "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "tie_word_embeddings": true,
    }));
    // transformers reads only `hidden_activation`, and vLLM refuses any other.
    for key in ["hidden_activation", "hidden_act"] {
        fields.require_one_of(key, &[json!("gelu_pytorch_tanh")])?;
    }
    let mut ropes = Fields(fields.or("rope_parameters", Default::default())?);
    fields.0.insert("rope_parameters".into(), ropes.or("full_attention", Value::Null)?);
    fields.0.insert(LOCAL_ROPE.into(), ropes.or("sliding_attention", Value::Null)?);
    ropes.refuse_the_rest("in `rope_parameters`, which must have settings for each type of layer")
}

fn layers(fields: &mut Fields, config: &mut Config, count: usize) -> Result<Vec<Layer>> {
    let mut local = Fields(Default::default());
    local.assume(json!({
        "rope_parameters": fields.or(LOCAL_ROPE, Value::Null)?,
        "rope_theta": fields.positive("rope_local_base_freq", Some(1e4))?,
    }));
    let (dim, limit) = (config.head_dim, config.max_position_embeddings);
    config.local_rope = Some(Rope::read(&mut local, dim, limit, &GEMMA3)?);
    (config.zero_centred_norms, config.has_post_norms) = (true, true);
    config.activation = Activation::Gelu;
    config.multipliers.embedding = (config.hidden_size as f32).sqrt();
    config.multipliers.rounds_embedding = true;
    let scalar = fields.positive("query_pre_attn_scalar", Some(256.0))?;
    config.multipliers.attention = (dim as f64 / scalar).sqrt() as f32;
    config.attention_cap = fields.soft_cap("attn_logit_softcapping")?;
    config.logits_cap = fields.soft_cap("final_logit_softcapping")?;
    let attention = qwen3::attention(fields)?;
    let (window, period) =
        (fields.window(4096)?, fields.size("sliding_window_pattern", Some(6), 1024)?);
    with_windows(fields, (attention, window), count, |at| !(at + 1).is_multiple_of(period))
}
