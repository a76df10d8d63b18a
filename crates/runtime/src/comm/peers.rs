//! Typed exchanges between ranks, each opened by a check that all are making the same call.

use std::fmt;

use anyhow::Result;
use serde::{Serialize, de::DeserializeOwned};
use tpgate_base::{ids::Rank, progress};
use tpgate_evidence::Call;

use super::{Header, Transport};

/// Every rank's call, when they were not all the same. All ranks get this error together.
#[derive(Debug)]
pub struct OutOfStep(pub Vec<Call>);

impl fmt::Display for OutOfStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the ranks are not making the same call")
    }
}

impl std::error::Error for OutOfStep {}

pub struct Peers<'a> {
    pub rank: Rank,
    pub world: usize,
    transport: &'a dyn Transport,
    waited: std::cell::Cell<std::time::Duration>,
}

fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    Ok(bincode::serde::encode_to_vec(value, bincode::config::standard())?)
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    Ok(bincode::serde::decode_from_slice(
        bytes,
        bincode::config::standard().with_limit::<{ 1 << 31 }>(),
    )?
    .0)
}

impl<'a> Peers<'a> {
    pub fn new(transport: &'a dyn Transport) -> Self {
        Self {
            rank: transport.rank(),
            world: transport.world(),
            transport,
            waited: Default::default(),
        }
    }

    pub fn staged(&self) -> super::Staged<'a> {
        super::Staged(self.transport)
    }

    pub fn library(&self) -> String {
        self.transport.library()
    }

    pub fn crowded(&self) {
        self.transport.crowded();
    }

    /// How long this rank has waited for others so far.
    pub fn waited(&self) -> std::time::Duration {
        self.waited.get()
    }

    pub fn meet(&self, call: Call) -> Result<()> {
        let (mut header, began): (Header, _) = ([0; _], std::time::Instant::now());
        bincode::serde::encode_into_slice(call, &mut header, bincode::config::standard())?;
        let headers = progress::waiting(|| self.transport.headers(&header))?;
        self.waited.update(|waited| waited + began.elapsed());
        if headers.iter().all(|other| *other == header) {
            return Ok(());
        }
        Err(OutOfStep(headers.iter().map(|header| decode(header)).collect::<Result<_>>()?).into())
    }

    fn exchange<T: DeserializeOwned>(&self, topic: &str, parcels: Vec<Vec<u8>>) -> Result<Vec<T>> {
        self.meet(Call::Exchange(tpgate_base::digest::Digest::of(topic.as_bytes()).0))?;
        progress::waiting(|| self.transport.all_to_all(parcels))?
            .iter()
            .map(|bytes| decode(bytes))
            .collect()
    }

    /// Every rank's value, in rank order.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        topic: &str,
        own: &T,
    ) -> Result<Vec<T>> {
        self.exchange(topic, vec![encode(own)?; self.world])
    }

    /// What each rank has for this one, given what this one has for each.
    pub fn all_to_all<T: Serialize, U: DeserializeOwned>(
        &self,
        topic: &str,
        parcel: impl Fn(Rank) -> T,
    ) -> Result<Vec<U>> {
        self.exchange(
            topic,
            Rank::all(self.world).map(|to| encode(&parcel(to))).collect::<Result<_>>()?,
        )
    }

    /// Whether every rank holds this same value.
    pub fn agree(&self, topic: &str, own: &impl Serialize) -> Result<bool> {
        let own = tpgate_base::digest::Digest::of(&encode(own)?);
        Ok(self.all_gather(topic, &own)?.iter().all(|other| *other == own))
    }

    /// Runs work that makes collective calls. If any rank fails, every rank gets an error, and
    /// they are all in step again afterwards. `failed` hears of this rank's own error at once.
    pub fn together<T>(
        &self,
        work: impl FnOnce() -> Result<T>,
        failed: impl FnOnce(&anyhow::Error),
    ) -> Result<T> {
        match work() {
            Ok(value) => self.meet(Call::Exchange(0)).map(|()| value),
            Err(error) if error.is::<OutOfStep>() => Err(error),
            Err(error) => {
                failed(&error);
                // The others find this in place of the call they expect.
                let _ = self.meet(Call::GaveUp);
                Err(error)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::comm::threads;

    #[test]
    fn one_rank_s_error_reaches_all_and_leaves_them_in_step() {
        let outcomes = threads::world(3, |transport| {
            let peers = Peers::new(transport);
            let work = || {
                anyhow::ensure!(peers.rank != Rank(1), "broken");
                peers.all_gather("numbers", &7)
            };
            let error = peers.together(work, |_| ()).unwrap_err();
            (error.is::<OutOfStep>(), peers.all_gather("ranks", &peers.rank.0).unwrap())
        });
        assert_eq!(outcomes, [true, false, true].map(|other| (other, vec![0, 1, 2])));
    }
}
