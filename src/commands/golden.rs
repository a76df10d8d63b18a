//! `tpgate golden`: has transformers make the goldens of manifests, with the script that is built in.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use tpgate_base::exit::Exit;

use crate::python::Python;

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
    let python = Python::new()?;
    let status = python
        .command("make_golden.py")
        .args(args.case.iter().map(|name| format!("--case={name}")))
        .args(args.model.iter().map(|model| format!("--model={model}")))
        .arg("--")
        .args(manifests)
        .status()
        .with_context(|| python.cannot_start())?;
    match status.code() {
        Some(0) => Ok(Exit::Passed),
        // The script has said what is wrong.
        Some(2) => Ok(Exit::Refused),
        _ => bail!("{:?} ended with {status} before it had made every golden", python.program),
    }
}
