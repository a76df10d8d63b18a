//! Makes the model quantise its projections' inputs or its KV cache, as an engine does.

use anyhow::{Result, bail, ensure};
use serde_json::Value;
use tpgate_base::refusal::RefusalKind::Unsupported;
use tpgate_numerics::{
    coarse::{Coarse, Scales},
    quantizer::{Quantized, Quantizer, Quantizing, Scaling},
};

use crate::{
    Checkpoint,
    layout::{Projection, Role, TensorSpec},
};

pub(super) const FP8: Coarse = Coarse::E4m3(None);

/// What a scheme says of its modules' inputs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Inputs {
    Unquantized,
    /// A scale for each token, or for each group of this many of its channels.
    Dynamic(Coarse, Option<usize>),
    /// The module has an `input_scale`.
    Static(Coarse),
    /// It has an `input_global_scale`, or the inverse of that as its `input_scale`.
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
        let to = if is_float { FP8 } else { Coarse::Int8(Scales::Row) };
        let is_plain = settings["symmetric"] != false && settings["scale_dtype"] != "torch.uint8";
        match (bits, settings["strategy"].as_str(), group) {
            (8, Some("token"), None) | (8, Some("group"), Some(_))
                if is_plain && settings["dynamic"] == true =>
            {
                Self::Dynamic(to, group)
            }
            (8, Some("tensor") | None, None) if is_plain && settings["dynamic"] != true => {
                Self::Static(to)
            }
            (4, Some("tensor_group"), Some(16)) if is_float && is_plain => Self::Nvfp4,
            _ => Self::Other(bits as usize),
        }
    }

    pub(super) fn bits(self) -> usize {
        match self {
            Self::Unquantized => 16,
            Self::Dynamic(..) | Self::Static(_) => 8,
            Self::Nvfp4 => 4,
            Self::Other(bits) => bits,
        }
    }
}

fn module_of(spec: &TensorSpec) -> &str {
    spec.stored().0.trim_end_matches(".weight")
}

/// Whether vLLM runs two projections as one product.
fn are_fused(a: &TensorSpec, b: &TensorSpec) -> bool {
    use Projection::*;
    let groups: [&[Projection]; 4] =
        [&[QProj, KProj, VProj], &[GateProj, UpProj], &[InProjQkv, InProjZ], &[InProjA, InProjB]];
    let (Role::Weight(first), Role::Weight(second)) = (a.role, b.role) else { return false };
    groups.iter().any(|it| it.contains(&first) && it.contains(&second))
}

impl Checkpoint {
    /// What it asks an engine to quantise.
    pub fn says_to_quantize(&self) -> Quantizing {
        let mut schemes = self.config.quantization.iter().flat_map(|it| &it.schemes);
        let quantized_inputs = schemes.any(|it| it.inputs != Inputs::Unquantized);
        let fp8_cache =
            self.tensors.names().any(|it| it.ends_with(".k_scale") || it.ends_with(".kv_scale"));
        Quantizing { quantized_inputs, fp8_cache, ..Quantizing::default() }
    }

    pub(crate) fn quantizes(&self, of: Quantized) -> bool {
        self.layout.quantizers.values().flatten().any(|it| it.of == of)
    }

    /// The usual error of the coarsest quantiser of activations, if the model has any.
    pub fn quantization_error(&self) -> Option<f32> {
        let all =
            self.layout.quantizers.values().flatten().filter(|it| it.of != Quantized::Weights);
        all.map(|it| it.scaling.usual_error()).reduce(f32::max)
    }

    /// From now on, the model quantises what an engine does.
    pub fn quantize(&mut self, how: Quantizing) -> Result<()> {
        let has_cache_scales = self.says_to_quantize().fp8_cache;
        for site in self.config.sites(true).into_iter().filter(|_| how != Quantizing::default()) {
            let specs = self.layout.at(&self.config, site);
            for spec in &specs {
                let is_with = |it: &&TensorSpec| {
                    it.name == spec.name || how.fused_scales && are_fused(it, spec)
                };
                let fused = Vec::from_iter(specs.iter().filter(is_with));
                let input = how.quantized_inputs.then(|| self.input_scaling(spec, &fused, how));
                let own = [
                    input.transpose()?.flatten().map(|it| (Quantized::Activations, it)),
                    self.new_weight_scaling(spec, &fused, how)?.map(|it| (Quantized::Weights, it)),
                ];
                let own = own
                    .into_iter()
                    .flatten()
                    .chain(self.attention_scalings(spec, how, has_cache_scales)?)
                    .map(|(of, scaling)| Quantizer { of, scaling });
                self.layout.quantizers.insert(spec.name.clone(), own.collect());
            }
        }
        ensure!(
            !how.quantized_inputs || self.quantizes(Quantized::Activations),
            "{}: the engine quantised its activations, and this does not say how; use the \
             checkpoint that it loaded",
            self.source.label("config.json")
        );
        Ok(())
    }

