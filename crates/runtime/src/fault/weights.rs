//! Faults in the weights that a rank loads.

use anyhow::Result;
use tpgate_base::ids::Expert;
use tpgate_checkpoint::{
    Scales,
    layout::{Axis, ExpertMatrix, Projection, Role, TensorSlice, TensorSpec},
};
use tpgate_manifest::fault::Kind;
use tpgate_model::WeightSource;
use tpgate_numerics::weight::Weight;

use super::Faulty;

impl WeightSource for Faulty<'_, &dyn WeightSource> {
    fn read(&self, spec: &TensorSpec, slice: &TensorSlice) -> Result<Weight> {
        let Faulty(inner, injector) = self;
        let (correct, checkpoint) = (inner.read(spec, slice)?, injector.checkpoint);
        let target = injector
            .target
            .filter(|(fault, site)| fault.kind.affects_weights() && site.layer == spec.site.layer);
        let Some((fault, site)) = target else { return Ok(correct) };
        // A tied LM head is loaded as the embedding, so tensors are matched by name.
        let specs = checkpoint.layout.at(&checkpoint.config, site);
        let Some(targeted) = specs.iter().find(|targeted| targeted.name == spec.name) else {
            return Ok(correct);
        };
        let (mut corrupted, row, total) = (correct.clone(), correct.rows / 2, spec.shape[0]);
        let with_role = |role| specs.iter().find(|other| other.role == role);
        let is_output = || match targeted.role {
            Role::Expert(Expert::Routed(expert), ExpertMatrix::Down) => {
                injector.affects_expert(expert)
            }
            role => role == Role::Out,
        };
        match fault.kind {
            Kind::ZeroRow if is_output() => {
                corrupted.set(row * correct.cols, &vec![0.0; correct.cols])
            }
            Kind::FlipBit if is_output() => {
                corrupted.bytes_mut()
                    [(row * correct.cols + correct.cols / 3) * correct.precision.bytes()] ^= 1;
            }
            Kind::WrongHeads
                if targeted.rows == Axis::Kv
                    || targeted.role == Role::Weight(Projection::KvBProj) =>
            {
                let dim = total / checkpoint.config.num_key_value_heads;
                let next = slice.rows[0].clone().step_by(dim).map(|first| (first + dim) % total);
                let rows = next.map(|first| first..first + dim).collect();
                corrupted = inner.read(spec, &TensorSlice { rows, ..slice.clone() })?;
            }
            Kind::Slab if targeted.rows == Axis::DeltaQkv => {
                let first = (injector.rank.0 * total / injector.parallelism.world)
                    .min(total - correct.rows);
                corrupted = inner.read(spec, &spec.row_slice(first..first + correct.rows))?;
            }
            Kind::ShiftExperts => {
                if let Role::Expert(Expert::Routed(expert), matrix) = targeted.role {
                    let role = |expert| with_role(Role::Expert(Expert::Routed(expert), matrix));
                    corrupted = inner.read(role(expert + 1).or(role(0)).unwrap_or(spec), slice)?;
                }
            }
            // Each column gets the scale that it would have if the shard began at a group's edge.
            Kind::SplitBlock if targeted.role.is_output() => {
                let first = slice.cols.start;
                self.misscale(spec, slice, &mut corrupted, |own, row, col| {
                    own.at(row, own.group_of[col - first % own.group_size])
                })?
            }
            Kind::IgnoreGIdx if targeted.role.is_output() => {
                self.misscale(spec, slice, &mut corrupted, |own, row, col| {
                    own.at(row, col / own.group_size)
                })?
            }
            // An engine that fuses two projections keeps the scales of only the first.
            Kind::FusedScale => {
                let first = match targeted.role {
                    Role::Weight(Projection::UpProj) => {
                        with_role(Role::Weight(Projection::GateProj))
                    }
                    Role::Weight(Projection::VProj) => with_role(Role::Weight(Projection::KProj)),
                    Role::Expert(expert, ExpertMatrix::Up) => {
                        with_role(Role::Expert(expert, ExpertMatrix::Gate))
                    }
                    _ => None,
                };
                if let Some(other) =
                    first.map(|it| checkpoint.tensors.scales(it)).transpose()?.flatten()
                {
                    self.misscale(spec, slice, &mut corrupted, |_, row, col| {
                        other.at(row, other.group_of[col])
                    })?
                }
            }
            _ => {}
        }
        if corrupted.bytes() != correct.bytes() {
            injector.mark_fired();
        }
        Ok(corrupted)
    }
}

impl Faulty<'_, &dyn WeightSource> {
    /// Gives each element of a quantised matrix the scale that `wrong` finds for its row and column.
    fn misscale(
        &self,
        spec: &TensorSpec,
        slice: &TensorSlice,
        weight: &mut Weight,
        wrong: impl Fn(&Scales, usize, usize) -> f32,
    ) -> Result<()> {
        let Some(scales) = self.1.checkpoint.tensors.scales(spec)? else { return Ok(()) };
        for (index, row) in slice.rows.iter().cloned().flatten().enumerate() {
            let rescale = |(col, value): (usize, f32)| {
                value * (wrong(&scales, row, col) / scales.at(row, scales.group_of[col]))
            };
            let values: Vec<f32> = slice.cols.clone().zip(weight.row(index)).map(rescale).collect();
            weight.set(index * weight.cols, &values);
        }
        Ok(())
    }
}
