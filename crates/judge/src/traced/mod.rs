//! Finds the faults that the journals alone show, in a run folder that `diff` or `audit` is given.

mod endings;
mod extent;
pub mod origin;

use std::{collections::BTreeMap, path::PathBuf};

use tpgate_base::{
    ids::Rank,
    text::{printable, ranks},
};
use tpgate_evidence::{
    Finding, FindingKind, RunId,
    folder::{TraceHeader, journal_path},
    tap::{Extent, TapJournal},
    trace_journal::{Sequence, TraceJournal},
    traced::TracedFolder,
};

use crate::{
    report,
    verdict::{Outcome, RankInfo, RunInfo, Verdict},
};

#[derive(Clone, Default)]
pub struct Run {
    pub label: String,
    /// The device and inode of rank 0's journal, which are the same through any path or link.
    pub inode: Option<(u64, u64)>,
    pub world: usize,
    pub injected: Option<String>,
    /// The journals that can be trusted.
    pub journals: BTreeMap<Rank, TraceJournal>,
    pub missing: Vec<Rank>,
    /// The tapped ranks that a fatal signal ended, each with the file that has its stack.
    pub crashes: Vec<(Rank, PathBuf)>,
    /// What is wrong with the journals themselves.
    pub findings: Vec<Finding>,
    /// How much of a tapped run all the ranks have recorded.
    pub extent: Option<Extent>,
    /// Why the run failed its own checks. Only tpgate's runs have checks of their own.
    pub failure: Option<Finding>,
    /// Whether it is a recording of another engine, whose requests are its users' own.
    pub is_tapped: bool,
    pub weights_replaced: bool,
    pub notes: Vec<String>,
}

impl Run {
    pub fn new(folder: TracedFolder) -> Self {
        let TracedFolder { path, header, inode, journals, crashes, own } = folder;
        let TraceHeader { id, world, injected, incident, unrecorded, weights_replaced, .. } =
            header;
        let (label, is_tapped) = (printable(&path.to_string_lossy()), id == RunId::Tap);
        let mut run = Self {
            label: label.clone(),
            inode,
            world,
            injected,
            is_tapped,
            weights_replaced,
            ..Self::default()
        };
        if let Some(why) = unrecorded {
            let message = printable(&format!("the engine ran unrecorded: {why}"));
            run.findings.push(Finding::new(FindingKind::MissingEvidence, [], message));
            return run;
        }
        let mut fail = |kind, who: &[Rank], message| {
            run.findings.push(Finding::new(kind, who.to_vec(), message))
        };
        if let Some(incident) = incident {
            let message = format!("{label} ended early; `tpgate check` says why");
            fail(FindingKind::Interrupted, &incident.ranks, message);
        }
        run.missing = Rank::all(world).filter(|rank| !journals.contains_key(rank)).collect();
        for (rank, journal) in journals {
            match journal {
                Ok(journal) => drop(run.journals.insert(rank, journal)),
                Err(error) => {
                    let message = format!("{}: {error:#}", journal_path(&path, rank).display());
                    fail(FindingKind::UntrustedEvidence, &[rank], printable(&message));
                }
            }
        }
        if !run.missing.is_empty() {
            let advice = "if the hosts share no file system, copy their journals into one folder";
            let message = format!("{} of {label} left no journal\n{advice}", ranks(&run.missing));
            fail(FindingKind::RankMissing, &run.missing, message);
        }
        match own {
            Some((header, evidence)) => {
                run.failure = own_failure(report::verdict(&path, &header, &evidence))
            }
            None => origin::drop_strays(&mut run),
        }
        (run.crashes, run.extent) = (crashes, extent::common(&mut run));
        run
    }

    /// The journals that a tap wrote with its tensors, in rank order.
    pub(crate) fn taps(&self) -> Vec<&TapJournal> {
        self.journals.values().filter_map(|journal| journal.tap.as_ref()).collect()
    }

    /// The same journals, each with its rank.
    pub(crate) fn taps_by_rank(&self) -> impl Iterator<Item = (Rank, &TapJournal)> {
        self.journals.iter().filter_map(|(&rank, journal)| Some((rank, journal.tap.as_ref()?)))
    }

    pub(crate) fn info(&self) -> RunInfo {
        let hellos = || self.journals.values().filter_map(|journal| journal.hello.as_ref());
        let first = hellos().next();
        RunInfo {
            world_size: self.world,
            backend: first.map_or("unknown".to_owned(), |hello| hello.backend.to_string()),
            collective: first.map_or("unknown", |hello| &hello.collective).to_owned(),
            ranks: hellos().map(RankInfo::of).collect(),
        }
    }

    /// Each case once, in running order.
    pub fn cases(&self) -> Vec<&Sequence> {
        let mut cases = Vec::<&Sequence>::new();
        for sequence in self.journals.values().flat_map(|journal| &journal.sequences) {
            if cases.iter().all(|known| known.name != sequence.name) {
                cases.push(sequence);
            }
        }
        cases
    }
}

/// The cause, if one of tpgate's own runs fails as `tpgate check` judges it.
fn own_failure(verdict: Verdict) -> Option<Finding> {
    let not_run =
        || Finding::new(FindingKind::MissingEvidence, [], "a case did not run".to_owned());
    (verdict.verdict != Outcome::Pass)
        .then(|| verdict.findings.into_iter().next().unwrap_or_else(not_run))
}
