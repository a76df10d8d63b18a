//! Faults in loading a shard.

use anyhow::Result;
use tpgate_checkpoint::layout::Role;
use tpgate_checkpoint::layout::{Axis, TensorSlice, TensorSpec};
use tpgate_manifest::fault::Kind;
use tpgate_model::Weights;
use tpgate_numerics::weight::Weight;

use super::Faulty;

impl Weights for Faulty<'_, &dyn Weights> {
    fn read(&self, spec: &TensorSpec, cut: &TensorSlice) -> Result<Weight> {
        let Faulty(inner, injector) = self;
        let (honest, checkpoint) = (inner.read(spec, cut)?, injector.checkpoint);
        let Some((fault, site)) = injector.aim else { return Ok(honest) };
        // A tied head is loaded as the embedding, so tensors are matched by name.
        let specs = checkpoint.layout.at(&checkpoint.config, site);
        let Some(own) = specs.iter().find(|own| own.name == spec.name) else { return Ok(honest) };
        let (mut spoiled, row, total) = (honest.clone(), honest.rows / 2, spec.shape[0]);
        match fault.kind {
            Kind::ZeroRow if own.role == Role::Out => {
                spoiled.set(row * honest.cols, &vec![0.0; honest.cols])
            }
            Kind::FlipBit if own.role == Role::Out => {
                spoiled.bytes_mut()
                    [(row * honest.cols + honest.cols / 3) * honest.precision.bytes()] ^= 1;
            }
            Kind::WrongHeads if own.rows == Axis::Kv => {
                let dim = checkpoint.config.head_dim;
                let next = cut.rows[0].clone().step_by(dim).map(|first| (first + dim) % total);
                spoiled = inner.read(
                    spec,
                    &TensorSlice {
                        rows: next.map(|first| first..first + dim).collect(),
                        ..cut.clone()
                    },
                )?;
            }
            Kind::Slab if own.rows == Axis::DeltaQkv => {
                let first = (injector.rank.0 * total / injector.world).min(total - honest.rows);
                spoiled = inner.read(spec, &spec.some_rows(first..first + honest.rows))?;
            }
            Kind::SplitBlock if own.role == Role::Out => self.misscale(spec, cut, &mut spoiled)?,
            _ => {}
        }
        if spoiled.bytes() != honest.bytes() {
            injector.fire();
        }
        Ok(spoiled)
    }
}

impl Faulty<'_, &dyn Weights> {
    /// Gives each column the FP8 scale that it would have if the shard began at a block's edge.
    fn misscale(&self, spec: &TensorSpec, cut: &TensorSlice, weight: &mut Weight) -> Result<()> {
        let checkpoint = self.1.checkpoint;
        let (Some([tall, wide]), None) =
            (checkpoint.config.weight_block_size, checkpoint.tensors.stored_as(&spec.name)?)
        else {
            return Ok(());
        };
        let scales = checkpoint.tensors.scales(&spec.name)?;
        for row in 0..weight.rows {
            let (scales, first) = (scales.row(row / tall), cut.cols.start);
            let wrong = |(col, value): (usize, f32)| {
                value * (scales[first / wide + col / wide] / scales[(first + col) / wide])
            };
            let values: Vec<f32> = weight.row(row).into_iter().enumerate().map(wrong).collect();
            weight.set(row * weight.cols, &values);
        }
        Ok(())
    }
}
