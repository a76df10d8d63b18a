//! Makes one verdict of all the recordings in a folder, or of all that `--follow` has audited.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use tpgate_base::ids::Site;
use tpgate_evidence::{Check, Finding, FindingKind, audit::Audit, tap::Served};

use super::{Decode, TappedRun};
use crate::distribution::Skews;
use crate::verdict::{CaseVerdict, Coverage, Outcome, RunInfo, UsersText, Verdict, VerdictBuilder};

/// With a limit, it holds this many notes and findings that belong to no request.
const MAX_OF_THE_RUN: usize = 32;

/// How many requests have been judged so far, whether their cases are still held or not.
#[derive(Clone, Default)]
pub struct Counts {
    pub served: usize,
    pub dropped: usize,
    pub passed: usize,
    pub failed: usize,
    pub findings: BTreeMap<Check, usize>,
    /// When the newest of them arrived, in seconds since 1970.
    pub newest: Option<f64>,
}

pub struct Combined {
    text: UsersText,
    /// It holds this many of the first cases that have findings, and of the latest others.
    limit: usize,
    /// It describes the ranks of the first recording that failed, or else of the latest.
    merged: Verdict,
    counts: Counts,
    /// What each start of each replica has served.
    starts: BTreeMap<(PathBuf, u64), Served>,
    unreached: BTreeMap<String, BTreeMap<Site, Vec<usize>>>,
    /// The replicas that have left a recording, and how many should have.
    replicas: (BTreeSet<u16>, u16),
    skews: Skews,
    rejected: usize,
    has_whole_request: bool,
    is_sound: bool,
}

/// A finding is in the replica whose recording shows it, unless it blames another's rank.
fn name_replica(finding: &mut Finding, own: usize) {
    let replica = finding.replica.get_or_insert(own);
    finding.message = format!("in replica {replica}, {}", finding.message);
}

impl Combined {
    pub fn new(text: UsersText, limit: Option<usize>) -> Self {
        let (merged, counts, starts, unreached, replicas, skews, rejected) = Default::default();
        let (limit, has_whole_request, is_sound) = (limit.unwrap_or(usize::MAX), false, true);
        Self {
            text,
            limit,
            merged,
            counts,
            starts,
            unreached,
            replicas,
            skews,
            rejected,
            has_whole_request,
            is_sound,
        }
    }

    /// Judges a recording's requests, and returns the verdict on those alone. It has only the
    /// findings that are new.
    pub fn add(&mut self, tapped: &TappedRun, audit: &Audit, decode: &Decode) -> Verdict {
        let mut own = tapped.verdict(audit, decode, self.text, &mut self.skews);
        if let Some(replica) = tapped.run.taps().first().and_then(|it| it.replica) {
            self.replicas.0.insert(replica.index);
            self.replicas.1 = if audit.needs_all_replicas { replica.count.get() } else { 0 };
            own.findings.iter_mut().for_each(|it| name_replica(it, replica.index.into()));
        }
        own.findings.retain(|it| it.case.is_some() || !self.merged.findings.contains(it));
        self.is_sound &= tapped.is_sound();
        self.has_whole_request |= tapped.has_whole_request();
        self.rejected += tapped.requests.iter().map(|request| request.rejected).sum::<usize>();
        let start = self.starts.entry((audit.replica.clone(), tapped.start())).or_default();
        for served in tapped.run.taps().into_iter().map(|tap| &tap.ending.served) {
            start.requests = start.requests.max(served.requests);
            start.dropped = start.dropped.max(served.dropped);
        }
        for (site, experts) in audit.requests.iter().flat_map(|it| &it.unreached) {
            let sites = self.unreached.entry(audit.model.clone()).or_default();
            sites.entry(*site).or_insert_with(|| experts.clone()).retain(|it| experts.contains(it));
        }
        self.count(&own);
        self.merge(own.clone());
        own
    }

    fn count(&mut self, own: &Verdict) {
        let with = |outcome| own.cases.iter().filter(move |it| it.verdict == outcome).count();
        let counts = &mut self.counts;
        counts.passed += with(Outcome::Pass);
        counts.failed += with(Outcome::Fail);
        counts.served = self.starts.values().map(|it| it.requests).sum();
        counts.dropped = self.starts.values().map(|it| it.dropped).sum();
        counts.newest =
            own.cases.iter().filter_map(|it| it.arrived).chain(counts.newest).reduce(f64::max);
        own.findings.iter().for_each(|it| *counts.findings.entry(it.check).or_default() += 1);
    }

