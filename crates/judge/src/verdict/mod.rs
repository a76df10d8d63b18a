//! The verdict, as it is stored in `verdict.json`. Every report is rendered from it.

mod builder;
mod check;
pub mod fleet;
#[cfg(test)]
mod tests;
mod unreached;

use std::collections::{BTreeMap, BTreeSet, HashMap};

pub(crate) use builder::{CaseBuilder, VerdictBuilder};
pub use builder::{RunInfo, UsersText};
pub(crate) use check::{CheckResult, Examined};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tpgate_base::{
    digest::Digest,
    ids::{Rank, Site, TokenId},
    text::{self, printable},
};
use tpgate_evidence::{Check, DeviceId, Finding, Hello, Probe, Real, Soak, Timing};
use tpgate_numerics::precision::Precision;
pub use unreached::Unreached;

pub const FILE: &str = "verdict.json";
pub const SCHEMA: u32 = 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Pass,
    #[default]
    Fail,
    /// Only a case can have this, and it is never a pass.
    NotRun,
}

/// What the gate found in one run.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[expect(
    clippy::manual_non_exhaustive,
    reason = "the other modules of this crate must be kept out too"
)]
pub struct Verdict {
    pub schema: u32,
    pub verdict: Outcome,
    pub world_size: usize,
    pub backend: String,
    /// The library that actually performed the all-reduces.
    pub collective: String,
    pub missing_ranks: Vec<Rank>,
    /// The ranks that the first finding names.
    pub blamed_ranks: Vec<Rank>,
    /// Everything that was found wrong. The first finding is taken to be the root cause.
    pub findings: Vec<Finding>,
    pub cases: Vec<CaseVerdict>,
    /// For a recording of another engine, how much of its traffic was judged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub coverage: Option<Coverage>,
    /// The server that a probe judged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub server: Option<Server>,
    /// Information that does not affect the verdict.
    pub notes: Vec<String>,
    /// The experts that were not tested, because no token went to them.
    #[serde(default)]
    pub unreached_experts: Vec<Unreached>,
    /// What `--duration` checked beyond the cases.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub soak: Option<Soak>,
    /// It is there only in the verdict of `tpgate-launch fleet`.
    #[serde(flatten)]
    pub fleet: Option<fleet::Fleet>,
    /// For the page of a night: each case's results in the latest nights.
    #[serde(skip)]
    pub trends: Vec<Trend>,
    /// For the reports of a night with several servers.
    #[serde(skip)]
    pub comparison: Option<Comparison>,
    pub ranks: Vec<RankInfo>,
    /// The `--inject` argument of the run. It is added after judging, so the judge never sees it.
    pub injected: Option<String>,
    /// A shell command that replays the failure, or runs the job again.
    pub reproduce: Option<String>,
    /// Whether it holds the text of an engine's users, so that its files are for their owner alone.
    #[serde(skip)]
    pub is_private: bool,
    /// This field is private so that other modules cannot write a verdict as a literal.
    #[serde(skip)]
    _built: (),
}

