//! The reference, which computes what each rank's partial should be at a site.
//!
//! It runs the site's block once for all the ranks being checked, with their shards joined. Then it
//! applies each rank's columns of the row-parallel projection separately.

pub mod assignment;
pub mod audit;
pub mod dispatch;
pub mod experts;
pub mod measure;
mod phases;
pub mod rows;
pub mod shard_ranges;

use std::{ops::Range, sync::Arc};

use anyhow::{Context, Result};
use tpgate_base::ids::{Op, Rank, Site, TokenId};
use tpgate_checkpoint::{
    Checkpoint,
    layout::{Role, TensorSpec},
    plan::{Parallelism, ShardSpec},
};
use tpgate_kernels::{Kernels, Matrix, Tensor};
use tpgate_numerics::{SketchKey, Summary};

use self::experts::ExpertReference;
use crate::{
    Block, CheckpointWeights, LayerState, LoadedWeights, Positions, RmsNorm, RowParallelLinear,
    WeightSource,
};

/// How many rows of the LM head are loaded at a time.
const HEAD_ROWS_PER_LOAD: usize = 2048;

/// The checkpoint and the back end that the reference computes with. Its weights are loaded one
/// site at a time.
pub struct Reference<'a> {
    pub kernels: &'a dyn Kernels,
    pub checkpoint: &'a Checkpoint,
    pub weights: &'a CheckpointWeights<'a>,
    pub parallelism: Parallelism,
}

/// The reference for one site, loaded for a range of ranks.
pub struct SiteReference<'a> {
    reference: &'a Reference<'a>,
    pub(crate) site: Site,
    /// The ranks whose partials it computes, in this order.
    pub(crate) checked_ranks: Range<usize>,
    kind: Arc<SiteKind>,
}

/// The weights of a [`SiteReference`], all loaded, so that it can be used again without reading.
#[derive(Clone)]
pub struct ResidentSite(Arc<SiteKind>);

/// The LM head. Its matrices for each [`HEAD_ROWS_PER_LOAD`] rows are listed if they stay loaded.
struct Head {
    spec: TensorSpec,
    resident: Vec<(usize, Matrix)>,
}

/// Consecutive tokens, with the site's input for them on the reference's back end. The embedding
/// has no such input.
pub(crate) struct Batch<'a> {
    tokens: &'a [TokenId],
    positions: &'a Positions<'a>,
    input: Option<Tensor>,
    /// At a block of experts, those that each token goes to.
    chosen: Vec<Vec<usize>>,
}

enum SiteKind {
    /// The embedding table, and each rank's range of the vocabulary.
    Embed(TensorSpec, Vec<Range<usize>>),
    /// The final norm, the LM head, and each rank's range of the vocabulary.
    Head(RmsNorm, Head, Vec<Range<usize>>),
    /// The block and, for each rank, its columns of the block's output and its slice of the
    /// projection.
    Block(Block, Vec<(Range<usize>, RowParallelLinear)>),
    Experts(ExpertReference),
}

