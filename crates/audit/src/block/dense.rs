//! The reference for attention, DeltaNet and an MLP, which each end in one row-parallel projection.

use std::ops::Range;

use anyhow::{Context, Result};
use tpgate_base::ids::{Op, Site};
use tpgate_checkpoint::{
    layout::{Role, TensorSpec},
    plan::Parallelism,
};
use tpgate_evidence::tap::{TapJournal, TensorName};
use tpgate_kernels::{Kernels, Matrix, Tensor};
use tpgate_model::{Block, LayerState, LoadedWeights, Positions, RmsNorm, shard_ranges};
use tpgate_numerics::{precision::Precision, projection::Sketch};

use super::{
    expected::{BlockReference, Expected, Heads, Terms, dot, squared_move},
    recorded::Outputs,
};
use crate::{
    Auditor, closing_width,
    pass::{ByRank, PassAudit, chunks, sample},
    tiling,
};

struct Bias {
    values: Vec<f32>,
    sketch: Sketch,
}

/// A whole block, with its closing projection divided as the engine's ranks have it.
pub struct DenseReference {
    block: Block,
    /// Each term of the sum: its input columns of the projection, and its part of the matrix.
    parts: Vec<(Range<usize>, Matrix)>,
    terms: Terms,
    bias: Option<Bias>,
}

/// Whether the engine had stored DeltaNet's state in 16 bits before it went on with this position.
fn rounds_state_before(pass: &PassAudit, position: usize) -> bool {
    let auditor = pass.auditor;
    pass.site.op == Op::Deltanet
        && auditor.arithmetic.state != Precision::Fp32
        && auditor.ranks[0].begins_segment(pass.pass.rows[position])
}

/// The chunks in which to compute some positions. One begins wherever the state was rounded.
fn steps(pass: &PassAudit, positions: Range<usize>) -> Vec<Range<usize>> {
    let inner = positions.clone().skip(1).filter(|at| rounds_state_before(pass, *at));
    let edges = Vec::from_iter([positions.start].into_iter().chain(inner).chain([positions.end]));
    edges.windows(2).flat_map(|pair| chunks(pair[0]..pair[1])).collect()
}

impl DenseReference {
    /// Returns `None` if the tap did not say which columns each rank has.
    pub fn load(auditor: &Auditor, site: Site) -> Result<Option<Self>> {
        let (k, checkpoint, source) = (auditor.k, auditor.checkpoint, auditor.weights());
        let total = closing_width(checkpoint, site).context("not a block")?;
        let Some(columns) = TapJournal::columns(auditor.ranks, site, Some(total)) else {
            return Ok(None);
        };
        let Some(ranges) = tiling(&columns, total) else { return Ok(None) };
        let term = |own: &Range<usize>| ranges.iter().position(|range| range == own);
        let Some(term_of) = columns.iter().map(term).collect() else { return Ok(None) };
        let rank_of = |range: &Range<usize>| columns.iter().position(|own| own == range);

        let (config, specs) = (&checkpoint.config, checkpoint.layout.at(&checkpoint.config, site));
        let out = specs.iter().find(|spec| spec.role == Role::Out).context("no projection")?;
        let parts = source.split_columns(out, &out.whole(), &ranges)?;
        let matrices = parts.into_iter().map(|part| k.load(part)).collect::<Result<Vec<_>>>()?;
        let rest = |spec: &TensorSpec| (spec.role != Role::Out).then(|| spec.whole());
        let loaded = LoadedWeights::load(k, &source, &specs, rest)?;
        let weights = loaded.at_site(k, config, specs);
        let bias = weights.optional(Role::OutBias)?.map(|bias| k.read(&bias)).transpose()?;
        Ok(Some(Self {
            block: Block::new(
                &weights,
                site,
                &shard_ranges::shard_of(config, 0..1, Parallelism::UNSHARDED),
            )?,
            terms: Terms { term_of, rank_of_term: ranges.iter().filter_map(rank_of).collect() },
            parts: ranges.into_iter().zip(matrices).collect(),
            bias: bias.map(|values| Bias {
                sketch: auditor.sketch_rows(&values, values.len())[0],
                values,
            }),
        }))
    }

