//! Granite, dense and with experts. It has Llama's attention, and constant factors on the embedding,
//! the scores, each block's result and the logits.

use super::*;
use crate::config::Multipliers;

pub const GRANITE: Family = Family { positions: 2048, ..Family::new("granite", layers) };

pub const GRANITE_MOE: Family =
    Family { alias: Some("granite_moe"), positions: 2048, ..Family::new("granitemoe", moe_layers) };

const NAMES: ExpertNames = ExpertNames {
    block: "block_sparse_moe",
    router: "router.layer",
    fused: ["input_linear.weight", "output_linear.weight"],
    is_fused: true,
    ..ExpertNames::QWEN
};

fn read_multipliers(fields: &mut Fields, config: &mut Config) -> Result<()> {
    let mut read = |key| fields.positive(key, Some(1.0));
    config.multipliers = Multipliers {
        embedding: read("embedding_multiplier")? as f32,
        attention: (read("attention_multiplier")? * (config.head_dim as f64).sqrt()) as f32,
        residual: read("residual_multiplier")? as f32,
        logits: read("logits_scaling")?.recip() as f32,
        ..config.multipliers
    };
    Ok(())
}

fn layers(fields: &mut Fields, config: &mut Config, count: usize) -> Result<Vec<Layer>> {
    read_multipliers(fields, config)?;
    (llama::LLAMA.layers)(fields, config, count)
}

fn moe_layers(fields: &mut Fields, config: &mut Config, count: usize) -> Result<Vec<Layer>> {
    read_multipliers(fields, config)?;
    let usual = UsualExperts { names: NAMES, ..UsualExperts::new(8, 2, None) };
    config.moe = Some(usual.read_for_every_layer(fields)?);
    llama::limit_context(fields, config)?;
    let mixer = Mixer::Attention(llama::attention(fields)?);
    Ok(vec![Layer { mixer, feed_forward: FeedForward::Experts }; count])
}
