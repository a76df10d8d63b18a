//! One case: the checks in their order, and which of their findings is the cause.

use strum::VariantArray;
use tpgate_base::{
    ids::{Rank, Site},
    text::printable,
    vote::Vote,
};
use tpgate_evidence::{
    CaseRecord, Check, Finding, FindingKind, Planned, Setup,
    rank_log::{CaseLog, RankLog, RunLog},
};

use super::{
    chunks, collective, output, parity, prompt,
    roll_call::{self, Roll},
    weights,
};
use crate::verdict::{CaseBuilder, CheckResult, Examined, VerdictBuilder};

/// All the evidence on one case.
pub struct CaseEvidence<'a> {
    pub roll: &'a Roll<'a>,
    pub planned: &'a Planned,
    /// The ranks that opened the case, in order.
    pub files: Vec<(&'a RankLog<'a>, &'a CaseLog<'a>)>,
    /// The case and the model as most ranks have them.
    pub record: &'a CaseRecord,
    pub setup: &'a Setup,
}

impl<'a> CaseEvidence<'a> {
    fn open(roll: &'a Roll<'a>, planned: &'a Planned) -> Option<Self> {
        let file = |own: &&'a RankLog<'a>| Some((*own, own.cases.get(planned.name.as_str())?));
        let files: Vec<_> = roll.present.iter().filter_map(file).collect();
        let prompts = Vote::of(files.iter().map(|(own, file)| (own.rank, &file.record.prompt)));
        let usual = roll.find(prompts.groups.first()?.1[0])?;
        let record = usual.cases.get(planned.name.as_str())?.record;
        let setup = &usual.model(planned.suite)?.record.setup;
        Some(Self { roll, planned, files, record, setup })
    }

    /// The reason to report, if the user turned this check off.
    pub fn skips(&self, check: Check) -> Option<String> {
        let skipped = self.roll.agenda.is_some_and(|agenda| agenda.skipped.contains(&check));
        skipped.then(|| "turned off by --skip".to_owned())
    }

    /// Evidence that every rank has to give for this case. `given` says whether a rank did.
    pub fn on_each_rank(
        &self,
        what: &'static str,
        given: impl Fn(&RankLog, &CaseLog) -> bool,
    ) -> Examined {
        let ranks = self.files.iter().filter(|(own, file)| given(own, file));
        Examined::by_rank(what, self.roll.world, ranks.map(|(own, _)| own.rank))
    }

    /// The numbers of the runs that any rank began.
    pub fn runs(&self) -> std::ops::Range<usize> {
        0..self.files.iter().map(|(_, file)| file.runs.len()).max().unwrap_or(0)
    }

    pub fn run(&self, run: usize) -> impl Iterator<Item = (Rank, &'a RunLog<'a>)> + Clone {
        self.files.iter().filter_map(move |(own, file)| Some((own.rank, file.runs.get(run)?)))
    }

    /// A finding that says `what` of the ranks, if there are any.
    pub fn blame(&self, kind: FindingKind, ranks: &[Rank], what: &str) -> Option<Finding> {
        let message = || format!("{} {what}", self.roll.name(ranks));
        (!ranks.is_empty()).then(|| Finding::new(kind, ranks.iter().copied(), message()))
    }

    /// "layer 14 mlp, chunk 0, token 7".
    pub fn place(&self, site: Site, position: usize) -> String {
        match self.record.schedule().chunk_of(position) {
            Some(chunk) => format!("{site}, chunk {chunk}, token {position}"),
            None => format!("{site}, token {position} (decoding)"),
        }
    }

    pub fn pin(&self, finding: Finding, site: Site, position: usize) -> Finding {
        let chunk = self.record.schedule().chunk_of(position);
        Finding { chunk, token_index: Some(position), ..finding.at(site) }
    }

    /// Orders measurements as they happened: by run, launch and site.
    pub fn moment(&self, run: usize, position: usize, site: Site) -> Moment {
        (run, self.record.schedule().step(position).start, site)
    }
}

pub type Moment = (usize, usize, Site);

/// A case that is judged, and waits until any incident before it is in the verdict.
pub struct JudgedCase {
    pub builder: CaseBuilder,
    /// Whether the ranks got to its end.
    pub finished: bool,
    /// Why it did not run, and whether its family allows that.
    not_run: Option<(String, bool)>,
    missing: Vec<Rank>,
    notes: Vec<String>,
}

