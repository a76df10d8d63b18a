//! NCCL's all-reduce and grouped sends, on the stream that computes the partials.

mod api;
mod communicator;
mod variables;

use std::{
    ffi::c_int,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Result, ensure};
use tpgate_base::ids::Rank;
use tpgate_kernels::{
    Kernels, Tensor,
    cuda::{Array, Gpu},
};
use tpgate_numerics::precision::Precision;

use self::{
    api::{Api, SUM, UniqueId, api, data_type},
    communicator::Communicator,
};
pub use self::{
    api::{unique_id, version},
    variables::{allows_sharing, log, may_use_nvls, prepare},
};
use super::{Counts, ProcessGroup, Reducer};

pub struct Nccl {
    api: &'static Api,
    communicator: Arc<Mutex<Communicator>>,
}

fn lock(communicator: &Mutex<Communicator>) -> MutexGuard<'_, Communicator> {
    communicator.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Nccl {
    /// Creates the communicator. Every rank must call this together. `hint` is added to each error.
    pub fn join(
        gpu: &Arc<Gpu>,
        id: &[u8],
        place: (Rank, usize),
        timeout: Duration,
        hint: &'static str,
    ) -> Result<Self> {
        let (api, id) = (api()?, UniqueId(id.try_into()?));
        let joined = Communicator::join(api, gpu.clone(), id, place, timeout, hint)?;
        let communicator = Arc::new(Mutex::new(joined));
        let weak = Arc::downgrade(&communicator);
        gpu.set_collective_wait(Box::new(move || {
            weak.upgrade().map_or(Ok(()), |communicator| lock(&communicator).finish(0))
        }));
        Ok(Self { api, communicator })
    }
}

impl Reducer for Nccl {
    fn name(&self) -> &'static str {
        "nccl"
    }

    /// Both process groups use one communicator, so the link check tests the links that the model
    /// will use.
    fn sum(
        &self,
        _: &dyn Kernels,
        _: ProcessGroup,
        own: &Tensor,
        precision: Precision,
    ) -> Result<Tensor> {
        let (api, kind) = (self.api, data_type(own, precision));
        let (from, to) = Array::collective_buffers(own, precision, own.len())?;
        lock(&self.communicator).queue("ncclAllReduce", |communicator, stream| {
            let (from, to) = (from.address() as _, to.address() as _);
            // SAFETY: both arrays hold this many elements of this type, and are freed in the
            // stream's order.
            api.check("ncclAllReduce", unsafe {
                (api.all_reduce)(from, to, own.len(), kind, SUM, communicator, stream)
            })
        })?;
        Ok(to.into_tensor(own.rows, own.cols))
    }

    fn exchange(
        &self,
        _: &dyn Kernels,
        _: ProcessGroup,
        own: &Tensor,
        counts: &Counts,
    ) -> Result<Tensor> {
        let (api, kind, received) =
            (self.api, data_type(own, Precision::Fp32), counts.receive.iter().sum());
        ensure!(counts.send.iter().sum::<usize>() == own.len());
        let (from, to) = Array::collective_buffers(own, Precision::Fp32, received)?;
        let sides = [
            ("ncclSend", api.send, &from, &counts.send),
            ("ncclRecv", api.receive, &to, &counts.receive),
        ];
        lock(&self.communicator).queue("NCCL's all-to-all", |communicator, stream| {
            // SAFETY: it takes no arguments.
            api.check("ncclGroupStart", unsafe { (api.group_start)() })?;
            let queued = sides.into_iter().try_for_each(|(name, function, array, counts)| {
                let mut rest = array.clone();
                // Both ends know each count, so both leave out an empty message.
                for (peer, &count) in counts.iter().enumerate().filter(|(_, count)| **count > 0) {
                    // SAFETY: the array holds all the counts' elements of this type, and is freed in
                    // the stream's order.
                    api.check(name, unsafe {
                        function(
                            rest.address() as _,
                            count,
                            kind,
                            peer as c_int,
                            communicator,
                            stream,
                        )
                    })?;
                    rest = rest.skip(count);
                }
                Ok(())
            });
            // SAFETY: a group was started on this thread. It must be ended even after an error.
            let ended = unsafe { (api.group_end)() };
            queued.and_then(|()| api.check("ncclGroupEnd", ended))
        })?;
        Ok(to.into_tensor(received / own.cols, own.cols))
    }
}
