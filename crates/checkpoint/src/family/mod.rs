//! The supported model families, and which of them a config belongs to. Each file here reads a
//! family's own keys of `config.json`, and gives its layers. To add one, list it in `FAMILIES`.

mod deepseek_v3;
mod gemma3;
mod glm4_moe;
mod gpt_oss;
mod granite;
mod llama;
mod mistral;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_next;
mod qwen_vl;

use anyhow::{Result, bail, ensure};
use serde_json::Value;
use tpgate_base::refusal::RefusalKind::Unsupported;
use tpgate_numerics::activation::Activation;

use crate::{
    Config,
    fields::Fields,
    layer::{Attention, FeedForward, Layer, Mixer},
    moe::{ExpertNames, MoeConfig, UsualExperts},
};

const FAMILIES: &[Family] = &[
    llama::LLAMA,
    mistral::MISTRAL,
    qwen2::QWEN2,
    qwen3::QWEN3,
    qwen3_5::QWEN3_5,
    qwen3_5::QWEN3_8,
    qwen2::QWEN2_MOE,
    qwen3::QWEN3_MOE,
    qwen3_5::QWEN3_5_MOE,
    qwen3_next::QWEN3_NEXT,
    qwen_vl::QWEN2_5_VL,
    qwen_vl::QWEN3_VL,
    qwen_vl::QWEN3_VL_MOE,
    granite::GRANITE,
    granite::GRANITE_MOE,
    gemma3::GEMMA3,
    gpt_oss::GPT_OSS,
    deepseek_v3::DEEPSEEK_V3,
    glm4_moe::GLM4_MOE,
];

/// Gives this many layers. The config has the sizes that all families share, and is given any
/// others.
type Layers = fn(&mut Fields, &mut Config, usize) -> Result<Vec<Layer>>;

pub(crate) struct Family {
    pub name: &'static str,
    /// Another name that a manifest's `family` may use.
    alias: Option<&'static str>,
    /// Whether a model is of this family, given its `model_type` and its text model's config.
    /// Without it, the `model_type` must be the family's name.
    claims: Option<fn(&str, &Value) -> bool>,
    /// It rewrites a config, before the keys that all families share are read from it.
    pub prepare: Option<fn(&mut Fields) -> Result<()>>,
    pub layers: Layers,
    /// Whether its rope gives an image's tokens a position along each of several axes. A token of
    /// text has the same position along all of them, so that has no effect here.
    pub has_mrope: bool,
    /// The rest is what transformers assumes for keys that a config lacks. This is
    /// `max_position_embeddings`.
    pub positions: usize,
    /// `None` means the hidden size divided by the number of heads.
    pub head_dim: Option<usize>,
    /// `None` means one for each query head.
    pub kv_heads: Option<usize>,
    /// `None` means that the family always rotates whole heads.
    pub partial_rotary: Option<f64>,
    pub rope_theta: f64,
    pub rms_norm_eps: f64,
}

impl Family {
    fn claims(&self, model_type: &str, text: &Value) -> bool {
        self.claims.map_or(self.name == model_type, |it| it(model_type, text))
    }

    const fn new(name: &'static str, layers: Layers) -> Self {
        Self {
            name,
            alias: None,
            claims: None,
            prepare: None,
            layers,
            has_mrope: false,
            positions: 32768,
            head_dim: None,
            kv_heads: None,
            partial_rotary: None,
            rope_theta: 1e4,
            rms_norm_eps: 1e-6,
        }
    }
}

/// Whether a `model_type` is that of a model with a vision tower, or that of its text model alone.
fn is_named(model_type: &str, name: &str) -> bool {
    model_type.strip_suffix("_text").unwrap_or(model_type) == name
}

/// Dense layers, of which those have the window that `layer_types` or else `slides` says.
fn with_windows(
    fields: &mut Fields,
    (attention, window): (Attention, Option<usize>),
    count: usize,
    slides: impl Fn(usize) -> bool,
) -> Result<Vec<Layer>> {
    let listed = fields.layer_types(count, &["full_attention", "sliding_attention"])?;
    let slides = |at: usize| listed.as_ref().map_or(slides(at), |it| it[at] == "sliding_attention");
    ensure!(
        window.is_some() || listed.is_none() || !(0..count).any(slides),
        "`layer_types` has \"sliding_attention\", and `sliding_window` is null or switched off; correct one of them"
    );
    Ok((0..count)
        .map(|at| Layer::dense(Attention { window: window.filter(|_| slides(at)), ..attention }))
        .collect())
}

pub(crate) fn is_known(model_type: &str, text: &Value) -> bool {
    FAMILIES.iter().any(|it| it.claims(model_type, text))
}

pub(crate) fn route(model_type: &str, text: &Value) -> Result<&'static Family> {
    route_among(FAMILIES, model_type, text)
}

fn route_among<'a>(table: &'a [Family], model_type: &str, text: &Value) -> Result<&'a Family> {
    let names =
        |families: &[&Family]| families.iter().map(|f| f.name).collect::<Vec<_>>().join(", ");
    let matching = Vec::from_iter(table.iter().filter(|it| it.claims(model_type, text)));
    match matching[..] {
        [family] => Ok(family),
        [] => bail!(Unsupported.because(format!(
            "no family claims `model_type` {model_type:?}; `tpgate probe` can judge its server with transformers, but all else needs a text model of one of: {}",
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
        let table =
            [qwen3::QWEN3, Family { name: "rival", claims: Some(|_, _| true), ..qwen3::QWEN3 }];
        let error = route_among(&table, "qwen3", &json!({})).err().unwrap();
        assert!(error.to_string().ends_with("qwen3, rival"));
    }
}
