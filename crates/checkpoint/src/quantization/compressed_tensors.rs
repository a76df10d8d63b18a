//! The settings of compressed-tensors, which is what llm-compressor writes.

use anyhow::{Context, Result, bail};
use serde_json::{Map, Value, json};
use tpgate_base::refusal::RefusalKind::Unsupported;

use super::{
    Format, Granularity, Inputs, Integers, KNOWN, Scheme, Targets, block_size, four_or_eight, word,
};
use crate::{config::MAX_WIDTH, fields::Fields};

const FORMATS: [&str; 9] = [
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
    "dense",
];

pub(super) fn schemes(fields: &mut Fields) -> Result<Vec<Scheme>> {
    let usual = word(fields, "format", &FORMATS)?;
    fields.require_one_of("transform_config", &[json!({})])?;
    let groups: Map<String, Value> = fields.or("config_groups", Map::new())?;
    let mut schemes = Vec::new();
    for (name, group) in groups {
        let Some(weights) = group["weights"].as_object() else { continue };
        let mut own = Fields(group.as_object().cloned().unwrap_or_default());
        let mut read = || {
            let has_format = own.0.get("format").is_some_and(|it| !it.is_null());
            let stored = if has_format { word(&mut own, "format", &FORMATS)? } else { usual };
            anyhow::Ok((stored, Targets::of_compressed_tensors(own.or("targets", Vec::new())?)))
        };
        let (stored, targets) = read().with_context(|| format!("`config_groups.{name}`"))?;
        let weights = format(&mut Fields(weights.clone()), stored)
            .with_context(|| format!("`config_groups.{name}.weights`"))?;
        let inputs = Inputs::of_compressed_tensors(&group["input_activations"]);
        schemes.push(Scheme { targets, weights, inputs });
    }
    Ok(schemes)
}

fn granularity(fields: &mut Fields) -> Result<Granularity> {
    let has_groups = fields.0.get("group_size").and_then(Value::as_i64);
    // The library works out a missing strategy from the size of the groups.
    let mut strategies = ["tensor", "channel", "group", "tensor_group", "block"];
    strategies.swap(0, has_groups.map_or(0, |size| if size < 0 { 1 } else { 2 }));
    Ok(match word(fields, "strategy", &strategies)? {
        "tensor" => Granularity::Tensor,
        "channel" => Granularity::Channel,
        "block" => {
            block_size(fields, "block_structure")?.context("`block_structure` is missing")?
        }
        _ => Granularity::Block([1, fields.size("group_size", None, MAX_WIDTH)?]),
    })
}

fn format(fields: &mut Fields, stored: &str) -> Result<Format> {
    let bits = four_or_eight("num_bits", fields.optional("num_bits")?.or(Some(8)))?;
    let has_byte_scales = fields.0.get("scale_dtype").is_some_and(|it| it == "torch.uint8");
    let granularity = granularity(fields)?;
    if word(fields, "type", &["int", "float"])? == "int" {
        let order: Value = fields.or("actorder", Value::Null)?;
        let is_reordered = [json!("group"), json!("dynamic"), json!(true)].contains(&order);
        let has_zero_points = !fields.or("symmetric", true)?;
        return Ok(Format::Int(Integers { bits, granularity, has_zero_points, is_reordered }));
    }
    fields.require_one_of("symmetric", &[json!(true)])?;
    Ok(match (bits, granularity) {
        (8, Granularity::Block([1, 32])) if has_byte_scales || stored == "mxfp8-quantized" => {
            Format::Mxfp8
        }
        (8, _) => Format::Fp8(granularity),
        (_, Granularity::Block([1, 16])) => Format::Nvfp4,
        (_, Granularity::Block([1, 32])) => Format::Mxfp4,
        _ => bail!(Unsupported.because(format!(
            "4-bit floats need a `group_size` of 16 or 32; use a checkpoint in {KNOWN}"
        ))),
    })
}
