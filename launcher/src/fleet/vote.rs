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

/// Records in each job why its pass does not count. A digest has a vote for each host that gave it,
/// and then for each device. If two digests tie, neither counts.
pub fn set_objections(runs: &mut [GroupRun]) {
    let mut voters = BTreeMap::<Digest, BTreeSet<Slot>>::new();
    for run in runs.iter() {
        if let Some(verdict) = run.own_pass() {
            voters.entry(digest(verdict)).or_default().extend(&run.slots);
        }
    }
    let votes = |slots: &BTreeSet<Slot>| {
        (BTreeSet::from_iter(slots.iter().map(|it| it.host)).len(), slots.len())
    };
    let tally = Vec::from_iter(voters.iter().map(|(digest, slots)| (votes(slots), *digest)));
    let objection = |verdict: &Verdict| {
        let own = digest(verdict);
        let (own_votes, _) = tally.iter().find(|it| it.1 == own)?;
        let ((_, devices), other) =
            tally.iter().filter(|it| it.1 != own && it.0 >= *own_votes).max()?;
        Some(format!(
            "with --exact its logits have the digest {own}, and {devices} other devices give {other}"
        ))
    };
    runs.iter_mut().for_each(|run| run.objection = run.own_pass().and_then(objection));
}
