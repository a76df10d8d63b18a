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
        // Interleaved experts are transposed unless they are in MXFP4.
        let is_transposed = match names.is_interleaved {
            true => !has(layer, &format!("{}_blocks", names.fused[0])),
            false => is_transposed,
        };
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
        let bias = if moe.grouped.is_some() { "e_score_correction_bias" } else { "bias" };
        if moe.has_biases || moe.grouped.is_some() {
            self.add_in_module(
                &format!("{}.{bias}", names.router),
                Role::RouterBias,
                &[Axis::Replicated(moe.experts)],
            );
        }
        if moe.shared_width > 0 && moe.grouped.is_none() {
            let name = "shared_expert_gate.weight";
            self.add_in_module(name, Role::SharedGate, &[Axis::Replicated(1), hidden]);
        }
        for expert in moe.all() {
            let module = match expert {
                Expert::Routed(index) => format!("experts.{index}"),
                Expert::Shared if moe.grouped.is_some() => "shared_experts".to_owned(),
                Expert::Shared => "shared_expert".to_owned(),
            };
            let mut add = |matrix, name: &str, role, axes: &[Axis]| {
                self.add_in_module(&format!("{module}.{matrix}_proj.{name}"), role, axes);
                if let Some(index) = expert.index().filter(|_| names.is_fused) {
                    self.fuse_last(names, index, matrix);
                }
            };
            let (inner, all) =
                (Axis::Expert(expert), [ExpertMatrix::Gate, ExpertMatrix::Up, ExpertMatrix::Down]);
            for matrix in all {
                let axes =
                    if matrix == ExpertMatrix::Down { [hidden, inner] } else { [inner, hidden] };
                add(matrix, "weight", Role::Expert(expert, matrix), &axes);
            }
            for matrix in all.into_iter().filter(|_| moe.has_biases) {
                let rows =
                    if matrix == ExpertMatrix::Down { Axis::ExpertOutput(expert) } else { inner };
                add(matrix, "bias", Role::ExpertBias(expert, matrix), &[rows]);
            }
        }
    }

    /// Makes the latest matrix or bias a part of a fused tensor.
    fn fuse_last(&mut self, names: &ExpertNames, expert: usize, matrix: ExpertMatrix) {
        let (Some(spec), Some(moe)) = (self.specs.last_mut(), &self.config.moe) else { return };
        let (count, is_down) = (spec.shape[0], matrix == ExpertMatrix::Down);
        let ending = if spec.is_matrix() { "" } else { "_bias" };
        let tensor = format!("{}.{}{ending}", self.module, names.fused[usize::from(is_down)]);
        let second = usize::from(matrix == ExpertMatrix::Up);
        let (rows, step, index) = match (is_down, names.is_interleaved) {
            (true, _) => (0..count, 1, String::new()),
            (false, true) => (second..2 * count, 2, format!(", {second}::2")),
            (false, false) => {
                let rows = second * count..(second + 1) * count;
                (rows.clone(), 1, format!(", {}:{}", rows.start, rows.end))
            }
        };
        spec.name = format!("{tensor}[{expert}{index}]");
        let mut shape =
            [&[moe.experts, if is_down { count } else { 2 * count }], &spec.shape[1..]].concat();
        let is_transposed = names.is_transposed && spec.is_matrix();
        if is_transposed {
            shape.swap(1, 2);
        }
        let rows = spec.row_slice(rows).rows;
        spec.fused =
            Some(FusedPart { tensor, shape, expert: Some(expert), rows, step, is_transposed });
    }
}
