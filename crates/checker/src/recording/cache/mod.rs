//! The source for an engine of which only the KV cache, the last hidden states and the largest
//! logits were recorded.
//!
//! The reference runs in f32 from the token ids, and attends to the engine's own keys and values.
//! It is compared with the engine at each [`view`]: a layer's cache, or the last hidden states.
//! There it also pulls its residual towards the engine's, so that old rounding does not pile up. A
//! fault in the blocks before a view therefore shows first in that view.

mod alone;
mod attended;
mod blocks;
mod head;
mod pull;
mod reread;
mod routes;
mod stored;
mod sweep;
mod track;
mod view;

use anyhow::Result;
use tpgate_base::{
    ids::{Op, Site},
    sync::lock,
};
use tpgate_evidence::tap::{ExpertSharding, TapJournal, requests::Pass};

use self::{
    pull::Pull,
    sweep::ToView,
    track::{Runs, Tracks, have_same_prefix},
    view::View,
};
use super::{Auditor, BeforeSite, pass::PassAudit};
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

/// The checkpoint is read once for at most about this many tokens, whose residuals are held meanwhile.
const BATCH_TOKENS: usize = 8192;
/// With this many tokens for each weight, a core spends far longer on products than on reading.
const TOKENS_PER_CORE: usize = 2048;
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

/// What the first sweep leaves for the later ones.
#[derive(Default)]
struct Views {
    plans: Vec<ViewPlan>,
    scales: Vec<Vec<f32>>,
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

    /// The runs that its yardstick needs next, if it needs any.
    fn next_runs(&mut self, plans: &[ViewPlan]) -> Option<Runs> {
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

    /// How many tokens each request takes. A prefix that must be computed counts for the first that has it.
    fn computed_tokens(&'a self) -> Vec<usize> {
        let mut prefixes = Vec::<&Pass>::new();
        let mut of_pass = |Work { pass: PassAudit { pass, .. }, .. }: Work<'a>| {
            let is_new = self.is_recurrent()
                && pass.first_own > 0
                && !prefixes.iter().any(|it| have_same_prefix(it, pass));
            prefixes.extend(is_new.then_some(pass));
            pass.rows.len() - if is_new { 0 } else { pass.first_own }
        };
        (0..self.requests.len())
            .map(|index| self.works(index).map(|it| of_pass(it.1)).sum())
            .collect()
    }

    /// A recurrent model computes its prefixes again in each batch, so it gets the largest.
    fn batch_tokens(&self) -> usize {
        let sparsity = self.checkpoint.config.moe.as_ref().map_or(1, |it| it.experts / it.top_k);
        let cores = self.cores.filter(|_| !self.is_recurrent());
        cores.map_or(BATCH_TOKENS, |it| BATCH_TOKENS.min(it * sparsity * TOKENS_PER_CORE))
    }

    /// Each worker takes some of the requests through the whole model. The first has the pools.
    pub(super) fn run_on_cache(
        &'a self,
        workers: Workers,
        pools: &mut Pools,
        before_site: BeforeSite,
    ) -> Result<()> {
        let costs = self.computed_tokens();
        let most = workers.all_gather("batches", &self.batch_tokens())?.into_iter().sum();
        let batches = costs.iter().sum::<usize>().div_ceil(most).max(1);
        let (mut own, mut pooled, mut views) = (Vec::new(), Vec::new(), Views::default());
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
            self.observe(&mut works, &mut views, before_site)?;
            let plans = &views.plans;
            let finished =
                works.into_iter().map(|it| it.finish(plans)).collect::<Result<Vec<_>>>()?;
            let sound =
                places.into_iter().zip(finished).filter_map(|(place, it)| Some((place, it?)));
            let mut sound = Vec::from_iter(
                workers.gather("pooled", Vec::from_iter(sound))?.into_iter().flatten(),
            );
            sound.sort_by_key(|it| it.0);
            for ((index, at), views) in sound {
                let Work { pass, .. } = self.work(index, &self.requests[index].passes[at]);
                pooled.push((index, pools.add(&pass.series, plans, &views, &pass.pass.tokens)));
            }
        }
        let head = head::TopLogitsAudit::load(self)?;
        self.audit_site(Site::LOGITS, &own, &head)?;
        self.join(workers)?;
        pooled
            .into_iter()
            .for_each(|(index, it)| lock(&self.progress[index]).record(it, self.threshold));
        Ok(())
    }

    /// Runs the reference with one perturbed run, which nearly every token needs. More follow for as
    /// long as any token is near its bound.
    fn observe(
        &self,
        batch: &mut [Work],
        views: &mut Views,
        before_site: BeforeSite,
    ) -> Result<()> {
        let sites = self.checkpoint.config.sites(true);
        let first = batch.iter_mut().map(|it| {
            let runs = (vec![it.pass.positions()], it.moves.first_run());
            (it, runs)
        });
        self.sweep(Tracks::new(self, first.collect())?, views, (&sites, 0), Some(before_site))?;
        loop {
            let due =
                batch.iter_mut().filter_map(|it| it.next_runs(&views.plans).map(|runs| (it, runs)));
            let tracks = Tracks::new(self, due.collect())?;
            if tracks.own.is_empty() {
                return Ok(());
            }
            self.sweep(tracks, views, (&sites, 0), None)?;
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

    /// Runs the tracks through `sites`. Those before the index `first_view` are not views. Only the
    /// tracks' first sweep has a `before_site`.
    fn sweep(
        &self,
        mut tracks: Tracks,
        views: &mut Views,
        (sites, first_view): (&[Site], usize),
        mut before_site: Option<BeforeSite>,
    ) -> Result<()> {
        let (mut blocks, mut index, is_first) = (Vec::new(), 0, before_site.is_some());
        for (at, &site) in sites.iter().enumerate() {
            before_site.iter_mut().try_for_each(|it| it(site))?;
            let block = site.layer.map(|_| self.load_block(site)).transpose()?;
            if at >= first_view && matches!(site.op, Op::Attention | Op::Logits) {
                let view =
                    &View::new(self, site, block.as_ref(), views.scales.get(index).cloned())?;
                if index == views.plans.len() {
                    views.plans.push(view.plan(self, &blocks));
                    views.scales.push(view.scales.clone());
                    views.pulls.push(Pull::new(self, view)?);
                }
                let (pull, prefixes) = (views.pulls[index].as_ref(), self.prefixes());
                ToView { auditor: self, index, blocks: &blocks, view, pull, is_first, prefixes }
                    .advance(&mut tracks)?;
                (blocks, index) = (Vec::new(), index + 1);
            }
            blocks.extend(block);
        }
        Ok(())
    }
}
