//! The supported model families, and which of them a config belongs to. To add a family, add an
//! entry to `FAMILIES`.

use anyhow::{Result, bail};
use serde_json::Value;
use tpgate_base::refusal::RefusalKind::Unsupported;

/// Where a family's linear layers have biases.
#[derive(Clone, Copy, PartialEq)]
pub enum Biases {
    /// There are none, whatever the config says.
    Never,
    /// The q, k and v projections always have biases, whatever the config says.
    Qkv,
    /// The q, k and v projections have biases unless the config clears `qkv_bias`.
    QkvByDefault,
    /// All four attention projections have biases if the config sets `attention_bias`.
    Attention,
    /// As for `Attention`, and the MLP projections have biases if the config sets `mlp_bias`.
    AttentionAndMlp,
}

/// What switches on sliding attention in a family.
#[derive(Clone, Copy, PartialEq)]
pub enum Windows {
    /// Nothing does, but transformers' KV cache keeps only `sliding_window` tokens if that is set.
    OnlyInCache,
    /// Every layer slides unless `sliding_window` is null.
    UnlessNull,
    /// `use_sliding_window` does, for the layers from `max_window_layers` on.
    Optional,
    /// `use_sliding_window` does.
    IfAsked,
    Never,
}

/// What differs among the families that have experts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Experts {
    /// It may have dense layers too, and `norm_topk_prob` says whether weights are renormalised.
    Qwen3,
    /// As for `Qwen3`, with a shared expert.
    Qwen2,
    /// Every layer has experts and a shared expert, and the weights are renormalised.
    Qwen3_5,
    /// Every layer has experts of `intermediate_size` rows, and the weights are renormalised.
    Granite,
}

pub struct Family {
    pub name: &'static str,
    /// Another name that a manifest's `family` may use.
    pub alias: Option<&'static str>,
    /// Whether a model is of this family, given its `model_type` and its text model's config.
    matches_config: fn(&str, &Value) -> bool,
    pub biases: Biases,
    pub windows: Windows,
    pub qk_norm: bool,
    pub experts: Option<Experts>,
    /// Whether the config has factors for the embedding, attention, the residual and the logits.
    pub multipliers: bool,
    /// Whether most layers have a gated DeltaNet in place of attention.
    pub deltanet: bool,
    /// Whether `q_proj` also gives a gate for each head's output.
    pub gated_attention: bool,
    /// Whether a norm multiplies by one plus its weight.
    pub zero_centred_norms: bool,
    /// The default `partial_rotary_factor`, or `None` if the family always rotates whole heads.
    pub partial_rotary: Option<f64>,
    /// What transformers assumes for a config without `max_position_embeddings`.
    pub max_positions: usize,
    /// What transformers assumes for a config without `head_dim`. `None` means the hidden size
    /// divided by the number of heads.
    pub head_dim: Option<usize>,
    /// What transformers assumes for a config without `num_key_value_heads`. `None` means one for
    /// each query head.
    pub kv_heads: Option<usize>,
}

fn is_qwen3_5(model_type: &str) -> bool {
    matches!(model_type, "qwen3_5" | "qwen3_5_text")
}

fn is_qwen3_8(text: &Value) -> bool {
    text.get("output_gate_type").is_some() && text.get("mlp_only_layers").is_none()
}

const QWEN3: Family = Family {
    name: "qwen3",
    alias: Some("qwen"),
    matches_config: |model_type, _| model_type == "qwen3",
    biases: Biases::Attention,
    windows: Windows::Optional,
    qk_norm: true,
    experts: None,
    multipliers: false,
    deltanet: false,
    gated_attention: false,
    zero_centred_norms: false,
    partial_rotary: None,
    max_positions: 32768,
    head_dim: Some(128),
    kv_heads: None,
};

const QWEN3_5: Family = Family {
    name: "qwen3_5",
    alias: None,
    matches_config: |model_type, text| is_qwen3_5(model_type) && !is_qwen3_8(text),
    windows: Windows::Never,
    deltanet: true,
    gated_attention: true,
    zero_centred_norms: true,
    partial_rotary: Some(0.25),
    head_dim: Some(256),
    ..QWEN3
};

