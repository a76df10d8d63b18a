//! `tpgate replay`: one rank's work again, in one process, against the reference and against what
//! the rank recorded.

mod compare;
mod recorded;
mod redo;
mod report;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use recorded::Recorded;
use redo::Bench;
use tpgate_base::{
    exit::Exit,
    ids::Rank,
    text::{self, printable},
};
use tpgate_evidence::capture::{self, Table};
use tpgate_manifest::{fault::Fault, options::Backend};
use tpgate_numerics::Values;
use tpgate_runtime::{cores, device::Device, fault::FaultInjector, suite};

#[derive(clap::Args)]
pub struct Args {
    /// A run folder
    run: PathBuf,
    /// The rank whose work is redone
    #[arg(long, value_name = "R")]
    rank: usize,
    /// The case [default: the first that failed, or else the first]
    #[arg(long, value_name = "NAME")]
    case: Option<String>,
    /// The checkpoint, if it is not where the rank had it
    #[arg(long, value_name = "DIR|HUB_ID")]
    model: Option<String>,
    /// What to compute on
    #[arg(long, ignore_case = true, default_value = "auto")]
    backend: Backend,
    /// Leave out the fault that the run was given with --inject
    #[arg(long)]
    no_inject: bool,
    /// Write the tensors that were compared to this safetensors file
    #[arg(long, value_name = "FILE")]
    dump: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<Exit> {
    let mut recorded = Recorded::read(&args.run, Rank(args.rank), args.case.as_deref())?;
    let device = Device::alone(cores::alone()?, args.backend)?;
    // On another back end than the run's, the order of summation is another too.
    recorded.model.setup.same_kernels &= recorded.model.setup.backend == device.backend;
    let (model, setup) =
        (args.model.as_ref().or(recorded.model.model.as_ref()), &recorded.model.setup);
    let revision = recorded.model.revision.as_deref().filter(|_| args.model.is_none());
    let checkpoint =
        suite::checkpoint(model.map(String::as_str), revision, recorded.case.settings.task)
            .context("the run's checkpoint cannot be opened; say where it is with --model")?;
    ensure!(
        checkpoint.config.fields()? == setup.config,
        "{}: not the config that the rank ran; pass the run's checkpoint with --model",
        checkpoint.source.label("config.json")
    );
    let vocabulary = checkpoint.config.vocab_size;
    ensure!(
        recorded.tokens.iter().all(|id| id.index() < vocabulary),
        "{}: the journal has tokens that the model lacks",
        args.run.display()
    );
    let injected = recorded.header.injected.as_ref().filter(|_| !args.no_inject);
    let fault: Option<Fault> = injected.map(|spec| spec.parse()).transpose()?;
    let injector =
        FaultInjector::new(fault.as_ref(), &checkpoint, recorded.rank, recorded.header.world)?;
    let kernels = device.kernels(setup.numerics)?;
    let bench = Bench::new(&recorded, &checkpoint, &*kernels, &injector)?;

    let (rank, case) = (recorded.rank, printable(&recorded.case.name));
    text::print(&format!(
        "replaying rank {rank} of {}, case {case}, {}, on {}",
        recorded.header.world, setup.numerics.precision, device.name
    ));
    if let Some(spec) = injected {
        text::print(&format!(
            "the run was given --inject {}, which is applied again; --no-inject leaves it out",
            printable(spec)
        ));
    }
    let report = report::tell(&bench)?;
    report.lines.iter().for_each(|line| text::print(line));
    text::print(
        report
            .conclusion
            .unwrap_or(&format!("no difference: rank {rank}'s work is within its bounds")),
    );
    if let Some(path) = args.dump.filter(|_| !report.tensors.is_empty()) {
        let tables: Vec<_> = report
            .tensors
            .into_iter()
            .map(|(name, rows)| {
                (name, Table { cols: rows.cols, values: Values::Real(rows.values) })
            })
            .collect();
        let named: Vec<_> = tables.iter().map(|(name, table)| (*name, table)).collect();
        tpgate_base::files::write_whole(&path, &capture::encode(&named, None)?)?;
        let names: Vec<&str> = named.iter().map(|(name, _)| *name).collect();
        text::print(&format!(
            "wrote {} to {}",
            names.join(", "),
            printable(&path.to_string_lossy())
        ));
    }
    Ok(Exit::of(report.conclusion.is_none()))
}
