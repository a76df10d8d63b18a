//! The checks of one request.

use tpgate_base::{ids::Rank, text::printable};
use tpgate_evidence::{
    Check, Finding, FindingKind,
    audit::RequestAudit,
    statistic::Threshold,
    tap::{
        CoarseTensor, Stages,
        requests::{LostPlace, Partial, Request, WrongToken},
    },
};
use tpgate_numerics::precision::Precision;

use super::breach::{self, Breach};
use crate::{
    distribution::Skew,
    measured,
    verdict::{CaseBuilder, CheckResult, Examined, RankInfo, UsersText, VerdictBuilder},
};

const CHECKS: &[Check] =
    &[Check::RollCall, Check::Prompt, Check::Collective, Check::Parity, Check::Output];

pub struct Evidence<'a> {
    pub request: &'a Request,
    pub precision: Precision,
    pub coarse: Option<CoarseTensor>,
    pub breach: Option<Breach<'a>>,
    pub threshold: Threshold,
    /// How many sites the model has.
    pub sites: usize,
    pub skew: Option<Skew>,
    pub ranks: &'a [RankInfo],
    pub stages: Stages<'a>,
    pub text: UsersText,
}

impl Evidence<'_> {
    /// `audit` is absent if the run failed its roll call.
    pub fn add_to(
        self,
        verdict: &mut VerdictBuilder,
        audit: Option<&RequestAudit>,
        answer: String,
    ) {
        let request = self.request;
        let mut case = CaseBuilder::new(&request.name, CHECKS);
        case.details.prompt_token_ids.clone_from(&request.prompt);
        case.details.token_ids.clone_from(&request.generated);
        (case.details.precision, case.details.text) = (Some(self.precision), answer);
        case.details.arrived = request.arrived;
        case.partial = request.partial.map(|partial| match partial {
            Partial::Cut => "it was recorded only in part, and that part is right".to_owned(),
            Partial::LacksPrefix => "the budget left out its cached prefix, so its attention was \
                                     not checked; the rest is right"
                .to_owned(),
        });

        let found = audit.and_then(|_| self.first_fault());
        let has_failed = found.is_some() || request.lost_place.is_some();
        let no_rows =
            request.passes.is_empty().then(|| "none of its tokens was recorded".to_owned());
        let unfinished = audit.and_then(|audit| audit.unfinished.clone());
        let why = no_rows.or(unfinished.clone()).filter(|_| !has_failed);
        let why = request.unfollowed.clone().or(why);
        // Nothing can be computed for a request of which only the cache was recorded, without all of it.
        if why.is_none()
            && request.partial.is_some()
            && audit.is_some_and(|it| it.measurements.is_empty())
            && !has_failed
        {
            return verdict.case_not_run(case, "its cached prefix was not recorded", true);
        }
        let (Some(audit), None) = (audit, &why) else {
            if let Some(why) = &why {
                let message = format!("it cannot be audited: {}", printable(why));
                case.finding(Finding::new(FindingKind::MissingEvidence, [], message));
            }
            let why = why.as_deref().unwrap_or("the ranks' journals cannot be trusted together");
            return verdict.case_not_run(case, why, false);
        };

        let ranks = self.ranks.iter().map(|info| info.rank);
        let journals = Examined::by_rank("journal", self.ranks.len(), ranks);
        case.check(Check::RollCall, CheckResult::ran(journals, []));
        self.check_prompt(&mut case);
        let of = |check| found.clone().filter(|finding| finding.check == check);
        case.details.error_over_bound =
            measured::error_ratios(&audit.measurements, self.ranks.len(), self.threshold);
        case.details.errors =
            measured::plotted(&audit.measurements, self.threshold, request.arrived);
        let is_complete = |rank: &Rank| {
            let all = case.details.error_over_bound.iter();
            let done = all.filter(|it| {
                it.ranks[rank.0].is_some() || !self.stages.ranks_at(it.site).contains(&rank.0)
            });
            done.count() >= self.sites.max(1)
        };
        let complete = Rank::all(self.ranks.len()).filter(is_complete);
        let sites = Examined::by_rank("measurements of some sites", self.ranks.len(), complete);
        case.check(Check::Parity, CheckResult::ran(sites, of(Check::Parity)));
        let no_logits = (audit.logits_checked == 0).then(|| "it has no recorded logits".to_owned());
        if let Some(why) = unfinished.or(no_logits) {
            case.check(Check::Parity, CheckResult::not_run(why));
        }
        let no_sums = (audit.sums_checked == 0).then(|| "no sum of partials was seen".to_owned());
        let sums =
            CheckResult::ran(Examined::records("sum", audit.sums_checked), of(Check::Collective));
        case.check(Check::Collective, sums.unless_skipped(no_sums));
        self.check_output(audit, &mut case);

        case.details.smallest_fault = measured::smallest_fault(&audit.measurements);
        verdict.case(case);
    }

    /// The first site that is beyond its bounds, or that has a tensor in too coarse a type.
    fn first_fault(&self) -> Option<Finding> {
        let is_first =
            |it: &&CoarseTensor| self.breach.as_ref().is_none_or(|at| it.site <= at.measured.site);
        match self.coarse.as_ref().filter(is_first) {
            Some(coarse) => Some(breach::coarse_tensor(coarse, self.precision, self.ranks)),
            None => {
                let mut finding = self.breach.as_ref()?.finding(self.ranks, self.stages);
                if let Some(adapter) = &self.request.adapter {
                    finding.message +=
                        &format!("\nthe request uses the adapter {}", printable(&adapter.path));
                }
                Some(finding)
            }
        }
    }

    /// Where the engine lost its place in the prompt if `in_prompt` is set, and otherwise after it.
    pub fn lost_place(&self, in_prompt: bool) -> Option<Finding> {
        let length = self.request.prompt.len();
        let (position, message) = match self.request.lost_place? {
            LostPlace::Skipped(at) => (
                at,
                format!(
                    "the engine never computed token {at}\nit skipped that part of the request, \
                     whose prompt has {length} tokens"
                ),
            ),
            LostPlace::Restarted(at) => (
                at,
                format!(
                    "after {at} tokens the engine started again from position 0, without its cache\n\
                     what it computed from there on has not seen the start of the request"
                ),
            ),
        };
        // Whatever follows a restart is computed without the prompt.
        let loses_prompt =
            position < length || matches!(self.request.lost_place?, LostPlace::Restarted(_));
        let kind = if in_prompt { FindingKind::WrongPrompt } else { FindingKind::InvalidOutput };
        (in_prompt == loses_prompt).then(|| self.at_token(kind, position, message))
    }

    /// In an `output` finding, the token's index counts only the generated tokens.
    pub fn at_token(&self, kind: FindingKind, position: usize, message: String) -> Finding {
        let before = if kind.check() == Check::Output { self.request.prompt.len() } else { 0 };
        Finding::new(kind, [], message).at_token(position - before)
    }

    /// A wrong token in the prompt if `in_prompt` is set, and otherwise one after it.
    pub fn wrong_token(&self, in_prompt: bool) -> Option<Finding> {
        let WrongToken { position, expected, fed } = self.request.wrong_token?;
        let (kind, source) = match in_prompt {
            true => (FindingKind::WrongPrompt, "the prompt has"),
            false => (FindingKind::OutputDiffers, "the engine chose"),
        };
        let message = match fed {
            Some(fed) => {
                let (fed, expected) =
                    (self.text.id(fed, "one id"), self.text.id(expected, "another"));
                format!("token {position} was fed as {fed}, but {source} {expected}")
            }
            None => format!(
                "after a cache hit, token {position} is from a sequence with other tokens or another adapter\nthe \
                 prefix cache returned a block that is not this request's"
            ),
        };
        (in_prompt == (position < self.request.prompt.len()))
            .then(|| self.at_token(kind, position, message))
    }

    fn check_prompt(&self, case: &mut CaseBuilder) {
        let (request, length) = (self.request, self.request.prompt.len());
        let fed = request.passes.iter().map(|pass| pass.rows.len().min(length)).max().unwrap_or(0);
        let unknown =
            (!request.prompt_is_stated).then(|| "the tap was not told the prompt".to_owned());
        let found = self.lost_place(true).or(self.wrong_token(true));
        let tokens = CheckResult::ran(Examined::records("prompt", fed), found);
        case.check(Check::Prompt, tokens.unless_skipped(unknown));
        if fed < length && !case.failed(Check::Prompt) {
            let why = "its prefill was recorded only in part";
            case.check(Check::Prompt, CheckResult::not_run(why));
        }
    }
}
