//! Where a checkpoint's files come from: a folder, the hub's cache, memory, or an excerpt.

use std::{
    collections::BTreeMap,
    fs::File,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use tpgate_base::{
    digest::Digest,
    files,
    refusal::{Refusal, RefusalKind},
    text,
};

use super::{
    disk::DiskFile,
    excerpt::{Excerpt, FileExcerpt},
    hub::Hub,
};

pub enum Source {
    Folder(PathBuf),
    Hub(Box<Hub>),
    Memory(BTreeMap<&'static str, Arc<[u8]>>),
    Excerpt {
        /// What messages call it.
        label: String,
        excerpt: Excerpt,
        bytes: Arc<File>,
    },
}

/// An open file of a checkpoint. It is read at offsets instead of being memory-mapped, for two
/// reasons. Other ranks' shards stay out of this process's memory, and a file that is truncated
/// during the run gives an error where a mapping would crash.
pub struct OpenFile {
    pub name: String,
    pub label: String,
    pub size: usize,
    backing: Backing,
}

enum Backing {
    File(Box<DiskFile>),
    Memory(Arc<[u8]>),
    Excerpt(FileExcerpt, Arc<File>),
}

impl Source {
    /// Treats `model` as a folder if there is one of that name, and otherwise as a hub id.
    pub fn locate(model: &str, revision: Option<&str>) -> Result<Self> {
        let path = Path::new(model);
        if path.is_dir() {
            return Ok(Self::Folder(path.to_owned()));
        }
        ensure!(!path.exists(), "{model}: not a folder; name the folder that holds config.json");
        match Hub::new(model, revision)? {
            Some(hub) => Ok(Self::Hub(hub.into())),
            None => bail!(RefusalKind::ModelUnavailable.because(format!(
                "{model}: no such folder, and not a hub id such as Qwen/Qwen3-0.6B"
            ))),
        }
    }

    pub fn label(&self, name: &str) -> String {
        match self {
            Self::Folder(folder) => folder.join(name).display().to_string(),
            Self::Hub(hub) => format!("{}/{name}", hub.id),
            Self::Memory(_) => format!("built-in {name}"),
            Self::Excerpt { label, .. } => format!("{label}: {name}"),
        }
    }

    pub fn optional(&self, name: &str) -> Result<Option<OpenFile>> {
        let label = self.label(name);
        let open =
            |size, backing| OpenFile { name: name.into(), label: label.clone(), size, backing };
        let path = match self {
            // A link whose target is gone is a broken checkpoint, not an absent file.
            Self::Folder(folder) => {
                Some(folder.join(name)).filter(|path| path.symlink_metadata().is_ok())
            }
            Self::Hub(hub) => hub.fetch(name)?,
            Self::Memory(files) => {
                return Ok(files.get(name).map(|it| open(it.len(), Backing::Memory(it.clone()))));
            }
            Self::Excerpt { excerpt, bytes, .. } => {
                let Some(file) = excerpt.files.get(name) else { return Ok(None) };
                return Ok(Some(open(file.size, Backing::Excerpt(file.clone(), bytes.clone()))));
            }
        };
        let Some(path) = path else { return Ok(None) };
        let metadata = path.metadata().with_context(|| format!("{label}: cannot read it"))?;
        ensure!(metadata.is_file(), "{label}: not a regular file");
        let file = DiskFile::open(path).with_context(|| format!("{label}: cannot read it"))?;
        Ok(Some(open(file.size(), Backing::File(file.into()))))
    }

    /// The digest of a tensor, if it is known without reading that.
    pub(crate) fn known_digest(&self, tensor: &str) -> Option<Digest> {
        let Self::Excerpt { excerpt, .. } = self else { return None };
        excerpt.digests.get(tensor).copied()
    }

    /// A note on the files that were taken as absent only because the hub's cache lacks them.
    pub fn unconfirmed_files(&self) -> Option<String> {
        if let Self::Hub(hub) = self { hub.unconfirmed_files() } else { None }
    }

    /// The error for a file that is needed and absent. `more` is further advice, or is empty.
    pub fn missing(&self, name: &str, more: &str) -> Refusal {
        let (kind, advice) = match self {
            Self::Hub(hub) if hub.offline => (
                RefusalKind::ModelUnavailable,
                "not in the hub cache; unset HF_HUB_OFFLINE to download it",
            ),
            Self::Hub(_) => (
                RefusalKind::ModelUnavailable,
                "no such folder, and not on the hub or in its cache; check the id and the revision",
            ),
            _ => (RefusalKind::BadInput, "missing; copy or download the whole checkpoint again"),
        };
        let separator = if more.is_empty() { "" } else { "; " };
        kind.because(format!("{}: {advice}{separator}{more}", self.label(name)))
    }

    pub fn required(&self, name: &str) -> Result<OpenFile> {
        self.optional(name)?.ok_or_else(|| self.missing(name, "").into())
    }

    pub fn json_or_default<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T> {
        Ok(self.optional(name)?.map(|file| file.json()).transpose()?.unwrap_or_default())
    }
}

impl OpenFile {
    pub fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        tpgate_base::progress::tick();
        match &self.backing {
            Backing::File(file) => file.read_at(offset, into).with_context(|| {
                format!("{}: cannot read at byte {offset}; is it truncated?", self.label)
            }),
            Backing::Memory(bytes) => {
                into.copy_from_slice(bytes.get(offset..offset + into.len()).context("truncated")?);
                Ok(())
            }
            Backing::Excerpt(file, bytes) => {
                file.read_at(bytes, offset, into).with_context(|| self.label.clone())
            }
        }
    }

    /// The file on disk, unless this one is in memory or in an excerpt.
    pub fn on_disk(&self) -> Option<&DiskFile> {
        if let Backing::File(file) = &self.backing { Some(file) } else { None }
    }

    pub fn text(&self) -> Result<String> {
        let (label, limit) = (&self.label, files::MAX_TEXT_BYTES);
        ensure!(self.size <= limit, "{label}: larger than the limit of {}", text::bytes(limit));
        let mut bytes = vec![0; self.size];
        self.read_at(0, &mut bytes)?;
        files::decode(&bytes).context(self.label.clone())
    }

    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        files::parse_json(&super::python::standard_json(&self.text()?)).context(self.label.clone())
    }
}
