//! Mistral. It has no biases, and every layer slides unless `sliding_window` is null.

use super::*;

pub const MISTRAL: Family = Family {
    alias: Some("llama"),
    positions: 131_072,
    kv_heads: Some(8),
    ..Family::new("mistral", layers)
};

pub fn window(fields: &mut Fields) -> Result<Option<usize>> {
    let usual = (!fields.0.contains_key("sliding_window")).then_some(4096);
    Ok(fields.optional("sliding_window")?.or(usual))
}

fn layers(fields: &mut Fields, _: &mut Config, count: usize) -> Result<Vec<Layer>> {
    Ok(vec![Layer::dense(Attention { window: window(fields)?, ..Attention::default() }); count])
}