    /// Runs the block up to its closing projection, and passes on the chunks of `spans`. The keys
    /// and values come from the recorded inputs, so nothing of the engine's cache is trusted.
    fn run(
        &self,
        k: &dyn Kernels,
        pass: &PassAudit,
        spans: &[Range<usize>],
        mut each: impl FnMut(Range<usize>, Tensor) -> Result<()>,
    ) -> Result<()> {
        let (auditor, mut state, mut end) = (pass.auditor, LayerState::default(), 0);
        for span in spans {
            let history = if pass.site.has_history() { end..span.start } else { 0..0 };
            for chunk in steps(pass, history).into_iter().chain(steps(pass, span.clone())) {
                if rounds_state_before(pass, chunk.start) {
                    state.round_recurrent(auditor.k, auditor.arithmetic.state)?;
                }
                let rows = &pass.pass.rows[chunk.clone()];
                let input = auditor.shared_rows(pass.site, TensorName::Input, rows)?;
                let input = auditor.upload(input, auditor.hidden())?;
                let positions = Positions::new(&auditor.checkpoint.config, chunk.clone());
                if chunk.start < span.start {
                    self.block.extend_state(k, &input, &positions, &mut state)?;
                } else {
                    each(chunk, self.block.after_norm(k, &input, &positions, &mut state)?)?;
                }
            }
            end = span.end;
        }
        Ok(())
    }

    /// Applies one term's part of the projection to its columns.
    fn project(&self, auditor: &Auditor, term: usize, x: &Tensor) -> Result<Vec<(Sketch, f64)>> {
        let partial = auditor.k.logits(x, &self.parts[term].1)?;
        let values = auditor.k.download(&partial)?;
        let values = values.real();
        let with_bias = |row| self.bias.as_ref().map_or(0.0, |bias| dot(row, &bias.values));
        let dots = values.chunks_exact(partial.cols).map(with_bias);
        Ok(auditor.sketch_rows(&values, partial.cols).into_iter().zip(dots).collect())
    }

    fn project_all(&self, auditor: &Auditor, whole: &Tensor) -> Result<ByRank<(Sketch, f64)>> {
        let of_term = |term: usize| {
            self.project(auditor, term, &auditor.k.take_cols(whole, self.parts[term].0.clone())?)
        };
        (0..self.parts.len()).map(of_term).collect()
    }

    /// The engine's input of the closing projection on one rank, in that rank's columns.
    fn engine_heads(&self, pass: &PassAudit, rank: usize, rows: &[usize]) -> Result<Vec<f32>> {
        let (journal, own) = (pass.auditor.ranks[rank], &self.parts[self.terms.term_of[rank]].0);
        let width = journal.width(pass.site, TensorName::Heads, rows[0]).unwrap_or(own.len());
        let values = journal.whole_rows(pass.site, TensorName::Heads, rows, width)?;
        let values = values.ok_or_else(|| crate::Missing::tensor(pass.site, TensorName::Heads))?;
        // A projection may be given all the columns, and take its own from them.
        let own = if width == own.len() { 0..width } else { own.clone() };
        Ok(values.chunks_exact(width).flat_map(|row| &row[own.clone()]).copied().collect())
    }

    /// Engines add the bias on one rank, or a part of it on each, or after the all-reduce.
    fn bias_share(&self, rank: usize, expected: &Expected, outputs: &Outputs) -> f32 {
        let distance = |share: &f32| -> f64 {
            let rows = outputs.partials[rank].iter().enumerate();
            let each = rows.filter_map(|(row, got)| {
                Some(got.as_ref()?.distance(&expected.with_share(rank, row, *share)))
            });
            each.filter(|distance| distance.is_finite()).sum()
        };
        let shares = [0.0, 1.0, 1.0 / self.terms.term_of.len() as f32];
        match (self.bias.is_some(), self.terms.is_sharded()) {
            (false, _) => 0.0,
            (true, false) => 1.0,
            (true, true) => {
                shares.into_iter().min_by(|a, b| distance(a).total_cmp(&distance(b))).unwrap_or(0.0)
            }
        }
    }
}

impl BlockReference for DenseReference {
    fn norm(&self) -> &RmsNorm {
        &self.block.norm
    }

    fn terms(&self) -> &Terms {
        &self.terms
    }

