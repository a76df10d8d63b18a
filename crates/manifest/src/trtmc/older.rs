//! The keys of TensorRT-Model-Connect's older layout.

use anyhow::{Result, bail, ensure};
use serde_json::{Map, Value};

use super::{CaseSettings, Keys};

/// A manifest with one of these keys is in the older layout, and gets that layout's defaults.
const MARKERS: [&str; 3] = ["task_strategy", "runtime_strategy", "max_cache_length"];

/// The keys at the top that are about the whole manifest. Any other is a default for its cases.
const MANIFEST_KEYS: &[&str] = &[
    "$schema",
    "bundle",
    "family",
    "fp32_layers",
    "hf_id",
    "hf_revision",
    "max_sequence_length",
    "name",
    "precision",
    "prefill_chunk",
    "quantization",
    "schema",
    "task",
    "tensor_parallel_size",
    "testcases",
    "trust_remote_code",
];

const QWEN3_CHAT: &str = "chat_qwen3_posttrained";
const QWEN3_5_CHAT: &str = "multimodal_chat_qwen35";
/// A family that is not listed could change the prompt in a way that tpgate does not know.
const REFERENCE_FAMILIES: [&str; 7] = [
    QWEN3_CHAT,
    QWEN3_5_CHAT,
    "chat_instruct_template",
    "causal_base_continuation",
    "sampling_top_p",
    "llama_native_kv_chunked_prefill_regression",
    "qwen_native_kv_chunked_prefill_regression",
];

/// Rewrites the keys at the top. If the layout is the older one, it returns the cases' defaults.
pub fn manifest(top: &mut Keys) -> Result<Option<Map<String, Value>>> {
    let is_older = MARKERS.iter().any(|key| top.0.contains_key(*key));
    top.rename_count("max_cache_length", "max_sequence_length")?;
    let task = top.take_one_of("task_strategy", &["text_generation_causal", "embedding"])?;
    top.set("task", (task == "embedding").then_some(task), "task_strategy")?;

    let (build, launch) = (top.get("build_args").clone(), top.get("distributed_runtime").clone());
    let launched = if launch["enabled"] == true { &launch["world_size"] } else { &Value::Null };
    for (size, source) in [
        (&build["parallel"]["tp_size"], "build_args.parallel.tp_size"),
        (launched, "distributed_runtime.world_size"),
    ] {
        ensure!(size.is_null() || size.is_u64(), "`{source}` is {size}; give a number of ranks");
        top.set("tensor_parallel_size", size.as_u64(), source)?;
    }
    if !is_older {
        return Ok(None);
    }
    let is_own = |key: &str| MANIFEST_KEYS.contains(&key) || super::IGNORED.contains(&key);
    let mut defaults: Map<_, _> =
        top.0.clone().into_iter().filter(|(key, _)| !is_own(key)).collect();
    top.0.retain(|key, _| is_own(key));
    Keys(&mut defaults).set_if_absent("max_new_tokens", 30.into());
    Keys(&mut defaults).set_if_absent("reference_precision", top.get("precision").clone());
    Ok(Some(defaults))
}

pub fn case(
    case: &mut Keys,
    defaults: Option<&Map<String, Value>>,
    settings: &mut CaseSettings,
    ignored: &mut Vec<String>,
) -> Result<()> {
    let gives_prompt = |key: &str| ["prompt", "prompt_repeat"].contains(&key);
    let has_prompt = case.0.keys().any(|key| gives_prompt(key));
    for (key, value) in defaults.into_iter().flatten() {
        if !(has_prompt && gives_prompt(key)) {
            case.set_if_absent(key, value.clone());
        }
    }
    template(case, settings, ignored)?;

    let tier =
        case.take_one_of("ci_tier", &["default", "l0_only", "nightly_only", "multi_device"])?;
    let is_regression = case.take::<String>("test_category")?.is_some_and(|it| it == "regression");
    let has_stand_in = case.take::<Value>("l0_replacement")?.is_some();
    let premerge = match tier.as_str() {
        "l0_only" => true,
        "default" => !has_stand_in,
        "" => defaults.is_some() && !has_stand_in,
        _ => false,
    };
    if premerge || is_regression {
        case.set_if_absent("premerge", true.into());
    }
    // The limit is the size of that engine's chunks, and the expected count follows from it.
    let limit = case.get("expected_prefill_chunk_limit").as_u64().filter(|_| defaults.is_some());
    settings.prefill_chunk = limit.filter(|&limit| limit > 0).map(|limit| limit as usize);
    Ok(())
}

/// Rewrites the keys that decide whether the chat template is used, and whether it thinks.
fn template(case: &mut Keys, settings: &mut CaseSettings, ignored: &mut Vec<String>) -> Result<()> {
    let mut metadata: Map<String, Value> = case.take("metadata")?.unwrap_or_default();
    let nested: Option<Map<_, _>> = Keys(&mut metadata).take("contract_config")?;
    for key in metadata.keys() {
        ensure!(
            key == "single_process_debug_generation",
            "unknown key `metadata.{key}`; use `contract_config`, or remove it"
        );
        ignored.push(format!("metadata.{key}"));
    }
    let own: Option<Map<_, _>> = case.take("contract_config")?;
    const SWITCHES: [&str; 2] = ["use_chat_template", "enable_thinking"];
    for (key, value) in own.into_iter().chain(nested).flatten() {
        if !SWITCHES.contains(&key.as_str()) {
            let advice = tpgate_base::text::suggest(&key, SWITCHES);
            bail!("unknown key `contract_config.{key}`; {advice}");
        }
        case.set(&key, Some(value), "contract_config")?;
    }

    let family = case.take_one_of("reference_family", &REFERENCE_FAMILIES)?;
    let is_rendered = case.get("prompt").as_str().is_some_and(|it| it.contains("<|im_start|>"));
    settings.may_think = family == QWEN3_5_CHAT;
    if family == QWEN3_5_CHAT || (family == QWEN3_CHAT && !is_rendered) {
        case.0.insert("use_chat_template".to_owned(), true.into());
        case.0.insert("enable_thinking".to_owned(), false.into());
    }
    Ok(())
}
