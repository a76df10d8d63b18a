//! Follows up the first mismatch. Every rank runs the reference at that site for all ranks, as a
//! second opinion, and captures the tensors that `replay` needs.

use std::{collections::BTreeMap, ops::Range};

use anyhow::Result;
use tpgate_base::ids::{Rank, Site};
use tpgate_checker::reference::Loading;
use tpgate_evidence::{
    Event, Recheck,
    capture::{self, CapturePoint, Table},
};
use tpgate_kernels::Tensor;
use tpgate_model::{ForwardPass, LayerState, Observer, Positions};

use super::{Check, Checks, Residual, RunChecks, SiteSummaries};

/// About how many tokens from earlier windows the reference processes at a time.
const BATCH_TOKENS: usize = 512;

/// An observer that keeps each site's all-reduce result.
struct Results(BTreeMap<Site, Tensor>);

impl Observer for Results {
    fn after_all_reduce(&mut self, site: Site, _: Tensor, sum: &Tensor) -> Result<()> {
        self.0.insert(site, sum.clone());
        Ok(())
    }
}

impl RunChecks<'_> {
    pub(super) fn recheck(
        &self,
        site: Site,
        step: Range<usize>,
        window: Range<usize>,
        own: &SiteSummaries,
    ) -> Result<()> {
        let (checks, k) = (self.checks, self.checks.kernels);
        let rows = self.schedule.at(site, window.clone());
        let mut residual = Residual::new(checks.model);
        self.buffered
            .range(..site)
            .try_for_each(|(site, buffered)| residual.add(k, *site, &buffered.results))?;
        let input = residual.last(k, rows.len())?;
        let earlier =
            if site.has_history() { self.inputs_before(site, window.start)? } else { Vec::new() };

        if checks.is_checking(Check::Parity) {
            let all = checks.peers.all_gather("recheck", own)?;
            let mut positions = Vec::new();
            for batch in &earlier {
                let start = positions.last().map_or(0, |last: &Positions| last.range.end);
                positions.push(checks.reference.positions(start..start + batch.rows));
            }
            positions.push(checks.reference.positions(rows.clone()));
            let tensors = earlier.iter().map(Some).chain([input.as_ref()]);
            let batches: Vec<_> = positions.iter().zip(tensors).collect();
            let partials: Vec<_> = Rank::all(all.len()).zip(&all).collect();
            let reference = checks.reference.load(site, 0..all.len(), Loading::Lazy)?;
            let check = self.site_check(site, &batches, rows.start);
            let parity = check.measure(&reference, &mut LayerState::default(), &partials, None)?;
            checks.sink.record(Event::Recheck(Recheck { parity }));
        }

        if checks.captured.replace(true) {
            return Ok(());
        }
        let step = self.schedule.at(site, step);
        let buffered = &self.buffered[&site];
        let mut start = rows.start;
        for (partial, result) in buffered.partials.iter().zip(&buffered.results) {
            if start == step.start {
                let tensors = [("partial", partial), ("result", result)];
                self.save_capture(site, Some(checks.peers.rank), start, &tensors)?;
            }
            start += partial.rows;
        }
        if let (Rank(0), Some(input)) = (checks.peers.rank, input) {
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
        let (checks, mut state, mut inputs) =
            (self.checks, self.checks.model.new_state(end), Vec::new());
        for step in self.schedule.steps(end) {
            let mut results = Results(BTreeMap::new());
            let mut pass = ForwardPass {
                kernels: checks.kernels,
                collective: checks.collective,
                observer: &mut results,
            };
            checks.model.forward(&mut pass, &mut state, &self.tokens[step.clone()], step.start)?;
            let mut residual = Residual::new(checks.model);
            results.0.range(..site).try_for_each(|(site, sum)| {
                residual.add(checks.kernels, *site, std::slice::from_ref(sum))
            })?;
            inputs.extend(residual.steps);
        }
        inputs
            .chunks(BATCH_TOKENS.div_ceil(self.schedule.chunk))
            .map(|steps| checks.kernels.stack(steps))
            .collect()
    }

    fn save_capture(
        &self,
        site: Site,
        rank: Option<Rank>,
        start: usize,
        tensors: &[(&str, &Tensor)],
    ) -> Result<()> {
        let Checks { kernels: k, sink, .. } = *self.checks;
        let table = |x: &Tensor| Ok(Table { cols: x.cols, values: k.download(x)?.into_owned() });
        let tables: Vec<Table> = tensors.iter().map(|(_, x)| table(x)).collect::<Result<_>>()?;
        let named: Vec<_> = tensors.iter().map(|(name, _)| *name).zip(&tables).collect();
        let place = CapturePoint { schema: capture::SCHEMA, run: self.run, site, start };
        sink.attach(&capture::file_name(self.case, rank), &capture::encode(&named, Some(&place))?);
        Ok(())
    }
}
