//! Runs the reference for attention, DeltaNet or an MLP on a recording's inputs.

mod together;

use std::ops::Range;

use anyhow::{Context, Result};
use tpgate_base::{
    digest::Digest,
    ids::{Op, Site},
};
use tpgate_checkpoint::Config;
use tpgate_evidence::tap::{TapJournal, TensorName};
use tpgate_kernels::{Kernels, Tensor};
use tpgate_model::{Block, LayerState, Positions, RmsNorm, RowParallelLinear};
use tpgate_numerics::{coarse::Coarse, precision::Precision, projection::Sketch};

use super::{
    expected::{Both, Expected, RecordedBlock, Terms},
    recorded::Outputs,
    variants::Rows,
};
use crate::{
    ByRank,
    causes::Causes,
    recording::{
        Auditor,
        pass::{CHUNK_ROWS, Missing, PassAudit, chunks, places},
        prefixes::Prefixes,
    },
    reference::{
        Loading,
        dense::DenseReference,
        shard_ranges::{closing_width, tiling},
    },
    sample::{Sample, Samples, dot},
    tested::Tested,
};

struct Bias {
    values: Vec<f32>,
    sketch: Sketch,
}

/// A whole block, with its closing projection divided as the engine's ranks have it.
pub struct RecordedDense {
    /// It has a part for each term of the sum, and none of them adds the bias.
    dense: DenseReference,
    terms: Terms,
    bias: Option<Bias>,
    prefixes: Prefixes<LayerState>,
}

/// What a run of the block is. All but a variant share a prefix's state with other requests.
#[derive(Clone, Copy)]
pub enum RunOf<'a> {
    Reference,
    Perturbed(u64),
    /// Its kernels may differ, and so may its config.
    Variant(Option<&'a Config>),
}

/// Whether the engine had stored DeltaNet's state in 16 bits before it went on with this position.
fn rounds_state_before(pass: &PassAudit, position: usize) -> bool {
    pass.site.op == Op::Deltanet
        && pass.auditor.arithmetic.state != Precision::Fp32
        && pass.ranks()[0].begins_segment(pass.pass.rows[position])
}

fn round_state_before(pass: &PassAudit, position: usize, state: &mut LayerState) -> Result<()> {
    match rounds_state_before(pass, position) {
        true => state.round_recurrent(pass.auditor.k, pass.auditor.arithmetic.state),
        false => Ok(()),
    }
}

/// The chunks in which to compute some positions. One begins wherever the state was rounded.
fn steps(pass: &PassAudit, positions: Range<usize>) -> Vec<Range<usize>> {
    let inner = positions.clone().skip(1).filter(|at| rounds_state_before(pass, *at));
    let edges = Vec::from_iter([positions.start].into_iter().chain(inner).chain([positions.end]));
    edges.windows(2).flat_map(|pair| chunks(pair[0]..pair[1])).collect()
}

impl RecordedDense {
    /// Returns `None` if the tap did not say which columns each rank has. With `coarse`, the
    /// matrices are rounded to that type.
    pub fn load(auditor: &Auditor, site: Site, coarse: Option<Coarse>) -> Result<Option<Self>> {
        let total = closing_width(&auditor.checkpoint.config, site).context("not a block")?;
        let Some(columns) = TapJournal::columns(auditor.stages.at(site), site, Some(total)) else {
            return Ok(None);
        };
        let Some(ranges) = tiling(&columns, total) else { return Ok(None) };
        let term = |own: &Range<usize>| ranges.iter().position(|range| range == own);
        let Some(term_of) = columns.iter().map(term).collect() else { return Ok(None) };
        let rank_of = |range: &Range<usize>| columns.iter().position(|own| own == range);

        let loading = coarse.map_or(Loading::Resident, Loading::Rounded);
        let mut dense =
            DenseReference::load(&auditor.reference(), site, &(0..1), &ranges, loading)?;
        let bias = dense.parts[0].1.bias.take().map(|bias| auditor.k.read(&bias)).transpose()?;
        let bias = bias
            .map(|values| Bias { sketch: auditor.sketch_rows(&values, values.len())[0], values });
        let terms = Terms { term_of, rank_of_term: ranges.iter().filter_map(rank_of).collect() };
        Ok(Some(Self { dense, terms, bias, prefixes: auditor.prefixes() }))
    }