pub fn judge(roll: &Roll, planned: &Planned) -> JudgedCase {
    let mut judged = JudgedCase {
        builder: CaseBuilder::new(&planned.name, Check::VARIANTS),
        finished: true,
        not_run: None,
        missing: Vec::new(),
        notes: Vec::new(),
    };
    if let Some(why) = &planned.cannot_run {
        let excuse = planned.excuse.as_ref().map(|excuse| format!(" (allowed: {excuse})"));
        let why = format!("{why}{}", excuse.unwrap_or_default());
        return JudgedCase { not_run: Some((why, planned.excuse.is_some())), ..judged };
    }
    if let Some((finding, missing)) = roll.size(planned.expected_world, "`tensor_parallel_size`") {
        judged.builder.finding(finding);
        judged.missing = missing;
    }
    match CaseEvidence::open(roll, planned) {
        Some(evidence) => {
            judged.run_checks(&evidence);
            judged.describe(&evidence);
        }
        None if roll.cut_short || !roll.findings.is_empty() => {
            judged.finished = false;
            judged.not_run = Some(("the run ended before it".to_owned(), false));
        }
        None => {
            let (everyone, message) = (Rank::all(roll.world), "no rank reported on this case");
            judged.builder.finding(Finding::new(
                FindingKind::MissingEvidence,
                everyone,
                message.into(),
            ));
        }
    }
    judged
}

impl JudgedCase {
    pub fn add_to(self, verdict: &mut VerdictBuilder) {
        verdict.missing_ranks(self.missing);
        verdict.notes(self.notes);
        match self.not_run {
            Some((why, excused)) => verdict.case_not_run(self.builder, &why, excused),
            None => verdict.case(self.builder),
        }
    }

    fn run_checks(&mut self, evidence: &CaseEvidence) {
        let roll = evidence.roll;
        self.finished =
            evidence.files.len() == roll.world && evidence.files.iter().all(|(_, file)| file.ended);
        self.builder.interrupted = roll.cut_short && !self.finished;
        let prompt = prompt::check(evidence);
        let output = match prompt.failed() {
            true => CheckResult::not_run("the prompt check failed, so the answer proves nothing"),
            false => output::check(evidence),
        };
        let errors = evidence.files.iter().flat_map(|(own, file)| {
            let loading =
                own.model(evidence.planned.suite).into_iter().flat_map(|model| &model.errors);
            loading.chain(&file.errors).map(|error| (own.rank, *error))
        });
        // Once one value is wrong, others go wrong because of it, so only the first is reported.
        let (mismatch, bad_sum) =
            (parity::first_mismatch(evidence), collective::first_bad_sum(evidence));
        let sum_first = bad_sum
            .as_ref()
            .is_some_and(|sum| mismatch.as_ref().is_none_or(|mismatch| sum.0 < mismatch.moment));
        let (mismatch, bad_sum) = if sum_first { (None, bad_sum) } else { (mismatch, None) };
        let journals = Examined::records("journal", evidence.files.len());
        let results = [
            (Check::RollCall, roll_call::check(evidence)),
            (Check::Prompt, prompt),
            (Check::Chunks, chunks::check(evidence)),
            (Check::Weights, weights::check(evidence)),
            (Check::Parity, parity::check(evidence, mismatch.as_ref())),
            (
                Check::Collective,
                collective::check(evidence, bad_sum.map(|sum| sum.1), mismatch.is_some()),
            ),
            (Check::Runtime, CheckResult::ran(journals, super::runtime(roll, errors))),
            (Check::Output, output),
        ];
        results.into_iter().for_each(|(check, result)| self.builder.check(check, result));
    }

    fn describe(&mut self, evidence: &CaseEvidence) {
        let case = &mut self.builder.details;
        case.precision = Some(evidence.setup.numerics.precision);
        case.prompt_token_ids.clone_from(&evidence.record.prompt);
        case.error_over_bound = parity::heat(evidence);
        let outputs: Vec<_> =
            evidence.run(0).filter_map(|(rank, run)| Some((rank, run.output?))).collect();
        if let Some((_, output)) = outputs.first() {
            (case.token_ids, case.text) = (output.tokens(), output.text.clone());
            (case.logits_digest, case.timing) = (Some(output.logits_digest), output.timing);
        }
        let model = evidence.files[0].0.model(evidence.planned.suite);
        case.builtin_model = model.is_some_and(|model| model.record.model.is_none());
        self.notes
            .extend(model.iter().flat_map(|model| &model.record.notes).map(|note| printable(note)));

        let mut busy: Vec<f64> = outputs.iter().map(|(_, output)| output.busy_ms).collect();
        busy.sort_by(f64::total_cmp);
        let usual = busy.get(busy.len().saturating_sub(1) / 2).copied().unwrap_or_default();
        let slow = outputs.iter().filter(|(_, output)| output.busy_ms > 2.0 * usual + 500.0);
        let slow: Vec<Rank> = slow.map(|(rank, _)| *rank).collect();
        if let Some(worst) = busy.last().filter(|_| !slow.is_empty()) {
            let (who, case) = (evidence.roll.name(&slow), printable(&case.name));
            self.notes.push(format!("{who} is a straggler in {case}: busy for up to {worst:.0} ms, where {usual:.0} ms is usual"));
        }
    }
}
