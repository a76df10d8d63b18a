//! The `roll_call` check. Every rank must report exactly once, for this run, and from a GPU that no
//! other rank uses.

use std::collections::BTreeMap;

use tpgate_base::{
    host,
    ids::{MAX_RANKS, Rank},
    text::printable,
    vote::Vote,
};
use tpgate_evidence::{
    Agenda, Backend, DeviceId, Evidence, Finding, FindingKind, Hello, IncidentKind, Receipt,
    SCHEMA,
    rank_log::{CaseLog, RankLog},
};

use super::case::CaseEvidence;
use crate::verdict::{CheckResult, RankInfo};

/// Which ranks reported, and what is wrong with the run before any case is looked at.
pub struct RollCall<'a> {
    pub world: usize,
    /// The logs that belong to this run, in rank order. The other checks read only these.
    pub present: Vec<&'a RankLog<'a>>,
    /// Where those ranks ran.
    pub ranks: Vec<RankInfo>,
    pub agenda: Option<&'a Agenda>,
    pub missing: Vec<Rank>,
    pub findings: Vec<Finding>,
    /// Whether an incident ended the run.
    pub cut_short: bool,
}

impl<'a> RollCall<'a> {
    pub fn take(evidence: &Evidence, logs: &'a [RankLog<'a>]) -> Self {
        let (world, incident) = (evidence.world, evidence.incident.as_ref());
        let belongs = |log: &&RankLog| {
            log.hello.is_some_and(|hello| {
                (1..=SCHEMA).contains(&hello.schema)
                    && hello.belongs_to(&evidence.id, log.rank, world)
            })
        };
        let mut present: Vec<&RankLog> = logs.iter().filter(belongs).collect();
        present.sort_by_key(|log| log.rank);
        present.dedup_by_key(|log| log.rank);
        let agendas = Vote::of(present.iter().filter_map(|log| Some((log.rank, log.agenda?))));
        let (agenda, cut_short) = (agendas.leader().copied(), incident.is_some());
        // The ranks of an incident count as missing, unless it is a deadlock of the whole world.
        let lost = incident.filter(|incident| {
            !matches!(incident.kind, IncidentKind::Deadlock(_)) || incident.ranks.len() < world
        });
        let missing = lost.map(|incident| incident.ranks.clone()).unwrap_or_default();
        let info = |log: &&RankLog| {
            let outputs =
                log.cases.values().flat_map(|case| &case.runs).filter_map(|run| run.output);
            let busy_ms = outputs.fold(0.0, |sum, output| sum + output.busy_ms);
            let link = log.link.unwrap_or_default().into();
            Some(RankInfo { link, busy_ms, ..RankInfo::of(log.hello?) })
        };
        let ranks = present.iter().filter_map(info).collect();
        let mut roll_call =
            Self { world, present, ranks, agenda, missing, findings: Vec::new(), cut_short };

        let absent = Rank::all(world).filter(|&rank| roll_call.find(rank).is_none() && !cut_short);
        roll_call.mark_missing(absent.collect(), "never reported");
        let is_accepted = |log: &RankLog| {
            roll_call.find(log.rank).is_some_and(|accepted| std::ptr::eq(accepted, log))
        };
        let rejected = logs.iter().filter(|log| log.hello.is_some() && !is_accepted(log));
        let rejected = Vec::from_iter(rejected.map(|log| log.rank));
        let what = "has a journal that is doubled, or is another rank's or another run's";
        roll_call.blame(FindingKind::UntrustedEvidence, &rejected, what);
        // A collector that dies leaves every journal without its seal. The incident already reports
        // that, so the journals are not blamed as well.
        if incident.is_none_or(|incident| incident.kind != IncidentKind::Unfinished) {
            let defects = logs.iter().filter_map(|log| Some((log.rank, log.defect.as_ref()?)));
            for (defect, ranks) in Vote::of(defects).groups {
                let what = format!("has a journal that cannot be trusted: {}", printable(defect));
                roll_call.blame(FindingKind::UntrustedEvidence, &ranks, &what);
            }
        }
        let has_finished = |log: &RankLog| cut_short || log.done && log.agenda.is_some();
        let unfinished = roll_call.present.iter().filter(|log| !has_finished(log));
        let unfinished = unfinished.map(|log| log.rank).collect();
        roll_call.mark_missing(unfinished, "did not report to the end of the run");
        if let Some((finding, missing)) =
            roll_call.check_world_size(agenda.and_then(|agenda| agenda.expected_world), "--world")
        {
            roll_call.findings.push(finding);
            roll_call.missing.extend(missing);
        }
        if let Some(dissent) = agendas.dissent() {
            let what = "was given other cases or flags than the rest; compare their arguments \
                and manifests";
            let what = format!("{what}{}", dissent.tie_note());
            roll_call.blame(FindingKind::SetupDiffers, &dissent.blamed, &what);
        }
        roll_call.check_programs();
        roll_call.check_devices();
        roll_call
    }

    pub fn find(&self, rank: Rank) -> Option<&'a RankLog<'a>> {
        self.present.binary_search_by_key(&rank, |log| log.rank).ok().map(|at| self.present[at])
    }

    pub fn hellos(&self) -> impl Iterator<Item = (Rank, &'a Hello)> {
        self.present.iter().filter_map(|log| Some((log.rank, log.hello?)))
    }

    /// The vote on the back end and the library for all-reduces.
    pub fn back_ends(&self) -> Vote<(&'a Backend, &'a String)> {
        Vote::of(self.hellos().map(|(rank, hello)| (rank, (&hello.backend, &hello.collective))))
    }

    /// Names the ranks, as the subject of a finding's sentence.
    pub fn name(&self, ranks: &[Rank]) -> String {
        RankInfo::describe(&self.ranks, ranks)
    }

    /// A finding whose message is the ranks' names followed by `what`, or `None` if there are no
    /// ranks.
    pub fn finding(&self, kind: FindingKind, ranks: &[Rank], what: &str) -> Option<Finding> {
        let message = || format!("{} {what}", self.name(ranks));
        (!ranks.is_empty()).then(|| Finding::new(kind, ranks.iter().copied(), message()))
    }

    fn blame(&mut self, kind: FindingKind, ranks: &[Rank], what: &str) {
        self.findings.extend(self.finding(kind, ranks, what));
    }

    fn mark_missing(&mut self, ranks: Vec<Rank>, what: &str) {
        self.missing.extend(&ranks);
        self.blame(FindingKind::RankMissing, &ranks, what);
    }

    /// A finding and the missing ranks, if the world is not the one that `source` expects.
    pub fn check_world_size(
        &self,
        expected: Option<usize>,
        source: &str,
    ) -> Option<(Finding, Vec<Rank>)> {
        let (expected, world) = (expected.filter(|&size| size != self.world)?, self.world);
        let odd: Vec<Rank> =
            (expected.min(world)..expected.max(world).min(MAX_RANKS)).map(Rank).collect();
        let (state, missing) =
            if expected > world { ("missing", odd.clone()) } else { ("one too many", Vec::new()) };
        let message = format!(
            "{} is {state}: {source} expects {expected} ranks and {world} were started",
            self.name(&odd)
        );
        Some((Finding::new(FindingKind::WrongWorldSize, odd, message), missing))
    }

    /// A stale program on one host may lack a check. Only those for one architecture can be equal.
    fn check_programs(&mut self) {
        let mut by_architecture = BTreeMap::<_, Vec<_>>::new();
        for (rank, hello) in self.hellos() {
            let program = hello.facts.get(host::PROGRAM).and_then(|it| it.split_once(' '));
            if let Some((architecture, digest)) = program {
                by_architecture.entry(architecture).or_default().push((rank, digest));
            }
        }
        for vote in by_architecture.into_values().map(Vote::of) {
            let Some(dissent) = vote.dissent() else { continue };
            let what = "runs another build of tpgate than the rest; copy one build to every host";
            let what = format!("{what}{}", dissent.tie_note());
            self.blame(FindingKind::SetupDiffers, &dissent.blamed, &what);
        }
    }

    fn check_devices(&mut self) {
        let without = self.hellos().filter(|(_, hello)| hello.device == DeviceId::NoGpu);
        let (without, hellos): (Vec<Rank>, Vec<_>) = without.unzip();
        if let Some(first) = hellos.first() {
            let why = printable(first.why.as_deref().unwrap_or_default());
            let what = "found no GPU although other ranks did, and a dead GPU must not make this \
                a CPU run";
            return self.blame(FindingKind::NoGpu, &without, &format!("{what}\n{why}"));
        }
        if let Some(dissent) = self.back_ends().dissent() {
            let what = "is on another back end than the rest";
            self.blame(FindingKind::SetupDiffers, &dissent.blamed, what);
        }
        if self.agenda.is_some_and(|agenda| agenda.share_gpu) {
            return;
        }
        let gpus = self.hellos().map(|(rank, hello)| (rank, &hello.device));
        let gpus = Vote::of(gpus.filter(|(_, device)| **device != DeviceId::Cpu));
        for (gpu, ranks) in gpus.groups.iter().filter(|(_, ranks)| ranks.len() > 1) {
            let gpu = printable(&gpu.to_string());
            let what = format!("is on {gpu}; give each its own, or pass --share-gpu");
            self.blame(FindingKind::SharedGpu, ranks, &what);
        }
    }
}

