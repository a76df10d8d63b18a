//! The judge for tpgate's own runs. Each check has a file of its own.

mod case;
mod chunks;
mod collective;
mod incident;
mod output;
mod parity;
mod prompt;
mod roll_call;
#[cfg(test)]
mod tests;
mod weights;

use roll_call::Roll;
use tpgate_base::{ids::Rank, text::printable, vote::Vote};
use tpgate_evidence::{Check, DeviceId, Evidence, Finding, FindingKind, rank_log::RankLog};

use crate::verdict::{RunInfo, Verdict, VerdictBuilder};

pub fn judge(evidence: &Evidence) -> Verdict {
    let logs: Vec<RankLog> = evidence.journals.iter().map(RankLog::of).collect();
    let roll = Roll::call(evidence, &logs);
    let mut verdict = begin(&roll);
    let mut incident = evidence.incident.as_ref().map(|what| incident::finding(&roll, what));
    let is_deadlock = |finding: &Finding| finding.kind == Some(FindingKind::Deadlock);
    verdict.findings(collective::link(&roll));
    for planned in roll.agenda.iter().flat_map(|agenda| &agenda.cases) {
        let case = case::judge(&roll, planned);
        // An incident is the cause of whatever is wrong with the case that it cut short. The
        // exception is a deadlock after an error, where the ranks wait for the one that met it.
        let met_error = roll.present.iter().any(|own| !own.errors.is_empty())
            || case.builder.failed(Check::Runtime);
        if !(case.finished || incident.as_ref().is_some_and(is_deadlock) && met_error) {
            verdict.findings(incident.take());
        }
        case.add_to(&mut verdict);
    }
    verdict.findings(incident.take_if(|finding| !is_deadlock(finding)));
    let outside_cases =
        roll.present.iter().flat_map(|own| own.errors.iter().map(|error| (own.rank, *error)));
    verdict.findings(runtime(&roll, outside_cases));
    verdict.findings(incident);
    verdict.finish()
}

/// Starts the verdict with what the roll call found.
fn begin(roll: &Roll) -> VerdictBuilder {
    let hellos = || roll.present.iter().filter_map(|own| Some((own.rank, own.hello?)));
    let usual = Vote::of(hellos().map(|(rank, it)| (rank, (&it.backend, &it.collective))));
    let (backend, collective) = match usual.leader() {
        Some((backend, collective)) => (backend.to_string(), collective.to_string()),
        None => ("unknown".to_owned(), "none".to_owned()),
    };
    let first = hellos().next().filter(|(_, hello)| hello.device != DeviceId::NoGpu);
    let why = first.and_then(|(_, hello)| hello.why.as_deref());
    let why = why.map(|why| format!("--backend auto chose {backend}: {}", printable(why)));
    let run = RunInfo { world_size: roll.world, backend, collective, ranks: roll.ranks.clone() };
    let mut verdict = VerdictBuilder::new(run);
    verdict.notes(why);
    verdict.invalidate(roll.findings.clone());
    verdict.missing_ranks(roll.missing.clone());
    verdict
}

/// The `runtime` check: one finding for each error, with the ranks that met it.
fn runtime<'a>(roll: &Roll, errors: impl Iterator<Item = (Rank, &'a str)>) -> Vec<Finding> {
    let finding = |(error, ranks): (&str, Vec<Rank>)| {
        let message = format!("{} met an error: {}", roll.name(&ranks), printable(error));
        Finding::new(FindingKind::RuntimeError, ranks, message)
    };
    Vote::of(errors).groups.into_iter().map(finding).collect()
}
