//! Finds the recordings in a tap's folder. Each start of an engine adds one, each data-parallel
//! replica has its own, and a compiled engine adds more as it runs.

use std::{
    fs,
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use crate::folder::HEADER;

/// The tap deletes a recording that has this file only after all others.
const KEEP: &str = "keep";
/// A rank that could not create its files leaves this one.
const DROPPED: &str = "dropped";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Recording {
    /// The folder of the replica that made it.
    pub replica: PathBuf,
    /// It is 0 for the recording in that folder itself.
    pub number: usize,
    pub path: PathBuf,
}

/// The subfolders that are named by `prefix` and a number, in the order of those numbers.
fn numbered(folder: &Path, prefix: &str) -> Vec<(usize, PathBuf)> {
    let of_entry = |entry: fs::DirEntry| {
        Some((entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok()?, entry.path()))
    };
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut found = Vec::from_iter(entries.filter_map(of_entry));
    found.sort();
    found
}

impl Recording {
    pub fn at(path: &Path) -> Self {
        Self { replica: path.to_owned(), number: 0, path: path.to_owned() }
    }

    /// Each replica's recordings, oldest first.
    pub fn all_in(folder: &Path) -> Vec<Self> {
        let (replicas, mut all) = (numbered(folder, "dp-").into_iter().map(|it| it.1), Vec::new());
        for replica in [folder.to_owned()].into_iter().chain(replicas) {
            let own = [(0, replica.clone())].into_iter().chain(numbered(&replica, "part-"));
            all.extend(own.map(|(number, path)| Self { replica: replica.clone(), number, path }));
        }
        all.retain(Self::exists);
        all
    }

    /// The tap deletes a recording's header first.
    pub fn exists(&self) -> bool {
        self.path.join(HEADER).exists() && !self.path.join(DROPPED).exists()
    }

    /// Asks the tap to keep the recording, and these requests in it.
    pub fn keep(&self, requests: &[&str]) -> Result<()> {
        let path = self.path.join(KEEP);
        let lines: String =
            requests.iter().map(|it| format!("{}\n", serde_json::json!(it))).collect();
        let file = fs::File::options().append(true).create(true).mode(0o600).open(&path);
        file.and_then(|mut it| it.write_all(lines.as_bytes())).context(path.display().to_string())
    }
}