    /// The largest of some tensors that each hold one scale.
    fn largest_scale(&self, names: impl Iterator<Item = String>) -> Result<f32> {
        names.map(|it| self.tensors.one_scale(it)).try_fold(0f32, |most, it| Ok(most.max(it?)))
    }

    /// `fused` has the projections that share its scales, and itself.
    fn input_scaling(
        &self,
        spec: &TensorSpec,
        fused: &[&TensorSpec],
        how: Quantizing,
    ) -> Result<Option<Scaling>> {
        let is_expert = matches!(spec.role, Role::Expert(..));
        let is_dense =
            spec.site.layer.is_some() && matches!(spec.role, Role::Weight(_) | Role::Out);
        let scale =
            |name| self.largest_scale(fused.iter().map(|it| format!("{}.{name}", module_of(it))));
        Ok(Some(match self.tensors.inputs(spec)? {
            Inputs::Unquantized => return Ok(None),
            Inputs::Dynamic(FP8, Some(group)) if how.power_of_two_scales && (is_dense || is_expert) => Scaling::PowerOfTwo(group),
            Inputs::Dynamic(to, group) if is_dense || is_expert => Scaling::Dynamic(to, group),
            Inputs::Static(to) if is_dense => Scaling::Static(to, scale("input_scale")?),
            Inputs::Nvfp4 if is_dense => {
                let is_inverse = self.tensors.has(&format!("{}.input_scale", module_of(spec)));
                let global_scale = if is_inverse { scale("input_scale")?.recip() } else { scale("input_global_scale")? };
                Scaling::Nvfp4 { global_scale }
            }
            _ => bail!(Unsupported.because(format!(
                "{}: the input of `{}` is quantised in a way that is not implemented; use NVFP4, or \
                 FP8 or INT8 without zero points, and for experts FP8 or INT8 by token or group",
                self.source.label("config.json"),
                module_of(spec)
            ))),
        }))
    }

    /// The scales that an engine gives a matrix in FP8, if they are not the stored ones.
    fn new_weight_scaling(
        &self,
        spec: &TensorSpec,
        fused: &[&TensorSpec],
        how: Quantizing,
    ) -> Result<Option<Scaling>> {
        let Some((own, block)) = self.tensors.fp8_scales(spec)? else { return Ok(None) };
        if how.power_of_two_scales && block[0] > 1 {
            // Which power of two it is changes only values that are too small to matter.
            return Ok(Some(Scaling::PowerOfTwo(block[1])));
        }
        let one_scale = |it: &&TensorSpec| {
            let scales = self.tensors.fp8_scales(it).ok()??;
            (scales.1 == it.stored_matrix()).then_some(scales.0)
        };
        let names = fused.iter().map(one_scale).collect::<Option<Vec<_>>>();
        let Some(names) = names.filter(|it| it.len() > 1) else { return Ok(None) };
        let shared = self.largest_scale(names.into_iter())?;
        Ok((shared != self.tensors.one_scale(own)?).then_some(Scaling::Static(FP8, shared)))
    }

    /// How attention quantises what a projection gives it. Without `has_scales`, the cache's are 1.
    fn attention_scalings(
        &self,
        spec: &TensorSpec,
        how: Quantizing,
        has_scales: bool,
    ) -> Result<Vec<(Quantized, Scaling)>> {
        let (of, own) = match spec.role {
            Role::Weight(Projection::KProj) if how.fp8_cache => (&[Quantized::Keys][..], "k_scale"),
            Role::Weight(Projection::KvAProjWithMqa) if how.fp8_cache => {
                (&[Quantized::Keys, Quantized::Values][..], "k_scale")
            }
            Role::Weight(Projection::VProj) if how.fp8_cache => {
                (&[Quantized::Values][..], "v_scale")
            }
            Role::Weight(Projection::QProj | Projection::QBProj) if how.fp8_queries => {
                return Ok(vec![(
                    Quantized::Queries,
                    Scaling::PowerOfTwo(self.config.attention_dim()),
                )]);
            }
            _ => return Ok(Vec::new()),
        };
        // The first is compressed-tensors' name, and the second is ModelOpt's.
        let (block, module) = (self.layout.module(spec.site), module_of(spec));
        let names =
            [format!("{block}.{own}"), format!("{module}.{own}"), format!("{block}.kv_scale")];
        let name = names.iter().find(|it| self.tensors.has(it)).unwrap_or(&names[0]);
        let scale = if has_scales { self.tensors.one_scale(name.clone())? } else { 1.0 };
        Ok(of.iter().map(|of| (*of, Scaling::Static(FP8, scale))).collect())
    }
}
