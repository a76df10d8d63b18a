//! Builds the verdict for runs, logs, `audit` and `diff`, so that they share one rule for a pass.
//!
//! A case passes if every check that it requires has reported, at least one of them passed, none
//! has a finding or lacks evidence, and nothing is wrong with the run as a whole.

use tpgate_base::{
    ids::{Rank, Site, TokenId},
    text::{self, printable},
};
use tpgate_evidence::{Check, Finding, FindingKind, Soak};

use super::{
    CaseVerdict, Coverage, NotRun, Outcome, RankInfo, Verdict,
    check::{CheckResult, State},
};

/// What a verdict says about the job, apart from its results.
#[derive(Default)]
pub struct RunInfo {
    pub world_size: usize,
    pub backend: String,
    pub collective: String,
    /// In rank order.
    pub ranks: Vec<RankInfo>,
}

/// What a verdict does with the text and the token ids of the requests that a tap recorded.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum UsersText {
    #[default]
    Hidden,
    Shown,
}

impl UsersText {
    /// Gives "id 7", or else `unnamed`.
    pub(crate) fn id(self, token: TokenId, unnamed: &str) -> String {
        if self == Self::Shown { format!("id {token}") } else { unnamed.to_owned() }
    }
}

pub struct CaseBuilder {
    /// What the case computed. The builder overwrites the outcome and the lists of checks in it.
    pub details: CaseVerdict,
    /// Whether an incident ended the run inside this case, which explains any missing evidence.
    pub interrupted: bool,
    /// Why there is evidence for only a part of the case. It can then fail, but it cannot pass.
    pub partial: Option<String>,
    required: &'static [Check],
    findings: Vec<Finding>,
    results: Vec<(Check, CheckResult)>,
}

impl CaseBuilder {
    pub fn new(name: &str, required: &'static [Check]) -> Self {
        let details = CaseVerdict { name: name.to_owned(), ..CaseVerdict::default() };
        let (findings, results) = Default::default();
        Self { details, interrupted: false, partial: None, required, findings, results }
    }

    /// Reports a check's result. Findings are listed in the order of these calls, so report likely
    /// causes first. A check that ran only in part may be reported again, as not run, for the rest.
    pub fn check(&mut self, check: Check, result: CheckResult) {
        self.results.push((check, result));
    }

    /// Adds a finding that comes before those of the checks.
    pub fn finding(&mut self, finding: Finding) {
        self.findings.push(finding);
    }

    pub fn failed(&self, check: Check) -> bool {
        self.results.iter().any(|(reported, result)| *reported == check && result.failed())
    }
}

pub struct VerdictBuilder {
    verdict: Verdict,
    /// Whether the run has a finding under which no case may pass.
    invalid: bool,
    hides_text: bool,
}

impl VerdictBuilder {
    pub fn new(run: RunInfo) -> Self {
        Self { verdict: Verdict::empty(run), invalid: false, hides_text: false }
    }

    /// Says that the cases are the requests of an engine's users. Call it before adding any.
    pub fn users_text(&mut self, text: UsersText) {
        self.hides_text = text == UsersText::Hidden;
        self.verdict.is_private = !self.hides_text;
    }

    pub fn coverage(&mut self, coverage: Coverage) {
        self.verdict.coverage = Some(coverage);
    }

    /// Adds the cases of [`Self::finish_part`], with all of its findings.
    pub fn judged_cases(&mut self, cases: Vec<CaseVerdict>, findings: Vec<Finding>) {
        self.verdict.cases.extend(cases);
        self.findings(findings);
    }

    /// Adds findings that make all of the run's evidence unreliable. If there are any, no case that
    /// is added later can pass.
    pub fn invalidate(&mut self, findings: impl IntoIterator<Item = Finding>) {
        for finding in findings {
            self.invalid = true;
            self.verdict.findings.push(finding);
        }
    }

    /// Adds findings that fail the run, and leave each case with its own outcome.
    pub fn findings(&mut self, findings: impl IntoIterator<Item = Finding>) {
        self.verdict.findings.extend(findings);
    }

    pub fn missing_ranks(&mut self, ranks: impl IntoIterator<Item = Rank>) {
        self.verdict.missing_ranks.extend(ranks);
    }

    /// Adds the notes that are not there yet.
    pub fn notes(&mut self, notes: impl IntoIterator<Item = String>) {
        for note in notes {
            if !self.verdict.notes.contains(&note) {
                self.verdict.notes.push(note);
            }
        }
    }

    /// Adds a case that did not run. Unless it is `excused`, that fails the run.
    pub fn case_not_run(&mut self, case: CaseBuilder, why: &str, excused: bool) {
        let (verdict, why) = (Outcome::NotRun, Some(printable(why)));
        self.push(CaseVerdict { verdict, why, excused, ..case.details }, case.findings);
    }

