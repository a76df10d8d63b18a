//! One pass of one request at one site: its recorded sketches, and where its results are kept.

use std::{fmt, ops::Range};

use anyhow::Result;
use tpgate_base::ids::{Rank, Site};
use tpgate_evidence::{
    audit::{Breach, Compared, Phase, RequestAudit, Sample},
    cause::Cause,
    stage::{Series, Stage},
    tap::{
        TensorName,
        requests::{Pass, Request},
    },
};
use tpgate_numerics::projection::Sketch;

use crate::{Auditor, groups::Groups};

/// How many rows are computed at a time.
const CHUNK_ROWS: usize = 256;
/// An error is taken relative to at least this norm, since smaller rows may underflow to zero.
pub const MIN_NORM: f64 = 1e-20;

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

/// A value for each rank, and within that for each of the pass's own rows.
pub type ByRank<T> = Vec<Vec<T>>;

pub struct PassAudit<'a> {
    pub auditor: &'a Auditor<'a>,
    pub site: Site,
    pub request: &'a Request,
    pub pass: &'a Pass,
    pub audit: &'a mut RequestAudit,
    pub groups: Groups,
}

/// The positions that a pass computed itself, in each phase that it has. Prefill and decode run on
/// different kernels, so each is judged by itself.
pub fn phases(
    request: &Request,
    pass: &Pass,
) -> impl Iterator<Item = (Phase, Range<usize>)> + use<> {
    let (start, end) = (pass.first_own, pass.rows.len());
    let border = request.prompt.len().clamp(start, end);
    let prefill = if pass.after_cache_hit { Phase::AfterCacheHit } else { Phase::Prefill };
    [(prefill, start..border), (Phase::Decode, border..end)]
        .into_iter()
        .filter(|it| !it.1.is_empty())
}

pub fn chunks(positions: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let end = positions.end;
    positions.step_by(CHUNK_ROWS).map(move |start| start..end.min(start + CHUNK_ROWS))
}

/// Compares a row with the expected one, given the distance between them and their norms.
pub fn sample(position: usize, distance: f64, norms: [f64; 2], noise: f32) -> Sample {
    let ([got, expected], size) = (norms, norms[1].max(MIN_NORM));
    // The law of cosines gives the rows' dot product. The norms are exact, and an estimated
    // distance enters only as its square, which is small.
    let factor = (got * got - expected * expected - distance * distance) / (2.0 * size * size);
    Sample { position, error: (distance / size) as f32, factor: factor as f32, noise }
}

pub fn sample_of_sketches(position: usize, got: &Sketch, expected: &Sketch, noise: f32) -> Sample {
    sample(position, got.distance(expected), [got.norm.into(), expected.norm.into()], noise)
}

impl<'a> PassAudit<'a> {
    pub fn new(
        auditor: &'a Auditor<'a>,
        site: Site,
        request: &'a Request,
        pass: &'a Pass,
        audit: &'a mut RequestAudit,
    ) -> Self {
        Self { auditor, site, request, pass, audit, groups: Groups::of(&pass.tokens, &[]) }
    }

    /// The positions that this pass computed itself.
    pub fn positions(&self) -> Range<usize> {
        self.pass.first_own..self.pass.rows.len()
    }

    pub fn optional(&self, site: Site, name: TensorName) -> Result<ByRank<Option<Sketch>>> {
        self.auditor.sketches(site, name, &self.pass.rows[self.positions()])
    }

    pub fn required(&self, site: Site, name: TensorName) -> Result<ByRank<Sketch>> {
        let ranks = self.optional(site, name)?.into_iter();
        let complete: Option<_> = ranks.map(|rows| rows.into_iter().collect()).collect();
        Ok(complete.ok_or_else(|| Missing::tensor(site, name))?)
    }

    pub fn phase(&self, position: usize) -> Phase {
        let own = phases(self.request, self.pass).find(|it| it.1.contains(&position));
        own.map_or(Phase::Prefill, |it| it.0)
    }

    /// The samples of each phase.
    pub fn series<'s>(
        &'s self,
        stage: Stage,
        samples: &'s [Sample],
    ) -> impl Iterator<Item = Series<'s>> {
        let (groups, threshold) = (&self.groups.by_token[..], self.auditor.threshold);
        let (first, rest) =
            samples.split_at(samples.partition_point(|it| it.position < self.request.prompt.len()));
        [first, rest].into_iter().filter(|it| !it.is_empty()).map(move |samples| Series {
            stage,
            phase: self.phase(samples[0].position),
            samples,
            groups,
            threshold,
        })
    }

    /// Holds samples to a stage's bounds.
    pub fn compare(&self, stage: Stage, samples: &[Sample]) -> Compared {
        self.series(stage, samples).map(|it| it.compare()).fold(Compared::default(), Compared::then)
    }

    /// Notes the smallest factor on any one of these partials, throughout the pass, that would fail.
    pub fn note_smallest_factor(&mut self, stage: Stage, partials: &[Vec<Sample>]) {
        let of_phase = |series: Series| match stage {
            // Such a factor would have the yardstick measured, so only the test by scatter is sure.
            Stage::Partial => {
                let tested = self.test_factor(0, series.samples.iter());
                tested.bound + tested.fit.size.abs()
            }
            _ => series.smallest_factor(),
        };
        let of_rank =
            |samples: &Vec<Sample>| self.series(stage, samples).map(of_phase).reduce(f32::min);
        let Some(factor) = partials.iter().filter_map(of_rank).reduce(f32::max) else { return };
        let known = self.audit.smallest_factors.entry(self.site).or_insert(factor);
        *known = known.min(factor);
    }

    /// Keeps each rank's comparison, and blames the ranks that exceed a bound.
    pub fn record(&mut self, site: Site, stage: Stage, ranks: &[Compared], cause: Option<Cause>) {
        let ratios = self.audit.ratios.entry(site).or_insert_with(|| vec![None; ranks.len()]);
        for (ratio, compared) in ratios.iter_mut().zip(ranks) {
            *ratio = [*ratio, compared.ratio()].into_iter().flatten().reduce(|a, b| a.worse(b));
        }
        let all = ranks.iter().copied().fold(Compared::default(), Compared::then);
        if let Some(worst) = all.worst {
            tracing::debug!("{stage:?} is {:.3} of its bound, {worst:?}", worst.ratio().0);
        }
        let breaches = ranks.iter().filter_map(|compared| compared.breach);
        let Some(comparison) = breaches.min_by_key(|breach| breach.position) else { return };
        let place = |breach: &Breach| (breach.site, breach.stage, breach.comparison.position);
        let blamed = Rank::all(ranks.len()).filter(|rank| ranks[rank.0].breach.is_some());
        let breach =
            Breach { site, stage, ranks: blamed.collect(), comparison, cause, expert: None };
        if self.audit.breach.as_ref().is_none_or(|earlier| place(&breach) < place(earlier)) {
            self.audit.breach = Some(breach);
        }
    }

    /// Compares and records each rank's samples at this site.
    pub fn judge(&mut self, stage: Stage, ranks: &[Vec<Sample>]) {
        let compared: Vec<_> = ranks.iter().map(|samples| self.compare(stage, samples)).collect();
        self.record(self.site, stage, &compared, None);
    }
}
