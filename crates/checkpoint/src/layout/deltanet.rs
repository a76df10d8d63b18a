//! Lists the tensors of a gated DeltaNet.

use std::ops::Range;

use super::{Axis, FusedPart, Projection, Role, SpecBuilder};
use crate::DeltaConfig;

impl SpecBuilder<'_> {
    pub(super) fn deltanet(&mut self) {
        let Some(delta) = self.config.deltanet else { return };
        let (values, heads) = (Axis::DeltaValue(delta.value_dim), Axis::DeltaValue(1));
        for (projection, rows) in [
            (Projection::InProjQkv, Axis::DeltaQkv),
            (Projection::InProjZ, values),
            (Projection::InProjA, heads),
            (Projection::InProjB, heads),
        ] {
            self.column_parallel(projection, rows, false);
            if delta.is_interleaved {
                self.interleave_last(delta, projection);
            }
        }
        let conv = [Axis::DeltaQkv, Axis::Replicated(1), Axis::Replicated(delta.taps)];
        self.add_in_module("conv1d.weight", Role::Conv1d, &conv);
        self.add_in_module("A_log", Role::ALog, &[heads]);
        self.add_in_module("dt_bias", Role::DtBias, &[heads]);
        self.add_in_module("norm.weight", Role::HeadNorm, &[Axis::Replicated(delta.value_dim)]);
        self.row_parallel("out_proj", values, false);
    }

    /// Makes the latest matrix a part of `in_proj_qkvz` or `in_proj_ba`, which have the rows that
    /// their names list for one key head after another. It is named as in `in_proj_ba.weight[a]`.
    fn interleave_last(&mut self, delta: DeltaConfig, projection: Projection) {
        let Some(spec) = self.specs.last_mut() else { return };
        let group = delta.value_heads / delta.key_heads;
        let (keys, values) = (delta.key_dim, group * delta.value_dim);
        let (qkvz, ba) = (("qkvz", &[keys, keys, values, values][..]), ("ba", &[group; 2][..]));
        let ((letters, sizes), own) = match projection {
            Projection::InProjQkv => (qkvz, 0..3),
            Projection::InProjZ => (qkvz, 3..4),
            Projection::InProjB => (ba, 0..1),
            _ => (ba, 1..2),
        };
        let for_each_head: usize = sizes.iter().sum();
        let runs = |part: usize| {
            let first = move |head| head * for_each_head + sizes[..part].iter().sum::<usize>();
            (0..delta.key_heads).map(move |head| first(head)..first(head) + sizes[part])
        };
        let rows: Vec<Range<usize>> = own.clone().flat_map(runs).collect();
        let tensor = format!("{}.in_proj_{letters}.weight", self.module);
        let shape = vec![delta.key_heads * for_each_head, spec.width()];
        spec.name = format!("{tensor}[{}]", &letters[own]);
        spec.fused =
            Some(FusedPart { tensor, shape, expert: None, rows, step: 1, is_transposed: false });
    }
}