impl Reference<'_> {
    /// Returns a rank's input columns of the site's row-parallel projection, if the site has one.
    pub fn columns(&self, site: Site, rank: Rank) -> Option<Range<usize>> {
        shard_ranges::columns(&self.checkpoint.config, site, &self.shard(rank))
    }

    /// The part of the model that a rank should hold.
    pub fn shard(&self, rank: Rank) -> ShardSpec {
        shard_ranges::shard_of(&self.checkpoint.config, rank.0..rank.0 + 1, self.parallelism)
    }

    pub fn positions(&self, positions: Range<usize>) -> Positions<'_> {
        Positions::new(&self.checkpoint.config, positions)
    }

    /// Prepares a site for one use. The back end may read its matrices as it multiplies by them.
    pub fn load(&self, site: Site, checked_ranks: Range<usize>) -> Result<SiteReference<'_>> {
        let weights = ResidentSite(self.load_kind(site, &checked_ranks, false)?.into());
        Ok(self.with_resident(site, checked_ranks, weights))
    }

    pub fn load_resident(&self, site: Site, checked_ranks: &Range<usize>) -> Result<ResidentSite> {
        Ok(ResidentSite(self.load_kind(site, checked_ranks, true)?.into()))
    }

    pub fn with_resident(
        &self,
        site: Site,
        checked_ranks: Range<usize>,
        weights: ResidentSite,
    ) -> SiteReference<'_> {
        SiteReference { reference: self, site, checked_ranks, kind: weights.0 }
    }

    fn load_kind(
        &self,
        site: Site,
        checked_ranks: &Range<usize>,
        is_resident: bool,
    ) -> Result<SiteKind> {
        let (k, config) = (self.kernels, &self.checkpoint.config);
        let specs = self.checkpoint.layout.at(config, site);
        if site.op == Op::Moe {
            let experts = ExpertReference::load(self, specs, checked_ranks.clone(), is_resident)?;
            return Ok(SiteKind::Experts(experts));
        }
        let out = specs
            .iter()
            .find(|spec| spec.role == Role::Out)
            .context("the model has no head")?
            .clone();
        let joined = shard_ranges::shard_of(config, checked_ranks.clone(), self.parallelism);
        let slice_of = |spec: &TensorSpec| match checked_ranks.len() == self.parallelism.world {
            true => Some(spec.whole()),
            false => joined.slice(config, spec),
        };
        let loaded = LoadedWeights::load_with(
            &specs,
            |spec| slice_of(spec).filter(|_| spec.role != Role::Out),
            |spec, slice| match is_resident {
                true => k.load(self.weights.read(spec, &slice)?),
                false => self.weights.load_lazily(k, spec, slice),
            },
        )?;
        let site_weights = loaded.at_site(k, config, specs);
        let shards = checked_ranks.clone().map(|rank| self.shard(Rank(rank)));
        let kind = match site.op {
            Op::Embed => SiteKind::Embed(out, shards.map(|shard| shard.vocab).collect()),
            Op::Logits => {
                let (vocab_ranges, mut resident) =
                    (Vec::from_iter(shards.map(|it| it.vocab)), Vec::new());
                for rows in vocab_ranges.iter().filter(|_| is_resident).flat_map(head_slabs) {
                    let weight = self.weights.read(&out, &out.row_slice(rows.clone()))?;
                    resident.push((rows.start, k.load(weight)?));
                }
                let head = Head { spec: out, resident };
                SiteKind::Head(site_weights.norm(Role::Norm)?, head, vocab_ranges)
            }
            Op::Attention | Op::Deltanet | Op::Mlp | Op::Moe => {
                let all = slice_of(&out).context("an empty projection")?;
                let within = |shard: &ShardSpec| {
                    let columns = shard_ranges::columns(config, site, shard).unwrap_or_default();
                    columns.start - all.cols.start..columns.end - all.cols.start
                };
                let columns: Vec<_> = shards.clone().map(|shard| within(&shard)).collect();
                let weights = self.weights.split_columns(&out, &all, &columns)?;
                let mut projections = Vec::new();
                for ((shard, columns), weight) in shards.zip(columns).zip(weights) {
                    let bias = site_weights.optional(Role::OutBias)?.filter(|_| shard.adds_bias);
                    let (weight, block_size) =
                        (k.load(weight)?, RowParallelLinear::block_size(config, site)?);
                    projections.push((columns, RowParallelLinear { weight, bias, block_size }));
                }
                SiteKind::Block(Block::new(&site_weights, site, &joined)?, projections)
            }
        };
        Ok(kind)
    }
}

fn head_slabs(vocab: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let firsts = vocab.clone().step_by(HEAD_ROWS_PER_LOAD);
    firsts.map(|first| first..vocab.end.min(first + HEAD_ROWS_PER_LOAD))
}

