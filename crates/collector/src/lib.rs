//! The side channel, which outlives a broken MPI job. Each rank holds a [`Line`] to one
//! [`Keeper`], which writes the run folder, watches heartbeats and has the evidence judged.

mod door;
mod keeper;
mod line;
mod watch;
mod wire;

use std::time::Duration;

pub use door::{Invitation, place};
pub use keeper::{Keeper, Kept};
pub use line::Line;
use tpgate_manifest::options::Options;
pub use wire::Postscript;

const BEAT: Duration = Duration::from_millis(100);
/// The signals with which schedulers, launchers and people end a job.
pub const SIGNALS: [i32; 4] = {
    use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXCPU};
    [SIGTERM, SIGINT, SIGHUP, SIGXCPU]
};

pub fn signal_name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal).unwrap_or("a signal").to_owned()
}

pub fn open_keeper(
    options: &Options,
    out: Option<&std::path::Path>,
    world: usize,
    local: bool,
    arguments: Vec<String>,
) -> anyhow::Result<Keeper> {
    let injected = options.inject.as_ref().map(|fault| fault.spec.clone());
    Keeper::open(out, world, local, options.timeout, arguments, injected)
}
