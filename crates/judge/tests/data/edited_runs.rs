//! A real passing run, with one of its records dropped, doubled or swapped, and sealed again.

use proptest::{prelude::*, sample::Index};
use tempfile::TempDir;
use tpgate_evidence::{
    Event, Evidence,
    folder::{self, Folder, Header},
};
use tpgate_judge::{judge, verdict::Outcome};
use tpgate_testing::files::stored_releases;

fn passing_run() -> (Header, Evidence) {
    let (header, evidence) =
        folder::read(&stored_releases().last().unwrap().join("passed")).unwrap();
    (Header { schema: tpgate_evidence::SCHEMA, ..header }, evidence)
}

/// Writes the evidence as the collector would, so that every seal is right, and judges the files.
fn resealed(header: Header, evidence: &Evidence) -> Outcome {
    let home = TempDir::new().unwrap();
    let mut written = Folder::create(Some(home.path()), header).unwrap();
    for journal in &evidence.journals {
        journal.events.iter().for_each(|event| written.append(journal.rank, event).unwrap());
    }
    written.close(None).unwrap();
    let (_, read) = folder::read(home.path()).unwrap();
    judge(&read).verdict
}

#[test]
fn a_run_that_is_only_sealed_again_still_passes() {
    let (header, evidence) = passing_run();
    assert_eq!(resealed(header, &evidence), Outcome::Pass);
}

/// The digest of the order is left out here, so that the checks themselves must miss the record.
#[test]
fn every_record_but_a_trace_is_needed_by_some_check() {
    let untraced = || {
        let (_, mut evidence) = passing_run();
        for journal in &mut evidence.journals {
            journal.events.retain(|event| !matches!(event, Event::Trace(_)));
            *journal.events.last_mut().unwrap() = Event::Done { order: None };
        }
        evidence
    };
    assert_eq!(judge(&untraced()).verdict, Outcome::Pass);
    for at in 0..untraced().journals[0].events.len() {
        for ranks in [0..1, 1..2, 2..3, 0..3] {
            let mut evidence = untraced();
            evidence.journals[ranks.clone()].iter_mut().for_each(|it| drop(it.events.remove(at)));
            assert_eq!(judge(&evidence).verdict, Outcome::Fail, "record {at} of ranks {ranks:?}");
        }
    }
}

proptest! {
    #![proptest_config(tpgate_testing::seeded())]
    #[test]
    fn dropping_doubling_or_swapping_any_record_leaves_no_pass(
        how in 0..3,
        ranks in prop::sample::select(vec![0..1, 1..2, 2..3, 0..3]),
        at: Index,
        distance: Index,
    ) {
        let (header, mut evidence) = passing_run();
        for journal in &mut evidence.journals[ranks] {
            let (count, events) = (journal.events.len(), &mut journal.events);
            let at = at.index(count);
            match how {
                0 => drop(events.remove(at)),
                1 => events.insert(at, events[at].clone()),
                _ => events.swap(at, (at + 1 + distance.index(count - 1)) % count),
            }
        }
        prop_assert_eq!(resealed(header, &evidence), Outcome::Fail);
    }
}
