//! The link check: all-reduces whose sums are exact in any order, so that any difference is a fault.

use std::time::Instant;

use anyhow::Result;
use tpgate_evidence::{Call, Probe};
use tpgate_kernels::Kernels;

use super::{Lane, Peers, Reducer};

/// Libraries change algorithm with size, and odd sizes leave remainders.
const SIZES: [usize; 9] = [1, 2, 7, 64, 509, 4096, 32_771, 131_072, 1 << 20];

pub fn check(peers: &Peers, reducer: &dyn Reducer, k: &dyn Kernels) -> Result<Vec<Probe>> {
    let world = peers.world;
    let probe = |elements: usize| {
        // Whole numbers below 2^24 in total, which differ by rank, by element and by size.
        let base = |at: usize| (at + elements) % 1021 + 1;
        let own = k.tensor(
            1,
            elements,
            (0..elements).map(|at| (base(at) + peers.rank.0) as f32).collect(),
        )?;
        peers.meet(Call::Exchange(elements as u64))?;
        let began = Instant::now();
        let sum = reducer.sum(k, Lane::Bookkeeping, &own)?;
        k.download(&k.take_cols(&sum, 0..1)?)?;
        let (seconds, sum) = (began.elapsed().as_secs_f64(), k.read(&sum)?);
        let wrong: Vec<usize> = (0..elements)
            .filter(|&at| sum[at] != (base(at) * world + world * (world - 1) / 2) as f32)
            .collect();
        let moved = (8 * elements * (world - 1)) as f64 / world as f64;
        Ok(Probe {
            elements,
            first_wrong: wrong.first().copied(),
            wrong: wrong.len(),
            bus_bandwidth: (moved / seconds) as u64,
        })
    };
    SIZES.into_iter().map(probe).collect()
}
