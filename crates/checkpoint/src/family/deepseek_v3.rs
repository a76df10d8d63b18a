//! DeepSeek V3 and R1, and Kimi K2. They have latent attention, and after a few dense layers their
//! routers choose among the best groups of experts, by sigmoid scores.

use anyhow::ensure;
use serde_json::json;

use super::*;
use crate::{
    config::{LatentConfig, MAX_WIDTH},
    moe::GroupedRouter,
};

pub const DEEPSEEK_V3: Family = Family {
    claims: Some(|model_type, _| ["deepseek_v3", "kimi_k2"].contains(&model_type)),
    alias: Some("kimi_k2"),
    prepare: Some(prepare),
    positions: 4096,
    ..Family::new("deepseek_v3", layers)
};

/// Rope is read for heads of `head_dim`, which here means only the part that is rotated.
fn prepare(fields: &mut Fields) -> Result<()> {
    let rotated = fields.size("qk_rope_head_dim", Some(64), 256)?;
    fields.0.insert("head_dim".into(), rotated.into());
    fields.0.remove("qk_head_dim");
    fields.assume(json!({
        "q_lora_rank": 1536, "n_routed_experts": 256, "moe_intermediate_size": 2048, "n_group": 8,
        "topk_group": 4, "routed_scaling_factor": 2.5, "first_k_dense_replace": 3,
    }));
    Ok(())
}

fn layers(fields: &mut Fields, config: &mut Config, count: usize) -> Result<Vec<Layer>> {
    ensure!(
        config.num_key_value_heads == config.num_attention_heads,
        "`num_key_value_heads` must equal `num_attention_heads` in latent attention"
    );
    let latent = LatentConfig {
        query_rank: fields.optional_size("q_lora_rank", MAX_WIDTH)?,
        kv_rank: fields.size("kv_lora_rank", Some(512), MAX_WIDTH)?,
        rope_dim: config.head_dim,
        nope_dim: fields.size("qk_nope_head_dim", Some(128), 256)?,
        is_interleaved: fields.or("rope_interleave", true)?,
    };
    (config.latent, config.head_dim) = (Some(latent), fields.size("v_head_dim", Some(128), 512)?);
    let widened = config.attention_dim() as f64 / (latent.rope_dim + latent.nope_dim) as f64;
    config.multipliers.attention = (config.rope.gain_of_all_dims.powi(2) * widened.sqrt()) as f32;
    llama::limit_context(fields, config)?;
    let attention = llama::attention(fields)?;
    with_grouped_router(fields, config, attention, count)
}

/// Layers that have experts from `first_k_dense_replace` on.
pub fn with_grouped_router(
    fields: &mut Fields,
    config: &mut Config,
    attention: Attention,
    count: usize,
) -> Result<Vec<Layer>> {
    // transformers ignores these keys, and other engines do not.
    fields.require_one_of("scoring_func", &[json!("sigmoid")])?;
    fields.require_one_of("topk_method", &[json!("noaux_tc")])?;
    fields.require_one_of("moe_layer_freq", &[json!(1)])?;
    let drafts = fields.or("num_mtp_layers", 1)?;
    config.draft_layers = fields.or("num_nextn_predict_layers", drafts)?;
    let experts = fields.size("n_routed_experts", None, crate::moe::MAX_EXPERTS)?;
    let renormalise = fields.or("norm_topk_prob", true)?;
    let mut moe = UsualExperts::new(experts, 8, Some(0)).read(fields, experts, renormalise)?;
    moe.shared_width = moe.width.saturating_mul(fields.or("n_shared_experts", 1)?);
    ensure!(moe.shared_width <= MAX_WIDTH, "`n_shared_experts` may give at most {MAX_WIDTH} rows");
    moe.grouped = Some(GroupedRouter::read(fields, &moe)?);
    let dense = fields.or("first_k_dense_replace", 0)?;
    config.moe = (dense < count).then_some(moe);
    let sparse = Layer { feed_forward: FeedForward::Experts, ..Layer::dense(attention) };
    Ok((0..count).map(|at| if at < dense { Layer::dense(attention) } else { sparse }).collect())
}
