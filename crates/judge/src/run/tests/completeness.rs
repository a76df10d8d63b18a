//! Tests that a pass needs all of the evidence, and that losing evidence never hides a failure.

use proptest::prelude::*;
use tpgate_base::{ids::Rank, progress::Progress};
use tpgate_evidence::{Check, Event, Evidence, Incident, IncidentKind, PlannedCase};

use super::fixtures::*;
use crate::{judge, report, verdict::Outcome};

#[test]
fn clean_evidence_passes_with_every_check_run() {
    let mut evidence = clean(3);
    edit!(evidence, [0], Hello(hello) => hello.why = Some("no GPU".into()));
    let verdict = judge(&evidence);
    let case = &verdict.cases[0];
    assert_eq!([verdict.verdict, case.verdict], [Outcome::Pass; 2]);
    assert_eq!((case.checks_run.len(), verdict.world_size, verdict.ranks.len()), (8, 3, 3));
    assert_eq!((&*verdict.backend, &*verdict.collective), ("cpu", "mpi"));
    assert_eq!((&case.token_ids, &*case.text), (&ids([1, 2]), "Paris, France"));
    assert_eq!(case.prompt_token_ids.len(), PROMPT);
    assert_eq!(verdict.notes, ["--backend auto chose cpu: no GPU", "a note"]);
}

#[test]
fn a_check_that_cannot_work_or_is_turned_off_is_listed_as_not_run() {
    let not_run = |evidence: &Evidence| {
        let verdict = judge(evidence);
        assert_eq!(verdict.verdict, Outcome::Pass);
        verdict.cases[0].checks_not_run.iter().map(|entry| entry.check).collect::<Vec<_>>()
    };
    assert_eq!(not_run(&clean(1)), [Check::Collective]);
    let (mut evidence, skipped) = (clean(2), [Check::Weights, Check::Collective, Check::Parity]);
    edit!(evidence, 0..2, Agenda(agenda) => agenda.skipped = skipped.into());
    evidence.journals.iter_mut().for_each(|journal| {
        journal.events.retain(|event| !matches!(event, Event::Window(_) | Event::Weights(_)))
    });
    assert_eq!(not_run(&evidence), skipped);
}

#[test]
fn losing_or_doubling_any_one_record_fails_the_run_and_names_its_rank() {
    for (rank, at) in
        (0..3).flat_map(|rank| (0..clean(3).journals[0].events.len()).map(move |at| (rank, at)))
    {
        let (mut short, mut long) = (clean(3), clean(3));
        let event = short.journals[rank].events.remove(at);
        long.journals[rank].events.insert(at, event);
        for edited in [short, long] {
            assert_eq!(judge(&edited).blamed_ranks, [Rank(rank)], "record {at}");
        }
    }
}

#[test]
fn every_rank_site_and_token_must_be_measured_and_not_by_that_rank_alone() {
    let without = |checker: usize, change: fn(&mut tpgate_evidence::Window)| {
        let mut evidence = clean(3);
        edit!(evidence, [checker], Window(window) => change(window));
        evidence
    };
    let lacking = without(1, |window| window.parity.clear());
    fails(&lacking, Check::RollCall, &[0], "gave no measurements");
    assert_eq!(judge(&lacking).missing_ranks, [Rank(0)]);
    let one_site = without(0, |window| window.parity.retain(|it| (it.site, it.rank.0) != (MLP, 2)));
    fails(&one_site, Check::RollCall, &[2], "");
    fails(&without(0, |window| window.parity[1].rows -= 1), Check::RollCall, &[1], "");
    fails(&without(0, |window| drop(window.sums.pop())), Check::RollCall, &[0, 1, 2], "");
    fails(&without(0, |window| window.sums[0].error.rows -= 1), Check::RollCall, &[0, 1, 2], "");
    for evidence in [
        with!(ALL, Weights(weights) => weights.files.clear()),
        with!(ALL, Weights(weights) => weights.shards.truncate(1)),
    ] {
        fails(&evidence, Check::RollCall, &ALL, "digests of its weights");
    }
}

#[test]
fn every_tensor_of_a_shard_needs_a_checker_on_another_rank() {
    // Rank 0 has read rank 1's shard. It makes no difference which other rank reads a tensor.
    let (mut evidence, mut taken) = (clean(3), None);
    edit!(evidence, [0], Weights(weights) => taken = weights.shards[1].1.remove_entry("o"));
    fails(&evidence, Check::RollCall, &[1], "digests of its weights");
    let reading = (tpgate_base::ids::Rank(1), taken.into_iter().collect());
    edit!(evidence, [2], Weights(weights) => weights.shards.push(Clone::clone(&reading)));
    assert!(passes(&evidence));
}

