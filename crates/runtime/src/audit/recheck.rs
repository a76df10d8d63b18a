//! What follows a dispute: every rank gives a second opinion, and keeps what `replay` needs.

use std::{collections::BTreeMap, ops::Range};

use anyhow::Result;
use tpgate_base::ids::{Rank, Site};
use tpgate_evidence::{
    Event, Parity, Recheck, SCHEMA,
    capture::{self, Place, Table},
};
use tpgate_kernels::Tensor;
use tpgate_model::{LayerState, Partials, Pass, Positions, SiteInputs, Tap, audit_site};

use super::{Audit, Check, Residual, SiteSummaries};

/// Rows of earlier history that the reference takes at a time.
const BATCH: usize = 512;

struct Results(BTreeMap<Site, Tensor>);

impl Tap for Results {
    fn summed(&mut self, site: Site, _: Tensor, sum: &Tensor) {
        self.0.insert(site, sum.clone());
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
        let (by, k) = (self.by, self.by.kernels);
        let rows = self.schedule.at(site, window.clone());
        let mut residual = Residual::default();
        self.held.range(..site).try_for_each(|(_, held)| residual.add(k, &held.results))?;
        let input = residual.last(k, rows.len())?;
        let earlier =
            if site.has_history() { self.inputs_before(site, window.start)? } else { Vec::new() };

        if by.checks(Check::Parity) {
            let all = by.peers.all_gather("review", own)?;
            let mut positions = Vec::new();
            for batch in &earlier {
                let start = positions.last().map_or(0, |last: &Positions| last.positions.end);
                positions.push(by.reference.positions(start..start + batch.rows));
            }
            positions.push(by.reference.positions(rows.clone()));
            let tensors = earlier.iter().map(Some).chain([input.as_ref()]);
            let batches: Vec<_> = positions.iter().zip(tensors).collect();
            let inputs = SiteInputs {
                tokens: &self.tokens,
                batches: &batches,
                held_by: k,
                start: rows.start,
            };
            let partials: Vec<_> = Rank::all(all.len()).zip(&all).collect();
            let (reference, mut state) =
                (by.reference.load(site, 0..all.len())?, LayerState::default());
            let audit = audit_site(
                &reference,
                by.setup,
                &inputs,
                &mut state,
                Partials::Summaries(&partials),
            )?;
            let each = Rank::all(all.len()).zip(audit.errors);
            let parity = each.map(|(subject, error)| Parity { site, subject, error });
            by.sink.record(Event::Recheck(Recheck { parity: parity.collect() }));
        }

        if by.captured.replace(true) {
            return Ok(());
        }
        let step = self.schedule.at(site, step);
        let held = &self.held[&site];
        let mut start = rows.start;
        for (partial, result) in held.partials.iter().zip(&held.results) {
            if start == step.start {
                self.keep(
                    site,
                    Some(by.peers.rank),
                    start,
                    &[("partial", partial), ("result", result)],
                )?;
            }
            start += partial.rows;
        }
        if let (Rank(0), Some(input)) = (by.peers.rank, input) {
            let first = if site.has_history() { rows.start } else { step.start };
            let recent = k.take_rows(&input, first - rows.start..step.end - rows.start)?;
            let input = k.stack(&[earlier, vec![recent]].concat())?;
            self.keep(site, None, step.end - input.rows, &[("input", &input)])?;
        }
        Ok(())
    }

    /// A site's inputs in earlier windows, which were clean and were not kept. The ranks get them
    /// back by running those tokens again.
    fn inputs_before(&self, site: Site, end: usize) -> Result<Vec<Tensor>> {
        let (by, mut state, mut inputs) = (self.by, self.by.model.state(), Vec::new());
        for step in self.schedule.steps(end) {
            let mut results = Results(BTreeMap::new());
            let mut pass =
                Pass { kernels: by.kernels, collective: by.collective, tap: &mut results };
            by.model.forward(&mut pass, &mut state, &self.tokens[step.clone()], step.start)?;
            let mut residual = Residual::default();
            results
                .0
                .range(..site)
                .try_for_each(|(_, sum)| residual.add(by.kernels, std::slice::from_ref(sum)))?;
            inputs.extend(residual.0);
        }
        inputs
            .chunks(BATCH.div_ceil(self.schedule.chunk))
            .map(|steps| by.kernels.stack(steps))
            .collect()
    }

    fn keep(
        &self,
        site: Site,
        rank: Option<Rank>,
        start: usize,
        tensors: &[(&str, &Tensor)],
    ) -> Result<()> {
        let table = |x: &Tensor| {
            anyhow::Ok(Table { cols: x.cols, values: self.by.kernels.download(x)?.into_owned() })
        };
        let tables: Vec<Table> = tensors.iter().map(|(_, x)| table(x)).collect::<Result<_>>()?;
        let named: Vec<_> = tensors.iter().map(|(name, _)| *name).zip(&tables).collect();
        let place = Place { schema: SCHEMA, run: self.run, site, start };
        self.by
            .sink
            .attach(&capture::file_name(self.case, rank), &capture::encode(&named, Some(&place))?);
        Ok(())
    }
}
