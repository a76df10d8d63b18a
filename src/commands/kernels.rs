//! `tpgate kernels`: compares every kernel of a back end with the plain kernel, in every precision
//! and with and without `--exact`.

use anyhow::Result;
use tpgate_base::{exit::Exit, text::print};
use tpgate_evidence::Backend;
use tpgate_kernels::{
    against_plain::{self, Comparison},
    cpu::{Cores, Path},
    cuda::VisibleGpus,
};
use tpgate_manifest::options::BackendChoice;
use tpgate_numerics::precision::{Numerics, Precision};
use tpgate_runtime::device::Device;

#[derive(clap::Args)]
pub struct Args {
    /// The back end to test; `cuda` uses the first visible GPU
    #[arg(long, value_enum, default_value_t)]
    backend: BackendChoice,
    /// Test only this precision: fp32, bf16 or fp16
    #[arg(long)]
    precision: Option<Precision>,
    /// Print a line for every shape, not only each kernel's worst
    #[arg(long)]
    all: bool,
}

/// Keeps one comparison for each kernel, in order of appearance: its first failure, or else its
/// largest error.
fn worst(comparisons: Vec<Comparison>) -> Vec<Comparison> {
    let name = |row: &Comparison| row.kernel.split(char::is_numeric).next().map(str::to_owned);
    let mut kept: Vec<Comparison> = Vec::new();
    for row in comparisons {
        match kept.iter_mut().find(|old| name(old) == name(&row)) {
            Some(old) if old.passed() && (!row.passed() || row.error > old.error) => *old = row,
            Some(_) => {}
            None => kept.push(row),
        }
    }
    kept
}

pub fn run(args: Args) -> Result<Exit> {
    let device = Device::without_self_test(Cores::new(Path::detect(), 1)?, args.backend)?;
    print(&format!("{} kernels on {}", device.backend, device.id));
    device.why.iter().for_each(|why| print(&format!("  chosen because {why}")));
    device.facts.iter().for_each(|(key, value)| print(&format!("  {key}: {value}")));
    if device.backend == Backend::Cuda
        && let VisibleGpus::Seen(all) = VisibleGpus::find()
    {
        print(&format!("  visible GPUs: {}", all.len()));
        print(&format!("  their UUIDs: {}", all.join(" ")));
    }
    print(&format!("\n     {:<11} {:<20} {:>8} {:>8}", "mode", "kernel", "error", "bound"));
    let every = vec![Precision::Fp32, Precision::Fp16, Precision::Bf16];
    let (mut total, mut failed) = (0, 0);
    for precision in args.precision.map_or(every, |only| vec![only]) {
        for exact in [false, true] {
            let mode = format!("{precision}{}", if exact { " exact" } else { "" });
            let kernels = device.kernels(Numerics { precision, exact })?;
            let rows = match against_plain::compare(&*kernels) {
                Ok(rows) => rows,
                Err(error) => {
                    let log = device.post_mortem()();
                    print(&format!("FAIL {mode:<11} {error:#}\n\n{}", log.trim()));
                    return Ok(Exit::Failed);
                }
            };
            total += rows.len();
            failed += rows.iter().filter(|row| !row.passed()).count();
            for row in if args.all { rows } else { worst(rows) } {
                let mark = if row.passed() { "ok" } else { "FAIL" };
                let Comparison { kernel, error, bound } = row;
                print(&format!("{mark:<4} {mode:<11} {kernel:<20} {error:>8.1e} {bound:>8.1e}"));
            }
        }
    }
    if failed > 0 {
        print(&format!("\nFAIL {failed} of {total} comparisons are beyond their bounds"));
        return Ok(Exit::Failed);
    }
    print(&format!("\nPASS all {total} comparisons are within their bounds"));
    Ok(Exit::Passed)
}
