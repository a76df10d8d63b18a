//! `tpgate schema`: prints a JSON Schema, which is generated from the types that read and write the
//! file.

use anyhow::Result;
use tpgate_base::{exit::Exit, text};
use tpgate_judge::verdict::Verdict;
use tpgate_manifest::Manifest;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Manifest,
    Verdict,
}

#[derive(clap::Args)]
pub struct Args {
    format: Format,
}

pub fn run(args: Args) -> Result<Exit> {
    let schema = match args.format {
        Format::Manifest => schemars::schema_for!(Manifest),
        Format::Verdict => schemars::schema_for!(Verdict),
    };
    text::print(&serde_json::to_string_pretty(&schema)?);
    Ok(Exit::Passed)
}
