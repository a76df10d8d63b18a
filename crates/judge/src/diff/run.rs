//! Reads one of the two runs that `diff` compares, and finds the faults that show without the
//! other.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Result, ensure};
use tpgate_base::{
    ids::Rank,
    text::{printable, ranks},
};
use tpgate_evidence::{
    Finding, FindingKind,
    folder::{self, TraceHeader},
    trace_journal::{Sequence, TraceJournal},
};

#[derive(Clone, Default)]
pub struct Run {
    pub label: String,
    pub world: usize,
    pub injected: Option<String>,
    /// The journals that can be trusted.
    pub journals: BTreeMap<Rank, TraceJournal>,
    pub missing: Vec<Rank>,
    pub findings: Vec<Finding>,
}

impl Run {
    pub fn read(path: &Path) -> Result<Self> {
        let TraceHeader { id, world, injected, incident } = TraceHeader::read(path)?;
        let label = printable(&path.to_string_lossy());
        let mut run = Self { label: label.clone(), world, injected, ..Self::default() };
        let mut fail = |kind, who: &[Rank], message| {
            run.findings.push(Finding::new(kind, who.to_vec(), message))
        };
        if let Some(incident) = incident {
            fail(
                FindingKind::Interrupted,
                &incident.ranks,
                format!("{label} ended early; `tpgate check` says why"),
            );
        }
        let present = folder::ranks_in(path)?;
        for &rank in &present {
            let file = folder::journal_path(path, rank);
            let journal = TraceJournal::read(&file).and_then(|journal| {
                let belongs =
                    journal.hello.as_ref().is_some_and(|hello| hello.belongs_to(&id, rank, world));
                ensure!(belongs, "its `hello` is not that of rank {rank} of this run");
                Ok(journal)
            });
            match journal {
                Ok(journal) => {
                    if let Some(error) = journal.errors.first() {
                        fail(
                            FindingKind::RuntimeError,
                            &[rank],
                            format!("rank {rank} of {label} met an error: {}", printable(error)),
                        );
                    }
                    run.journals.insert(rank, journal);
                }
                Err(error) => fail(
                    FindingKind::UntrustedEvidence,
                    &[rank],
                    printable(&format!("{}: {error:#}", file.display())),
                ),
            }
        }
        run.missing =
            Rank::all(world).filter(|rank| present.binary_search(rank).is_err()).collect();
        if !run.missing.is_empty() {
            let advice = "if the hosts share no file system, copy their journals into one folder";
            fail(
                FindingKind::RankMissing,
                &run.missing,
                format!("{} of {label} left no journal\n{advice}", ranks(&run.missing)),
            );
        }
        Ok(run)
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
