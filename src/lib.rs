//! The two programs of tpgate. This library has no other public items; see the README for the
//! commands, and ARCHITECTURE.md for the crates.

mod cli;
mod commands;
mod device;
mod progress;
mod python;
mod workers;

#[doc(hidden)]
pub use self::cli::main;

#[doc(hidden)]
pub fn launch() -> std::process::ExitCode {
    tpgate_launcher::main(tpgate_mpi::flavor())
}
