use crate::*;

fn summary(verdict: &Verdict) -> String {
    published(verdict, "summary.md")
}

#[test]
fn a_pass_is_a_heading_and_a_table() {
    assert_eq!(
        summary(&verdict(vec![full_case("a|b")], vec![])),
        "## tpgate: PASS\n\n\
         1 of 1 cases passed. World size 2, back end `cpu`, all-reduce `mpi`.\n\n\
         ### Cases\n\n\
         | case | verdict | prompt + new tokens | prefill + decode, ms | error over bound | not run |\n\
         | --- | --- | --- | --- | --- | --- |\n\
         | `a\\|b` | pass | 3 + 2 | 1000 + 200 | 2.5e-1 | output: `no golden` |\n"
    );
}

#[test]
fn a_failure_starts_with_its_cause_and_lists_failed_cases_first() {
    let cases =
        vec![full_case("p"), not_run("n", false), not_run("e", true), case("f", Outcome::Fail)];
    let findings = vec![finding(Some("f"), &[1], "one"), finding(None, &[], "two")];
    let mut verdict = on_hosts("ab", cases, findings);
    (verdict.reproduce, verdict.notes) = (Some("again".into()), vec!["a note".into()]);
    assert_has(
        &summary(&verdict),
        &[
            "## tpgate: FAIL\n\n1 of 4 cases passed",
            "**Blamed:** rank 1\n\n### parity in `f`\n\n```text\none\nevidence of one\n```",
            "### Reproduce\n\n```text\nagain\n```",
            "| `f` | **FAIL**",
            "| `n` | **NOT RUN**",
            "| `e` | not run, excused",
            "| `p` | pass",
            "### parity\n\n```text\ntwo",
            "### What differs between ranks",
            "| `host` | `b` | rank 1 |",
            "| `a note` |",
        ],
    );
    verdict.reproduce = Some("x".repeat(2001));
    assert_has(&summary(&verdict), &["### Reproduce\n\nThe command is long"]);
}

#[test]
fn users_text_cannot_end_the_code_that_holds_it() {
    let mut verdict = verdict(vec![], vec![finding(None, &[], "````")]);
    verdict.notes = ["a`b", " a", "", "a``b`"].map(String::from).into();
    let notes = "| `` a`b `` |\n| `  a ` |\n|  |\n| ``` a``b` ``` |";
    assert_has(&summary(&verdict), &["\n`````text\n````\n", "\n`````\n", notes]);
}

#[test]
fn what_is_left_out_is_counted() {
    let text = |count| summary(&verdict(vec![], vec![finding(None, &[], "wrong"); count]));
    assert_has(&text(13), &["And 3 more, in `verdict.json`."]);
    assert_eq!(text(13).matches("### parity").count(), 10);
    assert_lacks(&text(10), &["more"]);
}
