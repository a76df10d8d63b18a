//! Typed exchanges between ranks. Each begins with a check that all ranks are making the same call.

use std::fmt;

use anyhow::Result;
use serde::{Serialize, de::DeserializeOwned};
use tpgate_base::{ids::Rank, progress};
use tpgate_evidence::Call;

use super::{Header, Transport};

/// The error that all ranks get when they are not making the same call. It holds each rank's call.
#[derive(Debug)]
pub struct OutOfStep(pub Vec<Call>);

impl fmt::Display for OutOfStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the ranks are not making the same call")
    }
}

impl std::error::Error for OutOfStep {}

/// One rank's handle for exchanging values with all the others.
pub struct Peers<'a> {
    pub rank: Rank,
    pub world: usize,
    pub(crate) transport: &'a dyn Transport,
}

fn bookkeeping(topic: &str) -> Call {
    Call::Exchange(tpgate_base::digest::Digest::of(topic.as_bytes()).0)
}

pub(super) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    Ok(bincode::serde::encode_to_vec(value, bincode::config::standard())?)
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let config = bincode::config::standard().with_limit::<{ 1 << 31 }>();
    Ok(bincode::serde::decode_from_slice(bytes, config)?.0)
}

impl<'a> Peers<'a> {
    pub fn new(transport: &'a dyn Transport) -> Self {
        Self { rank: transport.rank(), world: transport.world(), transport }
    }

    /// Waits for all ranks, and fails with [`OutOfStep`] unless they all passed the same `call`.
    pub fn checked_barrier(&self, call: Call) -> Result<()> {
        let mut header: Header = [0; _];
        bincode::serde::encode_into_slice(call, &mut header, bincode::config::standard())?;
        let headers = progress::waiting_for_slowest(|| self.transport.all_gather_headers(&header))?;
        if headers.iter().all(|other| *other == header) {
            return Ok(());
        }
        Err(OutOfStep(headers.iter().map(|header| decode(header)).collect::<Result<_>>()?).into())
    }

    /// Sends the encoded `payloads[r]` to each rank `r`, and returns what each sent to this one.
    pub(super) fn exchange<T: DeserializeOwned>(
        &self,
        call: Call,
        payloads: Vec<Vec<u8>>,
    ) -> Result<Vec<T>> {
        self.send_all(call, payloads)?.iter().map(|bytes| decode(bytes)).collect()
    }

    fn send_all(&self, call: Call, payloads: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        self.checked_barrier(call)?;
        progress::waiting(|| self.transport.all_to_all(payloads))
    }

    /// Like [`Self::all_to_all`], for a caller that encodes its values itself.
    pub fn exchange_bytes(&self, topic: &str, payloads: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        self.send_all(bookkeeping(topic), payloads)
    }

    /// Returns every rank's value, in rank order.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        topic: &str,
        own: &T,
    ) -> Result<Vec<T>> {
        self.exchange(bookkeeping(topic), vec![encode(own)?; self.world])
    }

    /// Sends `payload(r)` to each rank `r`, and returns what each rank sent to this one.
    pub fn all_to_all<T: Serialize, U: DeserializeOwned>(
        &self,
        topic: &str,
        payload: impl Fn(Rank) -> T,
    ) -> Result<Vec<U>> {
        let payloads = Rank::all(self.world).map(|to| encode(&payload(to)));
        self.exchange(bookkeeping(topic), payloads.collect::<Result<_>>()?)
    }

    /// Whether every rank holds this same value.
    pub fn all_equal(&self, topic: &str, own: &impl Serialize) -> Result<bool> {
        let own = tpgate_base::digest::Digest::of(&encode(own)?);
        Ok(self.all_gather(topic, &own)?.iter().all(|other| *other == own))
    }

    /// Runs work that makes collective calls. If any rank fails, every rank gets an error, and all
    /// are in step again afterwards. `on_error` is called with this rank's own error before it
    /// waits for the others.
    pub fn run_collectively<T>(
        &self,
        work: impl FnOnce() -> Result<T>,
        on_error: impl FnOnce(&anyhow::Error),
    ) -> Result<T> {
        match work() {
            Ok(value) => self.checked_barrier(Call::Exchange(0)).map(|()| value),
            Err(error) if error.is::<OutOfStep>() => Err(error),
            Err(error) => {
                on_error(&error);
                // The other ranks receive this in place of the call that they expect, and so they
                // fail too.
                let _ = self.checked_barrier(Call::GaveUp);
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
            let error = peers.run_collectively(work, |_| ()).unwrap_err();
            (error.is::<OutOfStep>(), peers.all_gather("ranks", &peers.rank.0).unwrap())
        });
        assert_eq!(outcomes, [true, false, true].map(|other| (other, vec![0, 1, 2])));
    }
}
