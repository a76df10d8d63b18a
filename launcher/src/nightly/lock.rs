//! Marks a night as running, so that no other process resumes it or deletes its run folders.

use std::{
    fs::{File, TryLockError},
    path::Path,
};

use anyhow::{Context, Result, ensure};

const FILE: &str = ".lock";

/// The operating system releases the lock when this is dropped, or when the process dies.
pub struct NightLock {
    _file: File,
}

/// On a file system without locks, every night looks idle.
fn is_taken(file: &File) -> bool {
    matches!(file.try_lock(), Err(TryLockError::WouldBlock))
}

impl NightLock {
    pub fn take(night: &Path) -> Result<Self> {
        let path = night.join(FILE);
        let file =
            File::create(&path).with_context(|| format!("{}: cannot write it", path.display()))?;
        ensure!(
            !is_taken(&file),
            "{}: this night is still running; wait for it, or leave out --resume",
            night.display()
        );
        Ok(Self { _file: file })
    }
}

pub fn is_running(night: &Path) -> bool {
    File::options().write(true).open(night.join(FILE)).is_ok_and(|file| is_taken(&file))
}
