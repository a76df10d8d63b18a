use std::process::{Command, Stdio};

use strum::VariantArray;
use tpgate_judge::report::terminal::{render, render_with_next_steps};

use crate::*;

fn plain(verdict: &Verdict) -> String {
    render(verdict, false)
}

#[test]
fn a_pass_has_a_line_for_each_case_and_for_what_was_not_checked() {
    let mut verdict = on_hosts("ab", vec![full_case("france"), full_case("b")], vec![]);
    verdict.cases[1].builtin_model = true;
    verdict.cases[1].checks_not_run.insert(0, skipped(Check::Parity, "off"));
    verdict.cases[1].checks_not_run.insert(0, skipped(Check::Weights, "off"));
    verdict.notes.push("a note".into());
    assert_eq!(
        plain(&verdict),
        "tpgate: 2 ranks, back end cpu, all-reduce mpi\n\
         note: a note\n\
         PASS france  3 + 2 tokens, errors up to 25% of their bounds, \"Paris\"\n\
         PASS b       3 + 2 tokens, errors up to 25% of their bounds\n\
         not checked: output (no golden)\n\
         not checked in b: weights, parity (off)\n\
         PASS: 2 of 2 cases passed"
    );
}

#[test]
fn a_small_error_is_not_rounded_to_none() {
    for (ratio, words) in
        [(0.0, "no difference measured"), (0.005, "errors below 1% of their bounds")]
    {
        let error_over_bound = vec![errors(Site::EMBED, &[Some(ratio)])];
        let case = CaseVerdict { error_over_bound, ..case("a", Outcome::Pass) };
        let wanted = format!("1 rank, back end cpu, all-reduce mpi\nPASS a  {words}\n");
        assert_has(&plain(&on_hosts("a", vec![case], vec![])), &[&wanted]);
    }
}

#[test]
fn a_failure_gives_the_cause_the_evidence_and_the_next_step() {
    let cases = vec![case("a", Outcome::Fail), case("b", Outcome::Fail), not_run("c", false)];
    let findings = ["one", "two", "three", "four"].map(|what| finding(Some("a"), &[1], what));
    let mut verdict = on_hosts("abcd", cases, findings.into());
    (verdict.injected, verdict.reproduce) = (Some("drop".into()), Some("again".into()));
    verdict.missing_ranks = vec![Rank(3)];
    assert_eq!(
        Vec::from_iter(plain(&verdict).lines().skip(1)),
        [
            "injected: drop",
            "FAIL b  it fails because the whole run did",
            "NOT RUN c  no model",
            "FAIL a  one [parity check]",
            "        evidence of one",
            "        also: two [parity check]",
            "        also: three [parity check]",
            "ranks differ in host: b on rank 1; a on rank 0; c on rank 2; 1 more",
            "reproduce: again",
            "FAIL: 0 of 3 cases passed; blamed: rank 1; missing: rank 3",
        ]
    );
    verdict.reproduce = Some("x".repeat(1001));
    verdict.ranks[3].host = "a".into();
    assert_lacks(&plain(&verdict), &["reproduce:", "xxx", "more"]);
    assert_has(&plain(&verdict), &["is long, and is in verdict.json"]);
}

#[test]
fn evidence_is_repeated_only_for_a_fault_that_may_be_another() {
    let findings = vec![
        finding(Some("a"), &[1], "first"),
        finding(Some("b"), &[1], "alike"),
        finding(Some("c"), &[0], "other rank"),
        finding(None, &[], "no rank"),
        finding(None, &[], "none again"),
    ];
    let text = plain(&verdict(vec![], findings));
    assert_has(
        &text,
        &["of first", "FAIL b  alike", "of other rank", "of no rank", "of none again"],
    );
    assert_lacks(&text, &["of alike", "also"]);
}

#[test]
fn many_findings_fit_on_a_screen() {
    let text = |count: usize| {
        let findings = (0..count).map(|at| finding(None, &[at], &format!("f{at}.")));
        plain(&verdict(vec![], findings.collect()))
    };
    assert_has(&text(19), &["evidence of f5.", "f6.", "f15.", "and 3 more, in verdict.json"]);
    assert_lacks(&text(19), &["evidence of f6.", "f16."]);
    assert_lacks(&text(16), &["more"]);
}

#[test]
fn only_a_pass_of_the_built_in_model_says_what_it_proved() {
    let built_in = |checks: &[Check]| CaseVerdict {
        builtin_model: true,
        checks_run: checks.into(),
        ..case("a", Outcome::Pass)
    };
    let text = |cases, findings| render_with_next_steps(&verdict(cases, findings), false);
    let proved = text(vec![built_in(Check::VARIANTS), built_in(&[Check::RollCall])], vec![]);
    assert_has(
        &proved,
        &["Proved", "  roll_call   every rank reported\n\nRun next", "-n 3 controls"],
    );
    assert!(proved.ends_with("\nPASS: 2 of 2 cases passed"));
    assert_lacks(&text(vec![built_in(&[])], vec![finding(None, &[], "wrong")]), &["Proved"]);
    assert_lacks(&text(vec![built_in(&[]), case("b", Outcome::Pass)], vec![]), &["Proved"]);
}

#[test]
fn the_outcome_is_coloured_on_request() {
    let text = render(&verdict(vec![case("a", Outcome::Pass)], vec![]), true);
    assert_has(&text, &["\u{1b}[1;32mPASS\u{1b}[0m a"]);
}

#[test]
#[ignore = "the next test runs this one, with and without a terminal"]
fn colour_is_on() {
    assert!(tpgate_base::colour::is_wanted());
}

#[test]
fn colour_is_used_only_where_a_person_reads_the_output() {
    const RANK: &str = "export OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1";
    for (before, redirect, wanted) in [
        ("export NO_COLOR=", "", true),
        ("export NO_COLOR=1", "", false),
        ("export TERM=dumb", "", false),
        ("true", ">/dev/null", false),
        ("exec >/dev/null", ">/dev/tty", true),
        (RANK, "", true),
        (&format!("{RANK}; exec >/dev/null"), ">/dev/tty", false),
    ] {
        let line =
            format!("{before}; (exec \"$TESTS\" --ignored colour_is_on {redirect}); exit $?");
        // `script` gives the shell a terminal.
        let mut script = Command::new("script");
        script.args(["-qec", &line, "/dev/null"]).stdin(Stdio::null()).env_clear();
        script.envs([("SHELL", "/bin/sh"), ("TERM", "xterm")]);
        let output = script.env("TESTS", std::env::current_exe().unwrap()).output().unwrap();
        assert_eq!(output.status.code(), Some(if wanted { 0 } else { 101 }), "{line}");
    }
}
