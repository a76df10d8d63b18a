//! The tokenizer classes of transformers 5. Most of them take only the vocabulary and the merges
//! from a checkpoint, and bring their own normaliser, pre-tokenizer and decoder.

use serde_json::{Value, json};
use tokenizers::{
    DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer, models::bpe::BPE,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Class {
    /// `tokenizer.json` is used as it is.
    AsSaved,
    Llama,
    Qwen2,
    Qwen3_5,
    Gpt2,
}

impl Class {
    /// The special tokens that the class assumes where the checkpoint's files name none.
    pub fn default_tokens(self) -> &'static [(&'static str, &'static str)] {
        const END: &str = "<|endoftext|>";
        match self {
            Self::AsSaved => &[],
            Self::Llama => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
            Self::Qwen2 | Self::Qwen3_5 => {
                &[("eos_token", END), ("unk_token", END), ("pad_token", END)]
            }
            Self::Gpt2 => &[("bos_token", END), ("eos_token", END), ("unk_token", END)],
        }
    }

    /// Builds the class's tokenizer around a vocabulary and its merges. `settings` is the
    /// checkpoint's `tokenizer_config.json`.
    pub fn build(self, mut model: BPE, settings: &Value) -> tokenizers::Result<Tokenizer> {
        let is_llama = self == Self::Llama;
        (model.dropout, model.unk_token, model.ignore_merges) = (None, None, false);
        (model.continuing_subword_prefix, model.end_of_word_suffix) = (None, None);
        (model.fuse_unk, model.byte_fallback) = (is_llama, is_llama);

        let prefix_space = settings["add_prefix_space"].as_bool().unwrap_or(is_llama);
        let byte_level = |use_regex: bool| {
            json!({
                "type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": true,
                "use_regex": use_regex,
            })
        };
        let qwen = |letters: &str| {
            let split = json!({
                "type": "Split", "pattern": {"Regex": qwen_pattern(letters)},
                "behavior": "Isolated", "invert": false,
            });
            let steps = json!({"type": "Sequence", "pretokenizers": [split, byte_level(false)]});
            [json!({"type": "NFC"}), steps, byte_level(true)]
        };
        let [normalizer, pre_tokenizer, decoder] = match self {
            Self::Llama => llama_parts(prefix_space, settings["legacy"] == true),
            Self::Qwen2 => qwen(r"\p{L}"),
            Self::Qwen3_5 => qwen(r"\p{L}\p{M}"),
            Self::Gpt2 | Self::AsSaved => [Value::Null, byte_level(true), byte_level(true)],
        };
        let mut tokenizer = Tokenizer::new(model);
        tokenizer
            .with_normalizer(serde_json::from_value::<Option<NormalizerWrapper>>(normalizer)?)?
            .with_pre_tokenizer(Some(serde_json::from_value::<PreTokenizerWrapper>(pre_tokenizer)?))
            .with_decoder(Some(serde_json::from_value::<DecoderWrapper>(decoder)?));
        Ok(tokenizer)
    }
}

/// The pattern by which Qwen splits text into words, given what it counts as a word's letters.
fn qwen_pattern(letters: &str) -> String {
    [
        "(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        &format!(r"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+"),
        r"\p{N}",
        &format!(r" ?[^\s{letters}\p{{N}}]+[\r\n]*"),
        r"\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
    .join("|")
}

/// A `legacy` tokenizer puts a space after each special token, as well as before the first word.
fn llama_parts(prefix_space: bool, legacy: bool) -> [Value; 3] {
    let scheme = match (prefix_space, legacy) {
        (false, _) => "never",
        (true, false) => "first",
        (true, true) => "always",
    };
    let decoders = json!([
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": usize::from(prefix_space), "stop": 0},
    ]);
    [
        Value::Null,
        json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false}),
        json!({"type": "Sequence", "decoders": decoders}),
    ]
}
