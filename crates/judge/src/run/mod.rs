//! Judges one of tpgate's own runs from its ranks' journals. Each check has a file of its own.

mod case;
mod chunks;
mod collective;
mod experts;
mod incident;
mod output;
mod parity;
mod prompt;
mod roll_call;
mod soak;
#[cfg(test)]
mod tests;
mod weights;

use roll_call::RollCall;
use tpgate_base::{ids::Rank, text::printable, vote::Vote};
use tpgate_evidence::{Check, DeviceId, Evidence, Finding, FindingKind, rank_log::RankLog};

use crate::verdict::{RunInfo, Verdict, VerdictBuilder};

pub fn judge(evidence: &Evidence) -> Verdict {
    let logs: Vec<RankLog> = evidence.journals.iter().map(RankLog::of).collect();
    let roll_call = RollCall::take(evidence, &logs);
    let mut verdict = start_verdict(&roll_call);
    let mut incident =
        evidence.incident.as_ref().map(|incident| incident::finding(&roll_call, incident));
    let is_deadlock = |finding: &Finding| finding.kind == Some(FindingKind::Deadlock);
    verdict.findings(collective::link(&roll_call));
    for planned in soak::all_cases(&roll_call) {
        let case = case::judge(&roll_call, planned, &mut verdict);
        // An incident is listed before the findings of the case that it cut short, as their cause.
        // The exception is a deadlock after an error: there the error is the cause, and the other
        // ranks were only waiting for the rank that met it.
        let met_error = roll_call.present.iter().any(|log| !log.errors.is_empty())
            || case.builder.failed(Check::Runtime);
        if !(case.finished || incident.as_ref().is_some_and(is_deadlock) && met_error) {
            verdict.findings(incident.take());
        }
        case.add_to(&mut verdict);
    }
    experts::list_unreached(&roll_call, &mut verdict);
    verdict.findings(incident.take_if(|finding| !is_deadlock(finding)));
    let outside_cases =
        roll_call.present.iter().flat_map(|log| log.errors.iter().map(|error| (log.rank, *error)));
    verdict.findings(runtime(&roll_call, outside_cases));
    verdict.findings(incident);
    verdict.notes(collective::untried_sizes(&roll_call));
    verdict.soak(evidence.soak.clone(), soak::cut_short(&roll_call, evidence.soak.as_ref()));
    verdict.finish()
}

/// Starts the verdict with what the roll call found.
fn start_verdict(roll_call: &RollCall) -> VerdictBuilder {
    let usual = roll_call.back_ends();
    let (backend, collective) = match usual.leader() {
        Some((backend, collective)) => (backend.to_string(), collective.to_string()),
        None => ("unknown".to_owned(), "none".to_owned()),
    };
    let first = roll_call.hellos().next().filter(|(_, hello)| hello.device != DeviceId::NoGpu);
    let why = first.and_then(|(_, hello)| hello.why.as_deref());
    let why = why.map(|why| format!("--backend auto chose {backend}: {}", printable(why)));
    let (world_size, ranks) = (roll_call.world, roll_call.ranks.clone());
    let mut verdict = VerdictBuilder::new(RunInfo { world_size, backend, collective, ranks });
    verdict.notes(why);
    verdict.invalidate(roll_call.findings.clone());
    verdict.missing_ranks(roll_call.missing.clone());
    verdict
}

/// The `runtime` check. It gives one finding for each distinct error, naming the ranks that met it.
fn runtime<'a>(
    roll_call: &RollCall,
    errors: impl Iterator<Item = (Rank, &'a str)>,
) -> Vec<Finding> {
    let finding = |(error, ranks): (&str, Vec<Rank>)| {
        let message = format!("{} met an error: {}", roll_call.name(&ranks), printable(error));
        Finding::new(FindingKind::RuntimeError, ranks, message)
    };
    Vote::of(errors).groups.into_iter().map(finding).collect()
}
