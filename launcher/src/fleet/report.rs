//! Words a fleet's conclusions as a verdict, with its suspects, cleared hosts and map.

use std::collections::{BTreeMap, BTreeSet};

use tpgate_base::{
    ids::Rank,
    text::{self, printable},
};
use tpgate_evidence::{DeviceId, Finding, FindingKind};
use tpgate_judge::verdict::{
    CaseVerdict, Outcome, RunInfo, Verdict,
    fleet::{Fleet, Links, Map, State, Suspect},
};

use super::{
    GroupRun,
    analysis::Analysis,
    cause::{Cause, Slot},
    conclusion::{Conclusion, conclude},
    drain, slow,
};

/// How many failed jobs a finding quotes, and how many slow things the notes list.
const MAX_QUOTED: usize = 4;
const MAX_SLOW: usize = 32;

pub struct Report<'a> {
    /// Each host's name and number of slots.
    pub hosts: &'a [(String, usize)],
    pub runs: &'a [GroupRun],
    /// For each run, why its pass does not count.
    pub objections: &'a [Option<String>],
    pub analysis: &'a Analysis<'a>,
    /// The hosts that could not start a rank, each with the job that shows it.
    pub unreachable: &'a [GroupRun],
}

/// The host as the hostfile spells it, without the user that logs in to it.
fn bare(host: &str) -> &str {
    host.rsplit('@').next().unwrap_or(host)
}

impl GroupRun {
    fn first_finding(&self) -> Option<&Finding> {
        self.ended.as_ref().ok()?.findings.first()
    }

    fn failure(&self) -> String {
        let not_run =
            || self.ended.as_ref().ok()?.cases.iter().find_map(|case| case.why.as_deref());
        let cause = self.first_finding().map(Finding::cause).or_else(not_run);
        printable(cause.or(self.ended.as_ref().err().map(String::as_str)).unwrap_or_default())
    }
}

