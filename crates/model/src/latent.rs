//! The projections of multi-head latent attention.
//!
//! An engine's cache has one row of each token for all heads: the part of the key that is rotated,
//! and a latent vector from which each head's value and the rest of its key follow. Here those are
//! expanded into ordinary heads. A head's rotated dimensions come first, as the rope kernel needs
//! them, and zeros make its key and its value equally wide.

use anyhow::Result;
use tpgate_checkpoint::{
    LatentConfig,
    layout::{Projection, Role},
};
use tpgate_kernels::{Kernels, Tensor};

use super::{
    layers::{ColumnParallelLinear, RmsNorm},
    weights::SiteWeights,
};

/// The two norms inside the block have this epsilon whatever the config says.
const EPSILON: f32 = 1e-6;

type Columns = Vec<Option<usize>>;

pub struct Latent {
    sizes: LatentConfig,
    /// The first projection of the queries and its norm, unless one projection gives them.
    q_a: Option<(ColumnParallelLinear, RmsNorm)>,
    q_b: ColumnParallelLinear,
    kv_a: ColumnParallelLinear,
    pub kv_norm: RmsNorm,
    kv_b: ColumnParallelLinear,
    /// Where each column of the heads comes from: those of the queries, the rotated and the other
    /// ones of the keys, and those of the values.
    columns: [Columns; 4],
    /// The columns of the attended heads that are not padding.
    outputs: Columns,
}

impl Latent {
    pub fn new(weights: &SiteWeights, sizes: LatentConfig, heads: usize) -> Result<Self> {
        let (dim, value_dim) = (weights.config.attention_dim(), weights.config.head_dim);
        let LatentConfig { rope_dim, nope_dim, .. } = sizes;
        let columns = |of: &dyn Fn(usize, usize) -> Option<usize>| {
            Vec::from_iter((0..heads * dim).map(|at| of(at / dim, at % dim)))
        };
        let unrotated = |at: usize| at.checked_sub(rope_dim).filter(|it| *it < nope_dim);
        let (order, of_kv) = (sizes.rotated_order(), nope_dim + value_dim);
        let query = |at: usize| order.get(at).map(|it| nope_dim + it).or(unrotated(at));
        let norm = |role| anyhow::Ok(RmsNorm { eps: EPSILON, ..weights.norm(role)? });
        let q_a = |_| anyhow::Ok((weights.linear(Projection::QAProj)?, norm(Role::QNorm)?));
        let q_b = if sizes.query_rank.is_some() { Projection::QBProj } else { Projection::QProj };
        Ok(Self {
            sizes,
            q_a: sizes.query_rank.map(q_a).transpose()?,
            q_b: weights.linear(q_b)?,
            kv_a: weights.linear(Projection::KvAProjWithMqa)?,
            kv_norm: norm(Role::LatentNorm)?,
            kv_b: weights.linear(Projection::KvBProj)?,
            columns: [
                columns(&|head, at| Some(head * (nope_dim + rope_dim) + query(at)?)),
                columns(&|_, at| (at < rope_dim).then_some(at)),
                columns(&|head, at| Some(head * of_kv + unrotated(at)?)),
                columns(&|head, at| (at < value_dim).then_some(head * of_kv + nope_dim + at)),
            ],
            outputs: (0..heads * dim).filter(|at| at % dim < value_dim).map(Some).collect(),
        })
    }

    /// They have not been rotated yet.
    pub fn queries(&self, k: &dyn Kernels, x: &Tensor) -> Result<Tensor> {
        let x = match &self.q_a {
            Some((q_a, norm)) => &norm.apply(k, &q_a.apply(k, x)?)?,
            None => x,
        };
        k.gather_cols(&self.q_b.apply(k, x)?, &self.columns[0])
    }

    /// The rows of the first projection that give the shared key, and those of the latent vector.
    pub fn rows(&self) -> [Vec<usize>; 2] {
        let rank = self.sizes.kv_rank;
        [self.sizes.rotated_order().iter().map(|it| rank + it).collect(), (0..rank).collect()]
    }

    /// The shared key before rope, and the latent vector before its norm.
    pub fn compress(&self, k: &dyn Kernels, x: &Tensor) -> Result<[Tensor; 2]> {
        let both = self.kv_a.apply(k, x)?;
        let [key, latent] =
            self.rows().map(|it| k.gather_cols(&both, &Vec::from_iter(it.into_iter().map(Some))));
        Ok([key?, latent?])
    }

    /// Every head's keys and values, from what an engine's cache has.
    pub fn expand(&self, k: &dyn Kernels, [key, latent]: [Tensor; 2]) -> Result<[Tensor; 2]> {
        let (own, [_, rotated, unrotated, values]) = (self.kv_b.apply(k, &latent)?, &self.columns);
        let keys = k.add(&k.gather_cols(&key, rotated)?, &k.gather_cols(&own, unrotated)?)?;
        Ok([keys, k.gather_cols(&own, values)?])
    }

    pub fn without_padding(&self, k: &dyn Kernels, attended: &Tensor) -> Result<Tensor> {
        k.gather_cols(attended, &self.outputs)
    }
}
