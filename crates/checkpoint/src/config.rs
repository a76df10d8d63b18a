//! Parses `config.json` into the settings that affect what the model computes.

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde_json::{Map, Value, json};
use tpgate_base::ids::{MAX_POSITIONS, Op, Site};
use tpgate_base::refusal::RefusalKind::Unsupported;
use tpgate_numerics::{activation::Activation, precision::Precision};

use super::{
    family,
    fields::Fields,
    layer::{Attention, Layer},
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
    #[serde(skip)]
    pub layers: Vec<Layer>,
    pub num_attention_heads: usize,
    pub num_key_value_heads: usize,
    /// The size of each head of attention, or that of its values where its keys have another.
    pub head_dim: usize,
    pub max_position_embeddings: usize,
    /// The most tokens for which tpgate computes what transformers does, with the key that says so.
    #[serde(skip)]
    pub context_limit: Option<(usize, &'static str)>,
    pub rms_norm_eps: f32,
    pub tie_word_embeddings: bool,
    pub rope: Rope,
    /// Whether a norm multiplies by one plus its weight. It follows from `family`.
    #[serde(skip)]
    pub zero_centred_norms: bool,
    /// Whether each block's sum is normalised before it is added. It follows from `family` too.
    #[serde(skip)]
    pub has_post_norms: bool,
    /// The rope of the layers that have a sliding window, if they have their own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub local_rope: Option<Rope>,
    /// That of the MLPs and the experts.
    #[serde(skip_serializing_if = "is_silu")]
    pub activation: Activation,
    /// The soft caps on attention's scores and on the logits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attention_cap: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logits_cap: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latent: Option<LatentConfig>,
    /// How many more layers the checkpoint may have, for multi-token prediction.
    #[serde(skip)]
    pub draft_layers: usize,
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
    /// Whether its four input projections are stored in two tensors. It follows from the family.
    #[serde(skip)]
    pub is_interleaved: bool,
}

fn is_silu(activation: &Activation) -> bool {
    *activation == Activation::Silu
}

/// The sizes of multi-head latent attention.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct LatentConfig {
    /// Without it, one projection gives the queries.
    pub query_rank: Option<usize>,
    pub kv_rank: usize,
    /// The dimensions of a query or a key that are rotated, and those that are not.
    pub rope_dim: usize,
    pub nope_dim: usize,
    /// Whether rope pairs neighbouring dimensions, and not those of the first and the second half.
    pub is_interleaved: bool,
}

impl LatentConfig {
    /// The rotated dimensions, with the first of every pair before the second of any.
    pub fn rotated_order(&self) -> Vec<usize> {
        let mut order = Vec::from_iter(0..self.rope_dim);
        order.sort_by_key(|it| self.is_interleaved && it % 2 == 1);
        order
    }
}

/// What an engine's KV cache has of one token in one layer.
#[derive(Clone, Copy)]
pub struct CacheShape {
    pub heads: usize,
    /// The size of a head's key and that of its value. In latent attention, the first is the rotated
    /// part of the key, and the second is the latent vector.
    pub dims: [usize; 2],
}

impl CacheShape {
    pub fn widths(self) -> [usize; 2] {
        self.dims.map(|it| self.heads * it)
    }
}

/// Constant factors, which are 1 in most families.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Multipliers {
    pub embedding: f32,
    /// The factor on attention's scores, beyond the usual division by the root of the head size.
    pub attention: f32,
    /// The factor on what each block adds to the residual.
    pub residual: f32,
    pub logits: f32,
    /// Whether engines keep the embedding's factor in the type of their weights.
    #[serde(skip)]
    pub rounds_embedding: bool,
}

impl Multipliers {
    pub fn embedding_in(&self, precision: Precision) -> f32 {
        let mut factor = [self.embedding];
        if self.rounds_embedding {
            precision.round_all(&mut factor);
        }
        factor[0]
    }
}

