//! Mistral. It has no biases, and every layer slides unless `sliding_window` is null.

use super::*;

pub const MISTRAL: Family = Family {
    alias: Some("llama"),
    positions: 131_072,
    kv_heads: Some(8),
    ..Family::new("mistral", layers)
};

fn layers(fields: &mut Fields, _: &mut Config, count: usize) -> Result<Vec<Layer>> {
    Ok(vec![
        Layer::dense(Attention { window: fields.window(4096)?, ..Attention::default() });
        count
    ])
}
