//! Moves the reference's residual towards the one that the engine's keys and values came from.
//!
//! Those are a linear image of the normalised residual, so this is a ridge regression. The rest of
//! the residual does not show in this layer, and stays as the reference has it.

use anyhow::{Context, Result};
use rayon::prelude::*;
use tpgate_checkpoint::layout::Role;
use tpgate_kernels::{Kernels, Matrix, Tensor, cpu::Path};
use tpgate_model::{RmsNorm, WeightSource};
use tpgate_numerics::{precision::Precision, weight::Weight};

use super::view::{Expected, Source, View};
use crate::{recording::Auditor, sample::dot};

/// The ridge, as a share of the mean square of a channel's weights. It keeps the cache's own
/// rounding from being taken for a difference in the residual.
const RIDGE: f32 = 0.1;
/// A wider cache has only some of its channels used, since the regression's cost is cubic in them.
const MAX_CHANNELS: usize = 2048;

pub struct Pull {
    /// It takes the errors of every `stride`th channel to a change in the normalised residual.
    matrix: Matrix,
    stride: usize,
    /// For the keys and for the values, if they are normalised, the size that each head's is taken to
    /// have before that.
    sizes: [Vec<f32>; 2],
}

fn root_mean_square(values: &[f32]) -> f32 {
    (dot(values, values) / values.len() as f64).sqrt() as f32
}

/// Inverts a symmetric matrix that is positive definite, in place, by Gauss-Jordan elimination.
fn invert(matrix: &mut [f32], size: usize) {
    for at in 0..size {
        let own = &mut matrix[at * size..][..size];
        let factor = std::mem::replace(&mut own[at], 1.0).recip();
        own.iter_mut().for_each(|it| *it *= factor);
        let pivot = own.to_vec();
        let others = matrix.par_chunks_mut(size).with_min_len(512).enumerate();
        others.filter(|(row, _)| *row != at).for_each(|(_, row)| {
            let factor = std::mem::take(&mut row[at]);
            Path::detect().run(
                #[inline(always)]
                || row.iter_mut().zip(&pivot).for_each(|(it, pivot)| *it -= factor * pivot),
            );
        });
    }
}

impl Pull {
    /// There is none at the last view.
    pub fn new(auditor: &Auditor, view: &View) -> Result<Option<Self>> {
        let Source::Cache(norm, attention) = view.source else { return Ok(None) };
        let (k, hidden, dims) =
            (auditor.k, auditor.hidden(), auditor.checkpoint.config.cache_shape().dims);
        let gains =
            |norm: &RmsNorm, width| k.read(&norm.apply(k, &k.tensor(1, width, vec![1.0; width])?)?);
        let (reference, of_input, mut rows) =
            (auditor.reference(), gains(norm, hidden)?, Vec::new());
        let (mut scales, mut sizes) = (view.scales.clone(), [Vec::new(), Vec::new()]);
        for (half, (projection, own)) in attention.cached_rows().into_iter().enumerate() {
            let (specs, first, dim) = (reference.specs(view.site), rows.len(), dims[half]);
            let spec =
                specs.iter().find(|it| it.role == Role::Weight(projection)).context("no weight")?;
            let weight = reference.weights().read(spec, &spec.whole())?;
            for row in own.unwrap_or_else(|| (0..weight.rows).collect()) {
                rows.extend(weight.row(row).iter().zip(&of_input).map(|(it, gain)| it * gain));
            }
            let Some(norm) = attention.cached_norms()[half] else { continue };
            let (gains, heads) = (gains(norm, dim)?, rows[first..].chunks_exact(dim * hidden));
            sizes[half]
                .extend(heads.map(|it| (root_mean_square(it) * (hidden as f32).sqrt()).max(1e-20)));
            for (at, scale) in scales[first / hidden..rows.len() / hidden].iter_mut().enumerate() {
                *scale *= gains[at % dim] / sizes[half][at / dim];
            }
        }
        let stride = view.width.div_ceil(MAX_CHANNELS);
        let used = rows.chunks_exact(hidden).zip(scales).step_by(stride);
        let seen = Vec::from_iter(used.flat_map(|(row, by)| row.iter().map(move |it| it * by)));
        Ok(Some(Self { matrix: solve(k, seen, hidden)?, stride, sizes }))
    }

    /// `x` is the residual that gave `expected`.
    pub fn apply(
        &self,
        k: &dyn Kernels,
        x: &Tensor,
        expected: &Expected,
        recorded: &[f32],
    ) -> Result<Tensor> {
        let mut errors =
            Vec::from_iter(recorded.iter().zip(&expected.rows).map(|(got, it)| got - it));
        let width = errors.len() / x.rows;
        for (half, sizes) in self.sizes.iter().enumerate().filter(|it| !it.1.is_empty()) {
            let (own, first) = (&expected.projected[half], half * expected.projected[0].cols);
            let (raw, dim) = (k.read(own)?, own.cols / sizes.len());
            let heads = errors
                .chunks_exact_mut(width)
                .flat_map(|row| row[first..][..own.cols].chunks_exact_mut(dim));
            for ((errors, raw), usual) in heads.zip(raw.chunks_exact(dim)).zip(sizes.iter().cycle())
            {
                let factor = root_mean_square(raw) / usual;
                errors.iter_mut().for_each(|it| *it *= factor);
            }
        }
        if self.stride > 1 {
            errors = errors
                .chunks_exact(width)
                .flat_map(|row| row.iter().copied().step_by(self.stride))
                .collect();
        }
        Precision::Bf16.round_all(&mut errors);
        let change = k.logits(&k.tensor(x.rows, self.matrix.cols, errors)?, &self.matrix)?;
        let sizes =
            Vec::from_iter(k.download(x)?.real().chunks_exact(x.cols).map(root_mean_square));
        k.add(x, &k.scale_rows(&change, &sizes)?)
    }
}

/// `Sᵀ(SSᵀ + ridge)⁻¹`, for a matrix `S` of `hidden` columns. It and what it is applied to are in
/// bf16, since they give only a small correction.
fn solve(k: &dyn Kernels, seen: Vec<f32>, hidden: usize) -> Result<Matrix> {
    let size = seen.len() / hidden;
    let load = |rows, cols, precision, values: &[f32]| {
        k.load(Weight::from_f32(rows, cols, precision, values))
    };
    let transposed = Vec::from_iter((0..seen.len()).map(|at| seen[at % size * hidden + at / size]));
    let matrix = load(size, hidden, Precision::Fp32, &seen)?;
    let mut gram = k.read(&k.logits(&k.tensor(size, hidden, seen)?, &matrix)?)?;
    let mean = gram.iter().step_by(size + 1).sum::<f32>() / size as f32;
    gram.iter_mut().step_by(size + 1).for_each(|it| *it += (RIDGE * mean).max(1e-20));
    invert(&mut gram, size);
    let inverse = load(size, size, Precision::Fp32, &gram)?;
    let solved = k.read(&k.logits(&k.tensor(hidden, size, transposed)?, &inverse)?)?;
    load(hidden, size, Precision::Bf16, &solved)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_matrix_is_inverted() {
        let mut matrix = [2.0, -1.0, 0.0, -1.0, 2.0, -1.0, 0.0, -1.0, 2.0];
        super::invert(&mut matrix, 3);
        let inverse = [3.0, 2.0, 1.0, 2.0, 4.0, 2.0, 1.0, 2.0, 3.0];
        assert!(matrix.iter().zip(inverse).all(|(got, it)| (got - it / 4.0).abs() < 1e-6));
    }
}