/// Options that would change the result if they were switched on, unless the family has read them.
const UNIMPLEMENTED: &[&str] = &[
    "alibi",
    "attn_output_gate",
    "attention_chunk_size",
    "attention_multiplier",
    "attn_logit_softcapping",
    "clip_qkv",
    "dual_chunk_attention_config",
    "embedding_multiplier",
    "final_logit_softcapping",
    "index_topk",
    "llama_4_scaling",
    "logit_scale",
    "logits_scaling",
    "mlp_bias",
    "no_rope_layers",
    "per_layer_config",
    "query_pre_attn_scalar",
    "residual_multiplier",
    "rope_interleaved",
    "use_bidirectional_attention",
    "use_mrope",
];

/// Keys whose value at the top of a config overrides the one in `text_config`.
const OF_THE_WHOLE_MODEL: [&str; 5] =
    ["tie_word_embeddings", "quantization_config", "compression_config", "dtype", "torch_dtype"];

/// Keys that configs often have although their family ignores them, as transformers does too.
const OF_OTHER_FAMILIES: &[&str] = &[
    "attention_bias",
    "intermediate_size",
    "max_window_layers",
    "sliding_window",
    "use_sliding_window",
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
        "vision_config",
        "auto_map",
        "aux_loss_alpha",
        "cache_implementation",
        "ep_size",
        "seq_aux",
    ];
    let ends = ["_token_id", "_dropout", "use_cache", "pretraining_tp", "model_type", "dtype"];
    starts.iter().any(|start| key.starts_with(start)) || ends.iter().any(|end| key.ends_with(end))
}

/// Whether a value is null or an empty block.
fn is_absent(value: &Value) -> bool {
    value.is_null() || value.as_object().is_some_and(Map::is_empty)
}

/// The part of a config that describes its text model.
pub(super) fn text_config(json: &Value) -> &Value {
    json.get("text_config").filter(|text| !is_absent(text)).unwrap_or(json)
}

impl Config {
    pub fn parse(json: &Value) -> Result<Self> {
        let top = json.as_object().context("a model's config must be a JSON object")?;
        let model_type =
            top.get("model_type").and_then(Value::as_str).context("`model_type` is missing")?;
        let text = text_config(json);
        if !family::is_known(model_type, text) && text.get("index_topk").is_some() {
            bail!(Unsupported.because(format!(
                "`index_topk` gives `model_type` {model_type:?} sparse attention with an indexer, which is not implemented"
            )));
        }
        let family = family::route(model_type, text).with_context(|| {
            let vision = top.contains_key("vision_config") || top.contains_key("patch_size");
            if vision { "a vision model" } else { "an unsupported model" }
        })?;

        let mut fields = Fields(text.as_object().cloned().unwrap_or_default());
        fields.0.retain(|_, value| value.is_null() || !is_absent(value));
        for key in OF_THE_WHOLE_MODEL {
            if let Some(value) = top.get(key).filter(|value| !is_absent(value)) {
                fields.0.insert(key.to_owned(), value.clone());
            }
        }
        family.prepare.map_or(Ok(()), |prepare| prepare(&mut fields))?;
        let silu = [json!("silu"), json!("swish")];
        fields.require_one_of("hidden_act", &silu)?;
        fields.require_one_of("is_causal", &[json!(true)])?;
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
        let limit =
            fields.size("max_position_embeddings", Some(family.positions), MAX_POSITIONS)?;
        let old_dtype = fields.optional("torch_dtype").unwrap_or(None);
        let mut config = Self {
            family: family.name,
            vocab_size: fields.size("vocab_size", None, 1 << 22)?,
            hidden_size,
            intermediate_size: 0,
            layers: Vec::new(),
            num_attention_heads: heads,
            num_key_value_heads: kv_heads,
            head_dim,
            max_position_embeddings: limit,
            context_limit: None,
            rms_norm_eps: fields.positive("rms_norm_eps", Some(family.rms_norm_eps))? as f32,
            tie_word_embeddings: fields.or("tie_word_embeddings", false)?,
            rope: Rope::read(&mut fields, head_dim, limit, family)?,
            zero_centred_norms: false,
            has_post_norms: false,
            local_rope: None,
            activation: Activation::Silu,
            attention_cap: None,
            logits_cap: None,
            latent: None,
            draft_layers: 0,
            deltanet: None,
            moe: None,
            multipliers: Multipliers {
                embedding: 1.0,
                attention: 1.0,
                residual: 1.0,
                logits: 1.0,
                rounds_embedding: false,
            },
            quantization: Quantization::of_config(&mut fields)?,
            dtype: fields.optional("dtype").unwrap_or(None).or(old_dtype),
            unread: Vec::new(),
        };
        let count = fields.size("num_hidden_layers", None, 1024)?;
        config.layers = (family.layers)(&mut fields, &mut config, count)?;
        config.read_the_rest(fields, model_type)?;
        Ok(config)
    }

