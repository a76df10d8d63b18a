//! The one patch that transformers makes to a tokenizer after it has built it.

use serde_json::{Value, json};
use tokenizers::{PreTokenizerWrapper, Tokenizer};

/// Only Mistral's large vocabularies were published with the wrong pattern.
const MIN_VOCABULARY: usize = 100_000;

/// The pattern by which Mistral's own library splits text into words.
fn pattern() -> String {
    let (before, upper, lower) =
        (r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]");
    let rest = r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    format!("{before}{upper}*{lower}+|{before}{upper}+{lower}*|{rest}")
}

/// Replaces the pattern if `tokenizer_config.json` asks for that with `fix_mistral_regex`, and the
/// checkpoint is a Mistral that was saved before transformers 5.
pub fn fix_regex(
    tokenizer: &mut Tokenizer,
    config: &Value,
    settings: &Value,
) -> tokenizers::Result<()> {
    let version = config["transformers_version"].as_str().and_then(|it| it.split('.').next());
    let is_old = version.and_then(|major| major.parse::<u32>().ok()).is_none_or(|major| major < 5);
    let is_asked = settings["fix_mistral_regex"] == true && config["model_type"] == "mistral";
    if !(is_asked && is_old && tokenizer.get_vocab_size(true) > MIN_VOCABULARY) {
        return Ok(());
    }
    let Some(own) = tokenizer.get_pre_tokenizer() else { return Ok(()) };
    let mut own = serde_json::to_value(own)?;
    let split = json!({
        "type": "Split", "pattern": {"Regex": pattern()}, "behavior": "Isolated", "invert": false,
    });
    if own["type"] == "Metaspace" {
        own = json!({
            "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false,
        });
    }
    match own.pointer_mut("/pretokenizers/0") {
        Some(first) => *first = split,
        None => own = json!({"type": "Sequence", "pretokenizers": [split, own]}),
    }
    tokenizer.with_pre_tokenizer(Some(serde_json::from_value::<PreTokenizerWrapper>(own)?));
    Ok(())
}
