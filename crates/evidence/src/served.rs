//! The names in the run folder of a server that a night or a fleet has started.

pub const LOG: &str = "server.log";
/// The tap's folder.
pub const RECORDING: &str = "recording";
/// The folders that the commands of these names wrote.
pub const PROBE: &str = "probe";
pub const AUDIT: &str = "audit";
