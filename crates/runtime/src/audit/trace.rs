//! Records the sketches that `diff` compares.

use std::ops::Range;

use anyhow::Result;
use tpgate_base::ids::{Op, Site};
use tpgate_evidence::{
    Event,
    trace::{Floats, Trace},
};
use tpgate_kernels::Tensor;
use tpgate_numerics::{SketchKey, Summary};

use super::{Audit, SiteTensors};

impl Audit<'_> {
    /// Only the first run of a case is traced.
    pub(super) fn trace(
        &self,
        site: Site,
        rows: Range<usize>,
        own: &SiteTensors,
        with_result: bool,
    ) -> Result<()> {
        let (auditor, checkpoint) = (self.auditor, self.auditor.reference.checkpoint);
        let count = rows.end.min(auditor.trace_tokens).saturating_sub(rows.start);
        if self.run > 0 || count == 0 || (site.layer.is_none() && !with_result) {
            return Ok(());
        }
        // Traces of different runs are compared, so their sketches have no key.
        let summaries = |steps: &[Tensor]| -> Result<Vec<Summary>> {
            let mut before = 0;
            let traced = steps.iter().take_while(|step| {
                before += step.rows;
                before - step.rows < count
            });
            let traced = Vec::from_iter(traced.map(|step| (step, SketchKey::Fixed)));
            let mut all = auditor.kernels.summarize_all(&traced)?;
            all.truncate(count);
            Ok(all)
        };
        // A tap sees the embedding and the logits after their multipliers.
        let factor = match site.op {
            Op::Embed => checkpoint.config.multipliers.embedding,
            Op::Logits => checkpoint.config.multipliers.logits,
            Op::Attention | Op::Deltanet | Op::Mlp | Op::Moe => 1.0,
        };
        let scaled =
            |rows: Vec<Summary>| Floats(Floats::of(&rows).0.iter().map(|it| it * factor).collect());
        let result = with_result.then(|| summaries(&own.results)).transpose()?;
        let partial = site.layer.map(|_| summaries(&own.partials)).transpose()?;
        let columns = auditor.reference.columns(site, auditor.peers.rank);
        let total = |row: &Summary| row.sketch.iter().sum();
        auditor.sink.record(Event::Trace(Trace {
            module: site.module(&checkpoint.layout.prefix),
            start: rows.start,
            input: None,
            // A block of experts has no one projection whose columns could describe a partial.
            partial: partial.as_deref().filter(|_| columns.is_none()).map(Floats::of),
            result: result.map(scaled),
            pieces: partial
                .filter(|_| columns.is_some())
                .map(|rows| Floats(rows.iter().map(total).collect())),
            columns: columns.map_or_else(Vec::new, |columns| vec![columns.start, columns.end]),
        }));
        Ok(())
    }
}
