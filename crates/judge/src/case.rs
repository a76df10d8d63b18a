//! One case: the checks in their order, and which of their findings is the cause.

use tpgate_base::{
    ids::{Rank, Site},
    text::{self, printable},
};
use tpgate_evidence::{CaseRecord, Check, Finding, Planned, Setup};

use super::{
    CheckResult, chunks, collective, output, parity, prompt,
    rank_log::{CaseFile, RankLog, RunFile},
    roll_call::{self, Roll},
    vote::Vote,
    weights,
};
use crate::verdict::{CaseVerdict, NotRun, Outcome};

/// All the evidence on one case.
pub struct CaseEvidence<'a> {
    pub roll: &'a Roll<'a>,
    pub planned: &'a Planned,
    /// The ranks that opened the case, in order.
    pub files: Vec<(&'a RankLog<'a>, &'a CaseFile<'a>)>,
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

    pub fn skips(&self, check: Check) -> Option<CheckResult> {
        let skipped = self.roll.agenda.is_some_and(|agenda| agenda.skipped.contains(&check));
        skipped.then(|| CheckResult::NotRun("turned off by --skip".to_owned()))
    }

    /// The ranks that did not open the case.
    pub fn absent(&self) -> Vec<Rank> {
        let opened =
            |rank: &Rank| self.files.binary_search_by_key(rank, |(own, _)| own.rank).is_ok();
        Rank::all(self.roll.world).filter(|rank| !opened(rank)).collect()
    }

    /// The numbers of the runs that any rank began.
    pub fn runs(&self) -> std::ops::Range<usize> {
        0..self.files.iter().map(|(_, file)| file.runs.len()).max().unwrap_or(0)
    }

    pub fn run(&self, run: usize) -> impl Iterator<Item = (Rank, &'a RunFile<'a>)> + Clone {
        self.files.iter().filter_map(move |(own, file)| Some((own.rank, file.runs.get(run)?)))
    }

    /// A finding that says `what` of the ranks, if there are any.
    pub fn blame(&self, check: Check, ranks: &[Rank], what: &str) -> Option<Finding> {
        let message = || format!("{} {what}", self.roll.name(ranks));
        (!ranks.is_empty()).then(|| Finding::new(check, ranks.iter().copied(), message()))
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

#[derive(Default)]
pub struct Judged {
    pub verdict: CaseVerdict,
    pub findings: Vec<Finding>,
    pub missing: Vec<Rank>,
    pub notes: Vec<String>,
    /// Whether the ranks got to its end.
    pub finished: bool,
}

pub fn judge(roll: &Roll, planned: &Planned) -> Judged {
    let verdict = CaseVerdict { name: planned.name.clone(), ..CaseVerdict::default() };
    let mut judged = Judged { verdict, finished: true, ..Judged::default() };
    if let Some(why) = &planned.cannot_run {
        judged.verdict.excused = planned.excuse.is_some();
        let excuse = planned.excuse.as_ref().map(|excuse| format!(" (allowed: {excuse})"));
        return judged.not_run(&format!("{why}{}", excuse.unwrap_or_default()));
    }
    if let Some((finding, missing)) = roll.size(planned.expected_world, "`tensor_parallel_size`") {
        judged.findings.push(finding);
        judged.missing = missing;
    }
    match CaseEvidence::open(roll, planned) {
        Some(evidence) => judged.hear(&evidence),
        None if roll.cut_short || !roll.findings.is_empty() => {
            judged.finished = false;
            return judged.not_run("the run ended before it");
        }
        None => {
            let message = "no rank reported on this case".to_owned();
            judged.findings.push(Finding::new(Check::RollCall, Rank::all(roll.world), message));
        }
    }
    judged.findings.iter_mut().for_each(|finding| finding.case = Some(planned.name.clone()));
    if judged.findings.is_empty() && judged.finished && roll.findings.is_empty() {
        judged.verdict.verdict = Outcome::Pass;
    }
    judged
}

impl Judged {
    fn not_run(mut self, why: &str) -> Self {
        self.verdict.verdict = Outcome::NotRun;
        self.verdict.why = Some(printable(why));
        self
    }

    fn hear(&mut self, evidence: &CaseEvidence) {
        let roll = evidence.roll;
        self.finished =
            evidence.absent().is_empty() && evidence.files.iter().all(|(_, file)| file.ended);
        let prompt = prompt::check(evidence);
        let output = match &prompt {
            CheckResult::Ran(findings) if !findings.is_empty() => CheckResult::NotRun(
                "the prompt check failed, so the answer proves nothing".to_owned(),
            ),
            _ => output::check(evidence),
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
        let mut rulings = vec![
            (Check::RollCall, roll_call::check(evidence)),
            (Check::Prompt, prompt),
            (Check::Chunks, chunks::check(evidence)),
            (Check::Weights, weights::check(evidence)),
            (Check::Parity, parity::check(evidence, mismatch.as_ref())),
            (
                Check::Collective,
                collective::check(evidence, bad_sum.map(|sum| sum.1), mismatch.is_some()),
            ),
            (Check::Runtime, CheckResult::Ran(super::runtime(roll, errors))),
            (Check::Output, output),
        ];
        let found = |(_, ruling): &(Check, CheckResult)| matches!(ruling, CheckResult::Ran(all) if !all.is_empty());
        let mut explained = roll.cut_short && !self.finished
            || !roll.findings.is_empty()
            || rulings.iter().any(found);
        for (check, ruling) in rulings.drain(..) {
            let why = match ruling {
                CheckResult::Ran(findings) => {
                    self.findings.extend(findings);
                    self.verdict.checks_run.push(check);
                    continue;
                }
                CheckResult::NotRun(why) => why,
                CheckResult::Lacking(ranks, what) if !explained => {
                    explained = true;
                    self.findings.extend(evidence.blame(
                        Check::RollCall,
                        &ranks,
                        &format!("gave no {what}"),
                    ));
                    self.missing.extend(&ranks);
                    format!("no {what} from {}", text::ranks(&ranks))
                }
                CheckResult::Lacking(..) => "the failure left its evidence incomplete".to_owned(),
            };
            // The roll is always called, and what it lacks is what it finds.
            match check {
                Check::RollCall => self.verdict.checks_run.push(check),
                _ => self.verdict.checks_not_run.push(NotRun { check, why }),
            }
        }
        self.verdict.checks_run.sort();
        self.verdict.checks_not_run.sort_by_key(|entry| entry.check);
        self.describe(evidence);
    }

    fn describe(&mut self, evidence: &CaseEvidence) {
        let case = &mut self.verdict;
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
