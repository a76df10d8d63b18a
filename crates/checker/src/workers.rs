//! The processes that share the work of an audit or a probe. Each piece of work gives the same
//! result on any of them, so the verdict does not depend on how many there are.

use anyhow::{Result, ensure};
use serde::{Serialize, de::DeserializeOwned};
use tpgate_base::digest::Digest;

/// Sends a payload to each worker, and returns what each has sent to this one. All of them must
/// call it together with the same topic, from their main threads.
pub type Exchange = fn(&str, Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>>;

#[derive(Clone, Copy)]
pub struct Workers {
    /// The first is the one that gives the verdict.
    pub rank: usize,
    pub world: usize,
    pub exchange: Exchange,
}

fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    Ok(bincode::serde::encode_to_vec(value, bincode::config::standard())?)
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    Ok(bincode::serde::decode_from_slice(bytes, bincode::config::standard())?.0)
}

impl Workers {
    pub const ALONE: Self = Self { rank: 0, world: 1, exchange: |_, own| Ok(own) };

    pub fn all_gather<T: Serialize + DeserializeOwned>(
        self,
        topic: &str,
        own: &T,
    ) -> Result<Vec<T>> {
        (self.exchange)(topic, vec![encode(own)?; self.world])?
            .iter()
            .map(|it| decode(it))
            .collect()
    }

    /// Gives the first worker every worker's value, and the others none.
    pub fn gather<T: Serialize + DeserializeOwned>(self, topic: &str, own: T) -> Result<Vec<T>> {
        let mut payloads = vec![Vec::new(); self.world];
        if self.rank > 0 {
            payloads[0] = encode(&own)?;
            return (self.exchange)(topic, payloads).map(|_| Vec::new());
        }
        let others = (self.exchange)(topic, payloads)?.into_iter().skip(1);
        [Ok(own)].into_iter().chain(others.map(|it| decode(&it))).collect()
    }

    /// The first worker gives each of the others the work that `of` returns for its rank.
    pub fn assign<T: Serialize>(self, of: impl Fn(usize) -> T) -> Result<()> {
        let others = (1..self.world).map(|rank| encode(&Some(of(rank))));
        let payloads = [Ok(Vec::new())].into_iter().chain(others).collect::<Result<_>>()?;
        (self.exchange)("work", payloads).map(drop)
    }

    /// The first worker tells the others that there is no more work.
    pub fn dismiss(self) -> Result<()> {
        (self.exchange)("work", vec![encode(&None::<()>)?; self.world]).map(drop)
    }

    /// Any other worker waits for its next work.
    pub fn assigned<T: DeserializeOwned>(self) -> Result<Option<T>> {
        decode(&(self.exchange)("work", vec![Vec::new(); self.world])?[0])
    }

    /// Refuses to go on unless all workers have the same `value` of something.
    pub fn ensure_same(self, what: &str, value: &impl Serialize) -> Result<()> {
        let all = self.all_gather(what, &Digest::of(&encode(value)?))?;
        let other = all.iter().position(|it| *it != all[0]).unwrap_or(0);
        ensure!(
            other == 0,
            "ranks 0 and {other} differ in {what}; give all ranks the same command and the same files"
        );
        Ok(())
    }

    /// The worker of each piece of work, so that each gets about the same total of `costs`.
    pub(crate) fn share(self, costs: &[usize]) -> Vec<usize> {
        let (mut order, mut totals) = (Vec::from_iter(0..costs.len()), vec![0; self.world]);
        order.sort_by_key(|at| std::cmp::Reverse(costs[*at]));
        let mut owners = vec![0; costs.len()];
        for at in order {
            // The first worker has work of its own, so it comes last among equals.
            owners[at] = (0..self.world).rev().min_by_key(|it| totals[*it]).unwrap_or(0);
            totals[owners[at]] += costs[at];
        }
        owners
    }

    /// This worker's stretch of some pieces that must stay in order.
    pub(crate) fn stretch(self, costs: &[f64]) -> std::ops::Range<usize> {
        let total: f64 = costs.iter().sum();
        let edge = |rank: usize| {
            let middles = costs.iter().scan(0.0, |sum, it| {
                *sum += it;
                Some(*sum - it / 2.0)
            });
            let before = middles.filter(|it| *it < total * rank as f64 / self.world as f64);
            if rank == self.world { costs.len() } else { before.count() }
        };
        edge(self.rank)..edge(self.rank + 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_piece_has_one_worker_and_the_shares_are_even() {
        let of = |rank, world| Workers { rank, world, ..Workers::ALONE };
        assert_eq!(of(0, 2).share(&[1, 9, 4, 4]), [0, 1, 0, 0]);
        let costs = [0.0, 1.0, 1.0, 1.0, 1.0, 4.0, 0.0];
        assert_eq!([0, 1].map(|rank| of(rank, 2).stretch(&costs)), [0..5, 5..7]);
        for world in [1, 3, 20] {
            let all = (0..world).flat_map(|rank| of(rank, world).stretch(&costs));
            assert!(all.eq(0..costs.len()));
        }
    }
}
