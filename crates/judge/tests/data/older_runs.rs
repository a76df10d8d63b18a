//! Run folders of earlier versions from GPUs, whose partials need not have had the reference's bits.

use serde_json::{Value, json};
use tpgate_evidence::{Check, folder};
use tpgate_judge::verdict::Verdict;
use tpgate_testing::files::{copy_folder, edit_journal, stored_releases};

use crate::Assertions;

/// Judges a release's passing run as if it had been in bf16 on another back end than its reference.
/// Each measurement of rank 1 at layer 1's MLP gets the fields of `measured`.
fn judged(release: usize, measured: Value) -> Verdict {
    let copy = tempfile::tempdir().unwrap();
    copy_folder(&stored_releases()[release].join("passed"), copy.path());
    for rank in folder::ranks_in(copy.path()).unwrap() {
        edit_journal(&folder::journal_path(copy.path(), rank), |event| {
            if let Some(setup) = event.pointer_mut("/model/setup") {
                (setup["same_kernels"], setup["numerics"]["precision"]) =
                    (json!(false), json!("bf16"));
            }
            let all = event.pointer_mut("/window/parity").and_then(Value::as_array_mut);
            for it in all.into_iter().flatten().filter(|it| it["subject"] == 1) {
                if it["site"] == json!({"layer": 1, "op": "mlp"}) {
                    (it["error"]["peaks"], it["error"]["median"]) =
                        (measured["peaks"].clone(), measured["median"].clone());
                    it["phases"] = measured["phases"].clone();
                }
            }
        });
    }
    tpgate_judge::judge(&folder::read(copy.path()).unwrap().1)
}

#[test]
fn version_1_fails_on_a_large_error_and_is_otherwise_not_checked() {
    let with = |peak: f32, median: f32| judged(0, json!({"peaks": [[2, peak]], "median": median}));
    let small = with(0.05, 1e-3);
    assert!(small.findings.is_empty() && !small.cases[0].checks_run.contains(&Check::Parity));
    assert!(small.notes.iter().any(|note| note.contains("version 1")));
    with(0.2, 1e-3).blames(Check::Parity, &[1]);
    with(0.05, 1e-2).blames(Check::Parity, &[1]);
}

#[test]
fn version_2_is_held_to_the_yardsticks_that_it_measured() {
    for statistic in ["errors", "factors", "steady"] {
        let with = |yardstick: f32| {
            let reading = |value| json!({"position": 2, "value": value, "yardstick": yardstick});
            let mut phase = json!({"errors": [], "factors": [], "steady": reading(0.0)});
            phase[statistic] =
                if statistic == "steady" { reading(0.02) } else { json!([reading(0.02)]) };
            judged(1, json!({"peaks": [[2, 0.02]], "median": 0, "phases": [phase]}))
        };
        with(0.015).passes().checks_fully(Check::Parity);
        with(0.01).blames(Check::Parity, &[1]);
    }
}
