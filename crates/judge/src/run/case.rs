//! Judges one case. It runs the checks in order, and decides which finding is the cause.

use strum::VariantArray;
use tpgate_base::{
    digest::Digest,
    ids::{Rank, Site},
    text::printable,
    vote::{Dissent, Vote},
};
use tpgate_evidence::{
    CaseRecord, Check, Finding, FindingKind, ModelRecord, Output, PlannedCase, Setup, Window,
    rank_log::{CaseLog, RankLog, RunLog},
    statistic::Threshold,
};
use tpgate_numerics::precision::Precision;

use super::{
    chunks, collective, experts, output, parity, prompt,
    roll_call::{self, RollCall},
    weights,
};
use crate::verdict::{
    CaseBuilder, CaseVerdict, CheckResult, CheckpointId, Examined, VerdictBuilder,
};

const NVLS_NOTE: &str = "each repeat was checked, but they were not compared with each other, because \
    NCCL was allowed to use NVLS, which does not always sum in the same order";

/// All the evidence on one case.
pub struct CaseEvidence<'a> {
    pub roll_call: &'a RollCall<'a>,
    pub planned: &'a PlannedCase,
    /// The log of each rank that began the case, with its records of that case, in rank order.
    pub case_logs: Vec<(&'a RankLog<'a>, &'a CaseLog<'a>)>,
    /// The case as recorded by the first of the ranks that have the most common prompt.
    pub record: &'a CaseRecord,
    /// The model of that same rank, and its setup.
    pub model: &'a ModelRecord,
    pub setup: &'a Setup,
}

impl<'a> CaseEvidence<'a> {
    fn open(roll_call: &'a RollCall<'a>, planned: &'a PlannedCase) -> Option<Self> {
        let case_log = |log: &&'a RankLog<'a>| Some((*log, log.cases.get(planned.name.as_str())?));
        let case_logs: Vec<_> = roll_call.present.iter().filter_map(case_log).collect();
        let prompts =
            Vote::of(case_logs.iter().map(|(log, case_log)| (log.rank, &case_log.record.prompt)));
        let majority = roll_call.find(prompts.groups.first()?.1[0])?;
        let record = majority.cases.get(planned.name.as_str())?.record;
        let model = majority.model(planned.suite)?.record;
        Some(Self { roll_call, planned, case_logs, record, model, setup: &model.setup })
    }

    pub fn threshold(&self) -> Threshold {
        self.setup.threshold(self.record, self.roll_call.world)
    }

    /// The reason to report, if the user turned this check off.
    pub fn skips(&self, check: Check) -> Option<String> {
        let skipped = self.roll_call.agenda.is_some_and(|agenda| agenda.skipped.contains(&check));
        skipped.then(|| "turned off by --skip".to_owned())
    }

    /// Evidence that every rank has to give for this case. `given` says whether a rank did.
    pub fn on_each_rank(
        &self,
        what: &'static str,
        given: impl Fn(&RankLog, &CaseLog) -> bool,
    ) -> Examined {
        let ranks = self.case_logs.iter().filter(|(log, case_log)| given(log, case_log));
        Examined::by_rank(what, self.roll_call.world, ranks.map(|(log, _)| log.rank))
    }

    /// The case as each rank recorded it.
    pub fn records(&self) -> impl Iterator<Item = (Rank, &'a CaseRecord)> {
        self.case_logs.iter().map(|(log, case_log)| (log.rank, case_log.record))
    }

    /// The numbers of the runs that any rank began.
    pub fn runs(&self) -> std::ops::Range<usize> {
        0..self.case_logs.iter().map(|(_, case_log)| case_log.runs.len()).max().unwrap_or(0)
    }

    pub fn run(&self, run: usize) -> impl Iterator<Item = (Rank, &'a RunLog<'a>)> + Clone {
        self.case_logs
            .iter()
            .filter_map(move |(log, case_log)| Some((log.rank, case_log.runs.get(run)?)))
    }

    pub fn outputs(&self, run: usize) -> Vec<(Rank, &'a Output)> {
        self.run(run).filter_map(|(rank, run_log)| Some((rank, run_log.output?))).collect()
    }

