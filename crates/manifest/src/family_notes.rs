//! Reads `family.json`, which says how the manifests in its folder are treated: which are timed,
//! and which are allowed not to run.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use serde::Deserialize;

pub const FILE: &str = "family.json";

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct FamilyNotes {
    #[serde(rename = "schema")]
    _schema: u32,
    /// The manifests whose timings the nightly run tracks.
    pub performance: Vec<String>,
    /// The manifests whose timings are not tracked, each with the reason.
    pub not_performance: BTreeMap<String, String>,
    /// The manifests or cases that may be unable to run without failing the gate, each with the
    /// reason.
    pub may_not_run: BTreeMap<String, String>,
}

impl FamilyNotes {
    pub fn path(manifest: &Path) -> PathBuf {
        manifest.with_file_name(FILE)
    }

    /// Reads the `family.json` in a manifest's folder. The result is empty if there is no such
    /// file.
    pub fn beside(manifest: &Path) -> Result<Self> {
        let path = Self::path(manifest);
        if !path.exists() {
            return Ok(Self::default());
        }
        let notes: Self = tpgate_base::files::read_versioned(&path, 1)?;
        for (name, reason) in notes.not_performance.iter().chain(&notes.may_not_run) {
            ensure!(
                !reason.trim().is_empty(),
                "{}: `{name}` is excluded without a reason; give one",
                path.display()
            );
        }
        Ok(notes)
    }
}
