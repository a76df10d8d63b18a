//! Creates synthetic checkpoints: seeded random weights in the shapes that a config describes, with
//! a byte-level tokenizer.

use std::{
    borrow::Cow,
    collections::{HashMap, HashSet},
    fs,
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use safetensors::{Dtype, View};
use serde_json::{Map, Value, json};
use tpgate_base::{digest::Digest, ids::Op};
use tpgate_numerics::{precision::Precision, seeded::SplitMix64, weight::Weight};

use super::{
    Config, Source,
    layout::{Layout, Projection, Role, TensorSpec},
};

/// The size limit for one tensor, since each is built whole in memory. Llama 405B's embedding has
/// about half this many elements.
const MAX_ELEMENTS: usize = 1 << 32;
const SPECIAL: [&str; 3] = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"];
const TEMPLATE: &str = "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n\
    {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n\
    {% if enable_thinking is false %}<think></think>\n{% endif %}{% endif %}";

struct SyntheticTensor<'a> {
    synth: &'a Synth,
    spec: TensorSpec,
    precision: Precision,
}

/// The size of the tensor that holds `spec`.
fn elements(spec: &TensorSpec) -> usize {
    spec.stored().1.iter().product()
}

impl SyntheticTensor<'_> {
    /// The mean and standard deviation of this tensor's values. Norm weights and biases are far
    /// from their neutral values, so that misusing one changes the output. Attention is made sharp,
    /// so that the output depends on the whole prompt.
    fn distribution(&self) -> (f32, f32) {
        let one = if self.synth.config.zero_centred_norms { 0.0 } else { 1.0 };
        let by_width = 1.0 / (self.spec.width() as f32).sqrt();
        match self.spec.role {
            Role::QNorm => (one + 1.0, 0.2),
            Role::Norm | Role::PostNorm | Role::KNorm | Role::LatentNorm => (one, 0.2),
            Role::HeadNorm => (1.0, 0.2),
            Role::Sinks => (2.0, 1.0),
            Role::ALog => (-2.0, 1.0),
            // These biases reach the residual stream whatever the prompt is. Larger ones would
            // drown out the prompt's effect.
            Role::Bias(Projection::VProj)
            | Role::OutBias
            | Role::RouterBias
            | Role::ExpertBias(..) => (0.0, 0.05),
            Role::Bias(_) | Role::DtBias => (0.0, 0.2),
            Role::Out if self.spec.site.op == Op::Embed => (0.0, 2.0 * by_width),
            // A trained router favours a few experts, so the last one that it chooses counts little.
            Role::Router => (0.0, 2.0 * by_width),
            Role::Out | Role::Weight(_) | Role::Conv1d | Role::SharedGate | Role::Expert(..) => {
                (0.0, by_width)
            }
        }
    }
}

pub fn dtype_of(precision: Precision) -> Dtype {
    match precision {
        Precision::Fp32 => Dtype::F32,
        Precision::Fp16 => Dtype::F16,
        Precision::Bf16 => Dtype::BF16,
    }
}

impl View for SyntheticTensor<'_> {
    fn dtype(&self) -> Dtype {
        dtype_of(self.precision)
    }

    fn shape(&self) -> &[usize] {
        self.spec.stored().1
    }

    fn data(&self) -> Cow<'_, [u8]> {
        let mut random = SplitMix64(Digest::of(self.spec.name.as_bytes()).then(self.synth.seed).0);
        let ((mean, deviation), width) = (self.distribution(), self.spec.width());
        let mut weight = Weight::zeros(elements(&self.spec) / width, width, self.precision);
        for row in 0..weight.rows {
            let values: Vec<f32> =
                (0..width).map(|_| mean + deviation * random.centred()).collect();
            weight.set(row * width, &values);
        }
        Cow::Owned(weight.bytes().to_vec())
    }

    fn data_len(&self) -> usize {
        elements(&self.spec) * self.precision.bytes()
    }
}

/// Builds a tokenizer with one token for each byte. The ids are spread over the vocabulary, so that
/// a prompt uses every rank's shard of the embedding.
fn tokenizer(vocab_size: usize) -> Value {
    let mut alphabet: Vec<char> =
        tokenizers::pre_tokenizers::byte_level::ByteLevel::alphabet().into_iter().collect();
    alphabet.sort_by_key(|&c| SplitMix64(c.into()).bits());
    let plain = vocab_size - SPECIAL.len();
    let mut names: Vec<String> = (0..plain).map(|id| format!("[{id}]")).collect();
    for (index, c) in alphabet.iter().enumerate() {
        names[index * plain / alphabet.len()] = c.to_string();
    }
    names.extend(SPECIAL.map(String::from));
    let added = SPECIAL.iter().zip(plain..).map(|(content, id)| {
        json!({"id": id, "content": content, "special": true, "normalized": false,
               "single_word": false, "lstrip": false, "rstrip": false})
    });
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": true});
    let vocab: Map<String, Value> = names.into_iter().zip((0..).map(|id: u32| id.into())).collect();
    json!({"version": "1.0", "added_tokens": added.collect::<Vec<_>>(), "pre_tokenizer": bytes,
           "decoder": bytes, "model": {"type": "BPE", "vocab": vocab, "merges": []}})
}

