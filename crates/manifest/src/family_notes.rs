//! `family.json`: what a folder of manifests says about its own.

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
    /// The manifests whose timings the nightly tracks.
    pub performance: Vec<String>,
    /// Why each of the others is left out.
    pub not_performance: BTreeMap<String, String>,
    /// Manifests or cases that do not fail the gate by being unable to run, and why.
    pub may_not_run: BTreeMap<String, String>,
}

impl FamilyNotes {
    pub fn path(manifest: &Path) -> PathBuf {
        manifest.with_file_name(FILE)
    }

    /// The notes in a manifest's folder; empty if it has none.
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