#[test]
fn a_case_that_did_not_run_fails_the_gate_unless_it_is_excused() {
    let beside = |excuse: Option<&str>, cannot_run: Option<&str>| {
        let (excuse, cannot_run) = (excuse.map(str::to_owned), cannot_run.map(str::to_owned));
        let mut evidence = clean(2);
        let planned =
            PlannedCase { name: "b".into(), excuse, cannot_run, ..PlannedCase::default() };
        edit!(evidence, 0..2, Agenda(agenda) => agenda.cases.push(planned.clone()));
        evidence
    };
    let outcomes = |evidence: &Evidence| {
        (judge(evidence).verdict, judge(evidence).cases.last().unwrap().verdict)
    };
    assert_eq!(outcomes(&beside(None, Some("no model"))), (Outcome::Fail, Outcome::NotRun));
    let mut excused = beside(Some("gated"), Some("no model"));
    assert_eq!(judge(&excused).cases[1].why.as_deref(), Some("no model (allowed: gated)"));
    assert_eq!(outcomes(&excused), (Outcome::Pass, Outcome::NotRun));
    fails(&beside(Some("gated"), None), Check::RollCall, &[0, 1], "no rank reported");
    edit!(excused, 0..2, Agenda(agenda) => agenda.cases.remove(0));
    fails(&excused, Check::RollCall, &[], "no case ran");
}

fn with_incident(mut evidence: Evidence, kind: IncidentKind, kept: usize) -> Evidence {
    let last = Progress {
        case: Some("france".into()),
        chunk: Some((1, 3)),
        site: Some(MLP),
        ..Progress::default()
    };
    evidence.incident =
        Some(Incident { kind, ranks: vec![Rank(2)], progress: vec![None, None, Some(last)] });
    evidence.journals.iter_mut().for_each(|journal| journal.events.truncate(kept));
    evidence
}

#[test]
fn a_death_blames_only_the_dead_rank_and_keeps_the_cases_already_judged() {
    for kept in 0..18 {
        let evidence = with_incident(clean(4), IncidentKind::Died, kept);
        let words = "died\nlast known: case france, chunk 1 of 3, layer 0 mlp";
        let cause = fails(&evidence, Check::RollCall, &[2], words);
        assert_eq!((cause.site(), cause.chunk), (Some(MLP), Some(1)));
        assert_eq!(cause.case.as_deref(), Some("france"));
        let verdict = judge(&evidence);
        assert_eq!((verdict.missing_ranks, verdict.findings.len()), (vec![Rank(2)], 1));
        let is_kept = verdict.cases.first().is_some_and(|case| case.verdict == Outcome::Pass);
        assert_eq!(is_kept, kept == 17);
    }
    let mut stuck = with_incident(clean(4), IncidentKind::Deadlock(1.0), 9);
    fails(&stuck, Check::Collective, &[2], "inside one collective call");
    assert_eq!(judge(&stuck).missing_ranks, [Rank(2)]);
    stuck.incident.as_mut().unwrap().ranks = Rank::all(4).collect();
    stuck.journals[1].events.push(Event::Runtime("its GPU is gone".into()));
    fails(&stuck, Check::Runtime, &[1], "its GPU is gone");
    assert!(judge(&stuck).missing_ranks.is_empty());
    let wrong = wrong_at_mlp(error(0, 1.0));
    fails(&with_incident(wrong, IncidentKind::Died, 17), Check::Parity, &[1], "");
    let mut error_after_death = with_incident(clean(4), IncidentKind::Died, 9);
    error_after_death.journals[1].events.push(Event::Runtime("peer is gone".into()));
    fails(&error_after_death, Check::RollCall, &[2], "died");
}

#[test]
fn a_damaged_journal_or_an_error_beside_a_pass_fails() {
    let mut damaged = clean(3);
    damaged.journals[1].damage = Some("it was changed".into());
    fails(&damaged, Check::RollCall, &[1], "it was changed");
    let unfinished = with_incident(damaged, IncidentKind::Unfinished, 18);
    fails(&unfinished, Check::RollCall, &[2], "unfinished");
    for at in 0..=18 {
        let mut evidence = clean(3);
        evidence.journals[1].events.insert(at, Event::Runtime("Xid 79".into()));
        let cause = fails(&evidence, Check::Runtime, &[1], "Xid 79");
        assert_eq!(cause.case.is_some(), at == 4 || (6..=16).contains(&at), "record {at}");
    }
}

#[test]
fn a_straggler_is_reported_and_fails_nothing() {
    let notes = |busy_ms| {
        let mut evidence = clean(5);
        edit!(evidence, [3], Output(output) => output.busy_ms = busy_ms);
        edit!(evidence, [0], Output(output) => output.busy_ms = 1.0);
        assert_eq!(judge(&evidence).verdict, Outcome::Pass);
        judge(&evidence).notes.join("\n")
    };
    assert!(notes(2501.0).contains(
        "rank 3 (node3, cpu) is a straggler in france: busy for up to 2501 ms, where 1000 ms"
    ));
    assert!(!notes(2500.0).contains("straggler"));
}

