//! A transport for tests of the bookkeeping, in which each rank is a thread of one process.

use std::sync::{Barrier, Mutex};

use anyhow::{Result, bail};
use tpgate_base::ids::Rank;
use tpgate_numerics::{Values, precision::Precision};

use super::{Counts, Header, ProcessGroup, Transport};

struct Threads<'a> {
    rank: Rank,
    barrier: &'a Barrier,
    outboxes: &'a [Mutex<Vec<Vec<u8>>>],
}

/// Runs `work` once for each rank, all at the same time.
pub fn world<T: Send>(size: usize, work: impl Fn(&dyn Transport) -> T + Sync) -> Vec<T> {
    let outboxes: Vec<_> = (0..size).map(|_| Mutex::default()).collect();
    let (barrier, outboxes, work) = (&Barrier::new(size), &outboxes, &work);
    std::thread::scope(|scope| {
        let start = |rank| scope.spawn(move || work(&Threads { rank, barrier, outboxes }));
        let threads: Vec<_> = Rank::all(size).map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

impl Transport for Threads<'_> {
    fn library(&self) -> String {
        "threads".to_owned()
    }

    fn rank(&self) -> Rank {
        self.rank
    }

    fn world(&self) -> usize {
        self.outboxes.len()
    }

    fn all_gather_headers(&self, own: &Header) -> Result<Vec<Header>> {
        let all = self.all_to_all(vec![own.to_vec(); self.world()])?;
        Ok(all.into_iter().map(|header| header.try_into().unwrap()).collect())
    }

    fn all_to_all(&self, payloads: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        *self.outboxes[self.rank.0].lock().unwrap() = payloads;
        self.barrier.wait();
        let take =
            |outbox: &Mutex<Vec<Vec<u8>>>| std::mem::take(&mut outbox.lock().unwrap()[self.rank.0]);
        let received = self.outboxes.iter().map(take).collect();
        self.barrier.wait();
        Ok(received)
    }

    fn sum(&self, _: ProcessGroup, _: &Values, _: Precision) -> Result<Values> {
        bail!("these ranks have no tensors")
    }

    fn exchange(&self, _: ProcessGroup, _: &Values, _: &Counts) -> Result<Values> {
        bail!("these ranks have no tensors")
    }
}
