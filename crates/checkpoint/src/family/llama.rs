//! Llama, and the models that use its config, such as SmolLM2.

use super::*;

pub const LLAMA: Family = Family { positions: 2048, ..Family::new("llama", layers) };

/// Attention whose four projections all have biases if the config asks for them.
pub fn attention(fields: &mut Fields) -> Result<Attention> {
    let bias = fields.or("attention_bias", false)?;
    Ok(Attention { qkv_bias: bias, output_bias: bias, ..Attention::default() })
}

/// No layer slides, but transformers' cache keeps only `sliding_window` tokens if that is set.
pub fn limit_context(fields: &mut Fields, config: &mut Config) -> Result<()> {
    config.limit_context(fields.optional("sliding_window")?, "`sliding_window`");
    Ok(())
}

fn layers(fields: &mut Fields, config: &mut Config, count: usize) -> Result<Vec<Layer>> {
    limit_context(fields, config)?;
    let feed_forward = FeedForward::Mlp { bias: fields.or("mlp_bias", false)? };
    Ok(vec![Layer { mixer: Mixer::Attention(attention(fields)?), feed_forward }; count])
}
