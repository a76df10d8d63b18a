//! The receipt, in which a rank records what it fed to the model in one prefill.

use std::fmt;

use serde::{Deserialize, Serialize};
use tpgate_base::{digest::Digest, ids::Rank, text::word};

use crate::DeviceId;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Receipt {
    pub rank: Rank,
    pub world: usize,
    pub host: String,
    pub device: DeviceId,
    pub case: String,
    pub run: usize,
    /// The capacity of the rank's smallest KV cache.
    pub kv_rows: usize,
    /// How many positions each of the rank's KV caches holds after the prefill.
    pub kv_rows_used: Vec<usize>,
    pub digest: Digest,
    /// The first position and the length of each prefill chunk.
    pub chunks: Vec<(usize, usize)>,
}

impl Receipt {
    pub fn tokens(&self) -> usize {
        self.chunks.iter().fold(0, |sum, chunk| sum.saturating_add(chunk.1))
    }

    pub fn max_chunk(&self) -> usize {
        self.chunks.iter().map(|chunk| chunk.1).max().unwrap_or(0)
    }
}

impl fmt::Display for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, world, run, kv_rows, digest, .. } = self;
        let (host, device, case) =
            (word(&self.host), word(&self.device.to_string()), word(&self.case));
        let (tokens, launches, max_chunk) = (self.tokens(), self.chunks.len(), self.max_chunk());
        write!(
            f,
            "[tpgate.prefill] rank={rank} world={world} host={host} device={device} case={case} \
             run={run} tokens={tokens} launches={launches} max_chunk={max_chunk} \
             kv_rows={kv_rows} digest={digest}"
        )
    }
}
