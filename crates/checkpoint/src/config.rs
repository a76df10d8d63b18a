//! Parses `config.json` into the settings that affect what the model computes.

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde_json::{Map, Value, json};
use tpgate_base::ids::{MAX_POSITIONS, Op, Site};
use tpgate_base::refusal::RefusalKind::Unsupported;
use tpgate_numerics::precision::Precision;

use super::{
    family::{self, Biases, Windows},
    fields::Fields,
    moe::MoeConfig,
    quantization::Quantization,
    rope::Rope,
};

pub(super) const MAX_WIDTH: usize = 1 << 17;
const MAX_HEADS: usize = 4096;

/// The shape of the whole model. Its sizes are never divided by the world size; see [`crate::plan`]
/// for one rank's part.
#[derive(Clone, Debug, Serialize)]
pub struct Config {
    pub family: &'static str,
    pub vocab_size: usize,
    pub hidden_size: usize,
    /// The width of a dense MLP, which is 0 if every layer has experts.
    pub intermediate_size: usize,
    /// Whether each layer uses attention or DeltaNet.
    pub layer_types: Vec<Op>,
    pub num_attention_heads: usize,
    pub num_key_value_heads: usize,
    pub head_dim: usize,
    pub max_position_embeddings: usize,
    /// The most tokens for which tpgate computes what transformers does, with the key that says so.
    #[serde(skip)]
    pub context_limit: Option<(usize, &'static str)>,
    pub rms_norm_eps: f32,
    pub tie_word_embeddings: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    pub qk_norm: bool,
    pub rope: Rope,
    /// These two follow from `family`, so [`Config::fields`] leaves them out.
    #[serde(skip)]
    pub gated_attention: bool,
    #[serde(skip)]
    pub zero_centred_norms: bool,
    /// The sizes of the DeltaNet layers, in a family that has them.
    pub deltanet: Option<DeltaConfig>,
    pub moe: Option<MoeConfig>,
    pub multipliers: Multipliers,
    pub quantization: Option<Quantization>,
    pub dtype: Option<Precision>,
    /// The keys of the config that neither tpgate nor transformers' model of this family reads.
    #[serde(skip)]
    pub unread: Vec<String>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct DeltaConfig {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// The kernel size of the causal convolution.
    pub taps: usize,
}

/// Constant factors, which are 1 in every family but Granite's.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Multipliers {
    pub embedding: f32,
    /// The factor on attention's scores, beyond the usual division by the root of the head size.
    pub attention: f32,
    /// The factor on what each block adds to the residual.
    pub residual: f32,
    pub logits: f32,
}

/// Options of related architectures that would change the result if they were switched on.
const UNIMPLEMENTED: &[&str] = &[
    "alibi",
    "attention_chunk_size",
    "attention_multiplier",
    "attn_logit_softcapping",
    "clip_qkv",
    "dual_chunk_attention_config",
    "embedding_multiplier",
    "final_logit_softcapping",
    "logit_scale",
    "logits_scaling",
    "no_rope_layers",
    "per_layer_config",
    "query_pre_attn_scalar",
    "residual_multiplier",
    "rope_interleaved",
    "use_bidirectional_attention",
    "use_mrope",
];

/// Whether a key is known to have no effect on inference, judging by its prefix or suffix.
pub(super) fn is_irrelevant_key(key: &str) -> bool {
    let starts = [
        "_",
        "tokenizer_class",
        "mtp_",
        "transformers",
        "is_llama",
        "architectures",
        "initializer_range",
        "output_router_logits",
        "router_aux_loss_coef",
    ];
    let ends = ["_token_id", "_dropout", "use_cache", "pretraining_tp", "model_type", "dtype"];
    starts.iter().any(|start| key.starts_with(start)) || ends.iter().any(|end| key.ends_with(end))
}

/// Whether a value is null or an empty block.
fn is_absent(value: &Value) -> bool {
    value.is_null() || value.as_object().is_some_and(Map::is_empty)
}

impl Config {
    pub fn parse(json: &Value) -> Result<Self> {
        let top = json.as_object().context("a model's config must be a JSON object")?;
        let model_type =
            top.get("model_type").and_then(Value::as_str).context("`model_type` is missing")?;
        let text = top.get("text_config").filter(|text| !is_absent(text)).unwrap_or(json);
        let family = family::route(model_type, text).with_context(|| {
            let vision = top.contains_key("vision_config") || top.contains_key("patch_size");
            if vision { "a vision model" } else { "an unsupported model" }
        })?;

        let counts = ["num_experts", "num_local_experts", "n_routed_experts"];
        if let Some(key) = counts.iter().find(|key| text[key].as_u64() > Some(0)) {
            ensure!(
                family.experts.is_some(),
                Unsupported.because(format!(
                    "`{key}` makes this a mixture of experts (MoE), and `model_type` {model_type:?} \
                     is a dense family; correct one of them"
                ))
            );
        }

        let mut fields = Fields(text.as_object().cloned().unwrap_or_default());
        fields.0.retain(|_, value| value.is_null() || !is_absent(value));
        for key in [
            "tie_word_embeddings",
            "quantization_config",
            "compression_config",
            "dtype",
            "torch_dtype",
        ] {
            if let Some(value) = top.get(key).filter(|value| !is_absent(value)) {
                fields.0.insert(key.to_owned(), value.clone());
            }
        }
        let silu = [json!("silu"), json!("swish")];
        fields.require_one_of("hidden_act", &silu)?;
        fields.require_one_of("is_causal", &[json!(true)])?;
        fields.require_one_of("attn_output_gate", &[json!(family.gated_attention)])?;
        fields.require_one_of("mamba_ssm_dtype", &[json!("float32")])?;
        // transformers always gates with SiLU, so no other choice could be checked against it.
        fields
            .require_one_of("output_gate_type", &silu)
            .with_context(|| format!("family {}", family.name))?;

        let hidden_size = fields.size("hidden_size", None, MAX_WIDTH)?;
        let heads = fields.size("num_attention_heads", None, MAX_HEADS)?;
        let usual = family.kv_heads.filter(|_| !fields.0.contains_key("num_key_value_heads"));
        let kv_heads = fields.size("num_key_value_heads", usual.or(Some(heads)), heads)?;
        ensure!(heads % kv_heads == 0, "`num_key_value_heads` must divide `num_attention_heads`");
        let head_dim =
            fields.size("head_dim", family.head_dim.or(Some(hidden_size / heads)), 512)?;
        let multipliers = Multipliers::read(&mut fields, family.multipliers, head_dim)?;
        UNIMPLEMENTED.iter().try_for_each(|key| fields.require_one_of(key, &[json!(false)]))?;
        let limit =
            fields.size("max_position_embeddings", Some(family.max_positions), MAX_POSITIONS)?;
        let (attention_bias, mlp_bias) =
            (fields.or("attention_bias", false)?, fields.or("mlp_bias", false)?);
        ensure!(
            !mlp_bias || family.biases == Biases::AttentionAndMlp,
            Unsupported
                .because(format!("`mlp_bias` is not implemented for family {}", family.name))
        );
        let (qkv_bias, output_bias) = match family.biases {
            Biases::Never => (false, false),
            Biases::Qkv => (true, false),
            Biases::QkvByDefault => (fields.or("qkv_bias", true)?, false),
            Biases::Attention | Biases::AttentionAndMlp => (attention_bias, attention_bias),
        };
        let layers = fields.size("num_hidden_layers", None, 1024)?;
        let moe = match family.experts {
            Some(kind) => MoeConfig::read(&mut fields, kind, layers)?,
            None => None,
        };
        fields.require_one_of("mlp_only_layers", &[json!([])])?;
        let intermediate_size = if moe.as_ref().is_some_and(|moe| moe.dense_layers.is_empty()) {
            fields.0.shift_remove("intermediate_size");
            0
        } else {
            fields.size("intermediate_size", None, MAX_WIDTH)?
        };
        let window = sliding_window(&mut fields, family.windows, layers, limit)?;
        let rope = Rope::read(&mut fields, head_dim, limit, family.partial_rotary)?;
        let context_limits = [
            window.map(|window| (window, "`sliding_window`")),
            (rope.kind == "dynamic").then_some((limit, "dynamic `rope_scaling`")),
        ];
        let old_dtype = fields.optional("torch_dtype").unwrap_or(None);
        Ok(Self {
            family: family.name,
            vocab_size: fields.size("vocab_size", None, 1 << 22)?,
            hidden_size,
            intermediate_size,
            layer_types: layer_types(&mut fields, layers, family.deltanet)?,
            num_attention_heads: heads,
            num_key_value_heads: kv_heads,
            head_dim,
            max_position_embeddings: limit,
            context_limit: context_limits.into_iter().flatten().min(),
            rms_norm_eps: fields.positive("rms_norm_eps", Some(1e-6))? as f32,
            tie_word_embeddings: fields.or("tie_word_embeddings", false)?,
            qkv_bias,
            output_bias,
            mlp_bias,
            qk_norm: family.qk_norm,
            rope,
            gated_attention: family.gated_attention,
            zero_centred_norms: family.zero_centred_norms,
            deltanet: family.deltanet.then(|| DeltaConfig::read(&mut fields)).transpose()?,
            moe,
            multipliers,
            quantization: Quantization::of_config(&mut fields)?,
            dtype: fields.optional("dtype").unwrap_or(None).or(old_dtype),
            unread: fields
                .0
                .into_iter()
                .map(|(key, _)| key)
                .filter(|key| !is_irrelevant_key(key))
                .collect(),
        })
    }

