//! Writes and reads a run folder, which holds `run.json` and one journal for each rank.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tpgate_base::{
    files,
    ids::{MAX_RANKS, Rank},
    invocation::{self, RunCommands},
    lock::FolderLock,
};

use super::{Event, Evidence, Incident, IncidentKind, Journal, RunId, SCHEMA, journal::Seal};

pub const HEADER: &str = "run.json";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Header {
    pub schema: u32,
    pub id: RunId,
    pub version: String,
    pub world: usize,
    /// The arguments that the ranks were given.
    pub arguments: Vec<String>,
    /// The fault that was injected, if any. It is not copied into [`Evidence`], so that the judge
    /// cannot see it.
    pub injected: Option<String>,
    /// The faults that `controls` injected and the judge got wrong.
    pub controls: Vec<crate::Finding>,
    pub incident: Option<Incident>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub soak: Option<crate::Soak>,
    /// The commands that start the run again. They are stored in a file of their own.
    #[serde(skip)]
    pub commands: Option<RunCommands>,
}

pub fn journal_path(folder: &Path, rank: Rank) -> PathBuf {
    folder.join(format!("rank-{rank}.jsonl"))
}

/// A run folder that is open for writing.
pub struct Folder {
    pub path: PathBuf,
    pub header: Header,
    journals: BTreeMap<Rank, (File, Seal)>,
    attached: BTreeSet<String>,
}

/// A new folder for results, which no other command can take while this one has it.
pub struct Claimed {
    pub path: PathBuf,
    _lock: FolderLock,
}

/// Creates the folder `wanted` for results. If none is given, it creates one under `parent` that is
/// named for the current time.
pub fn create(wanted: Option<&Path>, parent: impl AsRef<Path>) -> Result<Claimed> {
    let path = match wanted {
        Some(path) => {
            fs::create_dir_all(path).with_context(|| cannot_create(path)).map(|()| path.into())
        }
        None => create_stamped(parent.as_ref()),
    }?;
    let refusal = |why: &str| format!("{}: {why}; choose another --out", path.display());
    let ensure_unused = || {
        let is_used = [HEADER, "verdict.json"].iter().any(|file| path.join(file).exists());
        ensure!(!is_used, refusal("holds an earlier run, which is never overwritten"));
        Ok(())
    };
    // An earlier run's folder is not touched, and one may be finished just before it is locked.
    ensure_unused()?;
    let lock = FolderLock::take(&path)?;
    let lock = lock.with_context(|| refusal("another command is writing its results there"))?;
    ensure_unused()?;
    Ok(Claimed { path, _lock: lock })
}

fn cannot_create(path: &Path) -> String {
    format!("{}: cannot create it; pass --out with a writable place", path.display())
}

fn cannot_write(path: &Path) -> String {
    format!("{}: cannot write it", path.display())
}

fn create_stamped(parent: &Path) -> Result<PathBuf> {
    fs::create_dir_all(parent).with_context(|| cannot_create(parent))?;
    let stamp = jiff::Timestamp::now().strftime("%Y-%m-%dT%H-%M-%S").to_string();
    let mut path = parent.join(&stamp);
    for attempt in 2.. {
        match fs::create_dir(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {
                path.set_file_name(format!("{stamp}-{attempt}"))
            }
            made => return made.with_context(|| cannot_create(&path)).map(|()| path),
        }
    }
    Ok(path)
}

impl Folder {
    pub fn create(wanted: Option<&Path>, mut header: Header) -> Result<Self> {
        let Claimed { path, _lock } = create(wanted, "runs")?;
        // From here on this file keeps other commands out, even where there are no locks.
        File::create_new(path.join(HEADER)).with_context(|| {
            format!("{}: cannot write there; choose another --out", path.display())
        })?;
        let kind = IncidentKind::Unfinished;
        header.incident = Some(Incident { kind, ranks: Vec::new(), progress: Vec::new() });
        files::write_json(&path.join(HEADER), &header)?;
        Ok(Self { path, header, journals: BTreeMap::new(), attached: BTreeSet::new() })
    }

