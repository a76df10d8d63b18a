//! The settings of AWQ and GPTQ, and of AutoRound, which writes their packings.

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde_json::{Map, Value, json};
use tpgate_base::refusal::RefusalKind::Unsupported;

use super::{Format, Inputs, Scheme, four_or_eight, word};
use crate::fields::Fields;

/// Integers that are packed into 32-bit words, with a scale and a zero point for each row and group
/// of columns.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Packing {
    pub format: PackedFormat,
    pub bits: usize,
    /// Without it, all columns are one group.
    pub group_size: Option<usize>,
    /// Whether the columns of a group lie apart, so that only `g_idx` says which they are.
    pub desc_act: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum PackedFormat {
    Awq,
    /// It stores each zero point less 1.
    Gptq,
    GptqV2,
}

fn packing(fields: &mut Fields, format: PackedFormat) -> Result<Format> {
    let bits = four_or_eight("bits", fields.optional("bits")?.or(fields.optional("w_bit")?))?;
    let group: i64 =
        fields.optional("group_size")?.or(fields.optional("q_group_size")?).unwrap_or(128);
    ensure!(group > 0 || group == -1, "`group_size` is {group}; it must be -1 or above 0");
    fields.require_one_of("pack_dtype", &[json!("int32")])?;
    let desc_act = fields.or("desc_act", false)? && format != PackedFormat::Awq;
    Ok(Format::Packed(Packing { format, bits, group_size: group.try_into().ok(), desc_act }))
}

pub(super) fn awq(fields: &mut Fields) -> Result<Scheme> {
    for key in ["version", "format", "checkpoint_format"] {
        word(fields, key, &["gemm"])?;
    }
    fields.require_one_of("zero_point", &[json!(true)])?;
    Ok(Scheme::of_all(packing(fields, PackedFormat::Awq)?, Inputs::Unquantized))
}

pub(super) fn gptq(fields: &mut Fields) -> Result<Scheme> {
    let mut format = PackedFormat::Gptq;
    for key in ["checkpoint_format", "format"] {
        if word(fields, key, &["gptq", "gptq_v2"])? == "gptq_v2" {
            format = PackedFormat::GptqV2;
        }
    }
    fields.require_one_of("is_marlin_format", &[json!(false)])?;
    // A pattern that begins with `-:` only leaves some modules unquantised.
    let patterns: Map<String, Value> = fields.or("dynamic", Map::new())?;
    if let Some(pattern) = patterns.keys().find(|pattern| !pattern.starts_with("-:")) {
        bail!(Unsupported.because(format!(
            "`dynamic` gives {pattern:?} settings of its own, which is not implemented; use a \
             checkpoint with one packing"
        )));
    }
    Ok(Scheme::of_all(packing(fields, format)?, Inputs::Unquantized))
}

fn auto_round_format(fields: &mut Fields) -> Result<PackedFormat> {
    // Its older releases named the packing under `backend`, and only some of its words there do.
    let older = fields.optional::<String>("backend")?.filter(|it| it.starts_with("auto_round:"));
    if let Some(older) = older {
        fields.0.entry("packing_format").or_insert(older.into());
    }
    let names =
        ["auto_round:auto_gptq", "auto_round:auto_awq", "auto_round", "auto_round:gptqmodel"];
    Ok(match word(fields, "packing_format", &names)? {
        "auto_round:auto_gptq" => PackedFormat::Gptq,
        "auto_round:auto_awq" => PackedFormat::Awq,
        _ => PackedFormat::GptqV2,
    })
}

/// `extra_config` gives some modules settings of their own, by their paths or by patterns.
pub(super) fn auto_round(fields: &mut Fields) -> Result<Vec<Scheme>> {
    let format = auto_round_format(fields)?;
    let extra: Map<String, Value> = fields.or("extra_config", Map::new())?;
    let weights = |settings: Map<String, Value>| {
        let own = &mut Fields(settings);
        word(own, "data_type", &["int", "int_sym", "int_asym"])?;
        packing(own, format)
    };
    let mut schemes = vec![Scheme::of_all(weights(fields.0.clone())?, Inputs::Unquantized)];
    for (key, own) in extra.iter().filter(|it| it.1["bits"].as_u64().is_none_or(|it| it < 16)) {
        let mut settings = fields.0.clone();
        settings.extend(own.as_object().cloned().unwrap_or_default());
        let weights = weights(settings).with_context(|| format!("`extra_config.{key}`"))?;
        let targets = Scheme::targets_among(&mut schemes, weights, Inputs::Unquantized);
        match key.contains(|c: char| !c.is_alphanumeric() && !"._".contains(c)) {
            true => targets.add_pattern(key),
            false => drop(targets.paths.insert(key.clone())),
        }
    }
    Ok(schemes)
}