/// A synthetic checkpoint, which can be built in memory or written to a folder.
pub struct Synth {
    json: Value,
    config: Config,
    layout: Layout,
    seed: u64,
}

impl Synth {
    pub fn like(mut json: Value, seed: u64) -> Result<Self> {
        let config = Config::parse(&json)?;
        let min_vocab = 256 + SPECIAL.len();
        ensure!(
            config.vocab_size >= min_vocab,
            "`vocab_size` must be at least {min_vocab} to hold every byte"
        );
        let mut layout = Layout::usual(&config);
        for spec in layout.all(&config) {
            let (name, shape) = spec.stored();
            ensure!(
                elements(&spec) <= MAX_ELEMENTS,
                "`{name}` would be {shape:?}, beyond the limit of 2^32 elements; shrink it"
            );
        }
        // The synthetic weights are never quantised, so the config must not say that they are.
        for pointer in ["", "/text_config"] {
            if let Some(Value::Object(keys)) = json.pointer_mut(pointer) {
                keys.retain(|key, _| key != "quantization_config" && key != "compression_config");
            }
        }
        if json.get("text_config").is_some() {
            layout.prefix.push_str("language_model.");
            layout.embedding = layout.embedding.replace("model.", &layout.prefix);
            layout.head = layout.head.map(|head| head.replace("model.", &layout.prefix));
        }
        Ok(Self { json, config, layout, seed })
    }

    fn tensors(&self) -> impl Iterator<Item = (String, SyntheticTensor<'_>)> {
        let precision = self.config.dtype.unwrap_or(Precision::Bf16);
        let view = move |spec: TensorSpec| {
            (spec.stored().0.to_owned(), SyntheticTensor { synth: self, spec, precision })
        };
        // The first part of a fused tensor stands for all of it.
        let mut seen = HashSet::new();
        let is_first = move |spec: &TensorSpec| seen.insert(spec.stored().0.to_owned());
        self.layout.all(&self.config).into_iter().filter(is_first).map(view)
    }

    fn small_files(&self) -> [(&'static str, String); 5] {
        let end = self.config.vocab_size - 1;
        let settings =
            json!({"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": SPECIAL[2]});
        [
            ("config.json", format!("{:#}\n", self.json)),
            ("generation_config.json", json!({"eos_token_id": end}).to_string()),
            ("tokenizer.json", tokenizer(self.config.vocab_size).to_string()),
            ("tokenizer_config.json", settings.to_string()),
            ("chat_template.jinja", TEMPLATE.to_owned()),
        ]
    }

    fn header() -> Option<HashMap<String, String>> {
        Some(HashMap::from([("format".to_owned(), "pt".to_owned())]))
    }

    pub fn in_memory(&self) -> Result<Source> {
        let bytes = safetensors::serialize(self.tensors(), Self::header())?;
        let weights = ("model.safetensors", Arc::from(bytes));
        let small = self.small_files().map(|(name, text)| (name, Arc::from(text.into_bytes())));
        Ok(Source::Memory(small.into_iter().chain([weights]).collect()))
    }

    /// Writes one tensor at a time, so the model need not fit in memory.
    pub fn write(&self, folder: &Path) -> Result<()> {
        let cannot = || format!("{}: cannot write there", folder.display());
        fs::create_dir_all(folder).with_context(cannot)?;
        let (weights, mut small) = (folder.join("model.safetensors"), self.small_files().to_vec());
        // The config may have been read from this very folder. If so, it is left in place.
        let existing_config = tpgate_base::files::read_json::<Value>(&folder.join("config.json"));
        if existing_config.is_ok_and(|json| json == self.json) {
            small.retain(|(name, _)| *name != "config.json");
        }
        let names = small.iter().map(|(name, _)| *name);
        for name in ["model.safetensors", "model.safetensors.index.json"].into_iter().chain(names) {
            let taken = folder.join(name);
            ensure!(!taken.exists(), "{}: already there; choose another --to", taken.display());
        }
        safetensors::serialize_to_file(self.tensors(), Self::header(), &weights)
            .with_context(cannot)?;
        small.iter().try_for_each(|(name, text)| {
            tpgate_base::files::write_atomic(&folder.join(name), text.as_bytes())
        })?;
        // The `safetensors` crate makes its file readable only by the owner, whatever the umask is.
        let usual = fs::metadata(folder.join("tokenizer.json")).with_context(cannot)?.permissions();
        fs::set_permissions(&weights, usual).with_context(cannot)
    }
}
