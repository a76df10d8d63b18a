//! Reads a checkpoint's description of how its weights are quantised.

use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde_json::{Map, Value, json};
use tpgate_base::refusal::RefusalKind::Unsupported;

use super::{Source, fields::Fields};

/// The files in which older tools keep what newer ones put into `quantization_config`, each with
/// the method that it implies.
pub(crate) const OWN_FILES: [(&str, &str); 3] = [
    ("hf_quant_config.json", "modelopt"),
    ("quantize_config.json", "gptq"),
    ("quant_config.json", "awq"),
];

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Quantization {
    /// e4m3 values. Each matrix has its scales in one of these ways.
    Fp8(Vec<Granularity>),
    Packed(Packing),
}

/// What shares one FP8 scale.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Granularity {
    Tensor,
    /// A row, which is an output channel.
    Channel,
    /// This many rows and columns.
    Block([usize; 2]),
}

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

impl Quantization {
    pub(super) fn of_config(config: &mut Fields) -> Result<Option<Self>> {
        // compressed-tensors used the second name at first.
        let keys = ["quantization_config", "compression_config"];
        let blocks: [Option<Map<_, _>>; 2] = [config.optional(keys[0])?, config.optional(keys[1])?];
        let Some((key, block)) = keys.iter().zip(blocks).find_map(|(key, it)| Some((key, it?)))
        else {
            return Ok(None);
        };
        Self::read(Fields(block), None).with_context(|| format!("`{key}`"))
    }

    pub(super) fn of_own_file(source: &Source) -> Result<Option<Self>> {
        for (name, method) in OWN_FILES {
            if let Some(file) = source.optional(name)? {
                return Self::read(Fields(file.json()?), Some(method)).context(file.label);
            }
        }
        Ok(None)
    }

    fn read(mut fields: Fields, usual_method: Option<&str>) -> Result<Option<Self>> {
        let nested: Map<_, _> = fields.or("quantization", Map::new())?;
        fields.0.extend(nested);
        let implied = usual_method.or(fields.0.contains_key("quant_algo").then_some("modelopt"));
        let method = fields.optional::<String>("quant_method")?.or(implied.map(str::to_owned));
        let fp8 =
            |granularities: Vec<_>| (!granularities.is_empty()).then_some(Self::Fp8(granularities));
        Ok(match &*method.context("`quant_method` is missing")?.to_lowercase() {
            "fp8" => fp8(vec![plain_fp8(&mut fields)?]),
            "modelopt" => fp8(vec![modelopt(&mut fields)?]),
            "compressed-tensors" | "compressed_tensors" => fp8(compressed_tensors(&mut fields)?),
            "awq" => Some(Self::Packed(awq(&mut fields).context("awq")?)),
            "gptq" => Some(Self::Packed(gptq(&mut fields).context("gptq")?)),
            other => bail!(Unsupported.because(format!(
                "`quant_method` is {other:?}, which is not implemented; use a checkpoint in awq, \
                 gptq, fp8, compressed-tensors or modelopt"
            ))),
        })
    }

    /// The size of FP8's blocks, if it has blocks.
    pub(super) fn block(&self) -> Option<[usize; 2]> {
        let Self::Fp8(granularities) = self else { return None };
        granularities
            .iter()
            .find_map(|it| if let Granularity::Block(size) = it { Some(*size) } else { None })
    }

    /// The word by which a manifest's `quantization` asks for this.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Fp8(_) => "fp8",
            Self::Packed(Packing { format: PackedFormat::Awq, .. }) => "awq",
            Self::Packed(_) => "gptq",
        }
    }
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Self::Packed(packing) = self {
            write!(f, "{}-bit ", packing.bits)?;
        }
        f.write_str(&self.name().to_uppercase())
    }
}

/// Reads a word that must be one of those that are implemented. The first is the default.
fn word(fields: &mut Fields, key: &str, implemented: &[&'static str]) -> Result<&'static str> {
    let Some(given) = fields.optional::<String>(key)? else { return Ok(implemented[0]) };
    implemented.iter().copied().find(|known| known.eq_ignore_ascii_case(&given)).ok_or_else(|| {
        let known = implemented.join(" or ");
        let message = format!(
            "`{key}` is {given:?}, which is not implemented; use a checkpoint with {known}"
        );
        Unsupported.because(message).into()
    })
}

fn block_size(fields: &mut Fields, key: &str) -> Result<Option<Granularity>> {
    let size: Option<[usize; 2]> = fields.optional(key)?;
    ensure!(size.is_none_or(|size| !size.contains(&0)), "`{key}` must not have a 0");
    Ok(size.map(Granularity::Block))
}

fn plain_fp8(fields: &mut Fields) -> Result<Granularity> {
    word(fields, "fmt", &["e4m3"])?;
    Ok(block_size(fields, "weight_block_size")?.unwrap_or(Granularity::Tensor))
}

fn modelopt(fields: &mut Fields) -> Result<Granularity> {
    Ok(match word(fields, "quant_algo", &["FP8", "FP8_PER_CHANNEL_PER_TOKEN"])? {
        "FP8" => Granularity::Tensor,
        _ => Granularity::Channel,
    })
}

/// It gives nothing if only the activations or the KV cache are quantised.
fn compressed_tensors(fields: &mut Fields) -> Result<Vec<Granularity>> {
    word(fields, "format", &["float-quantized", "naive-quantized", "dense"])?;
    fields.require_one_of("transform_config", &[json!({})])?;
    let mut granularities = Vec::new();
    for (name, group) in fields.or("config_groups", Map::new())? {
        let Some(weights) = group["weights"].as_object() else { continue };
        let mut weights = Fields(weights.clone());
        let mut read = || {
            weights.require_one_of("type", &[json!("float")])?;
            weights.require_one_of("num_bits", &[json!(8)])?;
            weights.require_one_of("symmetric", &[json!(true)])?;
            match word(&mut weights, "strategy", &["tensor", "channel", "block"])? {
                "tensor" => Ok(Granularity::Tensor),
                "channel" => Ok(Granularity::Channel),
                _ => block_size(&mut weights, "block_structure")?
                    .context("`block_structure` is missing"),
            }
        };
        granularities.push(read().with_context(|| format!("`config_groups.{name}.weights`"))?);
    }
    Ok(granularities)
}

fn packing(fields: &mut Fields, format: PackedFormat) -> Result<Packing> {
    let bits =
        fields.optional("bits")?.or(fields.optional("w_bit")?).context("`bits` is missing")?;
    ensure!(
        [4, 8].contains(&bits),
        Unsupported.because(format!("`bits` is {bits}, which is not implemented; use 4 or 8"))
    );
    let group: i64 =
        fields.optional("group_size")?.or(fields.optional("q_group_size")?).unwrap_or(128);
    ensure!(group > 0 || group == -1, "`group_size` is {group}; it must be -1 or above 0");
    fields.require_one_of("pack_dtype", &[json!("int32")])?;
    let desc_act = fields.or("desc_act", false)? && format != PackedFormat::Awq;
    Ok(Packing { format, bits, group_size: group.try_into().ok(), desc_act })
}

fn awq(fields: &mut Fields) -> Result<Packing> {
    for key in ["version", "format", "checkpoint_format"] {
        word(fields, key, &["gemm"])?;
    }
    fields.require_one_of("zero_point", &[json!(true)])?;
    packing(fields, PackedFormat::Awq)
}

fn gptq(fields: &mut Fields) -> Result<Packing> {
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
    packing(fields, format)
}
