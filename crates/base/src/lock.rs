//! Marks a folder of results as being written, so that no second command writes or deletes it.

use std::{
    fs::{self, File, TryLockError},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

const FILE: &str = ".lock";

/// The lock is released when this is dropped, or when the process dies.
pub struct FolderLock {
    path: PathBuf,
    _file: File,
}

/// On a file system without locks, every folder looks idle.
fn is_taken(file: &File) -> bool {
    matches!(file.try_lock(), Err(TryLockError::WouldBlock))
}

impl FolderLock {
    /// It is `None` if another command has the folder.
    pub fn take(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(FILE);
        let file = File::create(&path).with_context(|| {
            format!("{}: cannot write there; choose another --out", folder.display())
        })?;
        // The command that had the lock may have removed the file since it was opened here.
        let is_current = || Some(fs::metadata(&path).ok()?.ino() == file.metadata().ok()?.ino());
        Ok((!is_taken(&file) && is_current() == Some(true)).then(|| Self { path, _file: file }))
    }

    pub fn is_held(folder: &Path) -> bool {
        File::options().write(true).open(folder.join(FILE)).is_ok_and(|file| is_taken(&file))
    }
}

impl Drop for FolderLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_has_one_holder_at_a_time_and_is_left_as_it_was() {
        let folder = tempfile::tempdir().unwrap();
        let first = FolderLock::take(folder.path()).unwrap();
        assert!(first.is_some() && FolderLock::take(folder.path()).unwrap().is_none());
        assert!(FolderLock::is_held(folder.path()));
        drop(first);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
        assert!(FolderLock::take(folder.path()).unwrap().is_some());
    }
}
