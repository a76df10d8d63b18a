//! Compares the jobs that passed with each other. A job whose devices are all wrong alike passes its own
//! checks.

use std::collections::{BTreeMap, BTreeSet};

use tpgate_base::digest::Digest;
use tpgate_judge::verdict::Verdict;

use super::{GroupRun, cause::Slot};

fn digest(verdict: &Verdict) -> Digest {
    let logits = verdict.cases.iter().filter_map(|case| case.logits_digest);
    logits.fold(Digest::default(), |all, one| all.then(one.0))
}

/// Returns, for each job, why its pass does not count. A digest has a vote for each host that gave it,
/// and then for each device. If two digests tie, neither counts.
pub fn objections(runs: &[GroupRun], exact: bool) -> Vec<Option<String>> {
    fn passed(run: &GroupRun) -> Option<&Verdict> {
        run.ended.as_ref().ok().filter(|_| run.passed())
    }
    let mut voters = BTreeMap::<Digest, BTreeSet<Slot>>::new();
    for run in runs.iter().filter(|_| exact) {
        if let Some(verdict) = passed(run) {
            voters.entry(digest(verdict)).or_default().extend(&run.slots);
        }
    }
    let votes = |slots: &BTreeSet<Slot>| {
        (BTreeSet::from_iter(slots.iter().map(|it| it.host)).len(), slots.len())
    };
    let tally = Vec::from_iter(voters.iter().map(|(digest, slots)| (votes(slots), *digest)));
    let objection = |run: &GroupRun| {
        let verdict = passed(run)?;
        let own = tally.iter().find(|(_, it)| *it == digest(verdict))?;
        let ((_, devices), other) =
            tally.iter().filter(|it| it.1 != own.1 && it.0 >= own.0).max()?;
        Some(format!(
            "with --exact its logits have the digest {}, and {devices} other devices give {other}",
            own.1
        ))
    };
    runs.iter().map(objection).collect()
}
