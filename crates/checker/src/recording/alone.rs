//! Measures one site of one request apart from the rest of the model, as a pack's replay does.

use anyhow::{Result, bail};
use tpgate_base::ids::{Op, Site};
use tpgate_evidence::{
    capture::Table,
    measurement::{Measurement, Stage},
    tap::TensorName,
};
use tpgate_numerics::{SKETCH, Values, projection::Sketch};

use super::{Auditor, block::Outputs, pass::PassAudit};

/// What the audit of a cache had found before it came to some sites.
pub struct Earlier {
    /// The reference's residual, for each position that it computes.
    pub residual: Table,
    /// The noise of each part's error and factor at the last site, for each position that is compared.
    pub noise: Table,
}

pub type Tables = Vec<(String, Table)>;

pub(super) fn table(cols: usize, values: Vec<f32>) -> Table {
    Table { cols, values: Values::Real(values) }
}

/// A row has a sketch's lanes and then its norm, which is -1 if there is no sketch.
fn sketch_table(rows: &[Option<Sketch>]) -> Table {
    let row = |it: &Option<Sketch>| {
        it.unwrap_or_default().lanes.0.into_iter().chain([it.map_or(-1.0, |it| it.norm)])
    };
    table(SKETCH + 1, rows.iter().flat_map(row).collect())
}

/// These are for an auditor of one request with one pass.
impl<'a> Auditor<'a> {
    /// The sites that are computed for a measurement, and then the one whose input shows their result.
    /// There are none if it needs token ids, or is made of nothing that can be computed.
    pub fn sites_behind(&self, measured: &Measurement) -> Option<Vec<Site>> {
        let (all, stage) = (self.checkpoint.config.sites(true), measured.stage);
        let at = all.iter().position(|it| *it == measured.site)?;
        if self.stages.0[0].cache.is_none() {
            let first =
                at.checked_sub(usize::from(matches!(stage, Stage::Addition | Stage::HandOver)))?;
            return (first > 0).then(|| all[first..all.len().min(first + 2)].to_vec());
        }
        let is_view = |it: &Site| matches!(it.op, Op::Attention | Op::Logits);
        let last = match stage {
            Stage::Downstream | Stage::Pooled | Stage::Unplaced => {
                at + 1 + all[at + 1..].iter().position(is_view)?
            }
            Stage::Keys | Stage::Values | Stage::CacheCopies | Stage::Hidden => at,
            _ => return None,
        };
        Some(all[all[..last].iter().rposition(is_view).unwrap_or(1)..=last].to_vec())
    }

    pub(super) fn only_pass(&'a self, site: Site) -> PassAudit<'a> {
        PassAudit::new(self, site, 0, &self.requests[0].passes[0])
    }

    /// It needs no weights but those of `sites`. A recording of the cache needs `earlier`.
    pub fn measure_alone(
        &self,
        sites: &[Site],
        earlier: Option<&Earlier>,
    ) -> Result<Vec<Measurement>> {
        match earlier {
            Some(earlier) => self.run_on_view(sites, earlier)?,
            None => self.run_on_site([sites[0], sites[sites.len() - 1]], &[0], &mut None)?,
        }
        let audit = self.finish().swap_remove(0);
        match audit.unfinished {
            Some(why) => bail!(why),
            None => Ok(audit.measurements),
        }
    }

    /// The recorded tensors at an eager recording's `sites`, in a form that needs no tpgate to read.
    pub fn site_tables(&self, sites: &[Site]) -> Result<Tables> {
        let (pass, site, hidden) = (self.only_pass(sites[0]), sites[0], self.hidden());
        let (all, own) = (&pass.rows[..], &pass.pass.rows[pass.positions()]);
        let whole = |name, rows| {
            anyhow::Ok(table(hidden, self.k.read(&self.shared_rows(site, name, rows)?)?))
        };
        let width = if site == Site::LOGITS { self.checkpoint.config.vocab_size } else { hidden };
        let mut tables = vec![
            ("residual".to_owned(), whole(TensorName::Residual, own)?),
            (
                "input".to_owned(),
                whole(TensorName::Input, if site.has_history() { all } else { own })?,
            ),
            ("projection".to_owned(), table(SKETCH, self.projection.weights(width.max(hidden)))),
        ];
        let [partials, results] = match site.layer {
            Some(_) => Outputs::read(self, site, own, pass.ranks().len() > 1)
                .map(|it| [it.partials, it.results])?,
            None => [
                pass.optional(site, TensorName::Partial)?,
                pass.optional(site, TensorName::Result)?,
            ],
        };
        let mut sketches = vec![("partial", partials), ("result", results)];
        sketches.push(("input", pass.optional(site, TensorName::Input)?));
        for &next in &sites[1..] {
            sketches.push(("next_residual", pass.optional(next, TensorName::Residual)?));
        }
        for (name, ranks) in sketches {
            tables.extend(
                ranks
                    .iter()
                    .enumerate()
                    .map(|(rank, it)| (format!("rank{rank}.{name}"), sketch_table(it))),
            );
        }
        for (rank, journal) in pass.ranks().iter().enumerate() {
            let Some(width) = journal.width(site, TensorName::Heads, own[0]) else { continue };
            let heads = journal.whole_rows(site, TensorName::Heads, own, width)?;
            tables.extend(heads.map(|it| (format!("rank{rank}.heads"), table(width, it))));
        }
        Ok(tables)
    }
}
