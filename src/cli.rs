//! Parses the command line of `tpgate`, and calls the chosen command.

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use tpgate_base::{
    command_line::{completions, usage},
    exit::Exit,
    launch, text,
};
use tpgate_manifest::options::{Cases, Options};
use tracing_subscriber::{
    filter::{FilterExt, Targets, filter_fn},
    prelude::*,
};

use crate::commands;

const EXAMPLES: &str = "\
Examples:
  mpirun -n 4 tpgate                                      the built-in suite
  mpirun -n 4 tpgate run manifests/llama --tier premerge  a real model against its goldens
  mpirun -n 4 tpgate --model DIR --chat --prompt Hello    one prompt on your checkpoint
  mpirun -n 4 tpgate controls                             show that the checks can fail
  tpgate replay runs/NAME --rank 2                        redo a blamed rank's work
  tpgate probe URL --model DIR --world 4                  judge a running server
  tpgate audit run                                        judge `TPGATE_TAP=run vllm serve …`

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
    /// Judge a running OpenAI-compatible server against its checkpoint
    Probe(commands::probe::Args),
    /// Judge a tapped engine's run, such as vLLM's, against its checkpoint
    Audit(commands::audit::Args),
    /// Judge a run folder again, or another engine's logs
    Check(commands::check::Args),
    /// Recompute one rank's work in one process, and name the first value that differs
    Replay(commands::replay::Args),
    /// Write one file from which a failure replays without the checkpoint
    Pack(commands::pack::Args),
    /// Record what transformers makes of a manifest's cases, as their goldens
    Golden(commands::golden::Args),
    /// Find the first place where two runs, or two tapped engines, differ
    Diff(commands::diff::Args),
    /// Inject every known fault in turn, and fail if one is missed or wrongly blamed
    Controls(Cases),
    /// Compare a back end's kernels with the plain CPU kernels
    Kernels(commands::kernels::Args),
    /// Show which heads, rows and bytes each rank holds
    Plan(commands::plan::Args),
    /// Write a checkpoint of seeded random weights, with the shapes of a config
    Synth(commands::synth::Args),
    /// Show each manifest's tier and whether the performance suite includes it
    Coverage(commands::coverage::Args),
    /// Print the JSON Schema of a manifest or of verdict.json
    Schema(commands::schema::Args),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

fn version() -> String {
    let (mpi, devices) = (tpgate_mpi::library(), tpgate_runtime::device::versions());
    format!("tpgate {}\n{mpi}\n{devices}", env!("CARGO_PKG_VERSION"))
}

/// Prints the events that `RUST_LOG` selects. They carry the rank while the returned span is entered.
fn start_logging() -> tracing::Span {
    let chosen = std::env::var("RUST_LOG").ok().filter(|it| !it.is_empty());
    let chosen = chosen.and_then(|it| it.parse::<Targets>().ok());
    let filter = chosen.unwrap_or_else(|| Targets::new().with_default(tracing::Level::WARN));
    // A span is kept whichever crate's events are chosen, so that they still say where they are from.
    let spans = filter_fn(|it| it.is_span() && it.target().starts_with("tpgate"));
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
    tracing_subscriber::registry().with(lines.with_filter(filter.or(spans))).init();
    tracing::error_span!("process", rank = launch::launched().map_or(0, |own| own.rank.0))
}

pub fn main() -> ExitCode {
    tpgate_numerics::heap::tune();
    let _span = start_logging().entered();
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return usage(&error).into(),
    };
    let done = match cli.command {
        None if cli.version => {
            text::print(&version());
            Ok(Exit::Passed)
        }
        None => Ok(commands::run::run(Cases { manifests: Vec::new(), options: cli.options })),
        Some(Command::Run(cases)) => Ok(commands::run::run(cases)),
        Some(Command::Controls(cases)) => Ok(commands::controls::run(cases)),
        Some(Command::Audit(args)) => commands::audit::run(args),
        Some(Command::Probe(args)) => commands::probe::run(args),
        Some(Command::Check(args)) => commands::check::run(args),
        Some(Command::Replay(args)) => commands::replay::run(args),
        Some(Command::Golden(args)) => commands::golden::run(args),
        Some(Command::Pack(args)) => commands::pack::run(args),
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
