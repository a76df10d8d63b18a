//! Reads one of the two runs that `diff` compares, and finds the faults that show without the
//! other.

use std::{collections::BTreeMap, fs, os::unix::fs::MetadataExt, path::Path};

use anyhow::{Result, ensure};
use tpgate_base::{
    ids::Rank,
    text::{printable, ranks, shell_word},
};
use tpgate_evidence::{
    Finding, FindingKind,
    folder::{self, TraceHeader},
    trace_journal::{Sequence, TraceJournal},
};

use super::origin;
use crate::{report, verdict::Outcome};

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
    /// What is wrong with the journals themselves.
    pub findings: Vec<Finding>,
    /// Why the run failed its own checks. Only tpgate's runs have checks of their own.
    pub failure: Option<Finding>,
    pub notes: Vec<String>,
}

impl Run {
    pub fn read(path: &Path) -> Result<Self> {
        let TraceHeader { id, world, injected, incident } = TraceHeader::read(path)?;
        let label = printable(&path.to_string_lossy());
        let first = fs::metadata(folder::journal_path(path, Rank(0))).ok();
        let inode = first.map(|file| (file.dev(), file.ino()));
        let mut run = Self { label: label.clone(), inode, world, injected, ..Self::default() };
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
        if run.journals.values().any(|journal| journal.from_tpgate) {
            run.failure = own_failure(path, &label)?;
        } else {
            origin::drop_strays(&mut run);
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

/// Judges one of tpgate's own runs as `tpgate check` does, and returns the cause if it fails.
fn own_failure(path: &Path, label: &str) -> Result<Option<Finding>> {
    let (header, evidence) = folder::read(path)?;
    let verdict = report::verdict(path, &header, &evidence);
    if verdict.verdict == Outcome::Pass {
        return Ok(None);
    }
    let cause = verdict.findings.into_iter().next().unwrap_or_else(|| {
        Finding::new(FindingKind::MissingEvidence, [], "a case did not run".to_owned())
    });
    let message = format!(
        "{label} failed its own checks: {}\n`tpgate check {}` gives its whole report",
        cause.message,
        shell_word(label)
    );
    Ok(Some(Finding { message, ..cause }))
}
