//! Manifests, thresholds, goldens and family files, read from disk as the commands read them.

mod accepted;
mod refused;
mod trtmc;
mod unused;
mod weak_cases;

use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::TempDir;
use tpgate_manifest::Manifest;
use tpgate_testing::files::{merged, write_json};

/// The golden of a greedy case, with these keys added or replaced.
fn golden(changes: &Value) -> Value {
    let step = json!({"token": 4, "top": [[4, 2.0]], "rms": 1.0});
    let greedy = json!({
        "schema": 2, "made_by": "", "precision": "fp32", "prompt_token_ids": [4], "steps": [step],
        "text": "", "digests": {}, "config": {}, "eos_token_ids": [],
    });
    merged(greedy, changes)
}

/// A temporary folder with one manifest, `case.json`, whose only case is named `case`.
struct Folder(TempDir);

impl Folder {
    fn plain() -> Self {
        Self::with(&json!({}), &json!({}))
    }

    /// Adds or replaces keys of the case, and keys at the top of the manifest.
    fn with(case: &Value, top: &Value) -> Self {
        let case = merged(json!({"name": "case", "prompt": "Hello", "max_new_tokens": 2}), case);
        let folder = Self(TempDir::new().unwrap());
        folder.write("case.json", &merged(json!({"hf_id": "a/b", "testcases": [case]}), top));
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, value: &Value) {
        write_json(&self.path(name), value);
    }

    fn load(&self) -> Result<Manifest> {
        let mut manifests = tpgate_manifest::load_all(&[self.0.path().to_owned()])?;
        assert_eq!(manifests.len(), 1);
        Ok(manifests.remove(0))
    }
}
