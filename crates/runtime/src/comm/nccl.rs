//! NCCL's all-reduce and grouped sends, on the stream that computes the partials.

mod api;
mod communicator;
mod variables;

use std::{
    ffi::c_int,
    sync::{Arc, Mutex},
};

use anyhow::{Result, ensure};
use tpgate_base::sync::lock;
use tpgate_kernels::{
    Tensor,
    cuda::{Array, Gpu},
};
use tpgate_numerics::precision::Precision;

use self::api::{SUM, api, data_type};
pub use self::{
    api::{unique_id, version},
    communicator::Communicator,
    variables::{allows_sharing, log, may_use_nvls, prepare},
};
use super::{Counts, Reducer};

/// The model and the link check use one communicator, so the check tests the links that the model
/// will use.
pub struct Nccl(Arc<Mutex<Communicator>>);

impl Nccl {
    pub fn new(gpu: &Gpu, joined: Communicator) -> Self {
        let communicator = Arc::new(Mutex::new(joined));
        let weak = Arc::downgrade(&communicator);
        gpu.set_collective_wait(Box::new(move || {
            weak.upgrade().map_or(Ok(()), |communicator| lock(&communicator).finish(0))
        }));
        Self(communicator)
    }
}

impl Reducer for Nccl {
    fn sum(&self, own: &Tensor, precision: Precision) -> Result<Tensor> {
        let (api, kind) = (api()?, data_type(own, precision));
        let (from, to) = Array::collective_buffers(own, precision, own.len())?;
        lock(&self.0).queue("ncclAllReduce", |communicator, stream| {
            let (from, to) = (from.address() as _, to.address() as _);
            // SAFETY: both arrays hold this many elements of this type, and are freed in the
            // stream's order.
            api.check("ncclAllReduce", unsafe {
                (api.all_reduce)(from, to, own.len(), kind, SUM, communicator, stream)
            })
        })?;
        Ok(to.into_tensor(own.rows, own.cols))
    }

    fn exchange(&self, own: &Tensor, counts: &Counts) -> Result<Tensor> {
        let (api, kind) = (api()?, data_type(own, Precision::Fp32));
        let received = counts.receive.iter().sum();
        ensure!(counts.send.iter().sum::<usize>() == own.len());
        let (from, to) = Array::collective_buffers(own, Precision::Fp32, received)?;
        let sides = [
            ("ncclSend", api.send, &from, &counts.send),
            ("ncclRecv", api.receive, &to, &counts.receive),
        ];
        lock(&self.0).queue("NCCL's all-to-all", |communicator, stream| {
            // SAFETY: it takes no arguments.
            api.check("ncclGroupStart", unsafe { (api.group_start)() })?;
            let queued = sides.into_iter().try_for_each(|(name, function, array, counts)| {
                let mut rest = array.clone();
                // Both ends know each count, so both leave out an empty message.
                for (peer, &count) in counts.iter().enumerate().filter(|(_, count)| **count > 0) {
                    let (buffer, peer) = (rest.address() as _, peer as c_int);
                    // SAFETY: the array holds all the counts' elements of this type, and is freed in
                    // the stream's order.
                    api.check(name, unsafe {
                        function(buffer, count, kind, peer, communicator, stream)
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
