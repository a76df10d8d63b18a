//! Grouped-query attention, up to its output projection.

use anyhow::Result;
use tpgate_checkpoint::{
    layer,
    layout::{Projection, Role},
    plan::Heads,
};
use tpgate_kernels::{Activation, AttentionInputs, Kernels, KvCache, Tensor};
use tpgate_numerics::quantizer::{Quantized, Quantizer};

use super::{
    Hidden,
    layers::{ColumnParallelLinear, RmsNorm},
    weights::SiteWeights,
};

pub struct Attention {
    q_proj: ColumnParallelLinear,
    k_proj: ColumnParallelLinear,
    v_proj: ColumnParallelLinear,
    qk_norm: Option<(RmsNorm, RmsNorm)>,
    /// How the keys and the values are quantised in the cache.
    pub cached: [Option<Quantizer>; 2],
    queries: Option<Quantizer>,
    gated: bool,
    /// The factor on the scores, beyond the one that the kernel applies.
    multiplier: f32,
    heads: Heads,
    head_dim: usize,
}

impl Attention {
    pub fn new(weights: &SiteWeights, layer: layer::Attention, heads: &Heads) -> Result<Self> {
        let norms = || anyhow::Ok((weights.norm(Role::QNorm)?, weights.norm(Role::KNorm)?));
        Ok(Self {
            q_proj: weights.linear(Projection::QProj)?,
            k_proj: weights.linear(Projection::KProj)?,
            v_proj: weights.linear(Projection::VProj)?,
            qk_norm: layer.qk_norm.then(norms).transpose()?,
            cached: [(Projection::KProj, Quantized::Keys), (Projection::VProj, Quantized::Values)]
                .map(|(projection, of)| weights.quantizer(Role::Weight(projection), of)),
            queries: weights.quantizer(Role::Weight(Projection::QProj), Quantized::Queries),
            gated: layer.gated,
            multiplier: weights.config.multipliers.attention,
            heads: heads.clone(),
            head_dim: weights.config.head_dim,
        })
    }

    pub fn new_cache(&self, k: &dyn Kernels, capacity: usize) -> KvCache {
        k.new_cache(self.heads.shared.len(), self.head_dim, capacity)
    }

    /// The keys are those before their norm and rope.
    pub fn project_keys_and_values(&self, k: &dyn Kernels, x: &Tensor) -> Result<[Tensor; 2]> {
        Ok([self.k_proj.apply(k, x)?, self.v_proj.apply(k, x)?])
    }

    pub fn key_norm(&self) -> Option<&RmsNorm> {
        self.qk_norm.as_ref().map(|(_, k_norm)| k_norm)
    }

    /// Adds the tokens' keys and values to the cache.
    pub fn store(&self, k: &dyn Kernels, x: Hidden, cache: &mut KvCache) -> Result<()> {
        let [mut keys, values] = self.project_keys_and_values(k, x.rows)?;
        if let Some(k_norm) = self.key_norm() {
            keys = k_norm.apply(k, &keys)?;
        }
        let keys = k.rope(&keys, x.positions.cos_sin(k)?, self.head_dim)?;
        let (keys, values) =
            (k.quantize_if(&keys, self.cached[0])?, k.quantize_if(&values, self.cached[1])?);
        k.store(cache, x.positions.range.start, &keys, &values)
    }

    pub fn forward(&self, k: &dyn Kernels, x: Hidden, cache: &mut KvCache) -> Result<Tensor> {
        self.store(k, x, cache)?;
        self.attend(k, x, cache)
    }

    /// The cache must already have the tokens' own keys and values.
    pub fn attend(&self, k: &dyn Kernels, x: Hidden, cache: &KvCache) -> Result<Tensor> {
        let (dim, width) = (self.head_dim, self.heads.own.len() * self.head_dim);
        let mut queries = self.q_proj.apply(k, x.rows)?;
        let mut gate = None;
        if self.gated {
            let by_head = queries.reshape(2 * dim);
            queries = k.take_cols(&by_head, 0..dim)?.reshape(width);
            gate = Some(k.take_cols(&by_head, dim..2 * dim)?.reshape(width));
        }
        if let Some((q_norm, _)) = &self.qk_norm {
            queries = q_norm.apply(k, &queries)?;
        }
        let queries =
            k.quantize_if(&k.rope(&queries, x.positions.cos_sin(k)?, dim)?, self.queries)?;
        let queries = k.scale(&queries, self.multiplier)?;
        let (start, kv_head_of) = (x.positions.range.start, &self.heads.shared_of);
        let attended = k.attend(AttentionInputs { q: &queries, cache, start, kv_head_of })?;
        match gate {
            Some(gate) => k.gate(&attended, &gate, Activation::Sigmoid),
            None => Ok(attended),
        }
    }
}