impl SiteReference<'_> {
    pub(crate) fn kernels(&self) -> &dyn Kernels {
        self.reference.kernels
    }

    fn experts(&self) -> Option<&ExpertReference> {
        if let SiteKind::Experts(experts) = &*self.kind { Some(experts) } else { None }
    }

    /// Returns what each rank's partial should be for a batch. A block is computed with `k`, which
    /// must be the reference's kernels or wrap them.
    pub(crate) fn partials(
        &self,
        k: &dyn Kernels,
        batch: &Batch,
        state: &mut LayerState,
    ) -> Result<Vec<Tensor>> {
        let Batch { tokens, positions, .. } = *batch;
        let input = || batch.input.as_ref().context("a block needs its input");
        match &*self.kind {
            SiteKind::Embed(table, vocab_ranges) => {
                vocab_ranges.iter().map(|vocab| self.embed(table, vocab, tokens)).collect()
            }
            SiteKind::Head(norm, head, vocab_ranges) => {
                let x = norm.apply(k, input()?)?;
                let padded =
                    |vocab| self.padded(head, vocab, &self.logits(head, vocab, &x)?, 0..x.rows);
                vocab_ranges.iter().map(padded).collect()
            }
            SiteKind::Experts(experts) => experts.partials(k, self.reference.weights, batch),
            SiteKind::Block(block, projections) => {
                let whole = block.forward(k, input()?, positions, state)?;
                projections
                    .iter()
                    .map(|(columns, out)| out.partial(k, &k.take_cols(&whole, columns.clone())?))
                    .collect()
            }
        }
    }

    /// Returns a summary of each row of [`Self::partials`]. `key` is that of position 0.
    pub(crate) fn summaries(
        &self,
        k: &dyn Kernels,
        batch: &Batch,
        state: &mut LayerState,
        key: SketchKey,
    ) -> Result<Vec<Vec<Summary>>> {
        let key = key.skip(batch.positions.range.start);
        let (SiteKind::Head(norm, head, vocab_ranges), Some(input)) = (&*self.kind, &batch.input)
        else {
            let partials = self.partials(k, batch, state)?;
            return partials.iter().map(|partial| k.summarize(partial, key)).collect();
        };
        // A padded row is as wide as the vocabulary, so only one is built at a time.
        let x = norm.apply(k, input)?;
        let summarize = |vocab: &Range<usize>| {
            let (logits, mut rows) = (self.logits(head, vocab, &x)?, Vec::new());
            for row in 0..x.rows {
                let padded = self.padded(head, vocab, &logits, row..row + 1)?;
                rows.extend(k.summarize(&padded, key.skip(row))?);
            }
            Ok(rows)
        };
        vocab_ranges.iter().map(summarize).collect()
    }

    fn embed(
        &self,
        table: &TensorSpec,
        vocab: &Range<usize>,
        tokens: &[TokenId],
    ) -> Result<Tensor> {
        let mut rows = vec![0.0; tokens.len() * table.width()];
        for (row, token) in rows.chunks_exact_mut(table.width()).zip(tokens) {
            if vocab.contains(&token.index()) {
                let slice = table.row_slice(token.index()..token.index() + 1);
                row.copy_from_slice(&self.reference.weights.read(table, &slice)?.row(0));
            }
        }
        self.reference.kernels.tensor(tokens.len(), table.width(), rows)
    }

    /// Returns some rows of one rank's logits, with zeros for the rest of the vocabulary.
    fn padded(
        &self,
        head: &Head,
        vocab: &Range<usize>,
        logits: &Tensor,
        rows: Range<usize>,
    ) -> Result<Tensor> {
        self.reference.kernels.view(logits, rows, -(vocab.start as isize), head.spec.shape[0])
    }

    /// Returns the logits for one rank's range of the vocabulary.
    fn logits(&self, head: &Head, vocab: &Range<usize>, x: &Tensor) -> Result<Tensor> {
        let (k, mut rows) = (self.reference.kernels, vec![0.0; x.rows * vocab.len()]);
        for slab in head_slabs(vocab) {
            let (first, Head { spec, resident }) = (slab.start, head);
            let weight = match resident.binary_search_by_key(&first, |(first, _)| *first) {
                Ok(index) => resident[index].1.clone(),
                Err(_) => {
                    self.reference.weights.load_lazily(k, spec, spec.row_slice(slab.clone()))?
                }
            };
            let logits = k.read(&k.logits(x, &weight)?)?;
            for (row, part) in
                rows.chunks_exact_mut(vocab.len()).zip(logits.chunks_exact(slab.len()))
            {
                row[first - vocab.start..][..part.len()].copy_from_slice(part);
            }
        }
        k.tensor(x.rows, vocab.len(), rows)
    }
}
