//! A checkpoint's file on disk. It holds no descriptor of its own, so any number of them may be
//! open, and it can tell whether the file is still the one that was first opened.

use std::{
    collections::VecDeque,
    fs::{File, Metadata},
    io,
    os::unix::fs::{FileExt, MetadataExt},
    path::PathBuf,
    sync::{Arc, Mutex, Weak},
};

use tpgate_base::sync::lock;

/// How many descriptors all checkpoints may hold together. The oldest is closed first.
const MAX_OPEN: usize = 64;
static OPEN: Mutex<VecDeque<Arc<File>>> = Mutex::new(VecDeque::new());

/// What happened to a file after it was opened.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Change {
    Removed,
    Replaced,
    Truncated,
    Rewritten,
}

pub struct DiskFile {
    path: PathBuf,
    opened: Metadata,
    /// The time of the last status change that was found to be harmless, such as a `chmod`.
    status_time: Mutex<(i64, i64)>,
    descriptor: Mutex<Weak<File>>,
}

fn status_time(metadata: &Metadata) -> (i64, i64) {
    (metadata.ctime(), metadata.ctime_nsec())
}

impl DiskFile {
    pub fn open(path: PathBuf) -> io::Result<Self> {
        let opened = File::open(&path)?.metadata()?;
        let status_time = status_time(&opened).into();
        Ok(Self { path, opened, status_time, descriptor: Mutex::default() })
    }

    pub fn size(&self) -> usize {
        self.opened.len() as usize
    }

    /// It is the same for two processes of one host only if they opened the same bytes.
    pub fn identity(&self) -> [u64; 5] {
        let (it, (seconds, nanoseconds)) = (&self.opened, status_time(&self.opened));
        [it.dev(), it.ino(), it.len(), seconds as u64, nanoseconds as u64]
    }

    fn descriptor(&self) -> io::Result<Arc<File>> {
        let mut own = lock(&self.descriptor);
        if let Some(file) = own.upgrade() {
            return Ok(file);
        }
        let (file, mut open) = (Arc::new(File::open(&self.path)?), lock(&OPEN));
        open.truncate(MAX_OPEN - 1);
        open.push_front(file.clone());
        *own = Arc::downgrade(&file);
        Ok(file)
    }

    pub fn read_at(&self, offset: usize, into: &mut [u8]) -> io::Result<()> {
        self.descriptor()?.read_exact_at(into, offset as u64)
    }

    fn compare(&self, now: &Metadata) -> Option<Change> {
        let then = &self.opened;
        if now.ino() != then.ino() {
            Some(Change::Replaced)
        } else if now.len() < then.len() {
            Some(Change::Truncated)
        } else {
            (now.len() > then.len() || now.modified().ok() != then.modified().ok())
                .then_some(Change::Rewritten)
        }
    }

    /// How the file has changed since it was opened. A writer may put the modification time back,
    /// so if only the file's status has changed, `same_bytes` decides.
    pub fn change(&self, same_bytes: impl FnOnce() -> bool) -> Option<Change> {
        let held = self.descriptor().and_then(|file| file.metadata()).ok();
        let mut accepted = lock(&self.status_time);
        let is_untouched =
            |held: &Metadata| self.compare(held).is_none() && status_time(held) == *accepted;
        if held.as_ref().is_some_and(is_untouched) {
            return None;
        }
        let named = match self.path.metadata() {
            Ok(named) => named,
            // Any other error says nothing about the file, and the next read reports it.
            Err(error) => {
                return (error.kind() == io::ErrorKind::NotFound).then_some(Change::Removed);
            }
        };
        let change = self.compare(&named).or_else(|| self.compare(held.as_ref()?));
        let change =
            change.or_else(|| (held.is_some() && !same_bytes()).then_some(Change::Rewritten));
        if change.is_none() {
            *accepted = status_time(&named);
        }
        change
    }
}
