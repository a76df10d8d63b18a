//! Reads a checkpoint's config, tensors and tokenizer, and checks that they agree with each other.
//! Only the [`plan`] module, which shards the model, knows about ranks.

mod adapter;
mod config;
mod config_diff;
mod disk;
mod excerpt;
pub mod family;
mod fields;
mod hub;
pub mod layer;
pub mod layout;
mod moe;
pub mod plan;
mod python;
mod quantization;
mod rope;
mod source;
pub mod synth;
mod template;
mod tensors;
#[cfg(test)]
mod tests;
mod tokenizer;

use std::{collections::BTreeMap, sync::Arc};

pub use adapter::{LowRank, adapter_digest};
use anyhow::{Context, Result, ensure};
pub use config::{CacheShape, Config, DeltaConfig, LatentConfig};
pub use config_diff::config_differences;
pub use excerpt::Excerpt;
pub use jiff::civil::DateTime;
use layout::Layout;
pub use moe::MoeConfig;
use quantization::Quantization;
pub use rope::Rope;
use serde_json::{Map, Value};
pub use source::Source;
pub use template::{Chat, now};
pub use tensors::{Scales, Tensors};
pub use tokenizer::Tokenizer;
use tpgate_base::{
    ids::{Site, TokenId},
    sync::lock,
};
use tpgate_numerics::{precision::Precision, quantizer::Quantized};

const GENERATION: &str = "generation_config.json";

pub struct Checkpoint {
    pub source: Source,
    pub config: Config,
    pub layout: Layout,
    pub tensors: Arc<Tensors>,
    /// Generation ends after any of these.
    pub eos: Vec<TokenId>,
    /// The stored tensors that the model reads, scales included, with the first site that does.
    pub used: BTreeMap<String, Site>,
}

/// Whether this is a tensor that tpgate has no use for: part of a vision tower or of multi-token
/// prediction, or the rope frequencies, which it computes itself.
fn is_ignored_tensor(name: &str) -> bool {
    const PARTS: [&str; 5] =
        ["visual", "vision_tower", "vision_model", "multi_modal_projector", "mtp"];
    let part = name.split('.').find(|part| !["model", "language_model"].contains(part));
    part.is_some_and(|part| PARTS.contains(&part)) || name.ends_with("rotary_emb.inv_freq")
}

pub fn read_config(source: &Source) -> Result<(Config, Value)> {
    let file = source.required("config.json")?;
    let json = file.json()?;
    Ok((Config::parse(&json).context(file.label)?, json))
}

/// Returns a checkpoint's config if it names a family that tpgate does not implement.
pub fn config_of_other_family(source: &Source) -> Result<Option<Value>> {
    let json: Value = source.required("config.json")?.json()?;
    let is_other = |it| !family::is_known(it, config::text_config(&json));
    Ok(json["model_type"].as_str().is_some_and(is_other).then_some(json))
}

/// Reads the config of `model`, which may be a JSON file, a checkpoint folder or a hub id.
pub fn find_config(model: &str) -> Result<(Config, Value)> {
    let path = std::path::Path::new(model);
    if path.is_dir() || !(path.exists() || model.ends_with(".json")) {
        return read_config(&Source::locate(model, None)?);
    }
    let text = tpgate_base::files::read_text(path)?;
    let json =
        tpgate_base::files::parse_json(&python::standard_json(&text)).context(model.to_owned())?;
    Ok((Config::parse(&json).context(model.to_owned())?, json))
}

