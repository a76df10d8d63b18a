//! The `output` check of one request: each chosen token against the request's sampling settings.

use tpgate_base::{ids::Site, text::printable};
use tpgate_evidence::{Check, FindingKind, audit::RequestAudit};

use super::case::Evidence;
use crate::{
    choices,
    verdict::{CaseBuilder, CheckResult, Examined},
};

impl Evidence<'_> {
    pub fn check_output(&self, audit: &RequestAudit, case: &mut CaseBuilder) {
        let request = self.request;
        let computed = request.passes.iter().map(|pass| pass.rows.len()).max().unwrap_or(0);
        let too_early =
            request.choices.iter().find(|choice| choice.position > computed).map(|it| {
                let message =
                    format!("token {} was chosen before the one before it was fed", it.position);
                self.at_token(FindingKind::InvalidOutput, it.position, message)
            });
        let wrong = request.sampler.as_ref().and_then(|sampler| {
            choices::first_wrong(&audit.choices, sampler.sampling(), self.skew, self.text)
        });
        let wrong = wrong.map(|(position, message)| {
            self.at_token(FindingKind::WrongOutput, position, message).at(Site::LOGITS)
        });
        let lost = self.lost_place(false).filter(|_| !case.failed(Check::Prompt));
        let found = lost.or(self.wrong_token(false)).or(too_early).or(wrong);
        let has_logits = request.choices.iter().all(|choice| choice.row.is_some());
        let skipped = match request.sampler.as_ref().map(|sampler| &sampler.unknown) {
            _ if request.choices.is_empty() => Some("no choice of a token was recorded".to_owned()),
            _ if audit.unfinished.is_some() => {
                Some("the audit did not reach the logits".to_owned())
            }
            _ if !has_logits => None,
            None => Some("the tap did not record its sampling settings".to_owned()),
            Some(unknown) => unknown.as_ref().map(|what| {
                printable(&format!("its choices depend on {what}, which the audit does not know"))
            }),
        };
        // A choice whose logits were not recorded is missing evidence.
        let all_checked = audit.choices.len() == request.choices.len();
        let examined = Examined::records("logits for a chosen token", usize::from(all_checked));
        case.check(Check::Output, CheckResult::ran(examined, found).unless_skipped(skipped));
        if request.sampler.as_ref().is_some_and(|sampler| sampler.is_narrowed) {
            let why = "a filter that the audit does not know changes its tokens' odds";
            case.check(Check::Output, CheckResult::not_run(why));
        }
    }
}
