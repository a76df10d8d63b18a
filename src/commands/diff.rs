//! `tpgate diff`: finds the first place where two runs differ.

use std::path::PathBuf;

use anyhow::Result;
use tpgate_base::exit::Exit;
use tpgate_evidence::traced::TracedFolder;
use tpgate_judge::diff::{self, Run};
use tpgate_numerics::precision::Precision;

use super::audit::ShowText;
use super::check::{create_out_folder, print_and_publish};

#[derive(clap::Args)]
pub struct Args {
    /// A run folder, of tpgate or of a tapped engine
    a: PathBuf,
    /// The run folder to compare it with
    b: PathBuf,
    /// Compare only this case
    #[arg(long, value_name = "NAME")]
    case: Option<String>,
    /// Allow the rounding error of this precision [default: the coarser of the two runs']
    #[arg(long, value_name = "fp32|bf16|fp16")]
    precision: Option<Precision>,
    #[command(flatten)]
    text: ShowText,
    /// Write verdict.json and the reports to this new folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<Exit> {
    let read = |path| TracedFolder::read_with_traces(path).map(Run::new);
    let (a, b) = (read(&args.a)?, read(&args.b)?);
    let verdict =
        diff::compare([&a, &b], args.case.as_deref(), args.precision, args.text.choice())?;
    print_and_publish(&verdict, create_out_folder(args.out.as_deref())?.as_ref())
}
