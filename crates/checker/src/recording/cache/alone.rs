//! Measures one view of a cache recording apart from those before it.

use std::ops::Range;

use anyhow::{Result, ensure};
use tpgate_base::ids::{Op, Site};
use tpgate_evidence::measurement::Stage;

use super::{Views, Work, track::Tracks, view::View};
use crate::recording::{
    Auditor,
    alone::{Earlier, Tables, table},
};

/// What a view's table `partN` has: its stage, its ranks and its columns among the view's.
pub type PartOfView = (Stage, Vec<usize>, Range<usize>);

/// These are for an auditor of one request with one pass. The last of `sites` is a view.
impl Auditor<'_> {
    /// Runs the whole model. Returns `None` if the recording is of an eager engine.
    pub fn earlier(&self, sites: &[Site]) -> Result<Option<Earlier>> {
        if self.stages.0[0].cache.is_none() {
            return Ok(None);
        }
        let before = self
            .checkpoint
            .config
            .sites(true)
            .into_iter()
            .take_while(|it| Some(it) != sites.last());
        let view = before.filter(|it| it.op == Op::Attention).count();
        let mut batch = [Work { kept_view: Some(view), ..Work::new(self.only_pass(sites[0])) }];
        self.observe(&mut batch, &mut Views::default(), &mut |_| Ok(()))?;
        let [Work { observed, residual, missing, .. }] = batch;
        ensure!(missing.is_none(), missing.unwrap_or_default());
        let parts = &observed[view].samples;
        let noise = (0..parts[0].len())
            .flat_map(|at| parts.iter().flat_map(move |it| [it[at].noise, it[at].factor_noise]));
        Ok(Some(Earlier {
            residual: table(self.hidden(), residual),
            noise: table(2 * parts.len(), noise.collect()),
        }))
    }

    pub(in crate::recording) fn run_on_view(
        &self,
        sites: &[Site],
        earlier: &Earlier,
    ) -> Result<()> {
        let (mut work, mut views) = (Work::new(self.only_pass(sites[0])), Views::default());
        work.residual = earlier.residual.values.real().to_vec();
        let positions = work.pass.positions();
        let rows = if self.is_recurrent() { positions.end } else { positions.len() };
        ensure!(
            work.residual.len() == rows * self.hidden(),
            "`residual` does not have a row for each position"
        );
        self.sweep(
            Tracks::new(self, vec![(&mut work, (vec![positions], 0..0))])?,
            &mut views,
            (sites, sites.len() - 1),
            Some(&mut |_| Ok(())),
        )?;
        let noise = earlier.noise.values.real();
        for parts in work.observed.iter_mut().map(|it| &mut it.samples) {
            ensure!(
                earlier.noise.cols == 2 * parts.len()
                    && noise.len() == parts[0].len() * earlier.noise.cols,
                "`noise` does not have a row for each position"
            );
            for (at, row) in noise.chunks_exact(earlier.noise.cols).enumerate() {
                for (part, own) in parts.iter_mut().zip(row.as_chunks::<2>().0) {
                    [part[at].noise, part[at].factor_noise] = *own;
                }
            }
        }
        work.finish(&views.plans).map(drop)
    }

    /// The engine's cache at `sites`, in a form that needs no tpgate to read.
    pub fn view_tables(&self, sites: &[Site]) -> Result<(Tables, Vec<PartOfView>)> {
        let (pass, last) = (&self.requests[0].passes[0], sites[sites.len() - 1]);
        let block = last.layer.map(|_| self.load_block(last)).transpose()?;
        let view = View::new(self, last, block.as_ref(), None)?;
        let first = if block.is_some() { pass.first_own } else { pass.first_computed() };
        let recorded = view
            .recorded(self, &pass.rows[first..], std::slice::from_ref(&(first..pass.rows.len())))?
            .parts;
        let parts = view.parts.iter().zip(recorded).enumerate();
        let mut tables = Vec::from_iter(
            parts.map(|(at, (part, it))| (format!("part{at}"), table(part.columns.len(), it))),
        );
        tables.push(("scales".to_owned(), table(view.width, view.scales.clone())));
        if sites.len() > 1 && sites[0].op == Op::Attention {
            for (name, it) in ["keys", "values"].into_iter().zip(super::stored::cached(
                self,
                sites[0],
                &pass.rows_at(sites[0]),
            )?) {
                tables.push((name.to_owned(), table(it.cols, self.k.read(&it)?)));
            }
        }
        Ok((tables, view.parts.into_iter().map(|it| (it.stage, it.ranks, it.columns)).collect()))
    }
}
