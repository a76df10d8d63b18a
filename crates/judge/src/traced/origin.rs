//! Checks where the journals come from: those in one folder must be from one run, and the two
//! folders must hold two runs.

use anyhow::{Result, bail};
use tpgate_base::{
    ids::Rank,
    text::{printable, ranks},
};
use tpgate_evidence::{Finding, FindingKind, trace_journal::TraceJournal};

use super::Run;

/// The ranks of one run wait for each other, so they record at the same time. These are the gaps,
/// in seconds, that are put down to clocks: on one host, between hosts, and between hosts whose
/// launcher gave them the same id.
const ONE_HOST_GAP: f64 = 1.0;
const TWO_HOSTS_GAP: f64 = 10.0;
const ONE_LAUNCHER_GAP: f64 = 600.0;

/// Says why two journals cannot be from one run, or returns `None` if they can.
fn conflict(a: &TraceJournal, b: &TraceJournal) -> Option<String> {
    let (x, y) = match (&a.job, &b.job) {
        (Some(x), Some(y)) => (x, y),
        (None, None) => return None,
        _ => return Some("only one of them has a `job` record".to_owned()),
    };
    let ids = |what: &str, ids: [&Option<String>; 2]| {
        let [x, y] = ids.map(|id| id.as_ref().map_or("none".to_owned(), |id| format!("{id:?}")));
        (x != y).then(|| format!("their {what} are {x} and {y}"))
    };
    if x.run_id.is_some() || y.run_id.is_some() {
        return ids("run ids", [&x.run_id, &y.run_id]);
    }
    if let Some(why) = ids("launchers' ids", [&x.launcher_id, &y.launcher_id]) {
        return Some(why);
    }
    if x.earlier_taps != y.earlier_taps {
        return Some("their ranks had opened different numbers of taps before".to_owned());
    }
    let [host, other_host] = [a, b].map(|journal| journal.hello.as_ref().map(|hello| &hello.host));
    let allowed = match (host == other_host, &x.launcher_id) {
        (true, _) => ONE_HOST_GAP,
        (false, None) => TWO_HOSTS_GAP,
        (false, Some(_)) => ONE_LAUNCHER_GAP,
    };
    let gap = x.started.max(y.started)
        - [x.ended, y.ended].into_iter().flatten().fold(f64::INFINITY, f64::min);
    (gap > allowed).then(|| {
        format!(
            "one ended {gap:.0} s before the other began; if only the clocks are wrong, give the \
             tap a `run_id`"
        )
    })
}

/// Takes out of a tapped run the journals that another run wrote, and blames their ranks. Of two
/// journals that conflict, the one that more journals fit with is kept, or else the newer one.
pub fn drop_strays(run: &mut Run) {
    if run.journals.len() > 1 && run.journals.values().all(|journal| journal.job.is_none()) {
        run.notes.push(format!(
            "the journals of {} have no `job` record, so nothing shows that they are from one run",
            run.label
        ));
        return;
    }
    let standing = |journal: &TraceJournal| {
        let fitting = run.journals.values().filter(|other| conflict(journal, other).is_none());
        (fitting.count(), journal.job.as_ref().map_or(f64::MIN, |job| job.started))
    };
    let mut ranked: Vec<_> =
        run.journals.iter().map(|(&rank, journal)| (standing(journal), rank, journal)).collect();
    ranked.sort_by(|(a, ..), (b, ..)| b.0.cmp(&a.0).then(b.1.total_cmp(&a.1)));

    let (mut kept, mut strays, mut evidence) = (Vec::new(), Vec::new(), None);
    for (_, rank, journal) in ranked {
        let against = |&(other_rank, other): &(Rank, &TraceJournal)| {
            let why = printable(&conflict(journal, other)?);
            Some(format!("ranks {rank} and {other_rank} do not belong together: {why}"))
        };
        match kept.iter().find_map(against) {
            Some(why) => {
                strays.push(rank);
                evidence.get_or_insert(why);
            }
            None => kept.push((rank, journal)),
        }
    }
    let Some(evidence) = evidence else { return };
    strays.sort();
    run.journals.retain(|rank, _| strays.binary_search(rank).is_err());
    let (label, who) = (&run.label, ranks(&strays));
    let message = format!("in {label}, what {who} recorded is from another run\n{evidence}");
    run.findings.push(Finding::new(FindingKind::UntrustedEvidence, strays, message));
}

/// What follows from the two folders having journals in common.
pub struct Overlap {
    pub finding: Option<Finding>,
    pub note: Option<String>,
}

/// Looks for journals that both folders have. It is an error if the two are the same run.
pub fn overlap([a, b]: [&Run; 2]) -> Result<Overlap> {
    let same = |(rank, journal): &(&Rank, &TraceJournal)| {
        b.journals.get(rank).is_some_and(|other| other.digest == journal.digest)
    };
    let common: Vec<_> = a.journals.iter().filter(same).collect();
    // Two runs can write the same bytes, unless the bytes include a random id or a time.
    let copied = common.iter().filter(|(_, journal)| journal.from_tpgate || journal.job.is_some());
    let copied: Vec<Rank> = copied.map(|(rank, _)| **rank).collect();
    let both = format!("{} and {}", a.label, b.label);
    let identical = common.len() == a.world;
    let same_file = a.inode.is_some() && a.inode == b.inode;
    if identical && (same_file || !copied.is_empty()) {
        bail!("{both} are the same run, which cannot differ from itself; name two runs");
    }
    let finding = (!copied.is_empty()).then(|| {
        let message = format!(
            "{both} have the same journal for {}, so one of them holds a copy from the other run",
            ranks(&copied)
        );
        Finding::new(FindingKind::UntrustedEvidence, copied, message)
    });
    let note = identical.then(|| {
        format!(
            "{both} have identical journals with no `job` record; if one is a copy of the other, \
             this proves nothing"
        )
    });
    Ok(Overlap { finding, note })
}
