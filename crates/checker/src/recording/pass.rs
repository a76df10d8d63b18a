//! One pass of one request at one site: its recorded sketches, and where its results are kept.

use std::{borrow::Cow, fmt, ops::Range, sync::Mutex};

use anyhow::Result;
use tpgate_base::{ids::Site, sync::lock};
use tpgate_evidence::{
    audit::RequestAudit,
    measurement::{Measurement, Phase, Stage},
    statistic::Threshold,
    tap::{
        TapJournal, TensorName,
        requests::{Pass, Request},
    },
};
use tpgate_kernels::{Kernels, Perturbed, Tensor};
use tpgate_numerics::projection::Sketch;

use super::{Auditor, projections::Projections};
use crate::{
    ByRank,
    causes::Test,
    groups::Groups,
    sample::Samples,
    series::{self, Series},
    yardstick,
};

/// How many rows are computed at a time.
pub const CHUNK_ROWS: usize = 256;

/// Evidence that the recording lacks. It ends the audit of one request, and of no other.
#[derive(Debug)]
pub struct Missing(pub String);

impl Missing {
    pub fn tensor(site: Site, name: TensorName) -> Self {
        let module = match (name, site.layer) {
            (TensorName::Residual | TensorName::Input, None) => "the final `norm`",
            (TensorName::Residual, Some(_)) => "`input_layernorm` or `post_attention_layernorm`",
            _ => "that module",
        };
        Self(format!(
            "the tap recorded no {name} at {site}; either the engine skipped it, or {module} has \
             another name, which the tap needs in `names`"
        ))
    }
}

impl fmt::Display for Missing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Missing {}

/// What has been measured of a request so far.
#[derive(Default)]
pub struct Progress {
    pub audit: RequestAudit,
    /// The earliest stage that has exceeded a bound. Less work is spent on those after it.
    pub first_failure: Option<(Site, Stage)>,
}

pub struct PassAudit<'a> {
    pub auditor: &'a Auditor<'a>,
    pub site: Site,
    pub request: &'a Request,
    pub pass: &'a Pass,
    /// The pass's rows as this site has them.
    pub rows: Cow<'a, [usize]>,
    pub series: Series,
    /// It is shared by the passes of a request.
    pub progress: &'a Mutex<Progress>,
    pub projections: Projections<'a>,
}

/// The positions that a pass computed itself, in each phase that it has.
pub fn phases(request: &Request, pass: &Pass) -> Vec<(Phase, Range<usize>)> {
    let prefill = if pass.after_cache_hit { Phase::AfterCacheHit } else { Phase::Prefill };
    series::phases(pass.first_own..pass.rows.len(), prefill, request.prompt.len())
}

pub fn chunks(positions: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let end = positions.end;
    positions.step_by(CHUNK_ROWS).map(move |start| start..end.min(start + CHUNK_ROWS))
}

/// Where some runs of rows lie, if they follow each other.
pub fn end_to_end(lengths: impl Iterator<Item = usize>) -> impl Iterator<Item = Range<usize>> {
    lengths.scan(0, |end, length| Some(std::mem::replace(end, *end + length)..*end))
}

/// The same for each pass's own rows.
pub fn places(passes: &[PassAudit]) -> impl Iterator<Item = Range<usize>> {
    end_to_end(passes.iter().map(|it| it.positions().len()))
}

/// The recording's rows that have the site's input at each pass's own positions, in order.
pub fn input_rows(passes: &[PassAudit]) -> Vec<usize> {
    passes.iter().flat_map(|it| &it.rows[it.positions()]).copied().collect()
}

impl<'a> PassAudit<'a> {
    /// `index` is that of the pass's request.
    pub fn new(auditor: &'a Auditor<'a>, site: Site, index: usize, pass: &'a Pass) -> Self {
        let (request, progress) = (auditor.requests[index], &auditor.progress[index]);
        let series = Series {
            site,
            rounding: auditor.rounding_at(site),
            threshold: auditor.threshold,
            phases: phases(request, pass),
            groups: Groups::of(pass.first_own, &pass.tokens[pass.first_own..], &[]),
        };
        Self {
            auditor,
            site,
            request,
            pass,
            rows: pass.rows_at(site),
            series,
            progress,
            projections: Projections::new(auditor.k),
        }
    }

