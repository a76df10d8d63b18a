//! Adds a LoRA adapter, as PEFT saves it, to the projections of a checkpoint.

use std::{collections::BTreeMap, fmt, fs::File, io::Read, path::Path, sync::Arc};

use anyhow::{Context, Result, ensure};
use regex::Regex;
use safetensors::tensor::TensorView;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tpgate_base::{digest::Digest, files};
use tpgate_numerics::{precision::Precision, weight::Weight};

use crate::{
    Checkpoint, Source, Tensors, is_ignored_tensor,
    layout::{Role, TensorSpec},
    synth::dtype_of,
};

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
const ENDINGS: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];

/// What an adapter adds to one projection's output: `scale × B(A(x))`.
pub struct LowRank {
    tensors: Arc<Tensors>,
    specs: [TensorSpec; 2],
    pub scale: f32,
}

impl LowRank {
    /// A and B.
    pub fn read(&self, precision: Precision) -> Result<[Weight; 2]> {
        let [a, b] = self.specs.each_ref().map(|it| self.tensors.read(it, &it.whole(), precision));
        Ok([a?, b?])
    }
}

impl fmt::Debug for LowRank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.specs[0].name)
    }
}

/// A module's rank is that of its tensors.
#[derive(Deserialize)]
struct Settings {
    lora_alpha: f64,
    use_rslora: Option<bool>,
    alpha_pattern: Option<Map<String, Value>>,
}

impl Settings {
    fn scale(&self, module: &str, rank: usize) -> Result<f32> {
        let mut alpha = None;
        for (pattern, own) in self.alpha_pattern.iter().flatten() {
            let field = || format!("`alpha_pattern.{pattern}`");
            if Regex::new(&format!(r"^(.*\.)?({pattern})$")).with_context(field)?.is_match(module) {
                alpha = alpha.or(Some(own.as_f64().context("not a number").with_context(field)?));
            }
        }
        let power = if self.use_rslora == Some(true) { 0.5 } else { 1.0 };
        Ok((alpha.unwrap_or(self.lora_alpha) / (rank as f64).powf(power)) as f32)
    }
}

/// The digest of an adapter's config and then its weights, as a tap takes it.
pub fn adapter_digest(folder: &Path) -> Result<Digest> {
    let open = |name| File::open(folder.join(name)).with_context(|| format!("cannot read {name}"));
    Ok(Digest::of_reader(open(CONFIG)?.chain(open(WEIGHTS)?))?)
}

/// Tools put different paths before a layer's.
fn from_layer_on(name: &str) -> Option<&str> {
    name.find("layers.").map(|at| &name[at..])
}

impl Checkpoint {
    /// From now on, the model has the adapter in this folder, or none.
    pub fn use_adapter(&mut self, folder: Option<&Path>) -> Result<()> {
        self.layout.adapters.clear();
        let Some(source) = folder.map(|it| Source::Folder(it.to_owned())) else { return Ok(()) };
        let settings: Settings = source.required(CONFIG)?.json()?;
        let tensors = Arc::new(Tensors::of_file(source.required(WEIGHTS)?)?);
        let (label, mut all) = (&tensors.label, self.layout.all(&self.config));
        all.retain(|it| matches!(it.role, Role::Weight(_) | Role::Out) && it.fused.is_none());
        let projections = BTreeMap::from_iter(
            all.iter()
                .filter_map(|it| Some((from_layer_on(&it.name)?.strip_suffix(".weight")?, it))),
        );
        for name in tensors.names() {
            let path = name.trim_start_matches("base_model.model.");
            let module = ENDINGS.iter().find_map(|it| path.strip_suffix(it));
            let spec = module.and_then(from_layer_on).and_then(|it| projections.get(it));
            let Some((module, spec)) = module.zip(spec).filter(|_| !is_ignored_tensor(path)) else {
                ensure!(
                    is_ignored_tensor(path),
                    "{label}: tensor `{name}` is not implemented; only LoRA on the projections of \
                     attention, DeltaNet and a dense MLP is"
                );
                continue;
            };
            let [a, b] =
                ENDINGS.map(|it| format!("{}{module}{it}", &name[..name.len() - path.len()]));
            let rank = tensors.shape(&a).and_then(|it| it.first()).map_or(1, |it| 1.max(*it));
            let specs = [spec.plain(a, [rank, spec.width()]), spec.plain(b, [spec.shape[0], rank])];
            specs.iter().try_for_each(|it| tensors.validate(it).map(drop))?;
            let scale = settings.scale(module, rank).with_context(|| source.label(CONFIG))?;
            let own = LowRank { tensors: tensors.clone(), specs, scale };
            self.layout.adapters.insert(spec.name.clone(), own.into());
        }
        Ok(())
    }

    /// Writes an adapter that has only what these projections have. Returns whether they have any.
    pub fn write_adapter(specs: &[TensorSpec], folder: &Path) -> Result<bool> {
        let (mut alphas, mut halves) = (Map::new(), Vec::new());
        for (spec, adapter) in specs.iter().filter_map(|it| Some((it, it.adapter.as_ref()?))) {
            let (module, own) =
                (spec.name.trim_end_matches(".weight"), adapter.read(Precision::Fp32)?);
            alphas.insert(
                regex::escape(module),
                (f64::from(adapter.scale) * own[0].rows as f64).into(),
            );
            halves.extend(ENDINGS.map(|it| format!("{module}{it}")).into_iter().zip(own));
        }
        if halves.is_empty() {
            return Ok(false);
        }
        let views = halves.iter().map(|(name, it)| {
            Ok((name, TensorView::new(dtype_of(it.precision), vec![it.rows, it.cols], it.bytes())?))
        });
        files::write_atomic(
            &folder.join(WEIGHTS),
            &safetensors::serialize(views.collect::<Result<Vec<_>>>()?, None)?,
        )?;
        files::write_json(
            &folder.join(CONFIG),
            &json!({"lora_alpha": 1, "alpha_pattern": alphas}),
        )?;
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_pattern_that_ends_a_path_gives_its_alpha() {
        let json = r#"{"lora_alpha": 8, "use_rslora": true, "alpha_pattern": {"v_proj": 2, "1.*proj": 6}}"#;
        let settings: Settings = serde_json::from_str(json).unwrap();
        let scale = |module| settings.scale(module, 4).unwrap();
        let modules = ["layers.1.v_proj", "layers.1.q_proj", "layers.0.qkv_proj"];
        assert_eq!(modules.map(scale), [1.0, 3.0, 4.0]);
    }
}
