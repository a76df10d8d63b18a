//! The settings of a mixture of experts.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::json;
use tpgate_base::ids::Expert;

use super::{config::MAX_WIDTH, family::Experts, fields::Fields};

const MAX_EXPERTS: usize = 2048;

#[derive(Clone, Debug, Serialize)]
pub struct MoeConfig {
    pub experts: usize,
    /// How many experts the router chooses for each token.
    pub top_k: usize,
    /// Whether the chosen experts' weights are scaled to add up to 1.
    pub renormalise: bool,
    /// The number of intermediate rows of each expert.
    pub width: usize,
    /// The same for the shared expert. It is 0 if there is none.
    pub shared_width: usize,
    /// The layers that have an MLP in place of experts.
    pub dense_layers: BTreeSet<usize>,
    #[serde(skip)]
    pub(super) kind: Experts,
}

impl MoeConfig {
    /// Returns `None` if the config leaves every layer dense. The defaults are transformers'.
    pub(super) fn read(fields: &mut Fields, kind: Experts, layers: usize) -> Result<Option<Self>> {
        let (experts, top_k, width, shared_width) = match kind {
            Experts::Qwen2 => (60, 4, Some(1408), Some(5632)),
            Experts::Qwen3 => (128, 8, Some(768), None),
            Experts::Qwen3_5 => (256, 8, Some(512), Some(512)),
            Experts::Granite => (8, 2, None, None),
        };
        let names = ["num_experts", "num_local_experts"];
        let counts: [Option<usize>; 2] = [fields.optional(names[0])?, fields.optional(names[1])?];
        if let [Some(first), Some(second)] = counts {
            ensure!(first == second, "`{}` and `{}` differ; remove one", names[0], names[1]);
        }
        let key = names[usize::from(counts[0].is_none())];
        let experts = counts[0].or(counts[1]).unwrap_or(experts);
        ensure!(experts <= MAX_EXPERTS, "`{key}` is {experts}; it must be at most {MAX_EXPERTS}");

        let mut dense_layers = BTreeSet::new();
        let renormalise = if matches!(kind, Experts::Qwen2 | Experts::Qwen3) {
            let step = fields.size("decoder_sparse_step", Some(1), 1024)?;
            let listed: BTreeSet<usize> = fields.or("mlp_only_layers", BTreeSet::new())?;
            let is_dense =
                |at: &usize| experts == 0 || listed.contains(at) || !(at + 1).is_multiple_of(step);
            dense_layers.extend((0..layers).filter(is_dense));
            fields.or("norm_topk_prob", false)?
        } else {
            // transformers ignores these two keys here, and other engines do not.
            fields.require_one_of("decoder_sparse_step", &[json!(1)])?;
            fields.require_one_of("norm_topk_prob", &[json!(true)])?;
            true
        };
        if dense_layers.len() == layers {
            return Ok(None);
        }
        ensure!(experts > 0, "`{key}` is 0; it must be from 1 to {MAX_EXPERTS}");
        let top_k = fields.size("num_experts_per_tok", Some(top_k), experts)?;
        let width_key = if width.is_some() { "moe_intermediate_size" } else { "intermediate_size" };
        let width = fields.size(width_key, width, MAX_WIDTH)?;
        let shared_key = "shared_expert_intermediate_size";
        let shared_width = shared_width.map_or(Ok(0), |usual| fields.or(shared_key, usual))?;
        ensure!(shared_width <= MAX_WIDTH, "`{shared_key}` must be at most {MAX_WIDTH}");
        Ok(Some(Self { experts, top_k, renormalise, width, shared_width, dense_layers, kind }))
    }

    /// The routed experts in order, and then the shared one if there is one.
    pub fn all(&self) -> impl Iterator<Item = Expert> + use<> {
        (0..self.experts)
            .map(Expert::Routed)
            .chain((self.shared_width > 0).then_some(Expert::Shared))
    }

    pub fn width_of(&self, expert: Expert) -> usize {
        if expert == Expert::Shared { self.shared_width } else { self.width }
    }
}
