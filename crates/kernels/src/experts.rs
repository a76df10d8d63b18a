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
    pub input: ExpertInput,
    pub down: ExpertOutput,
}

/// The gate and up projections of an expert, each with its bias if it has one.
#[derive(Clone)]
pub struct ExpertInput {
    pub gate: (Matrix, Option<Tensor>),
    pub up: (Matrix, Option<Tensor>),
    pub activation: Activation,
    pub quantizer: Option<Quantizer>,
}

/// Some columns of an expert's down projection.
#[derive(Clone)]
pub struct ExpertOutput {
    pub weight: Matrix,
    /// It is a matrix of one column, and only the first columns come with it.
    pub bias: Option<Matrix>,
    /// The `block` of [`Kernels::partial`].
    pub block: usize,
    pub quantizer: Option<Quantizer>,
}

fn quantized<K: Kernels + ?Sized>(k: &K, x: &Tensor, how: Option<Quantizer>) -> Result<Tensor> {
    how.map_or_else(|| Ok(x.clone()), |it| k.quantize(x, it))
}

impl ExpertInput {
    pub fn apply<K: Kernels + ?Sized>(&self, k: &K, x: &Tensor) -> Result<Tensor> {
        let x = quantized(k, x, self.quantizer)?;
        let project = |(w, bias): &(Matrix, Option<Tensor>)| k.linear(&x, w, bias.as_ref());
        k.gate(&project(&self.up)?, &project(&self.gate)?, self.activation)
    }
}

impl ExpertOutput {
    /// The rows' `weights` are applied before the projection, since what follows it must be a plain
    /// sum for exact mode to be independent of the sharding.
    pub fn partial<K: Kernels + ?Sized>(
        &self,
        k: &K,
        x: &Tensor,
        weights: &[f32],
    ) -> Result<Tensor> {
        let x = &k.scale_rows(&quantized(k, x, self.quantizer)?, weights)?;
        let mut output = k.partial(Operands { x, w: &self.weight, bias: None }, self.block)?;
        if let Some(w) = &self.bias {
            let x =
                &k.scale_rows(&k.upload(x.rows, 1, Values::Real(vec![1.0; x.rows]))?, weights)?;
            let weighted = k.partial(Operands { x, w, bias: None }, self.block)?;
            k.index_add(&mut output, &Vec::from_iter(0..x.rows), &weighted)?;
        }
        Ok(output)
    }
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
        let Some(ExpertWeights { input, down }) = experts(expert)? else { continue };
        let active = input.apply(k, &k.gather_rows(x, &rows)?)?;
        k.index_add(&mut total, &rows, &down.partial(k, &active, &weights)?)?;
    }
    Ok(total)
}