    pub fn case(&mut self, case: CaseBuilder) {
        let CaseBuilder { details, interrupted, partial, required, mut findings, results } = case;
        let unreported =
            required.iter().find(|check| results.iter().all(|result| result.0 != **check));
        let any = |test: fn(&State) -> bool| results.iter().any(|(_, result)| test(&result.0));
        let incomplete = any(|state| matches!(state, State::Incomplete(_)));
        let any_passed = any(|state| matches!(state, State::Passed));
        // Evidence that is missing because of another failure is not a finding of its own.
        let mut explained =
            interrupted || self.invalid || any(|state| matches!(state, State::Failed(_)));

        let (mut checks_run, mut checks_not_run) = (Vec::new(), Vec::new());
        for (check, CheckResult(state)) in results {
            let why = match state {
                State::Passed => None,
                State::Failed(found) => {
                    findings.extend(found);
                    None
                }
                State::NotRun(why) => Some(why),
                State::Incomplete(_) if explained => {
                    Some("the failure left its evidence incomplete".to_owned())
                }
                State::Incomplete(examined) => {
                    explained = true;
                    let (what, ranks) = (examined.what, examined.missing);
                    findings.push(self.missing_evidence(what, &ranks));
                    Some(format!("no {what} from {}", name_or_run(&ranks, text::ranks)))
                }
            };
            // The roll call's job is to find missing evidence, so it always counts as having run.
            match why.filter(|_| check != Check::RollCall) {
                Some(why) => checks_not_run.push(NotRun { check, why }),
                None => checks_run.push(check),
            }
        }
        checks_run.sort();
        checks_not_run.sort_by_key(|entry| entry.check);

        let clean = findings.is_empty() && !(incomplete || interrupted || self.invalid);
        if clean && (unreported.is_some() || !any_passed) {
            let message = match unreported {
                Some(check) => {
                    format!("the {check} check gave no result, which is a bug in tpgate")
                }
                None => "no check ran on this case".to_owned(),
            };
            findings.push(Finding::new(FindingKind::MissingEvidence, [], message));
        }
        let verdict = if clean && findings.is_empty() { Outcome::Pass } else { Outcome::Fail };
        let why = partial.filter(|_| verdict == Outcome::Pass);
        let excused = why.is_some();
        let verdict = if excused { Outcome::NotRun } else { verdict };
        let has_passed = verdict == Outcome::Pass && checks_run.contains(&Check::Parity);
        let smallest_fault = details.smallest_fault.filter(|_| has_passed);
        let details = CaseVerdict { checks_run, checks_not_run, smallest_fault, ..details };
        self.push(CaseVerdict { verdict, why, excused, ..details }, findings);
    }

    fn missing_evidence(&mut self, what: &str, ranks: &[Rank]) -> Finding {
        self.verdict.missing_ranks.extend(ranks);
        let who = name_or_run(ranks, |ranks| RankInfo::describe(&self.verdict.ranks, ranks));
        Finding::new(FindingKind::MissingEvidence, ranks.to_vec(), format!("{who} gave no {what}"))
    }

    fn push(&mut self, mut case: CaseVerdict, findings: Vec<Finding>) {
        [case.prompt_tokens, case.new_tokens] = case.lengths();
        if self.hides_text {
            (case.prompt_token_ids, case.token_ids, case.text) = Default::default();
        }
        let named = |finding| Finding { case: Some(case.name.clone()), ..finding };
        self.verdict.findings.extend(findings.into_iter().map(named));
        self.verdict.cases.push(case);
    }

    /// Lists the experts of one model that every one of `parts` left out.
    pub fn unreached_experts<'a>(
        &mut self,
        model: &str,
        parts: impl Iterator<Item = (Site, &'a Vec<usize>)>,
    ) {
        let layers = super::unreached::of_model(model, parts);
        self.notes(super::unreached::note(&layers));
        self.verdict.unreached_experts.extend(layers);
    }

    /// Adds what a soak checked. `cut_short` is left out if another finding explains it.
    pub fn soak(&mut self, soak: Option<Soak>, cut_short: Option<Finding>) {
        self.notes(soak.iter().map(Soak::to_string));
        self.verdict.soak = soak;
        if self.verdict.findings.is_empty() {
            self.findings(cut_short);
        }
    }

    /// Reorders the findings. The first one is taken as the cause, and its ranks are blamed.
    pub fn sort_findings<K: Ord>(&mut self, key: impl FnMut(&Finding) -> K) {
        self.verdict.findings.sort_by_key(key);
    }

    pub fn finish(mut self) -> Verdict {
        let passed = self.verdict.cases.iter().any(|case| case.verdict == Outcome::Pass);
        if self.verdict.findings.is_empty() && !passed {
            let message = "no case ran, so nothing was checked".to_owned();
            self.findings([Finding::new(FindingKind::MissingEvidence, [], message)]);
        }
        self.finish_part()
    }

    /// For a part of a run, which may have no cases and no finding.
    pub fn finish_part(mut self) -> Verdict {
        self.verdict.missing_ranks.sort();
        self.verdict.missing_ranks.dedup();
        self.verdict.conclude()
    }
}

impl Verdict {
    /// The verdict of an audit or a probe that has lost one of its own `world` ranks.
    pub fn of_lost_checker(finding: Finding, world: usize) -> Self {
        let (backend, collective) = ("checker".to_owned(), "mpi".to_owned());
        let mut verdict = VerdictBuilder::new(RunInfo {
            world_size: world,
            backend,
            collective,
            ranks: Vec::new(),
        });
        verdict.missing_ranks(finding.ranks.clone());
        verdict.invalidate([finding]);
        verdict.finish()
    }
}

fn name_or_run(ranks: &[Rank], name: impl FnOnce(&[Rank]) -> String) -> String {
    if ranks.is_empty() { "the run".to_owned() } else { name(ranks) }
}
