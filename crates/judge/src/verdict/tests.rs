//! Tests that the verdict builder never gives a pass without evidence.

use proptest::prelude::*;
use tpgate_evidence::FindingKind;

use super::*;

const REQUIRED: &[Check] = &[Check::Prompt, Check::Parity];

fn passed() -> CheckResult {
    CheckResult::ran(Examined::by_rank("rows", 2, Rank::all(2)), [])
}

fn judged(results: Vec<(Check, CheckResult)>, interrupted: bool) -> Verdict {
    let mut case = CaseBuilder::new("case", REQUIRED);
    case.interrupted = interrupted;
    results.into_iter().for_each(|(check, result)| case.check(check, result));
    let mut verdict = VerdictBuilder::new(RunInfo { world_size: 2, ..RunInfo::default() });
    verdict.case(case);
    verdict.finish()
}

#[test]
fn a_check_that_examined_nothing_fails_the_case() {
    for (examined, message, missing) in [
        (Examined::records("rows", 0), "the run gave no rows", vec![]),
        (Examined::all("rows", []), "the run gave no rows", vec![]),
        (Examined::by_rank("rows", 2, [0, 0, 2].map(Rank)), "rank 1 gave no rows", vec![Rank(1)]),
    ] {
        let parity = CheckResult::ran(examined, []).unless_vacuous(Some("no oracle".into()));
        let verdict = judged(vec![(Check::Prompt, passed()), (Check::Parity, parity)], false);
        let cause = &verdict.findings[0];
        assert_eq!((cause.kind, &*cause.message), (Some(FindingKind::MissingEvidence), message));
        assert_eq!(verdict.cases[0].checks_run, [Check::Prompt]);
        assert_eq!((verdict.verdict, verdict.missing_ranks), (Outcome::Fail, missing));
    }
}

#[test]
fn a_required_check_that_never_reports_fails_the_case() {
    let verdict = judged(vec![(Check::Prompt, passed())], false);
    assert_eq!(verdict.verdict, Outcome::Fail);
    assert!(verdict.findings[0].message.contains("the parity check gave no result"));
}

#[test]
fn a_run_without_a_case_fails() {
    assert_eq!(VerdictBuilder::new(RunInfo::default()).finish().verdict, Outcome::Fail);
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Given {
    Evidence,
    Nothing,
    Fault,
    NotRun,
    Unreported,
}

proptest! {
    #![proptest_config(tpgate_testing::seeded())]
    #[test]
    fn a_case_passes_only_if_one_check_had_evidence_and_the_rest_had_it_or_did_not_run(
        given in prop::array::uniform2(prop::sample::select(
            &[Given::Evidence, Given::Nothing, Given::Fault, Given::NotRun, Given::Unreported][..],
        )),
        interrupted in prop::bool::weighted(0.2),
    ) {
        let fault = Finding::new(FindingKind::WrongPartial, [], "wrong".into());
        let result = |(&check, given): (&Check, Given)| Some((check, match given {
            Given::Evidence => passed(),
            Given::Nothing => CheckResult::ran(Examined::records("rows", 0), []),
            Given::Fault => CheckResult::ran(Examined::records("rows", 1), [fault.clone()])
                .unless_skipped(Some("skipped".into())),
            Given::NotRun => CheckResult::not_run("no oracle"),
            Given::Unreported => return None,
        }));
        let verdict = judged(REQUIRED.iter().zip(given).filter_map(result).collect(), interrupted);
        let should_pass = !interrupted
            && given.contains(&Given::Evidence)
            && given.iter().all(|given| matches!(given, Given::Evidence | Given::NotRun));
        prop_assert_eq!(verdict.verdict == Outcome::Pass, should_pass);
        prop_assert_eq!(verdict.cases[0].verdict, verdict.verdict);
        prop_assert_eq!(verdict.findings.is_empty(), should_pass);
    }
}
