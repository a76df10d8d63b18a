//! Logs and run folders on disk, and the verdicts that they get.

mod edited_runs;
mod endings;
mod goldens;
mod log_lines;
mod older_runs;
mod other_engines;
mod receipts;
mod results;
mod stored_runs;

use tpgate_base::ids::Rank;
use tpgate_evidence::Check;
use tpgate_judge::{
    report::terminal,
    verdict::{Outcome, Verdict},
};

/// Assertions on a verdict. Each prints the whole report when it fails.
trait Assertions {
    fn passes(&self) -> &Self;
    fn fails(&self) -> &Self;
    /// The verdict fails, its first finding is from this check, and it blames just these ranks.
    fn blames(&self, check: Check, ranks: &[usize]) -> &Self;
    /// The verdict fails, and lists just these ranks as missing.
    fn misses(&self, ranks: &[usize]) -> &Self;
    /// The report on the terminal has these words.
    fn says(&self, words: &str) -> &Self;
    /// The report on the terminal does not have these words.
    fn omits(&self, words: &str) -> &Self;
    /// The check ran on the first case, and no part of it is listed as not checked.
    fn checks_fully(&self, check: Check) -> &Self;
}

fn report(verdict: &Verdict) -> String {
    terminal::render(verdict, false)
}

fn numbers(ranks: &[Rank]) -> Vec<usize> {
    ranks.iter().map(|rank| rank.0).collect()
}

impl Assertions for Verdict {
    #[track_caller]
    fn passes(&self) -> &Self {
        assert_eq!(self.verdict, Outcome::Pass, "{}", report(self));
        self
    }

    #[track_caller]
    fn fails(&self) -> &Self {
        assert_eq!(self.verdict, Outcome::Fail, "{}", report(self));
        self
    }

    #[track_caller]
    fn blames(&self, check: Check, ranks: &[usize]) -> &Self {
        let cause = self.fails().findings.first().map(|finding| finding.check);
        assert_eq!(cause, Some(check), "{}", report(self));
        assert_eq!(numbers(&self.blamed_ranks), ranks, "{}", report(self));
        self
    }

    #[track_caller]
    fn misses(&self, ranks: &[usize]) -> &Self {
        assert_eq!(numbers(&self.fails().missing_ranks), ranks, "{}", report(self));
        self
    }

    #[track_caller]
    fn omits(&self, words: &str) -> &Self {
        assert!(!report(self).contains(words), "{words:?} is in:\n{}", report(self));
        self
    }

    #[track_caller]
    fn checks_fully(&self, check: Check) -> &Self {
        let case = &self.cases[0];
        let in_part = case.checks_not_run.iter().any(|skipped| skipped.check == check);
        assert!(case.checks_run.contains(&check) && !in_part, "{}", report(self));
        self
    }

    #[track_caller]
    fn says(&self, words: &str) -> &Self {
        assert!(report(self).contains(words), "{words:?} is not in:\n{}", report(self));
        self
    }
}