    /// Every rank's windows, each with its run.
    pub fn windows(&self) -> impl Iterator<Item = (usize, &'a Window)> {
        self.runs().flat_map(|run| {
            self.run(run).flat_map(|(_, log)| &log.windows).map(move |it| (run, *it))
        })
    }

    pub fn blame(&self, kind: FindingKind, ranks: &[Rank], what: &str) -> Option<Finding> {
        self.roll_call.finding(kind, ranks, what)
    }

    /// Blames the ranks that lost a vote, and says so if it was tied.
    pub fn outvoted<T>(&self, kind: FindingKind, vote: &Dissent<T>, what: &str) -> Option<Finding> {
        self.blame(kind, &vote.blamed, &format!("{what}{}", vote.tie_note()))
    }

    /// Describes a site and a position, as in "layer 14 mlp, chunk 0, token 7".
    pub fn describe_position(&self, site: Site, position: usize) -> String {
        match self.record.schedule().chunk_of(position) {
            Some(chunk) => format!("{site}, chunk {chunk}, token {position}"),
            None => format!("{site}, token {position} (decoding)"),
        }
    }

    /// Sets the finding's site, chunk and token.
    pub fn locate(&self, finding: Finding, site: Site, position: usize) -> Finding {
        let chunk = self.record.schedule().chunk_of(position);
        Finding { chunk, token_index: Some(position), ..finding.at(site) }
    }

    /// A key that sorts measurements in the order in which their values were computed.
    pub fn order(&self, run: usize, position: usize, site: Site) -> ExecutionOrder {
        (run, self.record.schedule().step(position).start, site)
    }
}

/// The run, the first position of the forward pass, and the site.
pub type ExecutionOrder = (usize, usize, Site);

/// The steps of one site, in the order in which they run. Most sites have only two of them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    Routing,
    Dispatch,
    Partial,
    Return,
    Combine,
    AllReduce,
}

/// A wrong value, and when it was computed.
pub struct Fault {
    pub order: ExecutionOrder,
    pub step: Step,
    pub finding: Finding,
}

/// A judged case that is not in the verdict yet, because an incident may have to be listed first.
pub struct JudgedCase {
    pub builder: CaseBuilder,
    /// Whether the ranks got to its end.
    pub finished: bool,
    /// Why the case did not run, and whether its model family allows that.
    not_run: Option<(String, bool)>,
}

/// The case's notes and missing ranks go into `verdict` at once.
pub fn judge(
    roll_call: &RollCall,
    planned: &PlannedCase,
    verdict: &mut VerdictBuilder,
) -> JudgedCase {
    let builder = CaseBuilder::new(&planned.name, Check::VARIANTS);
    let mut judged = JudgedCase { builder, finished: true, not_run: None };
    if let Some(why) = &planned.cannot_run {
        let excuse = planned.excuse.as_ref().map(|excuse| format!(" (allowed: {excuse})"));
        let why = format!("{why}{}", excuse.unwrap_or_default());
        return JudgedCase { not_run: Some((why, planned.excuse.is_some())), ..judged };
    }
    if let Some((finding, missing)) =
        roll_call.check_world_size(planned.expected_world, "`tensor_parallel_size`")
    {
        judged.builder.finding(finding);
        verdict.missing_ranks(missing);
    }
    match CaseEvidence::open(roll_call, planned) {
        Some(evidence) => {
            judged.run_checks(&evidence);
            describe(&evidence, &mut judged.builder.details);
            verdict.notes(notes(&evidence));
        }
        // An error outside the cases, as in the link check, stops all ranks but is the fault of one.
        None if roll_call.cut_short
            || !roll_call.findings.is_empty()
            || roll_call.present.iter().any(|log| !log.errors.is_empty()) =>
        {
            judged.finished = false;
            judged.not_run = Some(("the run ended before it".to_owned(), false));
        }
        None => {
            let everyone = Rank::all(roll_call.world);
            let message = "no rank reported on this case".to_owned();
            judged.builder.finding(Finding::new(FindingKind::MissingEvidence, everyone, message));
        }
    }
    judged
}

impl JudgedCase {
    pub fn add_to(self, verdict: &mut VerdictBuilder) {
        match self.not_run {
            Some((why, excused)) => verdict.case_not_run(self.builder, &why, excused),
            None => verdict.case(self.builder),
        }
    }

