//! Reads a run folder for `diff` or `audit`, and finds the faults that its journals alone show.

mod extent;
pub mod origin;

use std::{collections::BTreeMap, fs, os::unix::fs::MetadataExt, path::Path};

use anyhow::{Context, Result, ensure};
use tpgate_base::{
    ids::Rank,
    text::{printable, ranks, shell_word},
};
use tpgate_evidence::{
    Finding, FindingKind,
    folder::{self, TraceHeader},
    tap::{Extent, TapJournal},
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
    /// What is wrong with the journals themselves.
    pub findings: Vec<Finding>,
    /// The errors and kills that ended ranks. What they had recorded until then can be trusted.
    pub endings: Vec<Finding>,
    /// How much of a tapped run all the ranks have recorded.
    pub extent: Option<Extent>,
    /// Why the run failed its own checks. Only tpgate's runs have checks of their own.
    pub failure: Option<Finding>,
    pub notes: Vec<String>,
}

impl Run {
    /// Reads the run with its traces.
    pub fn read(path: &Path) -> Result<Self> {
        let mut run = Self::read_journals(path)?;
        let Some(extent) = run.extent else { return Ok(run) };
        let (taps, mut sequences) = (run.taps(), Vec::new());
        let journals = run.journals.iter().filter(|(_, journal)| journal.tap.is_some());
        for (index, (&rank, journal)) in journals.enumerate() {
            let made = TapJournal::sequences(&taps, index, extent, journal.numerics);
            sequences.push(made.context(folder::journal_path(path, rank).display().to_string())?);
        }
        let journals = run.journals.values_mut().filter(|journal| journal.tap.is_some());
        journals.zip(sequences).for_each(|(journal, made)| journal.sequences = made);
        Ok(run)
    }

    /// Reads the run, and leaves a tap's tensors on disk.
    pub(crate) fn read_journals(path: &Path) -> Result<Self> {
        let TraceHeader { schema, id, world, injected, incident } = TraceHeader::read(path)?;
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
                ensure!(
                    journal.tap.is_some() == (schema == tpgate_evidence::tap::SCHEMA),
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
        run.extent = extent::common(&mut run);
        run.endings = run.errors_and_kills();
        Ok(run)
    }

    fn errors_and_kills(&self) -> Vec<Finding> {
        let label = &self.label;
        let killed = self.journals.iter().filter(|(_, journal)| journal.is_unsealed);
        let killed: Vec<Rank> = killed.map(|(rank, _)| *rank).collect();
        let unsealed = (!killed.is_empty()).then(|| {
            let message = format!(
                "{} of {label} left a journal with no seal, so it was cut short\n\
                 the engine was killed or is still running, or the file is incomplete",
                ranks(&killed)
            );
            Finding::new(FindingKind::UntrustedEvidence, killed, message)
        });
        let errors = self.journals.iter().filter_map(|(&rank, journal)| {
            let error = printable(journal.errors.first()?);
            let message = format!("rank {rank} of {label} met an error: {error}");
            Some(Finding::new(FindingKind::RuntimeError, [rank], message))
        });
        // An engine that is being stopped kills workers in any state, but none records an error.
        let endings =
            self.journals.iter().filter_map(|(&at, it)| Some((at, it.tap.as_ref()?.ending)));
        let died = endings.filter(|(_, ending)| ending.open && ending.interrupted);
        let died: Vec<Rank> = died.map(|(rank, _)| rank).collect();
        let others_failed = self.journals.values().any(|journal| !journal.errors.is_empty());
        let died = (others_failed && !died.is_empty()).then(|| {
            let message = format!("{} of {label} died during a step", ranks(&died));
            Finding::new(FindingKind::RankDied, died, message)
        });
        unsealed.into_iter().chain(died).chain(errors).collect()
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
