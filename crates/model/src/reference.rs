//! The reference: a block run unsharded, and then each rank's part of its closing projection.

use std::ops::Range;

use anyhow::{Context, Result};
use tpgate_base::ids::{Op, Rank, Site, TokenId};
use tpgate_checkpoint::layout::Role;
use tpgate_checkpoint::{
    Checkpoint,
    layout::{TensorSlice, TensorSpec},
    plan::ShardSpec,
};
use tpgate_kernels::{Kernels, Tensor};
use tpgate_numerics::{Summary, weight::Weight};

use super::shares;
use crate::{Block, LayerState, LoadedWeights, Norm, Positions, RowParallel, Stored, Weights};

/// Rows of the head that are loaded at a time.
const HEAD_SLAB: usize = 2048;

pub struct Reference<'a> {
    pub kernels: &'a dyn Kernels,
    pub checkpoint: &'a Checkpoint,
    pub weights: &'a Stored<'a>,
    pub world: usize,
}

/// One site of the reference, for some ranks.
pub struct SiteReference<'a> {
    of: &'a Reference<'a>,
    pub(crate) site: Site,
    /// The ranks whose partials it gives, in this order.
    pub(crate) subjects: Range<usize>,
    work: Work,
}

enum Work {
    /// The table, and each rank's part of the vocabulary.
    Embed(TensorSpec, Vec<Range<usize>>),
    Head(Norm, TensorSpec, Vec<Range<usize>>),
    /// For each rank, its columns of the block's output and of the projection.
    Block(Block, Vec<(Range<usize>, RowParallel)>),
}

impl Reference<'_> {
    pub fn columns(&self, site: Site, rank: Rank) -> Option<Range<usize>> {
        let config = &self.checkpoint.config;
        shares::columns(config, site, &shares::share(config, rank.0..rank.0 + 1, self.world))
    }

    pub fn positions(&self, positions: Range<usize>) -> Positions<'_> {
        Positions::new(&self.checkpoint.config, positions)
    }

    pub fn load(&self, site: Site, subjects: Range<usize>) -> Result<SiteReference<'_>> {
        let (k, config) = (self.kernels, &self.checkpoint.config);
        let specs = self.checkpoint.layout.at(config, site);
        let out = specs
            .iter()
            .find(|spec| spec.role == Role::Out)
            .context("the model has no head")?
            .clone();
        let together = shares::share(config, subjects.clone(), self.world);
        let cut = |spec: &TensorSpec| match subjects.len() == self.world {
            true => Some(spec.whole()),
            false => together.cut(config, spec),
        };
        let loaded = LoadedWeights::load_with(
            &specs,
            |spec| cut(spec).filter(|_| spec.role != Role::Out),
            |spec, cut| self.weights.lazily(k, spec, cut),
        )?;
        let parts = loaded.parts(k, config, specs);
        let each = subjects.clone().map(|rank| shares::share(config, rank..rank + 1, self.world));
        let work = match site.op {
            Op::Embed => Work::Embed(out, each.map(|share| share.vocab).collect()),
            Op::Logits => {
                Work::Head(parts.norm(Role::Norm)?, out, each.map(|share| share.vocab).collect())
            }
            Op::Attention | Op::Deltanet | Op::Mlp => {
                let all = cut(&out).context("an empty projection")?;
                let within = |share: &ShardSpec| {
                    let columns = shares::columns(config, site, share).unwrap_or_default();
                    columns.start - all.cols.start..columns.end - all.cols.start
                };
                let columns: Vec<_> = each.clone().map(|share| within(&share)).collect();
                let weights = self.split(&out, &all, &columns)?;
                let mut projections = Vec::new();
                for ((share, columns), weight) in each.zip(columns).zip(weights) {
                    let bias = parts.optional(Role::OutBias)?.filter(|_| share.adds_bias);
                    let (weight, block) = (k.load(weight)?, RowParallel::block(config, site)?);
                    projections.push((columns, RowParallel { weight, bias, block }));
                }
                Work::Block(Block::new(&parts, site, &together)?, projections)
            }
        };
        Ok(SiteReference { of: self, site, subjects, work })
    }

    /// Reads a cut once, and gives each of these runs of its columns as a matrix.
    fn split(
        &self,
        spec: &TensorSpec,
        cut: &TensorSlice,
        columns: &[Range<usize>],
    ) -> Result<Vec<Weight>> {
        // In an fp32 run a matrix keeps its stored type, which an empty read tells.
        let (rows, precision) =
            (cut.row_count(), self.weights.read(spec, &cut.part(0..0))?.precision);
        let mut parts: Vec<_> =
            columns.iter().map(|columns| Weight::zeros(rows, columns.len(), precision)).collect();
        for (first, slab) in cut.slabs() {
            let slab = self.weights.read(spec, &slab)?;
            for (part, columns) in parts.iter_mut().zip(columns) {
                part.fill(first, &slab, columns.start);
            }
        }
        Ok(parts)
    }
}

