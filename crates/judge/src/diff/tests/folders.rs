//! Run folders on disk: whether each holds one sound run, and whether the two are two runs.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};
use tempfile::TempDir;
use tpgate_evidence::{Hello, RunId, folder::journal_path, trace::Floats};
use tpgate_testing::files::{
    copy_folder, edit_journal, merged, read_json, sealed, stored_releases, write_json,
};

use super::*;

/// Writes a tapped run. Each rank has a host, and a record that ends its journal.
fn tapped(ranks: &[(&str, Value)]) -> TempDir {
    let (folder, world) = (TempDir::new().unwrap(), ranks.len());
    write_json(&folder.path().join("run.json"), &json!({"schema": 1, "id": "tap", "world": world}));
    for (rank, (host, last)) in Rank::all(world).zip(ranks) {
        let host = host.to_string();
        let hello = Hello { schema: 1, run_id: RunId::Tap, rank, world, host, ..Hello::default() };
        let records = [
            json!({"hello": hello}),
            json!({"model": {"setup": {"numerics": {"precision": "fp32", "exact": false}}}}),
            json!({"case": {"name": "case"}}),
            json!({"fed": [5]}),
            json!({"trace": {"module": "layers.0.mlp", "start": 0, "result": Floats(row(0.0).0.into())}}),
            last.clone(),
        ];
        fs::write(journal_path(folder.path(), rank), sealed(&records)).unwrap();
    }
    folder
}

/// A `job` record for a recording that took five seconds.
fn job(started: f64, ids: Value) -> Value {
    json!({"job": merged(json!({"started": started, "ended": started + 5.0}), &ids)})
}

fn at(started: f64) -> Value {
    job(started, json!({}))
}

/// A record that `diff` ignores, in place of the `job` record that older taps do not write.
fn no_job() -> Value {
    json!({"done": {}})
}

fn read(folder: impl AsRef<Path>) -> Run {
    Run::new(tpgate_evidence::traced::TracedFolder::read_with_traces(folder.as_ref()).unwrap())
}

/// The ranks whose journals are found to be from another run.
fn strays(ranks: &[(&str, Value)]) -> Vec<usize> {
    let run = read(tapped(ranks));
    let Some((check, strays, ..)) = cause(&read(tapped(&[("a", at(1.0))])), &run) else {
        return Vec::new();
    };
    assert_eq!((check, run.journals.len()), (Check::RollCall, ranks.len() - strays.len()));
    assert!(strays.iter().all(|&rank| !run.journals.contains_key(&Rank(rank))));
    strays
}

fn stored(name: &str) -> PathBuf {
    stored_releases()[0].join(name)
}

fn copy_of(folder: impl AsRef<Path>) -> TempDir {
    let copy = TempDir::new().unwrap();
    copy_folder(folder.as_ref(), copy.path());
    copy
}

/// The stored run that passed, as if it had been run again, with `edit` applied to its records.
fn run_again(edit: impl Fn(&mut Value)) -> TempDir {
    let copy = copy_of(stored("passed"));
    let header = copy.path().join("run.json");
    write_json(&header, &merged(read_json(&header), &json!({"id": "again"})));
    for rank in Rank::all(3) {
        edit_journal(&journal_path(copy.path(), rank), |record| {
            record.pointer_mut("/hello/run_id").into_iter().for_each(|id| *id = json!("again"));
            edit(record);
        });
    }
    copy
}

#[test]
fn a_run_is_named_by_its_folder() {
    assert_eq!(read(stored("passed")).label, stored("passed").display().to_string());
}

#[test]
fn a_run_that_failed_its_own_checks_fails_with_its_own_finding() {
    let good = read(stored("passed"));
    assert_eq!(cause(&good, &read(run_again(|_| ()))), None);
    let shared = read(run_again(|record| {
        if let Some(hello) = record.get_mut("hello") {
            hello["device"] = json!(format!("GPU-{}", hello["rank"].as_u64().unwrap().min(1)));
        }
    }));
    for [a, b] in [[&good, &shared], [&shared, &good]] {
        assert_eq!(verdict(a, b).findings[0].kind, Some(FindingKind::SharedGpu));
        assert_reports(a, b, Outcome::Fail, &["failed its own checks", "0 of 1 cases passed"]);
    }
    let idle = edited(shared, |_, sequence| sequence.sites.clear());
    assert_reports(&good, &idle, Outcome::Fail, &["failed its own checks", "nothing to compare"]);
}

#[test]
fn the_place_where_the_runs_diverge_comes_before_a_runs_own_finding() {
    let findings = verdict(&read(stored("passed")), &read(stored("wrong"))).findings;
    let kinds: Vec<_> = findings.iter().flat_map(|finding| finding.kind).collect();
    assert_eq!(kinds, [FindingKind::TraceDiffers, FindingKind::WrongPartial]);
}

