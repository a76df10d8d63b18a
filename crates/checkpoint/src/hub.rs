//! Files of a model on the Hugging Face hub, through the cache that Python's clients use.

use std::{
    env,
    fs::{self, File},
    path::PathBuf,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use anyhow::{Context, Result, anyhow, ensure};
use hf_hub::{
    HFClient, HFClientSync, HFError,
    progress::{DownloadEvent, ProgressEvent, ProgressHandler},
};
use indicatif::{ProgressBar, ProgressStyle};

pub struct Hub {
    pub id: String,
    pub offline: bool,
    asked: String,
    client: HFClientSync,
    lock: PathBuf,
    /// The commit that the first file came from, so that a moving branch cannot mix two.
    commit: OnceLock<String>,
    reached: AtomicBool,
}

fn is_name(part: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    !part.is_empty() && !part.starts_with('.') && part.chars().all(allowed)
}

impl Hub {
    /// `None` if `id` is not of the form `owner/name`.
    pub fn new(id: &str, revision: Option<&str>) -> Result<Option<Self>> {
        let (id, pinned) = id.split_once('@').map_or((id, revision), |(id, pin)| (id, Some(pin)));
        if !id.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name)) {
            return Ok(None);
        }
        let asked = pinned.unwrap_or("main").to_owned();
        ensure!(
            asked.split('/').all(is_name),
            "`hf_revision` {asked:?} is not a commit, branch or tag"
        );
        let switched_on = |name| {
            env::var(name)
                .is_ok_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
        };
        let client = HFClient::builder().retry_max_attempts(2).build()?;
        Ok(Some(Self {
            lock: client
                .cache_dir()
                .join(".locks")
                .join(format!("tpgate--{}", id.replace('/', "--"))),
            id: id.to_owned(),
            offline: switched_on("HF_HUB_OFFLINE") || switched_on("TRANSFORMERS_OFFLINE"),
            asked,
            client: HFClientSync::from_inner(client)?,
            commit: OnceLock::new(),
            reached: false.into(),
        }))
    }

    pub fn commit(&self) -> Option<&str> {
        self.commit.get().map(String::as_str)
    }

    /// Lets one rank at a time ask for a file. The library's own lock would have each waiting rank
    /// download the file again. A read-only cache needs no lock.
    fn wait_for_turn(&self) -> Option<File> {
        fs::create_dir_all(self.lock.parent()?).ok()?;
        let file = File::create(&self.lock).ok()?;
        while let Err(fs::TryLockError::WouldBlock) = file.try_lock() {
            tpgate_base::progress::tick();
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        Some(file)
    }

    /// The file's place in the cache, or `None` if the model has no such file.
    pub fn fetch(&self, name: &str) -> Result<Option<PathBuf>> {
        let (owner, model) = hf_hub::split_id(&self.id);
        let revision = self.commit().unwrap_or(&self.asked);
        // For an unchanged file the library keeps the cache's commit, though the branch has moved.
        let is_commit = revision.len() == 40 && revision.chars().all(|c| c.is_ascii_hexdigit());
        let request = |cached_only: bool| {
            let repository = self.client.model(owner, model);
            let request = repository.download_file().filename(name).revision(revision);
            let request = request.force_download(!is_commit && !cached_only);
            request.local_files_only(cached_only).progress(Bar::new(name)).send()
        };
        let _turn = self.wait_for_turn();
        let found = match request(true) {
            cached if self.offline => cached,
            cached @ (Ok(_) | Err(HFError::EntryNotFound { .. })) if is_commit => cached,
            cached => match request(false) {
                answer @ (Ok(_) | Err(HFError::EntryNotFound { .. })) => {
                    self.reached.store(true, Relaxed);
                    answer
                }
                Err(_) if cached.is_ok() => cached,
                // With no hub at all, a cache that gave us files is taken as complete. Once the
                // hub has answered, a failure must not pass for a file that the model lacks.
                Err(_) if self.commit().is_some() && !self.reached.load(Relaxed) => cached,
                failure => failure,
            },
        };
        match found {
            Ok(path) => {
                let snapshot =
                    path.ancestors().nth(name.split('/').count()).and_then(|at| at.file_name());
                self.commit.get_or_init(|| snapshot.unwrap_or_default().to_string_lossy().into());
                // The next rank's request removes the snapshot's link for a moment.
                Ok(Some(path.canonicalize().unwrap_or(path)))
            }
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
            Err(error) => Err(anyhow!("{error}")).with_context(|| {
                format!(
                    "{}: no such folder, and the hub did not give {name} at {revision} (check the \
                     id, set HF_TOKEN for a gated model, or pass --model FOLDER)",
                    self.id
                )
            }),
        }
    }
}

/// Draws only on a terminal.
struct Bar(ProgressBar);

impl Bar {
    fn new(name: &str) -> Self {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}");
        let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
        Self(
            ProgressBar::no_length()
                .with_style(style)
                .with_message(tpgate_base::text::printable(name)),
        )
    }
}

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        tpgate_base::progress::tick();
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => {
                self.0.set_length(*total_bytes);
                if self.0.is_hidden() && *total_bytes > 50 << 20 {
                    eprintln!(
                        "downloading {} ({})",
                        self.0.message(),
                        indicatif::HumanBytes(*total_bytes)
                    );
                }
            }
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| self.0.set_position(file.bytes_completed));
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => {
                self.0.set_position(*bytes_completed)
            }
            DownloadEvent::Complete => self.0.finish_and_clear(),
        }
    }
}
