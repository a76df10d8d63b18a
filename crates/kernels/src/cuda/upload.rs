//! Copies host memory to the GPU.
//!
//! The driver cannot overlap a large copy from ordinary memory with anything. Large copies therefore
//! go through pinned buffers, which the GPU empties while the host fills the next one or reads the
//! next weight.

use std::{collections::VecDeque, ptr};

use anyhow::Result;
use tpgate_base::sync::lock;

use super::{Event, Gpu};

/// The driver queues a copy of up to this size without waiting for the GPU.
const MAX_DIRECT_BYTES: usize = 64 << 10;
const PINNED_BYTES: usize = 8 << 20;
const PINNED_BUFFERS: usize = 4;

/// The pinned buffers, oldest first. Each has an event that follows the latest copy from it.
pub(super) type PinnedBuffers = VecDeque<(*mut u8, Event)>;

impl Gpu {
    /// # Safety
    /// `to` must be the start of an allocation of at least `bytes.len()` bytes.
    pub(super) unsafe fn upload(&self, to: u64, bytes: &[u8]) -> Result<()> {
        let (api, stream) = (self.api, self.stream()?);
        let copy = |offset: usize, from: *const u8, count: usize| {
            // SAFETY: the target has room. Ordinary memory has been staged by the time the driver
            // returns, and a pinned buffer is not written again before its event.
            api.check("copying to the GPU", unsafe {
                (api.cuMemcpyHtoDAsync_v2)(to + offset as u64, from.cast(), count, stream)
            })
        };
        match bytes.len() {
            0 => return Ok(()),
            1..=MAX_DIRECT_BYTES => return copy(0, bytes.as_ptr(), bytes.len()),
            _ => self.finish_collectives()?,
        }
        let mut buffers = lock(&self.pinned);
        for (index, piece) in bytes.chunks(PINNED_BYTES).enumerate() {
            let is_full = buffers.len() == PINNED_BUFFERS;
            let (pinned, copied) = match buffers.pop_front_if(|_| is_full) {
                Some(oldest) => oldest,
                None => {
                    let call = "allocating pinned memory";
                    // SAFETY: the result is a pointer, and the memory is never freed.
                    let pinned =
                        unsafe { api.get(call, |at| (api.cuMemHostAlloc)(at, PINNED_BYTES, 0))? };
                    (pinned.cast(), self.new_event()?)
                }
            };
            self.wait_for(&copied)?;
            // SAFETY: the piece fits, and the GPU has finished reading the buffer.
            unsafe { ptr::copy_nonoverlapping(piece.as_ptr(), pinned, piece.len()) };
            copy(index * PINNED_BYTES, pinned, piece.len())?;
            self.record(&copied)?;
            buffers.push_back((pinned, copied));
        }
        Ok(())
    }
}
