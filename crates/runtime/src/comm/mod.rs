//! Communication between ranks: the transport, the all-reduce and typed exchanges. Nothing here
//! knows about the model's layers or weights.

pub mod link;
pub mod nccl;
mod peers;
#[cfg(test)]
pub mod threads;

use anyhow::Result;
use tpgate_base::ids::Rank;
use tpgate_evidence::{Call, Reduction};
use tpgate_kernels::{Kernels, Tensor};
use tpgate_model::Collective;
use tpgate_numerics::Values;

pub use self::peers::{OutOfStep, Peers};

/// Which communicator a call uses. The model's all-reduces are kept apart from tpgate's own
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
    fn sum(&self, group: ProcessGroup, own: &Values) -> Result<Values>;
    /// Tells the transport that this host has more ranks than cores, so that it must yield its core
    /// while it waits.
    fn set_oversubscribed(&self) {}
}

/// An encoded [`Call`], which says what collective call a rank is about to make.
pub type Header = [u8; 48];

/// A library's all-reduce of tensors that are on a device.
pub trait Reducer {
    /// The library's name, as the verdict shows it.
    fn name(&self) -> &'static str;
    fn sum(&self, kernels: &dyn Kernels, group: ProcessGroup, own: &Tensor) -> Result<Tensor>;
}

/// An all-reduce that copies the tensor to host memory, sums it over the transport and copies the
/// sum back.
pub struct HostReducer<'a>(pub &'a dyn Transport);

impl Reducer for HostReducer<'_> {
    fn name(&self) -> &'static str {
        "mpi"
    }

    fn sum(&self, kernels: &dyn Kernels, group: ProcessGroup, own: &Tensor) -> Result<Tensor> {
        let values = kernels.download(own)?;
        kernels.upload(
            own.rows,
            own.cols,
            tpgate_base::progress::waiting(|| self.0.sum(group, &values))?,
        )
    }
}

/// An all-reduce that first checks that every rank is making the same call. A library that is given
/// mismatched calls hangs, aborts or returns garbage, and does not say which rank was at fault.
pub struct CheckedCollective<'a> {
    pub peers: &'a Peers<'a>,
    pub reducer: &'a dyn Reducer,
}

impl Collective for CheckedCollective<'_> {
    fn all_reduce(
        &self,
        kernels: &dyn Kernels,
        call: Reduction,
        partial: &Tensor,
    ) -> Result<Tensor> {
        self.peers.checked_barrier(Call::AllReduce(call))?;
        self.reducer.sum(kernels, ProcessGroup::Model, partial)
    }
}
