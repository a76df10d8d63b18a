//! The judge: a pure function from the ranks' evidence to a verdict. It knows nothing of MPI,
//! devices, models, files or what was injected.

mod case;
mod chunks;
mod collective;
pub mod diff;
mod incident;
pub mod logs;
mod oracles;
mod output;
mod parity;
mod prompt;
mod rank_log;
pub mod report;
mod roll_call;
#[cfg(test)]
mod tests;
pub mod verdict;
mod vote;
mod weights;

pub use oracles::{ned, text_misses};
use rank_log::RankLog;
use roll_call::Roll;
use tpgate_base::{ids::Rank, text};
use tpgate_evidence::{Check, Evidence, Finding, NO_GPU};
pub use vote::Vote;

use crate::verdict::{Outcome, RankInfo, Verdict};

/// What one check made of one case.
enum CheckResult {
    Ran(Vec<Finding>),
    /// It could not have failed, for this reason.
    NotRun(String),
    /// These ranks owe it this evidence. Unless a finding explains why, that is a finding.
    Lacking(Vec<Rank>, &'static str),
}

impl CheckResult {
    /// Findings stand, whatever else is the matter.
    fn or(findings: Vec<Finding>, otherwise: Option<CheckResult>) -> CheckResult {
        otherwise.filter(|_| findings.is_empty()).unwrap_or(CheckResult::Ran(findings))
    }

    fn lacking(ranks: impl IntoIterator<Item = Rank>, what: &'static str) -> Option<CheckResult> {
        let mut ranks: Vec<Rank> = ranks.into_iter().collect();
        ranks.sort();
        ranks.dedup();
        (!ranks.is_empty()).then_some(CheckResult::Lacking(ranks, what))
    }
}

pub fn judge(evidence: &Evidence) -> Verdict {
    let logs: Vec<RankLog> = evidence.journals.iter().map(RankLog::of).collect();
    let roll = Roll::call(evidence, &logs);
    let mut verdict = opening(&roll);
    let mut incident = evidence.incident.as_ref().map(|what| incident::finding(&roll, what));
    verdict.findings.extend(collective::link(&roll));
    for planned in roll.agenda.iter().flat_map(|agenda| &agenda.cases) {
        let case = case::judge(&roll, planned);
        // What is wrong with a case that was cut short follows from whatever cut it.
        // But ranks that wait in an all-reduce for one that met an error follow from that error.
        let met_error = roll.present.iter().any(|own| !own.errors.is_empty())
            || case.findings.iter().any(|finding| finding.check == Check::Runtime);
        let waited = incident.as_ref().is_some_and(|it| it.check == Check::Collective);
        if !(case.finished || waited && met_error) {
            verdict.findings.extend(incident.take());
        }
        verdict.findings.extend(case.findings);
        verdict.missing_ranks.extend(case.missing);
        for note in case.notes {
            if !verdict.notes.contains(&note) {
                verdict.notes.push(note);
            }
        }
        verdict.cases.push(case.verdict);
    }
    verdict.findings.extend(incident.take_if(|it| it.check != Check::Collective));
    let stray =
        roll.present.iter().flat_map(|own| own.errors.iter().map(|error| (own.rank, *error)));
    verdict.findings.extend(runtime(&roll, stray));
    verdict.findings.extend(incident);
    if verdict.findings.is_empty() && !verdict.cases.iter().any(|c| c.verdict == Outcome::Pass) {
        let message = "no case ran, so nothing was checked".to_owned();
        verdict.findings.push(Finding::new(Check::RollCall, [], message));
    }
    verdict.missing_ranks.sort();
    verdict.missing_ranks.dedup();
    verdict.conclude()
}

fn opening(roll: &Roll) -> Verdict {
    let seat = |own: &&RankLog| {
        let hello = own.hello?;
        let (host, device, facts) = (hello.host.clone(), hello.device.clone(), hello.facts.clone());
        Some(RankInfo {
            rank: own.rank,
            host,
            device,
            facts,
            link: own.link.unwrap_or_default().into(),
        })
    };
    let hellos = || roll.present.iter().filter_map(|own| Some((own.rank, own.hello?)));
    let usual = vote::Vote::of(hellos().map(|(rank, h)| (rank, (&h.backend, &h.collective))));
    let (backend, collective) = match usual.leader() {
        Some((backend, collective)) => (backend.to_string(), collective.to_string()),
        None => ("unknown".to_owned(), "none".to_owned()),
    };
    let why = hellos().next().and_then(|(_, it)| it.why.as_deref().filter(|_| it.device != NO_GPU));
    let why = why.map(|why| format!("--backend auto chose {backend}: {}", text::printable(why)));
    Verdict {
        world_size: roll.world,
        backend,
        collective,
        missing_ranks: roll.missing.clone(),
        findings: roll.findings.clone(),
        notes: why.into_iter().collect(),
        ranks: roll.present.iter().filter_map(seat).collect(),
        ..Verdict::default()
    }
}

/// The `runtime` check: one finding for each error, with the ranks that met it.
fn runtime<'a>(roll: &Roll, errors: impl Iterator<Item = (Rank, &'a str)>) -> Vec<Finding> {
    let finding = |(error, ranks): (&str, Vec<Rank>)| {
        let message = format!("{} met an error: {}", roll.name(&ranks), text::printable(error));
        Finding::new(Check::Runtime, ranks, message)
    };
    vote::Vote::of(errors).groups.into_iter().map(finding).collect()
}
