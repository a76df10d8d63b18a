//! Lists the tensors of a block of experts.
//!
//! Each expert's three matrices are listed on their own, however they are stored. A part of a fused
//! tensor is named as Python would index it, as in `gate_up_proj[3, 512:1024]`.

use tpgate_base::ids::Expert;

use super::{Axis, FusedPart, Role, SpecBuilder};
use crate::{Config, moe::ExpertNames};

#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum ExpertMatrix {
    Gate,
    Up,
    Down,
}

/// Each layer's names in a checkpoint. `shape` gives that of one of its tensors, after any prefix.
pub(crate) fn expert_names<'a>(
    config: &Config,
    shape: impl Fn(&str) -> Option<&'a [usize]>,
) -> Vec<ExpertNames> {
    let Some(moe) = &config.moe else { return Vec::new() };
    let (mut names, hidden) = (moe.names, config.hidden_size);
    let shape =
        |layer: usize, name: &str| shape(&format!("layers.{layer}.{}.{name}", moe.names.block));
    let has = |layer, name: &str| shape(layer, name).is_some();
    if has(0, "router.weight") {
        names.router = "router";
    }
    if ExpertNames::QWEN.fused.iter().any(|name| has(0, name)) {
        names.fused = ExpertNames::QWEN.fused;
    }
    let of_layer = |layer: usize| {
        let separate =
            ["up_proj.weight", "up_proj.qweight", "up_proj.weight_packed", "down_proj.weight"];
        let is_separate = separate.iter().any(|name| has(layer, &format!("experts.0.{name}")));
        let has_fused = names.fused.iter().any(|name| has(layer, name));
        // At most one of the two is square, and so looks the same either way.
        let mut usual = names.fused.iter().zip([[2 * moe.width, hidden], [hidden, moe.width]]);
        let is_transposed = names.is_transposed
            && usual.any(|(name, [rows, cols])| {
                rows != cols && shape(layer, name) == Some(&[moe.experts, cols, rows])
            });
        let is_fused = has_fused || names.is_fused && !is_separate;
        ExpertNames { is_fused, is_transposed, ..names }
    };
    (0..config.layers.len()).map(of_layer).collect()
}

impl SpecBuilder<'_> {
    pub(super) fn experts(&mut self, names: &ExpertNames) {
        let config = self.config;
        let Some(moe) = &config.moe else { return };
        let hidden = Axis::Replicated(config.hidden_size);
        let router = format!("{}.weight", names.router);
        self.add_in_module(&router, Role::Router, &[Axis::Replicated(moe.experts), hidden]);
        if moe.shared_width > 0 {
            let name = "shared_expert_gate.weight";
            self.add_in_module(name, Role::SharedGate, &[Axis::Replicated(1), hidden]);
        }
        for expert in moe.all() {
            for matrix in [ExpertMatrix::Gate, ExpertMatrix::Up, ExpertMatrix::Down] {
                let axes = match matrix {
                    ExpertMatrix::Down => [hidden, Axis::Expert(expert)],
                    ExpertMatrix::Gate | ExpertMatrix::Up => [Axis::Expert(expert), hidden],
                };
                let name = match expert {
                    Expert::Routed(index) => format!("experts.{index}.{matrix}_proj.weight"),
                    Expert::Shared => format!("shared_expert.{matrix}_proj.weight"),
                };
                self.add_in_module(&name, Role::Expert(expert, matrix), &axes);
                if let Some(index) = expert.index().filter(|_| names.is_fused) {
                    self.fuse_last(names, index, matrix);
                }
            }
        }
    }

    /// Makes the latest matrix a part of a fused tensor.
    fn fuse_last(&mut self, names: &ExpertNames, expert: usize, matrix: ExpertMatrix) {
        let (Some(spec), Some(moe)) = (self.specs.last_mut(), &self.config.moe) else { return };
        let (rows, is_down) = (spec.shape[0], matrix == ExpertMatrix::Down);
        let tensor = format!("{}.{}", self.module, names.fused[usize::from(is_down)]);
        let first_row = if matrix == ExpertMatrix::Up { rows } else { 0 };
        spec.name = match is_down {
            true => format!("{tensor}[{expert}]"),
            false => format!("{tensor}[{expert}, {first_row}:{}]", first_row + rows),
        };
        let mut shape = vec![moe.experts, if is_down { rows } else { 2 * rows }, spec.shape[1]];
        if names.is_transposed {
            shape.swap(1, 2);
        }
        let rows = spec.row_slice(first_row..first_row + rows).rows;
        let (expert, is_transposed) = (Some(expert), names.is_transposed);
        spec.fused = Some(FusedPart { tensor, shape, expert, rows, is_transposed });
    }
}
