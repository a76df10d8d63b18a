//! `tpgate controls`, which shows that the checks can fail.
//!
//! After a clean baseline, it injects every fault of the catalogue on every rank in turn. Each
//! trial's evidence goes to the same judge as a real run's, and the judge is not told what was
//! injected. The result is a table of which checks caught each fault, and a finding for each fault
//! that was missed or blamed wrongly.

mod catalogue;
mod table;

use std::cell::RefCell;

use anyhow::{Context, Result, bail};
use tpgate_base::ids::{Rank, TokenId};
use tpgate_collector::{CollectorClient, ControlsReport};
use tpgate_evidence::{
    Agenda, CaseRecord, Check, Event, Evidence, Hello, Journal, PlannedCase, Settings, Sink,
    WeightsRecord,
};
use tpgate_judge::verdict::{Outcome, Verdict};
use tpgate_manifest::fault::Fault;
use tpgate_model::LoadedWeights;
use tpgate_runtime::{
    fault::{FaultySink, site_of},
    job::{Engine, Job},
    suite::Suite,
};

use self::{
    catalogue::{Control, Extent},
    table::Row,
};

const PROMPT: &str = "The night shift loaded nine crates, logged the tide at four metres, swapped two \
    batteries, and left a note under the blue kettle asking who had moved the harbour key. Nobody \
    knew, so the morning crew wrote back:";
const PROMPT_TOKENS: usize = 48;
const NEW_TOKENS: usize = 8;
/// A trial that goes beyond a longer sliding window would take too long.
const LONGEST_WINDOW: usize = 4096;

/// A sink that keeps a trial's events in memory, and drops its files.
#[derive(Default)]
struct MemorySink(RefCell<Vec<Event>>);

impl Sink for MemorySink {
    fn record(&self, event: Event) {
        self.0.borrow_mut().push(event);
    }

    fn attach(&self, _: &str, _: &[u8]) {}
}

/// Runs the trials for one model, which is loaded once for all of them.
struct TrialRunner<'a> {
    job: &'a Job<'a>,
    suite: &'a Suite,
    engine: Engine<'a>,
    loaded: LoadedWeights,
    weights: Option<WeightsRecord>,
    link: Event,
    case: CaseRecord,
}

/// Runs every control, or `only` one, on each model of the job. Rank 0 sends the report to the
/// collector.
pub fn run(job: &Job, client: &CollectorClient, only: Option<&Fault>) -> Result<()> {
    let (mut controls_report, mut skip_reason) = (ControlsReport::default(), None);
    for suite in &job.prepared.suites {
        let Some(runner) = TrialRunner::new(job, suite)? else { continue };
        let why = runner.controls(only, &mut controls_report)?;
        skip_reason = skip_reason.or(why);
    }
    if let Some(why) = skip_reason.filter(|_| controls_report.text.is_empty()) {
        bail!("no fault could be injected here: {why}");
    }
    if job.peers.rank == Rank(0) {
        client.send_controls_report(controls_report);
    }
    Ok(())
}

/// Builds the case that every trial runs. Its prompt has four different chunks, and a token from
/// every rank's part of the vocabulary.
fn trial_case(job: &Job, suite: &Suite) -> Result<CaseRecord> {
    let tokenizer = job.prepared.tokenizers.get(&suite.checkpoint)?;
    let shard_tokens =
        Rank::all(job.peers.world).map(|rank| TokenId(suite.plan.shard(rank).vocab.start as u32));
    let text = tokenizer.encode(PROMPT, false)?;
    let prompt: Vec<TokenId> = shard_tokens
        .chain(text[text.len().saturating_sub(PROMPT_TOKENS)..].iter().copied())
        .collect();
    let own = &suite.cases[0].settings;
    let settings = Settings {
        chunk: prompt.len().div_ceil(4),
        kv_rows: prompt.len() + 4 + NEW_TOKENS,
        max_new_tokens: if own.max_new_tokens == 0 { 0 } else { NEW_TOKENS },
        sampling: None,
        repetition_penalty: 1.0,
        runs: 1,
        eos: Vec::new(),
        ..own.clone()
    };
    let name = "control".to_owned();
    Ok(CaseRecord { name, prompt, settings, ..CaseRecord::default() })
}