    /// The journals of the ranks that compute the site.
    pub fn ranks(&self) -> &'a [&'a TapJournal] {
        self.auditor.stages.at(self.site)
    }

    /// The positions that this pass computed itself.
    pub fn positions(&self) -> Range<usize> {
        self.pass.first_own..self.pass.rows.len()
    }

    /// A position's place among those.
    pub fn row(&self, position: usize) -> usize {
        position - self.pass.first_own
    }

    /// The engine's input of the site's block at some positions.
    pub fn input(&self, positions: Range<usize>) -> Result<Tensor> {
        let rows = &self.rows[positions.clone()];
        let read = || self.auditor.shared_rows(self.site, TensorName::Input, rows);
        let input = self.projections.input_from_batch(&positions).unwrap_or_else(read)?;
        self.projections.set_input(&input, positions.start);
        Ok(input)
    }

    /// The kernels for one run of the site's yardstick.
    pub fn perturbed(&self, seed: u64) -> Perturbed<'_> {
        yardstick::perturbed(self.kernels(), self.auditor.rounding_at(self.site), seed)
    }

    pub fn kernels(&self) -> &dyn Kernels {
        if self.site.has_history() { &self.projections } else { self.auditor.k }
    }

    pub fn optional(&self, site: Site, name: TensorName) -> Result<ByRank<Option<Sketch>>> {
        self.auditor.sketches(site, name, &self.pass.rows[self.positions()])
    }

    pub fn required(&self, site: Site, name: TensorName) -> Result<ByRank<Sketch>> {
        let ranks = self.optional(site, name)?.into_iter();
        let complete: Option<_> = ranks.map(|rows| rows.into_iter().collect()).collect();
        Ok(complete.ok_or_else(|| Missing::tensor(site, name))?)
    }

    /// Measures each rank's samples. Causes are sought unless an earlier stage has failed.
    pub fn check(&self, stage: Stage, ranks: &Samples, test: &Test) -> Result<Vec<Measurement>> {
        let is_first =
            lock(self.progress).first_failure.is_none_or(|first| (self.site, stage) <= first);
        self.series.check(stage, ranks, is_first.then_some(test))
    }

    pub fn record(&self, measured: impl IntoIterator<Item = Measurement>) {
        lock(self.progress).record(measured, self.series.threshold);
    }
}

impl Progress {
    /// Keeps the measurements that are beyond their bounds, and each rank's nearest among the
    /// others.
    pub fn record(
        &mut self,
        measured: impl IntoIterator<Item = Measurement>,
        threshold: Threshold,
    ) {
        let Progress { audit, first_failure } = self;
        let all = &mut audit.measurements;
        for mut new in measured.into_iter().filter(|it| it.rows > 0) {
            let end = all.partition_point(|it| it.site <= new.site);
            if new.breach(threshold).is_some() {
                let place = (new.site, new.stage);
                *first_failure = Some(first_failure.map_or(place, |it| it.min(place)));
                all.insert(end, new);
                continue;
            }
            new.readings = new.readings.last().map_or_else(Vec::new, |worst| vec![*worst]);
            let mut here = all[..end].iter_mut().rev().take_while(|it| it.site == new.site);
            let Some(known) = here.find(|it| it.rank == new.rank && it.breach(threshold).is_none())
            else {
                all.insert(end, new);
                continue;
            };
            let smallest =
                known.smallest_fault.into_iter().chain(new.smallest_fault).reduce(f32::min);
            if new.ratio(threshold).exceeds(known.ratio(threshold).0) {
                *known = new;
            }
            known.smallest_fault = smallest;
        }
    }
}