    /// Every site, in the order of the forward pass. `with_head` is false for an embedding model.
    pub fn sites(&self, with_head: bool) -> Vec<Site> {
        let second = |layer: usize| match &self.moe {
            Some(moe) if !moe.dense_layers.contains(&layer) => Op::Moe,
            _ => Op::Mlp,
        };
        let blocks = self.layer_types.iter().enumerate();
        let blocks =
            blocks.flat_map(|(layer, &op)| [Site::at(layer, op), Site::at(layer, second(layer))]);
        [Site::EMBED].into_iter().chain(blocks).chain(with_head.then_some(Site::LOGITS)).collect()
    }

    pub fn parameters(&self) -> usize {
        let specs = super::layout::Layout::usual(self).all(self);
        specs.iter().map(|spec| spec.shape.iter().product::<usize>()).sum()
    }

    /// Each field as text, so that the configs that different ranks read can be compared.
    pub fn fields(&self) -> Result<std::collections::BTreeMap<String, String>> {
        let mut json = serde_json::to_value(self)?;
        json["rope_theta"] = self.rope.theta.into();
        // Stored runs have this field, and `replay` compares it.
        json["weight_block_size"] = json!(self.quantization.as_ref().and_then(Quantization::block));
        let fields = json.as_object().into_iter().flatten();
        Ok(fields.map(|(key, value)| (key.clone(), value.to_string())).collect())
    }

