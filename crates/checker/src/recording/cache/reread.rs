//! Finds the rows of the KV cache that changed after they were written. The tap read them again at
//! a cache hit and at a request's end, and kept their checksums.

use anyhow::Result;
use tpgate_base::ids::{Op, Rank};
use tpgate_evidence::{
    measurement::{Measurement, Phase, Reading, Stage, Statistic},
    tap::checksum,
};

use crate::{recording::pass::PassAudit, sample::TOTAL_MISMATCH};

/// Returns a measurement at the first layer that changed, for each rank and each reading.
pub fn check(pass: &PassAudit) -> Result<Vec<Measurement>> {
    let (stages, mut changed) = (pass.auditor.stages, Vec::new());
    for (rank, journal) in stages.0.iter().enumerate() {
        let mut sites = pass.auditor.checkpoint.config.sites(false);
        sites.retain(|site| site.op == Op::Attention && stages.ranks_at(*site).contains(&rank));
        for reread in journal.rereads(&pass.request.name) {
            let rows = Vec::from_iter(reread.rows().take(pass.pass.rows.len() + 1));
            // It is checked with the pass that has its rows, if all layers have the same.
            if rows.is_empty()
                || !pass.pass.other_prefixes.is_empty()
                || !pass.pass.rows.starts_with(&rows)
            {
                continue;
            }
            let each = sites.iter().map(|site| journal.checksums(*site, &rows));
            let each = each.collect::<Result<Vec<Vec<u32>>>>()?;
            let is_other_layer =
                |at: &usize| reread.by_layer.get(*at) != Some(&checksum(each[*at].iter().copied()));
            let is_other_token = |at: &usize| {
                reread.by_position.get(*at) != Some(&checksum(each.iter().map(|it| it[*at])))
            };
            let (layer, position) =
                ((0..sites.len()).find(is_other_layer), (0..rows.len()).find(is_other_token));
            if layer.or(position).is_some() && !sites.is_empty() {
                let first =
                    Reading::of_token(Statistic::Error, position.unwrap_or(0), TOTAL_MISMATCH, 0.0);
                let phase = if reread.at_hit {
                    Phase::AfterCacheHit
                } else {
                    pass.series.phase(rows.len() - 1)
                };
                let empty = Measurement::new(
                    sites[layer.unwrap_or(0)],
                    Stage::Reread,
                    Rank(rank % stages.width()),
                    rows.len(),
                );
                changed.push(Measurement { readings: vec![Reading { phase, ..first }], ..empty });
            }
        }
    }
    Ok(changed)
}