    /// Reads the keys that the family has left, and refuses those that would change the result.
    fn read_the_rest(&mut self, mut fields: Fields, model_type: &str) -> Result<()> {
        let has_some = |key: &&str| fields.0.get(*key).and_then(Value::as_u64) > Some(0);
        let counts = ["num_experts", "num_local_experts", "n_routed_experts"];
        if let Some(key) = counts.into_iter().find(has_some).filter(|_| self.moe.is_none()) {
            bail!(Unsupported.because(format!(
                "`{key}` makes this a mixture of experts (MoE), and `model_type` {model_type:?} is \
                 a dense family; correct one of them"
            )));
        }
        UNIMPLEMENTED.iter().try_for_each(|key| fields.require_one_of(key, &[json!(false)]))?;
        fields.require_one_of("mlp_only_layers", &[json!([])])?;
        fields.layer_types(self.layers.len(), &["full_attention"])?;
        if self.layers.iter().any(|layer| layer.ops()[1] == Op::Mlp) {
            self.intermediate_size = fields.size("intermediate_size", None, MAX_WIDTH)?;
        }
        let limit = self.max_position_embeddings;
        let dynamic_limit = self.ropes_mut().any(|it| it.kind == "dynamic").then_some(limit);
        self.limit_context(dynamic_limit, "dynamic `rope_scaling`");
        let is_news =
            |key: &String| !(is_irrelevant_key(key) || OF_OTHER_FAMILIES.contains(&&**key));
        self.unread = fields.0.into_iter().map(|(key, _)| key).filter(is_news).collect();
        Ok(())
    }

    pub(crate) fn limit_context(&mut self, tokens: Option<usize>, key: &'static str) {
        self.context_limit = self.context_limit.into_iter().chain(tokens.zip(Some(key))).min();
    }

    /// The layer that a block belongs to.
    pub fn layer(&self, site: Site) -> &Layer {
        &self.layers[site.layer.unwrap_or_default().0]
    }

    /// Every site, in the order of the forward pass. `with_head` is false for an embedding model.
    pub fn sites(&self, with_head: bool) -> Vec<Site> {
        let layers = self.layers.iter().enumerate();
        let blocks = layers.flat_map(|(at, layer)| layer.ops().map(|op| Site::at(at, op)));
        [Site::EMBED].into_iter().chain(blocks).chain(with_head.then_some(Site::LOGITS)).collect()
    }

    pub fn parameters(&self) -> usize {
        let specs = super::layout::Layout::usual(self).all(self);
        specs.iter().map(|spec| spec.shape.iter().product::<usize>()).sum()
    }

