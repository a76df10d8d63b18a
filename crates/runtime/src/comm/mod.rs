//! Communication between ranks: the transport, the collective calls and typed exchanges. Nothing here
//! knows about the model's layers or weights.

pub mod link;
pub mod nccl;
mod peers;
#[cfg(test)]
pub mod threads;

use anyhow::Result;
use tpgate_base::{ids::Rank, progress};
use tpgate_evidence::{AllToAll, Call, Reduction, Setup};
use tpgate_kernels::{Kernels, Tensor};
use tpgate_model::{Collective, Tokens};
use tpgate_numerics::{Values, precision::Precision};

pub use self::peers::{OutOfStep, Peers};

/// Which communicator a call uses. The model's calls are kept apart from tpgate's own
/// traffic, so that a profiler can tell them apart.
#[derive(Clone, Copy, PartialEq)]
pub enum ProcessGroup {
    Model,
    Bookkeeping,
}

/// Collective calls on buffers in host memory. MPI implements this.
pub trait Transport {
    /// The library's name and version.
    fn library(&self) -> String;
    fn rank(&self) -> Rank;
    fn world(&self) -> usize;
    /// Returns every rank's header, in rank order. This is the call in which a rank waits for ranks
    /// that are late.
    fn all_gather_headers(&self, own: &Header) -> Result<Vec<Header>>;
    /// Sends `payloads[r]` to rank `r`, and returns what each rank sent to this one.
    fn all_to_all(&self, payloads: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>>;
    /// Floats are rounded to `precision`, and so is each addition.
    fn sum(&self, group: ProcessGroup, own: &Values, precision: Precision) -> Result<Values>;
    /// An all-to-all of a tensor's elements.
    fn exchange(&self, group: ProcessGroup, own: &Values, counts: &Counts) -> Result<Values>;
    /// Tells the transport that this host has more ranks than cores, so that it must yield its core
    /// while it waits.
    fn set_oversubscribed(&self) {}
}

/// How many elements an all-to-all sends to each rank, and how many it receives from each.
pub struct Counts {
    pub send: Vec<usize>,
    pub receive: Vec<usize>,
}

/// An encoded [`Call`], which says what collective call a rank is about to make.
pub type Header = [u8; 48];

/// A library's collective calls on tensors that are on a device.
pub trait Reducer {
    fn sum(&self, own: &Tensor, precision: Precision) -> Result<Tensor>;
    /// The counts must be of whole rows.
    fn exchange(&self, own: &Tensor, counts: &Counts) -> Result<Tensor>;
}

/// Copies a tensor to host memory, makes the call over the transport and copies the result back.
pub struct HostReducer<'a> {
    pub transport: &'a dyn Transport,
    pub kernels: &'a dyn Kernels,
    pub group: ProcessGroup,
}

impl Reducer for HostReducer<'_> {
    fn sum(&self, own: &Tensor, precision: Precision) -> Result<Tensor> {
        let values = self.kernels.download(own)?;
        let sum = progress::waiting(|| self.transport.sum(self.group, &values, precision))?;
        self.kernels.upload(own.rows, own.cols, sum)
    }

    fn exchange(&self, own: &Tensor, counts: &Counts) -> Result<Tensor> {
        let values = self.kernels.download(own)?;
        let received = progress::waiting(|| self.transport.exchange(self.group, &values, counts))?;
        self.kernels.upload(received.len() / own.cols, own.cols, received)
    }
}

/// Checks before each call that every rank is making the same one. A library that is given
/// mismatched calls hangs, aborts or returns garbage, and does not say which rank was at fault.
pub struct CheckedCollective<'a> {
    pub peers: &'a Peers<'a>,
    pub reducer: &'a dyn Reducer,
    pub setup: &'a Setup,
    /// A running count of the bytes that this rank gives to the calls.
    pub bytes: &'a std::cell::Cell<usize>,
}

impl CheckedCollective<'_> {
    fn count(&self, elements: usize, precision: Precision) {
        let size = if self.setup.numerics.exact { 8 } else { precision.bytes() };
        self.bytes.update(|bytes| bytes + elements * size);
    }
}

impl Collective for CheckedCollective<'_> {
    /// The routes go first, as bookkeeping, so that every rank knows how many rows to expect.
    fn all_to_all(&self, _: &dyn Kernels, call: AllToAll, outgoing: &Tokens) -> Result<Tokens> {
        let payloads = outgoing.routes.iter().map(peers::encode).collect::<Result<_>>()?;
        let routes: Vec<Vec<_>> = self.peers.exchange(Call::AllToAll(call), payloads)?;
        let [send, receive] = [&outgoing.routes, &routes]
            .map(|all| all.iter().map(|it| it.len() * outgoing.rows.cols).collect());
        let rows = self.reducer.exchange(&outgoing.rows, &Counts { send, receive })?;
        self.count(outgoing.rows.rows * outgoing.rows.cols, Precision::Fp32);
        Ok(Tokens { routes, rows })
    }

    fn all_reduce(&self, _: &dyn Kernels, call: Reduction, partial: &Tensor) -> Result<Tensor> {
        self.peers.checked_barrier(Call::AllReduce(call))?;
        let precision = self.setup.sum_precision(call.site);
        self.count(partial.rows * partial.cols, precision);
        self.reducer.sum(partial, precision)
    }
}
