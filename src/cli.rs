//! The command line of `tpgate`.

use std::{io, path::PathBuf, process::ExitCode};

use clap::{CommandFactory, Parser, Subcommand};
use tracing_subscriber::EnvFilter;

use crate::{
    comm::mpi,
    commands, controls,
    exit::Exit,
    ids::Rank,
    replay,
    run::{self, Options},
    text,
};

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

#[derive(clap::Args)]
pub struct Cases {
    /// Manifests, or folders of them [default: the built-in suite]
    #[arg(value_name = "MANIFEST")]
    pub manifests: Vec<PathBuf>,
    #[command(flatten)]
    pub options: Options,
}

#[derive(Subcommand)]
enum Command {
    /// Run cases and judge them
    Run(Cases),
    /// Judge a run folder again, or another engine's logs
    Check(commands::check::Args),
    /// Redo one rank's work in one process, and name the first value that differs
    Replay(replay::Args),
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
    format!("tpgate {}\n{}\n{}", env!("CARGO_PKG_VERSION"), mpi::library(), run::device::versions())
}

pub fn completions(shell: clap_complete::Shell, mut command: clap::Command) -> Exit {
    let (name, mut script) = (command.get_name().to_owned(), Vec::new());
    clap_complete::generate(shell, &mut command, name, &mut script);
    text::say(&String::from_utf8_lossy(&script));
    Exit::Passed
}

/// Every rank has the same arguments, so only the first says what is wrong with them.
pub fn usage(error: &clap::Error) -> Exit {
    let message = error.to_string().lines().map(text::printable).collect::<Vec<_>>().join("\n");
    match (mpi::launched().is_none_or(|own| own.rank == Rank(0)), error.use_stderr()) {
        (true, true) => text::complain(&message),
        (true, false) => drop(error.print()),
        (false, _) => run::let_the_first_rank_speak(),
    }
    if error.use_stderr() { Exit::Refused } else { Exit::Passed }
}

pub fn main() -> ExitCode {
    crate::heap::tune();
    let filter =
        EnvFilter::builder().with_default_directive(tracing::Level::WARN.into()).from_env_lossy();
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_ansi(false)
        .with_writer(io::stderr)
        .init();
    let rank = mpi::launched().map_or(0, |own| own.rank.0);
    let _span = tracing::error_span!("tpgate", rank).entered();
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return usage(&error).into(),
    };
    let done = match cli.command {
        None if cli.version => {
            text::say(&version());
            Ok(Exit::Passed)
        }
        None => Ok(run::rank(&[], &cli.options, &|_, _| Ok(()))),
        Some(Command::Run(cases)) => {
            Ok(run::rank(&cases.manifests, &cases.options, &|_, _| Ok(())))
        }
        Some(Command::Controls(Cases { manifests, mut options })) => {
            // The baseline is clean, and a fault that is named is the only control.
            let only = options.inject.take();
            Ok(run::rank(&manifests, &options, &|job, line| {
                controls::run(job, line, only.as_ref())
            }))
        }
        Some(Command::Check(args)) => commands::check::run(args),
        Some(Command::Replay(args)) => replay::run(args),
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