impl Report<'_> {
    fn host(&self, host: usize) -> &str {
        bare(&self.hosts[host].0)
    }

    fn gpus(&self) -> BTreeMap<Slot, String> {
        let mut gpus = BTreeMap::new();
        for run in self.runs {
            for info in run.ended.iter().flat_map(|verdict| &verdict.ranks) {
                if let (DeviceId::Gpu(uuid), Some(slot)) =
                    (&info.device, run.slots.get(info.rank.0))
                {
                    gpus.insert(*slot, uuid.clone());
                }
            }
        }
        gpus
    }

    fn end(&self, (host, index): (usize, Option<usize>)) -> String {
        let slot = index.filter(|_| self.hosts[host].1 > 1).map(|index| format!(" slot {index}"));
        format!("{}{}", self.host(host), slot.unwrap_or_default())
    }

    fn slots(&self, slots: &[Slot]) -> String {
        Vec::from_iter(slots.iter().map(|slot| self.end((slot.host, Some(slot.index))))).join(", ")
    }

    fn subject(&self, cause: Cause) -> String {
        let ends = Vec::from_iter(cause.ends().into_iter().map(|end| self.end(end))).join(" and ");
        match cause.level() {
            0 => ends,
            1 => format!("the network of {ends}"),
            _ => format!("the link between {ends}"),
        }
    }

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
                format!("the fault is in the software or the data that all hosts share: {how}")
            }
        }
    }

    fn failure(&self, at: usize) -> String {
        self.objections[at].clone().unwrap_or_else(|| self.runs[at].failure())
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

    /// Each job is one case, with the data of its own first failed case, or else of its first.
    fn case(&self, at: usize) -> CaseVerdict {
        let (run, passed) = (&self.runs[at], self.analysis.trials[at].passed);
        let verdict = run.ended.as_ref().ok();
        let shown =
            verdict.and_then(|it| it.cases.iter().min_by_key(|case| case.verdict != Outcome::Fail));
        CaseVerdict {
            name: format!("{} on {}", run.name, self.slots(&run.slots)),
            verdict: if passed { Outcome::Pass } else { Outcome::Fail },
            why: (!passed).then(|| self.failure(at)),
            excused: false,
            run_folder: verdict.map(|_| run.name.clone()),
            reproduce: verdict.and_then(|it| it.reproduce.clone()),
            ..shown.cloned().unwrap_or_default()
        }
    }

    /// Returns the findings, their suspects, and the causes that those stand for.
    fn findings(&self) -> (Vec<Finding>, Vec<Suspect>, Vec<Cause>) {
        let (mut findings, mut suspects, mut causes, gpus) =
            (Vec::new(), Vec::<Suspect>::new(), Vec::new(), self.gpus());
        let mut suspect = |(host, index): (usize, Option<usize>), why: &str, runs: Vec<String>| {
            let named =
                |index| gpus.get(&Slot { host, index }).cloned().unwrap_or(format!("slot {index}"));
            let (host, device) = (self.host(host).to_owned(), index.map(named));
            if !suspects.iter().any(|it| (&it.host, &it.device) == (&host, &device)) {
                suspects.push(Suspect { host, device, why: why.to_owned(), runs });
            }
        };
        for run in self.unreachable {
            let host = run.slots[0].host;
            let sentence = format!(
                "{} is dead, hung or unreachable: it could not start one rank",
                self.host(host)
            );
            suspect((host, None), &sentence, vec![run.name.clone()]);
            findings.push(self.finding(
                sentence,
                run,
                [format!("{}: {}", run.name, run.failure())].into_iter(),
            ));
            causes.extend((0..self.hosts[host].1).map(|index| Cause::Device(Slot { host, index })));
        }
        for (conclusion, failures) in conclude(self.analysis) {
            let (sentence, runs) =
                (self.sentence(&conclusion), failures.iter().map(|&at| &self.runs[at]));
            let why = format!(
                "{sentence}; in {}, {}",
                self.runs[failures[0]].name,
                self.failure(failures[0])
            );
            for end in conclusion.causes().iter().flat_map(|cause| cause.ends()) {
                suspect(end, &why, runs.clone().map(|run| run.name.clone()).collect());
            }
            let quote = |&at: &usize| {
                format!(
                    "{} on {}: {}",
                    self.runs[at].name,
                    self.slots(&self.runs[at].slots),
                    self.failure(at)
                )
            };
            findings.push(self.finding(
                sentence,
                &self.runs[failures[0]],
                failures.iter().map(quote),
            ));
            causes.extend(conclusion.causes());
        }
        (findings, suspects, causes)
    }

    /// Returns the map, and a note for each slow device or link.
    fn map(&self, suspects: &[Cause]) -> (Map, Vec<String>) {
        let (analysis, gpus) = (self.analysis, self.gpus());
        let passed = self.runs.iter().zip(analysis.trials).filter(|(_, trial)| trial.passed);
        let passed = Vec::from_iter(passed.map(|(run, _)| run));
        let (slow_devices, slow_links) = (slow::devices(&passed), slow::links(&passed));
        let mut states = BTreeMap::new();
        let mut raise = |cause: Cause, state: State| {
            let known = states.entry(cause).or_insert(state);
            *known = state.max(*known);
        };
        for trial in analysis.trials {
            let state = if trial.passed { State::Cleared } else { State::Uncleared };
            Cause::all(&trial.slots).into_iter().for_each(|cause| raise(cause, state));
        }
        let slow =
            slow_devices.keys().copied().map(Cause::Device).chain(slow_links.keys().copied());
        slow.for_each(|cause| raise(cause, State::Slow));
        suspects.iter().for_each(|cause| raise(cause.widened(), State::Suspect));
        let device = |slot: Slot| {
            let is_suspect = suspects.iter().any(|cause| cause.names(slot));
            let state = states.get(&Cause::Device(slot)).copied().unwrap_or(State::Untested);
            let name = gpus.get(&slot).cloned().unwrap_or(format!("slot {}", slot.index));
            (name, if is_suspect { State::Suspect } else { state })
        };
        let host = |host: usize| {
            let devices = (0..self.hosts[host].1).map(|index| device(Slot { host, index }));
            (self.host(host).to_owned(), devices.collect())
        };
        let link = |(cause, state): (&Cause, &State)| {
            if let Cause::Link(a, b) = cause { Some(((*a, *b), *state)) } else { None }
        };
        let map = Map {
            hosts: (0..self.hosts.len()).map(host).collect(),
            links: states.iter().filter_map(link).collect(),
        };
        let devices = slow_devices.iter().map(|(slot, it)| {
            let name = self.subject(Cause::Device(*slot));
            format!(
                "{name} is slow: busy for {:.0} ms, where the fleet's median is {:.0} ms",
                it.own, it.median
            )
        });
        let links = slow_links.iter().map(|(link, it)| {
            let (name, [own, median]) = (self.subject(*link), [it.own, it.median].map(|it| text::bytes(it as usize)));
            format!("{name} ran only in slow jobs: a bus bandwidth of {own}/s, where the fleet's median is {median}/s")
        });
        let more = (slow_devices.len() + slow_links.len()).checked_sub(MAX_SLOW + 1);
        let more = more.map(|more| format!("{} more are slow, and the map shows them", more + 1));
        (map, devices.chain(links).take(MAX_SLOW).chain(more).collect())
    }

    fn links(&self) -> Links {
        let ends = if self.hosts.len() > 1 { self.hosts.len() } else { self.hosts[0].1 };
        let is_link = |cause: &Cause| match cause {
            Cause::Link(..) => true,
            Cause::Pair(..) => self.hosts.len() == 1,
            _ => false,
        };
        let all = self.runs.iter().flat_map(|run| Cause::all(&run.slots)).filter(is_link);
        Links { ran: BTreeSet::from_iter(all).len(), total: ends * (ends - 1) / 2 }
    }

    /// `interrupted` names the signal that ended the fleet early. Returns the verdict, and the hostfile of
    /// the cleared hosts.
    pub fn verdict(&self, interrupted: Option<&String>) -> (Verdict, String) {
        let (mut findings, suspects, causes) = self.findings();
        let (map, notes) = self.map(&causes);
        let is_cleared = |host: &usize| {
            map.hosts[*host].1.iter().all(|it| matches!(it.1, State::Cleared | State::Slow))
        };
        let (cleared, others): (Vec<usize>, Vec<usize>) =
            (0..self.hosts.len()).partition(is_cleared);
        if let Some(signal) = interrupted {
            let message =
                format!("the fleet was ended by {signal}, and its last round does not count");
            findings.push(Finding::new(FindingKind::Interrupted, [], message));
        } else if let Some(host) = others.first().filter(|_| findings.is_empty()) {
            let message = format!("not every slot of {} has run", self.host(*host));
            findings.push(Finding::new(FindingKind::MissingEvidence, [], message));
        }
        let judged = || self.runs.iter().filter_map(|run| run.ended.as_ref().ok());
        let first =
            judged().min_by_key(|verdict| (verdict.backend != "cuda", verdict.ranks.is_empty()));
        let (backend, collective) =
            first.map(|it| (it.backend.clone(), it.collective.clone())).unwrap_or_default();
        let info =
            RunInfo { world_size: self.analysis.group, backend, collective, ranks: Vec::new() };
        let mut verdict = Verdict::combine(
            info,
            (0..self.runs.len()).map(|at| self.case(at)).collect(),
            findings,
        );
        let mut drained = BTreeSet::new();
        let drain = suspects.iter().filter(|it| drained.insert(&it.host));
        let reason =
            |it: &Suspect| text::shorten(it.why.split([':', ';']).next().unwrap_or_default(), 100);
        verdict.notes = notes;
        verdict.reproduce = judged().find_map(|verdict| verdict.reproduce.clone());
        verdict.injected = judged().find_map(|verdict| verdict.injected.clone());
        verdict.fleet = Some(Fleet {
            drain: drain.map(|it| drain::command(&it.host, &reason(it))).collect(),
            suspects,
            cleared: cleared.iter().map(|&host| self.host(host).to_owned()).collect(),
            rounds: self.runs.last().map_or(0, |run| run.round + 1),
            links: self.links(),
            map,
        });
        let line = |&host: &usize| {
            let (name, slots) = &self.hosts[host];
            let user = name.rsplit_once('@').map(|(user, _)| format!(" user={user}"));
            format!("{} slots={slots}{}\n", bare(name), user.unwrap_or_default())
        };
        (verdict, cleared.iter().map(line).collect())
    }
}

/// The text for the terminal. `folder` holds the reports.
pub fn render(verdict: &Verdict, fleet: &Fleet, folder: &str) -> String {
    let mut lines = vec![String::new()];
    for finding in &verdict.findings {
        lines.push(format!("FAIL {}", finding.cause()));
        lines.extend(finding.message.lines().skip(1).map(|line| format!("       {line}")));
    }
    lines.extend(verdict.notes.iter().map(|note| format!("note: {note}")));
    lines.push(fleet.coverage());
    lines.extend((!fleet.drain.is_empty()).then(|| "to drain the suspects, run:".to_owned()));
    lines.extend(fleet.drain.iter().map(|command| format!("  {command}")));
    let word = if verdict.verdict == Outcome::Pass { "PASS" } else { "FAIL" };
    let (cleared, hosts) = (fleet.cleared.len(), fleet.map.hosts.len());
    lines.push(format!(
        "{word}: {cleared} of {hosts} hosts are cleared; reports and {} are in {folder}",
        super::CLEARED
    ));
    Vec::from_iter(lines.iter().map(|line| printable(line))).join("\n")
}
