//! The `runtime` check for logs: the lines that show a failure, and the job's exit code.

use tpgate_base::ids::Rank;
use tpgate_evidence::{Finding, FindingKind};
use tpgate_logs::log::{Log, Problem, ProblemKind};

use super::{Expected, who};

const MAX_LINES_PER_KIND: usize = 8;

/// A job that exited with 0 got over any error that is not beyond doubt.
pub fn is_excused(problem: &Problem, expected: &Expected) -> bool {
    expected.exit_code == Some(0) && !problem.is_certain
}

/// The findings for error lines, then those for deaths, and then the one for the exit code. Each
/// kind is in log order, so the first finding is the likeliest cause.
pub fn findings(log: &Log, expected: &Expected) -> Vec<Finding> {
    let of_kind = |kind| {
        let counts =
            move |problem: &&Problem| problem.kind == kind && !is_excused(problem, expected);
        log.problems.iter().filter(counts).take(MAX_LINES_PER_KIND)
    };
    let for_line = |problem: &Problem| {
        let ranks = Vec::from_iter(problem.rank.or((expected.world == 1).then_some(Rank(0))));
        let message =
            format!("{} reported an error ({})\n{}", who(&ranks), problem.at, problem.text);
        Finding::new(FindingKind::RuntimeError, ranks, message)
    };
    let for_exit_code = expected.exit_code.filter(|&code| code != 0).map(|code| {
        Finding::new(FindingKind::RuntimeError, [], format!("the job exited with code {code}"))
    });
    let lines = of_kind(ProblemKind::Error).chain(of_kind(ProblemKind::RankDeath));
    lines.map(for_line).chain(for_exit_code).collect()
}

/// Lists the errors that the exit code excuses. Also, a job can die without a word after its last
/// receipt, so the verdict says when it cannot tell.
pub fn notes(log: &Log, expected: &Expected) -> Vec<String> {
    let excused = log.problems.iter().filter(|problem| is_excused(problem, expected));
    let excused = excused.take(MAX_LINES_PER_KIND).map(|Problem { at, text, .. }| {
        format!("the job exited with 0, so this error fails nothing ({at}): {text}")
    });
    let known = expected.exit_code.is_some()
        || log.shows_clean_ending()
        || !findings(log, expected).is_empty();
    let unknown = (!known).then(|| {
        "the log shows nothing of how the job ended; pass its exit code with --exit-code N".into()
    });
    excused.chain(unknown).collect()
}