impl Checkpoint {
    /// Opens a checkpoint and validates its tensors from their headers, without loading the
    /// weights. `with_head` is false for an embedding model, which needs no LM head.
    pub fn open(source: Source, with_head: bool) -> Result<Self> {
        let (mut config, json) = read_config(&source)?;
        let mut tensors = Tensors::open(&source)?;
        if config.quantization.is_none() && tensors.has_quantized() {
            config.quantization = Quantization::of_own_file(&source)?;
        }
        tensors.quantization.clone_from(&config.quantization);
        let tensors = Arc::new(tensors);
        let prefixes =
            ["model.", "model.language_model.", "language_model.model.", "language_model.", ""];
        let stores = |prefix: &str, name: &str| tensors.has(&format!("{prefix}{name}.weight"));
        let prefix_of = |name| prefixes.into_iter().find(|at| stores(at, name));
        let prefix = prefix_of("embed_tokens").or(prefix_of("norm")).unwrap_or("model.");

        let stored_head = ["lm_head.weight", "language_model.lm_head.weight"]
            .into_iter()
            .find(|name| tensors.has(name));
        let embedding = match stored_head {
            Some(head) if config.tie_word_embeddings && !stores(prefix, "embed_tokens") => {
                head.to_owned()
            }
            _ => format!("{prefix}embed_tokens.weight"),
        };
        let head = match stored_head {
            _ if !with_head => None,
            None if config.tie_word_embeddings => Some(embedding.clone()),
            // A stored head is treated as tied only if it equals the embedding. If it differs, it
            // is used in spite of `tie_word_embeddings`, as in transformers.
            Some(stored)
                if config.tie_word_embeddings
                    && tensors.digest(stored)? == tensors.digest(&embedding)? =>
            {
                Some(embedding.clone())
            }
            stored => Some(stored.unwrap_or("lm_head.weight").to_owned()),
        };
        let experts =
            layout::expert_names(&config, |name| tensors.shape(&format!("{prefix}{name}")));
        let (prefix, (quantizers, adapters)) = (prefix.to_owned(), Default::default());
        let layout = Layout { prefix, embedding, head, experts, quantizers, adapters };

        let mut used = BTreeMap::new();
        for spec in layout.all(&config) {
            for name in tensors.validate(&spec)? {
                used.entry(name).or_insert(spec.site);
            }
        }
        // transformers saves the tensors of a shared expert even if it has no rows.
        let is_empty_expert = |name: &str| {
            name.contains(".shared_expert")
                && config.moe.as_ref().is_some_and(|it| it.shared_width == 0)
        };
        let is_draft_layer = |name: &str| {
            let layer = name
                .split("layers.")
                .nth(1)
                .and_then(|it| it.split('.').next()?.parse::<usize>().ok());
            layer
                .and_then(|it| it.checked_sub(config.layers.len()))
                .is_some_and(|it| it < config.draft_layers)
        };
        for name in tensors.names().filter(|name| !used.contains_key(*name)) {
            ensure!(
                Some(name) == stored_head
                    || is_ignored_tensor(name)
                    || is_empty_expert(name)
                    || is_draft_layer(name)
                    || tensors.is_left_by_quantization(name)?,
                "{}: tensor `{name}` has no place in the model that config.json describes; \
                 check that both are from one checkpoint",
                tensors.label
            );
        }
        Ok(Self { eos: eos_tokens(&source, &json)?, source, config, layout, tensors, used })
    }

    /// Computes by an engine's own settings, in place of those in config.json. Returns a
    /// description of each that makes a difference.
    pub fn use_settings(&mut self, settings: &Map<String, Value>) -> Result<Vec<String>> {
        let (_, stored) = read_config(&self.source)?;
        let mut json = stored.clone();
        let text = if json["text_config"].as_object().is_some_and(|it| !it.is_empty()) {
            &mut json["text_config"]
        } else {
            &mut json
        };
        if let Some(text) = text.as_object_mut() {
            // Either key describes the whole rope, and the older one would count before the newer.
            const ROPES: [&str; 2] = ["rope_scaling", "rope_parameters"];
            if ROPES.iter().any(|key| settings.contains_key(*key)) {
                text.retain(|key, _| !ROPES.contains(&key.as_str()));
            }
            text.extend(settings.clone());
        }
        let config = Config::parse(&json).context("the engine's own config")?;
        let shapes = |config: &Config| {
            Vec::from_iter(self.layout.all(config).into_iter().map(|spec| (spec.name, spec.shape)))
        };
        ensure!(
            shapes(&config) == shapes(&self.config),
            "the engine's own config describes other tensors than {} does",
            self.source.label("config.json")
        );
        self.config = Config { quantization: self.config.quantization.take(), ..config };
        Ok(config_differences(&json, &stored))
    }

    /// The precision that the checkpoint is stored in.
    pub fn precision(&self) -> Precision {
        let stored = self.tensors.stored_as(&self.layout.embedding);
        stored.or(self.config.dtype).unwrap_or(Precision::Bf16)
    }

    /// What a verdict says about quantised weights, activations and cache, if there are any.
    pub fn quantization_note(&self) -> Option<String> {
        let has_inputs = self.quantizes(Quantized::Activations);
        let how = if has_inputs { "quantised as it says" } else { "not quantised" };
        let weights = self.config.quantization.as_ref().map(|it| {
            format!("the weights are in {it} and were dequantised as they loaded; activations were {how}")
        });
        let cache = self.quantizes(Quantized::Keys).then(|| "the KV cache was in FP8".to_owned());
        let all = weights.into_iter().chain(cache).reduce(|a, b| format!("{a}; {b}"))?;
        Some(format!("{}: {all}", self.source.label("config.json")))
    }

    /// The hub commit that the files came from.
    pub fn revision(&self) -> Option<&str> {
        if let Source::Hub(hub) = &self.source { hub.commit() } else { None }
    }
}

/// The tokens that end an answer.
pub fn eos_tokens(source: &Source, config: &Value) -> Result<Vec<TokenId>> {
    let generation: Value = source.json_or_default(GENERATION)?;
    let text = &config["text_config"];
    let places = [(GENERATION, &generation), ("config.json", config), ("config.json", text)];
    for (file, json) in places {
        let ids = match &json["eos_token_id"] {
            Value::Null => continue,
            list @ Value::Array(_) => tpgate_base::files::from_value(list),
            one => tpgate_base::files::from_value(one).map(|id| vec![id]),
        };
        return ids.with_context(|| format!("{}: `eos_token_id`", source.label(file)));
    }
    Ok(Vec::new())
}
