//! Measures the ranks against each other and against the reference while a case runs. It records
//! errors as evidence, and leaves the verdict to the judge.
//!
//! Each rank buffers its partials and all-reduce results for a window of tokens. When the window
//! closes, the ranks exchange summaries of them. Each rank then runs the reference for the sites
//! that are assigned to it, one site at a time and over the whole window.

mod buffer;
pub mod checker_weights;
mod experts;
mod recheck;
mod residual;
mod trace;
pub mod weights;
mod window_policy;

use std::{
    collections::BTreeMap,
    ops::Range,
    time::{Duration, Instant},
};

use anyhow::Result;
use tpgate_base::{
    digest::Digest,
    ids::{Op, Rank, Site, TokenId},
    progress,
};
use tpgate_checker::{
    ranks::{self, CheckAssignment, SiteCheck, SiteSummaries, dispatch},
    reference::Reference,
};
use tpgate_evidence::{
    Backend, CaseRecord, Check, ChunkSchedule, Event, Setup, Sink, Window, bounds,
    statistic::Threshold,
};
use tpgate_kernels::{Kernels, Tensor};
use tpgate_model::{Collective, Exchange, LayerState, Model, Observer, Positions};
use tpgate_numerics::{SketchKey, routing::Route};

use self::{
    buffer::SiteBuffer, checker_weights::CheckerWeights, residual::Residual,
    window_policy::WindowPolicy,
};
use crate::comm::Peers;

/// A window reads nearly all experts again while each token uses few of them, so a model with experts
/// gets windows that are this many times larger.
const MOE_BUDGET_FACTOR: f64 = 3.5;

/// What the checks need in all the runs of one case.
pub struct Checks<'a> {
    pub peers: &'a Peers<'a>,
    pub sink: &'a dyn Sink,
    pub kernels: &'a dyn Kernels,
    pub collective: &'a dyn Collective,
    pub model: &'a Model,
    pub reference: Reference<'a>,
    pub checker_weights: &'a CheckerWeights,
    /// What each rank checks.
    pub assignments: &'a [BTreeMap<Site, CheckAssignment>],
    pub setup: &'a Setup,
    pub skipped: &'a [Check],
    /// Positions below this are traced for `diff`.
    pub trace_tokens: usize,
    /// Whether a run of this case has captured tensors. `replay` needs only the first run that went
    /// wrong.
    pub captured: std::cell::Cell<bool>,
}

/// The checks of one run of one case.
pub struct RunChecks<'a> {
    checks: &'a Checks<'a>,
    case: &'a str,
    run: usize,
    schedule: ChunkSchedule,
    threshold: Threshold,
    /// The token that should be fed at each position.
    tokens: Vec<TokenId>,
    /// The tokens that the model really was fed in the open window.
    fed: Vec<TokenId>,
    /// The first position of the open window.
    start: usize,
    buffered: BTreeMap<Site, SiteBuffer>,
    window_policy: WindowPolicy,
    /// The reference's KV cache or recurrent state, by the site and the first of the checked ranks.
    reference_states: BTreeMap<(Site, usize), LayerState>,
    /// The checks are off if they are skipped. They also turn off after the first mismatch,
    /// since later errors would only be consequences of that one.
    enabled: bool,
    /// The time that the checks have taken, during the forward pass and between steps.
    pub elapsed: Duration,
    /// The part of that time that was spent waiting for other ranks.
    pub waited: Duration,
}

impl Observer for RunChecks<'_> {
    fn on_tokens(&mut self, tokens: &[TokenId]) {
        self.fed.extend(tokens);
    }

    fn on_experts(
        &mut self,
        site: Site,
        routes: &[Route],
        exchange: Option<Exchange>,
    ) -> Result<()> {
        if !self.enabled {
            return Ok(());
        }
        let (k, buffered) = (self.checks.kernels, self.buffer(site));
        buffered.summaries.experts.routes.extend_from_slice(routes);
        let step = routes[0].position..routes[0].position + routes.len();
        exchange.map_or(Ok(()), |exchange| buffered.add_exchange(k, &exchange, step))
    }

    fn after_all_reduce(&mut self, site: Site, partial: Tensor, sum: &Tensor) -> Result<()> {
        if !self.enabled {
            return Ok(());
        }
        let is_summand = site.op == Op::Moe && self.checks.setup.expert_parallel;
        let key = is_summand
            .then(|| self.sketch_key(site).skip(self.start + self.fed.len() - partial.rows));
        let (Checks { kernels: k, setup, .. }, began) = (self.checks, Instant::now());
        let buffered = self.buffer(site);
        match key {
            // The partial is what the rank's experts computed, which `on_experts` has kept.
            Some(key) => buffered.summaries.experts.summands.extend(k.summarize(&partial, key)?),
            None => buffered.partials.push(partial),
        }
        buffered.results.push(sum.clone());
        // A CPU still has both tensors in its cache. A GPU would have to be waited for, so there the
        // summaries are made when the window closes.
        if setup.backend == Backend::Cpu {
            buffer::summarize(*k, [buffered])?;
            self.elapsed += began.elapsed();
        }
        Ok(())
    }
}

