//! Qwen3, dense and with experts. It is Qwen2 with a norm on each head's query and key.

use super::*;

pub const QWEN3: Family =
    Family { alias: Some("qwen"), head_dim: Some(128), ..Family::new("qwen3", layers) };

pub const QWEN3_MOE: Family =
    Family { alias: Some("qwen_moe"), kv_heads: Some(4), ..Family::new("qwen3_moe", moe_layers) };

pub fn attention(fields: &mut Fields) -> Result<Attention> {
    Ok(Attention { qk_norm: true, ..llama::attention(fields)? })
}

fn layers(fields: &mut Fields, _: &mut Config, count: usize) -> Result<Vec<Layer>> {
    let attention = attention(fields)?;
    qwen2::dense(fields, attention, count)
}

fn moe_layers(fields: &mut Fields, config: &mut Config, count: usize) -> Result<Vec<Layer>> {
    let blocks = (attention(fields)?, UsualExperts::new(128, 8, Some(768)));
    qwen2::sparse(fields, config, blocks, count)
}
