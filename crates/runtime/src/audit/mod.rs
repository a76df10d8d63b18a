//! Measuring ranks against each other and against the reference. It records errors and passes no
//! judgement.
//!
//! Partials and results are held for a window of tokens. Then the ranks swap summaries, and each
//! runs the reference for the sites dealt to it, one at a time and over the whole window.

mod recheck;
pub mod weights;
mod window_policy;

use std::{collections::BTreeMap, ops::Range};

use anyhow::Result;
use tpgate_base::{
    digest::Digest,
    ids::{Rank, Site, TokenId},
};
use tpgate_evidence::{
    CaseRecord, Check, Event, Parity, Schedule, Setup, Sink, Window,
    bounds::{self, Bounds},
    trace::{Floats, Trace},
};
use tpgate_kernels::{Kernels, Tensor};
use tpgate_model::{
    Collective, LayerState, Model, Partials, Reference, SiteInputs, Tap, audit_site,
    measure::{self, SiteSummaries},
    shares::CheckAssignment,
};
use window_policy::WindowPolicy;

use crate::comm::Peers;

/// What stays the same over all the runs of one case.
pub struct Auditor<'a> {
    pub peers: &'a Peers<'a>,
    pub sink: &'a dyn Sink,
    pub kernels: &'a dyn Kernels,
    pub collective: &'a dyn Collective,
    pub model: &'a Model,
    pub reference: Reference<'a>,
    pub setup: &'a Setup,
    pub skipped: &'a [Check],
    /// Positions below this are traced for `diff`.
    pub trace_tokens: usize,
    /// Whether a run of this case has kept tensors. `replay` wants the first that went wrong.
    pub captured: std::cell::Cell<bool>,
}

/// One site's tensors, a piece for each launch.
#[derive(Default)]
struct Held {
    partials: Vec<Tensor>,
    results: Vec<Tensor>,
}

/// The audit of one run of one case.
pub struct Audit<'a> {
    by: &'a Auditor<'a>,
    case: &'a str,
    run: usize,
    schedule: Schedule,
    /// What should be fed at each position, kept apart from what is.
    tokens: Vec<TokenId>,
    fed: Vec<TokenId>,
    /// The first position of the open window.
    start: usize,
    held: BTreeMap<Site, Held>,
    window_policy: WindowPolicy,
    history: BTreeMap<Site, LayerState>,
    /// Off when the checks are skipped, and after a dispute: what follows one is its consequence.
    on: bool,
}

impl Tap for Audit<'_> {
    fn fed(&mut self, tokens: &[TokenId]) {
        self.fed.extend(tokens);
    }

    fn summed(&mut self, site: Site, partial: Tensor, sum: &Tensor) {
        if self.on {
            let held = self.held.entry(site).or_default();
            held.partials.push(partial);
            held.results.push(sum.clone());
        }
    }
}

impl<'a> Auditor<'a> {
    fn checks(&self, check: Check) -> bool {
        !self.skipped.contains(&check)
    }

    fn window_policy(&self, case: &CaseRecord) -> WindowPolicy {
        let config = &self.reference.checkpoint.config;
        // A partial and a result for each element. Only the layers' are fixed-point.
        let (real, fixed) = (2 * size_of::<f32>(), 2 * size_of::<i64>());
        let element = if self.setup.numerics.exact { fixed } else { real };
        WindowPolicy {
            schedule: case.schedule(),
            end: case.prompt.len().saturating_add(case.settings.max_new_tokens.saturating_sub(1)),
            token_bytes: config.sites(false).len() * config.hidden_size * element,
            head_bytes: config.vocab_size * real,
            budget: self.kernels.audit_budget(),
        }
    }

    pub fn begin(&'a self, case: &'a CaseRecord, run: usize) -> Audit<'a> {
        Audit {
            by: self,
            case: &case.name,
            run,
            schedule: case.schedule(),
            tokens: case.prompt.clone(),
            fed: Vec::new(),
            start: 0,
            held: BTreeMap::new(),
            window_policy: self.window_policy(case),
            history: BTreeMap::new(),
            on: self.checks(Check::Parity) || self.checks(Check::Collective),
        }
    }
}

/// The residual stream, rebuilt from the all-reduces' results. The ranks' own additions are thus
/// checked too, at the next site.
#[derive(Default)]
struct Residual(Vec<Tensor>);

impl Residual {
    fn add(&mut self, k: &dyn Kernels, results: &[Tensor]) -> Result<()> {
        self.0 = match self.0.is_empty() {
            true => results.to_vec(),
            false => {
                self.0.iter().zip(results).map(|(x, sum)| k.add(x, sum)).collect::<Result<_>>()?
            }
        };
        Ok(())
    }

    /// The last `count` rows; `None` before the embedding.
    fn last(&self, k: &dyn Kernels, count: usize) -> Result<Option<Tensor>> {
        if self.0.is_empty() {
            return Ok(None);
        }
        let all = k.stack(&self.0)?;
        k.take_rows(&all, all.rows - count..all.rows).map(Some)
    }
}