    /// Takes the block's state through some positions.
    fn extend(
        &self,
        k: &dyn Kernels,
        pass: &PassAudit,
        (block, config): (&Block, &Config),
        state: &mut LayerState,
        positions: Range<usize>,
    ) -> Result<()> {
        for chunk in steps(pass, positions) {
            round_state_before(pass, chunk.start, state)?;
            let input = pass.input(chunk.clone())?;
            block.extend_state(k, Positions::new(config, chunk).of(&input), state)?;
        }
        Ok(())
    }

    /// The state behind a pass's cached prefix, in the reference or in the perturbed run of a `seed`.
    /// Each chunk has perturbations of its own, so it does not matter which request computed it.
    fn behind_prefix(&self, pass: &PassAudit, seed: Option<u64>) -> Result<LayerState> {
        let (end, is_attention) = (pass.pass.first_own, pass.site.op == Op::Attention);
        let (mut state, known) =
            self.prefixes.take(seed, &pass.rows[..end], is_attention).unwrap_or_default();
        let known = if known < end && seed.is_some() { known - known % CHUNK_ROWS } else { known };
        state.truncate(known);
        let own = (&self.dense.block, &pass.auditor.checkpoint.config);
        for chunk in chunks(known..end) {
            let perturbed = seed.map(|it| pass.perturbed(Digest(it).then(chunk.start as u64).0));
            self.extend(
                perturbed.as_ref().map_or(pass.kernels(), |it| it),
                pass,
                own,
                &mut state,
                chunk,
            )?;
        }
        Ok(state)
    }

    /// Runs the block up to its closing projection, and passes on the chunks of `spans`. The keys
    /// and values come from the recorded inputs, so nothing of the engine's cache is trusted.
    fn run(
        &self,
        k: &dyn Kernels,
        pass: &PassAudit,
        of: RunOf,
        spans: &[Range<usize>],
        mut each: impl FnMut(Range<usize>, Tensor) -> Result<()>,
    ) -> Result<()> {
        let (auditor, mut state, mut end) = (pass.auditor, LayerState::default(), 0);
        let (config, seed) = match of {
            RunOf::Variant(config) => (config, None),
            RunOf::Reference => (None, Some(None)),
            RunOf::Perturbed(seed) => (None, Some(Some(seed))),
        };
        let variant = config.map(|it| self.dense.variant(&auditor.reference(), it)).transpose()?;
        let block = variant.as_ref().unwrap_or(&self.dense.block);
        let config = config.unwrap_or(&auditor.checkpoint.config);
        let seed = seed.filter(|_| {
            pass.site.has_history() && !spans.is_empty() && auditor.shared_starts.has(pass.pass)
        });
        if let Some(seed) = seed {
            (state, end) = (self.behind_prefix(pass, seed)?, pass.pass.first_own);
        }
        let at_prefix = state.without_cache();
        for span in spans {
            let history = if pass.site.has_history() { end..span.start } else { 0..0 };
            self.extend(k, pass, (block, config), &mut state, history)?;
            for chunk in steps(pass, span.clone()) {
                round_state_before(pass, chunk.start, &mut state)?;
                let (input, positions) =
                    (pass.input(chunk.clone())?, Positions::new(config, chunk.clone()));
                each(chunk, block.after_norm(k, positions.of(&input), &mut state)?)?;
            }
            end = span.end;
        }
        // A later request may have this one's own rows in its prefix too.
        let (state, end) = match (pass.site.op, seed) {
            (Op::Attention, Some(None)) => (state, end),
            (Op::Attention, _) => (state, pass.pass.first_own),
            _ => (at_prefix, pass.pass.first_own),
        };
        if let Some(seed) = seed.filter(|_| end > 0) {
            self.prefixes.keep(seed, &pass.rows[..end], state);
        }
        Ok(())
    }

