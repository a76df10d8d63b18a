//! Runs a block's experts. The tokens are grouped by expert, so that each expert's matrices are
//! multiplied once.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use tpgate_base::ids::Expert;
use tpgate_numerics::{Values, routing::Route};

use crate::{Activation, Kernels, Matrix, Operands, Quantizer, Tensor};

/// One expert, or some of its intermediate rows.
#[derive(Clone)]
pub struct ExpertWeights {
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
    /// The `block` of [`Kernels::partial`].
    pub block: usize,
    /// How the input of the first two matrices is quantised, and that of the last.
    pub inputs: [Option<Quantizer>; 2],
}

/// Gives an expert's weights, or `None` if this rank has no part of that expert.
pub type Experts<'a> = dyn Fn(Expert) -> Result<Option<ExpertWeights>> + 'a;

/// For each expert on the routes, the indices of its tokens and their weights.
pub fn group_by_expert(routes: &[Route]) -> BTreeMap<Expert, (Vec<usize>, Vec<f32>)> {
    let mut groups = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
    for (row, route) in routes.iter().enumerate() {
        for &(expert, weight) in &route.experts {
            groups.entry(expert).or_default().extend([(row, weight)]);
        }
    }
    groups
}

pub(super) fn zero_partial<K: Kernels + ?Sized>(k: &K, rows: usize, cols: usize) -> Result<Tensor> {
    let zeros = match k.numerics().exact {
        true => Values::Fixed(vec![0; rows * cols]),
        false => Values::Real(vec![0.0; rows * cols]),
    };
    k.upload(rows, cols, zeros)
}

pub(super) fn run<K: Kernels + ?Sized>(
    k: &K,
    x: &Tensor,
    routes: &[Route],
    experts: &Experts,
) -> Result<Tensor> {
    ensure!(routes.len() == x.rows, "{} tokens have {} routes", x.rows, routes.len());
    let mut total = zero_partial(k, x.rows, x.cols)?;
    for (expert, (rows, weights)) in group_by_expert(routes) {
        let Some(ExpertWeights { gate, up, down, block, inputs }) = experts(expert)? else {
            continue;
        };
        let quantized =
            |x: Tensor, at: usize| inputs[at].map_or(Ok(x.clone()), |it| k.quantize(&x, it));
        let x = quantized(k.gather_rows(x, &rows)?, 0)?;
        let active =
            k.gate(&k.linear(&x, &up, None)?, &k.linear(&x, &gate, None)?, Activation::Silu)?;
        // The weights are applied before the down projection, since what follows it must be a plain
        // sum for exact mode to be independent of the sharding.
        let x = &k.scale_rows(&quantized(active, 1)?, &weights)?;
        let output = k.partial(Operands { x, w: &down, bias: None }, block)?;
        k.index_add(&mut total, &rows, &output)?;
    }
    Ok(total)
}
