//! Sends seeded traffic to an OpenAI-compatible server, and reads its answers. It finds out what a
//! server offers by asking, and never by the server's name. It judges nothing.

mod client;
mod dialect;
mod handshake;
mod model;
mod prose;
mod reply;
mod send;
mod traffic;

pub use client::{Client, Served};
pub use handshake::Server;
pub use model::{Described, Model};
pub use traffic::{DEFAULT_TOKENS, Traffic};

/// A number that no earlier run is likely to have had.
pub fn random() -> anyhow::Result<u32> {
    getrandom::u32().map_err(|error| anyhow::anyhow!("no random numbers: {error}"))
}
