//! Judges a run's soak. Its cases are judged one at a time as they end, and only one that did not
//! pass is in the journals.

use tpgate_evidence::{Finding, FindingKind, PlannedCase, Soak};

use super::roll_call::RollCall;

/// The cases of the agenda and those of the soak, in the order in which they ran.
pub fn all_cases<'a>(roll_call: &RollCall<'a>) -> Vec<&'a PlannedCase> {
    let mut cases = Vec::from_iter(roll_call.agenda.iter().flat_map(|agenda| &agenda.cases));
    for case in roll_call.present.iter().flat_map(|log| &log.soak_cases) {
        if !cases.contains(case) {
            let later = cases.iter().position(|other| other.suite > case.suite);
            cases.insert(later.unwrap_or(cases.len()), case);
        }
    }
    cases
}

/// The finding for a soak that ended before its time.
pub fn cut_short(roll_call: &RollCall, soak: Option<&Soak>) -> Option<Finding> {
    let asked = roll_call.agenda?.soak_seconds?;
    let seconds = soak.filter(|soak| soak.cases > 0).map_or(0.0, |soak| soak.seconds);
    let message =
        format!("the soak ended after {seconds:.1} s, and --duration asked for {asked} s");
    (seconds < asked).then(|| Finding::new(FindingKind::MissingEvidence, [], message))
}
