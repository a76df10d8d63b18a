//! `tpgate pack`: writes one file from which a first finding can be replayed anywhere.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use tpgate_base::{exit::Exit, text};

use super::audit::{self, ShowText};

#[derive(clap::Args)]
pub struct Args {
    /// The folder of a run, a recording, an audit or a night's server that failed
    run: PathBuf,
    /// The file to write, which is a gzipped tar archive
    #[arg(long, value_name = "FILE")]
    to: PathBuf,
    /// The checkpoint, if it is not where the blamed rank had it
    #[arg(long, value_name = "DIR|HUB_ID")]
    model: Option<String>,
    /// Of a recording, the request with this name or client's id [default: the first that failed]
    #[arg(long, value_name = "NAME")]
    case: Option<String>,
    /// A copy of the LoRA adapter that a recorded request used
    #[arg(long = "adapter", value_name = "DIR")]
    adapters: Vec<PathBuf>,
    #[command(flatten)]
    text: ShowText,
}

pub fn run(Args { run, to, model, case, adapters, text }: Args) -> Result<Exit> {
    ensure!(
        !to.exists(),
        "{}: it exists, and is never overwritten; choose another --to",
        to.display()
    );
    ensure!(
        !run.join("night.json").exists(),
        "{}: it is a whole night; name the run folder in it that its finding gives",
        run.display()
    );
    let lines = if audit::pack::is_of_an_engine(&run) {
        audit::pack::pack(audit::Args::of(run, model, adapters, case, text), &to)?
    } else {
        ensure!(
            case.is_none() && adapters.is_empty(),
            "{}: it is no recording, so leave out --case and --adapter",
            run.display()
        );
        tpgate_replay::pack(&run, &to, model.as_deref())?
    };
    text::print(&lines.join("\n"));
    Ok(Exit::Passed)
}
