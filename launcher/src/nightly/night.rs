//! `night.json`, which records the jobs of one night and the result of each.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tpgate_base::{digest::Digest, files, text::printable};
use tpgate_evidence::{Finding, Real, Timing};
use tpgate_judge::verdict::{self, CaseVerdict, CheckpointId, Outcome, RunInfo, Verdict};
use tpgate_numerics::precision::Precision;

use super::{
    diagnose::Diagnosis,
    served,
    sweep::{self, NcclSetting},
};
use crate::serve::{JUDGED_BY, START};

pub const FILE: &str = "night.json";
pub const SCHEMA: u32 = 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// The job has not run yet. `--resume` runs these.
    #[default]
    Pending,
    Pass,
    Fail,
    /// The job was refused, so nothing was judged.
    NotRun,
}

/// One case's result.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Score {
    pub name: String,
    pub verdict: Outcome,
    pub error_over_bound: Option<Real>,
    pub timing: Timing,
    /// This and the next three are absent from nights of the first release.
    pub prompt_digest: Option<Digest>,
    pub logits_digest: Option<Digest>,
    pub text: Option<String>,
    pub checkpoint: Option<CheckpointId>,
}

/// One job and its result. It is a manifest at one world size and precision, or a server.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Entry {
    pub manifest: PathBuf,
    pub name: String,
    /// For a server, the index of its `--serve`, and that command without its secrets.
    pub serve: Option<(usize, String)>,
    pub world: usize,
    /// The precision to run in, or `None` for the manifest's own.
    pub precision: Option<Precision>,
    #[serde(default)]
    pub nccl: NcclSetting,
    /// Whether it runs the link check with large messages.
    #[serde(default)]
    pub large_messages: bool,
    /// The names of the cases to run.
    pub selected: Vec<String>,
    /// Whether the manifest is in the performance suite.
    pub tracked: bool,
    pub may_not_run: bool,
    pub state: State,
    pub why: Option<String>,
    /// The names of its run folders inside the night's folder: the first attempt, and then any
    /// reruns.
    pub runs: Vec<String>,
    /// The results of the first attempt. A rerun never turns a failure into a pass.
    pub cases: Vec<Score>,
    pub findings: Vec<Finding>,
    pub diagnosis: Option<Diagnosis>,
    /// The first finding of a server's rerun in eager mode.
    pub in_eager_mode: Option<String>,
    /// The program, libraries, drivers and settings of the first attempt's ranks.
    #[serde(default)]
    pub facts: BTreeMap<String, String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Night {
    pub schema: u32,
    pub started: String,
    pub backend: String,
    /// A digest of the program, the manifests and the flags.
    pub plan: Digest,
    pub finished: bool,
    pub verdict: Outcome,
    pub jobs: Vec<Entry>,
    /// What has changed since earlier nights.
    pub changes: Vec<String>,
}

impl Entry {
    /// A server is known by its place among the commands, since its command may change.
    fn setting(&self) -> String {
        if self.serve.is_some() {
            return self.name.clone();
        }
        let nccl = self.nccl.variables().into_iter().map(|(_, value)| value);
        let words = self.precision.map(|it| it.to_string()).into_iter().chain(nccl);
        words.fold(format!("n{}", self.world), |all, word| format!("{all} {word}"))
    }

    pub fn label(&self) -> String {
        if self.serve.is_some() {
            self.setting()
        } else {
            format!("{} {}", self.name, self.setting())
        }
    }

    /// What its reruns showed.
    fn reruns(&self) -> impl Iterator<Item = String> {
        let in_eager_mode = self.in_eager_mode.iter().map(|it| format!("in eager mode, {it}"));
        self.diagnosis.map(|it| it.to_string()).into_iter().chain(in_eager_mode)
    }

    /// Returns the name that identifies a case, with its world size and precision, from night to
    /// night.
    pub fn key(&self, case: &str) -> String {
        format!("{case} {}", self.setting())
    }

    pub fn record(&mut self, verdict: &Verdict) {
        self.state = if verdict.verdict == Outcome::Pass { State::Pass } else { State::Fail };
        self.why = verdict.findings.first().map(|cause| cause.cause().to_owned());
        self.findings.clone_from(&verdict.findings);
        let score = |case: &CaseVerdict| Score {
            name: case.name.clone(),
            verdict: case.verdict,
            error_over_bound: case.worst_ratio(),
            timing: case.timing,
            // A probe has other prompts every night.
            prompt_digest: case
                .precision
                .filter(|_| verdict.server.is_none())
                .map(|_| Digest::of_tokens(&case.prompt_token_ids)),
            logits_digest: case.logits_digest,
            text: case.logits_digest.map(|_| case.text.clone()),
            checkpoint: case.checkpoint.clone(),
        };
        self.facts = verdict.facts();
        self.world = self.world.max(if self.serve.is_some() { verdict.world_size } else { 0 });
        self.cases = verdict.cases.iter().map(score).collect();
    }

