//! The run folders that each release wrote must still be judged as they were then.

use std::{fs, path::Path};

use serde_json::{Value, json};
use tempfile::TempDir;
use tpgate_evidence::{Check, folder, traced::TracedFolder};
use tpgate_judge::{
    diff, report,
    verdict::{UsersText, Verdict},
};
use tpgate_testing::files::{copy_folder, read_json, stored_releases};

use crate::Assertions;

fn check(run: &Path) -> Verdict {
    let (header, evidence) = folder::read(run).unwrap();
    report::verdict(run, &header, &evidence)
}

fn compare(a: &Path, b: &Path) -> Verdict {
    let [a, b] = [a, b].map(|run| diff::Run::new(TracedFolder::read_with_traces(run).unwrap()));
    diff::compare([&a, &b], None, None, UsersText::Shown).unwrap()
}

/// The fields that may never change. A later release may reword messages and add fields.
fn essentials(verdict: &Value) -> Value {
    let pick = |object: &Value, keys: &[&str]| -> Value {
        keys.iter().map(|&key| (key, object.get(key).expect(key).clone())).collect()
    };
    let each = |list: &str, keys: &[&str]| -> Value {
        verdict[list].as_array().unwrap().iter().map(|item| pick(item, keys)).collect()
    };
    let place = ["check", "case", "ranks", "layer", "op", "chunk", "token_index"];
    let result =
        ["name", "verdict", "prompt_token_ids", "token_ids", "logits_digest", "checks_run"];
    json!({
        "run": pick(verdict, &["verdict", "world_size", "missing_ranks", "blamed_ranks"]),
        "findings": each("findings", &place),
        "cases": each("cases", &result),
    })
}

#[test]
fn a_stored_run_gets_the_verdict_that_it_had() {
    for release in stored_releases() {
        for (name, outcome) in [("passed", "pass"), ("wrong", "fail"), ("killed", "fail")] {
            let run = release.join(name);
            let (now, then) = (json!(check(&run)), read_json(&run.join("verdict.json")));
            assert_eq!(now["verdict"], outcome, "{}", run.display());
            assert_eq!(essentials(&now), essentials(&then), "{}", run.display());
        }
    }
}

#[test]
fn a_stored_run_agrees_with_the_next_release_and_differs_from_the_wrong_one() {
    for pair in stored_releases().windows(2) {
        compare(&pair[0].join("passed"), &pair[1].join("passed")).passes();
    }
    for release in stored_releases() {
        let passed = release.join("passed");
        compare(&passed, &release.join("wrong")).blames(Check::Parity, &[1]);
    }
}

#[test]
fn a_damaged_journal_is_blamed_on_its_rank_by_both_check_and_diff() {
    const JOURNAL: &str = "rank-1.jsonl";
    for release in stored_releases() {
        let passed = release.join("passed");
        let journal = |run| fs::read_to_string(release.join(run).join(JOURNAL)).unwrap();
        let whole = journal("passed");
        let lines: Vec<&str> = whole.split_inclusive('\n').collect();
        for (damage, replacement) in [
            ("removed", None),
            ("cut short", Some(lines[..lines.len() - 3].concat())),
            ("from another run", Some(journal("wrong"))),
        ] {
            println!("{}: the journal is {damage}", release.display());
            let copy = TempDir::new().unwrap();
            copy_folder(&passed, copy.path());
            match replacement {
                Some(text) => fs::write(copy.path().join(JOURNAL), text).unwrap(),
                None => fs::remove_file(copy.path().join(JOURNAL)).unwrap(),
            }
            check(copy.path()).blames(Check::RollCall, &[1]);
            let other = stored_releases().into_iter().find(|other| *other != release).unwrap();
            compare(&other.join("passed"), copy.path()).blames(Check::RollCall, &[1]);
        }
    }
}
