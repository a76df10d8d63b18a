//! Computes what the ranks should have at a dense block, for one pass or for several short ones at once.

use std::ops::Range;

use anyhow::Result;
use tpgate_evidence::tap::TensorName;
use tpgate_kernels::Tensor;
use tpgate_model::LayerState;
use tpgate_numerics::weight::Weight;

use super::{RecordedDense, RunOf};
use crate::{
    ByRank,
    recording::{
        block::expected::{Expected, Heads},
        pass::{PassAudit, chunks, input_rows, places},
        projections::Batch,
    },
    sample::Sample,
};

/// Without its prefix the heads cannot be computed again, but the projection after them can.
fn lacks_history(pass: &PassAudit) -> bool {
    pass.site.has_history() && !pass.pass.has_prefix()
}

impl RecordedDense {
    /// The shares of the bias are left open.
    pub(super) fn compute_each(&self, passes: &[PassAudit]) -> Result<Vec<Expected>> {
        let kind = |it: &PassAudit| (self.has_heads(it), lacks_history(it));
        let mut all = Vec::new();
        for alike in passes.chunk_by(|a, b| kind(a) == kind(b)) {
            all.extend(self.compute(alike)?.split(alike));
        }
        Ok(all)
    }

    /// The number of columns that the closing projection takes on all ranks together.
    fn width(&self) -> usize {
        self.dense.parts.last().map_or(0, |term| term.0.end)
    }

    fn has_heads(&self, pass: &PassAudit) -> bool {
        pass.ranks().iter().enumerate().all(|(rank, journal)| {
            let width =
                journal.width(pass.site, TensorName::Heads, pass.pass.rows[pass.pass.first_own]);
            width == Some(self.columns(rank).len()) || width == Some(self.width())
        })
    }

    /// Runs the reference up to the closing projection, and passes on the own rows of all the passes in
    /// order. Several passes must be short.
    fn run_all(
        &self,
        passes: &[PassAudit],
        mut each: impl FnMut(Tensor) -> Result<()>,
    ) -> Result<()> {
        let run = |pass: &PassAudit, each: &mut dyn FnMut(Tensor) -> Result<()>| {
            self.run(pass.kernels(), pass, RunOf::Reference, &[pass.positions()], |_, it| each(it))
        };
        if let [only] = passes {
            return run(only, &mut each);
        }
        let PassAudit { auditor, site, .. } = passes[0];
        let rows = input_rows(passes);
        let input = auditor.shared_rows(site, TensorName::Input, &rows)?;
        if !site.has_history() {
            let positions = auditor.reference().positions(0..rows.len());
            return each(self.dense.block.after_norm(
                auditor.k,
                positions.of(&input),
                &mut LayerState::default(),
            )?);
        }
        let (batch, mut all) = (Batch::new(input), Vec::new());
        for (pass, rows) in passes.iter().zip(places(passes)) {
            pass.projections.join(&batch, pass.positions(), rows.start);
            run(pass, &mut |it| {
                all.push(it);
                Ok(())
            })?;
        }
        each(auditor.k.stack(&all)?)
    }

    /// What the ranks should have for passes that are alike in their heads and their history.
    fn compute(&self, passes: &[PassAudit]) -> Result<Expected> {
        let (first, world, total) = (&passes[0], self.terms.term_of.len(), self.width());
        let (auditor, has_heads) = (first.auditor, self.has_heads(first));
        let own = passes.iter().flat_map(|it| it.positions().map(|at| (at, it.pass.rows[at])));
        let (positions, rows): (Vec<usize>, Vec<usize>) = own.unzip();
        let mut heads = Heads {
            rows: Weight::zeros(if has_heads { rows.len() } else { 0 }, total, auditor.precision()),
            samples: vec![Vec::new(); world],
        };
        let mut partials = vec![Vec::new(); world];
        // Projects the engine's own heads on one rank, and returns them.
        let project_heads = |all: &mut ByRank<_>, rank: usize, chunk: Range<usize>| {
            let (columns, projection) = self.part(rank);
            let got = self.engine_heads(first, rank, &rows[chunk])?;
            let x = auditor.upload(got.clone(), columns.len())?;
            all[rank].extend(self.sketch(auditor, &projection.partial(auditor.k, &x)?)?);
            anyhow::Ok(got)
        };
        if lacks_history(first) {
            for (chunk, rank) in
                chunks(0..rows.len()).flat_map(|it| (0..world).map(move |at| (it.clone(), at)))
            {
                project_heads(&mut partials, rank, chunk)?;
            }
        } else if !has_heads {
            self.run_all(passes, |whole| {
                let ranks = self.project_all(auditor, &whole)?;
                partials.iter_mut().zip(ranks).for_each(|(all, own)| all.extend(own));
                Ok(())
            })?;
        } else {
            self.run_all(passes, |whole| {
                let chunk = partials[0].len()..partials[0].len() + whole.rows;
                let whole = auditor.k.take(whole)?;
                heads.rows.set(chunk.start * total, &whole);
                for rank in 0..world {
                    let (own, got) =
                        (self.columns(rank), project_heads(&mut partials, rank, chunk.clone())?);
                    let rows = got.chunks_exact(own.len()).zip(whole.chunks_exact(total));
                    for (&at, (got, expected)) in positions[chunk.clone()].iter().zip(rows) {
                        let sample = Sample::of_rows(at, got, &expected[own.clone()]);
                        heads.samples[rank].push(sample.allowing_for(first.series.rounding));
                    }
                }
                Ok(())
            })?;
        }
        let biases = self.bias.iter().flat_map(|bias| rows.iter().map(|_| bias.sketch)).collect();
        Ok(Expected { heads: has_heads.then_some(heads), partials, biases, ..Expected::default() })
    }
}
