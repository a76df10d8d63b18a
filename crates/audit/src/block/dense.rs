//! The reference for attention, DeltaNet and an MLP, which each end in one row-parallel projection.

use std::ops::Range;

use anyhow::{Context, Result};
use tpgate_base::ids::{Op, Site};
use tpgate_checkpoint::{
    Config,
    layout::{Role, TensorSpec},
    plan::Parallelism,
};
use tpgate_evidence::{
    cause::Tested,
    tap::{TapJournal, TensorName},
};
use tpgate_kernels::{Kernels, Matrix, Tensor};
use tpgate_model::{
    Block, LayerState, LoadedWeights, Positions, RmsNorm, RowParallelLinear, WeightSource,
    shard_ranges,
};
use tpgate_numerics::{coarse::Coarse, precision::Precision, projection::Sketch, weight::Weight};

use super::{
    expected::{BlockReference, Expected, Heads, Terms, dot, squared_move},
    recorded::Outputs,
};
use crate::{
    Auditor,
    causes::Causes,
    closing_width,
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
    /// The weights before the closing projection, from which a variant of the block can be made.
    loaded: LoadedWeights,
    /// The width of a head, if the block has heads.
    head_dim: Option<usize>,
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

fn new_block(
    auditor: &Auditor,
    site: Site,
    loaded: &LoadedWeights,
    config: &Config,
) -> Result<Block> {
    let weights = loaded.at_site(auditor.k, config, auditor.checkpoint.layout.at(config, site));
    Block::new(&weights, site, &shard_ranges::shard_of(config, 0..1, Parallelism::UNSHARDED))
}

fn rounded(mut weight: Weight, to: Coarse) -> Weight {
    let mut values = Vec::from_iter((0..weight.rows).flat_map(|row| weight.row(row)));
    to.round_all(&mut values, weight.cols);
    weight.set(0, &values);
    weight
}

/// The distance between two rows, and their norms.
fn distance_and_norms(a: &[f32], b: &[f32]) -> (f64, [f64; 2]) {
    let squares = [dot(a, a), dot(b, b)];
    ((squares[0] + squares[1] - 2.0 * dot(a, b)).abs().sqrt(), squares.map(f64::sqrt))
}

impl DenseReference {
    /// Returns `None` if the tap did not say which columns each rank has. With `coarse`, the
    /// matrices are rounded to that type.
    pub fn load(auditor: &Auditor, site: Site, coarse: Option<Coarse>) -> Result<Option<Self>> {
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
        let read = |spec: &TensorSpec| {
            let weight = source.read(spec, &spec.whole())?;
            anyhow::Ok(match coarse.filter(|_| spec.is_matrix()) {
                Some(to) => rounded(weight, to),
                None => weight,
            })
        };
        let parts = match coarse.map(|_| read(out)).transpose()? {
            Some(whole) => {
                let rows = Vec::from_iter(std::iter::once(0..whole.rows));
                ranges.iter().map(|columns| whole.select(&rows, columns.clone())).collect()
            }
            None => source.split_columns(out, &out.whole(), &ranges)?,
        };
        let matrices = parts.into_iter().map(|part| k.load(part)).collect::<Result<Vec<_>>>()?;
        let rest = |spec: &TensorSpec| (spec.role != Role::Out).then(|| spec.whole());
        let loaded = LoadedWeights::load_with(&specs, rest, |spec, _| k.load(read(spec)?))?;
        let weights = loaded.at_site(k, config, specs);
        let bias = weights.optional(Role::OutBias)?.map(|bias| k.read(&bias)).transpose()?;
        Ok(Some(Self {
            block: new_block(auditor, site, &loaded, config)?,
            loaded,
            head_dim: site
                .has_history()
                .then(|| RowParallelLinear::block_size(config, site))
                .transpose()?,
            terms: Terms { term_of, rank_of_term: ranges.iter().filter_map(rank_of).collect() },
            parts: ranges.into_iter().zip(matrices).collect(),
            bias: bias.map(|values| Bias {
                sketch: auditor.sketch_rows(&values, values.len())[0],
                values,
            }),
        }))
    }

    /// Runs the block up to its closing projection, and passes on the chunks of `spans`. The keys
    /// and values come from the recorded inputs, so nothing of the engine's cache is trusted. A
    /// `config` takes the place of the checkpoint's.
    fn run(
        &self,
        k: &dyn Kernels,
        pass: &PassAudit,
        config: Option<&Config>,
        spans: &[Range<usize>],
        mut each: impl FnMut(Range<usize>, Tensor) -> Result<()>,
    ) -> Result<()> {
        let (auditor, mut state, mut end) = (pass.auditor, LayerState::default(), 0);
        let variant =
            config.map(|it| new_block(auditor, pass.site, &self.loaded, it)).transpose()?;
        let (block, config) =
            (variant.as_ref().unwrap_or(&self.block), config.unwrap_or(&auditor.checkpoint.config));
        for span in spans {
            let history = if pass.site.has_history() { end..span.start } else { 0..0 };
            for chunk in steps(pass, history).into_iter().chain(steps(pass, span.clone())) {
                if rounds_state_before(pass, chunk.start) {
                    state.round_recurrent(auditor.k, auditor.arithmetic.state)?;
                }
                let rows = &pass.pass.rows[chunk.clone()];
                let input = auditor.shared_rows(pass.site, TensorName::Input, rows)?;
                let input = auditor.upload(input, auditor.hidden())?;
                let positions = Positions::new(config, chunk.clone());
                if chunk.start < span.start {
                    block.extend_state(k, &input, &positions, &mut state)?;
                } else {
                    each(chunk, block.after_norm(k, &input, &positions, &mut state)?)?;
                }
            }
            end = span.end;
        }
        Ok(())
    }

    fn columns(&self, rank: usize) -> Range<usize> {
        self.parts[self.terms.term_of[rank]].0.clone()
    }

    /// The heads that a rank has whole, each with its columns among the rank's own.
    pub fn heads_of(&self, rank: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let own = self.columns(rank);
        self.head_dim.into_iter().flat_map(move |dim| {
            let columns = move |head: usize| head * dim - own.start..(head + 1) * dim - own.start;
            (own.start.div_ceil(dim)..own.end / dim).map(move |head| (head, columns(head)))
        })
    }

    /// Each rank's rows over `spans`: its heads, or else the lanes of its partial without the bias.
    pub fn rows(
        &self,
        k: &dyn Kernels,
        pass: &PassAudit,
        config: Option<&Config>,
        spans: &[Range<usize>],
        of_heads: bool,
    ) -> Result<ByRank<Vec<f32>>> {
        let (auditor, mut all) = (pass.auditor, vec![Vec::new(); self.terms.term_of.len()]);
        self.run(k, pass, config, spans, |_, whole| {
            if of_heads {
                for row in auditor.k.download(&whole)?.real().chunks_exact(whole.cols) {
                    for (rank, all) in all.iter_mut().enumerate() {
                        all.push(row[self.columns(rank)].to_vec());
                    }
                }
            } else {
                let terms = self.project_all(auditor, &whole)?;
                for (all, &term) in all.iter_mut().zip(&self.terms.term_of) {
                    all.extend(terms[term].iter().map(|it| it.0.lanes.0.to_vec()));
                }
            }
            Ok(())
        })?;
        Ok(all)
    }

    /// The reference's rows at some positions, as [`Self::rows`] has them, and the engine's errors.
    pub fn expected_and_errors(
        &self,
        pass: &PassAudit,
        expected: &Expected,
        outputs: &Outputs,
        positions: &[usize],
    ) -> Result<[ByRank<Vec<f32>>; 2]> {
        let of_row = |rank: usize, position: usize| {
            let row = position - pass.positions().start;
            let Some(heads) = &expected.heads else {
                let got = outputs.partials[rank][row].unwrap_or_default().lanes;
                let error = got.minus(expected.partial(rank, row).lanes);
                return Ok((expected.partials[rank][row].0.lanes.0.to_vec(), error.0.to_vec()));
            };
            let own = heads.rows.row(row)[self.columns(rank)].to_vec();
            let got = self.engine_heads(pass, rank, &pass.pass.rows[position..=position])?;
            let error = got.iter().zip(&own).map(|(got, own)| got - own).collect();
            anyhow::Ok((own, error))
        };
        let of_rank = |rank| {
            positions.iter().map(|&at| of_row(rank, at)).collect::<Result<(Vec<_>, Vec<_>)>>()
        };
        Ok((0..self.terms.term_of.len()).map(of_rank).collect::<Result<(Vec<_>, Vec<_>)>>()?.into())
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
        let (journal, own) = (pass.auditor.ranks[rank], self.columns(rank));
        let width = journal.width(pass.site, TensorName::Heads, rows[0]).unwrap_or(own.len());
        let values = journal.whole_rows(pass.site, TensorName::Heads, rows, width)?;
        let values = values.ok_or_else(|| crate::Missing::tensor(pass.site, TensorName::Heads))?;
        // A projection may be given all the columns, and take its own from them.
        let own = if width == own.len() { 0..width } else { own };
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
        let (first, kept) =
            (pass.positions().start, if has_heads { pass.positions().len() } else { 0 });
        let mut heads = Heads {
            rows: Weight::zeros(kept, total, auditor.precision()),
            norms: vec![Vec::new(); world],
            samples: vec![Vec::new(); world],
        };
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
        self.run(auditor.k, pass, None, &spans, |chunk, whole| {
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
            heads.rows.set((chunk.start - first) * total, &whole);
            for (rank, &term) in self.terms.term_of.iter().enumerate() {
                let own = &self.parts[term].0;
                let got = project_heads(&mut partials, rank, chunk.clone())?;
                let rows = got.chunks_exact(own.len()).zip(whole.chunks_exact(total));
                for (at, (got, expected)) in chunk.clone().zip(rows) {
                    let (distance, norms) = distance_and_norms(got, &expected[own.clone()]);
                    heads.samples[rank].push(sample(at, distance, norms, 0.0));
                    heads.norms[rank].push(norms[1] as f32);
                }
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
        self.run(&auditor.perturbed(pass.site, seed), pass, None, spans, |chunk, whole| {
            let rows = chunk.start - first..chunk.end - first;
            let Some(heads) = &expected.heads else {
                let terms = self.project_all(auditor, &whole)?;
                for (rank, &term) in self.terms.term_of.iter().enumerate() {
                    for (row, moved) in rows.clone().zip(&terms[term]) {
                        squares[rank][row] +=
                            squared_move(moved.0.distance(&expected.partials[rank][row].0));
                    }
                }
                return Ok(());
            };
            for (row, moved) in
                rows.zip(auditor.k.download(&whole)?.real().chunks_exact(whole.cols))
            {
                let mut change = heads.rows.row(row);
                change.iter_mut().zip(moved).for_each(|(own, moved)| *own -= moved);
                for (rank, squares) in squares[..self.terms.term_of.len()].iter_mut().enumerate() {
                    let own = &change[self.columns(rank)];
                    squares[row] += squared_move(dot(own, own).sqrt());
                }
            }
            Ok(())
        })
    }

    fn test_causes(
        &self,
        pass: &PassAudit,
        rows: (&Expected, &Outputs),
        positions: &[usize],
        causes: Causes,
    ) -> Result<Vec<Tested>> {
        super::variants::test(self, pass, rows, positions, causes)
    }
}
