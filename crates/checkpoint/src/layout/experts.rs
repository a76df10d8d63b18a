//! Lists the tensors of a block of experts.
//!
//! Each expert's three matrices are listed on their own, however they are stored. A part of a fused
//! tensor is named as Python would index it, as in `gate_up_proj[3, 512:1024]`.

use std::collections::BTreeSet;

use tpgate_base::ids::Expert;

use super::{Axis, Role, SpecBuilder};
use crate::{Config, family::Experts};

#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum ExpertMatrix {
    Gate,
    Up,
    Down,
}

/// One expert's matrix within a tensor that holds all the experts'.
#[derive(Clone, Debug)]
pub struct FusedPart {
    pub tensor: String,
    pub shape: [usize; 3],
    pub expert: usize,
    /// Where the matrix begins among that expert's rows.
    pub first_row: usize,
}

/// What a checkpoint calls the parts of a block of experts.
#[derive(Clone, Debug)]
pub struct ExpertNames {
    pub(super) block: &'static str,
    router: &'static str,
    /// The fused gate and up projections, and the fused down projections.
    fused: [&'static str; 2],
    /// The layers whose experts are fused.
    fused_layers: BTreeSet<usize>,
}

const FUSED: [&str; 2] = ["experts.gate_up_proj", "experts.down_proj"];

impl ExpertNames {
    /// The names in a family's published checkpoints.
    pub(super) fn usual(config: &Config) -> Self {
        let every_layer = (0..config.layer_types.len()).collect();
        match config.moe.as_ref().map(|moe| moe.kind) {
            Some(Experts::Granite) => Self {
                block: "block_sparse_moe",
                router: "router.layer",
                fused: ["input_linear.weight", "output_linear.weight"],
                fused_layers: every_layer,
            },
            kind => Self {
                block: "mlp",
                router: "gate",
                fused: FUSED,
                fused_layers: if kind == Some(Experts::Qwen3_5) {
                    every_layer
                } else {
                    BTreeSet::new()
                },
            },
        }
    }

    /// The names that a checkpoint uses. `has` says whether it has a tensor, after any prefix.
    pub(crate) fn find(config: &Config, has: impl Fn(&str) -> bool) -> Self {
        let mut names = Self::usual(config);
        let (block, layers) = (names.block, 0..config.layer_types.len());
        let has = |layer: usize, name: &str| has(&format!("layers.{layer}.{block}.{name}"));
        if has(0, "router.weight") {
            names.router = "router";
        }
        if has(0, FUSED[0]) || has(0, FUSED[1]) {
            names.fused = FUSED;
        }
        for layer in layers {
            let separate = ["up_proj.weight", "up_proj.qweight", "down_proj.weight"];
            if names.fused.iter().any(|name| has(layer, name)) {
                names.fused_layers.insert(layer);
            } else if separate.iter().any(|name| has(layer, &format!("experts.0.{name}"))) {
                names.fused_layers.remove(&layer);
            }
        }
        names
    }
}

impl SpecBuilder<'_> {
    pub(super) fn experts(&mut self, names: &ExpertNames) {
        let config = self.config;
        let Some(moe) = &config.moe else { return };
        let hidden = Axis::Replicated(config.hidden_size);
        let router = format!("{}.weight", names.router);
        self.add_in_module(&router, Role::Router, Axis::Replicated(moe.experts), Some(hidden));
        if moe.shared_width > 0 {
            let name = "shared_expert_gate.weight";
            self.add_in_module(name, Role::SharedGate, Axis::Replicated(1), Some(hidden));
        }
        let is_fused = self.site.layer.is_some_and(|layer| names.fused_layers.contains(&layer.0));
        for expert in moe.all() {
            for matrix in [ExpertMatrix::Gate, ExpertMatrix::Up, ExpertMatrix::Down] {
                let (rows, cols) = match matrix {
                    ExpertMatrix::Down => (hidden, Axis::Expert(expert)),
                    ExpertMatrix::Gate | ExpertMatrix::Up => (Axis::Expert(expert), hidden),
                };
                let name = match expert {
                    Expert::Routed(index) => format!("experts.{index}.{matrix}_proj.weight"),
                    Expert::Shared => format!("shared_expert.{matrix}_proj.weight"),
                };
                self.add_in_module(&name, Role::Expert(expert, matrix), rows, Some(cols));
                if let Some(index) = expert.index().filter(|_| is_fused) {
                    self.fuse_last(names, moe.experts, index, matrix);
                }
            }
        }
    }

    /// Makes the latest matrix a part of a fused tensor.
    fn fuse_last(
        &mut self,
        names: &ExpertNames,
        experts: usize,
        expert: usize,
        matrix: ExpertMatrix,
    ) {
        let Some(spec) = self.specs.last_mut() else { return };
        let (rows, is_down) = (spec.shape[0], matrix == ExpertMatrix::Down);
        let tensor = format!("{}.{}", self.module, names.fused[usize::from(is_down)]);
        let first_row = if matrix == ExpertMatrix::Up { rows } else { 0 };
        spec.name = match is_down {
            true => format!("{tensor}[{expert}]"),
            false => format!("{tensor}[{expert}, {first_row}:{}]", first_row + rows),
        };
        let shape = [experts, if is_down { rows } else { 2 * rows }, spec.shape[1]];
        spec.fused = Some(FusedPart { tensor, shape, expert, first_row });
    }
}
