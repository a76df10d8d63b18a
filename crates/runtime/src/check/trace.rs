//! Records the sketches that `diff` compares.

use tpgate_base::ids::{Op, Site};
use tpgate_evidence::{
    Event,
    trace::{Floats, Trace},
};
use tpgate_numerics::Summary;

use super::{RunChecks, SiteBuffer};

impl RunChecks<'_> {
    pub(super) fn trace(&self, site: Site, start: usize, own: &SiteBuffer) {
        let (checks, checkpoint) = (self.checks, self.checks.reference.checkpoint);
        let [partial, result] = [&own.traced_partials, &own.traced_results]
            .map(|rows| Some(&rows[..]).filter(|rows| !rows.is_empty()));
        if partial.or(result).is_none() {
            return;
        }
        // A tap sees the embedding and the logits after their multipliers.
        let factor = match site.op {
            Op::Embed => checks.model.addition(site).multiplier,
            Op::Logits => checkpoint.config.multipliers.logits,
            Op::Attention | Op::Deltanet | Op::Mlp | Op::Moe => 1.0,
        };
        let scaled =
            |rows: &[Summary]| Floats(Floats::of(rows).0.iter().map(|it| it * factor).collect());
        let columns = checks.reference.columns(site, checks.peers.rank);
        let total = |row: &Summary| row.sketch.iter().sum();
        checks.sink.record(Event::Trace(Trace {
            module: site.module(&checkpoint.layout.prefix),
            start,
            input: None,
            // A block of experts has no one projection whose columns could describe a partial.
            partial: partial.filter(|_| columns.is_none()).map(Floats::of),
            result: result.map(scaled),
            pieces: partial
                .filter(|_| columns.is_some())
                .map(|rows| Floats(rows.iter().map(total).collect())),
            columns: columns.map_or_else(Vec::new, |columns| vec![columns.start, columns.end]),
        }));
    }
}