    /// A rank's part of the closing projection, with the columns that it takes.
    fn part(&self, rank: usize) -> &(Range<usize>, RowParallelLinear) {
        &self.dense.parts[self.terms.term_of[rank]]
    }

    fn columns(&self, rank: usize) -> Range<usize> {
        self.part(rank).0.clone()
    }

    /// The heads that a rank has whole, each with its columns among the rank's own.
    pub fn heads_of(&self, rank: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let (own, dim) = (self.columns(rank), self.dense.parts[0].1.block_size);
        let columns = move |head: usize| head * dim - own.start..(head + 1) * dim - own.start;
        (own.start.div_ceil(dim)..own.end / dim).map(move |head| (head, columns(head)))
    }

    /// Each rank's rows over `spans`: its heads, or else the lanes of its partial without the bias.
    pub fn rows(
        &self,
        k: &dyn Kernels,
        pass: &PassAudit,
        config: Option<&Config>,
        spans: &[Range<usize>],
        of_heads: bool,
    ) -> Result<Rows> {
        let (auditor, mut all) = (pass.auditor, vec![Vec::new(); self.terms.term_of.len()]);
        self.run(k, pass, RunOf::Variant(config), spans, |_, whole| {
            if of_heads {
                for row in auditor.k.download(&whole)?.real().chunks_exact(whole.cols) {
                    for (rank, all) in all.iter_mut().enumerate() {
                        all.push(row[self.columns(rank)].to_vec());
                    }
                }
            } else {
                for (all, own) in all.iter_mut().zip(self.project_all(auditor, &whole)?) {
                    all.extend(own.iter().map(|it| it.0.lanes.0.to_vec()));
                }
            }
            Ok(())
        })?;
        Ok(all)
    }