    pub fn append(&mut self, rank: Rank, event: &Event) -> Result<()> {
        let path = journal_path(&self.path, rank);
        let failure = || cannot_write(&path);
        let (file, seal) = match self.journals.entry(rank) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(slot) => {
                slot.insert((File::create(&path).with_context(failure)?, Seal::default()))
            }
        };
        let line = serde_json::to_string(event)? + "\n";
        seal.add(line.as_bytes());
        file.write_all(line.as_bytes()).with_context(failure)
    }

    /// Appends bytes to a file in the folder. It refuses a name that could point outside the
    /// folder, or overwrite a journal or the header.
    pub fn attach(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        let allowed =
            !name.contains('/') && (name.ends_with(".safetensors") || name.ends_with(".log"));
        ensure!(allowed, "a rank sent a file named {name:?}");
        let path = self.path.join(name);
        let first = self.attached.insert(name.to_owned());
        let file =
            if first { File::create(&path) } else { File::options().append(true).open(&path) };
        file.and_then(|mut file| file.write_all(bytes)).with_context(|| cannot_write(&path))
    }

    pub fn close(&mut self, incident: Option<Incident>) -> Result<()> {
        for (rank, (mut file, seal)) in std::mem::take(&mut self.journals) {
            let written = writeln!(file, "{}", serde_json::to_string(&seal)?);
            written.with_context(|| cannot_write(&journal_path(&self.path, rank)))?;
        }
        self.header.incident = incident;
        files::write_json(&self.path.join(HEADER), &self.header)
    }

    /// Deletes what a refused run has written, so that the same `--out` can be used again.
    pub fn discard(&self) {
        let journals = self.journals.keys().map(|&rank| journal_path(&self.path, rank));
        let attached = self.attached.iter().map(|name| self.path.join(name));
        for file in journals.chain(attached).chain([self.path.join(HEADER)]) {
            let _ = fs::remove_file(file);
        }
        let _ = fs::remove_dir(&self.path);
    }
}

/// The ranks that have a journal in the folder.
pub fn ranks_in(folder: &Path) -> Result<Vec<Rank>> {
    let entries =
        fs::read_dir(folder).with_context(|| format!("{}: cannot list it", folder.display()))?;
    let rank =
        |name: &str| name.strip_prefix("rank-")?.strip_suffix(".jsonl")?.parse().ok().map(Rank);
    let mut ranks: Vec<Rank> =
        entries.flatten().filter_map(|entry| rank(entry.file_name().to_str()?)).collect();
    ranks.sort();
    ranks.dedup();
    Ok(ranks)
}

/// The part of `run.json` that another engine writes too.
#[derive(Deserialize)]
pub struct TraceHeader {
    pub schema: u32,
    pub id: RunId,
    pub world: usize,
    pub injected: Option<String>,
    pub incident: Option<Incident>,
    /// Why a tap recorded nothing of its engine, if that is so.
    pub unrecorded: Option<String>,
    /// Whether a trainer had replaced the weights that the engine loaded.
    #[serde(default)]
    pub weights_replaced: bool,
}

impl TraceHeader {
    pub fn read(folder: &Path) -> Result<Self> {
        read_header(folder, crate::tap::SCHEMA, |header: &Self| header.world)
    }
}

/// Reads only the fields of `run.json` that `T` has, since other engines write fewer than tpgate.
fn read_header<T: serde::de::DeserializeOwned>(
    folder: &Path,
    newest: u32,
    world: impl Fn(&T) -> usize,
) -> Result<T> {
    let path = folder.join(HEADER);
    ensure!(path.exists(), "{}: not a run folder, since it has no {HEADER}", folder.display());
    let header = files::read_versioned(&path, newest)?;
    ensure!(
        (1..=MAX_RANKS).contains(&world(&header)),
        "{}: `world` must be from 1 to {MAX_RANKS}",
        path.display()
    );
    Ok(header)
}

pub fn read(folder: &Path) -> Result<(Header, Evidence)> {
    let mut header = read_header(folder, SCHEMA, |header: &Header| header.world)?;
    // A run that is unfinished, or is from an earlier release, has no commands.
    header.commands =
        files::read_versioned(&folder.join(invocation::FILE), invocation::SCHEMA).ok();
    let read = |rank| Journal::read(&journal_path(folder, rank), rank, header.schema);
    let journals = ranks_in(folder)?.into_iter().map(read).collect();
    let evidence = Evidence {
        id: header.id.clone(),
        world: header.world,
        incident: header.incident.clone(),
        journals,
        soak: header.soak.clone(),
    };
    Ok((header, evidence))
}
