//! Reads a checkpoint's description of how its weights are quantised. Each tool's settings have a
//! file here, and all of them become a list of [`Scheme`]s.

mod activations;
mod compressed_tensors;
mod modelopt;
mod packed;
mod targets;

use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde_json::{Map, json};
use tpgate_base::refusal::RefusalKind::Unsupported;

use self::{
    activations::FP8,
    targets::{Match, Targets},
};
pub use self::{
    activations::Inputs,
    packed::{PackedFormat, Packing},
};
use super::{Source, fields::Fields};

/// The files in which older tools keep what newer ones put into `quantization_config`, each with
/// the method that it implies.
pub(crate) const OWN_FILES: [(&str, &str); 3] = [
    ("hf_quant_config.json", "modelopt"),
    ("quantize_config.json", "gptq"),
    ("quant_config.json", "awq"),
];
/// What an error suggests in place of a format that is not implemented.
pub(crate) const KNOWN: &str =
    "AWQ, GPTQ, AutoRound, FP8, W4A16, W8A16, W8A8, NVFP4, MXFP4 or MXFP8";

#[derive(Clone, Debug)]
pub struct Quantization {
    /// The `quant_method`, in its usual spelling.
    method: &'static str,
    /// There is at least one.
    schemes: Vec<Scheme>,
}

/// The modules that are quantised in one way.
#[derive(Clone, Debug)]
struct Scheme {
    targets: Targets,
    weights: Format,
    inputs: Inputs,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    /// e4m3 values.
    Fp8(Granularity),
    /// The integers of AWQ or GPTQ.
    Packed(Packing),
    /// The integers of compressed-tensors.
    Int(Integers),
    /// e2m1 values, with an e4m3 scale for every 16 and one more scale for the matrix.
    Nvfp4,
    /// e2m1 values, with a power of two for every 32.
    Mxfp4,
    /// e4m3 values, with a power of two for every 32.
    Mxfp8,
}

/// What shares one scale.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Granularity {
    Tensor,
    /// A row, which is an output channel.
    Channel,
    /// This many rows and columns. A group is a block of one row.
    Block([usize; 2]),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Integers {
    pub bits: usize,
    pub granularity: Granularity,
    pub has_zero_points: bool,
    /// Whether the columns of a group lie apart, so that only `weight_g_idx` says which they are.
    pub is_reordered: bool,
}

impl Scheme {
    fn of_all(weights: Format, inputs: Inputs) -> Self {
        Self { targets: Targets::all(), weights, inputs }
    }

    /// The targets of the scheme that has these settings. It is added if there is none.
    fn targets_among(all: &mut Vec<Self>, weights: Format, inputs: Inputs) -> &mut Targets {
        let found = all.iter().position(|it| (it.weights, it.inputs) == (weights, inputs));
        let at = found.unwrap_or(all.len());
        all.extend(found.is_none().then(|| Self { targets: Targets::default(), weights, inputs }));
        &mut all[at].targets
    }

    /// The name that users know it by, and then any others that a manifest may use.
    fn names(&self) -> Vec<String> {
        let integers = |bits| [format!("W{bits}A{}", self.inputs.bits()), format!("INT{bits}")];
        match self.weights {
            Format::Fp8(_) => vec!["FP8".into()],
            Format::Packed(Packing { format, bits, .. }) => {
                let name = if format == PackedFormat::Awq { "AWQ" } else { "GPTQ" };
                let own = [format!("{bits}-bit {name}"), name.into(), format!("INT{bits}_{name}")];
                [&own[..], &integers(bits)].concat()
            }
            Format::Int(it) => integers(it.bits).into(),
            Format::Nvfp4 => vec!["NVFP4".into(), "FP4".into()],
            Format::Mxfp4 => vec!["MXFP4".into(), "FP4".into()],
            Format::Mxfp8 => vec!["MXFP8".into()],
        }
    }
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

    /// It gives nothing if only the activations or the KV cache are quantised.
    fn read(mut fields: Fields, usual_method: Option<&str>) -> Result<Option<Self>> {
        let nested: Map<_, _> = fields.or("quantization", Map::new())?;
        fields.0.extend(nested);
        let implied = usual_method.or(fields.0.contains_key("quant_algo").then_some("modelopt"));
        let given = fields.optional::<String>("quant_method")?.or(implied.map(str::to_owned));
        let (given, fields) = (given.context("`quant_method` is missing")?, &mut fields);
        let (method, schemes) = match &*given.to_lowercase().replace('_', "-") {
            "fp8" => ("fp8", vec![plain_fp8(fields)?]),
            "modelopt" | "modelopt-fp4" => ("modelopt", modelopt::schemes(fields)?),
            "compressed-tensors" => ("compressed-tensors", compressed_tensors::schemes(fields)?),
            "mxfp4" => ("mxfp4", vec![Scheme::of_all(Format::Mxfp4, Inputs::Unquantized)]),
            "awq" => ("awq", vec![packed::awq(fields).context("awq")?]),
            "gptq" => ("gptq", vec![packed::gptq(fields).context("gptq")?]),
            "auto-round" | "intel/auto-round" => ("auto-round", packed::auto_round(fields)?),
            _ => bail!(Unsupported.because(format!(
                "`quant_method` is {given:?}, which is not implemented; use a checkpoint in {KNOWN}"
            ))),
        };
        Ok((!schemes.is_empty()).then_some(Self { method, schemes }))
    }

