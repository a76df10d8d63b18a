//! `tpgate replay`: recomputes one rank's work in one process, and names the first value that
//! differs.

use std::path::PathBuf;

use anyhow::Result;
use tpgate_base::{
    exit::Exit,
    ids::Rank,
    text::{self, printable},
};
use tpgate_evidence::capture::{self, Table};
use tpgate_manifest::options::BackendChoice;
use tpgate_numerics::Values;
use tpgate_replay::Request;

use super::audit;

#[derive(clap::Args)]
pub struct Args {
    /// A run folder, a recording, or a file from `tpgate pack`
    run: PathBuf,
    /// The rank to replay
    #[arg(long, value_name = "R")]
    rank: usize,
    /// The case [default: the first that failed, or else the first]
    #[arg(long, value_name = "NAME")]
    case: Option<String>,
    /// The checkpoint, if it is not where the rank had it
    #[arg(long, value_name = "DIR|HUB_ID")]
    model: Option<String>,
    /// The back end to compute on
    #[arg(long, ignore_case = true, default_value = "auto")]
    backend: BackendChoice,
    /// Leave out the fault that the run was given with --inject
    #[arg(long)]
    no_inject: bool,
    /// Write the tensors that were compared to this safetensors file
    #[arg(long, value_name = "FILE")]
    dump: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<Exit> {
    let Args { mut run, rank, mut case, mut model, backend, no_inject, dump } = args;
    let temporary = audit::pack::is_of_an_engine(&run).then(tempfile::tempdir).transpose()?;
    if let Some(folder) = &temporary {
        let recording = std::mem::replace(&mut run, folder.path().join("pack"));
        audit::pack::pack(
            audit::Args::of(recording, model.take(), Vec::new(), case.take(), Default::default()),
            &run,
        )?;
    }
    let request = Request { run, rank: Rank(rank), case, model, backend, inject: !no_inject };
    let report = tpgate_replay::replay(&request)?;
    report.lines.iter().for_each(|line| text::print(line));
    let clean = format!("no difference: rank {rank}'s work is within its bounds");
    text::print(report.conclusion.unwrap_or(&clean));
    if dump.is_some() && report.tensors.is_empty() {
        text::print(
            "--dump has no tensors to write; a recording's are in its pack, as site.safetensors",
        );
    }
    if let Some(path) = dump.filter(|_| !report.tensors.is_empty()) {
        let mut tables = Vec::new();
        for (name, rows) in report.tensors {
            tables.push((name, Table { cols: rows.cols, values: Values::Real(rows.values) }));
        }
        let named: Vec<_> = tables.iter().map(|(name, table)| (*name, table)).collect();
        tpgate_base::files::write_atomic(&path, &capture::encode(&named, None)?)?;
        let names = Vec::from_iter(named.iter().map(|(name, _)| *name)).join(", ");
        text::print(&format!("wrote {names} to {}", printable(&path.to_string_lossy())));
    }
    Ok(Exit::of(report.conclusion.is_none()))
}
