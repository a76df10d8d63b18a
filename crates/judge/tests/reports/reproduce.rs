//! The `reproduce:` line, for the stored runs with and without the commands that started them.

use std::path::Path;

use serde_json::json;
use tpgate_evidence::{Event, folder};
use tpgate_testing::files::{copy_folder, stored_releases, write_json};

use crate::*;

/// The line for a stored run whose folder is now `at`. `auto` says who chose the back end.
fn line(run: &str, at: &Path, auto: bool, controls: Vec<Finding>) -> Option<String> {
    let (mut header, mut evidence) = folder::read(&stored_releases()[0].join(run)).unwrap();
    header.arguments = ["run", "a b.json", "--out", "x"].map(String::from).into();
    (header.controls, header.injected) = (controls, None);
    for event in evidence.journals.iter_mut().flat_map(|journal| &mut journal.events) {
        if let Event::Hello(hello) = event {
            hello.why = (auto && hello.rank == Rank(1)).then(|| "no GPU".into());
        }
    }
    report::verdict(at, &header, &evidence).reproduce
}

#[test]
fn wrong_arithmetic_is_replayed_from_any_folder_and_on_the_back_end_that_was_asked_for() {
    let at = Path::new("-my run");
    let replay = format!("tpgate replay '{}' --rank 1", std::path::absolute(at).unwrap().display());
    assert_eq!(line("wrong", at, false, vec![]), Some(format!("{replay} --backend cpu")));
    assert_eq!(line("wrong", at, true, vec![]), Some(replay));
}

#[test]
fn what_one_process_cannot_show_is_run_again() {
    let (at, again) = (Path::new("none"), Some("tpgate-launch -n 3 run 'a b.json'".to_owned()));
    assert_eq!(line("killed", at, true, vec![]), again);
    let missed =
        Finding::new(FindingKind::ControlFailed(Check::Parity), [Rank(1)], "missed".into());
    assert_eq!(line("passed", at, true, vec![missed]), again);
    assert_eq!(line("passed", at, true, vec![]), None);
}

#[test]
fn the_commands_that_the_run_stored_are_used() {
    let folder = tempfile::tempdir().unwrap();
    let commands = json!({"schema": 1, "rerun": "again", "tpgate": "A=1 /opt/tpgate"});
    for (run, start) in [("killed", "again"), ("wrong", "A=1 /opt/tpgate replay /")] {
        copy_folder(&stored_releases()[0].join(run), folder.path());
        write_json(&folder.path().join("command.json"), &commands);
        let (header, evidence) = folder::read(folder.path()).unwrap();
        let line = report::verdict(folder.path(), &header, &evidence).reproduce.unwrap();
        assert!(line.starts_with(start), "{line}");
    }
}
