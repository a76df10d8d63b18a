//! How ranks reach each other. Nothing here knows what a model is.

pub mod link;
pub mod nccl;
mod peers;
#[cfg(test)]
pub mod threads;

use anyhow::Result;
pub use peers::{OutOfStep, Peers};
use tpgate_base::ids::Rank;
use tpgate_evidence::{Call, Reduction};
use tpgate_kernels::{Kernels, Tensor};
use tpgate_model::Collective;
use tpgate_numerics::Values;

/// The model's all-reduces travel apart from everything else, so a profiler can tell them apart.
#[derive(Clone, Copy, PartialEq)]
pub enum Lane {
    Model,
    Bookkeeping,
}

/// Messages between hosts' memories.
pub trait Transport {
    /// The library's name and version.
    fn library(&self) -> String;
    fn rank(&self) -> Rank;
    fn world(&self) -> usize;
    /// Every rank's header, in rank order. It is the call that waits for late ranks.
    fn headers(&self, own: &Header) -> Result<Vec<Header>>;
    /// Sends `parcels[r]` to rank `r`, and gives what each rank sent here.
    fn all_to_all(&self, parcels: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>>;
    fn sum(&self, lane: Lane, own: &Values) -> Result<Values>;
    /// Says that this host has more ranks than cores, so no wait may keep a core to itself.
    fn crowded(&self) {}
}

pub type Header = [u8; 48];

/// A library's own all-reduce, on tensors of a device.
pub trait Reducer {
    /// What the verdict calls it.
    fn name(&self) -> &'static str;
    fn sum(&self, kernels: &dyn Kernels, lane: Lane, own: &Tensor) -> Result<Tensor>;
}

/// Sums in host memory, whichever device holds the tensors.
pub struct Staged<'a>(pub &'a dyn Transport);

impl Reducer for Staged<'_> {
    fn name(&self) -> &'static str {
        "mpi"
    }

    fn sum(&self, kernels: &dyn Kernels, lane: Lane, own: &Tensor) -> Result<Tensor> {
        let values = kernels.download(own)?;
        kernels.upload(
            own.rows,
            own.cols,
            tpgate_base::progress::waiting(|| self.0.sum(lane, &values))?,
        )
    }
}

/// Enters the library only once every rank is known to be making the same call. A library given
/// unequal calls hangs, aborts or returns rubbish, and names nobody.
pub struct Guarded<'a> {
    pub peers: &'a Peers<'a>,
    pub reducer: &'a dyn Reducer,
}

impl Collective for Guarded<'_> {
    fn all_reduce(
        &self,
        kernels: &dyn Kernels,
        call: Reduction,
        partial: &Tensor,
    ) -> Result<Tensor> {
        self.peers.meet(Call::AllReduce(call))?;
        self.reducer.sum(kernels, Lane::Model, partial)
    }
}