    fn run_checks(&mut self, evidence: &CaseEvidence) {
        let roll_call = evidence.roll_call;
        self.finished = evidence.case_logs.len() == roll_call.world
            && evidence.case_logs.iter().all(|(_, case_log)| case_log.ended);
        self.builder.interrupted = roll_call.cut_short && !self.finished;
        let prompt = prompt::check(evidence);
        let output = match prompt.failed() {
            true => CheckResult::not_run("the prompt check failed, so the answer proves nothing"),
            false => output::check(evidence),
        };
        let errors = evidence.case_logs.iter().flat_map(|(log, case_log)| {
            let loading =
                log.model(evidence.planned.suite).into_iter().flat_map(|model| &model.errors);
            loading.chain(&case_log.errors).map(|error| (log.rank, *error))
        });
        // Once one value is wrong, others go wrong because of it, so only the first is reported.
        let faults = [parity::first_mismatch(evidence), collective::first_bad_sum(evidence)];
        let faults = faults.into_iter().flatten().chain(experts::faults(evidence));
        let first = faults.min_by_key(|fault| (fault.order, fault.step)).map(|fault| fault.finding);
        let mismatch = first.clone().filter(|finding| finding.check == Check::Parity);
        let journals = Examined::records("journal", evidence.case_logs.len());
        let case = &mut self.builder;
        case.check(Check::RollCall, roll_call::check(evidence));
        case.check(Check::Prompt, prompt);
        case.check(Check::Chunks, chunks::check(evidence));
        case.check(Check::Weights, weights::check(evidence));
        case.check(Check::Parity, parity::check(evidence, mismatch));
        case.check(Check::Collective, collective::check(evidence, first));
        case.check(Check::Runtime, CheckResult::ran(journals, super::runtime(roll_call, errors)));
        case.check(Check::Output, output);
    }
}

/// Fills in what the case computed, and on which weights.
fn describe(evidence: &CaseEvidence, case: &mut CaseVerdict) {
    case.precision = Some(evidence.setup.numerics.precision);
    case.prompt_token_ids.clone_from(&evidence.record.prompt);
    parity::summarize(evidence, case);
    if let Some((_, output)) = evidence.outputs(0).first() {
        (case.token_ids, case.text) = (output.tokens(), output.text.clone());
        (case.logits_digest, case.timing) = (Some(output.logits_digest), output.timing);
    }
    let model = evidence.case_logs[0].0.model(evidence.planned.suite);
    case.checkpoint = model.map(|model| CheckpointId {
        revision: model.record.revision.clone(),
        digest: model.weights.map(|weights| {
            weights.files.values().fold(Digest::default(), |all, (_, one)| all.then(one.0))
        }),
    });
    case.builtin_model = model.is_some_and(|model| model.record.model.is_none());
}

fn notes(evidence: &CaseEvidence) -> Vec<String> {
    let (setup, outputs, mut notes) = (evidence.setup, evidence.outputs(0), Vec::new());
    if let Some((_, output)) = outputs.first() {
        notes.extend(output::unchecked(evidence, output));
        if setup.sum_order_varies && evidence.record.settings.runs > 1 {
            notes.push(NVLS_NOTE.to_owned());
        }
    }
    if setup.reduce_precision != Precision::Fp32 {
        notes.push(format!("the blocks' partials were summed in {}", setup.reduce_precision));
    }
    let model = evidence.case_logs[0].0.model(evidence.planned.suite);
    notes.extend(model.iter().flat_map(|model| &model.record.notes).map(|note| printable(note)));

    let mut busy: Vec<f64> = outputs.iter().map(|(_, output)| output.busy_ms).collect();
    busy.sort_by(f64::total_cmp);
    let typical = busy.get(busy.len().saturating_sub(1) / 2).copied().unwrap_or_default();
    let slow = outputs.iter().filter(|(_, output)| output.busy_ms > 2.0 * typical + 500.0);
    let slow: Vec<Rank> = slow.map(|(rank, _)| *rank).collect();
    if let Some(worst) = busy.last().filter(|_| !slow.is_empty()) {
        let (who, case) = (evidence.roll_call.name(&slow), printable(&evidence.planned.name));
        notes.push(format!(
            "{who} is a straggler in {case}: busy for up to {worst:.0} ms, where {typical:.0} ms \
             is usual"
        ));
    }
    notes
}