impl<'a> Checks<'a> {
    fn is_checking(&self, check: Check) -> bool {
        !self.skipped.contains(&check)
    }

    fn window_policy(&self, case: &CaseRecord) -> WindowPolicy {
        let config = &self.reference.checkpoint.config;
        // Each element is buffered twice, as a partial and as a result. The LM head's elements are
        // never fixed-point.
        let (real, fixed) = (2 * size_of::<f32>(), 2 * size_of::<i64>());
        let element = if self.setup.numerics.exact { fixed } else { real };
        let factor = if config.moe.is_some() { MOE_BUDGET_FACTOR } else { 1.0 };
        let usual = (self.kernels.check_budget() as f64 * factor) as usize;
        // Each expert gets few of a window's tokens, so its product needs a long window.
        let is_short = self.checker_weights.all_loaded && config.moe.is_none();
        WindowPolicy {
            schedule: case.schedule(),
            end: case.prompt.len().saturating_add(case.settings.max_new_tokens.saturating_sub(1)),
            token_bytes: config.sites(false).len() * config.hidden_size * element,
            head_bytes: config.vocab_size * real,
            short_in_prefill: is_short,
            // Unless the reference promises the same bits, it needs many tokens to see a small fault.
            short_in_decode: is_short && self.setup.promises_same_bits(),
            budget: match self.setup.backend {
                Backend::Cpu => usual.max(self.checker_weights.window_budget),
                _ => usual,
            },
        }
    }

    pub fn begin(&'a self, case: &'a CaseRecord, run: usize) -> RunChecks<'a> {
        RunChecks {
            checks: self,
            case: &case.name,
            run,
            schedule: case.schedule(),
            threshold: self.setup.threshold(case, self.peers.world),
            tokens: case.prompt.clone(),
            fed: Vec::new(),
            start: 0,
            buffered: BTreeMap::new(),
            window_policy: self.window_policy(case),
            reference_states: BTreeMap::new(),
            elapsed: Duration::ZERO,
            waited: Duration::ZERO,
            enabled: self.is_checking(Check::Parity) || self.is_checking(Check::Collective),
        }
    }
}

