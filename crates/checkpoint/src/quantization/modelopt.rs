//! The settings of NVIDIA's Model Optimizer.

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

use super::{FP8, Format, Granularity, Inputs, Scheme, word};
use crate::fields::Fields;

const MIXED: &str = "MIXED_PRECISION";
/// Each `quant_algo`, with the formats of its weights and its inputs.
const ALGORITHMS: [(&str, Format, Inputs); 6] = [
    ("FP8", Format::Fp8(Granularity::Tensor), Inputs::Static(FP8)),
    ("FP8_PER_CHANNEL_PER_TOKEN", Format::Fp8(Granularity::Channel), Inputs::Dynamic(FP8, None)),
    ("FP8_PB_WO", Format::Fp8(Granularity::Block([128, 128])), Inputs::Dynamic(FP8, Some(128))),
    ("NVFP4", Format::Nvfp4, Inputs::Nvfp4),
    ("W4A16_NVFP4", Format::Nvfp4, Inputs::Unquantized),
    ("MXFP8", Format::Mxfp8, Inputs::Other(8)),
];

fn algorithm(fields: &mut Fields) -> Result<(Format, Inputs)> {
    let name = word(fields, "quant_algo", &ALGORITHMS.map(|it| it.0))?;
    let (_, format, inputs) = ALGORITHMS.into_iter().find(|it| it.0 == name).context(name)?;
    if format == Format::Nvfp4 {
        fields.require_one_of("group_size", &[json!(16)])?;
    }
    Ok((format, inputs))
}

pub(super) fn schemes(fields: &mut Fields) -> Result<Vec<Scheme>> {
    let given = fields.0.get("quant_algo").and_then(Value::as_str);
    if !given.is_some_and(|it| it.eq_ignore_ascii_case(MIXED)) {
        return algorithm(fields).map(|(format, inputs)| vec![Scheme::of_all(format, inputs)]);
    }
    let layers: Map<String, Value> = fields.or("quantized_layers", Map::new())?;
    ensure!(!layers.is_empty(), "`quantized_layers` is missing, and {MIXED} needs it");
    let mut schemes = Vec::new();
    for (path, settings) in layers {
        let own = &mut Fields(settings.as_object().cloned().unwrap_or_default());
        let (weights, inputs) =
            algorithm(own).with_context(|| format!("`quantized_layers.{path}`"))?;
        Scheme::targets_among(&mut schemes, weights, inputs).paths.insert(path);
    }
    Ok(schemes)
}