    /// Each field as text, so that the configs that different ranks read can be compared. Run
    /// folders store these, and `replay` compares them, so a field keeps its form once it is
    /// released.
    pub fn fields(&self) -> Result<std::collections::BTreeMap<String, String>> {
        let mut json = serde_json::to_value(self)?;
        json["rope_theta"] = self.rope.theta.into();
        let attention = self.layers.iter().find_map(Layer::attention).unwrap_or_default();
        json["qkv_bias"] = attention.qkv_bias.into();
        json["output_bias"] = attention.output_bias.into();
        json["qk_norm"] = attention.qk_norm.into();
        json["mlp_bias"] = self.layers.iter().any(Layer::has_mlp_bias).into();
        json["layer_types"] = self.layers.iter().map(|layer| json!(layer.ops()[0])).collect();
        if self.moe.is_some() {
            let dense = (0..self.layers.len()).filter(|at| self.layers[*at].ops()[1] == Op::Mlp);
            json["moe"]["dense_layers"] = dense.collect();
        }
        let window = |layer: &Layer| {
            layer.attention()?.window.filter(|it| *it < self.max_position_embeddings)
        };
        if self.layers.iter().any(|it| window(it).is_some()) {
            json["sliding_windows"] = json!(Vec::from_iter(self.layers.iter().map(window)));
        }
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
        let layers = self.layers.iter().filter_map(Layer::attention).count();
        layers * self.cache_shape().widths().iter().sum::<usize>() * precision.bytes()
    }

    pub fn cache_shape(&self) -> CacheShape {
        match self.latent {
            Some(it) => CacheShape { heads: 1, dims: [it.rope_dim, it.kv_rank] },
            None => CacheShape { heads: self.num_key_value_heads, dims: [self.head_dim; 2] },
        }
    }

    /// The size of a head for the attention kernels, which have keys and values of one size.
    pub fn attention_dim(&self) -> usize {
        self.latent.map_or(0, |it| it.rope_dim + it.nope_dim).max(self.head_dim)
    }

    pub fn rope_of(&self, attention: Attention) -> &Rope {
        self.local_rope.as_ref().filter(|_| attention.window.is_some()).unwrap_or(&self.rope)
    }

    pub fn ropes_mut(&mut self) -> impl Iterator<Item = &mut Rope> {
        [&mut self.rope].into_iter().chain(&mut self.local_rope)
    }

    /// The attention at a site, if it has any.
    pub fn attention_at(&self, site: Site) -> Option<Attention> {
        self.layer(site).attention().filter(|_| site.op == Op::Attention)
    }

    /// Whether the model's logits differ from the LM head's output.
    pub fn changes_logits(&self) -> bool {
        self.multipliers.logits != 1.0 || self.logits_cap.is_some()
    }

    /// Makes the LM head's output into the model's logits.
    pub fn finish_logits(&self, logits: &mut [f32]) {
        for logit in logits.iter_mut().filter(|_| self.changes_logits()) {
            *logit *= self.multipliers.logits;
            if let Some(cap) = self.logits_cap.map(f64::from) {
                *logit = (cap * (f64::from(*logit) / cap).tanh()) as f32;
            }
        }
    }

    /// The intermediate rows of an MLP or an expert of this `width` are assigned to ranks in blocks
    /// of this size, and exact mode sums each block separately. The size does not depend on the
    /// world size. It is small enough that every rank gets a block even when there are as many
    /// ranks as query heads.
    pub fn row_block(&self, width: usize) -> usize {
        1 << (width / self.num_attention_heads).clamp(1, 128).ilog2()
    }
}

impl DeltaConfig {
    pub(crate) fn read(fields: &mut Fields) -> Result<Self> {
        let config = Self {
            key_heads: fields.size("linear_num_key_heads", Some(16), MAX_HEADS)?,
            value_heads: fields.size("linear_num_value_heads", Some(32), MAX_HEADS)?,
            key_dim: fields.size("linear_key_head_dim", Some(128), 512)?,
            value_dim: fields.size("linear_value_head_dim", Some(128), 512)?,
            taps: fields.size("linear_conv_kernel_dim", Some(4), 64)?,
            is_interleaved: false,
        };
        ensure!(
            config.value_heads.is_multiple_of(config.key_heads),
            "`linear_num_key_heads` must divide `linear_num_value_heads`"
        );
        Ok(config)
    }
}
