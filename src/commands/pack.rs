//! `tpgate pack`: writes one file from which a run's first finding can be replayed anywhere.

use std::path::PathBuf;

use anyhow::Result;
use tpgate_base::{exit::Exit, text};

#[derive(clap::Args)]
pub struct Args {
    /// The folder of a run that failed
    run: PathBuf,
    /// The file to write, which is a gzipped tar archive
    #[arg(long, value_name = "FILE")]
    to: PathBuf,
    /// The checkpoint, if it is not where the blamed rank had it
    #[arg(long, value_name = "DIR|HUB_ID")]
    model: Option<String>,
}

pub fn run(args: Args) -> Result<Exit> {
    text::print(&tpgate_replay::pack(&args.run, &args.to, args.model.as_deref())?.join("\n"));
    Ok(Exit::Passed)
}
