//! One model's part of the hub cache, in the layout of Python's `huggingface_hub`:
//!
//! ```text
//! models--OWNER--NAME/blobs/ETAG              the bytes
//!                     snapshots/COMMIT/FILE   a link to a blob
//!                     refs/BRANCH             the commit that the branch was last seen at
//!                     .no_exist/COMMIT/FILE   says that the commit has no such file
//! ```

use std::{
    fs::{self, File},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use tpgate_base::files;

use super::{client::RemoteFile, home, is_commit, is_name, path_variable};

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

pub enum Entry {
    File {
        commit: String,
        path: PathBuf,
    },
    /// The commit is known to have no such file.
    Absent,
    Unknown,
}

fn create_parent(path: &Path) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

fn cannot_write(path: &Path) -> String {
    format!("{}: cannot write it; set HF_HUB_CACHE to a writable folder", path.display())
}

impl Cache {
    pub fn of(id: &str) -> Self {
        let root = path_variable("HF_HUB_CACHE").or_else(|| path_variable("HUGGINGFACE_HUB_CACHE"));
        let root = root.unwrap_or_else(|| home().join("hub"));
        let name = format!("models--{}", id.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    fn path(&self, part: &str, commit: &str, name: &str) -> PathBuf {
        self.folder.join(part).join(commit).join(name)
    }

    fn commit_of(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.to_owned());
        }
        let stored = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        Some(stored.trim().to_owned()).filter(|commit| is_name(commit))
    }

    pub fn find(&self, revision: &str, name: &str) -> Entry {
        let Some(commit) = self.commit_of(revision) else { return Entry::Unknown };
        // The blob itself is given, since another client may replace the link at any time.
        match self.path("snapshots", &commit, name).canonicalize() {
            Ok(path) => Entry::File { commit, path },
            Err(_) if self.path(".no_exist", &commit, name).exists() => Entry::Absent,
            Err(_) => Entry::Unknown,
        }
    }

    /// Whether the snapshot has a link of this name, even one whose blob has been deleted.
    pub fn lists(&self, commit: &str, name: &str) -> bool {
        self.path("snapshots", commit, name).symlink_metadata().is_ok()
    }

    /// Waits for a lock, which is held until the file is dropped. A read-only cache needs none.
    fn lock(&self, name: &str) -> Option<File> {
        fs::create_dir_all(&self.locks).ok()?;
        let file = File::create(self.locks.join(format!("{name}.lock"))).ok()?;
        file.lock().ok()?;
        Some(file)
    }

    /// Adds a file to its snapshot. Unless the cache has its bytes already, `download` must append
    /// them to the draft, which holds whatever an interrupted download left there.
    pub fn add(
        &self,
        file: &RemoteFile,
        name: &str,
        download: impl FnOnce(&mut File) -> Result<()>,
    ) -> Result<()> {
        // Only one rank downloads the file, and the others then find it. Python's client takes the
        // same lock before it writes to the same draft.
        let _lock = self.lock(&file.etag);
        let blob = self.folder.join("blobs").join(&file.etag);
        if !blob.exists() {
            let path = blob.with_added_extension("incomplete");
            let open = |()| File::options().create(true).read(true).append(true).open(&path);
            let mut draft =
                create_parent(&path).and_then(open).with_context(|| cannot_write(&path))?;
            download(&mut draft)?;
            let stored = draft.sync_all().and_then(|()| fs::rename(&path, &blob));
            stored.with_context(|| cannot_write(&blob))?;
        }
        let link = self.path("snapshots", &file.commit, name);
        let target = format!("{}blobs/{}", "../".repeat(name.split('/').count() + 1), file.etag);
        if link.exists() {
            return Ok(());
        }
        // A link whose blob was deleted may be in the way.
        let _ = fs::remove_file(&link);
        create_parent(&link)
            .and_then(|()| symlink(target, &link))
            .with_context(|| cannot_write(&link))
    }

    /// Records the commit that a branch or tag is at, for runs without the hub.
    pub fn point(&self, revision: &str, commit: &str) -> Result<()> {
        if is_commit(revision) || self.commit_of(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let path = self.folder.join("refs").join(revision);
        create_parent(&path).with_context(|| cannot_write(&path))?;
        files::write_atomic(&path, commit.as_bytes())
    }

    /// This only saves a later request, so a cache that cannot be written is no error.
    pub fn note_absent(&self, commit: &str, name: &str) {
        let path = self.path(".no_exist", commit, name);
        let _ = create_parent(&path).and_then(|()| File::create(&path));
    }
}
