//! Rewrites the keys of TensorRT-Model-Connect's manifests as tpgate's own. A manifest that has none
//! of them is left as it is. `docs/trtmc.md` gives the meaning of each.

mod older;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tpgate_base::files;

/// Keys that steer that engine's build or launch, or are labels.
const IGNORED: &[&str] = &[
    "build_args",
    "build_cli_args",
    "core",
    "distributed_runtime",
    "dynamic_kv_cache",
    "e2e_min_free_gpu_memory_mib",
    "e2e_parallel_resource",
    "l0_replacement_reason",
    "notes",
    "oracle_level",
    "preflight_requirements",
    "reference_decode_modelopt_mixed",
    "regression",
    "runtime_config",
    "runtime_strategy",
    "strip_weights",
    "task_eval",
    "test_note",
    "trace_id",
    "user_contract",
];

/// The settings of a case that none of tpgate's own keys can express.
#[derive(Clone, Debug, Default)]
pub struct CaseSettings {
    pub bare_prompt_tokens: Option<usize>,
    pub min_bare_prompt_tokens: Option<usize>,
    /// Whether exactly `max_new_tokens` tokens must be generated.
    pub exact_length: bool,
    /// Whether `<think>` may be generated although thinking is off.
    pub may_think: bool,
    /// Whether the text must be compared with a golden's as well as with the expected answers.
    pub needs_golden: bool,
    /// Whether each rank of a log may have only one receipt for each run.
    pub one_receipt: bool,
    pub prefill_chunk: Option<usize>,
    /// The KV cache's budget in bytes.
    pub kv_cache_bytes: Option<usize>,
}

#[derive(Default)]
pub struct Translation {
    /// The settings of each case, in order.
    pub cases: Vec<CaseSettings>,
    pub ignored: Vec<String>,
}

/// The keys of a manifest or of one of its cases.
struct Keys<'a>(&'a mut Map<String, Value>);

impl Keys<'_> {
    fn get(&self, key: &str) -> &Value {
        self.0.get(key).unwrap_or(&Value::Null)
    }

    fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let value = self.0.shift_remove(key).unwrap_or_default();
        files::from_value(&value).with_context(|| format!("`{key}`"))
    }

    fn take_one_of(&mut self, key: &str, known: &[&str]) -> Result<String> {
        let Some(value) = self.take::<String>(key)? else { return Ok(String::new()) };
        let advice = || tpgate_base::text::suggest(&value, known.iter().copied());
        ensure!(known.contains(&value.as_str()), "`{key}` is {value:?}; {}", advice());
        Ok(value)
    }

    /// Gives `key` the value that `source` asks for, unless it has another one.
    fn set(&mut self, key: &str, value: Option<impl Into<Value>>, source: &str) -> Result<()> {
        let Some(value) = value.map(Into::into) else { return Ok(()) };
        let own = self.get(key);
        ensure!(
            own.is_null() || *own == value,
            "`{source}` asks for {value} and `{key}` is {own}; remove one of them"
        );
        self.0.insert(key.to_owned(), value);
        Ok(())
    }

    fn set_if_absent(&mut self, key: &str, value: Value) {
        if self.get(key).is_null() && !value.is_null() {
            self.0.insert(key.to_owned(), value);
        }
    }

    fn rename_count(&mut self, theirs: &str, ours: &str) -> Result<()> {
        let count: Option<usize> = self.take(theirs)?;
        self.set(ours, count, theirs)
    }

    fn ignore_keys(&mut self, ignored: &mut Vec<String>) {
        let given = IGNORED.iter().filter(|key| self.0.shift_remove(**key).is_some());
        ignored.extend(given.map(|key| key.to_string()));
    }
}

pub fn translate(manifest: &mut Value) -> Result<Translation> {
    let mut translation = Translation::default();
    let Some(top) = manifest.as_object_mut() else { return Ok(translation) };
    let mut top = Keys(top);
    let defaults = older::manifest(&mut top)?;
    top.ignore_keys(&mut translation.ignored);
    let is_qwen = top.get("family").as_str().is_some_and(|family| family.starts_with("qwen"));

    let cases = top.0.get_mut("testcases").and_then(Value::as_array_mut);
    for (index, case) in cases.into_iter().flatten().filter_map(Value::as_object_mut).enumerate() {
        let (mut case, mut settings) = (Keys(case), CaseSettings::default());
        let ignored = &mut translation.ignored;
        older::case(&mut case, defaults.as_ref(), &mut settings, ignored)
            .and_then(|()| oracles(&mut case, is_qwen, &mut settings))
            .with_context(|| format!("`testcases[{index}]`"))?;
        case.ignore_keys(ignored);
        translation.cases.push(settings);
    }
    translation.ignored.sort();
    translation.ignored.dedup();
    Ok(translation)
}

/// Rewrites a case's expected values.
fn oracles(case: &mut Keys, is_qwen: bool, settings: &mut CaseSettings) -> Result<()> {
    let answers_decide = case.take_one_of("reference", &["none", "hf"])? == "none";
    settings.needs_golden = case.take("require_answer_and_distance")? == Some(true);
    ensure!(
        !(answers_decide || settings.needs_golden) || !case.get("expected_answers").is_null(),
        "`reference` or `require_answer_and_distance` calls for `expected_answers`; add them"
    );
    settings.exact_length =
        case.take_one_of("reference_mode", &["hf", "contract_only"])? == "contract_only";
    let backend = case.take_one_of("reference_backend", &["hf_transformers", "invariant_only"])?;
    let has_reference = !(answers_decide || settings.exact_length || backend == "invariant_only");

    // Their `expected_prompt_tokens` may leave out the BOS, which Qwen's tokenizers do not add.
    settings.one_receipt = !case.get("expected_runtime_prefill_tokens").is_null();
    let counts_bare_prompt = match case.get("use_chat_template") == true {
        true => !has_reference,
        false => settings.one_receipt || !(has_reference || is_qwen),
    };
    if counts_bare_prompt {
        settings.bare_prompt_tokens = case.take("expected_prompt_tokens")?;
    }
    settings.min_bare_prompt_tokens = case.take("minimum_prompt_tokens")?;
    case.rename_count("expected_runtime_prefill_tokens", "expected_prompt_tokens")?;
    case.rename_count("expected_runtime_kv_cache_rows", "expected_kv_cache_rows")?;

    if let Some(size) = case.take::<Value>("kv_cache_size")? {
        match size.as_str().map_or_else(|| size.to_string(), str::to_owned).trim().parse() {
            Ok(bytes @ 1..) => settings.kv_cache_bytes = Some(bytes),
            _ => bail!("`kv_cache_size` is {size}; give a number of bytes"),
        }
    }
    Ok(())
}