/// Checks that each rank gave a receipt for every run of the case, and that each receipt names the
/// right rank, world size, run, case, host and device.
pub fn check(evidence: &CaseEvidence) -> CheckResult {
    let has_wrong_receipt = |(log, case_log): &&(&RankLog, &CaseLog)| {
        case_log.runs.iter().enumerate().any(|(index, run_log)| {
            let Some(Receipt { rank, world, run, case, host, device, .. }) = run_log.receipt else {
                return false;
            };
            let wanted = (log.rank, evidence.roll_call.world, index, &case_log.record.name);
            let place = log.hello.map(|hello| (&hello.host, &hello.device));
            (*rank, *world, *run, case) != wanted || place != Some((host, device))
        })
    };
    let wrong = evidence.case_logs.iter().filter(has_wrong_receipt).map(|(log, _)| log.rank);
    let what = "gave a receipt for another rank, case or run";
    let finding = evidence.blame(FindingKind::WrongReceipt, &Vec::from_iter(wrong), what);
    let receipts = evidence.on_each_rank("receipt", |_, case_log| {
        let count = case_log.runs.iter().filter(|run| run.receipt.is_some()).count();
        case_log.ended && count == case_log.record.settings.runs.max(1)
    });
    CheckResult::ran(receipts, finding)
}
