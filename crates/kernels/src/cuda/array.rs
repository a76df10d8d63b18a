//! GPU buffers and typed arrays, and the encoding of kernel arguments.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytemuck::Pod;
use tpgate_numerics::precision::Precision;

use super::Gpu;
use crate::Tensor;

/// The type of an array's elements. A result that is rounded to 16 bits is also stored in 16 bits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Fp32,
    Fp16,
    Bf16,
    Fixed,
}

impl From<Precision> for Kind {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::Fp32 => Self::Fp32,
            Precision::Fp16 => Self::Fp16,
            Precision::Bf16 => Self::Bf16,
        }
    }
}

impl Kind {
    pub fn bytes(self) -> usize {
        match self {
            Self::Fp16 | Self::Bf16 => 2,
            Self::Fp32 => 4,
            Self::Fixed => 8,
        }
    }
}

/// An allocation on the GPU. It is freed in stream order, so it may be dropped while kernels that
/// use it are still queued.
pub(super) struct Buffer {
    gpu: Arc<Gpu>,
    address: u64,
    bytes: usize,
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: this was the last owner. An error can be ignored here, because a GPU that cannot
        // free memory fails its next call as well.
        let _ = unsafe { self.gpu.free(self.address) };
    }
}

impl Buffer {
    pub fn new(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        Ok(Self { gpu: gpu.clone(), address: gpu.allocate(bytes)?, bytes })
    }

    pub fn zeroed(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        let buffer = Self::new(gpu, bytes)?;
        // SAFETY: the buffer has this many bytes.
        gpu.api.check("cuMemsetD8Async", unsafe {
            (gpu.api.cuMemsetD8Async)(buffer.address, 0, bytes, gpu.stream()?)
        })?;
        Ok(buffer)
    }

    pub fn from_host<T: Pod>(gpu: &Arc<Gpu>, values: &[T]) -> Result<Self> {
        let buffer = Self::new(gpu, size_of_val(values))?;
        // SAFETY: the sizes are equal.
        unsafe { gpu.upload(buffer.address, bytemuck::cast_slice(values))? };
        Ok(buffer)
    }

    pub fn read<T: Pod>(&self) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); self.bytes / size_of::<T>()];
        let (gpu, bytes) = (&self.gpu, size_of_val(&values[..]));
        // A copy to ordinary memory blocks until the GPU gets to it.
        gpu.finish_collectives()?;
        if bytes > 0 {
            let to = values.as_mut_ptr().cast();
            // SAFETY: `values` is no larger than the buffer, and outlives the wait.
            gpu.api.check("copying from the GPU", unsafe {
                (gpu.api.cuMemcpyDtoHAsync_v2)(to, self.address, bytes, gpu.stream()?)
            })?;
        }
        gpu.synchronize()?;
        Ok(values)
    }
}

/// A typed view of a buffer, from element `offset` to the end.
#[derive(Clone)]
pub struct Array {
    pub(super) buffer: Arc<Buffer>,
    pub(super) kind: Kind,
    offset: usize,
}

impl Array {
    pub(super) fn of(buffer: Buffer, kind: Kind) -> Self {
        Self { buffer: Arc::new(buffer), kind, offset: 0 }
    }

    pub(super) fn new(gpu: &Arc<Gpu>, kind: Kind, count: usize) -> Result<Self> {
        Ok(Self::of(Buffer::new(gpu, count * kind.bytes())?, kind))
    }

    /// Returns the send and receive buffers for a collective call. The first holds the elements of
    /// `x` in `precision`, or as i64 if they are fixed-point. The second is an uninitialised array
    /// of that type, with `received` elements.
    pub fn collective_buffers(
        x: &Tensor,
        precision: Precision,
        received: usize,
    ) -> Result<(Self, Self)> {
        let input = x.data::<Self>().to(if x.fixed { Kind::Fixed } else { precision.into() })?;
        Ok((input.clone(), Self::new(&input.buffer.gpu, input.kind, received)?))
    }

    pub fn address(&self) -> u64 {
        self.buffer.address + (self.offset * self.kind.bytes()) as u64
    }

    pub fn into_tensor(self, rows: usize, cols: usize) -> Tensor {
        assert_eq!((self.offset, self.len()), (0, rows * cols));
        Tensor::new(rows, cols, self.kind == Kind::Fixed, self)
    }

    pub(super) fn len(&self) -> usize {
        self.buffer.bytes / self.kind.bytes() - self.offset
    }

    pub fn skip(&self, count: usize) -> Self {
        assert!(count <= self.len());
        Self { offset: self.offset + count, ..self.clone() }
    }

    pub(super) fn to(&self, kind: Kind) -> Result<Self> {
        if kind == self.kind {
            return Ok(self.clone());
        }
        let converted = Self::new(&self.buffer.gpu, kind, self.len())?;
        converted.write(self)?;
        Ok(converted)
    }

    /// Copies all of `from` to the front of this array, rounding if the kinds differ.
    pub(super) fn write(&self, from: &Self) -> Result<()> {
        let (gpu, count) = (&self.buffer.gpu, from.len());
        ensure!(count <= self.len(), "{count} elements do not fit in {}", self.len());
        if from.kind != self.kind || count == 0 {
            return gpu.launch_elementwise("window", count, &[self, from, &count, &0usize, &count]);
        }
        let bytes = count * self.kind.bytes();
        // SAFETY: both arrays have this many bytes.
        gpu.api.check("copying on the GPU", unsafe {
            (gpu.api.cuMemcpyDtoDAsync_v2)(self.address(), from.address(), bytes, gpu.stream()?)
        })
    }
}

/// A value that can be passed to a kernel as an `int`, a `float`, a pointer or an `Array`. It is
/// encoded in the low bytes of a 16-byte slot.
pub(super) trait Argument {
    fn slot(&self) -> Result<[u64; 2]>;
}

impl Argument for isize {
    fn slot(&self) -> Result<[u64; 2]> {
        let int = i32::try_from(*self)
            .ok()
            .context("a size is too large for a kernel's 32-bit argument; lower --chunk")?;
        Ok([int.cast_unsigned().into(), 0])
    }
}

impl Argument for usize {
    fn slot(&self) -> Result<[u64; 2]> {
        isize::try_from(*self)?.slot()
    }
}

/// A kernel's `unsigned` argument, of which all 32 bits are used.
impl Argument for u32 {
    fn slot(&self) -> Result<[u64; 2]> {
        Ok([u64::from(*self), 0])
    }
}

impl Argument for f32 {
    fn slot(&self) -> Result<[u64; 2]> {
        Ok([self.to_bits().into(), 0])
    }
}

impl Argument for Buffer {
    fn slot(&self) -> Result<[u64; 2]> {
        Ok([self.address, 0])
    }
}

/// A pointer that is this many bytes into a buffer.
impl Argument for (&Buffer, usize) {
    fn slot(&self) -> Result<[u64; 2]> {
        ensure!(self.1 <= self.0.bytes);
        Ok([self.0.address + self.1 as u64, 0])
    }
}

impl Argument for Array {
    fn slot(&self) -> Result<[u64; 2]> {
        Ok([self.address(), self.kind as u64])
    }
}

impl Argument for Tensor {
    fn slot(&self) -> Result<[u64; 2]> {
        self.data::<Array>().slot()
    }
}

impl<T: Argument> Argument for Option<&T> {
    fn slot(&self) -> Result<[u64; 2]> {
        self.map_or(Ok([0, 0]), T::slot)
    }
}