impl RunChecks<'_> {
    pub fn generated(&mut self, token: TokenId) {
        self.tokens.push(token);
    }

    /// Closes and measures the window if it is full or if this is the `last` step. Every rank calls
    /// this between steps.
    pub fn flush(&mut self, last: bool) -> Result<()> {
        let positions = self.start..self.start + self.fed.len();
        if self.buffered.is_empty()
            || !(last || self.window_policy.closes(positions.start, positions.end))
        {
            return Ok(());
        }
        let (began, waited) = (Instant::now(), progress::waited());
        tracing::debug!(?positions, "checking a window");
        let (window, summaries) = self.measure(positions.clone())?;
        let mismatch = self.first_mismatch(&window);
        self.checks.sink.record(Event::Window(window));
        if let Some((step, site)) =
            self.checks.peers.all_gather("mismatches", &mismatch)?.into_iter().flatten().min()
        {
            self.enabled = false;
            self.reference_states.clear();
            self.recheck(site, self.schedule.step(step), positions.clone(), &summaries[&site])?;
        }
        self.start = positions.end;
        self.buffered.clear();
        self.fed.clear();
        self.elapsed += began.elapsed();
        self.waited += progress::waited() - waited;
        Ok(())
    }

    fn sketch_key(&self, site: Site) -> SketchKey {
        self.checks.setup.sketch_key(self.case, self.run, site)
    }

    fn buffer(&mut self, site: Site) -> &mut SiteBuffer {
        let (checks, start) = (self.checks, self.schedule.at(site, self.start..usize::MAX).start);
        let key = self.sketch_key(site).skip(start);
        // Only the first run of a case is traced.
        let traced = if self.run == 0 { checks.trace_tokens.saturating_sub(start) } else { 0 };
        let own = checks.assignments[checks.peers.rank.0].get(&site);
        let is_traced = [site.layer.is_some(), own.is_some_and(|it| it.checks_all_reduce)];
        let traced_rows = is_traced.map(|is_traced| if is_traced { traced } else { 0 });
        self.buffered.entry(site).or_insert_with(|| SiteBuffer::new(key, traced_rows))
    }

    fn summarize_window(&mut self, window: &mut Window) -> Result<BTreeMap<Site, SiteSummaries>> {
        buffer::summarize(self.checks.kernels, self.buffered.values_mut())?;
        let mut all = BTreeMap::new();
        for (&site, buffered) in &mut self.buffered {
            let mut summaries = std::mem::take(&mut buffered.summaries);
            for result in &buffered.results {
                window.calls += 1;
                window.results = window.results.then(result.len() as u64);
            }
            let digests: Vec<u64> = summaries.results.iter().map(|row| row.digest).collect();
            window.results = window.results.then(Digest::of(&digests).0);
            if site == Site::EMBED {
                summaries.fed.clone_from(&self.fed);
            }
            all.insert(site, summaries);
        }
        Ok(all)
    }

    fn measure(
        &mut self,
        positions: Range<usize>,
    ) -> Result<(Window, BTreeMap<Site, SiteSummaries>)> {
        let (checks, k) = (self.checks, self.checks.kernels);
        let rank = checks.peers.rank;
        let mut window = Window { positions: positions.clone(), ..Window::default() };
        let own = self.summarize_window(&mut window)?;
        let wanted = |to: Rank| -> BTreeMap<&Site, &SiteSummaries> {
            let needs = |site: Site| {
                let assignment = checks.assignments[to.0].get(&site);
                assignment.is_some_and(|it| it.checks_all_reduce || it.checks(rank))
            };
            own.iter().filter(|(site, _)| needs(**site)).collect()
        };
        let received: Vec<BTreeMap<Site, SiteSummaries>> =
            checks.peers.all_to_all("summaries", wanted)?;

        let mut residual = Residual::new(checks.model);
        let whole = checks.reference.positions(positions.clone());
        let mut states = std::mem::take(&mut self.reference_states);
        for (&site, buffered) in &self.buffered {
            progress::update(|progress| progress.site = Some(site));
            let _span = tracing::debug_span!("check", %site).entered();
            tracing::trace!("checking a site");
            let rows = self.schedule.at(site, positions.clone());
            let summaries: Vec<&SiteSummaries> =
                received.iter().filter_map(|from| from.get(&site)).collect();
            if let Some(CheckAssignment { checked_ranks, checks_all_reduce }) =
                checks.assignments[rank.0].get(&site).cloned()
            {
                if checks_all_reduce {
                    self.compare_ranks(&mut window, site, rows.start, &summaries);
                }
                if checks.is_checking(Check::Parity) {
                    let input = residual.last(k, rows.len())?;
                    // The LM head covers fewer rows than the window. All other sites cover the
                    // whole window, and share one rotary table.
                    let own_positions = checks.reference.positions(rows.clone());
                    let positions = if rows == whole.range { &whole } else { &own_positions };
                    let batches = [(positions, input.as_ref())];
                    let check = self.site_check(site, &batches, rows.start);
                    let nothing = SiteSummaries::default();
                    let theirs =
                        |rank: usize| (Rank(rank), received[rank].get(&site).unwrap_or(&nothing));
                    for ranks in checked_ranks {
                        let partials: Vec<_> = ranks.clone().map(theirs).collect();
                        let state = states.entry((site, ranks.start)).or_default();
                        let reference =
                            checks.checker_weights.site(&checks.reference, site, ranks)?;
                        window.parity.extend(check.measure(&reference, state, &partials, None)?);
                    }
                }
            }
            self.trace(site, rows.start, buffered);
            if site != Site::LOGITS {
                residual.add(k, site, &buffered.results)?;
            }
        }
        self.reference_states = states;
        Ok((window, own))
    }

    /// Measures what needs no reference: the routing, the all-to-alls and the all-reduce.
    fn compare_ranks(
        &self,
        window: &mut Window,
        site: Site,
        start: usize,
        ranks: &[&SiteSummaries],
    ) {
        let Checks { setup, ref reference, .. } = *self.checks;
        let config = &reference.checkpoint.config;
        let moe = config.moe.as_ref().filter(|_| site.op == Op::Moe);
        window.routing.extend(moe.map(|moe| dispatch::routing(site, start, moe.experts, ranks)));
        if !self.checks.is_checking(Check::Collective) {
            return;
        }
        if moe.is_some() && setup.expert_parallel {
            let exact = setup.numerics.exact;
            window.dispatch.push(dispatch::dispatch(reference, site, start, ranks, exact));
        }
        window.sums.push(ranks::sum(setup, site, start, config.hidden_size, ranks));
    }

    fn site_check<'s>(
        &'s self,
        site: Site,
        batches: &'s [(&'s Positions<'s>, Option<&'s Tensor>)],
        start: usize,
    ) -> SiteCheck<'s> {
        SiteCheck {
            setup: self.checks.setup,
            threshold: self.threshold,
            tokens: &self.tokens,
            prompt: self.schedule.prompt,
            batches,
            input_kernels: self.checks.kernels,
            start,
            key: self.sketch_key(site),
        }
    }

    /// Returns the step's first position, and the site, of the earliest measurement that is out of
    /// bounds.
    fn first_mismatch(&self, window: &Window) -> Option<(usize, Site)> {
        let parity = window.parity.iter();
        let parity =
            parity.filter_map(|it| Some((it.breach(self.threshold)?.reading.position, it.site)));
        let (setup, world) = (self.checks.setup, self.checks.peers.world);
        let sum_breach = |sum| bounds::sum_breach(setup, world, sum);
        let sums = window.sums.iter().filter_map(|sum| Some((sum_breach(sum)?, sum.site)));
        let splits =
            window.routing.iter().filter_map(|it| Some((it.split.as_ref()?.position, it.site)));
        let transfers = window.dispatch.iter().filter_map(|it| {
            Some((bounds::dispatch_breaches(it).into_iter().flatten().min()?, it.site))
        });
        let breaches = parity.chain(sums).chain(splits).chain(transfers);
        breaches.map(|(position, site)| (self.schedule.step(position).start, site)).min()
    }
}
