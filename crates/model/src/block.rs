//! The part of a sublayer before its row-parallel projection: a norm, and then attention, DeltaNet
//! or the MLP.

use anyhow::{Context, Result, bail};
use tpgate_base::ids::{Op, Site};
use tpgate_checkpoint::{Config, DeltaConfig, layout::Role, plan::ShardSpec};
use tpgate_kernels::{Kernels, KvCache, Tensor};
use tpgate_numerics::precision::Precision;

use super::{
    Hidden,
    attention::Attention,
    deltanet::{DeltaNet, DeltaNetState},
    layers::RmsNorm,
    mlp::Mlp,
    weights::SiteWeights,
};

/// A block's KV cache or recurrent state. It is kept apart from the weights, so that a new case
/// cannot inherit it.
#[derive(Default)]
pub struct LayerState {
    /// How many positions a KV cache may hold. There is no limit by default.
    kv_capacity: Option<usize>,
    cache: Option<KvCache>,
    recurrent: Option<DeltaNetState>,
}

/// The state of a block at an earlier position. A KV cache only grows, so it needs no copy.
pub struct Snapshot {
    kv_rows: usize,
    recurrent: Option<DeltaNetState>,
}

impl LayerState {
    pub fn with_kv_capacity(rows: usize) -> Self {
        Self { kv_capacity: Some(rows), ..Self::default() }
    }

    /// The KV cache, if this is an attention block that has been run.
    pub fn cache(&self) -> Option<&KvCache> {
        self.cache.as_ref()
    }

    fn cache_for(&mut self, k: &dyn Kernels, attention: &Attention) -> &mut KvCache {
        let capacity = self.kv_capacity.unwrap_or(usize::MAX);
        self.cache.get_or_insert_with(|| attention.new_cache(k, capacity))
    }

    /// Rounds DeltaNet's state, as an engine does that keeps it in 16 bits between its steps.
    pub fn round_recurrent(&mut self, k: &dyn Kernels, precision: Precision) -> Result<()> {
        self.recurrent.iter_mut().try_for_each(|state| state.round(k, precision))
    }

    /// Forgets the keys and values from this position on.
    pub fn truncate(&mut self, rows: usize) {
        self.cache.iter_mut().for_each(|it| it.truncate(rows));
    }

    pub fn without_cache(&self) -> Self {
        Self { recurrent: self.recurrent.clone(), ..Self::default() }
    }

    pub fn snapshot(&self) -> Snapshot {
        let kv_rows = self.cache().map_or(0, KvCache::rows);
        Snapshot { kv_rows, recurrent: self.recurrent.clone() }
    }

    /// A copy of the state at the time of a snapshot, whose keys and values go through `change`.
    pub fn copy_at(
        &self,
        k: &dyn Kernels,
        at: &Snapshot,
        change: impl Fn(Tensor) -> Result<Tensor>,
    ) -> Result<Self> {
        let mut copy = Self { recurrent: at.recurrent.clone(), ..Self::default() };
        if let Some(cache) = self.cache().filter(|_| at.kv_rows > 0) {
            let [keys, values] = k.read_cache(cache, at.kv_rows)?;
            let empty = k.new_cache(cache.heads, cache.head_dim, cache.capacity());
            k.store(copy.cache.insert(empty), 0, &change(keys)?, &change(values)?)?;
        }
        Ok(copy)
    }
}

enum Mixer {
    Attention(Box<Attention>),
    DeltaNet(Box<DeltaNet>),
    Mlp(Box<Mlp>),
}

pub struct Block {
    pub norm: RmsNorm,
    mixer: Mixer,
}

pub(crate) fn delta_sizes(config: &Config) -> Result<DeltaConfig> {
    config.deltanet.context("the model has no DeltaNet layer")
}

impl Block {
    pub fn new(weights: &SiteWeights, site: Site, shard: &ShardSpec) -> Result<Self> {
        let mixer = match (site.op, weights.config.layer(site).attention()) {
            (Op::Embed | Op::Moe | Op::Logits, _) => bail!("{site} has no row-parallel projection"),
            (Op::Mlp, _) => Mixer::Mlp(Mlp::new(weights)?.into()),
            (_, Some(it)) => {
                Mixer::Attention(Attention::new(weights, it, &shard.attention)?.into())
            }
            (_, None) => Mixer::DeltaNet(
                DeltaNet::new(weights, delta_sizes(weights.config)?, &shard.deltanet)?.into(),
            ),
        };
        Ok(Self { norm: weights.norm(Role::Norm)?, mixer })
    }

    pub fn attention(&self) -> Option<&Attention> {
        if let Mixer::Attention(attention) = &self.mixer { Some(attention) } else { None }
    }

    /// Returns the input of the row-parallel projection: the outputs of this shard's heads or MLP
    /// rows, side by side.
    pub fn forward(&self, k: &dyn Kernels, x: Hidden, state: &mut LayerState) -> Result<Tensor> {
        self.after_norm(k, x.positions.of(&self.norm.apply(k, x.rows)?), state)
    }

    /// Like [`Self::forward`], but `x` is the norm's output.
    pub fn after_norm(&self, k: &dyn Kernels, x: Hidden, state: &mut LayerState) -> Result<Tensor> {
        match &self.mixer {
            Mixer::Attention(attention) => attention.forward(k, x, state.cache_for(k, attention)),
            Mixer::DeltaNet(deltanet) => deltanet.forward(k, x.rows, &mut state.recurrent),
            Mixer::Mlp(mlp) => mlp.forward(k, x.rows),
        }
    }

    /// Does only as much of [`Self::after_norm`] as later tokens need.
    pub fn extend_state(&self, k: &dyn Kernels, x: Hidden, state: &mut LayerState) -> Result<()> {
        match &self.mixer {
            Mixer::Attention(attention) => attention.store(k, x, state.cache_for(k, attention)),
            Mixer::DeltaNet(deltanet) => {
                deltanet.forward(k, x.rows, &mut state.recurrent).map(drop)
            }
            Mixer::Mlp(_) => Ok(()),
        }
    }
}
