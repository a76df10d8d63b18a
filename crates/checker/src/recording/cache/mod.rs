//! The source for an engine of which only the KV cache, the last hidden states and the largest
//! logits were recorded.
//!
//! The reference runs in f32 from the token ids, and attends to the engine's own keys and values.
//! It is compared with the engine at each [`view`]: a layer's cache, or the last hidden states.
//! There it also pulls its residual towards the engine's, so that old rounding does not pile up. A
//! fault in the blocks before a view therefore shows first in that view.

mod alone;
mod head;
mod pull;
mod reread;
mod routes;
mod stored;
mod sweep;
mod view;

use std::ops::Range;

use anyhow::Result;
use tpgate_base::{
    ids::{Op, Site},
    sync::lock,
};
use tpgate_evidence::tap::{ExpertSharding, TapJournal};

use self::{pull::Pull, sweep::Track, view::View};
use super::{
    Auditor, BeforeSite,
    pass::{Missing, PassAudit},
};
use crate::{
    downstream::{Observed, Pools, ViewPlan},
    reference::{
        Loading,
        blocks::{Block, Division},
        shard_ranges::closing_width,
    },
    yardstick::Moves,
};

/// The checkpoint is read once for about this many tokens, whose residuals are held meanwhile.
const BATCH_TOKENS: usize = 8192;
/// How many neighbouring tokens have their yardstick refined together.
const YARDSTICK_GROUP: usize = 8;

/// One pass of a request, with what has been seen of it at each view so far.
struct Work<'a> {
    pass: PassAudit<'a>,
    observed: Vec<Observed>,
    /// It has an entry for each part of each view, in order.
    moves: Moves,
    /// Why the recording is not enough to go on with it.
    missing: Option<String>,
    /// The reference's residual after the view before `kept_view`. If it is given at the start, it
    /// takes the embedding's place.
    residual: Vec<f32>,
    kept_view: Option<usize>,
}

/// What the first sweep over a batch leaves for the later ones.
#[derive(Default)]
struct Views {
    plans: Vec<ViewPlan>,
    pulls: Vec<Option<Pull>>,
}

impl<'a> Work<'a> {
    fn new(mut pass: PassAudit<'a>) -> Self {
        pass.series.site = Site::at(0, Op::Attention);
        pass.series.rounding = pass.auditor.rounding_unseen(pass.series.site);
        let (moves, (observed, missing, residual, kept_view)) =
            (Moves::new(pass.positions(), YARDSTICK_GROUP), Default::default());
        Self { pass, observed, moves, missing, residual, kept_view }
    }

    /// The spans of positions and the seeds that its yardstick needs next, if it needs any.
    fn next_runs(&mut self, plans: &[ViewPlan]) -> Option<(Vec<Range<usize>>, Range<u64>)> {
        let (mut wanted, mut first) = (self.moves.none_wanted(), 0);
        for (plan, observed) in plans.iter().zip(&mut self.observed) {
            let (series, stage, samples) =
                (&self.pass.series, plan.parts[0].stage, &mut observed.samples);
            self.moves.give_noise(series, first, samples);
            // A fault shows in all the later views too, and those are not judged.
            if self.moves.mark_near(series, stage, samples, false, &mut wanted) > 0 {
                break;
            }
            first += samples.len();
        }
        self.moves.next_runs(&wanted).filter(|_| self.missing.is_none())
    }

    /// Turns what was seen into measurements.
    fn finish(self, plans: &[ViewPlan], pools: Option<&mut Pools>) -> Result<()> {
        let Self { pass, observed, missing, .. } = self;
        if missing.is_some() {
            lock(pass.progress).audit.unfinished = missing;
            return Ok(());
        }
        let changed = reread::check(&pass)?;
        // Rows that have changed may have been attended to, so they say nothing of other requests.
        let pools = pools.filter(|_| changed.is_empty());
        pass.record(changed);
        pass.record(pass.series.check_downstream(plans, &observed, &pass.pass.tokens, pools));
        lock(pass.progress)
            .audit
            .unreached
            .extend(observed.into_iter().flat_map(|it| it.unreached));
        Ok(())
    }
}