/// Shortens the trial case so that the model is fed six tokens in all.
fn six_token_case(case: &CaseRecord) -> CaseRecord {
    let mut short = case.clone();
    short.settings.max_new_tokens = case.settings.max_new_tokens.min(4);
    let prompt_tokens = 6 - short.settings.max_new_tokens.saturating_sub(1);
    short.prompt.drain(..case.prompt.len().saturating_sub(prompt_tokens));
    short
}

/// Puts this many more tokens before the trial case's prompt.
fn longer_case(case: &CaseRecord, more: usize) -> CaseRecord {
    let (mut long, length) = (case.clone(), case.prompt.len());
    // Each repetition begins one token later, so that no two chunks are the same.
    long.prompt.splice(..0, (0..more).map(|at| case.prompt[(at + at / length) % length]));
    long.settings.chunk = long.prompt.len().div_ceil(4);
    long.settings.kv_rows += more;
    long
}

impl<'a> TrialRunner<'a> {
    /// Returns `None` if the ranks disagree on the model's setup. The baseline has already failed
    /// in that case.
    fn new(job: &'a Job<'a>, suite: &'a Suite) -> Result<Option<Self>> {
        let (engine, peers) = (job.engine(suite)?, job.peers);
        if !peers.all_equal("setup", &engine.record.setup)? {
            return Ok(None);
        }
        let loaded = engine.load(peers.rank, &suite.injector(None, peers.rank), |_| true)?;
        let (weights, link) =
            (job.digest_weights(&engine, &loaded)?, Event::Link(job.check_links()?));
        Ok(Some(Self { job, suite, engine, loaded, weights, link, case: trial_case(job, suite)? }))
    }

    /// Runs a case once and judges it. Returns `None` if the fault changed nothing.
    fn trial(&self, case: &CaseRecord, fault: Option<&Fault>) -> Result<Option<Verdict>> {
        let (job, peers, checkpoint) = (self.job, self.job.peers, &self.suite.checkpoint);
        let (injector, memory_sink) =
            (self.suite.injector(fault, peers.rank), MemorySink::default());
        let sink = FaultySink::new(&memory_sink, fault, peers.rank, peers.world);
        let (mut loaded, mut weights) =
            (LoadedWeights(self.loaded.0.clone()), self.weights.clone());
        if let Some(fault) = fault.filter(|fault| fault.kind.affects_weights()) {
            let affected =
                checkpoint.layout.at(&checkpoint.config, site_of(fault, &checkpoint.config)?);
            let is_affected = |name: &str| affected.iter().any(|spec| spec.name == name);
            loaded.0.extend(self.engine.load(peers.rank, &injector, is_affected)?.0);
            weights = job.digest_weights(&self.engine, &loaded)?;
        }
        let planned = PlannedCase {
            name: case.name.clone(),
            suite: self.suite.index,
            ..PlannedCase::default()
        };
        let setup_events = [
            Event::Hello(Hello { device: sink.device(&job.hello.device), ..job.hello.clone() }),
            Event::Agenda(Agenda {
                cases: vec![planned],
                expected_world: None,
                tiered: false,
                soak_seconds: None,
                ..job.agenda.clone()
            }),
            self.link.clone(),
            Event::Model(self.engine.record.clone().into()),
        ];
        for event in setup_events.into_iter().chain(weights.map(Event::Weights)) {
            sink.record(event);
        }
        job.run_case(&self.engine, Some(&loaded), case, &sink, &injector, false);
        sink.record(Event::Done { order: None });

        let all =
            peers.all_gather("trial", &(injector.fired() || sink.fired(), memory_sink.0.take()))?;
        let fired = fault.is_none() || all.iter().any(|(fired, _)| *fired);
        let journals = Rank::all(peers.world).zip(all).map(|(rank, (_, events))| Journal {
            rank,
            events,
            damage: None,
        });
        let evidence = Evidence {
            id: job.hello.run_id.clone(),
            world: peers.world,
            incident: None,
            journals: journals.collect(),
            soak: None,
        };
        Ok(fired.then(|| tpgate_judge::judge(&evidence)))
    }

