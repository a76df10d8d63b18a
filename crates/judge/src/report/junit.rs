//! JUnit XML: a test for each case, and one more for what went wrong outside any case.

use std::time::Duration;

use anyhow::Result;
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};
use tpgate_base::text::printable;
use tpgate_evidence::Finding;

use crate::verdict::{CaseVerdict, Outcome, Verdict};

pub fn render(verdict: &Verdict) -> Result<String> {
    let mut suite = TestSuite::new("tpgate");
    let world = verdict.world_size.to_string();
    let facts = [
        ("world_size", &world),
        ("backend", &verdict.backend),
        ("collective", &verdict.collective),
    ];
    for (name, value) in
        facts.into_iter().chain(verdict.injected.iter().map(|spec| ("injected", spec)))
    {
        suite.add_property((name, printable(value).as_str()));
    }
    let cases: Vec<TestCase> = verdict.cases.iter().map(|case| test(verdict, case)).collect();

    let is_homeless = |finding: &&Finding| {
        let failed = |case: &&CaseVerdict| case.verdict == Outcome::Fail;
        !verdict.cases.iter().filter(failed).any(|case| finding.case.as_ref() == Some(&case.name))
    };
    let homeless: Vec<&Finding> = verdict.findings.iter().filter(is_homeless).collect();
    let red = cases.iter().any(|case| matches!(case.status, TestCaseStatus::NonSuccess { .. }));
    if !homeless.is_empty() || (verdict.verdict != Outcome::Pass && !red) {
        let mut run = TestCase::new("(run)", failure(verdict, &homeless));
        run.set_classname("tpgate");
        suite.add_test_case(run);
    }
    suite.set_time(
        cases.iter().filter_map(|case| case.time).fold(Duration::ZERO, Duration::saturating_add),
    );
    suite.add_test_cases(cases);
    if !verdict.notes.is_empty() {
        suite.set_system_out(lines(verdict.notes.iter().map(String::as_str)));
    }
    Ok(Report::new("tpgate").add_test_suite(suite).to_string()?)
}

fn lines<'a>(lines: impl IntoIterator<Item = &'a str>) -> String {
    lines.into_iter().map(printable).collect::<Vec<_>>().join("\n")
}

fn failure(verdict: &Verdict, findings: &[&Finding]) -> TestCaseStatus {
    let mut status = TestCaseStatus::non_success(NonSuccessKind::Failure);
    // A case may fail through a finding of the whole run.
    match findings.first().copied().or(verdict.findings.first()) {
        Some(cause) => {
            status.set_type(cause.check.to_string()).set_message(printable(cause.cause()))
        }
        None => status.set_message("the gate failed; see verdict.json"),
    };
    let reproduce = verdict.reproduce.as_ref().map(|command| format!("reproduce: {command}"));
    let evidence = findings.iter().flat_map(|finding| finding.message.lines());
    status.set_description(lines(evidence.chain(reproduce.as_deref())));
    status
}

fn test(verdict: &Verdict, case: &CaseVerdict) -> TestCase {
    let own = verdict.findings.iter().filter(|finding| finding.case.as_ref() == Some(&case.name));
    let status = match case.verdict {
        Outcome::Pass => TestCaseStatus::success(),
        Outcome::Fail => failure(verdict, &own.collect::<Vec<_>>()),
        Outcome::NotRun => {
            // CI shows a skip as green, which only an excused case may be.
            let mut status = match case.excused {
                true => TestCaseStatus::skipped(),
                false => TestCaseStatus::non_success(NonSuccessKind::Error),
            };
            let why = printable(case.why.as_deref().unwrap_or("no reason was given"));
            status.set_type("not_run").set_message(format!("not run: {why}"));
            status
        }
    };
    let mut test = TestCase::new(printable(&case.name), status);
    let seconds = (case.timing.prefill_ms + case.timing.decode_ms + case.timing.checks_ms) / 1e3;
    test.set_classname("tpgate").set_time(Duration::try_from_secs_f64(seconds).unwrap_or_default());
    let skipped =
        case.checks_not_run.iter().map(|one| format!("{} not checked: {}", one.check, one.why));
    let said: Vec<String> = [format!("text: {}", case.text)].into_iter().chain(skipped).collect();
    test.set_system_out(lines(said.iter().map(String::as_str)));
    test
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use tpgate_evidence::Check;

    proptest! {
        #![proptest_config(tpgate_testing::seeded())]
        #[test]
        fn ci_shows_red_exactly_when_the_gate_failed(
            cases in prop::collection::vec((0..3usize, any::<bool>()), 0..4),
            finding in prop::option::weighted(0.3, prop::option::of(0..5usize)),
        ) {
            let case = |(name, &(outcome, excused)): (usize, &(usize, bool))| CaseVerdict {
                name: name.to_string(),
                verdict: [Outcome::Pass, Outcome::NotRun, Outcome::Fail][outcome],
                excused,
                ..Default::default()
            };
            let findings = finding.map(|case| Finding {
                case: case.map(|name| name.to_string()),
                ..Finding::new(Check::RollCall, [], "the cause".into())
            });
            let (cases, findings) = (cases.iter().enumerate().map(case).collect(), Vec::from_iter(findings));
            let verdict = Verdict { cases, findings, ..Default::default() }.conclude();
            let xml = render(&verdict).unwrap();
            let red = xml.contains("<failure") || xml.contains("<error");
            prop_assert_eq!(red, verdict.verdict == Outcome::Fail);
            prop_assert_eq!(xml.contains("the cause"), finding.is_some());
            let unrun = verdict.cases.iter().filter(|case| case.verdict == Outcome::NotRun);
            prop_assert_eq!(xml.matches("type=\"not_run\"").count(), unrun.count());
        }
    }
}
