//! The `output` check of one request: each chosen token against the request's sampling settings.

use tpgate_base::{ids::Site, text::printable};
use tpgate_evidence::{
    Check, FindingKind, Real,
    audit::{MeasuredChoice, RequestAudit},
};

use super::{
    case::Evidence,
    distribution::{FALSE_ALARM, Skew},
};
use crate::verdict::{CaseBuilder, CheckResult, Examined};

const LIKELIEST: &str = "the likeliest token";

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
        let wrong =
            audit.choices.iter().filter_map(|it| Some((it.position, self.wrong_choice(it)?)));
        let wrong = wrong.min().or_else(|| self.skew.map(|it| (it.position, skew_message(it))));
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

    fn wrong_choice(&self, choice: &MeasuredChoice) -> Option<String> {
        let MeasuredChoice { position, gap, tie, .. } = *choice;
        let token = match choice.chosen.map(|it| self.text.id(it, "")) {
            Some(id) if !id.is_empty() => format!("token {position}, which is {id},"),
            _ => format!("token {position}"),
        };
        if gap.0 == f32::INFINITY {
            return Some(format!(
                "{token} is one that its request rules out there\nlook at `min_tokens`, the bad \
                 words and the allowed ids in the sampler"
            ));
        }
        let sampling = self.request.sampler.as_ref()?.sampling();
        let Some((sampling, standing)) = sampling.zip(choice.standing) else {
            return gap.exceeds(tie.0).then(|| {
                format!(
                    "the greedy choice of {token} is not {}\nits logit is {gap} below the largest, \
                     after any penalties and biases; a tie here is at most {tie}",
                    choice.likeliest.map_or(LIKELIEST.into(), |it| self.text.id(it, LIKELIEST))
                )
            });
        };
        Some(format!(
            "{token} is one that `{}` rules out\n{} tokens are likelier, and have {:.1}% of the \
             probability; it has {} times that of the likeliest",
            sampling.rules_out(&standing)?,
            standing.above,
            100.0 * standing.mass_above,
            Real(standing.relative)
        ))
    }
}

fn skew_message(skew: Skew) -> String {
    let Skew { position, tokens, requests, favours_unlikely } = skew;
    let (which, cause) = match favours_unlikely {
        true => ("unlikely", "too high, or logits that are not the model's"),
        false => ("likely", "too low, or a filter that keeps too few"),
    };
    let from = match requests {
        1 => format!("from token {position} on"),
        _ => format!("in this request and the {} sampled before it", requests - 1),
    };
    format!(
        "the sampler draws {which} tokens more often than its settings allow\n{tokens} tokens show \
         it, {from}; a right sampler does this in at most one run of {:.0}\nlook for a temperature \
         that is {cause}",
        FALSE_ALARM.recip()
    )
}