    fn clean_trial(&self, case: &CaseRecord) -> Result<Verdict> {
        self.trial(case, None)?.context("the clean trial gave no verdict")
    }

    fn row(&self, control: &Control, clean: &Verdict) -> Result<Row> {
        let mut row = Row::new(control);
        let own = match control.extent {
            Extent::SixTokenRun => Some(six_token_case(&self.case)),
            Extent::BeyondWindow(size) => Some(longer_case(&self.case, size)),
            _ => None,
        };
        let clean_own = own.as_ref().map(|case| self.clean_trial(case)).transpose()?;
        let (case, clean) = own.as_ref().zip(clean_own.as_ref()).unwrap_or((&self.case, clean));
        for fault in control.faults(self.job.peers.world, case)? {
            if let Some(why) = self.skip_reason(&fault) {
                row.skip_reason = why;
                break;
            }
            if let Some(verdict) = self.trial(case, Some(&fault))? {
                row.add(&verdict, clean, self.misjudgement(&fault, &verdict));
            }
        }
        Ok(row)
    }

    /// Tries ever smaller scale errors on the last rank, and returns the smallest that is still
    /// blamed on it.
    fn smallest_scale(&self) -> Result<Option<f64>> {
        let (last, mut smallest) = (Rank(self.job.peers.world - 1), None);
        for error in
            (2..8).flat_map(|power| [10.0, 5.0, 2.0].map(|digit| digit / 10f64.powi(power + 1)))
        {
            let fault = format!("scale:rank={last},by={}", 1.0 + error).parse()?;
            let verdict = self.trial(&self.case, Some(&fault))?;
            if verdict.is_none_or(|verdict| verdict.blamed_ranks != [last]) {
                break;
            }
            smallest = Some(error);
        }
        Ok(smallest)
    }

    /// Adds the model's table to the report. If no fault could be tried on it, returns why.
    fn controls(
        &self,
        only: Option<&Fault>,
        report: &mut ControlsReport,
    ) -> Result<Option<String>> {
        let clean = self.clean_trial(&self.case)?;
        if clean.verdict != Outcome::Pass {
            report.text += "controls: the clean trial failed, so no fault was tried\n";
            report.findings.extend(clean.findings);
            return Ok(None);
        }
        let config = &self.suite.checkpoint.config;
        let window = config.layers.iter().find_map(|it| it.attention()?.window);
        let window = window.filter(|it| *it <= LONGEST_WINDOW && *it < config.context_length());
        let controls =
            only.map_or_else(|| catalogue::all(window), |fault| vec![Control::only(fault)]);
        let rows =
            controls.iter().map(|control| self.row(control, &clean)).collect::<Result<Vec<_>>>()?;
        if rows.iter().all(|row| row.trials == 0) {
            return Ok(Some(rows[0].skip_reason.clone()));
        }
        let sweep = only.is_none() && !self.job.agenda.skipped.contains(&Check::Parity);
        let smallest = if sweep { self.smallest_scale()? } else { None };
        let has_experts = self.suite.checkpoint.config.moe.is_some();
        let builtin =
            if has_experts { "the built-in model with experts" } else { "the built-in model" };
        let model = self.suite.model.as_deref().unwrap_or(builtin);
        report.text += &table::render(model, self.suite.numerics.precision, &rows, smallest);
        report.findings.extend(rows.into_iter().flat_map(|row| row.misjudgements));
        Ok(None)
    }
}