impl Auditor<'_> {
    pub(super) fn run_on_cache(&self, pools: &mut Pools, before_site: BeforeSite) -> Result<()> {
        let (mut batch, mut tokens) = (Vec::new(), 0);
        for (index, request) in self.requests.iter().enumerate() {
            let is_wanted = lock(&self.progress[index]).audit.unfinished.is_none();
            for pass in request.passes.iter().filter(|pass| is_wanted && pass.has_prefix()) {
                let pass = PassAudit::new(self, Site::at(0, Op::Attention), index, pass);
                tokens += sweep::computed(&pass, &[pass.positions()])[0].len();
                batch.push(Work::new(pass));
            }
            if tokens >= BATCH_TOKENS || index + 1 == self.requests.len() {
                let plans = self.observe(&mut batch, before_site)?;
                batch.drain(..).try_for_each(|work| work.finish(&plans, Some(pools)))?;
                tokens = 0;
            }
        }
        let head = head::TopLogitsAudit::load(self)?;
        self.for_each_pass(Site::LOGITS, &|pass| head.check(pass))
    }

    /// Runs the reference, and then perturbed runs for as long as any token is near its bound.
    fn observe(&self, batch: &mut [Work], before_site: BeforeSite) -> Result<Vec<ViewPlan>> {
        let (mut views, sites) = (Views::default(), self.checkpoint.config.sites(true));
        let tracks = batch.iter_mut().map(Track::of_reference).collect::<Result<_>>()?;
        self.sweep(tracks, &mut views, (&sites, 0), before_site)?;
        loop {
            let due = batch.iter_mut().filter_map(|it| Some((it.next_runs(&views.plans)?, it)));
            let tracks = due.map(|((spans, seeds), work)| Track::perturbed(work, spans, seeds));
            let tracks: Vec<Track> = tracks.collect::<Result<_>>()?;
            if tracks.is_empty() {
                return Ok(views.plans);
            }
            self.sweep(tracks, &mut views, (&sites, 0), &mut |_| Ok(()))?;
        }
    }

    fn load_block(&self, site: Site) -> Result<Block> {
        let total = closing_width(&self.checkpoint.config, site);
        let ranks = self.stages.at(site);
        let own = ranks[0].cache.map_or(ExpertSharding::Unknown, |it| it.experts);
        let (experts, replicas) = self.experts_over_replicas().unwrap_or((own, 1));
        let columns = total.and_then(|total| TapJournal::columns(ranks, site, Some(total)));
        let division = Division { world: ranks.len(), columns, experts, replicas };
        Block::load(&self.reference(), site, division, Loading::Resident)
    }

    /// Runs the tracks through `sites`. Those before the index `first_view` are not views.
    fn sweep(
        &self,
        mut tracks: Vec<Track>,
        views: &mut Views,
        (sites, first_view): (&[Site], usize),
        before_site: BeforeSite,
    ) -> Result<()> {
        let (mut blocks, mut index) = (Vec::new(), 0);
        for (at, &site) in sites.iter().enumerate() {
            before_site(site)?;
            let block = site.layer.map(|_| self.load_block(site)).transpose()?;
            if at >= first_view && matches!(site.op, Op::Attention | Op::Logits) {
                let view = View::new(self, site, block.as_ref())?;
                if index == views.plans.len() {
                    views.plans.push(view.plan(self, &blocks));
                    views.pulls.push(Pull::new(self, &view)?);
                }
                let pull = views.pulls[index].as_ref();
                let advance = |track: &mut Track| match track.advance(index, &blocks, &view, pull) {
                    Ok(()) => Ok(()),
                    Err(error) => error.downcast::<Missing>().map(|it| track.give_up(it.0)),
                };
                crate::each(self.in_parallel, tracks.iter_mut().collect(), advance)?;
                (blocks, index) = (Vec::new(), index + 1);
            }
            blocks.extend(block);
        }
        Ok(())
    }
}
