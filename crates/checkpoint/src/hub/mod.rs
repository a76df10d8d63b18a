//! Files of a model on the Hugging Face hub, through the cache that Python's clients use.

mod cache;
mod client;
mod verify;

use std::{
    collections::BTreeSet,
    env,
    path::PathBuf,
    sync::{Mutex, OnceLock},
};

use anyhow::{Context, Result, ensure};
use cache::{Cache, Entry};
use client::{Client, Metadata};
use tpgate_base::{
    progress,
    refusal::{RefusalKind, RefuseAs},
    sync::lock,
};

pub struct Hub {
    pub id: String,
    pub offline: bool,
    /// The branch, tag or commit that the user asked for.
    revision: String,
    cache: Cache,
    client: Client,
    /// The commit that the first file came from, so that a moving branch cannot mix two.
    commit: OnceLock<String>,
    /// The files that were taken as absent without the hub's word for it.
    unconfirmed: Mutex<BTreeSet<String>>,
}

/// Whether the text is safe as one part of a path and of a URL.
fn is_name(part: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    !part.is_empty() && !part.starts_with('.') && part.chars().all(allowed)
}

fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.chars().all(|c| c.is_ascii_hexdigit())
}

/// An environment variable, unless it is empty.
fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// Reads a boolean variable as `huggingface_hub` does, for which any other value is false.
fn is_true(value: Option<String>) -> bool {
    value.is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

/// A variable that names a path. No shell has expanded a `~` in it if a container's file set it.
fn path_variable(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(variable(name)?);
    let in_home = path.strip_prefix("~").ok().and_then(|rest| Some(env::home_dir()?.join(rest)));
    Some(in_home.unwrap_or(path))
}

/// The folder that holds the cache and the token, unless variables of their own move them.
fn home() -> PathBuf {
    let caches = path_variable("XDG_CACHE_HOME");
    let caches = caches.unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache"));
    path_variable("HF_HOME").unwrap_or(caches.join("huggingface"))
}

impl Hub {
    /// `None` if `id` is not of the form `owner/name`.
    pub fn new(id: &str, revision: Option<&str>) -> Result<Option<Self>> {
        let (id, pinned) = id.split_once('@').map_or((id, revision), |(id, pin)| (id, Some(pin)));
        if !id.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name)) {
            return Ok(None);
        }
        let revision = pinned.unwrap_or("main").to_owned();
        ensure!(
            revision.split('/').all(is_name),
            "`hf_revision` {revision:?} is not a commit, branch or tag"
        );
        let offline = variable("HF_HUB_OFFLINE").or_else(|| variable("TRANSFORMERS_OFFLINE"));
        Ok(Some(Self {
            id: id.to_owned(),
            offline: is_true(offline),
            revision,
            cache: Cache::of(id),
            client: Client::new(id),
            commit: OnceLock::new(),
            unconfirmed: Mutex::default(),
        }))
    }

    pub fn commit(&self) -> Option<&str> {
        self.commit.get().map(String::as_str)
    }

    /// A note on the files that were taken as absent only because the cache lacks them.
    pub fn unconfirmed_files(&self) -> Option<String> {
        let names = Vec::from_iter(lock(&self.unconfirmed).iter().cloned()).join(", ");
        let why = "the hub was not reached, so the model is taken to lack what its cache lacks";
        (!names.is_empty()).then(|| format!("{}: {why}: {names}", self.id))
    }

    /// The file's place in the cache, or `None` if the model has no such file.
    pub fn fetch(&self, name: &str) -> Result<Option<PathBuf>> {
        let revision = self.commit().unwrap_or(&self.revision);
        let entry = match self.cache.find(revision, name) {
            cached if self.offline => Ok(cached),
            cached @ (Entry::File { .. } | Entry::Absent) if is_commit(revision) => Ok(cached),
            cached => match progress::ticking(|| self.download(revision, name, &cached)) {
                Ok(entry) => Ok(entry),
                Err(_) if matches!(cached, Entry::File { .. }) => Ok(cached),
                // With no hub at all, the cache is used as it is offline. A hub that answers with
                // errors is there, and may well have the file.
                Err(_) if self.commit().is_some() && !self.client.has_answered() => Ok(cached),
                failure => failure,
            },
        };
        let entry = entry.with_context(|| match self.commit() {
            None => format!(
                "{}: no such folder, and the hub did not give {name} at {revision} (check the id, \
                 set HF_TOKEN for a gated model, or pass --model FOLDER)",
                self.id
            ),
            Some(_) => format!(
                "{}: the hub did not give {name} at {revision}, nor say that there is none (try \
                 again, or set HF_HUB_OFFLINE=1 if the cache has the whole model)",
                self.id
            ),
        })?;
        if let Entry::Unknown = entry {
            ensure!(
                !self.cache.lists(revision, name),
                RefusalKind::ModelUnavailable.because(format!(
                    "{}: the hub cache has lost the bytes of {name}; download it again",
                    self.id
                ))
            );
            lock(&self.unconfirmed).insert(name.to_owned());
        }
        let Entry::File { commit, path } = entry else { return Ok(None) };
        self.commit.get_or_init(|| commit);
        Ok(Some(path))
    }

    /// Asks the hub about a file, and brings the cache up to date with the answer.
    fn download(&self, revision: &str, name: &str, cached: &Entry) -> Result<Entry> {
        // A file that the cache knows of is not worth waiting out a rate limit for.
        let may_wait = matches!(cached, Entry::Unknown);
        let unavailable = RefusalKind::ModelUnavailable;
        let metadata = self.client.metadata(revision, name, may_wait).refuse_as(unavailable)?;
        let file = match metadata {
            Metadata::File(file) => file,
            Metadata::Absent { commit: Some(commit) } => {
                self.cache.note_absent(&commit, name);
                return Ok(Entry::Absent);
            }
            // A mirror or a proxy that does not know the model at all gives this answer too.
            Metadata::Absent { commit: None } => {
                let config = || self.client.metadata(revision, "config.json", may_wait);
                ensure!(
                    self.commit().is_none() || matches!(config(), Ok(Metadata::File(_))),
                    unavailable.because("it does not know the model")
                );
                return Ok(Entry::Absent);
            }
        };
        if !matches!(self.cache.find(&file.commit, name), Entry::File { .. }) {
            self.cache.add(&file, name, |draft| self.client.download(&file, name, draft))?;
        }
        self.cache.point(revision, &file.commit)?;
        Ok(self.cache.find(&file.commit, name))
    }
}
