//! `roll_call`: every rank is there once, in this run, on a device of its own.

use std::collections::BTreeSet;

use tpgate_base::{
    ids::{MAX_RANKS, Rank},
    text::printable,
    vote::Vote,
};
use tpgate_evidence::{
    Agenda, DeviceId, Evidence, Finding, FindingKind, IncidentKind, SCHEMA, rank_log::RankLog,
};

use super::case::CaseEvidence;
use crate::verdict::{CheckResult, RankInfo};

pub struct Roll<'a> {
    pub world: usize,
    /// The ranks whose evidence is heard, in order.
    pub present: Vec<&'a RankLog<'a>>,
    /// Where those ranks ran.
    pub ranks: Vec<RankInfo>,
    pub agenda: Option<&'a Agenda>,
    pub missing: Vec<Rank>,
    pub findings: Vec<Finding>,
    /// Whether an incident ended the run.
    pub cut_short: bool,
}

impl<'a> Roll<'a> {
    pub fn call(evidence: &Evidence, logs: &'a [RankLog<'a>]) -> Self {
        let (world, incident) = (evidence.world, evidence.incident.as_ref());
        let belongs = |own: &&RankLog| {
            own.hello.is_some_and(|hello| {
                hello.schema == SCHEMA && hello.belongs_to(&evidence.id, own.rank, world)
            })
        };
        let mut present: Vec<&RankLog> = logs.iter().filter(belongs).collect();
        present.sort_by_key(|own| own.rank);
        present.dedup_by_key(|own| own.rank);
        let agendas = Vote::of(present.iter().filter_map(|own| Some((own.rank, own.agenda?))));
        let (agenda, cut_short) = (agendas.leader().copied(), incident.is_some());
        // Ranks that are all stuck in one call are all there.
        let lost = incident
            .filter(|it| !matches!(it.kind, IncidentKind::Deadlock(_)) || it.ranks.len() < world);
        let missing = lost.map(|incident| incident.ranks.clone()).unwrap_or_default();
        let info = |own: &&RankLog| {
            Some(RankInfo { link: own.link.unwrap_or_default().into(), ..RankInfo::of(own.hello?) })
        };
        let ranks = present.iter().filter_map(info).collect();
        let mut roll =
            Self { world, present, ranks, agenda, missing, findings: Vec::new(), cut_short };

        let absent = Rank::all(world).filter(|&rank| roll.find(rank).is_none() && !cut_short);
        roll.lose(absent.collect(), "never reported");
        let heard = |own: &RankLog| roll.find(own.rank).is_some_and(|it| std::ptr::eq(it, own));
        let strangers = logs.iter().filter(|own| own.hello.is_some() && !heard(own));
        roll.blame(
            FindingKind::UntrustedEvidence,
            strangers.map(|own| own.rank).collect(),
            "has a journal that is doubled, or is another rank's or another run's",
        );
        // A keeper that dies seals nothing, and that is reported once.
        if incident.is_none_or(|incident| incident.kind != IncidentKind::Unfinished) {
            let flaws = logs.iter().filter_map(|own| Some((own.rank, own.flaw.as_ref()?)));
            for (flaw, ranks) in Vote::of(flaws).groups {
                roll.blame(
                    FindingKind::UntrustedEvidence,
                    ranks,
                    &format!("has a journal that cannot be trusted: {}", printable(flaw)),
                );
            }
        }
        let unfinished = roll.ranks_where(|own| !(cut_short || own.done && own.agenda.is_some()));
        roll.lose(unfinished, "did not report to the end of the run");
        if let Some((finding, missing)) =
            roll.size(agenda.and_then(|it| it.expected_world), "--world")
        {
            roll.findings.push(finding);
            roll.missing.extend(missing);
        }
        if let Some(dissent) = agendas.dissent() {
            let what = "was given other cases or flags than the rest; compare their arguments and manifests";
            roll.blame(
                FindingKind::SetupDiffers,
                dissent.blamed.clone(),
                &format!("{what}{}", dissent.caveat()),
            );
        }
        roll.devices();
        roll
    }

    pub fn find(&self, rank: Rank) -> Option<&'a RankLog<'a>> {
        self.present.binary_search_by_key(&rank, |own| own.rank).ok().map(|at| self.present[at])
    }

    fn ranks_where(&self, wanted: impl Fn(&RankLog) -> bool) -> Vec<Rank> {
        self.present.iter().filter(|own| wanted(own)).map(|own| own.rank).collect()
    }

    /// The ranks as the subject of a finding's sentence.
    pub fn name(&self, ranks: &[Rank]) -> String {
        RankInfo::describe(&self.ranks, ranks)
    }

    fn blame(&mut self, kind: FindingKind, ranks: Vec<Rank>, what: &str) {
        if !ranks.is_empty() {
            let message = format!("{} {what}", self.name(&ranks));
            self.findings.push(Finding::new(kind, ranks, message));
        }
    }

    fn lose(&mut self, ranks: Vec<Rank>, what: &str) {
        self.missing.extend(&ranks);
        self.blame(FindingKind::RankMissing, ranks, what);
    }

    /// A finding and the missing ranks, if the world is not the one that `source` expects.
    pub fn size(&self, expected: Option<usize>, source: &str) -> Option<(Finding, Vec<Rank>)> {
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

    fn devices(&mut self) {
        let hellos: Vec<_> =
            self.present.iter().filter_map(|own| Some((own.rank, own.hello?))).collect();
        let without =
            self.ranks_where(|own| own.hello.is_some_and(|hello| hello.device == DeviceId::NoGpu));
        if let Some(first) = without.first().and_then(|&rank| self.find(rank)?.hello) {
            let why = printable(first.why.as_deref().unwrap_or_default());
            let what = "found no GPU although other ranks did, and a dead GPU must not make this a CPU run";
            return self.blame(FindingKind::NoGpu, without, &format!("{what}\n{why}"));
        }
        let kinds = Vote::of(hellos.iter().map(|(rank, h)| (*rank, (&h.backend, &h.collective))));
        if let Some(dissent) = kinds.dissent() {
            self.blame(
                FindingKind::SetupDiffers,
                dissent.blamed.clone(),
                "is on another back end than the rest",
            );
        }
        if self.agenda.is_some_and(|agenda| agenda.share_gpu) {
            return;
        }
        let gpus = hellos.iter().filter(|(_, hello)| hello.device != DeviceId::Cpu);
        for (gpu, ranks) in Vote::of(gpus.map(|(rank, hello)| (*rank, &hello.device))).groups {
            if ranks.len() > 1 {
                self.blame(
                    FindingKind::SharedGpu,
                    ranks,
                    &format!(
                        "is on {}; give each its own, or pass --share-gpu",
                        printable(&gpu.to_string())
                    ),
                );
            }
        }
    }
}

/// For one case: each rank signed a receipt of its own for each run.
pub fn check(evidence: &CaseEvidence) -> CheckResult {
    let mut forged = BTreeSet::new();
    for (own, file) in &evidence.files {
        let receipts =
            file.runs.iter().enumerate().filter_map(|(run, it)| Some((run, it.receipt?)));
        for (run, receipt) in receipts {
            let signed = (receipt.rank, receipt.world, receipt.run, &receipt.case);
            let seated = own.hello.is_some_and(|hello| {
                (&hello.host, &hello.device) == (&receipt.host, &receipt.device)
            });
            if signed != (own.rank, evidence.roll.world, run, &file.record.name) || !seated {
                forged.insert(own.rank);
            }
        }
    }
    let forged: Vec<Rank> = forged.into_iter().collect();
    let finding = evidence.blame(
        FindingKind::WrongReceipt,
        &forged,
        "gave a receipt for another rank, case or run",
    );
    let receipts = evidence.on_each_rank("receipt", |_, file| {
        let count = file.runs.iter().filter(|run| run.receipt.is_some()).count();
        file.ended && count == file.record.settings.runs.max(1)
    });
    CheckResult::ran(receipts, finding)
}