    /// The reference's rows at some positions, as [`Self::rows`] has them, and the engine's errors.
    pub fn expected_and_errors(&self, both: Both, positions: &[usize]) -> Result<[Rows; 2]> {
        let Both { pass, expected, outputs } = both;
        let of_row = |rank: usize, position: usize| {
            let row = pass.row(position);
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

    /// Sketches each row of a partial, and takes its dot product with the bias.
    fn sketch(&self, auditor: &Auditor, partial: &Tensor) -> Result<Vec<(Sketch, f64)>> {
        let values = auditor.k.download(partial)?;
        let values = values.real();
        let with_bias = |row| self.bias.as_ref().map_or(0.0, |bias| dot(row, &bias.values));
        let dots = values.chunks_exact(partial.cols).map(with_bias);
        Ok(auditor.sketch_rows(&values, partial.cols).into_iter().zip(dots).collect())
    }

    /// Each rank's partial without the bias, from the block's output.
    fn project_all(&self, auditor: &Auditor, whole: &Tensor) -> Result<ByRank<(Sketch, f64)>> {
        let terms = self.dense.project(auditor.k, whole)?;
        let terms = terms.iter().map(|it| self.sketch(auditor, it)).collect::<Result<Vec<_>>>()?;
        Ok(self.terms.term_of.iter().map(|&term| terms[term].clone()).collect())
    }

    /// The engine's input of the closing projection on one rank, in that rank's columns.
    fn engine_heads(&self, pass: &PassAudit, rank: usize, rows: &[usize]) -> Result<Vec<f32>> {
        let (journal, own) = (pass.ranks()[rank], self.columns(rank));
        let width = journal.width(pass.site, TensorName::Heads, rows[0]).unwrap_or(own.len());
        let values = journal.whole_rows(pass.site, TensorName::Heads, rows, width)?;
        let values = values.ok_or_else(|| Missing::tensor(pass.site, TensorName::Heads))?;
        if width == own.len() {
            return Ok(values);
        }
        // A projection may be given all the columns, and take its own from them.
        Ok(Vec::from_iter(values.chunks_exact(width).map(|row| &row[own.clone()])).concat())
    }

    /// Engines add the bias on one rank, or a part of it on each, or after the all-reduce.
    fn bias_share(&self, rank: usize, expected: &Expected, got: &[Option<Sketch>]) -> f32 {
        let distance = |share: &f32| -> f64 {
            let rows = got.iter().enumerate();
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

impl RecordedBlock for RecordedDense {
    fn norm(&self) -> &RmsNorm {
        &self.dense.block.norm
    }

    fn terms(&self) -> &Terms {
        &self.terms
    }

    fn expected(&self, passes: &[PassAudit], outputs: &Outputs) -> Result<Vec<Expected>> {
        let mut all = self.compute_each(passes)?;
        for (expected, rows) in all.iter_mut().zip(places(passes)) {
            let of_rank =
                |(rank, got): (usize, &Vec<_>)| self.bias_share(rank, expected, &got[rows.clone()]);
            expected.bias_shares = outputs.partials.iter().enumerate().map(of_rank).collect();
        }
        Ok(all)
    }

    fn perturbed_run(&self, both: Both, spans: &[Range<usize>], seed: u64) -> Result<Samples> {
        let Both { pass, expected, .. } = both;
        let auditor = pass.auditor;
        let mut all = vec![Vec::new(); self.terms.term_of.len()];
        self.run(&pass.perturbed(seed), pass, RunOf::Perturbed(seed), spans, |chunk, whole| {
            let Some(heads) = &expected.heads else {
                for (rank, moved) in self.project_all(auditor, &whole)?.iter().enumerate() {
                    for (at, (moved, _)) in chunk.clone().zip(moved) {
                        let (own, _) = &expected.partials[rank][pass.row(at)];
                        all[rank].push(Sample::of_sketches(at, moved, own));
                    }
                }
                return Ok(());
            };
            let values = auditor.k.download(&whole)?;
            for (at, moved) in chunk.zip(values.real().chunks_exact(whole.cols)) {
                let own = heads.rows.row(pass.row(at));
                for (rank, all) in all.iter_mut().enumerate() {
                    let columns = self.columns(rank);
                    all.push(Sample::of_rows(at, &moved[columns.clone()], &own[columns]));
                }
            }
            Ok(())
        })?;
        Ok(all)
    }

    fn rounds_again_after_heads(&self) -> bool {
        let projection = &self.dense.parts[0].1;
        projection.input.is_some() || projection.adapter.is_some()
    }

    fn perturbed_projection(
        &self,
        both: Both,
        spans: &[Range<usize>],
        seed: u64,
    ) -> Result<Samples> {
        let Both { pass, expected, .. } = both;
        let (auditor, k) = (pass.auditor, pass.perturbed(seed));
        let of_rank = |(rank, own): (usize, &Vec<(Sketch, f64)>)| {
            let ((columns, projection), mut all) = (self.part(rank), Vec::new());
            for chunk in spans.iter().cloned().flat_map(chunks) {
                let heads = self.engine_heads(pass, rank, &pass.pass.rows[chunk.clone()])?;
                let moved = projection.partial(&k, &auditor.upload(heads, columns.len())?)?;
                let moved = chunk.zip(self.sketch(auditor, &moved)?);
                all.extend(
                    moved.map(|(at, it)| Sample::of_sketches(at, &it.0, &own[pass.row(at)].0)),
                );
            }
            Ok(all)
        };
        expected.partials.iter().enumerate().map(of_rank).collect()
    }

    fn test_causes(&self, both: Both, positions: &[usize], causes: Causes) -> Result<Vec<Tested>> {
        super::variants::test(self, both, positions, causes)
    }
}