    /// How many tokens the model is meant for. Rope scaling may stretch `max_position_embeddings`.
    pub fn context_length(&self) -> usize {
        self.rope.scaled_length.clamp(self.max_position_embeddings, MAX_POSITIONS)
    }

    /// The bytes that one token takes in the whole model's KV cache.
    pub fn kv_row_bytes(&self, precision: Precision) -> usize {
        let layers = self.layer_types.iter().filter(|&&op| op == Op::Attention).count();
        2 * layers * self.num_key_value_heads * self.head_dim * precision.bytes()
    }

    /// The intermediate rows of an MLP or an expert of this `width` are assigned to ranks in blocks
    /// of this size, and exact mode sums each block separately. The size does not depend on the
    /// world size. It is small enough that every rank gets a block even when there are as many
    /// ranks as query heads.
    pub fn row_block(&self, width: usize) -> usize {
        1 << (width / self.num_attention_heads).clamp(1, 128).ilog2()
    }
}

impl Multipliers {
    fn read(fields: &mut Fields, has_them: bool, head_dim: usize) -> Result<Self> {
        if !has_them {
            return Ok(Self { embedding: 1.0, attention: 1.0, residual: 1.0, logits: 1.0 });
        }
        let mut read = |key| fields.positive(key, Some(1.0));
        Ok(Self {
            embedding: read("embedding_multiplier")? as f32,
            attention: (read("attention_multiplier")? * (head_dim as f64).sqrt()) as f32,
            residual: read("residual_multiplier")? as f32,
            logits: read("logits_scaling")?.recip() as f32,
        })
    }
}

impl DeltaConfig {
    fn read(fields: &mut Fields) -> Result<Self> {
        let config = Self {
            key_heads: fields.size("linear_num_key_heads", Some(16), MAX_HEADS)?,
            value_heads: fields.size("linear_num_value_heads", Some(32), MAX_HEADS)?,
            key_dim: fields.size("linear_key_head_dim", Some(128), 512)?,
            value_dim: fields.size("linear_value_head_dim", Some(128), 512)?,
            taps: fields.size("linear_conv_kernel_dim", Some(4), 64)?,
        };
        ensure!(
            config.value_heads.is_multiple_of(config.key_heads),
            "`linear_num_key_heads` must divide `linear_num_value_heads`"
        );
        Ok(config)
    }
}

/// Returns the window that the config switches on, if it is one that leaves some prompts unchanged.
/// A window that the model's own layers apply within its context is refused.
fn sliding_window(
    fields: &mut Fields,
    windows: Windows,
    layers: usize,
    max_positions: usize,
) -> Result<Option<usize>> {
    let is_default = !fields.0.contains_key("sliding_window") && windows != Windows::OnlyInCache;
    let window = fields.optional("sliding_window")?.or(is_default.then_some(4096));
    let asked = fields.or("use_sliding_window", false)?;
    let full_layers = fields.or("max_window_layers", 28)?;
    // `layer_types` overrides these keys, and is refused if it has a sliding layer.
    let is_listed = fields.0.get("layer_types").is_some_and(Value::is_array);
    let is_on = match windows {
        Windows::OnlyInCache => return Ok(window),
        Windows::UnlessNull => true,
        Windows::Optional => asked && full_layers < layers && !is_listed,
        Windows::IfAsked => asked,
        Windows::Never => false,
    };
    let Some(window) = window.filter(|_| is_on) else { return Ok(None) };
    ensure!(
        window >= max_positions,
        Unsupported.because(format!(
            "`sliding_window` is {window} and is switched on, and sliding attention is not \
             implemented; use a checkpoint without it"
        ))
    );
    Ok(Some(window))
}

fn layer_types(fields: &mut Fields, layers: usize, deltanet: bool) -> Result<Vec<Op>> {
    let interval =
        if deltanet { fields.size("full_attention_interval", Some(4), 1024)? } else { 1 };
    let Some(names) = fields.optional::<Vec<String>>("layer_types")? else {
        let op = |layer| if layer % interval == 0 { Op::Attention } else { Op::Deltanet };
        return Ok((1..=layers).map(op).collect());
    };
    ensure!(
        names.len() == layers,
        "`layer_types` must have `num_hidden_layers` ({layers}) entries"
    );
    let op = |name: &String| match name.as_str() {
        "full_attention" => Ok(Op::Attention),
        "linear_attention" if deltanet => Ok(Op::Deltanet),
        _ => bail!(Unsupported.because(format!(
            "`layer_types` has {name:?}, which is not implemented for this family"
        ))),
    };
    names.iter().map(op).collect()
}
