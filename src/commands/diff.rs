//! `tpgate diff`: the first place where two runs part.

use std::path::PathBuf;

use anyhow::Result;
use tpgate_base::exit::Exit;
use tpgate_judge::diff;
use tpgate_numerics::precision::Precision;

use super::check::{deliver, reserve};

#[derive(clap::Args)]
pub struct Args {
    /// A run folder, of tpgate or of a tapped engine
    a: PathBuf,
    /// The one to compare it with
    b: PathBuf,
    /// Compare only this case
    #[arg(long, value_name = "NAME")]
    case: Option<String>,
    /// Allow the noise of this precision [default: the coarser of the two runs']
    #[arg(long, value_name = "fp32|bf16|fp16")]
    precision: Option<Precision>,
    /// Write verdict.json and the reports to this new folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<Exit> {
    let (a, b) = (diff::Run::read(&args.a)?, diff::Run::read(&args.b)?);
    let verdict = diff::compare([&a, &b], args.case.as_deref(), args.precision)?;
    deliver(&verdict, reserve(args.out.as_deref())?.as_deref())
}
