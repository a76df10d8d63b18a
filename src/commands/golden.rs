//! `tpgate golden`: has transformers make the goldens of manifests, with the script that is built in.

use std::{env, fs, path::PathBuf, process::Command};

use anyhow::{Context, Result, bail};
use tpgate_base::exit::Exit;

const SCRIPT: &str = include_str!("../../scripts/make_golden.py");

#[derive(clap::Args)]
#[command(after_help = "\
It uses the Python in $PYTHON, or else python3, which needs:
  pip install torch transformers accelerate xxhash")]
pub struct Args {
    /// Manifests, or folders of them
    #[arg(value_name = "MANIFEST", required = true)]
    manifests: Vec<PathBuf>,
    /// Make only this case's golden; may be repeated
    #[arg(long, value_name = "NAME")]
    case: Vec<String>,
    /// The checkpoint, in place of the manifest's
    #[arg(long, value_name = "DIR|HUB_ID")]
    model: Option<String>,
}

pub fn run(args: Args) -> Result<Exit> {
    let manifests = tpgate_manifest::find(&args.manifests)?;
    // Python imports from the script's folder first, so that folder must hold nothing else.
    let folder = tempfile::tempdir().context("cannot make a temporary folder; set TMPDIR")?;
    let script = folder.path().join("golden.py");
    fs::write(&script, SCRIPT)?;
    let python = env::var_os("PYTHON").filter(|it| !it.is_empty()).unwrap_or("python3".into());
    let status = Command::new(&python)
        .arg(script)
        .args(args.case.iter().map(|name| format!("--case={name}")))
        .args(args.model.iter().map(|model| format!("--model={model}")))
        .arg("--")
        .args(manifests)
        .status()
        .with_context(|| {
            format!("cannot start {python:?}; set PYTHON to one that has transformers")
        })?;
    match status.code() {
        Some(0) => Ok(Exit::Passed),
        // The script has said what is wrong.
        Some(2) => Ok(Exit::Refused),
        _ => bail!("{python:?} ended with {status} before it had made every golden"),
    }
}
