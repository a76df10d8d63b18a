//! One side of a comparison, and what is wrong with it taken alone.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Result, ensure};
use serde::Deserialize;
use tpgate_base::{
    ids::Rank,
    text::{printable, ranks},
};
use tpgate_evidence::{Check, Finding, Incident, folder};

use super::journal::{Journal, Sequence};

#[derive(Deserialize)]
struct Header {
    id: String,
    world: usize,
    injected: Option<String>,
    incident: Option<Incident>,
}

#[derive(Clone, Default)]
pub struct Run {
    pub label: String,
    pub world: usize,
    pub injected: Option<String>,
    /// The journals that can be trusted.
    pub journals: BTreeMap<Rank, Journal>,
    pub missing: Vec<Rank>,
    pub findings: Vec<Finding>,
}

fn header(folder: &Path) -> Result<Header> {
    folder::read_header(folder, |header: &Header| header.world)
}

/// Whether another engine wrote this run folder.
pub fn is_tapped(folder: &Path) -> bool {
    header(folder).is_ok_and(|header| header.id == "tap")
}

impl Run {
    pub fn read(path: &Path) -> Result<Self> {
        let Header { id, world, injected, incident } = header(path)?;
        let label = printable(&path.to_string_lossy());
        let mut run = Self { label: label.clone(), world, injected, ..Self::default() };
        let mut fail = |check, who: &[Rank], message| {
            run.findings.push(Finding::new(check, who.to_vec(), message))
        };
        if let Some(incident) = incident {
            fail(
                Check::RollCall,
                &incident.ranks,
                format!("{label} ended early; `tpgate check` says why"),
            );
        }
        let present = folder::ranks_in(path)?;
        for &rank in &present {
            let file = folder::journal_path(path, rank);
            let journal = Journal::read(&file).and_then(|journal| {
                let claim =
                    journal.hello.as_ref().map(|hello| (&hello.run_id, hello.rank, hello.world));
                let belongs = claim == Some((&id, rank, world)) && rank.0 < world;
                ensure!(belongs, "its `hello` is not that of rank {rank} of this run");
                Ok(journal)
            });
            match journal {
                Ok(journal) => {
                    if let Some(error) = journal.errors.first() {
                        fail(
                            Check::Runtime,
                            &[rank],
                            format!("rank {rank} of {label} met an error: {}", printable(error)),
                        );
                    }
                    run.journals.insert(rank, journal);
                }
                Err(error) => fail(
                    Check::RollCall,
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
                Check::RollCall,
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
