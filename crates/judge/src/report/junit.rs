//! Renders JUnit XML. Each case is a test, and one more test holds any failure outside the cases.

use serde::Serialize;
use serde_json::json;
use tpgate_base::text::printable;
use tpgate_evidence::Finding;

use crate::verdict::{CaseVerdict, NotRun, Outcome, Verdict};

/// The element that marks a test which did not pass.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Element {
    Failure,
    Error,
    Skipped,
}

#[derive(Serialize)]
struct Mark {
    element: Element,
    message: String,
    r#type: Option<String>,
    description: String,
}

#[derive(Serialize)]
struct Test {
    name: String,
    /// In seconds, to three places.
    time: Option<String>,
    mark: Option<Mark>,
    output: String,
}

pub fn render(verdict: &Verdict) -> String {
    let mut tests: Vec<Test> = verdict.cases.iter().map(|case| test(verdict, case)).collect();
    let count = |tests: &[Test], element| {
        tests.iter().flat_map(|test| &test.mark).filter(|mark| mark.element == element).count()
    };
    let is_outside_cases = |finding: &&Finding| {
        let failed = |case: &&CaseVerdict| case.verdict == Outcome::Fail;
        !verdict.cases.iter().filter(failed).any(|case| finding.case.as_ref() == Some(&case.name))
    };
    let outside: Vec<&Finding> = verdict.findings.iter().filter(is_outside_cases).collect();
    let red = count(&tests, Element::Failure) + count(&tests, Element::Error) > 0;
    if !outside.is_empty() || (verdict.verdict != Outcome::Pass && !red) {
        let mark = Some(failure(verdict, &outside));
        tests.insert(0, Test { name: "(run)".into(), time: None, mark, output: String::new() });
    }
    let mut properties = vec![
        ("world_size", verdict.world_size.to_string()),
        ("backend", printable(&verdict.backend)),
        ("collective", printable(&verdict.collective)),
    ];
    properties.extend(verdict.coverage.map(|coverage| ("coverage", coverage.to_string())));
    properties.extend(verdict.injected.iter().map(|spec| ("injected", printable(spec))));
    let suite = json!({
        "failures": count(&tests, Element::Failure),
        "errors": count(&tests, Element::Error),
        "skipped": count(&tests, Element::Skipped),
        "time": format!("{:.3}", verdict.cases.iter().map(seconds).fold(0.0, |a, b| a + b)),
        "properties": properties,
        "tests": tests,
        "notes": lines(&verdict.notes),
    });
    super::render_template(include_str!("junit.xml"), &suite) + "\n"
}

fn lines(lines: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    lines.into_iter().map(|line| printable(line.as_ref())).collect::<Vec<_>>().join("\n")
}

fn seconds(case: &CaseVerdict) -> f64 {
    let seconds = (case.timing.prefill_ms + case.timing.decode_ms + case.timing.checks_ms) / 1e3;
    if seconds.is_finite() { seconds.max(0.0) } else { 0.0 }
}

fn failure(verdict: &Verdict, findings: &[&Finding]) -> Mark {
    // A case with no finding of its own may have failed because of a finding on the whole run.
    let cause = findings.first().copied().or(verdict.findings.first());
    // The command is for the run's first finding, and may not show any other.
    let reproduce = verdict.reproduce.as_ref().filter(|_| cause == verdict.findings.first());
    let reproduce = reproduce.map(|command| format!("reproduce: {command}"));
    let evidence = findings.iter().flat_map(|finding| finding.message.lines());
    Mark {
        element: Element::Failure,
        message: printable(cause.map_or("the gate failed; see verdict.json", Finding::cause)),
        r#type: cause.map(|cause| cause.check.to_string()),
        description: lines(evidence.chain(reproduce.as_deref())),
    }
}

fn test(verdict: &Verdict, case: &CaseVerdict) -> Test {
    let findings =
        verdict.findings.iter().filter(|finding| finding.case.as_ref() == Some(&case.name));
    let mark = match case.verdict {
        Outcome::Pass => None,
        Outcome::Fail => Some(failure(verdict, &findings.collect::<Vec<_>>())),
        Outcome::NotRun => Some(Mark {
            // CI shows a skipped test as green, so only an excused case is marked as skipped.
            element: if case.excused { Element::Skipped } else { Element::Error },
            message: format!(
                "not run: {}",
                printable(case.why.as_deref().unwrap_or("no reason was given"))
            ),
            r#type: Some("not_run".into()),
            description: String::new(),
        }),
    };
    let mut output = vec![format!("text: {}", case.text)];
    for NotRun { check, why } in &case.checks_not_run {
        output.push(format!("{check} not checked: {why}"));
    }
    Test {
        name: printable(&case.name),
        time: Some(format!("{:.3}", seconds(case))),
        mark,
        output: lines(&output),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tpgate_evidence::FindingKind;

    use super::*;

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
                ..Finding::new(FindingKind::RankMissing, [], "the cause".into())
            });
            let cases = cases.iter().enumerate().map(case).collect();
            let findings = Vec::from_iter(findings);
            let verdict = Verdict::combine(Default::default(), cases, findings);
            let xml = render(&verdict);
            let red = xml.contains("<failure") || xml.contains("<error");
            prop_assert_eq!(red, verdict.verdict == Outcome::Fail);
            prop_assert_eq!(xml.contains("the cause"), finding.is_some());
            let unrun = verdict.cases.iter().filter(|case| case.verdict == Outcome::NotRun);
            prop_assert_eq!(xml.matches("type=\"not_run\"").count(), unrun.count());
        }
    }
}
