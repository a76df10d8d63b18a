//! The soak of `--duration`: one seeded case after another, until the time is up or one fails.

use std::cell::Cell;

use tpgate_base::{digest::Digest, ids::TokenId};
use tpgate_collector::CollectorClient;
use tpgate_evidence::{CaseRecord, Event, PlannedCase, Settings, Sink};
use tpgate_numerics::seeded::SplitMix64;

use crate::{job::Job, suite::Suite};

/// The longest prompt is that of the manifest's cases, within these limits and the cache's.
const LONGEST_PROMPT: (usize, usize) = (256, 4096);
const MAX_NEW_TOKENS: usize = 16;
/// A prompt has at most this many chunks, so that no case takes long.
const MAX_CHUNKS: usize = 32;

pub struct Soak<'a> {
    job: &'a Job<'a>,
    client: &'a CollectorClient,
    /// The number of the next case. It is `None` once the run has failed.
    next: Cell<Option<usize>>,
}

/// A number from `least` to `most`, which is as likely to be below 10 as from 10 to 100.
fn log_uniform(random: &mut SplitMix64, least: usize, most: usize) -> usize {
    let factor = ((most + 1) as f64 / least as f64).powf(random.unit().into());
    ((least as f64 * factor) as usize).clamp(least, most)
}

/// A case follows from its number, the model and the `seed` of the manifest's first case. A model's
/// first case is its largest, so the memory that the soak needs is taken at once.
fn case(suite: &Suite, name: String, number: usize, is_largest: bool) -> CaseRecord {
    let (config, own) = (&suite.checkpoint.config, &suite.cases[0].settings);
    let mut random = SplitMix64(Digest(own.seed).then(number as u64).0);
    let most = |size: fn(&CaseRecord) -> usize| suite.cases.iter().map(size).max().unwrap_or(1);
    let limit = config.context_limit.map_or(usize::MAX, |(rows, _)| rows);
    let rows = most(|case| case.settings.kv_rows).min(limit);
    let mut draw =
        |least, most| if is_largest { most } else { log_uniform(&mut random, least, most) };
    let new = if own.max_new_tokens == 0 { 0 } else { draw(1, MAX_NEW_TOKENS.min(rows)) };
    let longest = most(|case| case.prompt.len()).clamp(LONGEST_PROMPT.0, LONGEST_PROMPT.1);
    let tokens = draw(1, longest.min(rows - new.saturating_sub(1)));
    let settings = Settings {
        chunk: draw(tokens.div_ceil(MAX_CHUNKS), tokens),
        kv_rows: tokens + new.saturating_sub(1),
        max_new_tokens: new,
        sampling: None,
        repetition_penalty: 1.0,
        runs: 1,
        eos: Vec::new(),
        ..own.clone()
    };
    let token = |_| TokenId((random.bits() % config.vocab_size as u64) as u32);
    CaseRecord { name, prompt: (0..tokens).map(token).collect(), settings, ..CaseRecord::default() }
}

impl<'a> Soak<'a> {
    pub fn new(job: &'a Job<'a>, client: &'a CollectorClient) -> Self {
        Self { job, client, next: Cell::new(Some(1)) }
    }

    /// Soaks one model for its share of the time. `run` runs and records a case.
    pub fn run(&self, suite: &Suite, sink: &dyn Sink, run: impl Fn(&CaseRecord)) {
        let (job, suites) = (self.job, &self.job.prepared.suites);
        let Some(seconds) = job.agenda.soak_seconds else { return };
        let done = suites.iter().filter(|other| other.index <= suite.index).count();
        let (until, mut is_first) = (seconds * (done as f64 / suites.len() as f64), true);
        while let Some(number) = self.next.get() {
            let name = format!("soak-{number}");
            self.next.set(Some(number + 1));
            if job.agenda.cases.iter().any(|case| case.name == name) {
                continue;
            }
            let judged = self.client.soak_case(is_first, || {
                let planned = PlannedCase { name, suite: suite.index, ..PlannedCase::default() };
                let (case, before) = (
                    case(suite, planned.name.clone(), number, is_first),
                    job.collective_bytes.get(),
                );
                sink.record(Event::SoakCase(planned));
                run(&case);
                job.collective_bytes.get() - before
            });
            match judged {
                None => self.next.set(None),
                Some(seconds) if seconds >= until => return,
                Some(_) => is_first = false,
            }
        }
    }
}
