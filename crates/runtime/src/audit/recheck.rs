//! Follows up the first mismatch. Every rank runs the reference at that site for all ranks, as a
//! second opinion, and captures the tensors that `replay` needs.

use std::{collections::BTreeMap, ops::Range};

use anyhow::Result;
use tpgate_base::ids::{Rank, Site};
use tpgate_evidence::{
    Event, Recheck,
    capture::{self, CapturePoint, Table},
};
use tpgate_kernels::Tensor;
use tpgate_model::{ForwardPass, LayerState, Positions, SiteInputs, Tap, audit_site};

use super::{Audit, Check, Residual, SiteSummaries};

/// About how many tokens from earlier windows the reference processes at a time.
const BATCH_TOKENS: usize = 512;

/// A tap that keeps each site's all-reduce result.
struct ResultsTap(BTreeMap<Site, Tensor>);

impl Tap for ResultsTap {
    fn after_all_reduce(&mut self, site: Site, _: Tensor, sum: &Tensor) -> Result<()> {
        self.0.insert(site, sum.clone());
        Ok(())
    }
}

impl Audit<'_> {
    pub(super) fn recheck(
        &self,
        site: Site,
        step: Range<usize>,
        window: Range<usize>,
        own: &SiteSummaries,
    ) -> Result<()> {
        let (auditor, k) = (self.auditor, self.auditor.kernels);
        let rows = self.schedule.at(site, window.clone());
        let mut residual = Residual::new(&auditor.reference.checkpoint.config);
        self.buffered
            .range(..site)
            .try_for_each(|(_, buffered)| residual.add(k, &buffered.results))?;
        let input = residual.last(k, rows.len())?;
        let earlier =
            if site.has_history() { self.inputs_before(site, window.start)? } else { Vec::new() };

        if auditor.is_checking(Check::Parity) {
            let all = auditor.peers.all_gather("recheck", own)?;
            let mut positions = Vec::new();
            for batch in &earlier {
                let start = positions.last().map_or(0, |last: &Positions| last.range.end);
                positions.push(auditor.reference.positions(start..start + batch.rows));
            }
            positions.push(auditor.reference.positions(rows.clone()));
            let tensors = earlier.iter().map(Some).chain([input.as_ref()]);
            let batches: Vec<_> = positions.iter().zip(tensors).collect();
            let inputs = SiteInputs {
                tokens: &self.tokens,
                batches: &batches,
                input_kernels: k,
                start: rows.start,
            };
            let partials: Vec<_> = Rank::all(all.len()).zip(&all).collect();
            let (reference, mut state) =
                (auditor.reference.load(site, 0..all.len())?, LayerState::default());
            let audit = audit_site(
                &reference,
                auditor.setup,
                &inputs,
                &mut state,
                self.as_partials(site, &partials),
            )?;
            auditor.sink.record(Event::Recheck(Recheck { parity: audit.parity }));
        }

        if auditor.captured.replace(true) {
            return Ok(());
        }
        let step = self.schedule.at(site, step);
        let buffered = &self.buffered[&site];
        let mut start = rows.start;
        for (partial, result) in buffered.partials.iter().zip(&buffered.results) {
            if start == step.start {
                self.save_capture(
                    site,
                    Some(auditor.peers.rank),
                    start,
                    &[("partial", partial), ("result", result)],
                )?;
            }
            start += partial.rows;
        }
        if let (Rank(0), Some(input)) = (auditor.peers.rank, input) {
            let first = if site.has_history() { rows.start } else { step.start };
            let recent = k.take_rows(&input, first - rows.start..step.end - rows.start)?;
            let input = k.stack(&[earlier, vec![recent]].concat())?;
            self.save_capture(site, None, step.end - input.rows, &[("input", &input)])?;
        }
        Ok(())
    }

    /// Recomputes a site's inputs for the earlier windows, which had no mismatch and were not kept.
    /// All ranks run those tokens through the model again.
    fn inputs_before(&self, site: Site, end: usize) -> Result<Vec<Tensor>> {
        let (auditor, mut state, mut inputs) =
            (self.auditor, self.auditor.model.new_state(end), Vec::new());
        for step in self.schedule.steps(end) {
            let mut results = ResultsTap(BTreeMap::new());
            let mut pass = ForwardPass {
                kernels: auditor.kernels,
                collective: auditor.collective,
                tap: &mut results,
            };
            auditor.model.forward(&mut pass, &mut state, &self.tokens[step.clone()], step.start)?;
            let mut residual = Residual::new(&auditor.reference.checkpoint.config);
            results.0.range(..site).try_for_each(|(_, sum)| {
                residual.add(auditor.kernels, std::slice::from_ref(sum))
            })?;
            inputs.extend(residual.steps);
        }
        inputs
            .chunks(BATCH_TOKENS.div_ceil(self.schedule.chunk))
            .map(|steps| auditor.kernels.stack(steps))
            .collect()
    }

    fn save_capture(
        &self,
        site: Site,
        rank: Option<Rank>,
        start: usize,
        tensors: &[(&str, &Tensor)],
    ) -> Result<()> {
        let table = |x: &Tensor| {
            anyhow::Ok(Table {
                cols: x.cols,
                values: self.auditor.kernels.download(x)?.into_owned(),
            })
        };
        let tables: Vec<Table> = tensors.iter().map(|(_, x)| table(x)).collect::<Result<_>>()?;
        let named: Vec<_> = tensors.iter().map(|(name, _)| *name).zip(&tables).collect();
        let place = CapturePoint { schema: capture::SCHEMA, run: self.run, site, start };
        self.auditor
            .sink
            .attach(&capture::file_name(self.case, rank), &capture::encode(&named, Some(&place))?);
        Ok(())
    }
}
