//! Reads a run folder for `diff` or `audit`. It may be that of a tap which is still recording.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use tpgate_base::ids::Rank;

use crate::{
    Evidence, Hello,
    folder::{self, Header, TraceHeader},
    tap,
    trace_journal::TraceJournal,
};

pub struct TracedFolder {
    pub path: PathBuf,
    pub header: TraceHeader,
    /// The device and inode of rank 0's journal, which are the same through any path or link.
    pub inode: Option<(u64, u64)>,
    /// The journal of each rank that left one, or why it cannot be trusted.
    pub journals: BTreeMap<Rank, Result<TraceJournal>>,
    /// The tapped ranks that a fatal signal ended, each with the file that has its stack.
    pub crashes: Vec<(Rank, PathBuf)>,
    /// All the evidence of one of tpgate's own runs, which has a verdict of its own.
    pub own: Option<(Header, Evidence)>,
}

/// The text of each journal as one process read it, and whether it was growing then. With these,
/// another process gets the same recording although the tap has gone on writing.
pub type Copies = BTreeMap<Rank, (Vec<u8>, bool)>;

/// A file's size and time, which change whenever it is written.
pub type Stamp = (u64, i64, i64);

/// Those of a folder's journals, in the order of their ranks.
pub fn stamps(path: &Path) -> Vec<Option<Stamp>> {
    let ranks = folder::ranks_in(path).unwrap_or_default().into_iter();
    ranks.map(|rank| stamp(&folder::journal_path(path, rank))).collect()
}

fn stamp(file: &Path) -> Option<Stamp> {
    fs::metadata(file).ok().map(|it| (it.len(), it.mtime(), it.mtime_nsec()))
}

/// An engine that is still running may replace its journal's last lines just as they are read.
fn read_while_written(
    file: &Path,
    mut read: impl FnMut() -> Result<TraceJournal>,
) -> Result<TraceJournal> {
    const ATTEMPTS: usize = 8;
    for _ in 1..ATTEMPTS {
        let (before, read) = (stamp(file), read());
        if read.is_ok() || stamp(file) == before {
            return read;
        }
    }
    read()
}

impl TracedFolder {
    /// A tap's tensors stay on disk.
    pub fn read(path: &Path) -> Result<Self> {
        Self::read_with_copies(path, None)
    }

    /// Takes the journals from `copies`, or else fills them if they are empty.
    pub fn read_with_copies(path: &Path, mut copies: Option<&mut Copies>) -> Result<Self> {
        let are_given = copies.as_ref().is_some_and(|it| !it.is_empty());
        let (header, file) = (TraceHeader::read(path)?, |rank| folder::journal_path(path, rank));
        let ranks = folder::ranks_in(path)?;
        let stamps = Vec::from_iter(ranks.iter().map(|rank| stamp(&file(*rank))));
        let mut read = |rank: Rank| {
            let file = &file(rank);
            let journal = read_while_written(file, || {
                let Some(copies) = &mut copies else { return TraceJournal::read(file) };
                let text = &mut copies.entry(rank).or_default().0;
                TraceJournal::read_from(file, || {
                    if !are_given {
                        *text = fs::read(file)?;
                    }
                    Ok(&text[..])
                })
            })?;
            let belongs = |hello: &Hello| hello.belongs_to(&header.id, rank, header.world);
            ensure!(
                journal.hello.as_ref().is_some_and(belongs),
                "its `hello` is not that of rank {rank} of this run"
            );
            ensure!(
                journal.tap.is_some() == tap::has_tensors(&header.id, header.schema),
                "it is not in the format that run.json names, so it is from another run"
            );
            Ok(journal)
        };
        let mut journals = BTreeMap::from_iter(ranks.iter().map(|&rank| (rank, read(rank))));
        for ((rank, journal), before) in journals.iter_mut().zip(stamps) {
            let mut is_growing = stamp(&file(*rank)) != before;
            if let Some((_, copied)) = copies.as_mut().and_then(|it| it.get_mut(rank)) {
                is_growing = if are_given { *copied } else { is_growing };
                *copied = is_growing;
            }
            journal.iter_mut().for_each(|it| it.is_growing = is_growing);
        }
        // A tap leaves this file empty if there was no crash.
        let crashes = ranks.iter().map(|&rank| (rank, file(rank).with_extension("crash")));
        let is_own = journals.values().flatten().any(|journal| journal.from_tpgate);
        Ok(Self {
            path: path.to_owned(),
            inode: fs::metadata(file(Rank(0))).ok().map(|it| (it.dev(), it.ino())),
            crashes: crashes.filter(|it| stamp(&it.1).is_some_and(|(size, ..)| size > 0)).collect(),
            own: is_own.then(|| folder::read(path)).transpose()?,
            header,
            journals,
        })
    }

    /// Like [`Self::read`], and a tap's tensors are turned into the traces that `diff` compares.
    pub fn read_with_traces(path: &Path) -> Result<Self> {
        let mut folder = Self::read(path)?;
        let taps =
            Vec::from_iter(folder.journals.values().flatten().filter_map(|it| it.tap.as_ref()));
        let (name, count) = (path.display(), tap::Recording::all_in(path).len());
        ensure!(
            taps.iter().all(|it| it.cache.is_none()),
            "{name}: it has only the KV cache, which `tpgate audit` judges; for `diff`, record in eager mode"
        );
        ensure!(
            taps.iter().all(|it| it.first_layer == 0),
            "{name}: it has pipeline stages, which `diff` does not compare; use `tpgate audit` on each run"
        );
        ensure!(
            count < 2,
            "{name}: it holds {count} recordings; record each run into a folder of its own"
        );
        ensure!(
            !folder.journals.values().flatten().any(|it| it.quantizes),
            "{name}: it quantised its activations or its KV cache, so two correct runs may differ by more than `diff` allows"
        );
        let extent = tap::Extent::common(&taps);
        let sequences = |index| tap::TapJournal::sequences(&taps, index, &extent);
        let all = (0..taps.len()).map(sequences).collect::<Result<Vec<_>>>();
        let all = all.with_context(|| path.display().to_string())?;
        folder.journals.values_mut().flatten().zip(all).for_each(|(it, made)| it.sequences = made);
        Ok(folder)
    }
}