/// A table with a column for each of some servers.
#[derive(Clone, Debug)]
pub struct Comparison {
    pub names: Vec<String>,
    pub rows: Vec<(String, Vec<String>)>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Server {
    pub url: String,
    /// Its own name for the model.
    pub model: String,
    /// What it offered to judge it by, in words.
    pub offered: String,
    /// Its version, its template and, if it was started by tpgate, its command and its host's settings.
    #[serde(default)]
    pub facts: BTreeMap<String, String>,
}

impl std::fmt::Display for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if self.url.is_empty() {
            return f.write_str("the server was not probed");
        }
        write!(f, "{} serves {}, and offered {}", self.url, self.model, self.offered)
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Coverage {
    /// The requests that the engine served.
    pub requests: usize,
    /// Those that passed or failed. One that was recorded only in part counts only if it failed.
    pub audited: usize,
}

impl std::fmt::Display for Coverage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} of {} requests were judged", self.audited, self.requests)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct CaseVerdict {
    pub name: String,
    pub verdict: Outcome,
    /// Why a case is `not_run`.
    pub why: Option<String>,
    /// Whether it may go without running: its model family allows that, or it is a request that
    /// was recorded only in part.
    pub excused: bool,
    pub precision: Option<Precision>,
    /// When a recorded request reached the engine's workers, in seconds since 1970.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub arrived: Option<f64>,
    /// How many tokens the prompt and the answer have.
    #[serde(default)]
    pub prompt_tokens: usize,
    #[serde(default)]
    pub new_tokens: usize,
    /// For a recorded request, the ids and the text are empty without `--show-text`.
    pub prompt_token_ids: Vec<TokenId>,
    pub token_ids: Vec<TokenId>,
    pub text: String,
    pub logits_digest: Option<Digest>,
    pub timing: Timing,
    pub checks_run: Vec<Check>,
    pub checks_not_run: Vec<NotRun>,
    /// The parity error divided by its bound, for each site in execution order. A value above 1
    /// fails.
    pub error_over_bound: Vec<SiteErrors>,
    /// The smallest factor on any one rank's partial, at any one block, that would have failed the
    /// case. It is 0.01 for 1%, and 0 if one wrong bit would have. It is absent unless the case has
    /// passed `parity`, and is long enough to tell.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub smallest_fault: Option<f32>,
    pub checkpoint: Option<CheckpointId>,
    /// In a verdict that covers many runs, the case's own run folder, relative to this verdict's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run_folder: Option<String>,
    /// In such a verdict, the command that reproduces the case's failure.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reproduce: Option<String>,
    /// Whether the case ran on the built-in model, whose seeded weights give meaningless text.
    #[serde(skip)]
    pub builtin_model: bool,
    /// For the page's plots, the readings of an audit or a probe that came nearest to their bounds.
    #[serde(skip)]
    pub errors: Vec<PlottedError>,
}

/// An error over some positions of a request.
#[derive(Clone, Copy, Debug)]
pub struct PlottedError {
    pub positions: [usize; 2],
    /// When the request began, in seconds since 1970.
    pub time: Option<f64>,
    pub over_bound: Real,
}

/// The weights that a case ran on.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct CheckpointId {
    /// The hub's commit.
    pub revision: Option<String>,
    /// A digest of all tensors' digests, unless the `weights` check was skipped.
    pub digest: Option<Digest>,
}

#[derive(Clone, Debug)]
pub struct Trend {
    pub case: String,
    /// The oldest comes first.
    pub nights: Vec<TrendPoint>,
}

#[derive(Clone, Debug)]
pub struct TrendPoint {
    pub started: String,
    pub verdict: Outcome,
    pub error_over_bound: Option<Real>,
    pub milliseconds: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct NotRun {
    pub check: Check,
    pub why: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SiteErrors {
    #[serde(flatten)]
    pub site: Site,
    /// One value for each rank, or null where nothing was measured.
    pub ranks: Vec<Option<Real>>,
}

/// Where a rank ran.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct RankInfo {
    pub rank: Rank,
    pub host: String,
    #[schemars(with = "String")]
    pub device: DeviceId,
    /// Library versions and settings.
    pub facts: BTreeMap<String, String>,
    pub link: Vec<Probe>,
    /// Its time in the cases' prefill and decode, without its waits for other ranks.
    #[serde(default)]
    pub busy_ms: f64,
}

impl Verdict {
    /// Combines cases that were judged earlier into one verdict, as the nightly report does.
    pub fn combine(run: RunInfo, cases: Vec<CaseVerdict>, findings: Vec<Finding>) -> Self {
        Self { cases, findings, ..Self::empty(run) }.conclude()
    }

    /// Adds findings that were made after the cases were judged. They can only make it fail.
    pub fn with_findings(mut self, findings: &[Finding]) -> Self {
        self.findings.extend_from_slice(findings);
        self.conclude()
    }

