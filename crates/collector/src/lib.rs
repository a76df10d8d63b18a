//! The side channel, which outlives a broken MPI job. Each rank holds a [`CollectorClient`] to one
//! [`Collector`], which writes the run folder, watches heartbeats and has the evidence judged.

mod client;
mod collector;
mod listener;
mod watchdog;
mod wire;

use std::time::Duration;

pub use client::CollectorClient;
pub use collector::{Collector, RunOutcome};
pub use listener::{CollectorAddress, place};
use tpgate_manifest::options::Options;
pub use wire::ControlsReport;

const BEAT: Duration = Duration::from_millis(100);
/// The signals with which schedulers, launchers and people end a job.
pub const SIGNALS: [i32; 4] = {
    use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXCPU};
    [SIGTERM, SIGINT, SIGHUP, SIGXCPU]
};

pub fn signal_name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal).unwrap_or("a signal").to_owned()
}

pub fn open_for_run(
    options: &Options,
    out: Option<&std::path::Path>,
    world: usize,
    local: bool,
    arguments: Vec<String>,
) -> anyhow::Result<Collector> {
    let injected = options.inject.as_ref().map(|fault| fault.spec.clone());
    Collector::open(out, world, local, options.timeout, arguments, injected)
}
