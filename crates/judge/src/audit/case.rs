//! The checks of one request.

use tpgate_base::ids::Site;
use tpgate_evidence::{
    Check, Finding, FindingKind,
    audit::{RequestAudit, WrongChoice},
    tap::requests::{Request, WrongToken},
};
use tpgate_numerics::precision::Precision;

use super::message;
use crate::verdict::{CaseBuilder, CheckResult, Examined, RankInfo, SiteErrors, VerdictBuilder};

const CHECKS: &[Check] =
    &[Check::RollCall, Check::Prompt, Check::Collective, Check::Parity, Check::Output];

pub struct Evidence<'a> {
    pub request: &'a Request,
    /// It is absent if the run failed its roll call.
    pub audit: Option<RequestAudit>,
    pub ranks: &'a [RankInfo],
}

impl Evidence<'_> {
    pub fn add_to(self, verdict: &mut VerdictBuilder, precision: Option<Precision>, text: String) {
        let request = self.request;
        let mut case = CaseBuilder::new(&request.name, CHECKS);
        case.details.prompt_token_ids.clone_from(&request.prompt);
        case.details.token_ids.clone_from(&request.generated);
        (case.details.precision, case.details.text) = (precision, text);

        let no_rows =
            request.passes.is_empty().then(|| "none of its tokens was recorded".to_owned());
        let unfinished = self.audit.as_ref().and_then(|audit| audit.unfinished.clone());
        let has_breach = self.audit.as_ref().is_some_and(|audit| audit.breach.is_some());
        let why =
            request.unfollowed.clone().or(no_rows).or(unfinished.clone().filter(|_| !has_breach));
        let (Some(audit), None) = (&self.audit, &why) else {
            if let Some(why) = &why {
                let message =
                    format!("it cannot be audited: {}", tpgate_base::text::printable(why));
                case.finding(Finding::new(FindingKind::MissingEvidence, [], message));
            }
            let why = why.as_deref().unwrap_or("the ranks' journals cannot be trusted together");
            return verdict.case_not_run(case, why, false);
        };

        let ranks = self.ranks.iter().map(|info| info.rank);
        let journals = Examined::by_rank("journal", self.ranks.len(), ranks);
        case.check(Check::RollCall, CheckResult::ran(journals, []));
        self.check_prompt(&mut case);
        let found = audit.breach.as_ref().map(|breach| message::finding(breach, audit, self.ranks));
        let of = |check| found.clone().filter(|finding| finding.check == check);
        let sites = Examined::records("site", audit.ratios.len());
        case.check(Check::Parity, CheckResult::ran(sites, of(Check::Parity)));
        let no_logits = (audit.logits_checked == 0).then(|| "it has no recorded logits".to_owned());
        if let Some(why) = unfinished.or(no_logits) {
            case.check(Check::Parity, CheckResult::not_run(why));
        }
        let no_sums = (audit.sums_checked == 0).then(|| "no sum of partials was seen".to_owned());
        let sums =
            CheckResult::ran(Examined::records("sum", audit.sums_checked), of(Check::Collective));
        case.check(Check::Collective, sums.unless_skipped(no_sums));
        case.check(Check::Output, self.check_output(audit));

        let ratios = self.audit.into_iter().flat_map(|audit| audit.ratios);
        let errors = |(site, ranks): (Site, _)| SiteErrors { site, ranks };
        case.details.error_over_bound = ratios.map(errors).collect();
        verdict.case(case);
    }

    /// In an `output` finding, the token's index counts only the generated tokens.
    fn at_token(&self, kind: FindingKind, position: usize, message: String) -> Finding {
        let before = if kind.check() == Check::Output { self.request.prompt.len() } else { 0 };
        Finding { token_index: Some(position - before), ..Finding::new(kind, [], message) }
    }

    /// A wrong token in the prompt if `in_prompt` is set, and otherwise one after it.
    fn wrong_token(&self, in_prompt: bool) -> Option<Finding> {
        let WrongToken { position, expected, fed } = self.request.wrong_token?;
        let (kind, source) = match in_prompt {
            true => (FindingKind::WrongPrompt, "the prompt has"),
            false => (FindingKind::OutputDiffers, "the engine chose"),
        };
        let message = match fed {
            Some(fed) => {
                format!("token {position} was fed as id {fed}, but {source} id {expected}")
            }
            None => format!(
                "after a cache hit, token {position} is from a sequence with other tokens\nthe \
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
        let tokens = CheckResult::ran(Examined::records("prompt", fed), self.wrong_token(true));
        case.check(Check::Prompt, tokens.unless_skipped(unknown));
        if fed < length {
            case.check(
                Check::Prompt,
                CheckResult::not_run("its prefill was recorded only in part"),
            );
        }
    }

    fn check_output(&self, audit: &RequestAudit) -> CheckResult {
        let request = self.request;
        let computed = request.passes.iter().map(|pass| pass.rows.len()).max().unwrap_or(0);
        let too_early =
            request.choices.iter().find(|choice| choice.position > computed).map(|it| {
                let message =
                    format!("token {} was chosen before the one before it was fed", it.position);
                self.at_token(FindingKind::InvalidOutput, it.position, message)
            });
        let not_likeliest = audit.wrong_choice.map(|wrong| {
            let WrongChoice { position, chosen, likeliest, gap, bound } = wrong;
            let message = format!(
                "the greedy choice of token {position} is id {chosen}, and not id {likeliest}\nits \
                 logit is {gap} below the largest; a tie here is at most {}",
                tpgate_evidence::Real(bound)
            );
            self.at_token(FindingKind::WrongOutput, position, message).at(Site::LOGITS)
        });
        let found = self.wrong_token(false).or(too_early).or(not_likeliest);
        let has_logits = request.choices.iter().all(|choice| choice.row.is_some());
        let skipped = match (request.choices.len(), request.greedy) {
            (0, _) => Some("no choice of a token was recorded"),
            _ if audit.unfinished.is_some() => Some("the audit did not reach the logits"),
            (_, false) if has_logits => Some("its tokens were sampled, or its logits adjusted"),
            _ => None,
        };
        // A choice whose logits were not recorded is missing evidence.
        let all_checked = audit.choices_checked == request.choices.len();
        let examined = Examined::records("logits for a chosen token", usize::from(all_checked));
        CheckResult::ran(examined, found).unless_skipped(skipped.map(str::to_owned))
    }
}
