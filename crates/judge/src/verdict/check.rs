//! The result of one check on one case. A check can pass only by saying what it examined.

use tpgate_base::ids::Rank;
use tpgate_evidence::Finding;

/// The records that a check looked at, and the ranks that gave it none.
pub struct Examined {
    /// A name for the records, worded to fit a message such as "rank 1 gave no receipt".
    pub(super) what: &'static str,
    records: usize,
    pub(super) missing: Vec<Rank>,
}

impl Examined {
    /// Records that no particular rank has to give. There must be at least one.
    pub fn records(what: &'static str, records: usize) -> Self {
        Self { what, records, missing: Vec::new() }
    }

    /// Records that every rank of the world has to give. `given` lists the ranks that did.
    pub fn by_rank(
        what: &'static str,
        world: usize,
        given: impl IntoIterator<Item = Rank>,
    ) -> Self {
        let mut seen = vec![false; world];
        given.into_iter().filter(|rank| rank.0 < world).for_each(|rank| seen[rank.0] = true);
        let missing: Vec<Rank> = Rank::all(world).filter(|rank| !seen[rank.0]).collect();
        Self { what, records: world - missing.len(), missing }
    }

    /// Combines evidence that has several parts. If a part is incomplete, the first such part is
    /// returned. Evidence with no parts is incomplete too.
    pub fn all(what: &'static str, parts: impl IntoIterator<Item = Examined>) -> Self {
        let mut records = 0;
        for part in parts {
            if !part.is_complete() {
                return part;
            }
            records += part.records;
        }
        Self::records(what, records)
    }

    fn is_complete(&self) -> bool {
        self.records > 0 && self.missing.is_empty()
    }
}

pub struct CheckResult(pub(super) State);

pub(super) enum State {
    Passed,
    Failed(Vec<Finding>),
    /// The check could not have failed, for this reason.
    NotRun(String),
    /// The check found nothing, but was not given all that it needs.
    Incomplete(Examined),
}

impl CheckResult {
    /// The result of a check that ran, and the only way to construct a pass. Findings fail the
    /// check even if its evidence is incomplete.
    pub fn ran(examined: Examined, findings: impl IntoIterator<Item = Finding>) -> Self {
        let findings = Vec::from_iter(findings);
        Self(match findings.is_empty() {
            false => State::Failed(findings),
            true if examined.is_complete() => State::Passed,
            true => State::Incomplete(examined),
        })
    }

    pub fn not_run(why: impl Into<String>) -> Self {
        Self(State::NotRun(why.into()))
    }

    /// Given a reason why the check could not have failed, turns a pass into "not run".
    pub fn unless_vacuous(self, why: Option<String>) -> Self {
        match (&self.0, why) {
            (State::Passed, Some(why)) => Self::not_run(why),
            _ => self,
        }
    }

    /// Given a reason why the ranks recorded nothing for the check, reports it as not run.
    /// Any findings still stand.
    pub fn unless_skipped(self, why: Option<String>) -> Self {
        match why {
            Some(why) if !self.failed() => Self::not_run(why),
            _ => self,
        }
    }

    pub fn failed(&self) -> bool {
        matches!(self.0, State::Failed(_))
    }
}
