//! The settings of a mixture of experts.

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::json;
use tpgate_base::ids::Expert;

use super::{config::MAX_WIDTH, fields::Fields};

pub(super) const MAX_EXPERTS: usize = 2048;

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
    /// Whether the router and each expert's projections have biases.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_biases: bool,
    /// Without it, the weights come from a softmax, and the shared expert has a gate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grouped: Option<GroupedRouter>,
    #[serde(skip)]
    pub(super) names: ExpertNames,
}

/// A router that weighs experts by sigmoid scores, and chooses within the best groups of them.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct GroupedRouter {
    pub groups: usize,
    pub top_groups: usize,
    /// It multiplies the weight of every routed expert.
    pub factor: f32,
}

impl GroupedRouter {
    pub(super) fn read(fields: &mut Fields, moe: &MoeConfig) -> Result<Self> {
        // A group's score is the sum of its two best.
        let groups = fields.size("n_group", Some(1), (moe.experts / 2).max(1))?;
        ensure!(moe.experts.is_multiple_of(groups), "`n_group` must divide `n_routed_experts`");
        let top_groups = fields.size("topk_group", Some(1), groups)?;
        ensure!(
            moe.top_k <= top_groups * moe.experts / groups,
            "`num_experts_per_tok` is more than the experts of `topk_group` groups"
        );
        Ok(Self {
            groups,
            top_groups,
            factor: fields.positive("routed_scaling_factor", Some(1.0))? as f32,
        })
    }
}

/// What a checkpoint calls the parts of a block of experts.
#[derive(Clone, Copy, Debug)]
pub struct ExpertNames {
    pub block: &'static str,
    pub router: &'static str,
    /// The tensor with all experts' gate and up projections, and that with their down projections.
    pub fused: [&'static str; 2],
    /// Whether those are stored, in place of three tensors for each expert.
    pub is_fused: bool,
    /// Whether each expert's matrix in those is transposed. In a family's names, it is whether it may be.
    pub is_transposed: bool,
    /// Whether the rows of the gate and up projections take turns there.
    pub is_interleaved: bool,
}

impl ExpertNames {
    pub const QWEN: Self = Self {
        block: "mlp",
        router: "gate",
        fused: ["experts.gate_up_proj", "experts.down_proj"],
        is_fused: false,
        is_transposed: false,
        is_interleaved: false,
    };
}

/// What transformers assumes of a family's experts, for the keys that a config lacks.
pub(super) struct UsualExperts {
    pub experts: usize,
    pub top_k: usize,
    /// `None` means that `intermediate_size` gives it.
    pub width: Option<usize>,
    /// `None` means that the family has no shared expert.
    pub shared_width: Option<usize>,
    /// It is `norm_topk_prob`.
    pub renormalise: bool,
    pub names: ExpertNames,
}

impl UsualExperts {
    pub fn new(experts: usize, top_k: usize, width: Option<usize>) -> Self {
        Self {
            experts,
            top_k,
            width,
            shared_width: None,
            renormalise: false,
            names: ExpertNames::QWEN,
        }
    }

    /// Reads the number of experts, which may be 0.
    pub fn count(&self, fields: &mut Fields) -> Result<usize> {
        let names = ["num_experts", "num_local_experts"];
        let counts: [Option<usize>; 2] = [fields.optional(names[0])?, fields.optional(names[1])?];
        if let [Some(first), Some(second)] = counts {
            ensure!(first == second, "`{}` and `{}` differ; remove one", names[0], names[1]);
        }
        let key = names[usize::from(counts[0].is_none())];
        let experts = counts[0].or(counts[1]).unwrap_or(self.experts);
        ensure!(experts <= MAX_EXPERTS, "`{key}` is {experts}; it must be at most {MAX_EXPERTS}");
        Ok(experts)
    }

    pub fn read(
        &self,
        fields: &mut Fields,
        experts: usize,
        renormalise: bool,
    ) -> Result<MoeConfig> {
        let top_k = fields.size("num_experts_per_tok", Some(self.top_k), experts)?;
        let key = if self.width.is_some() { "moe_intermediate_size" } else { "intermediate_size" };
        let width = fields.size(key, self.width, MAX_WIDTH)?;
        let key = "shared_expert_intermediate_size";
        let shared_width = self.shared_width.map_or(Ok(0), |usual| fields.or(key, usual))?;
        ensure!(shared_width <= MAX_WIDTH, "`{key}` must be at most {MAX_WIDTH}");
        Ok(MoeConfig {
            experts,
            top_k,
            renormalise,
            width,
            shared_width,
            has_biases: false,
            grouped: None,
            names: self.names,
        })
    }

    /// For a family that has no dense layers, and always renormalises.
    pub fn read_for_every_layer(&self, fields: &mut Fields) -> Result<MoeConfig> {
        // transformers ignores these two keys here, and other engines do not.
        fields.require_one_of("decoder_sparse_step", &[json!(1)])?;
        fields.require_one_of("norm_topk_prob", &[json!(true)])?;
        let experts = self.count(fields)?;
        ensure!(experts > 0, "`num_experts` or `num_local_experts` is 0; it must be at least 1");
        self.read(fields, experts, true)
    }
}

impl MoeConfig {
    /// The routed experts in order, and then the shared one if there is one.
    pub fn all(&self) -> impl Iterator<Item = Expert> + use<> {
        let shared = (self.shared_width > 0).then_some(Expert::Shared);
        (0..self.experts).map(Expert::Routed).chain(shared)
    }

    pub fn width_of(&self, expert: Expert) -> usize {
        if expert == Expert::Shared { self.shared_width } else { self.width }
    }
}
