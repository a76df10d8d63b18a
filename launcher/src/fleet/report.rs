//! Puts together a fleet's verdict, with its cleared hosts and its map.

use std::collections::{BTreeMap, BTreeSet};

use tpgate_base::text::{self, printable};
use tpgate_evidence::{Finding, FindingKind};
use tpgate_judge::verdict::{
    CaseVerdict, Outcome, RunInfo, Verdict,
    fleet::{Fleet, Links, Map, State},
};

use super::{
    GroupRun,
    analysis::Analysis,
    cause::{Cause, Slot},
    findings::Faults,
    hosts::{self, Host},
    slow::{self, Beside},
};

/// How many slow things the notes list.
const MAX_SLOW: usize = 32;

pub struct Report<'a> {
    pub hosts: &'a [Host],
    pub runs: &'a [GroupRun],
    pub analysis: &'a Analysis<'a>,
    /// These two kinds of job each test one host as a whole.
    pub failed_starts: &'a [GroupRun],
    pub nvls: &'a [GroupRun],
    /// Why the fleet ended early, if it did.
    pub stopped: Option<String>,
}

impl GroupRun {
    pub fn first_finding(&self) -> Option<&Finding> {
        self.ended.as_ref().ok()?.findings.first()
    }

    /// Each job is one case, with the data of its own first failed case, or else of its first.
    pub fn case(&self, place: &str) -> CaseVerdict {
        let verdict = self.ended.as_ref().ok();
        let shown =
            verdict.and_then(|it| it.cases.iter().min_by_key(|case| case.verdict != Outcome::Fail));
        CaseVerdict {
            name: format!("{} on {place}", self.name),
            verdict: if self.passed() { Outcome::Pass } else { Outcome::Fail },
            why: (!self.passed()).then(|| self.failure()),
            excused: false,
            run_folder: verdict.map(|_| self.name.clone()),
            reproduce: verdict.and_then(|it| it.reproduce.clone()),
            ..shown.cloned().unwrap_or_default()
        }
    }

    pub fn failure(&self) -> String {
        let not_run =
            || self.ended.as_ref().ok()?.cases.iter().find_map(|case| case.why.as_deref());
        let cause = self.objection.as_deref().or(self.first_finding().map(Finding::cause));
        let cause = cause.or_else(not_run);
        printable(cause.or(self.ended.as_ref().err().map(String::as_str)).unwrap_or_default())
    }
}

