//! The link check. It runs all-reduces whose sums are exact in any order, so any difference from
//! the expected sum is a fault.

use std::time::Instant;

use anyhow::Result;
use tpgate_evidence::{Call, Probe};
use tpgate_kernels::Kernels;

use super::{Peers, ProcessGroup, Reducer};

/// The element counts to try. Libraries choose their algorithm by size, and odd sizes exercise the
/// handling of remainders.
const SIZES: [usize; 9] = [1, 2, 7, 64, 509, 4096, 32_771, 131_072, 1 << 20];

pub fn check(peers: &Peers, reducer: &dyn Reducer, k: &dyn Kernels) -> Result<Vec<Probe>> {
    let world = peers.world;
    let probe = |elements: usize| {
        // The inputs are whole numbers whose sum is below 2^24, so f32 adds them exactly. They
        // differ by rank, by element and by size.
        let base = |at: usize| (at + elements) % 1021 + 1;
        let own = k.tensor(
            1,
            elements,
            (0..elements).map(|at| (base(at) + peers.rank.0) as f32).collect(),
        )?;
        peers.checked_barrier(Call::Exchange(elements as u64))?;
        let began = Instant::now();
        let sum = reducer.sum(k, ProcessGroup::Bookkeeping, &own)?;
        k.download(&k.take_cols(&sum, 0..1)?)?;
        let (seconds, sum) = (began.elapsed().as_secs_f64(), k.read(&sum)?);
        let wrong: Vec<usize> = (0..elements)
            .filter(|&at| sum[at] != (base(at) * world + world * (world - 1) / 2) as f32)
            .collect();
        let bytes_moved = (8 * elements * (world - 1)) as f64 / world as f64;
        Ok(Probe {
            elements,
            first_wrong: wrong.first().copied(),
            wrong: wrong.len(),
            bus_bandwidth: (bytes_moved / seconds) as u64,
        })
    };
    SIZES.into_iter().map(probe).collect()
}