#[test]
fn a_run_is_not_compared_with_itself_under_any_name() {
    let (new, old) = (tapped(&[("a", at(1.0)), ("a", at(1.0))]), tapped(&[("a", no_job())]));
    let refused = |a: &Path, b: &Path| {
        assert_refused(compared(&read(a), &read(b), None), &["are the same run"]);
    };
    for folder in [&stored("passed"), &stored("wrong"), new.path(), old.path()] {
        let links = TempDir::new().unwrap();
        symlink(folder, links.path().join("link")).unwrap();
        refused(folder, folder);
        refused(folder, &links.path().join("link"));
        refused(folder, &folder.join("..").join(folder.file_name().unwrap()));
        if folder != old.path() {
            refused(folder, copy_of(folder).path());
        }
    }
}

#[test]
fn identical_journals_without_a_job_record_may_be_two_runs() {
    let [a, b] = [(); 2].map(|()| tapped(&[("a", no_job()), ("a", no_job())]));
    let words = ["if one is a copy of the other", "nothing shows that they are from one run"];
    assert_reports(&read(&a), &read(&b), Outcome::Pass, &words);
    let [c, d] = ["c", "d"].map(|host| tapped(&[(host, no_job())]));
    assert_eq!(verdict(&read(&c), &read(&d)).notes.len(), 1);
}

#[test]
fn a_journal_that_both_folders_have_is_blamed() {
    let [a, b] = [1.0, 2.0].map(|started| tapped(&[("a", at(started)), ("a", at(1.0))]));
    assert_eq!(cause(&read(&a), &read(&b)), Some((Check::RollCall, vec![1], None, None)));
}

#[test]
fn a_journal_that_was_recorded_at_another_time_is_from_another_run() {
    let gaps =
        [("a", None, 1.0), ("b", None, 10.0), ("a", Some("7"), 1.0), ("b", Some("7"), 600.0)];
    for (host, id, allowed) in gaps {
        let record = |started| job(started, json!({"launcher_id": id}));
        let after = |gap: f64| strays(&[("a", record(1005.0 + gap)), (host, record(1000.0))]);
        assert_eq!((after(allowed), after(allowed + 0.5)), (vec![], vec![1]));
    }
    assert_eq!(strays(&[("a", at(0.0)), ("a", at(99.0))]), [0]);
    assert_eq!(strays(&[("a", at(0.0)), ("a", at(99.0)), ("a", at(0.0))]), [1]);
    assert_eq!(strays(&[("a", at(99.0)), ("b", at(99.0)), ("b", at(90.0))]), [2]);
    assert_eq!(strays(&[("a", at(0.0)), ("a", at(50.0)), ("a", at(99.0))]), [0, 1]);
}

#[test]
fn a_journal_with_other_ids_is_from_another_run() {
    for (key, ours, theirs) in [
        ("run_id", json!("x"), json!("y")),
        ("launcher_id", json!("x"), json!("y")),
        ("earlier_taps", json!(1), json!(0)),
    ] {
        let with = |started, id: &Value| ("a", job(started, json!({key: id})));
        assert!(strays(&[with(2.0, &ours), with(1.0, &ours)]).is_empty());
        assert_eq!(strays(&[with(2.0, &ours), with(1.0, &theirs)]), [1]);
        assert_eq!(strays(&[with(2.0, &ours), with(1.0, &Value::Null)]), [1]);
    }
    assert_eq!(strays(&[("a", at(1.0)), ("a", no_job())]), [1]);
    assert_eq!(strays(&[("a", at(1.0)), ("a", no_job()), ("a", no_job())]), [0]);
    let named = |started| ("a", job(started, json!({"run_id": "x"})));
    assert!(strays(&[named(0.0), named(9999.0)]).is_empty(), "a run id outweighs the clocks");
}

#[test]
fn an_error_or_a_missing_or_misplaced_journal_is_blamed_on_its_rank() {
    let good = read(tapped(&[("a", at(1.0))]));
    let crashed = tapped(&[("a", no_job()), ("a", json!({"runtime": "out of memory"}))]);
    assert_eq!(cause(&good, &read(&crashed)), Some((Check::Runtime, vec![1], None, None)));
    let [first, second] = [0, 1].map(|rank| journal_path(crashed.path(), Rank(rank)));
    fs::copy(first, &second).unwrap();
    assert_reports(&good, &read(&crashed), Outcome::Fail, &["is not that of rank 1"]);
    fs::remove_file(second).unwrap();
    assert_reports(&good, &read(&crashed), Outcome::Fail, &["left no journal", "missing: rank 1"]);
    let killed = read(stored("killed"));
    assert_eq!(killed.findings[0].kind, Some(FindingKind::Interrupted));
    assert_eq!(verdict(&good, &killed).verdict, Outcome::Fail);
    let wrong = verdict(&read(stored("passed")), &read(stored("wrong")));
    assert!(wrong.injected.is_some_and(|fault| fault.contains("rank=1")));
}
