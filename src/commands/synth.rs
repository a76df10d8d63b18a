//! `tpgate synth`: writes a checkpoint of seeded random weights, so that a real model's shapes can
//! be tested without its weights.

use std::path::PathBuf;

use anyhow::{Context, Result};
use tpgate_base::{exit::Exit, text};
use tpgate_checkpoint::synth::Synth;

#[derive(clap::Args)]
pub struct Args {
    /// The model whose shapes to copy: a config.json, a checkpoint's folder or a hub id
    #[arg(long, value_name = "CONFIG")]
    like: String,
    /// The folder to write; existing files are never replaced
    #[arg(long, value_name = "DIR")]
    to: PathBuf,
    /// The same seed gives the same bytes on every machine
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

pub fn run(args: Args) -> Result<Exit> {
    let (config, json) = tpgate_checkpoint::find_config(&args.like)?;
    Synth::like(json, args.seed).context(args.like)?.write(&args.to)?;
    let (folder, parameters) =
        (args.to.display(), indicatif::HumanCount(config.parameters() as u64));
    text::print(&text::printable(&format!("{folder}: {}, {parameters} parameters", config.family)));
    Ok(Exit::Passed)
}
