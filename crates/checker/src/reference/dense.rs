//! The reference for attention, DeltaNet and an MLP, which each end in one row-parallel projection.

use std::ops::Range;

use anyhow::{Context, Result};
use tpgate_base::ids::Site;
use tpgate_checkpoint::{Config, layout::Role, plan::ShardSpec};
use tpgate_kernels::{Kernels, Tensor};
use tpgate_model::{Adapter, Block, LoadedWeights, RowParallelLinear};
use tpgate_numerics::quantizer::Quantized;

use super::{Loading, Reference, shard_ranges};

/// The block of some ranks, with their shards joined, and each rank's part of the projection after
/// it.
pub struct DenseReference {
    pub block: Block,
    /// The columns of the block's output that each part takes. The first has the bias, if there is
    /// one.
    pub parts: Vec<(Range<usize>, RowParallelLinear)>,
    site: Site,
    shard: ShardSpec,
    loaded: LoadedWeights,
}

impl DenseReference {
    /// `columns` divide those of the `ranks`, and are numbered as in the whole model.
    pub fn load(
        reference: &Reference,
        site: Site,
        ranks: &Range<usize>,
        columns: &[Range<usize>],
        loading: Loading,
    ) -> Result<Self> {
        let (k, config, specs) =
            (reference.kernels, &reference.checkpoint.config, reference.specs(site));
        let out = &reference.out(site).context("no projection")?;
        let all = reference.joined_slice(ranks, out).context("an empty projection")?;
        let first = all.cols.start;
        let columns = Vec::from_iter(columns.iter().map(|it| it.start - first..it.end - first));
        let weights = match loading {
            Loading::Rounded(to) => {
                let whole = reference.rounded(out, &all, to)?;
                columns.iter().map(|it| whole.select(&all.rows, it.clone())).collect()
            }
            _ => reference.weights().split_columns(out, &all, &columns)?,
        };
        let loaded = reference.load_all_but_out(site, ranks, loading)?;
        let shard = shard_ranges::shard_of(config, ranks.clone(), reference.parallelism);
        let site_weights = loaded.at_site(k, config, specs);
        let (mut bias, mut parts) = (site_weights.optional(Role::OutBias)?, Vec::new());
        for (columns, weight) in columns.into_iter().zip(weights) {
            let (weight, block_size) =
                (k.load(weight)?, RowParallelLinear::block_size(config, site)?);
            let (bias, input) =
                (bias.take(), site_weights.quantizer(Role::Out, Quantized::Activations));
            let own = first + columns.start..first + columns.end;
            let adapter = out.adapter.as_ref().map(|it| Adapter::load(k, it, own)).transpose()?;
            parts.push((columns, RowParallelLinear { weight, bias, block_size, input, adapter }));
        }
        Ok(Self { block: Block::new(&site_weights, site, &shard)?, parts, site, shard, loaded })
    }

    /// The same block, as another config would have it.
    pub fn variant(&self, reference: &Reference, config: &Config) -> Result<Block> {
        let weights = self.loaded.at_site(reference.kernels, config, reference.specs(self.site));
        Block::new(&weights, self.site, &self.shard)
    }

    /// The same on the same weights, if it has an adapter to leave out.
    pub fn without_adapter(&self, reference: &Reference) -> Result<Option<Self>> {
        let (site, mut specs) = (self.site, reference.specs(self.site));
        if specs.iter_mut().filter_map(|it| it.adapter.take()).count() == 0 {
            return Ok(None);
        }
        let weights = self.loaded.at_site(reference.kernels, &reference.checkpoint.config, specs);
        let plain = |(columns, it): &(Range<usize>, RowParallelLinear)| {
            let (weight, bias) = (it.weight.clone(), it.bias.clone());
            (columns.clone(), RowParallelLinear { weight, bias, adapter: None, ..*it })
        };
        let (block, parts) =
            (Block::new(&weights, site, &self.shard)?, self.parts.iter().map(plain).collect());
        Ok(Some(Self {
            block,
            parts,
            site,
            shard: self.shard.clone(),
            loaded: self.loaded.clone(),
        }))
    }

    /// Each part's partial, from the block's output.
    pub fn project(&self, k: &dyn Kernels, whole: &Tensor) -> Result<Vec<Tensor>> {
        let parts = self.parts.iter();
        parts.map(|(columns, out)| out.partial(k, &k.take_cols(whole, columns.clone())?)).collect()
    }
}