    /// The findings that have the same check, site and ranks, in the order of each group's first.
    pub fn findings_by_cause(&self) -> Vec<Vec<&Finding>> {
        let (mut groups, mut known) = (Vec::<Vec<_>>::new(), HashMap::new());
        for it in &self.findings {
            // Without a place, only the words tell causes apart. Their numbers differ between cases.
            let has_place = it.layer.is_some() || it.op.is_some();
            let words =
                String::from_iter(it.cause().chars().filter(|it| !has_place && !it.is_numeric()));
            let at = *known
                .entry((it.check as usize, it.layer, it.op, it.replica, &it.ranks, words))
                .or_insert(groups.len());
            groups.resize_with(groups.len().max(at + 1), Vec::new);
            groups[at].push(it);
        }
        groups
    }

    /// The values that the server or the ranks have for each fact, such as a library's version.
    pub fn facts(&self) -> BTreeMap<String, String> {
        let mut values = BTreeMap::<&str, BTreeSet<String>>::new();
        for info in &self.ranks {
            let place = [("hosts", info.host.clone()), ("devices", info.device.to_string())];
            let own = info.facts.iter().map(|(name, value)| (name.as_str(), value.clone()));
            for (name, value) in own.chain(place) {
                values.entry(name).or_default().insert(value);
            }
        }
        let joined =
            values.into_iter().map(|(name, all)| (name.to_owned(), Vec::from_iter(all).join(", ")));
        self.server.iter().flat_map(|it| it.facts.clone()).chain(joined).collect()
    }

    fn empty(run: RunInfo) -> Self {
        let RunInfo { world_size, backend, collective, ranks } = run;
        Self { schema: SCHEMA, world_size, backend, collective, ranks, ..Self::default() }
    }

    /// Works out the verdict and the blame from the findings and the cases.
    fn conclude(mut self) -> Self {
        let passed = |case: &CaseVerdict| case.verdict == Outcome::Pass;
        let excused = |case: &CaseVerdict| case.verdict == Outcome::NotRun && case.excused;
        let clean = self.findings.is_empty()
            && self.missing_ranks.is_empty()
            && self.cases.iter().any(passed)
            && self.cases.iter().all(|case| passed(case) || excused(case));
        self.verdict = if clean { Outcome::Pass } else { Outcome::Fail };
        self.blamed_ranks =
            self.findings.first().map(|first| first.ranks.clone()).unwrap_or_default();
        self
    }
}

impl RankInfo {
    pub(crate) fn of(hello: &Hello) -> Self {
        let Hello { rank, host, device, facts, .. } = hello.clone();
        Self { rank, host, device, facts, link: Vec::new(), busy_ms: 0.0 }
    }

    /// Gives "rank 2 (node07, cpu)" or "each of ranks 0 and 1", so that a verb in the singular can
    /// follow. `known` must be in rank order.
    pub(crate) fn describe(known: &[RankInfo], ranks: &[Rank]) -> String {
        let [rank] = ranks else {
            let each = if ranks.is_empty() { "" } else { "each of " };
            return format!("{each}{}", text::ranks(ranks));
        };
        match known.binary_search_by_key(rank, |info| info.rank).map(|at| &known[at]) {
            Ok(info) => printable(&format!("rank {rank} ({}, {})", info.host, info.device)),
            Err(_) => text::ranks(ranks),
        }
    }
}

impl CaseVerdict {
    /// How many tokens the prompt and the answer have. An older verdict has only their ids.
    pub fn lengths(&self) -> [usize; 2] {
        let prompt = self.prompt_tokens.max(self.prompt_token_ids.len());
        [prompt, self.new_tokens.max(self.token_ids.len())]
    }

    /// Only tpgate's own ranks are timed.
    pub fn is_timed(&self) -> bool {
        self.timing.prefill_ms + self.timing.decode_ms > 0.0
    }

    pub fn worst_ratio(&self) -> Option<Real> {
        let ranks = self.error_over_bound.iter().flat_map(|errors| &errors.ranks);
        ranks.flatten().copied().reduce(Real::worse)
    }
}