impl Audit<'_> {
    pub fn generated(&mut self, token: TokenId) {
        self.tokens.push(token);
    }

    /// Called between launches. Closes the window if it is full, or if `last`.
    pub fn flush(&mut self, last: bool) -> Result<()> {
        let positions = self.start..self.start + self.fed.len();
        if self.held.is_empty()
            || !(last || self.window_policy.closes(positions.start, positions.end))
        {
            return Ok(());
        }
        log::debug!("auditing case={:?} positions={positions:?}", self.case);
        let (window, notes) = self.measure(positions.clone())?;
        let mismatch = self.first_mismatch(&window);
        self.by.sink.record(Event::Window(window));
        if let Some((step, site)) =
            self.by.peers.all_gather("mismatches", &mismatch)?.into_iter().flatten().min()
        {
            self.on = false;
            self.history.clear();
            self.recheck(site, self.schedule.step(step), positions.clone(), &notes[&site])?;
        }
        self.start = positions.end;
        self.held.clear();
        self.fed.clear();
        Ok(())
    }

    fn own_notes(&self, window: &mut Window) -> Result<BTreeMap<Site, SiteSummaries>> {
        let mut all = BTreeMap::new();
        for (&site, held) in &self.held {
            let mut notes = SiteSummaries::default();
            for (partial, result) in held.partials.iter().zip(&held.results) {
                notes.partials.extend(self.by.kernels.summarize(partial)?);
                notes.results.extend(self.by.kernels.summarize(result)?);
                window.calls += 1;
                window.results = window.results.then(result.len() as u64);
            }
            let digests: Vec<u64> = notes.results.iter().map(|row| row.digest).collect();
            window.results = window.results.then(Digest::of(&digests).0);
            if site == Site::EMBED {
                notes.fed.clone_from(&self.fed);
            }
            all.insert(site, notes);
        }
        Ok(all)
    }

    fn measure(
        &mut self,
        positions: Range<usize>,
    ) -> Result<(Window, BTreeMap<Site, SiteSummaries>)> {
        let (by, k) = (self.by, self.by.kernels);
        let (rank, world) = (by.peers.rank, by.peers.world);
        let mut window = Window { positions: positions.clone(), ..Window::default() };
        let own = self.own_notes(&mut window)?;
        let wanted = |to: Rank| -> BTreeMap<&Site, &SiteSummaries> {
            let needs = |site: Site| {
                CheckAssignment::of(to, site, world).is_some_and(|assignment| {
                    assignment.sums || assignment.subjects.contains(&rank.0)
                })
            };
            own.iter().filter(|(site, _)| needs(**site)).collect()
        };
        let received: Vec<BTreeMap<Site, SiteSummaries>> =
            by.peers.all_to_all("summaries", wanted)?;

        let (mut residual, whole) =
            (Residual::default(), by.reference.positions(positions.clone()));
        for (&site, held) in &self.held {
            tpgate_base::progress::update(|progress| progress.site = Some(site));
            let rows = self.schedule.at(site, positions.clone());
            let assignment = CheckAssignment::of(rank, site, world);
            let notes: Vec<&SiteSummaries> =
                received.iter().filter_map(|from| from.get(&site)).collect();
            if let Some(CheckAssignment { subjects, sums }) = assignment.clone() {
                if sums && by.checks(Check::Collective) {
                    window.sums.push(measure::sum(site, rows.start, &notes, held.results[0].fixed));
                }
                if by.checks(Check::Parity) {
                    let input = residual.last(k, rows.len())?;
                    // Only the head leaves out rows. Every other site shares one set of angles.
                    let own_positions = by.reference.positions(rows.clone());
                    let positions = if rows == whole.positions { &whole } else { &own_positions };
                    let inputs = SiteInputs {
                        tokens: &self.tokens,
                        batches: &[(positions, input.as_ref())],
                        held_by: k,
                        start: rows.start,
                    };
                    let nothing = SiteSummaries::default();
                    let theirs =
                        |rank: usize| (Rank(rank), received[rank].get(&site).unwrap_or(&nothing));
                    let partials: Vec<_> = subjects.clone().map(theirs).collect();
                    let reference = by.reference.load(site, subjects)?;
                    let state = self.history.entry(site).or_default();
                    let audit = audit_site(
                        &reference,
                        by.setup,
                        &inputs,
                        state,
                        Partials::Summaries(&partials),
                    )?;
                    let each = partials.iter().zip(audit.errors);
                    window.parity.extend(each.map(|(&(subject, _), error)| Parity {
                        site,
                        subject,
                        error,
                    }));
                }
            }
            self.trace(
                site,
                rows,
                &own[&site],
                assignment.is_some_and(|assignment| assignment.sums),
            );
            if site != Site::LOGITS {
                residual.add(k, &held.results)?;
            }
        }
        Ok((window, own))
    }

    /// The launch and site of the earliest measurement that is out of bounds.
    fn first_mismatch(&self, window: &Window) -> Option<(usize, Site)> {
        let parity = window.parity.iter().filter_map(|measured| {
            Some((
                Bounds::at(self.by.setup, measured.site).breach(&measured.error)?.position,
                measured.site,
            ))
        });
        let sums = window.sums.iter().filter_map(|sum| Some((bounds::sum_breach(sum)?, sum.site)));
        parity.chain(sums).map(|(position, site)| (self.schedule.step(position).start, site)).min()
    }

    fn trace(&self, site: Site, rows: Range<usize>, own: &SiteSummaries, with_result: bool) {
        let count = rows.end.min(self.by.trace_tokens).saturating_sub(rows.start);
        let columns = self.by.reference.columns(site, self.by.peers.rank);
        if self.run > 0 || count == 0 || (columns.is_none() && !with_result) {
            return;
        }
        let pieces = own.partials[..count].iter().map(|row| row.sketch.iter().sum()).collect();
        self.by.sink.record(Event::Trace(Trace {
            module: site.module(&self.by.reference.checkpoint.layout.prefix),
            start: rows.start,
            input: None,
            partial: None,
            result: with_result.then(|| Floats::of(&own.results[..count])),
            pieces: columns.is_some().then_some(Floats(pieces)),
            columns: columns.map_or_else(Vec::new, |columns| vec![columns.start, columns.end]),
        }));
    }
}