impl Report<'_> {
    pub fn host(&self, host: usize) -> &str {
        self.hosts[host].bare_name()
    }

    /// A GPU's UUID, or else the slot's number.
    pub fn device(&self, Slot { host, index }: Slot) -> String {
        let gpus = &self.hosts[host].gpus;
        // Slots that outnumber the GPUs share them.
        let is_shared = index < self.hosts[host].slots;
        let gpu = gpus.get(index.checked_rem(gpus.len()).filter(|_| is_shared).unwrap_or(index));
        gpu.cloned().unwrap_or(format!("slot {index}"))
    }

    fn end(&self, (host, index): (usize, Option<usize>)) -> String {
        let slot =
            index.filter(|_| self.hosts[host].slots > 1).map(|index| format!(" slot {index}"));
        format!("{}{}", self.host(host), slot.unwrap_or_default())
    }

    pub fn slots(&self, slots: &[Slot]) -> String {
        Vec::from_iter(slots.iter().map(|slot| self.end((slot.host, Some(slot.index))))).join(", ")
    }

    pub fn subject(&self, cause: Cause) -> String {
        let ends = Vec::from_iter(cause.ends().into_iter().map(|end| self.end(end))).join(" and ");
        match cause.level() {
            0 => ends,
            1 => format!("the network of {ends}"),
            _ => format!("the link between {ends}"),
        }
    }

    /// The jobs of the rounds, and then those for NVLS.
    fn jobs(&self) -> impl Iterator<Item = &GroupRun> {
        self.runs.iter().chain(self.nvls)
    }

    /// Returns the map, and a note for each slow device or link.
    fn map(&self, faults: &Faults) -> (Map, Vec<String>) {
        let (analysis, suspects) = (self.analysis, &faults.causes);
        let passed = Vec::from_iter(self.runs.iter().filter(|run| run.passed()));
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
            let state = if faults.doubted.contains(&slot) { State::Uncleared } else { state };
            (self.device(slot), if is_suspect { State::Suspect } else { state })
        };
        let host = |host: usize| {
            let devices = (0..self.hosts[host].devices()).map(|index| device(Slot { host, index }));
            (self.host(host).to_owned(), devices.collect())
        };
        let link = |(cause, state): (&Cause, &State)| {
            if let Cause::Link(a, b) = cause { Some(((*a, *b), *state)) } else { None }
        };
        let map = Map {
            hosts: (0..self.hosts.len()).map(host).collect(),
            links: states.iter().filter_map(link).collect(),
        };
        let devices = slow_devices.iter().map(|(slot, Beside { own, median })| {
            let name = self.subject(Cause::Device(*slot));
            format!(
                "{name} is slow: busy for {own:.0} ms, where the fleet's median is {median:.0} ms"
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
        let within_host = self.hosts.len() == 1;
        let ends = if within_host { self.hosts[0].slots } else { self.hosts.len() };
        let all = self.runs.iter().flat_map(|run| Cause::links(&run.slots, within_host));
        Links { ran: BTreeSet::from_iter(all).len(), total: ends * (ends - 1) / 2 }
    }

    /// Returns the verdict, and the hostfile of the cleared hosts.
    pub fn verdict(&self) -> (Verdict, String) {
        let faults = self.faults();
        let (map, slow) = self.map(&faults);
        let Faults { mut findings, suspects, .. } = faults;
        let is_cleared = |host: &usize| {
            let mut tested = map.hosts[*host].1.iter().take(self.hosts[*host].slots);
            tested.all(|it| matches!(it.1, State::Cleared | State::Slow))
        };
        let (cleared, others): (Vec<usize>, Vec<usize>) =
            (0..self.hosts.len()).partition(is_cleared);
        let cleared = Vec::from_iter(cleared.into_iter().map(|host| &self.hosts[host]));
        if let Some(why) = &self.stopped {
            findings.push(Finding::new(FindingKind::Interrupted, [], printable(why)));
        } else if let Some(host) = others.first().filter(|_| findings.is_empty()) {
            let message = format!("not every slot of {} has run", self.host(*host));
            findings.push(Finding::new(FindingKind::MissingEvidence, [], message));
        }
        let judged = || self.jobs().filter_map(|run| run.ended.as_ref().ok());
        let first = judged().min_by_key(|verdict| verdict.ranks.is_empty());
        let (backend, collective) =
            first.map(|it| (it.backend.clone(), it.collective.clone())).unwrap_or_default();
        let info =
            RunInfo { world_size: self.analysis.group, backend, collective, ranks: Vec::new() };
        let cases = self.jobs().map(|run| run.case(&self.slots(&run.slots))).collect();
        let mut verdict = Verdict::combine(info, cases, findings);
        let in_part = |host: &&Host| Some((host.bare_name().to_owned(), host.untested()?));
        let in_part = Vec::from_iter(cleared.iter().filter_map(in_part));
        let notes = in_part.iter().map(|(host, how)| format!("{host} is cleared in part: {how}"));
        verdict.notes = notes.chain(hosts::with_fewer_gpus(self.hosts)).chain(slow).collect();
        if let [slot] = self.analysis.slots {
            verdict.notes.push(format!("{} had no partner left to run with", self.host(slot.host)));
        }
        verdict.reproduce = judged().find_map(|verdict| verdict.reproduce.clone());
        verdict.injected = judged().find_map(|verdict| verdict.injected.clone());
        verdict.fleet = Some(Fleet {
            drain: self.drain(&suspects),
            suspects,
            cleared: cleared.iter().map(|host| host.bare_name().to_owned()).collect(),
            cleared_in_part: in_part.into_iter().map(|(host, _)| host).collect(),
            rounds: self.jobs().last().map_or(0, |run| run.round + 1),
            links: self.links(),
            map,
        });
        (verdict, cleared.iter().map(|host| host.line()).collect())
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
    let in_part = match fleet.cleared_in_part.len() {
        0 => String::new(),
        count => format!(", {count} of them only in part"),
    };
    lines.push(format!(
        "{word}: {cleared} of {hosts} hosts are cleared{in_part}; reports and {} are in {folder}",
        super::CLEARED
    ));
    Vec::from_iter(lines.iter().map(|line| printable(line))).join("\n")
}
