//! Grouped-query attention and latent attention, up to the output projection.

use anyhow::Result;
use tpgate_checkpoint::{
    layer,
    layout::{Projection, Role},
    plan::Heads,
};
use tpgate_kernels::{Activation, AttentionInputs, Kernels, KvCache, Softmax, Tensor};
use tpgate_numerics::quantizer::{Quantized, Quantizer};

use super::{
    Hidden, Positions,
    latent::Latent,
    layers::{ColumnParallelLinear, RmsNorm},
    weights::SiteWeights,
};

enum Projections {
    Separate { qkv: Box<[ColumnParallelLinear; 3]>, qk_norm: Option<[RmsNorm; 2]> },
    Latent(Box<Latent>),
}

pub struct Attention {
    projections: Projections,
    layer: layer::Attention,
    /// How the keys and the values are quantised in the cache.
    pub cached: [Option<Quantizer>; 2],
    queries: Option<Quantizer>,
    sinks: Option<Tensor>,
    cap: Option<f32>,
    /// The factor on the scores, beyond the one that the kernel applies.
    multiplier: f32,
    heads: Heads,
    /// The size of a head in the kernel, and that of a key in an engine's cache.
    head_dim: usize,
    key_dim: usize,
}

impl Attention {
    pub fn new(weights: &SiteWeights, layer: layer::Attention, heads: &Heads) -> Result<Self> {
        let config = weights.config;
        let norms = || anyhow::Ok([weights.norm(Role::QNorm)?, weights.norm(Role::KNorm)?]);
        let projections = match config.latent {
            Some(sizes) => {
                Projections::Latent(Latent::new(weights, sizes, heads.own.len())?.into())
            }
            None => {
                let [q, k, v] = [Projection::QProj, Projection::KProj, Projection::VProj]
                    .map(|it| weights.linear(it));
                Projections::Separate {
                    qkv: [q?, k?, v?].into(),
                    qk_norm: layer.qk_norm.then(norms).transpose()?,
                }
            }
        };
        Ok(Self {
            projections,
            layer,
            cached: [Quantized::Keys, Quantized::Values].map(|of| weights.any_quantizer(of)),
            queries: weights.any_quantizer(Quantized::Queries),
            sinks: weights.optional(Role::Sinks)?,
            cap: config.attention_cap,
            multiplier: config.multipliers.attention,
            heads: heads.clone(),
            head_dim: config.attention_dim(),
            key_dim: config.cache_shape().dims[0],
        })
    }

    pub fn new_cache(&self, k: &dyn Kernels, capacity: usize) -> KvCache {
        k.new_cache(self.heads.shared.len(), self.head_dim, capacity)
    }

    /// The keys and values of an engine's cache, before their norms and rope.
    pub fn project_keys_and_values(&self, k: &dyn Kernels, x: &Tensor) -> Result<[Tensor; 2]> {
        match &self.projections {
            Projections::Separate { qkv, .. } => Ok([qkv[1].apply(k, x)?, qkv[2].apply(k, x)?]),
            Projections::Latent(latent) => latent.compress(k, x),
        }
    }

    /// The projection that gives each of those, with its rows that do unless that is all of them.
    pub fn cached_rows(&self) -> [(Projection, Option<Vec<usize>>); 2] {
        match &self.projections {
            Projections::Separate { .. } => [(Projection::KProj, None), (Projection::VProj, None)],
            Projections::Latent(it) => {
                it.rows().map(|rows| (Projection::KvAProjWithMqa, Some(rows)))
            }
        }
    }

    /// The norm of each of those that has one.
    pub fn cached_norms(&self) -> [Option<&RmsNorm>; 2] {
        match &self.projections {
            Projections::Separate { qk_norm, .. } => [qk_norm.as_ref().map(|it| &it[1]), None],
            Projections::Latent(latent) => [None, Some(&latent.kv_norm)],
        }
    }

