//! The command line of `tpgate`.

use std::{io, process::ExitCode};

use clap::{CommandFactory, Parser, Subcommand};
use tpgate_base::{
    command_line::{completions, usage},
    exit::Exit,
    launch, text,
};
use tpgate_manifest::options::{Cases, Options};
use tracing_subscriber::EnvFilter;

use crate::commands;

const EXAMPLES: &str = "\
Examples:
  mpirun -n 4 tpgate                                      the built-in suite
  mpirun -n 4 tpgate run manifests/llama --tier premerge  a real model against its goldens
  mpirun -n 4 tpgate --model DIR --chat --prompt Hello    one prompt on your checkpoint
  mpirun -n 4 tpgate controls                             show that the checks can fail
  tpgate replay runs/NAME --rank 2                        redo a blamed rank's work

Exit codes: 0 passed, 1 the gate failed, 2 bad input or set-up.";

/// A correctness gate for tensor-parallel inference. With no command, it runs the built-in suite.
#[derive(Parser)]
#[command(name = "tpgate", after_help = EXAMPLES, args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    options: Options,
    /// Print the versions of tpgate, MPI, CUDA and NCCL
    #[arg(short = 'V', long)]
    version: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Run cases and judge them
    Run(Cases),
    /// Judge a run folder again, or another engine's logs
    Check(commands::check::Args),
    /// Redo one rank's work in one process, and name the first value that differs
    Replay(tpgate_replay::Args),
    /// Find the first place where two runs, or two tapped engines, part
    Diff(commands::diff::Args),
    /// Inject every known fault in turn, and fail if one is missed or wrongly blamed
    Controls(Cases),
    /// Compare a back end's kernels with their plain twins
    Kernels(commands::kernels::Args),
    /// Show who holds which heads, rows and bytes
    Plan(commands::plan::Args),
    /// Write a seeded checkpoint with the shapes of a config
    Synth(commands::synth::Args),
    /// Show each manifest's tier and whether the performance suite includes it
    Coverage(commands::coverage::Args),
    /// Print the JSON Schema of a manifest or of verdict.json
    Schema(commands::schema::Args),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

pub fn version() -> String {
    format!(
        "tpgate {}\n{}\n{}",
        env!("CARGO_PKG_VERSION"),
        tpgate_mpi::library(),
        tpgate_runtime::device::versions()
    )
}

pub fn main() -> ExitCode {
    tpgate_numerics::heap::tune();
    let filter =
        EnvFilter::builder().with_default_directive(tracing::Level::WARN.into()).from_env_lossy();
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_ansi(false)
        .with_writer(io::stderr)
        .init();
    let rank = launch::launched().map_or(0, |own| own.rank.0);
    let _span = tracing::error_span!("tpgate", rank).entered();
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return usage(&error).into(),
    };
    let done = match cli.command {
        None if cli.version => {
            text::print(&version());
            Ok(Exit::Passed)
        }
        None => Ok(tpgate_runtime::rank(&tpgate_mpi::LIBRARY, &[], &cli.options, &|_, _| Ok(()))),
        Some(Command::Run(cases)) => Ok(tpgate_runtime::rank(
            &tpgate_mpi::LIBRARY,
            &cases.manifests,
            &cases.options,
            &|_, _| Ok(()),
        )),
        Some(Command::Controls(Cases { manifests, mut options })) => {
            // The baseline is clean, and a fault that is named is the only control.
            let only = options.inject.take();
            Ok(tpgate_runtime::rank(&tpgate_mpi::LIBRARY, &manifests, &options, &|job, line| {
                tpgate_controls::run(job, line, only.as_ref())
            }))
        }
        Some(Command::Check(args)) => commands::check::run(args),
        Some(Command::Replay(args)) => tpgate_replay::run(args),
        Some(Command::Diff(args)) => commands::diff::run(args),
        Some(Command::Kernels(args)) => commands::kernels::run(args),
        Some(Command::Plan(args)) => commands::plan::run(args),
        Some(Command::Synth(args)) => commands::synth::run(args),
        Some(Command::Coverage(args)) => commands::coverage::run(args),
        Some(Command::Schema(args)) => commands::schema::run(args),
        Some(Command::Completions { shell }) => Ok(completions(shell, Cli::command())),
    };
    done.unwrap_or_else(|error| Exit::refuse(&error)).into()
}
