//! Reads a run folder for `diff` or `audit`, and finds the faults that its journals alone show.

mod endings;
mod extent;
pub mod origin;

use std::{collections::BTreeMap, fs, os::unix::fs::MetadataExt, path::Path};

use anyhow::{Context, Result, ensure};
use tpgate_base::{
    ids::Rank,
    text::{printable, ranks},
};
use tpgate_evidence::{
    Finding, FindingKind, RunId,
    folder::{self, TraceHeader},
    tap::{self, Extent, TapJournal},
    trace_journal::{Sequence, TraceJournal},
};

use crate::{
    report,
    verdict::{Outcome, RankInfo, RunInfo},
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
    /// The tapped ranks that a fatal signal ended.
    pub crashes: Vec<Finding>,
    /// What is wrong with the journals themselves.
    pub findings: Vec<Finding>,
    /// How much of a tapped run all the ranks have recorded.
    pub extent: Option<Extent>,
    /// Why the run failed its own checks. Only tpgate's runs have checks of their own.
    pub failure: Option<Finding>,
    /// Whether it is a recording of another engine, whose requests are its users' own.
    pub is_tapped: bool,
    pub notes: Vec<String>,
}

impl Run {
    /// Reads the run with its traces.
    pub fn read(path: &Path) -> Result<Self> {
        let mut run = Self::read_journals(path)?;
        let Some(extent) = &run.extent else { return Ok(run) };
        let (taps, mut sequences) = (run.taps(), Vec::new());
        let journals = run.journals.iter().filter(|(_, journal)| journal.tap.is_some());
        for (index, (&rank, _)) in journals.enumerate() {
            let made = TapJournal::sequences(&taps, index, extent);
            sequences.push(made.context(folder::journal_path(path, rank).display().to_string())?);
        }
        let journals = run.journals.values_mut().filter(|journal| journal.tap.is_some());
        journals.zip(sequences).for_each(|(journal, made)| journal.sequences = made);
        Ok(run)
    }

    /// Reads the run, and leaves a tap's tensors on disk.
    pub(crate) fn read_journals(path: &Path) -> Result<Self> {
        let TraceHeader { schema, id, world, injected, incident, unrecorded } =
            TraceHeader::read(path)?;
        let label = printable(&path.to_string_lossy());
        let first = fs::metadata(folder::journal_path(path, Rank(0))).ok();
        let inode = first.map(|file| (file.dev(), file.ino()));
        let mut run = Self { label: label.clone(), inode, world, injected, ..Self::default() };
        run.is_tapped = id == RunId::Tap;
        if let Some(why) = unrecorded {
            let message = printable(&format!("the engine ran unrecorded: {why}"));
            run.findings.push(Finding::new(FindingKind::MissingEvidence, [], message));
            return Ok(run);
        }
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
        let stamps = Vec::from_iter(present.iter().map(|rank| stamp(path, *rank)));
        for &rank in &present {
            let file = folder::journal_path(path, rank);
            let journal = read_while_written(path, rank).and_then(|journal| {
                let belongs =
                    journal.hello.as_ref().is_some_and(|hello| hello.belongs_to(&id, rank, world));
                ensure!(belongs, "its `hello` is not that of rank {rank} of this run");
                ensure!(
                    journal.tap.is_some() == tap::has_tensors(schema),
                    "it is not in the format that run.json names, so it is from another run"
                );
                Ok(journal)
            });
            match journal {
                Ok(journal) => drop(run.journals.insert(rank, journal)),
                Err(error) => fail(
                    FindingKind::UntrustedEvidence,
                    &[rank],
                    printable(&format!("{}: {error:#}", file.display())),
                ),
            }
        }
        for (rank, before) in present.iter().zip(stamps) {
            if let Some(journal) = run.journals.get_mut(rank) {
                journal.is_growing = stamp(path, *rank) != before;
            }
        }
        run.crashes = present.iter().filter_map(|rank| endings::crash(path, *rank)).collect();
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
            run.failure = own_failure(path)?;
        } else {
            origin::drop_strays(&mut run);
        }
        run.extent = extent::common(&mut run);
        Ok(run)
    }

    /// The journals that a tap wrote with its tensors, in rank order.
    pub(crate) fn taps(&self) -> Vec<&TapJournal> {
        self.journals.values().filter_map(|journal| journal.tap.as_ref()).collect()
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

/// It changes whenever a journal is written.
fn stamp(folder: &Path, rank: Rank) -> Option<(u64, i64, i64)> {
    let file = fs::metadata(folder::journal_path(folder, rank)).ok()?;
    Some((file.len(), file.mtime(), file.mtime_nsec()))
}

/// An engine that is still running may replace its journal's last lines just as they are read.
fn read_while_written(folder: &Path, rank: Rank) -> Result<TraceJournal> {
    const ATTEMPTS: usize = 8;
    let file = folder::journal_path(folder, rank);
    for _ in 1..ATTEMPTS {
        let (before, read) = (stamp(folder, rank), TraceJournal::read(&file));
        if read.is_ok() || stamp(folder, rank) == before {
            return read;
        }
    }
    TraceJournal::read(&file)
}

/// Judges one of tpgate's own runs as `tpgate check` does, and returns the cause if it fails.
fn own_failure(path: &Path) -> Result<Option<Finding>> {
    let (header, evidence) = folder::read(path)?;
    let verdict = report::verdict(path, &header, &evidence);
    if verdict.verdict == Outcome::Pass {
        return Ok(None);
    }
    let cause = verdict.findings.into_iter().next().unwrap_or_else(|| {
        Finding::new(FindingKind::MissingEvidence, [], "a case did not run".to_owned())
    });
    Ok(Some(cause))
}
