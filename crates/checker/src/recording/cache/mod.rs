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
use tpgate_evidence::tap::{ExpertSharding, TapJournal, requests::Pass};

use self::{pull::Pull, sweep::Track, view::View};
use super::{
    Auditor, BeforeSite,
    pass::{Missing, PassAudit},
};
use crate::{
    Workers,
    downstream::{Observed, Pools, ToPool, ViewPlan},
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

    /// Turns what was seen into measurements. If none is wrong, it returns the tokens for the pools.
    fn finish(self, plans: &[ViewPlan]) -> Result<Option<Vec<ToPool>>> {
        let Self { pass, mut observed, missing, .. } = self;
        if missing.is_some() {
            lock(pass.progress).audit.unfinished = missing;
            return Ok(None);
        }
        let (changed, measured) =
            (reread::check(&pass)?, pass.series.check_downstream(plans, &observed));
        // Rows that have changed may have been attended to, so they say nothing of other requests.
        let is_right = changed.is_empty()
            && measured.iter().all(|it| it.breach(pass.series.threshold).is_none());
        pass.record(changed.into_iter().chain(measured));
        let unreached = observed.iter_mut().flat_map(|it| std::mem::take(&mut it.unreached));
        lock(pass.progress).audit.unreached.extend(unreached);
        Ok(is_right.then(|| observed.into_iter().map(|it| (it.first, it.tokens)).collect()))
    }
}

impl<'a> Auditor<'a> {
    /// The passes of a request that can be computed, each with its index.
    fn works(&'a self, index: usize) -> impl Iterator<Item = (usize, Work<'a>)> {
        let is_wanted = lock(&self.progress[index]).audit.unfinished.is_none();
        let passes = self.requests[index]
            .passes
            .iter()
            .enumerate()
            .filter(move |it| is_wanted && it.1.has_prefix());
        passes.map(move |(at, pass)| (at, self.work(index, pass)))
    }

    fn work(&'a self, index: usize, pass: &'a Pass) -> Work<'a> {
        Work::new(PassAudit::new(self, Site::at(0, Op::Attention), index, pass))
    }

    /// Each worker takes some of the requests through the whole model. The first has the pools.
    pub(super) fn run_on_cache(
        &'a self,
        workers: Workers,
        pools: &mut Pools,
        before_site: BeforeSite,
    ) -> Result<()> {
        let tokens =
            |it: (usize, Work)| sweep::computed(&it.1.pass, &[it.1.pass.positions()])[0].len();
        let costs = Vec::from_iter(
            (0..self.requests.len()).map(|it| self.works(it).map(tokens).sum::<usize>()),
        );
        let batches = costs.iter().sum::<usize>().div_ceil(BATCH_TOKENS * workers.world).max(1);
        let (mut own, mut pooled) = (Vec::new(), Vec::new());
        let sizes = Vec::from_iter(costs.iter().map(|it| *it as f64));
        for batch in 0..batches {
            let even = Workers { rank: batch, world: batches, ..workers };
            let requests = even.stretch(&sizes);
            // One long request can fill several batches, and an empty one would still read every weight.
            if requests.is_empty() {
                continue;
            }
            let (owners, first) = (workers.share(&costs[requests.clone()]), own.len());
            own.extend(requests.zip(owners).filter(|it| it.1 == workers.rank).map(|it| it.0));
            let works = own[first..]
                .iter()
                .flat_map(|index| self.works(*index).map(|(at, it)| ((*index, at), it)));
            let (places, mut works): (Vec<_>, Vec<_>) = works.unzip();
            let plans = self.observe(&mut works, before_site)?;
            let finished =
                works.into_iter().map(|it| it.finish(&plans)).collect::<Result<Vec<_>>>()?;
            let sound =
                places.into_iter().zip(finished).filter_map(|(place, it)| Some((place, it?)));
            let mut sound = Vec::from_iter(
                workers.gather("pooled", Vec::from_iter(sound))?.into_iter().flatten(),
            );
            sound.sort_by_key(|it| it.0);
            for ((index, at), views) in sound {
                let Work { pass, .. } = self.work(index, &self.requests[index].passes[at]);
                pooled.push((index, pools.add(&pass.series, &plans, &views, &pass.pass.tokens)));
            }
        }
        let head = head::TopLogitsAudit::load(self)?;
        self.for_each_pass(Site::LOGITS, &own, &|pass| head.check(pass))?;
        self.join(workers)?;
        pooled
            .into_iter()
            .for_each(|(index, it)| lock(&self.progress[index]).record(it, self.threshold));
        Ok(())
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
        tracks: Vec<Track>,
        views: &mut Views,
        (sites, first_view): (&[Site], usize),
        before_site: BeforeSite,
    ) -> Result<()> {
        let mut tracks = self.by_prefix(tracks, |it| Some(it.pass()));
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
                let (pull, prefixes) = (views.pulls[index].as_ref(), self.prefixes());
                let advance = |track: &mut Track| match track
                    .advance(index, &blocks, &view, pull, &prefixes)
                {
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
