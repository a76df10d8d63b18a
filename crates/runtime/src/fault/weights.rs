//! Faults in the weights that a rank loads.

use anyhow::Result;
use tpgate_checkpoint::layout::{Axis, Role, TensorSlice, TensorSpec};
use tpgate_manifest::fault::Kind;
use tpgate_model::WeightSource;
use tpgate_numerics::weight::Weight;

use super::Faulty;

impl WeightSource for Faulty<'_, &dyn WeightSource> {
    fn read(&self, spec: &TensorSpec, slice: &TensorSlice) -> Result<Weight> {
        let Faulty(inner, injector) = self;
        let (correct, checkpoint) = (inner.read(spec, slice)?, injector.checkpoint);
        let Some((fault, site)) = injector.target else { return Ok(correct) };
        // A tied LM head is loaded as the embedding, so tensors are matched by name.
        let specs = checkpoint.layout.at(&checkpoint.config, site);
        let Some(targeted) = specs.iter().find(|targeted| targeted.name == spec.name) else {
            return Ok(correct);
        };
        let (mut corrupted, row, total) = (correct.clone(), correct.rows / 2, spec.shape[0]);
        match fault.kind {
            Kind::ZeroRow if targeted.role == Role::Out => {
                corrupted.set(row * correct.cols, &vec![0.0; correct.cols])
            }
            Kind::FlipBit if targeted.role == Role::Out => {
                corrupted.bytes_mut()
                    [(row * correct.cols + correct.cols / 3) * correct.precision.bytes()] ^= 1;
            }
            Kind::WrongHeads if targeted.rows == Axis::Kv => {
                let dim = checkpoint.config.head_dim;
                let next = slice.rows[0].clone().step_by(dim).map(|first| (first + dim) % total);
                corrupted = inner.read(
                    spec,
                    &TensorSlice {
                        rows: next.map(|first| first..first + dim).collect(),
                        ..slice.clone()
                    },
                )?;
            }
            Kind::Slab if targeted.rows == Axis::DeltaQkv => {
                let first = (injector.rank.0 * total / injector.world).min(total - correct.rows);
                corrupted = inner.read(spec, &spec.row_slice(first..first + correct.rows))?;
            }
            Kind::SplitBlock if targeted.role == Role::Out => {
                self.misscale(spec, slice, &mut corrupted)?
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
    /// Gives each column the FP8 scale that it would have if the shard began at a block's edge.
    fn misscale(&self, spec: &TensorSpec, slice: &TensorSlice, weight: &mut Weight) -> Result<()> {
        let checkpoint = self.1.checkpoint;
        let (Some([block_rows, block_cols]), None) =
            (checkpoint.config.weight_block_size, checkpoint.tensors.stored_as(&spec.name)?)
        else {
            return Ok(());
        };
        let scales = checkpoint.tensors.scales(&spec.name)?;
        for row in 0..weight.rows {
            let (scales, first) = (scales.row(row / block_rows), slice.cols.start);
            let wrong = |(col, value): (usize, f32)| {
                value
                    * (scales[first / block_cols + col / block_cols]
                        / scales[(first + col) / block_cols])
            };
            let values: Vec<f32> = weight.row(row).into_iter().enumerate().map(wrong).collect();
            weight.set(row * weight.cols, &values);
        }
        Ok(())
    }
}
