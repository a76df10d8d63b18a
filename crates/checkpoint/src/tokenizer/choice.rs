//! Picks a checkpoint's tokenizer class, by the same steps as transformers' `AutoTokenizer`. A
//! checkpoint's own code is never run, as it is not without `trust_remote_code`.

use serde_json::Value;

use super::{Source, class::Class};

/// The model types whose checkpoints are known to declare a wrong class. A config's `model_name` is
/// looked up here too, so the list has types that tpgate does not read.
const DECLARE_A_WRONG_CLASS: &str = "arctic chatlm cohere_asr ernie4_5 ernie4_5_moe fuyu h2ovl_chat \
    hyperclovax hyperclovax_vision_v2 hyperclovax_vlm internlm2 internlm3 iquestcoder jamba llava \
    llava_next minicpm3 minicpmv minimax_m2 modernbert modernbert-decoder molmo molmo2 nemotron \
    nvfp4 opencua openvla paddleocr_vl phi3 phi3_v phimoe qwen2 qwen3_5 qwen3_5_moe \
    qwen3_5_moe_text qwen4_exp siglip2 smolvlm step3_vl vipllava";
/// How the ids begin of the text models whose `tokenizer.json` is used, whatever they declare.
const USED_AS_SAVED: [&str; 2] =
    ["deepseek-ai/deepseek-r1-distill-llama-", "deepseek-ai/deepseek-coder-"];

/// The class that transformers has for a model type. It has none for Llama.
fn registered(model_type: &str) -> Option<Class> {
    match model_type {
        "mistral" | "granite" | "granitemoe" => Some(Class::AsSaved),
        "qwen2" | "qwen2_moe" | "qwen3" | "qwen3_moe" | "qwen3_next" => Some(Class::Qwen2),
        "qwen2_5_vl" | "qwen3_vl" | "qwen3_vl_moe" => Some(Class::Qwen2),
        "qwen3_5" | "qwen3_5_text" | "qwen3_5_moe" | "qwen3_5_moe_text" => Some(Class::Qwen3_5),
        _ => None,
    }
}

fn named(declared: &str) -> Result<Class, &str> {
    match declared.trim_end_matches("Fast") {
        "Qwen2Tokenizer" => Ok(Class::Qwen2),
        "Qwen3_5Tokenizer" => Ok(Class::Qwen3_5),
        "GPT2Tokenizer" => Ok(Class::Gpt2),
        "LlamaTokenizer" => Ok(Class::Llama),
        "TokenizersBackend" | "PreTrainedTokenizer" | "PythonBackend" | "BloomTokenizer" => {
            Ok(Class::AsSaved)
        }
        _ => Err(declared),
    }
}

/// Gives the name of the class as an error if that is not implemented. `settings` is
/// `tokenizer_config.json`, and `byte_level` is whether `tokenizer.json` has such a step.
pub fn class<'a>(
    source: &Source,
    config: &'a Value,
    settings: &'a Value,
    byte_level: bool,
) -> Result<Class, &'a str> {
    let registered = registered(config["model_type"].as_str().unwrap_or_default());
    let declared = [settings, config].map(|it| it["tokenizer_class"].as_str());
    let declared = declared.into_iter().flatten().find(|name| !name.is_empty()).map(named);
    let usual = declared.unwrap_or(Ok(registered.unwrap_or(Class::AsSaved)));
    // A checkpoint that has code of its own for a tokenizer is spared all the corrections below.
    if settings["auto_map"].is_array() || !settings["auto_map"]["AutoTokenizer"].is_null() {
        return usual;
    }
    let name = source.label("").to_lowercase();
    if USED_AS_SAVED.iter().any(|start| name.starts_with(start)) {
        return Ok(Class::AsSaved);
    }
    let is_listed = |key: &str| DECLARE_A_WRONG_CLASS.split(' ').any(|it| config[key] == it);
    let declares_wrongly = is_listed("model_type") || is_listed("model_name");
    match (registered, declared) {
        (_, Some(Ok(Class::Llama))) if byte_level && !declares_wrongly => Ok(Class::AsSaved),
        (Some(registered), Some(_)) if registered == Class::AsSaved || declares_wrongly => {
            Ok(registered)
        }
        _ => usual,
    }
}
