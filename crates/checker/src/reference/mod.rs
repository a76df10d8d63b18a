//! The reference, which computes what each rank's partial should be at a site.
//!
//! It runs the site's block once for all the ranks being checked, with their shards joined. Then it
//! applies each rank's columns of the row-parallel projection separately.

pub(crate) mod altered;
pub(crate) mod blocks;
pub(crate) mod dense;
pub(crate) mod expert_slices;
pub(crate) mod experts;
pub(crate) mod head;
pub(crate) mod near;
pub mod shard_ranges;
pub(crate) mod sharding;
mod site;
pub(crate) mod unrounded;

use std::ops::Range;

use anyhow::{Context, Result};
pub(crate) use site::Batch;
pub use site::{LoadedSite, SiteReference};
use tpgate_base::ids::{Rank, Site, TokenId};
use tpgate_checkpoint::{
    Checkpoint,
    layout::{Role, TensorSlice, TensorSpec},
    plan::{Parallelism, ShardSpec},
};
use tpgate_kernels::{Kernels, Matrix, Tensor};
use tpgate_model::{Addition, CheckpointWeights, LoadedWeights, Positions, WeightSource};
use tpgate_numerics::{
    coarse::Coarse,
    precision::Precision,
    weight::{Weight, widen},
};

/// The checkpoint and the back end that the reference computes with. Its weights are loaded one
/// site at a time.
pub struct Reference<'a> {
    pub kernels: &'a dyn Kernels,
    pub checkpoint: &'a Checkpoint,
    pub parallelism: Parallelism,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Loading {
    /// The weights can be used again without reading.
    Resident,
    /// The back end may read a matrix as it multiplies by it.
    Lazy,
    /// The matrices are rounded to a type in which an engine may have kept them.
    Rounded(Coarse),
}

impl<'a> Reference<'a> {
    /// The same on other kernels, which share this back end's tensors.
    pub fn on(&self, kernels: &'a dyn Kernels) -> Self {
        Self { kernels, ..*self }
    }

    fn rounded(&self, spec: &TensorSpec, slice: &TensorSlice, to: Coarse) -> Result<Weight> {
        let mut weight = self.weights().read(spec, slice)?;
        let mut values = widen(weight.precision, weight.bytes());
        to.round_all(&mut values, weight.cols);
        weight.set(0, &values);
        Ok(weight)
    }

    fn matrix(&self, spec: &TensorSpec, slice: TensorSlice, loading: Loading) -> Result<Matrix> {
        let (k, from) = (self.kernels, self.weights());
        match loading {
            Loading::Lazy => from.load_lazily(k, spec, slice),
            Loading::Rounded(to) if spec.is_matrix() => k.load(self.rounded(spec, &slice, to)?),
            _ => k.load(from.read(spec, &slice)?),
        }
    }

    pub fn weights(&self) -> CheckpointWeights<'a> {
        CheckpointWeights(self.checkpoint, self.kernels.numerics().precision)
    }

    pub fn specs(&self, site: Site) -> Vec<TensorSpec> {
        self.checkpoint.layout.at(&self.checkpoint.config, site)
    }

    /// Returns a rank's input columns of the site's row-parallel projection, if the site has one.
    pub fn columns(&self, site: Site, rank: Rank) -> Option<Range<usize>> {
        shard_ranges::columns(&self.checkpoint.config, site, &self.shard(rank))
    }

    /// The part of the model that a rank should hold.
    pub fn shard(&self, rank: Rank) -> ShardSpec {
        shard_ranges::shard_of(&self.checkpoint.config, rank.0..rank.0 + 1, self.parallelism)
    }

    pub fn positions(&self, positions: Range<usize>) -> Positions<'a> {
        Positions::new(&self.checkpoint.config, positions)
    }

    /// The matrix that ends a site. An embedding model has none at the logits.
    pub fn out(&self, site: Site) -> Option<TensorSpec> {
        self.specs(site).into_iter().find(|spec| spec.role == Role::Out)
    }

    /// Some tokens' rows of the embedding or of the LM head as they are stored, one after the other.
    pub fn rows_of(&self, site: Site, tokens: &[TokenId]) -> Result<Vec<f32>> {
        let table =
            self.out(site).with_context(|| format!("the model has no weight for {site}"))?;
        let mut rows = Vec::with_capacity(tokens.len() * table.width());
        for token in tokens.iter().map(|it| it.index()) {
            let slice = table.row_slice(token..token + 1);
            rows.extend(self.checkpoint.tensors.read(&table, &slice, Precision::Fp32)?.row(0));
        }
        Ok(rows)
    }

    /// The residual before the first layer, from rows of the table that have been through `round`.
    /// `engine` is the precision of what the reference is compared with.
    pub fn embed(
        &self,
        tokens: &[TokenId],
        engine: Precision,
        round: impl Fn(&mut [f32]),
    ) -> Result<Tensor> {
        let (k, config) = (self.kernels, &self.checkpoint.config);
        let mut rows = self.rows_of(Site::EMBED, tokens)?;
        round(&mut rows);
        k.scale(
            &k.tensor(tokens.len(), config.hidden_size, rows)?,
            config.multipliers.embedding_in(engine),
        )
    }

    pub fn addition(&self, site: Site) -> Result<Addition> {
        let (k, specs) = (self.kernels, self.specs(site));
        let slice = |it: &TensorSpec| (it.role == Role::PostNorm).then(|| it.whole());
        let loaded = LoadedWeights::load(k, &self.weights(), &specs, slice)?;
        Addition::new(&loaded.at_site(k, &self.checkpoint.config, specs), site)
    }

    /// What some ranks hold of a tensor together. All of them hold it whole, whatever the plan
    /// says.
    fn joined_slice(&self, ranks: &Range<usize>, spec: &TensorSpec) -> Option<TensorSlice> {
        if ranks.len() == self.parallelism.world {
            return Some(spec.whole());
        }
        let config = &self.checkpoint.config;
        shard_ranges::shard_of(config, ranks.clone(), self.parallelism).slice(config, spec)
    }

    /// Loads a site's weights, except for the matrix that ends it.
    fn load_all_but_out(
        &self,
        site: Site,
        ranks: &Range<usize>,
        loading: Loading,
    ) -> Result<LoadedWeights> {
        LoadedWeights::load_with(
            &self.specs(site),
            |spec| self.joined_slice(ranks, spec).filter(|_| spec.role != Role::Out),
            |spec, slice| self.matrix(spec, slice, loading),
        )
    }
}
