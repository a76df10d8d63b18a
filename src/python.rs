//! Starts the scripts that are built in, with the user's Python and its transformers.

use std::{env, ffi::OsString, fs, process::Command};

use anyhow::{Context, Result};
use tempfile::TempDir;

const SCRIPTS: [(&str, &str); 2] = [
    ("make_golden.py", include_str!("../scripts/make_golden.py")),
    ("serve_logits.py", include_str!("../scripts/serve_logits.py")),
];

pub struct Python {
    pub program: OsString,
    /// Python imports from a script's folder first, so this one holds nothing but the scripts.
    folder: TempDir,
}

impl Python {
    pub fn new() -> Result<Self> {
        let folder = tempfile::tempdir().context("cannot make a temporary folder; set TMPDIR")?;
        SCRIPTS.iter().try_for_each(|(name, text)| fs::write(folder.path().join(name), text))?;
        let program = env::var_os("PYTHON").filter(|it| !it.is_empty()).unwrap_or("python3".into());
        Ok(Self { program, folder })
    }

    pub fn command(&self, script: &str) -> Command {
        let mut command = Command::new(&self.program);
        command.arg(self.folder.path().join(script));
        command
    }

    pub fn cannot_start(&self) -> String {
        format!("cannot start {:?}; set PYTHON to one that has transformers", self.program)
    }
}
