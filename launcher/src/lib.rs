//! `tpgate-launch`, which starts tpgate's ranks and supervises them from outside the MPI job.
//!
//! It builds the command line for Open MPI, MPICH or Slurm. It hosts the collector, so there is a
//! verdict whichever rank dies, and it leaves no process behind. Its `nightly` command runs many
//! such jobs and compares their results with earlier nights, and its `fleet` command runs
//! them side by side to find the bad devices among many. With `--serve`, both judge the user's own
//! server instead.

mod command;
mod fleet;
mod hostfile;
mod nightly;
mod processes;
mod refusals;
mod relay;
mod serve;
mod slurm;
mod supervise;

use std::{env, process::ExitCode};

use anyhow::{Context, Result};
use clap::{ArgMatches, Args, CommandFactory, FromArgMatches, Parser, parser::ValueSource};
use tpgate_base::{command_line, exit::Exit, launch::MpiFlavor, text};
use tpgate_manifest::options::{BackendChoice, Cases, Options, count};

use self::{
    command::LaunchArgs,
    supervise::{Job, Supervisor},
};

const EXAMPLES: &str = "\
Examples:
  tpgate-launch -n 4                                      the built-in suite
  tpgate-launch --hostfile hosts run manifests/qwen3      one rank for each slot
  tpgate-launch -n 8 --launcher slurm controls            inside a Slurm allocation
  tpgate-launch nightly manifests --backend cuda --worlds 1,4
  tpgate-launch nightly --serve 'vllm serve MODEL --port {port}' --model MODEL
  tpgate-launch fleet --hostfile hosts --backend cuda     find the bad devices and links

Exit codes: 0 passed, 1 the gate failed, 2 bad input or set-up.";

/// Starts tpgate's ranks and supervises them from outside the MPI job. It takes `run` or
/// `controls`, with their manifests and flags.
#[derive(Parser)]
#[command(name = "tpgate-launch", version, after_help = EXAMPLES)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    /// How many ranks to start [default: --world, else the hostfile's slots, else Slurm's tasks]
    #[arg(short = 'n', long, value_name = "N", value_parser = count(tpgate_base::ids::MAX_RANKS))]
    ranks: Option<usize>,
    /// The process id of the fleet that started this job, and with which it must end
    #[arg(long, hide = true)]
    parent: Option<i32>,
    #[command(flatten)]
    start: LaunchArgs,
    #[command(flatten)]
    cases: Cases,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Judge your own server or a tier of manifests, and compare with earlier nights
    Nightly(Box<nightly::Args>),
    /// Run groups of slots side by side, and regroup them until each failure has its cause
    Fleet(Box<fleet::Args>),
    /// Start one server, and judge it
    #[command(name = serve::JOB, hide = true)]
    ServeJob(Box<serve::JobArgs>),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

/// Returns the flags of `run` that were given on the command line, except those in `except`.
fn forwarded_flags(matches: &ArgMatches, except: &[&str]) -> Vec<String> {
    let (flags, mut words) = (Options::augment_args(clap::Command::new("run")), Vec::new());
    for flag in flags.get_arguments() {
        let (id, long) = (flag.get_id().as_str(), flag.get_long().unwrap_or_default());
        if matches.value_source(id) != Some(ValueSource::CommandLine) || except.contains(&long) {
            continue;
        }
        if flag.get_action().takes_values() {
            let values = matches.get_raw(id).into_iter().flatten();
            words.extend(values.map(|value| format!("--{long}={}", value.to_string_lossy())));
        } else {
            words.push(format!("--{long}"));
        }
    }
    words
}

/// The flag that gives a job the link check of nights and fleets.
fn large_messages(options: &Options) -> String {
    // Ranks on CPUs often share a host's memory with many others.
    let usual = if options.backend == BackendChoice::Cuda { 256 << 20 } else { 128 << 20 };
    format!("--link-max-bytes={}", options.link_max_bytes.unwrap_or(usual))
}

/// Writes a path as an argument that cannot be mistaken for a flag.
fn path_argument(path: &std::path::Path) -> String {
    let text = path.to_string_lossy();
    if text.starts_with('-') { format!("./{text}") } else { text.into() }
}

fn run_one_job(mut cli: Cli, matches: &ArgMatches) -> Result<Exit> {
    cli.parent.map_or(Ok(()), processes::end_with_parent)?;
    let mut arguments = Vec::from_iter(cli.cases.manifests.iter().map(|word| path_argument(word)));
    if !matches!(arguments.first().map(String::as_str), Some("run" | "controls")) {
        arguments.insert(0, "run".to_owned());
    }
    arguments.extend(forwarded_flags(matches, &["out"]));
    // The run folder of `controls` records only the baseline, which has no injected fault.
    cli.cases.options.inject.take_if(|_| arguments[0] == "controls");
    let (options, hosts) = (&cli.cases.options, cli.start.hosts()?);
    let tasks = || env::var("SLURM_NTASKS").ok()?.parse().ok().filter(|&count| count > 0);
    let world = cli.ranks.or(options.world).or_else(|| hosts.slots()).or_else(tasks);
    let world = world.context("say how many ranks to start, with -n N or a --hostfile")?;
    let job = Job {
        start: &cli.start,
        rank_hosts: cli.start.rank_hosts(&hosts, options, world, 0),
        world,
        arguments,
        options,
        environment: Vec::new(),
    };
    if cli.start.dry_run {
        text::print(&job.command_line()?);
        return Ok(Exit::Passed);
    }
    Ok(Supervisor::new()?.run(&job, options.out.as_deref(), None)?.exit)
}

pub fn main(mpi: MpiFlavor) -> ExitCode {
    let parsed = Cli::command()
        .try_get_matches()
        .and_then(|matches| Ok((Cli::from_arg_matches(&matches)?, matches)));
    let (mut cli, matches) = match parsed {
        Ok(parsed) => parsed,
        Err(error) => return command_line::usage(&error).into(),
    };
    cli.start.mpi = mpi;
    let done = match (cli.command.take(), matches.subcommand()) {
        (Some(Command::Nightly(mut args)), Some((_, own))) => {
            args.start.mpi = mpi;
            args.serve.choose_seed();
            let except = ["out", "case", "tier", "precision", "link-max-bytes"];
            nightly::run(
                &args,
                forwarded_flags(own, if args.serve.is_used() { &["out"] } else { &except }),
            )
        }
        (Some(Command::Fleet(mut args)), Some((_, own))) => {
            args.start.mpi = mpi;
            args.serve.choose_seed();
            match args.serve.is_used() {
                true => fleet::served::run(&args, &forwarded_flags(own, &["out"])),
                false => {
                    fleet::run(&args, &forwarded_flags(own, &["out", "world", "link-max-bytes"]))
                }
            }
        }
        (Some(Command::ServeJob(mut args)), Some((_, own))) => {
            args.start.mpi = mpi;
            serve::run_job(&args, &forwarded_flags(own, &["out"]))
        }
        (Some(Command::Completions { shell }), _) => {
            Ok(command_line::completions(shell, Cli::command()))
        }
        _ => run_one_job(cli, &matches),
    };
    done.unwrap_or_else(|error| Exit::refuse(&error)).into()
}