    /// The formats that a module may be stored in, each with its inputs. The likeliest is first.
    ///
    /// Targets name the modules of the loaded model, and a checkpoint may store those under other
    /// paths. So unless a target names this one, its tensors have to show which format it has.
    pub(super) fn formats_of(&self, module: &str) -> Vec<(Format, Inputs)> {
        let mut all = Vec::from_iter(
            self.schemes.iter().map(|it| (it.targets.of(module), (it.weights, it.inputs))),
        );
        all.sort_by_key(|it| it.0);
        let worst = if all[0].0 <= Match::Pattern { Match::Pattern } else { Match::Other };
        all.into_iter().filter(|it| it.0 <= worst).map(|it| it.1).collect()
    }

    /// The size of FP8's blocks, if it has blocks.
    pub(super) fn block(&self) -> Option<[usize; 2]> {
        self.schemes.iter().find_map(|it| match it.weights {
            Format::Fp8(Granularity::Block(size)) => Some(size),
            _ => None,
        })
    }

    /// Whether a manifest's `quantization` is the name of its tool, or of one of its formats.
    pub fn is_called(&self, asked: &str) -> bool {
        let plain = |name: &str| name.to_lowercase().replace(['-', '_'], "");
        let mut names = self.schemes.iter().flat_map(Scheme::names).chain([self.method.to_owned()]);
        names.any(|it| plain(&it) == plain(asked))
    }
}

/// Run folders store this, and list the granularities of a checkpoint that is all in FP8.
impl Serialize for Quantization {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let formats = Vec::from_iter(self.schemes.iter().map(|it| it.weights));
        let of_fp8 = |it: &Format| if let Format::Fp8(own) = *it { Some(own) } else { None };
        match (formats.iter().map(of_fp8).collect::<Option<Vec<_>>>(), &formats[..]) {
            (Some(granularities), _) => json!({"fp8": granularities}).serialize(to),
            (None, [only]) => only.serialize(to),
            (None, several) => several.serialize(to),
        }
    }
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut names = Vec::from_iter(self.schemes.iter().map(|it| it.names().swap_remove(0)));
        names.sort();
        names.dedup();
        f.write_str(&names.join(" and "))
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

fn four_or_eight(key: &str, bits: Option<usize>) -> Result<usize> {
    let bits = bits.with_context(|| format!("`{key}` is missing"))?;
    ensure!(
        [4, 8].contains(&bits),
        Unsupported.because(format!("`{key}` is {bits}, which is not implemented; use 4 or 8"))
    );
    Ok(bits)
}

fn block_size(fields: &mut Fields, key: &str) -> Result<Option<Granularity>> {
    let size: Option<[usize; 2]> = fields.optional(key)?;
    ensure!(size.is_none_or(|size| !size.contains(&0)), "`{key}` must not have a 0");
    Ok(size.map(Granularity::Block))
}

fn plain_fp8(fields: &mut Fields) -> Result<Scheme> {
    word(fields, "fmt", &["e4m3"])?;
    let granularity = block_size(fields, "weight_block_size")?.unwrap_or(Granularity::Tensor);
    let inputs = match (granularity, fields.0.get("activation_scheme")) {
        (Granularity::Block([_, cols]), _) => Inputs::Dynamic(FP8, Some(cols)),
        (_, Some(scheme)) if scheme == "static" => Inputs::Static(FP8),
        _ => Inputs::Dynamic(FP8, None),
    };
    Ok(Scheme::of_all(Format::Fp8(granularity), inputs))
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn read(settings: Value) -> Quantization {
        Quantization::read(Fields(settings.as_object().unwrap().clone()), None).unwrap().unwrap()
    }

    fn mixed() -> Quantization {
        let group = |bits, target| json!({"targets": [target], "weights": {"num_bits": bits, "strategy": "channel"}});
        let groups = json!({"a": group(4, "Linear"), "b": group(8, "re:.*down_proj"), "c": group(4, "x.down_proj")});
        read(json!({"quant_method": "compressed-tensors", "config_groups": groups}))
    }

    #[test]
    fn the_forms_that_run_folders_store_stay_as_they_were_released() {
        let stored = |settings| json!(read(settings)).to_string();
        let blocks = json!({"quant_method": "fp8", "weight_block_size": [4, 8]});
        assert_eq!(stored(blocks), r#"{"fp8":[{"block":[4,8]}]}"#);
        assert_eq!(
            stored(json!({"quant_method": "gptq", "bits": 4})),
            r#"{"packed":{"format":"gptq","bits":4,"group_size":128,"desc_act":false}}"#
        );
    }

    #[test]
    fn a_module_that_a_target_names_has_only_the_formats_of_such_targets() {
        let bits = |module| {
            let of = |(it, _)| if let Format::Int(Integers { bits, .. }) = it { bits } else { 0 };
            Vec::from_iter(mixed().formats_of(module).into_iter().map(of))
        };
        assert_eq!(bits("y.down_proj"), [8]);
        assert_eq!(bits("x.down_proj"), [4, 8]);
        assert_eq!(bits("y.up_proj"), [4, 8, 4]);
    }

    #[test]
    fn a_manifest_may_name_the_tool_or_a_format() {
        let names = ["compressed_tensors", "w4a16", "int8", "w8a8", "fp8", "gptq"];
        assert_eq!(names.map(|it| mixed().is_called(it)), [true, true, true, false, false, false]);
        assert_eq!(mixed().to_string(), "W4A16 and W8A16");
    }
}
