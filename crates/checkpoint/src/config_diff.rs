//! Compares two configs by what they compute, and names the keys that make the difference.

use std::collections::BTreeMap;

use serde_json::Value;
use tpgate_base::text;

use super::config::{Config, is_irrelevant_key};

/// A config's settings that decide the logits for given weights and tokens, or `None` if the config
/// is refused. The stored type is only a default for the precision, and the context length matters
/// only through the rope frequencies.
fn maths(json: &Value) -> Option<BTreeMap<String, String>> {
    let config =
        Config { dtype: None, max_position_embeddings: usize::MAX, ..Config::parse(json).ok()? };
    config.fields().ok()
}

/// Adds each value that is not an object to `leaves`, under a name such as `rope_scaling.factor`.
fn flatten(prefix: &str, json: &Value, leaves: &mut BTreeMap<String, String>) {
    for (key, value) in json.as_object().into_iter().flatten() {
        // The base of rope means the same beside `rope_parameters` as inside them.
        let own =
            if key == "rope_theta" { &prefix.replace("rope_parameters.", "") } else { prefix };
        match value {
            Value::Object(_) => flatten(&format!("{prefix}{key}."), value, leaves),
            // The other keys that have no effect are left out, but `model_type` picks the family.
            _ if value.is_null() || (is_irrelevant_key(key) && key != "model_type") => {}
            _ => drop(leaves.insert(format!("{own}{key}"), value.to_string())),
        }
    }
}

/// Describes each key in which `own` differs from `other`. The list is empty if both compute the
/// same, however differently they are written.
pub fn config_differences(own: &Value, other: &Value) -> Vec<String> {
    if maths(own) == maths(other) {
        return Vec::new();
    }
    let [own, other] = [own, other].map(|json| {
        let mut leaves = BTreeMap::new();
        flatten("", json, &mut leaves);
        leaves
    });
    let mut lines = text::differences(&own, &other);
    if lines.is_empty() {
        lines
            .push("a key, such as `sliding_window`, is null in one and absent in the other".into());
    }
    lines
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn config(changes: Value) -> Value {
        let usual = json!({
            "model_type": "qwen3", "vocab_size": 9, "hidden_size": 8, "intermediate_size": 8,
            "num_hidden_layers": 1, "num_attention_heads": 2, "rope_theta": 1e6,
        });
        tpgate_testing::files::merged(usual, &changes)
    }

    fn differences(changes: Value) -> Vec<String> {
        config_differences(&config(changes), &config(json!({})))
    }

    #[test]
    fn a_change_in_the_maths_is_named_by_its_key() {
        let base = differences(json!({"rope_theta": 5e5, "transformers_version": "5"}));
        assert_eq!(base, ["`rope_theta` is 500000.0 and not 1000000.0"]);
        let family = differences(json!({"model_type": "llama"}));
        assert_eq!(family, ["`model_type` is \"llama\" and not \"qwen3\""]);
        let scaled = differences(json!({"rope_scaling": {"rope_type": "linear", "factor": 2}}));
        assert_eq!(scaled[0], "`rope_scaling.factor` is 2 and not absent");
    }

    #[test]
    fn another_spelling_of_the_same_maths_is_no_difference() {
        let newer = json!({
            "rope_theta": null, "rope_parameters": {"rope_type": "default", "rope_theta": 1_000_000},
            "dtype": "bfloat16", "max_position_embeddings": 77, "rms_norm_eps": 1e-6,
        });
        assert!(differences(newer).is_empty());
    }
}