const LLAMA: Family = Family {
    name: "llama",
    alias: None,
    matches_config: |model_type, _| model_type == "llama",
    biases: Biases::AttentionAndMlp,
    windows: Windows::OnlyInCache,
    max_positions: 2048,
    qk_norm: false,
    head_dim: None,
    ..QWEN3
};

const FAMILIES: &[Family] = &[
    LLAMA,
    Family {
        name: "mistral",
        alias: Some("llama"),
        matches_config: |model_type, _| model_type == "mistral",
        biases: Biases::Never,
        windows: Windows::UnlessNull,
        max_positions: 131_072,
        kv_heads: Some(8),
        ..LLAMA
    },
    Family {
        name: "qwen2",
        matches_config: |model_type, _| model_type == "qwen2",
        biases: Biases::Qkv,
        qk_norm: false,
        head_dim: None,
        ..QWEN3
    },
    QWEN3,
    QWEN3_5,
    Family {
        name: "qwen3_8",
        matches_config: |model_type, text| is_qwen3_5(model_type) && is_qwen3_8(text),
        ..QWEN3_5
    },
    Family {
        name: "qwen2_moe",
        alias: Some("qwen_moe"),
        matches_config: |model_type, _| model_type == "qwen2_moe",
        biases: Biases::QkvByDefault,
        windows: Windows::IfAsked,
        qk_norm: false,
        experts: Some(Experts::Qwen2),
        head_dim: None,
        kv_heads: Some(16),
        ..QWEN3
    },
    Family {
        name: "qwen3_moe",
        alias: Some("qwen_moe"),
        matches_config: |model_type, _| model_type == "qwen3_moe",
        windows: Windows::IfAsked,
        experts: Some(Experts::Qwen3),
        head_dim: None,
        kv_heads: Some(4),
        ..QWEN3
    },
    Family {
        name: "qwen3_5_moe",
        matches_config: |model_type, _| matches!(model_type, "qwen3_5_moe" | "qwen3_5_moe_text"),
        experts: Some(Experts::Qwen3_5),
        kv_heads: Some(2),
        ..QWEN3_5
    },
    Family {
        name: "granitemoe",
        alias: Some("granite_moe"),
        matches_config: |model_type, _| model_type == "granitemoe",
        biases: Biases::Attention,
        experts: Some(Experts::Granite),
        multipliers: true,
        ..LLAMA
    },
];

pub fn route(model_type: &str, text: &Value) -> Result<&'static Family> {
    route_among(FAMILIES, model_type, text)
}

fn route_among<'a>(table: &'a [Family], model_type: &str, text: &Value) -> Result<&'a Family> {
    let names =
        |families: &[&Family]| families.iter().map(|f| f.name).collect::<Vec<_>>().join(", ");
    let matching: Vec<&Family> =
        table.iter().filter(|f| (f.matches_config)(model_type, text)).collect();
    match matching[..] {
        [family] => Ok(family),
        [] => bail!(Unsupported.because(format!(
            "no family claims `model_type` {model_type:?}; use a text model of one of: {}",
            names(&table.iter().collect::<Vec<_>>())
        ))),
        _ => bail!(
            "`model_type` {model_type:?} is claimed by several families: {}",
            names(&matching)
        ),
    }
}

/// Whether `asked`, the `family` in a manifest, is the name or the alias of the family `name`.
pub fn has_name_or_alias(name: &str, asked: &str) -> bool {
    let asked = asked.to_lowercase();
    name == asked || FAMILIES.iter().any(|f| f.name == name && f.alias == Some(&asked))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_gate_type_and_the_mlp_list_tell_qwen3_8_from_qwen3_5() {
        let name = |text| route("qwen3_5", &text).unwrap().name;
        assert_eq!(name(json!({"output_gate_type": "swish"})), "qwen3_8");
        assert_eq!(name(json!({"output_gate_type": "swish", "mlp_only_layers": []})), "qwen3_5");
        assert_eq!(name(json!({})), "qwen3_5");
        assert!(has_name_or_alias("qwen2", "qwen") && !has_name_or_alias("qwen3_5", "qwen"));
    }

    #[test]
    fn a_config_that_matches_two_families_is_an_error_that_names_both() {
        let table = [QWEN3, Family { name: "rival", ..QWEN3 }];
        let error = route_among(&table, "qwen3", &json!({})).err().unwrap();
        assert!(error.to_string().ends_with("qwen3, rival"));
    }
}