impl SiteReference<'_> {
    pub(crate) fn kernels(&self) -> &dyn Kernels {
        self.of.kernels
    }

    /// What each rank's partial should be for the tokens of `span`. `input` is held by
    /// `from`, and is `None` at the embedding.
    pub(crate) fn partials(
        &self,
        from: &dyn Kernels,
        tokens: &[TokenId],
        input: Option<&Tensor>,
        span: &Positions,
        state: &mut LayerState,
    ) -> Result<Vec<Tensor>> {
        let k = self.of.kernels;
        let input = || k.fetch(from, input.context("a block needs its input")?);
        match &self.work {
            Work::Embed(table, parts) => {
                parts.iter().map(|own| self.embed(table, own, tokens)).collect()
            }
            Work::Head(norm, head, parts) => {
                let x = norm.apply(k, &input()?)?;
                let padded = |own| self.padded(head, own, &self.logits(head, own, &x)?, 0..x.rows);
                parts.iter().map(padded).collect()
            }
            Work::Block(block, projections) => {
                let whole = block.forward(k, &input()?, span, state)?;
                projections
                    .iter()
                    .map(|(columns, out)| out.partial(k, &k.take_cols(&whole, columns.clone())?))
                    .collect()
            }
        }
    }

    pub(crate) fn summaries(
        &self,
        from: &dyn Kernels,
        tokens: &[TokenId],
        input: Option<&Tensor>,
        span: &Positions,
        state: &mut LayerState,
    ) -> Result<Vec<Vec<Summary>>> {
        let k = self.of.kernels;
        let (Work::Head(norm, head, parts), Some(input)) = (&self.work, input) else {
            let partials = self.partials(from, tokens, input, span, state)?;
            return partials.iter().map(|partial| k.summarize(partial)).collect();
        };
        // Rows as wide as the vocabulary are only made one at a time.
        let x = norm.apply(k, &k.fetch(from, input)?)?;
        let summarize = |own: &Range<usize>| {
            let (logits, mut rows) = (self.logits(head, own, &x)?, Vec::new());
            for row in 0..x.rows {
                rows.extend(k.summarize(&self.padded(head, own, &logits, row..row + 1)?)?);
            }
            Ok(rows)
        };
        parts.iter().map(summarize).collect()
    }

    fn embed(&self, table: &TensorSpec, own: &Range<usize>, tokens: &[TokenId]) -> Result<Tensor> {
        let mut rows = vec![0.0; tokens.len() * table.width()];
        for (row, token) in rows.chunks_exact_mut(table.width()).zip(tokens) {
            if own.contains(&token.index()) {
                let cut = table.some_rows(token.index()..token.index() + 1);
                row.copy_from_slice(&self.of.weights.read(table, &cut)?.row(0));
            }
        }
        self.of.kernels.tensor(tokens.len(), table.width(), rows)
    }

    /// Some rows of one part's logits, with zeros for the rest of the vocabulary.
    fn padded(
        &self,
        head: &TensorSpec,
        own: &Range<usize>,
        logits: &Tensor,
        rows: Range<usize>,
    ) -> Result<Tensor> {
        self.of.kernels.view(logits, rows, -(own.start as isize), head.shape[0])
    }

    /// The logits of one part of the vocabulary.
    fn logits(&self, head: &TensorSpec, own: &Range<usize>, x: &Tensor) -> Result<Tensor> {
        let (k, mut rows) = (self.of.kernels, vec![0.0; x.rows * own.len()]);
        for first in own.clone().step_by(HEAD_SLAB) {
            let slab = first..own.end.min(first + HEAD_SLAB);
            let weight = self.of.weights.lazily(k, head, head.some_rows(slab.clone()))?;
            let logits = k.read(&k.logits(x, &weight)?)?;
            for (row, part) in rows.chunks_exact_mut(own.len()).zip(logits.chunks_exact(slab.len()))
            {
                row[first - own.start..][..part.len()].copy_from_slice(part);
            }
        }
        k.tensor(x.rows, own.len(), rows)
    }
}