    fn merge(&mut self, own: Verdict) {
        let all = &mut self.merged;
        if all.findings.is_empty() {
            (all.world_size, all.ranks) = (own.world_size, own.ranks);
            (all.backend, all.collective) = (own.backend, own.collective);
        }
        all.missing_ranks.extend(own.missing_ranks);
        all.missing_ranks.sort();
        all.missing_ranks.dedup();
        let new_notes = Vec::from_iter(own.notes.into_iter().filter(|it| !all.notes.contains(it)));
        all.notes.extend(new_notes);
        all.findings.extend(own.findings);
        all.cases.extend(own.cases);
        if self.limit < usize::MAX {
            self.trim();
        }
    }

    fn trim(&mut self) {
        let (all, limit) = (&mut self.merged, self.limit);
        let kind = |case: &CaseVerdict| (case.verdict == Outcome::Pass, case.excused);
        let mut left = BTreeMap::<_, usize>::new();
        all.cases.iter().for_each(|case| *left.entry(kind(case)).or_default() += 1);
        let mut failed = 0;
        all.cases.retain(|case| {
            let later = left.entry(kind(case)).and_modify(|it| *it -= 1).or_default();
            failed += usize::from(kind(case) == (false, false));
            if kind(case) == (false, false) { failed <= limit } else { *later < limit }
        });
        let mut of_the_run = 0;
        all.findings.retain(|finding| match &finding.case {
            Some(name) => all.cases.iter().any(|case| case.name == *name),
            None => {
                of_the_run += 1;
                of_the_run <= MAX_OF_THE_RUN
            }
        });
        all.notes.truncate(MAX_OF_THE_RUN);
    }

    pub fn counts(&self) -> &Counts {
        &self.counts
    }

    pub fn verdict(&self) -> Verdict {
        let Verdict {
            world_size,
            backend,
            collective,
            ranks,
            missing_ranks,
            notes,
            cases,
            findings,
            ..
        } = self.merged.clone();
        let mut verdict = VerdictBuilder::new(RunInfo { world_size, backend, collective, ranks });
        let Counts { served, dropped, passed, failed, .. } = self.counts;
        verdict.users_text(self.text);
        verdict.missing_ranks(missing_ranks);
        verdict.notes(notes);
        verdict.notes((self.rejected > 0).then(|| {
            format!("{} speculative tokens were rejected; nothing used their rows, so they were not judged", self.rejected)
        }));
        verdict.notes((dropped > 0).then(|| {
            format!("the tap dropped {dropped} requests, since the disk was full or its writer could not keep up")
        }));
        let listed = cases.iter().filter(|it| it.verdict != Outcome::NotRun).count();
        verdict.notes((listed < passed + failed).then(|| {
            format!("{passed} requests passed and {failed} failed; the first failures and the latest others are listed")
        }));
        for (model, sites) in &self.unreached {
            verdict.unreached_experts(model, sites.iter().map(|(site, experts)| (*site, experts)));
        }
        verdict.judged_cases(cases, findings);
        verdict.findings((0..self.replicas.1).filter(|it| !self.replicas.0.contains(it)).map(|it| {
            let message = format!(
                "replica {it} left no recording\ncopy its folder dp-{it} here, or audit one replica's folder alone"
            );
            Finding { replica: Some(it.into()), ..Finding::new(FindingKind::RankMissing, [], message) }
        }));
        verdict.findings((served > 0 && self.is_sound && !self.has_whole_request).then(|| {
            let message = "no whole request was recorded, so the run cannot pass\nlet the engine finish one, \
                           and give it room with TPGATE_TAP_MAX_TOKENS and TPGATE_TAP_MAX_BYTES";
            Finding::new(FindingKind::MissingEvidence, [], message.to_owned())
        }));
        verdict
            .coverage(Coverage { requests: served.max(passed + failed), audited: passed + failed });
        verdict.finish()
    }
}