    /// The job's cases under their names in the night. `run` is the verdict of its first attempt.
    fn case_verdicts(&self, run: Option<&Verdict>) -> Vec<CaseVerdict> {
        // A case of a soak is there only if it failed.
        let soaked = self.cases.iter().map(|it| &it.name).filter(|it| !self.selected.contains(it));
        let case = |name: &String| {
            let score = self.cases.iter().find(|score| score.name == *name);
            let verdict = score.map_or(Outcome::NotRun, |score| score.verdict);
            let own = run.and_then(|run| run.cases.iter().find(|case| case.name == *name));
            let timing = score.map(|score| score.timing).unwrap_or_default();
            let own = own.cloned().unwrap_or(CaseVerdict { timing, ..CaseVerdict::default() });
            let why = self.why.as_deref().filter(|_| verdict == Outcome::NotRun).map(printable);
            CaseVerdict {
                name: self.key(name),
                verdict,
                why: own.why.clone().or(why),
                excused: own.excused && self.serve.is_some()
                    || self.state == State::NotRun && self.may_not_run,
                run_folder: run.and(self.runs.first().cloned()),
                reproduce: run
                    .filter(|_| verdict == Outcome::Fail)
                    .and_then(|run| run.reproduce.clone()),
                ..own
            }
        };
        self.selected.iter().chain(soaked).map(case).collect()
    }
}

impl Night {
    pub fn new(backend: String, plan: Digest, jobs: Vec<Entry>) -> Self {
        let started = format!("{:.6}", jiff::Timestamp::now());
        Self { schema: SCHEMA, started, backend, plan, jobs, ..Self::default() }
    }

    pub fn scores(&self) -> impl Iterator<Item = (&Entry, &Score)> {
        self.jobs.iter().flat_map(|job| job.cases.iter().map(move |score| (job, score)))
    }

    pub fn read(folder: &Path) -> Result<Self> {
        files::read_versioned(&folder.join(FILE), SCHEMA)
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        files::write_json(&folder.join(FILE), self)
    }

    /// Saves the night, and returns all its cases as one verdict for the reports.
    pub fn close(&mut self, folder: &Path, finished: bool) -> Result<Verdict> {
        let (mut cases, mut findings) = (Vec::new(), Vec::new());
        let (mut reproduce, mut notes) = (None, self.changes.clone());
        for entry in &self.jobs {
            // Someone may have deleted a run folder before the night was resumed.
            let first = entry.runs.first().filter(|_| entry.state != State::Pending);
            let file = first.map(|name| folder.join(name).join(verdict::FILE));
            let run =
                file.and_then(|it| files::read_versioned::<Verdict>(&it, verdict::SCHEMA).ok());
            cases.extend(entry.case_verdicts(run.as_ref()));
            notes.extend(
                run.iter().flat_map(|run| &run.notes).map(|it| format!("{}: {it}", entry.label())),
            );
            reproduce = reproduce.or(run.and_then(|run| run.reproduce));
            let rerun = entry.reruns().map(|it| format!("\non a rerun: {it}"));
            let swept = sweep::follows(entry, &self.jobs).map(|it| format!("\nin the sweep: {it}"));
            let folders = format!("\nrun folder: {}", entry.runs.join(", "));
            let follow_up: String = rerun.chain(swept).chain([folders]).collect();
            findings.extend(entry.findings.iter().map(|finding| Finding {
                case: finding.case.as_ref().map(|case| entry.key(case)),
                message: format!("{}{follow_up}", finding.message),
                ..finding.clone()
            }));
        }
        let run = RunInfo {
            world_size: self.jobs.iter().map(|entry| entry.world).max().unwrap_or(0),
            backend: self.backend.clone(),
            collective: "(see each run)".into(),
            ranks: Vec::new(),
        };
        let mut all = Verdict::combine(run, cases, findings);
        (all.notes, all.reproduce) = (notes, reproduce);
        all.comparison = served::side_by_side(&self.jobs);
        (self.finished, self.verdict) = (finished, all.verdict);
        self.save(folder).map(|()| all)
    }

    pub fn table(&self, folder: &Path) -> String {
        let mut lines = vec![format!("\nnight on {}", self.backend)];
        for entry in &self.jobs {
            let state = match entry.state {
                State::Pass => "PASS",
                State::Fail if entry.diagnosis == Some(Diagnosis::Flaky) => "FLAKY",
                State::Fail => "FAIL",
                State::NotRun if entry.may_not_run => "EXCUSED",
                State::NotRun | State::Pending => "NOT RUN",
            };
            let judges = entry.facts.get(JUDGED_BY).filter(|_| entry.state == State::Pass);
            let parts = entry
                .why
                .iter()
                .cloned()
                .chain(entry.reruns())
                .chain(judges.map(|it| format!("judged by {it}")));
            let why = Vec::from_iter(parts.chain(sweep::follows(entry, &self.jobs))).join("; ");
            let line = printable(&format!("{state:7} {}  {why}", entry.label()));
            lines.push(line.trim_end().to_owned());
            // No command has printed this finding, which has the end of the server's log.
            let died = entry
                .findings
                .first()
                .filter(|it| entry.serve.is_some() && it.case.as_deref() == Some(START));
            lines.extend(
                died.iter()
                    .flat_map(|it| it.message.lines().skip(1))
                    .map(|it| format!("        {}", printable(it))),
            );
        }
        lines.extend(self.changes.iter().map(|change| printable(change)));
        lines.extend((!self.finished).then(|| {
            "the night is unfinished; the same command with --resume goes on with it".to_owned()
        }));
        let verdict = if self.verdict == Outcome::Pass { "PASS" } else { "FAIL" };
        lines.push(format!("{verdict}: reports are in {}", printable(&folder.to_string_lossy())));
        lines.join("\n")
    }
}
