//! The link check. It makes each kind of collective call on inputs whose result is exact in any
//! order, so any difference from the expected result is a fault.

use std::time::Instant;

use anyhow::Result;
use tpgate_evidence::{Call, Probe, ProbeCall};
use tpgate_kernels::{Kernels, Tensor};
use tpgate_numerics::precision::Precision;

use super::{Counts, Peers, ProcessGroup::Bookkeeping, Reducer};

/// The element counts to try. Libraries choose their algorithm by size, and odd sizes exercise the
/// handling of remainders.
const SIZES: [usize; 9] = [1, 2, 7, 64, 509, 4096, 32_771, 131_072, 1 << 20];
/// This many terms below it have a sum that even bf16 holds exactly.
const HALF_TERMS: usize = 16;

struct Link<'a> {
    peers: &'a Peers<'a>,
    reducer: &'a dyn Reducer,
    k: &'a dyn Kernels,
}

pub fn check(
    peers: &Peers,
    reducer: &dyn Reducer,
    k: &dyn Kernels,
    calls: &[ProbeCall],
) -> Result<Vec<Probe>> {
    let link = Link { peers, reducer, k };
    let probe = |(call, elements)| match call {
        ProbeCall::AllReduce => link.all_reduce(elements),
        ProbeCall::AllReduceFp16 => link.half_all_reduce(call, Precision::Fp16, elements),
        ProbeCall::AllReduceBf16 => link.half_all_reduce(call, Precision::Bf16, elements),
        ProbeCall::AllToAll => link.all_to_all(elements),
    };
    calls.iter().flat_map(|&call| SIZES.map(|elements| (call, elements))).map(probe).collect()
}

impl Link<'_> {
    /// Times one call. nccl-tests counts `element_bytes` for each element that goes to another rank.
    fn probe(
        &self,
        call: ProbeCall,
        [own, expected]: [Vec<usize>; 2],
        element_bytes: usize,
        run: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Probe> {
        let (k, world, elements) = (self.k, self.peers.world, expected.len());
        let own = k.tensor(own.len(), 1, own.iter().map(|&value| value as f32).collect())?;
        self.peers.checked_barrier(Call::Exchange(call as u64))?;
        let began = Instant::now();
        let result = run(&own)?;
        k.download(&k.take_rows(&result, 0..elements.min(1))?)?;
        let (seconds, result) = (began.elapsed().as_secs_f64(), k.read(&result)?);
        let wrong: Vec<usize> =
            (0..elements).filter(|&at| result[at] != expected[at] as f32).collect();
        let bytes_moved = (element_bytes * elements * (world - 1)) as f64 / world as f64;
        Ok(Probe {
            call,
            elements,
            first_wrong: wrong.first().copied(),
            wrong: wrong.len(),
            bus_bandwidth: (bytes_moved / seconds) as u64,
        })
    }

    /// The inputs are whole numbers whose sum is below 2^24, so f32 adds them exactly. They differ by
    /// rank, by element and by size.
    fn all_reduce(&self, elements: usize) -> Result<Probe> {
        let (rank, world) = (self.peers.rank.0, self.peers.world);
        let bases = (0..elements).map(|at| (at + elements) % 1021 + 1);
        let both = bases.map(|base| (base + rank, base * world + world * (world - 1) / 2));
        let (own, sums) = both.unzip();
        self.probe(ProbeCall::AllReduce, [own, sums], 8, |own| {
            self.reducer.sum(self.k, Bookkeeping, own, Precision::Fp32)
        })
    }

    /// In a large world, the ranks take turns to give a term other than 0.
    fn half_all_reduce(
        &self,
        call: ProbeCall,
        precision: Precision,
        elements: usize,
    ) -> Result<Probe> {
        let (rank, world) = (self.peers.rank.0, self.peers.world);
        let turns = world.div_ceil(HALF_TERMS);
        let term = |rank: usize, at: usize| {
            (at % 1021 * (rank + 1) + at / 1021 + elements) % (HALF_TERMS - 1) + 1
        };
        let own =
            (0..elements).map(|at| if at % turns == rank % turns { term(rank, at) } else { 0 });
        let sums = (0..elements)
            .map(|at| (at % turns..world).step_by(turns).map(|rank| term(rank, at)).sum());
        self.probe(call, [own.collect(), sums.collect()], 4, |own| {
            self.reducer.sum(self.k, Bookkeeping, own, precision)
        })
    }

    /// As with tokens, the counts are uneven, and some are 0. Each value tells its sender, its
    /// receiver and its place.
    fn all_to_all(&self, elements: usize) -> Result<Probe> {
        let (rank, world) = (self.peers.rank.0, self.peers.world);
        let count =
            |from: usize, to: usize| elements.div_ceil(world) * ((2 * from + to + elements) % 3);
        let message = |from: usize, to: usize| {
            (0..count(from, to))
                .map(move |at| ((from * world + to) * 1021 + at % 1021 + 1) % (1 << 24))
        };
        let counts = Counts {
            send: (0..world).map(|to| count(rank, to)).collect(),
            receive: (0..world).map(|from| count(from, rank)).collect(),
        };
        let own = (0..world).flat_map(|to| message(rank, to)).collect();
        let expected = (0..world).flat_map(|from| message(from, rank)).collect();
        self.probe(ProbeCall::AllToAll, [own, expected], 4, |own| {
            self.reducer.exchange(self.k, Bookkeeping, own, &counts)
        })
    }
}
