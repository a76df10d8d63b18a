//! The reference: a block run unsharded, and then each rank's part of its closing projection.

use std::ops::Range;

use anyhow::{Context, Result};

use super::shares;
use crate::{
    checkpoint::{
        Checkpoint,
        layout::{self, Spec},
    },
    ids::{Op, Rank, Site, TokenId},
    kernels::{Kernels, Summary, Tensor},
    model::{Block, Memory, RowParallel, Shelf, Span, Weights},
};

/// Rows of the head that are loaded at a time.
const HEAD_SLAB: usize = 2048;

pub struct Reference<'a> {
    pub kernels: &'a dyn Kernels,
    pub checkpoint: &'a Checkpoint,
    pub weights: &'a dyn Weights,
    pub world: usize,
}

/// One site of the reference, for some ranks.
pub struct Loaded<'a> {
    of: &'a Reference<'a>,
    site: Site,
    work: Work,
}

enum Work {
    /// The table, and each rank's part of the vocabulary.
    Embed(Spec, Vec<Range<usize>>),
    Head(Shelf, Spec, Vec<Range<usize>>),
    /// For each rank, its columns of the block's output and of the projection.
    Block(Block, Vec<(Range<usize>, RowParallel)>),
}

impl Reference<'_> {
    pub fn columns(&self, site: Site, rank: Rank) -> Option<Range<usize>> {
        let config = &self.checkpoint.config;
        shares::columns(config, site, &shares::share(config, rank.0..rank.0 + 1, self.world))
    }

    pub fn load(&self, site: Site, subjects: Range<usize>) -> Result<Loaded<'_>> {
        let (k, config) = (self.kernels, &self.checkpoint.config);
        let specs = self.checkpoint.layout.at(config, site);
        let out = specs
            .iter()
            .find(|spec| spec.role == layout::OUT)
            .context("the model has no head")?
            .clone();
        let together = shares::share(config, subjects.clone(), self.world);
        let cut = |spec: &Spec| match subjects.len() == self.world {
            true => Some(spec.whole()),
            false => together.cut(config, spec),
        };
        let shelf = Shelf::load(k, self.weights, &specs, |spec| {
            cut(spec).filter(|_| spec.role != layout::OUT)
        })?;
        let each = subjects.clone().map(|rank| shares::share(config, rank..rank + 1, self.world));
        let work = match site.op {
            Op::Embed => Work::Embed(out, each.map(|share| share.vocab).collect()),
            Op::Logits => Work::Head(shelf, out, each.map(|share| share.vocab).collect()),
            _ => {
                let parts = shelf.parts(k, config, specs.clone());
                let all = cut(&out).context("an empty projection")?;
                let weight = self.weights.read(&out, &all)?;
                let mut projections = Vec::new();
                for share in each {
                    let columns = shares::columns(config, site, &share).unwrap_or_default();
                    let columns = columns.start - all.cols.start..columns.end - all.cols.start;
                    let bias = parts.optional(layout::OUT_BIAS)?.filter(|_| share.adds_bias);
                    let (weight, block) = (
                        k.load(weight.columns(columns.clone()))?,
                        RowParallel::block(config, site),
                    );
                    projections.push((columns, RowParallel { weight, bias, block }));
                }
                Work::Block(Block::new(&parts, site, &together)?, projections)
            }
        };
        Ok(Loaded { of: self, site, work })
    }
}

impl Loaded<'_> {
    /// What each rank's partial should be for the tokens from `start` on. `input` is held by
    /// `from`, and is `None` at the embedding.
    pub fn partials(
        &self,
        from: &dyn Kernels,
        tokens: &[TokenId],
        input: Option<&Tensor>,
        start: usize,
        memory: &mut Memory,
    ) -> Result<Vec<Tensor>> {
        let (k, checkpoint) = (self.of.kernels, self.of.checkpoint);
        let input = || k.fetch(from, input.context("a block needs its input")?);
        match &self.work {
            Work::Embed(table, parts) => {
                parts.iter().map(|own| self.embed(table, own, tokens)).collect()
            }
            Work::Head(shelf, head, parts) => {
                let specs = checkpoint.layout.at(&checkpoint.config, Site::LOGITS);
                let x = shelf
                    .parts(k, &checkpoint.config, specs)
                    .norm(layout::NORM)?
                    .apply(k, &input()?)?;
                parts.iter().map(|own| self.logits(head, own, &x)).collect()
            }
            Work::Block(block, projections) => {
                // Only attention reads the angles, which take a while for a whole window.
                let rows = if self.site.op == Op::Attention { tokens.len() } else { 1 };
                let span = Span::new(k, &checkpoint.config, start..start + rows)?;
                let whole = block.forward(k, &input()?, &span, memory)?;
                projections
                    .iter()
                    .map(|(columns, out)| out.partial(k, &k.take_cols(&whole, columns.clone())?))
                    .collect()
            }
        }
    }

    pub fn summaries(
        &self,
        from: &dyn Kernels,
        tokens: &[TokenId],
        input: Option<&Tensor>,
        start: usize,
        memory: &mut Memory,
    ) -> Result<Vec<Vec<Summary>>> {
        let partials = self.partials(from, tokens, input, start, memory)?;
        partials.iter().map(|partial| self.of.kernels.summarize(partial)).collect()
    }

    fn embed(&self, table: &Spec, own: &Range<usize>, tokens: &[TokenId]) -> Result<Tensor> {
        let mut rows = vec![0.0; tokens.len() * table.width()];
        for (row, token) in rows.chunks_exact_mut(table.width()).zip(tokens) {
            if own.contains(&token.index()) {
                let cut = table.some_rows(token.index()..token.index() + 1);
                row.copy_from_slice(&self.of.weights.read(table, &cut)?.row(0));
            }
        }
        self.of.kernels.tensor(tokens.len(), table.width(), rows)
    }

    fn logits(&self, head: &Spec, own: &Range<usize>, x: &Tensor) -> Result<Tensor> {
        let (k, vocab) = (self.of.kernels, head.shape[0]);
        let mut rows = vec![0.0; x.rows * vocab];
        for first in own.clone().step_by(HEAD_SLAB) {
            let slab = first..own.end.min(first + HEAD_SLAB);
            let logits = k.read(&k.logits(
                x,
                &k.load(self.of.weights.read(head, &head.some_rows(slab.clone()))?)?,
            )?)?;
            for (row, part) in rows.chunks_exact_mut(vocab).zip(logits.chunks_exact(slab.len())) {
                row[slab.clone()].copy_from_slice(part);
            }
        }
        k.tensor(x.rows, vocab, rows)
    }
}
