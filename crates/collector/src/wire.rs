//! The messages between the ranks and the collector. Each is sent as a 32-bit length followed by
//! bincode.

use std::io::{Read, Write};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tpgate_base::{exit::Exit, ids::Rank, progress::Progress, refusal::Refusal};
use tpgate_evidence::{Event, Finding, RunId};

pub const MAX_BYTES: usize = 128 << 20;
/// The size limit for a message from a peer that has not yet shown the secret, and for every
/// message to a rank.
pub const MAX_HANDSHAKE_BYTES: usize = 1024;

#[derive(Debug, Serialize, Deserialize)]
pub struct Join {
    pub secret: String,
    pub rank: Rank,
    pub host: String,
}

/// What `controls` adds to the verdict of its baseline.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ControlsReport {
    pub text: String,
    pub findings: Vec<Finding>,
}

/// A message from a rank to the collector.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToCollector {
    Heartbeat(Progress),
    Event(Event),
    /// The next bytes of a file in the run folder.
    Attach(String, Vec<u8>),
    Signal(String),
    ControlsReport(ControlsReport),
    /// The rank has finished its work. It gives a reason if it refuses the run.
    Finished(Option<Refusal>),
    /// The answer to `SendDeviceLog`. It follows the device log, if there is one.
    DeviceLogSent,
    /// A file of the rank's checkpoint has changed in this way, so the run cannot go on.
    CheckpointChanged(String),
    /// The rank has ended a case of the soak, and waits for `SoakJudged`.
    SoakCaseEnded {
        /// What it gave to collective calls.
        bytes: usize,
        /// Whether this is the first on its model.
        is_first: bool,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToRank {
    /// The answer to `Join`, with the run's id.
    Welcome(RunId),
    Heartbeat,
    /// The gate has failed, so the rank should send its device log.
    SendDeviceLog,
    /// The seconds that the soak has lasted, or `None` if the run has failed.
    SoakJudged(Option<f64>),
    /// Tells the rank to exit. `abrupt` means that it must not shut MPI down, because some rank
    /// will never reach that call.
    Finish {
        exit: Exit,
        abrupt: bool,
    },
}

pub fn send(to: &mut impl Write, message: &impl Serialize) -> Result<()> {
    let mut frame = vec![0; 4];
    let length =
        bincode::serde::encode_into_std_write(message, &mut frame, bincode::config::standard())?;
    ensure!(length <= MAX_BYTES, "a message of {length} bytes is over the limit");
    frame[..4].copy_from_slice(&(length as u32).to_le_bytes());
    Ok(to.write_all(&frame)?)
}

pub fn receive<T: DeserializeOwned>(from: &mut impl Read, max_bytes: usize) -> Result<T> {
    let mut length = [0; 4];
    from.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length) as usize;
    ensure!(length <= max_bytes, "a message of {length} bytes is over the limit");
    let mut body = vec![0; length];
    from.read_exact(&mut body)?;
    // The limit counts decoded bytes, and a one-byte number decodes to eight.
    let config = bincode::config::standard().with_limit::<{ 4 * MAX_BYTES }>();
    Ok(bincode::serde::borrow_decode_from_slice(&body, config)?.0)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_length_over_the_cap_is_refused_before_it_is_read() {
        let error = receive::<Join>(&mut &[255u8; 4][..], MAX_HANDSHAKE_BYTES).unwrap_err();
        assert!(error.to_string().contains("over the limit"));
    }

    proptest! {
        #![proptest_config(tpgate_testing::seeded())]
        #[test]
        fn a_frame_reads_back_whole_or_not_at_all(name: String, bytes: Vec<u8>, truncate_at: prop::sample::Index) {
            let mut frame = Vec::new();
            send(&mut frame, &ToCollector::Attach(name.clone(), bytes.clone())).unwrap();
            let whole = receive(&mut &frame[..], MAX_BYTES).unwrap();
            prop_assert!(matches!(whole, ToCollector::Attach(n, b) if n == name && b == bytes));
            prop_assert!(receive::<ToCollector>(&mut &frame[..truncate_at.index(frame.len())], MAX_BYTES).is_err());
        }

        #[test]
        fn noise_never_passes_for_a_rank_with_the_secret(noise: Vec<u8>) {
            let frame = [&(noise.len() as u32).to_le_bytes()[..], &noise].concat();
            let join = receive::<Join>(&mut &frame[..], MAX_HANDSHAKE_BYTES);
            prop_assert!(!join.is_ok_and(|join| join.secret == "0".repeat(32)));
        }
    }
}