#[test]
fn the_report_on_1024_ranks_fits_one_screen() {
    let mut evidence = clean(1024);
    for rank in (0..1024).step_by(3) {
        edit!(evidence, [rank], Case(case) => case.prompt[rank % 20].0 += rank as u32 + 1);
    }
    let verdict = judge(&evidence);
    assert_eq!(verdict.blamed_ranks.len(), 342);
    assert!(report::terminal::render(&verdict, false).lines().count() <= 24);
}

/// Evidence with one of seven faults, each of which shows in only one kind of record.
fn faulty(which: usize) -> Evidence {
    let mut evidence = clean(3);
    match which {
        0 => set_parity_error(&mut evidence, 2, MLP, error(3, 0.5)),
        1 => edit!(evidence, [1], Case(case) => case.prompt[0].0 += 1),
        2 => edit!(evidence, [1], Receipt(receipt) => receipt.digest.0 += 1),
        3 => edit!(evidence, [2], Weights(weights) => weights.files.pop_first()),
        4 => edit!(evidence, [0], Link(probes) => probes[0].wrong = 1),
        5 => edit!(evidence, [0], Window(window) => window.sums[0].error = peak(0, 1.0)),
        _ => edit!(evidence, 0..3, Output(output) => output.picks[0].own.0 += 1),
    }
    evidence
}

proptest! {
    #![proptest_config(tpgate_testing::seeded())]
    #[test]
    fn removing_or_moving_evidence_never_turns_a_failure_into_a_pass(
        which in 0..7usize,
        changes in prop::collection::vec(
            (0..4usize, 0..3usize, any::<prop::sample::Index>(), any::<prop::sample::Index>()),
            1..5,
        ),
    ) {
        let mut evidence = faulty(which);
        for (how, rank, at, to) in changes {
            let events = &mut evidence.journals[rank].events;
            let count = events.len().max(1);
            match how {
                _ if events.is_empty() => {}
                0 => drop(events.remove(at.index(count))),
                1 => events.truncate(at.index(count)),
                2 => events.swap(at.index(count), to.index(count)),
                _ => {
                    let kind = std::mem::discriminant(&events[at.index(count)]);
                    for journal in &mut evidence.journals {
                        journal.events.retain(|event| std::mem::discriminant(event) != kind);
                    }
                }
            }
        }
        prop_assert_eq!(judge(&evidence).verdict, Outcome::Fail);
    }
}

#[test]
fn a_rank_that_leaves_out_a_case_is_named_once_and_no_check_claims_to_have_run() {
    let mut evidence = clean(3);
    evidence.journals[1].events.drain(5..17);
    fails(&evidence, Check::RollCall, &[1], "gave no receipt");
    let verdict = judge(&evidence);
    assert_eq!(verdict.findings.len(), 1);
    assert_eq!(verdict.cases[0].checks_run, [Check::RollCall, Check::Runtime]);
    evidence.journals.remove(1);
    assert!(fails(&evidence, Check::RollCall, &[1], "").message.starts_with("rank 1 never"));
    assert_eq!(judge(&evidence).findings.len(), 1);
}

#[test]
fn runs_must_be_numbered_in_order_and_traces_may_come_between() {
    let mut evidence = clean(3);
    let trace = serde_json::from_str(r#"{"module": "mlp", "start": 0}"#).unwrap();
    evidence.journals[1].events.insert(8, Event::Trace(trace));
    assert_eq!(judge(&evidence).verdict, Outcome::Pass);
    edit!(evidence, [1], Run(run) => *run = 0);
    fails(&evidence, Check::RollCall, &[1], "out of place");
}

#[test]
fn an_incident_comes_after_finished_cases_and_after_the_error_that_stalled_the_rest() {
    let unfinished = wrong_at_mlp(error(0, 1.0));
    fails(&with_incident(unfinished, IncidentKind::Deadlock(1.0), 9), Check::Collective, &[2], "");
    let mut second = wrong_at_mlp(error(0, 1.0));
    let cannot_run = Some("no model".into());
    let skipped = PlannedCase { name: "b".into(), cannot_run, ..PlannedCase::default() };
    edit!(second, 0..4, Agenda(agenda) => agenda.cases.insert(0, skipped.clone()));
    fails(&with_incident(second, IncidentKind::Died, 17), Check::Parity, &[1], "");
    for (kind, check, rank) in
        [(IncidentKind::Deadlock(1.0), Check::Runtime, 1), (IncidentKind::Died, Check::RollCall, 2)]
    {
        for kept in [2, 17] {
            let mut evidence = with_incident(clean(4), kind.clone(), kept);
            evidence.journals[1].events.push(Event::Runtime("its GPU is gone".into()));
            fails(&evidence, check, &[rank], "");
        }
    }
}