    fn expected(&self, pass: &PassAudit, outputs: &Outputs) -> Result<Expected> {
        let (auditor, world) = (pass.auditor, self.terms.term_of.len());
        let total = self.parts.last().map_or(0, |term| term.0.end);
        let has_heads = auditor.ranks.iter().zip(&self.terms.term_of).all(|(journal, &term)| {
            let row = pass.pass.rows[pass.pass.first_own];
            let width = journal.width(pass.site, TensorName::Heads, row);
            width == Some(self.parts[term].0.len()) || width == Some(total)
        });
        let mut heads =
            Heads { sketches: vec![Vec::new(); world], samples: vec![Vec::new(); world] };
        let mut partials = vec![Vec::new(); world];
        // Projects the engine's own heads on one rank, and returns them.
        let project_heads = |all: &mut ByRank<_>, rank: usize, chunk: Range<usize>| {
            let term = self.terms.term_of[rank];
            let got = self.engine_heads(pass, rank, &pass.pass.rows[chunk])?;
            let x = auditor.upload(got.clone(), self.parts[term].0.len())?;
            all[rank].extend(self.project(auditor, term, &x)?);
            anyhow::Ok(got)
        };
        // Without its prefix the heads cannot be computed again, but the projection after them can.
        let lacks_history = pass.site.has_history() && !pass.pass.has_prefix();
        for chunk in chunks(pass.positions()).filter(|_| lacks_history) {
            (0..world)
                .try_for_each(|at| project_heads(&mut partials, at, chunk.clone()).map(drop))?;
        }
        let spans = Vec::from_iter((!lacks_history).then(|| pass.positions()));
        self.run(auditor.k, pass, &spans, |chunk, whole| {
            if !has_heads {
                let terms = self.project_all(auditor, &whole)?;
                partials
                    .iter_mut()
                    .zip(&self.terms.term_of)
                    .for_each(|(all, &at)| all.extend(&terms[at]));
                return Ok(());
            }
            let whole = auditor.k.download(&whole)?;
            let whole = whole.real();
            for (rank, &term) in self.terms.term_of.iter().enumerate() {
                let own = &self.parts[term].0;
                let got = project_heads(&mut partials, rank, chunk.clone())?;
                let rows = got.chunks_exact(own.len()).zip(whole.chunks_exact(total));
                heads.samples[rank].extend(chunk.clone().zip(rows).map(|(at, (got, expected))| {
                    let expected = &expected[own.clone()];
                    let squares = [dot(got, got), dot(expected, expected)];
                    let distance =
                        (squares[0] + squares[1] - 2.0 * dot(got, expected)).abs().sqrt();
                    sample(at, distance, squares.map(f64::sqrt), 0.0)
                }));
                heads.sketches[rank].extend(auditor.sketch_columns(&whole, total, own));
            }
            Ok(())
        })?;
        let biases =
            self.bias.iter().flat_map(|bias| pass.positions().map(|_| bias.sketch)).collect();
        let expected =
            Expected { heads: has_heads.then_some(heads), partials, biases, ..Expected::default() };
        let bias_shares =
            (0..world).map(|rank| self.bias_share(rank, &expected, outputs)).collect();
        Ok(Expected { bias_shares, ..expected })
    }

    fn add_perturbed_run(
        &self,
        pass: &PassAudit,
        expected: &Expected,
        spans: &[Range<usize>],
        seed: u64,
        squares: &mut ByRank<f32>,
    ) -> Result<()> {
        let (auditor, first) = (pass.auditor, pass.positions().start);
        self.run(&auditor.perturbed(pass.site, seed), pass, spans, |chunk, whole| {
            let terms: ByRank<Sketch> = if expected.heads.is_some() {
                let values = auditor.k.download(&whole)?;
                let sketch =
                    |term: &(_, _)| auditor.sketch_columns(&values.real(), whole.cols, &term.0);
                self.parts.iter().map(sketch).collect()
            } else {
                let terms = self.project_all(auditor, &whole)?.into_iter();
                terms.map(|rows| rows.into_iter().map(|row| row.0).collect()).collect()
            };
            for (rank, &term) in self.terms.term_of.iter().enumerate() {
                for (row, moved) in (chunk.start - first..).zip(&terms[term]) {
                    let heads = expected.heads.as_ref().map(|heads| heads.sketches[rank][row]);
                    squares[rank][row] +=
                        squared_move(moved, &heads.unwrap_or(expected.partials[rank][row].0));
                }
            }
            Ok(())
        })
    }
}
