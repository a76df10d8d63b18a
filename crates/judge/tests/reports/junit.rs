use crate::*;

fn xml(verdict: &Verdict) -> String {
    published(verdict, "junit.xml")
}

#[test]
fn a_pass_has_green_tests_with_their_times_and_an_excused_case_is_skipped() {
    let endless = Timing { prefill_ms: f64::INFINITY, ..Timing::default() };
    let odd = CaseVerdict { timing: endless, ..case("odd", Outcome::Pass) };
    let text = xml(&verdict(vec![full_case("a"), full_case("b"), odd, not_run("e", true)], vec![]));
    assert_has(
        &text,
        &[
            r#"tests="4" skipped="1" errors="0" failures="0" time="2.460""#,
            r#"<testcase name="a" classname="tpgate" time="1.230">"#,
            "text: Paris\noutput not checked: no golden",
            r#"name="odd" classname="tpgate" time="0.000""#,
            r#"<skipped message="not run: no model""#,
        ],
    );
    assert_lacks(&text, &["<failure", "<error", "(run)"]);
}

#[test]
fn each_failed_case_has_its_own_findings_and_the_first_has_the_command() {
    let cases = ["a", "b", "c"].map(|name| case(name, Outcome::Fail));
    let findings = vec![finding(Some("a"), &[1], "one"), finding(Some("b"), &[0], "two")];
    let mut verdict = verdict(cases.into(), findings);
    verdict.reproduce = Some("again".into());
    assert_has(
        &xml(&verdict),
        &[
            r#"tests="3" skipped="0" errors="0" failures="3""#,
            "message=\"one\" type=\"parity\">one\nevidence of one\nreproduce: again</failure>",
            "message=\"two\" type=\"parity\">two\nevidence of two</failure>",
            "message=\"one\" type=\"parity\">reproduce: again</failure>",
        ],
    );
}

#[test]
fn a_failure_that_no_case_shows_gets_a_test_of_its_own() {
    let has_own_test = |cases, findings| xml(&verdict(cases, findings)).contains("\"(run)\"");
    let (failed, passed) = (case("a", Outcome::Fail), case("a", Outcome::Pass));
    assert!(has_own_test(vec![failed.clone()], vec![finding(None, &[], "wrong")]));
    assert!(has_own_test(vec![passed], vec![finding(Some("a"), &[], "wrong")]));
    assert!(has_own_test(vec![not_run("e", true)], vec![]));
    assert!(!has_own_test(vec![not_run("n", false)], vec![]));
    assert!(!has_own_test(vec![failed, not_run("n", false)], vec![]));
}