    pub fn normalize(&self, k: &dyn Kernels, projected: &[Tensor; 2]) -> Result<[Tensor; 2]> {
        let [keys, values] = [0, 1].map(|at| {
            self.cached_norms()[at]
                .map_or(Ok(projected[at].clone()), |it| it.apply(k, &projected[at]))
        });
        Ok([keys?, values?])
    }

    /// Makes normalised keys and values into those that an engine's cache has.
    pub fn as_cached(
        &self,
        k: &dyn Kernels,
        [keys, values]: [Tensor; 2],
        at: &Positions,
    ) -> Result<[Tensor; 2]> {
        let keys = k.rope(&keys, at.cos_sin(k, self.layer)?, self.key_dim)?;
        Ok([k.quantize_if(&keys, self.cached[0])?, k.quantize_if(&values, self.cached[1])?])
    }

    /// Makes rows of an engine's cache into those that ours has.
    pub fn expand(&self, k: &dyn Kernels, rows: [Tensor; 2]) -> Result<[Tensor; 2]> {
        match &self.projections {
            Projections::Separate { .. } => Ok(rows),
            Projections::Latent(latent) => latent.expand(k, rows),
        }
    }

    /// Adds the tokens' keys and values to the cache.
    pub fn store(&self, k: &dyn Kernels, x: Hidden, cache: &mut KvCache) -> Result<()> {
        let normed = self.normalize(k, &self.project_keys_and_values(k, x.rows)?)?;
        let [keys, values] = self.expand(k, self.as_cached(k, normed, x.positions)?)?;
        k.store(cache, x.positions.range.start, &keys, &values)
    }

    pub fn forward(&self, k: &dyn Kernels, x: Hidden, cache: &mut KvCache) -> Result<Tensor> {
        self.store(k, x, cache)?;
        self.attend_with(k, x, |q| self.heads(k, q, cache, x.positions.range.start))
    }

    /// The queries before rope, and the gates on the heads if there are any.
    fn queries_and_gates(&self, k: &dyn Kernels, x: &Tensor) -> Result<(Tensor, Option<Tensor>)> {
        let (qkv, qk_norm) = match &self.projections {
            Projections::Separate { qkv, qk_norm } => (qkv, qk_norm),
            Projections::Latent(latent) => return Ok((latent.queries(k, x)?, None)),
        };
        let (dim, width) = (self.head_dim, self.heads.own.len() * self.head_dim);
        let (mut queries, mut gates) = (qkv[0].apply(k, x)?, None);
        if self.layer.gated {
            let by_head = queries.reshape(2 * dim);
            queries = k.take_cols(&by_head, 0..dim)?.reshape(width);
            gates = Some(k.take_cols(&by_head, dim..2 * dim)?.reshape(width));
        }
        if let Some([q_norm, _]) = qk_norm {
            queries = q_norm.apply(k, &queries)?;
        }
        Ok((queries, gates))
    }

    /// Attends for the queries from position `start` on, whose own keys and values the cache must have.
    pub fn heads(
        &self,
        k: &dyn Kernels,
        q: &Tensor,
        cache: &KvCache,
        start: usize,
    ) -> Result<Tensor> {
        let softmax =
            Softmax { window: self.layer.window, cap: self.cap, sinks: self.sinks.as_ref() };
        k.attend(AttentionInputs { q, cache, start, kv_head_of: &self.heads.shared_of, softmax })
    }

    /// `heads` is given the queries of all the rows.
    pub fn attend_with(
        &self,
        k: &dyn Kernels,
        x: Hidden,
        heads: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let (queries, gates) = self.queries_and_gates(k, x.rows)?;
        let queries = k.rope(&queries, x.positions.cos_sin(k, self.layer)?, self.head_dim)?;
        let attended = heads(&k.scale(&k.quantize_if(&queries, self.queries)?, self.multiplier)?)?;
        match (&self.projections, gates) {
            (Projections::Latent(latent), _) => latent.without_padding(k, &attended),
            (_, Some(gates)) => k.gate(&attended, &gates, Activation::Sigmoid),
            (_, None) => Ok(attended),
        }
    }
}
