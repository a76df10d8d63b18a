//! Words a fleet's conclusions as findings, suspects and drain commands.

use std::collections::BTreeSet;

use tpgate_base::{ids::Rank, text};
use tpgate_evidence::{Finding, FindingKind};
use tpgate_judge::verdict::fleet::Suspect;

use super::{
    GroupRun,
    cause::{Cause, Slot},
    conclusion::{Conclusion, conclude, conclude_early},
    drain, hosts,
    report::Report,
};

/// How many failed jobs a finding quotes.
const MAX_QUOTED: usize = 4;
const SOFTWARE: &str = "the fault is in the software or the data that all hosts share";

/// What is wrong with a fleet.
#[derive(Default)]
pub struct Faults {
    pub findings: Vec<Finding>,
    pub suspects: Vec<Suspect>,
    /// The causes that the suspects stand for.
    pub causes: Vec<Cause>,
    /// The slots that are no suspects, but were in a failure that nothing else explains.
    pub doubted: BTreeSet<Slot>,
}

impl Report<'_> {
    /// Says what is wrong and, where that is not proven, what would settle it.
    fn sentence(&self, conclusion: &Conclusion) -> String {
        match conclusion {
            Conclusion::Proven(cause) => {
                let how = match cause.level() {
                    0 => "every job with it failed, with partners that pass elsewhere",
                    1 => "it passes within its host, and fails with any other host",
                    _ => "both pass with others, and they fail together",
                };
                format!("{} is at fault: {how}", self.subject(*cause))
            }
            Conclusion::OneOf(causes) => {
                let subjects = Vec::from_iter(causes.iter().map(|cause| self.subject(*cause)));
                format!(
                    "the fault is in {}, or else in what they share; this fleet is too small to tell, so \
                     run it again with two more hosts that are known to be good",
                    text::shorten(&subjects.join(" or "), 400)
                )
            }
            Conclusion::Intermittent(slots) => format!(
                "{} failed, and passed at other times; a longer --duration would settle it",
                self.slots(slots)
            ),
            Conclusion::Software(ranks) => {
                let ranks = Vec::from_iter(ranks.iter().copied().map(Rank));
                let how = match ranks.is_empty() {
                    true => "jobs fail whichever devices they have".to_owned(),
                    false => {
                        format!("it follows {}, whichever device has that", text::ranks(&ranks))
                    }
                };
                format!("{SOFTWARE}: {how}")
            }
            Conclusion::Unsettled => {
                "the fleet ended before it found why these jobs failed, so their hosts are not \
                 cleared"
                    .to_owned()
            }
        }
    }

    /// The finding has the check, layer and operation of the job that shows it first.
    fn finding(
        &self,
        sentence: String,
        first: &GroupRun,
        quoted: impl Iterator<Item = String>,
    ) -> Finding {
        let kind = if first.ended.is_ok() {
            FindingKind::OutputDiffers
        } else {
            FindingKind::RuntimeError
        };
        let like = first.first_finding().cloned().unwrap_or(Finding::new(kind, [], String::new()));
        let message =
            Vec::from_iter([sentence].into_iter().chain(quoted.take(MAX_QUOTED))).join("\n");
        Finding { ranks: Vec::new(), case: None, message, ..like }
    }

    fn suspect(&self, end: (usize, Option<usize>), why: String, runs: Vec<String>) -> Suspect {
        let (host, index) = end;
        let device = index.map(|index| self.device(Slot { host, index }));
        Suspect { host: self.host(host).to_owned(), device, why, runs }
    }

    /// Adds the hosts that failed a job of their own, which `tried` hosts had. `what` says how.
    fn add_hosts(
        &self,
        faults: &mut Faults,
        failed: &[&GroupRun],
        tried: usize,
        what: impl Fn(&GroupRun) -> &'static str,
    ) {
        let quote = |run: &&GroupRun| format!("{}: {}", run.name, run.failure());
        let slots = |run: &GroupRun| hosts::slots(self.hosts, run.slots[0].host);
        if failed.len() == tried && tried > 1 {
            let sentence = format!("{SOFTWARE}: each host {}", what(failed[0]));
            faults.findings.push(self.finding(sentence, failed[0], failed.iter().map(quote)));
            return faults.doubted.extend(failed.iter().flat_map(|run| slots(run)));
        }
        for run in failed {
            let host = run.slots[0].host;
            let sentence = format!("{} {}", self.host(host), what(run));
            let why = format!("{sentence}; in {}, {}", run.name, run.failure());
            faults.suspects.push(self.suspect((host, None), why, vec![run.name.clone()]));
            faults.findings.push(self.finding(sentence, run, [quote(run)].into_iter()));
            faults.causes.extend(slots(run).map(Cause::Device));
        }
    }

    pub fn faults(&self) -> Faults {
        let mut faults = Faults::default();
        let failed_starts = Vec::from_iter(self.failed_starts);
        self.add_hosts(&mut faults, &failed_starts, self.hosts.len(), |run| match &run.ended {
            Ok(_) if !run.has_started() => {
                "is dead, hung or unreachable: it could not start one rank"
            }
            _ => "failed its start job: it could not run one rank by itself",
        });
        let conclude = if self.stopped.is_some() { conclude_early } else { conclude };
        for (conclusion, failures) in conclude(self.analysis) {
            let (sentence, first) = (self.sentence(&conclusion), &self.runs[failures[0]]);
            let runs = || failures.iter().map(|&at| &self.runs[at]);
            let why = format!("{sentence}; in {}, {}", first.name, first.failure());
            for end in conclusion.causes().iter().flat_map(|cause| cause.ends()) {
                let names = runs().map(|run| run.name.clone()).collect();
                faults.suspects.push(self.suspect(end, why.clone(), names));
            }
            let quote = |run: &GroupRun| {
                format!("{} on {}: {}", run.name, self.slots(&run.slots), run.failure())
            };
            faults.findings.push(self.finding(sentence, first, runs().map(quote)));
            faults.causes.extend(conclusion.causes());
            if conclusion.causes().is_empty() {
                faults.doubted.extend(runs().flat_map(|run| &run.slots));
            }
        }
        let failed = Vec::from_iter(self.nvls.iter().filter(|run| !run.passed()));
        self.add_hosts(&mut faults, &failed, self.nvls.len(), |_| {
            "fails with NVLS on: its GPUs pass in other jobs, so look at its NVSwitches and its \
             fabric manager"
        });
        let mut named = BTreeSet::new();
        faults.suspects.retain(|it| named.insert((it.host.clone(), it.device.clone())));
        faults
    }

    /// Taking every host out of service helps nobody, and what they share is the likelier cause.
    pub fn drain(&self, suspects: &[Suspect]) -> Vec<String> {
        let mut hosts = BTreeSet::new();
        let firsts = Vec::from_iter(suspects.iter().filter(|it| hosts.insert(&it.host)));
        let fail_alike = firsts.len() == self.hosts.len()
            && !self.analysis.trials.is_empty()
            && self.analysis.trials.iter().all(|trial| !trial.passed);
        let command = |it: &&Suspect| {
            let reason = it.why.split([':', ';']).next().unwrap_or_default();
            drain::command(&it.host, &text::shorten(reason, 100))
        };
        firsts.iter().filter(|_| !fail_alike).map(command).collect()
    }
}
