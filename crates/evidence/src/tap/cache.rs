//! What only a recording of the KV cache has: the checksums of rows that were read again.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tpgate_base::ids::Site;

use super::{TapJournal, TensorName};

/// How the ranks divide a block of experts. A shared expert is divided by rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExpertSharding {
    #[default]
    Unknown,
    /// Each rank has some rows of every expert.
    Rows,
    InOrder,
    RoundRobin,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CacheSetup {
    #[serde(default)]
    pub experts: ExpertSharding,
    /// With context parallelism, this many neighbouring ranks take turns to store a token's rows.
    /// The others have zeros in their place.
    #[serde(default)]
    pub context_ranks: usize,
}

/// What the cache held for a request's first positions, when the tap read it again.
#[derive(Clone, Debug, Deserialize)]
pub struct Reread {
    pub request: String,
    /// Whether that was at a cache hit, and not at the request's end.
    pub at_hit: bool,
    /// The rows that it should have held, as pairs of a first row and a count.
    rows: Vec<(usize, usize)>,
    pub by_layer: Vec<u32>,
    pub by_position: Vec<u32>,
}

impl Reread {
    pub fn rows(&self) -> impl Iterator<Item = usize> {
        self.rows.iter().flat_map(|&(first, count)| first..first.saturating_add(count))
    }
}

/// The sum of the values, weighted by the odd numbers, in 32 bits.
pub fn checksum(values: impl Iterator<Item = u32>) -> u32 {
    let terms = values.zip((1..).step_by(2)).map(|(value, weight)| value.wrapping_mul(weight));
    terms.fold(0, u32::wrapping_add)
}

impl TapJournal {
    pub fn rereads(&self, request: &str) -> &[Reread] {
        self.rereads.get(request).map_or(&[], Vec::as_slice)
    }

    /// The checksum of each row's keys and then its values, taken as signed words of 16 bits.
    pub fn checksums(&self, site: Site, rows: &[usize]) -> Result<Vec<u32>> {
        let mut all = Vec::with_capacity(rows.len());
        for rows in rows.chunks(256) {
            let mut stored = vec![Vec::<u8>::new(); rows.len()];
            for name in [TensorName::Keys, TensorName::Values] {
                let mut next = stored.iter_mut();
                self.for_each_run((site, name), false, rows, |count, found| {
                    let rows = found.map(|(slot, bytes)| bytes.chunks_exact(slot.row_bytes()));
                    let own = Vec::from_iter(next.by_ref().take(count));
                    own.into_iter()
                        .zip(rows.into_iter().flatten())
                        .for_each(|(all, it)| all.extend(it));
                })?;
            }
            ensure!(stored.iter().all(|it| !it.is_empty()), "no keys were recorded at {site}");
            let words = |row: &[u8]| {
                checksum(row.as_chunks().0.iter().map(|it| i16::from_le_bytes(*it) as u32))
            };
            all.extend(stored.iter().map(|row| words(row)));
        }
        Ok(all)
    }
}
