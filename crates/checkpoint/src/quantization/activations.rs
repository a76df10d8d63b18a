//! Makes the model quantise its projections' inputs or its KV cache, as an engine does.

use anyhow::{Result, bail, ensure};
use serde_json::Value;
use tpgate_base::refusal::RefusalKind::Unsupported;
use tpgate_numerics::{
    coarse::{Coarse, Scales},
    quantizer::{Quantized, Quantizer, Scaling},
};

use crate::{
    Checkpoint,
    layout::{Projection, Role, TensorSpec},
};

/// What a scheme says of its modules' inputs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Inputs {
    Unquantized,
    /// A scale for each token, or for each group of this many of its channels.
    Dynamic(Coarse, Option<usize>),
    /// The module has an `input_global_scale`.
    Nvfp4,
    /// They have this many bits, in a way that is not implemented.
    Other(usize),
}

impl Inputs {
    pub(super) fn of_compressed_tensors(settings: &Value) -> Self {
        let Some(bits) = settings["num_bits"].as_u64().filter(|it| *it < 16) else {
            return Self::Unquantized;
        };
        let group = settings["group_size"].as_u64().filter(|it| *it > 0).map(|it| it as usize);
        let is_float = settings["type"] == "float";
        let to = if is_float { Coarse::E4m3(None) } else { Coarse::Int8(Scales::Row) };
        let is_plain = settings["symmetric"] != false && settings["scale_dtype"] != "torch.uint8";
        match (bits, settings["strategy"].as_str(), group) {
            (8, Some("token"), None) | (8, Some("group"), Some(_))
                if is_plain && settings["dynamic"] == true =>
            {
                Self::Dynamic(to, group)
            }
            (4, Some("tensor_group"), Some(16)) if is_float && is_plain => Self::Nvfp4,
            _ => Self::Other(bits as usize),
        }
    }

    pub(super) fn bits(self) -> usize {
        match self {
            Self::Unquantized => 16,
            Self::Dynamic(..) => 8,
            Self::Nvfp4 => 4,
            Self::Other(bits) => bits,
        }
    }
}

fn module_of(spec: &TensorSpec) -> &str {
    spec.stored().0.trim_end_matches(".weight")
}

impl Checkpoint {
    /// Whether it asks an engine to quantise any input, or its cache.
    pub fn asks_to_quantize_activations(&self) -> bool {
        let mut schemes = self.config.quantization.iter().flat_map(|it| &it.schemes);
        schemes.any(|it| it.inputs != Inputs::Unquantized) || self.has_cache_scales()
    }

    fn has_cache_scales(&self) -> bool {
        self.tensors.names().any(|it| it.ends_with(".k_scale") || it.ends_with(".kv_scale"))
    }

    pub(crate) fn quantizes(&self, of: Quantized) -> bool {
        self.layout.quantizers.values().flatten().any(|it| it.of == of)
    }

    fn add_quantizer(&mut self, spec: &TensorSpec, of: Quantized, scaling: Scaling) {
        self.layout
            .quantizers
            .entry(spec.name.clone())
            .or_default()
            .push(Quantizer { of, scaling });
    }

    /// From now on, each projection quantises its input if the checkpoint says that it should.
    pub fn quantize_inputs(&mut self) -> Result<()> {
        for spec in self.layout.all(&self.config) {
            let is_dense =
                spec.site.layer.is_some() && matches!(spec.role, Role::Weight(_) | Role::Out);
            let scaling = match self.tensors.inputs(&spec)? {
                Inputs::Unquantized => continue,
                Inputs::Dynamic(to, group) if is_dense => Scaling::Dynamic(to, group),
                Inputs::Nvfp4 if is_dense => {
                    let name = format!("{}.input_global_scale", module_of(&spec));
                    Scaling::Nvfp4 { global_scale: self.tensors.one_scale(name)? }
                }
                _ => bail!(Unsupported.because(format!(
                    "{}: the input of `{}` is quantised in a way that is not implemented; that is \
                     so for experts, and for all but compressed-tensors' NVFP4 and its dynamic FP8 \
                     and INT8",
                    self.source.label("config.json"),
                    module_of(&spec)
                ))),
            };
            self.add_quantizer(&spec, Quantized::Activations, scaling);
        }
        ensure!(
            self.quantizes(Quantized::Activations),
            "{}: the engine quantised its activations, and this does not say how; use the \
             checkpoint that it loaded",
            self.source.label("config.json")
        );
        Ok(())
    }

    /// From now on, keys and values are cached in FP8 (e4m3). Their scales are 1, unless the
    /// checkpoint has any.
    pub fn quantize_cache(&mut self) -> Result<()> {
        let has_scales = self.has_cache_scales();
        for spec in self.layout.all(&self.config) {
            let (of, own) = match spec.role {
                Role::Weight(Projection::KProj) => (Quantized::Keys, "k_scale"),
                Role::Weight(Projection::VProj) => (Quantized::Values, "v_scale"),
                _ => continue,
            };
            // The first is compressed-tensors' name, and the second is ModelOpt's.
            let (block, module) = (self.layout.module(spec.site), module_of(&spec));
            let names =
                [format!("{block}.{own}"), format!("{module}.{own}"), format!("{block}.kv_scale")];
            let name = names.iter().find(|it| self.tensors.has(it)).unwrap_or(&names[0]);
            let scale = if has_scales { self.tensors.one_scale(name.clone())? } else { 1.0 };
            self.add_quantizer(&spec, of, Scaling::Static(Coarse::E4m3(None), scale));
        }
        Ok(())
    }
}
