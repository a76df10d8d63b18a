//! The link check. It makes each kind of collective call on inputs whose result is exact in any
//! order, so any difference from the expected result is a fault.

use std::time::{Duration, Instant};

use anyhow::Result;
use tpgate_evidence::{Call, Probe, ProbeCall, USUAL_SIZES};
use tpgate_kernels::{Kernels, Tensor};
use tpgate_numerics::{Values, precision::Precision};

use super::{Counts, Peers, Reducer};

/// This many terms below it have a sum that even bf16 holds exactly.
const HALF_TERMS: usize = 16;
/// An integer is multiplied by this, so that both halves of its 64 bits are used.
const BOTH_HALVES: i64 = (1 << 32) + 0xff_ffff;

pub struct Link<'a> {
    pub peers: &'a Peers<'a>,
    pub reducer: &'a dyn Reducer,
    pub k: &'a dyn Kernels,
}

/// How many of `got` are not the expected values, and the first that is not.
fn compare<T: PartialEq>(got: &[T], expected: impl Iterator<Item = T>) -> (usize, Option<usize>) {
    expected.enumerate().fold((0, None), |(count, first), (at, value)| {
        if got.get(at) == Some(&value) { (count, first) } else { (count + 1, first.or(Some(at))) }
    })
}

impl Link<'_> {
    /// A call's sizes stop growing before one could take so long that the link would seem dead.
    pub fn check(
        &self,
        calls: &[ProbeCall],
        max_bytes: Option<usize>,
        timeout: Duration,
    ) -> Result<Vec<Probe>> {
        let mut probes = Vec::new();
        for &call in calls {
            let mut last = Duration::ZERO;
            for elements in call.sizes(max_bytes) {
                let is_slow = || self.peers.all_gather("slow link", &(last > timeout / 16));
                if !USUAL_SIZES.contains(&elements) && is_slow()?.contains(&true) {
                    break;
                }
                let began = Instant::now();
                probes.push(match call {
                    ProbeCall::AllToAll | ProbeCall::AllToAllInt64 => {
                        self.all_to_all(call, elements)
                    }
                    ProbeCall::AllReduce | ProbeCall::AllReduceInt64 => {
                        self.all_reduce(call, elements)
                    }
                    ProbeCall::AllReduceFp16 | ProbeCall::AllReduceBf16 => {
                        self.half_all_reduce(call, elements)
                    }
                }?);
                last = began.elapsed();
            }
        }
        Ok(probes)
    }

    /// Times one call. nccl-tests counts `element_bytes` for each element that goes to another rank.
    fn probe(
        &self,
        call: ProbeCall,
        own: impl Iterator<Item = usize>,
        expected: impl Iterator<Item = usize>,
        element_bytes: usize,
        run: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Probe> {
        let (k, world) = (self.k, self.peers.world);
        let (real, fixed) = (|value| value as u32 as f32, |value| value as i64 * BOTH_HALVES);
        let own = match call.is_int64() {
            true => Values::Fixed(own.map(fixed).collect()),
            false => Values::Real(own.map(real).collect()),
        };
        let own = k.upload(own.len(), 1, own)?;
        self.peers.checked_barrier(Call::Exchange(call as u64))?;
        let began = Instant::now();
        let result = run(&own)?;
        k.download(&k.take_rows(&result, 0..result.rows.min(1))?)?;
        let (seconds, elements) = (began.elapsed().as_secs_f64(), result.rows);
        let (wrong, first_wrong) = match &*k.download(&result)? {
            Values::Fixed(got) => compare(got, expected.map(fixed)),
            Values::Real(got) => compare(got, expected.map(real)),
        };
        let bytes_moved = (element_bytes * elements * (world - 1)) as f64 / world as f64;
        let bus_bandwidth = (bytes_moved / seconds) as u64;
        Ok(Probe { call, elements, first_wrong, wrong, bus_bandwidth })
    }

    /// The inputs are whole numbers whose sum is below 2^24, so f32 adds them exactly. They differ by
    /// rank, by element and by size.
    fn all_reduce(&self, call: ProbeCall, elements: usize) -> Result<Probe> {
        let (rank, world) = (self.peers.rank.0, self.peers.world);
        let bases = (0..elements).map(|at| (at + elements) % 1021 + 1);
        let own = bases.clone().map(|base| base + rank);
        let sums = bases.map(|base| base * world + world * (world - 1) / 2);
        self.probe(call, own, sums, if call.is_int64() { 16 } else { 8 }, |own| {
            self.reducer.sum(own, Precision::Fp32)
        })
    }

    /// In a large world, the ranks take turns to give a term other than 0.
    fn half_all_reduce(&self, call: ProbeCall, elements: usize) -> Result<Probe> {
        const VALUES: usize = HALF_TERMS - 1;
        let precision =
            if call == ProbeCall::AllReduceFp16 { Precision::Fp16 } else { Precision::Bf16 };
        let (rank, world) = (self.peers.rank.0, self.peers.world);
        let turns = world.div_ceil(HALF_TERMS);
        // The terms follow from an element's turn and two small numbers, so tables can hold them.
        let table = |has_rank: &dyn Fn(usize) -> bool| -> Vec<usize> {
            let entry = |at: usize| {
                let (turn, a, b) = (at / VALUES.pow(2), at / VALUES % VALUES, at % VALUES);
                let ranks = (turn..world).step_by(turns).filter(|rank| has_rank(*rank));
                ranks.map(|rank| (a * (rank + 1) + b) % VALUES + 1).sum()
            };
            (0..turns * VALUES.pow(2)).map(entry).collect()
        };
        let values = |table: Vec<usize>| {
            (0..elements).map(move |at| {
                let turn = if turns == 1 { 0 } else { at % turns };
                table[(turn * VALUES + at % 1021 % VALUES) * VALUES
                    + (at / 1021 + elements) % VALUES]
            })
        };
        let (own, sums) = (values(table(&|other| other == rank)), values(table(&|_| true)));
        self.probe(call, own, sums, 4, |own| self.reducer.sum(own, precision))
    }

    /// As with tokens, the counts are uneven, and some are 0. Each value tells its sender, its
    /// receiver and its place.
    fn all_to_all(&self, call: ProbeCall, elements: usize) -> Result<Probe> {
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
        let own = (0..world).flat_map(|to| message(rank, to));
        let expected = (0..world).flat_map(|from| message(from, rank));
        self.probe(call, own, expected, if call.is_int64() { 8 } else { 4 }, |own| {
            self.reducer.exchange(own, &counts)
        })
    }
}
