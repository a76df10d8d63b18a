//! Collects the ranks' evidence over TCP, so that a run gets a verdict even when MPI is broken.
//!
//! Each rank has a [`CollectorClient`] that is connected to the run's one [`Collector`]. The
//! collector writes the run folder, and watches heartbeats to find a rank that has died or hung. At
//! the end it calls the judge, prints the verdict and tells the ranks how to exit.

mod client;
mod collector;
mod listener;
mod roll_call;
mod soak;
mod watchdog;
mod wire;

use std::time::Duration;

pub use self::{
    client::CollectorClient,
    collector::{Collector, Message, RunOutcome},
    listener::{CollectorAddress, loopback_id},
    roll_call::{RollCall, SILENCE},
    wire::ControlsReport,
};

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(100);
/// The signals with which schedulers, launchers and people end a job.
pub const SIGNALS: [i32; 4] = {
    use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXCPU};
    [SIGTERM, SIGINT, SIGHUP, SIGXCPU]
};

pub fn signal_name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal).unwrap_or("a signal").to_owned()
}
