//! The reference for any one site, divided as tpgate's own ranks have it.

use std::{ops::Range, sync::Arc};

use anyhow::{Context, Result, ensure};
use tpgate_base::ids::{Op, Rank, Site, TokenId};
use tpgate_kernels::{Kernels, Tensor};
use tpgate_model::{LayerState, Positions};
use tpgate_numerics::{SketchKey, Summary};

use super::{
    Loading, Reference, dense::DenseReference, experts::ExpertReference, head::HeadReference,
};
use crate::ByRank;

pub struct SiteReference<'a> {
    pub reference: &'a Reference<'a>,
    pub site: Site,
    /// The ranks whose partials it computes, in this order.
    pub ranks: Range<usize>,
    pub loaded: LoadedSite,
}

/// The weights of a [`SiteReference`].
#[derive(Clone)]
pub struct LoadedSite(Arc<SiteKind>);

enum SiteKind {
    /// These two have each rank's range of the vocabulary.
    Embed(Vec<Range<usize>>),
    Head(HeadReference, Vec<Range<usize>>),
    Dense(DenseReference),
    Experts(ExpertReference),
}

/// Consecutive tokens, with the site's input for them on the reference's back end. The embedding
/// has no such input.
pub struct Batch<'a> {
    pub tokens: &'a [TokenId],
    pub positions: &'a Positions<'a>,
    pub input: Option<Tensor>,
    /// At a block of experts, those that each token goes to.
    pub chosen: Vec<Vec<usize>>,
}

impl Reference<'_> {
    pub fn load(
        &self,
        site: Site,
        ranks: Range<usize>,
        loading: Loading,
    ) -> Result<SiteReference<'_>> {
        let vocab = Vec::from_iter(ranks.clone().map(|rank| self.shard(Rank(rank)).vocab));
        let kind = match site.op {
            Op::Embed => SiteKind::Embed(vocab),
            Op::Logits => {
                let resident = if loading == Loading::Resident { &vocab[..] } else { &[] };
                SiteKind::Head(HeadReference::load(self, resident)?, vocab)
            }
            Op::Moe => {
                SiteKind::Experts(ExpertReference::load(self, site, ranks.clone(), loading)?)
            }
            Op::Attention | Op::Deltanet | Op::Mlp => {
                let columns =
                    Vec::from_iter(ranks.clone().filter_map(|it| self.columns(site, Rank(it))));
                SiteKind::Dense(DenseReference::load(self, site, &ranks, &columns, loading)?)
            }
        };
        Ok(SiteReference { reference: self, site, ranks, loaded: LoadedSite(kind.into()) })
    }
}

impl SiteReference<'_> {
    pub(crate) fn kernels(&self) -> &dyn Kernels {
        self.reference.kernels
    }

    /// A rank's place among those that it computes.
    pub(crate) fn index(&self, rank: Rank) -> Result<usize> {
        ensure!(self.ranks.contains(&rank.0), "the reference was not loaded for rank {rank}");
        Ok(rank.0 - self.ranks.start)
    }

    pub(crate) fn experts(&self) -> Option<&ExpertReference> {
        if let SiteKind::Experts(experts) = &*self.loaded.0 { Some(experts) } else { None }
    }

    /// Passes on what each rank's partial should be for a batch, with the rank's place and the
    /// first row. A block is computed with `k`, which must be the reference's kernels or wrap them.
    pub(crate) fn partials(
        &self,
        k: &dyn Kernels,
        batch: &Batch,
        state: &mut LayerState,
        mut each: impl FnMut(usize, usize, Tensor) -> Result<()>,
    ) -> Result<()> {
        let (Batch { tokens, positions, .. }, start) = (batch, batch.positions.range.start);
        let input = || batch.input.as_ref().context("a block needs its input");
        let partials = match &*self.loaded.0 {
            SiteKind::Embed(ranges) => ranges.iter().map(|it| self.embed(it, tokens)).collect(),
            SiteKind::Experts(experts) => experts.partials(&self.reference.on(k), batch),
            SiteKind::Dense(dense) => {
                dense.project(k, &dense.block.forward(k, positions.of(input()?), state)?)
            }
            SiteKind::Head(head, ranges) => {
                let (x, width) =
                    (head.norm.apply(k, input()?)?, self.reference.checkpoint.config.vocab_size);
                for (index, vocab) in ranges.iter().enumerate() {
                    let own =
                        k.tensor(x.rows, vocab.len(), head.logits(self.reference, vocab, &x)?)?;
                    // A partial is padded to the whole vocabulary, so only one row is built at a
                    // time.
                    for row in 0..x.rows {
                        let padded = k.view(&own, row..row + 1, -(vocab.start as isize), width)?;
                        each(index, start + row, padded)?;
                    }
                }
                return Ok(());
            }
        };
        partials?.into_iter().enumerate().try_for_each(|(index, it)| each(index, start, it))
    }

    /// Returns a summary of each row of [`Self::partials`]. `key` is that of position 0.
    pub(crate) fn summaries(
        &self,
        k: &dyn Kernels,
        batches: &[Batch],
        state: &mut LayerState,
        key: SketchKey,
    ) -> Result<ByRank<Summary>> {
        let mut all = vec![Vec::new(); self.ranks.len()];
        for batch in batches {
            self.partials(k, batch, state, |index, start, partial| {
                k.summarize(&partial, key.skip(start)).map(|rows| all[index].extend(rows))
            })?;
        }
        Ok(all)
    }

    fn embed(&self, vocab: &Range<usize>, tokens: &[TokenId]) -> Result<Tensor> {
        let (k, width) = (self.kernels(), self.reference.checkpoint.config.hidden_size);
        let mut rows = vec![0.0; tokens.len() * width];
        let all = rows.chunks_exact_mut(width).zip(tokens);
        for (row, token) in all.filter(|it| vocab.contains(&it.1.index())) {
            row.copy_from_slice(&self.reference.rows_of(Site::EMBED, &[*token])?);
            k.numerics().precision.round_all(row);
        }
        k.tensor(tokens.len(), width, rows)
    }
}
