//! Memory on the card, and how values are handed to a kernel.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytemuck::Pod;
use cudarc::driver::result as driver;
use tpgate_numerics::precision::Precision;

use super::{Gpu, libraries::Named};
use crate::Tensor;

/// The type of an array's elements. A result that is rounded to 16 bits is also stored in 16.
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

/// It is freed in the stream's order, so it may be dropped while work on it is pending.
pub(super) struct Buffer {
    gpu: Arc<Gpu>,
    at: u64,
    bytes: usize,
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: this was the last owner. A card that cannot free fails its next call as well.
        let _ = unsafe { self.gpu.free(self.at) };
    }
}

impl Buffer {
    pub fn new(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        Ok(Self { gpu: gpu.clone(), at: gpu.allocate(bytes)?, bytes })
    }

    pub fn zeroed(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        let buffer = Self::new(gpu, bytes)?;
        // SAFETY: the buffer has this many bytes.
        unsafe { driver::memset_d8_async(buffer.at, 0, bytes, gpu.stream()?) }
            .named("cuMemsetD8Async")?;
        Ok(buffer)
    }

    pub fn holding<T: Pod>(gpu: &Arc<Gpu>, values: &[T]) -> Result<Self> {
        let buffer = Self::new(gpu, size_of_val(values))?;
        if !values.is_empty() {
            // SAFETY: the sizes are equal. The driver has staged pageable memory by the time it
            // returns, so `values` need not outlive the call.
            unsafe { driver::memcpy_htod_async(buffer.at, values, gpu.stream()?) }
                .named("copying to the GPU")?;
        }
        Ok(buffer)
    }

    pub fn read<T: Pod>(&self) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); self.bytes / size_of::<T>()];
        if !values.is_empty() {
            // SAFETY: `values` is no larger than the buffer, and outlives the wait.
            unsafe { driver::memcpy_dtoh_async(&mut values, self.at, self.gpu.stream()?) }
                .named("copying from the GPU")?;
        }
        self.gpu.finish()?;
        Ok(values)
    }
}

/// Typed elements of a buffer, from some element to its end.
#[derive(Clone)]
pub struct Array {
    pub(super) buffer: Arc<Buffer>,
    pub(super) kind: Kind,
    skipped: usize,
}

impl Array {
    pub(super) fn of(buffer: Buffer, kind: Kind) -> Self {
        Self { buffer: Arc::new(buffer), kind, skipped: 0 }
    }

    pub(super) fn new(gpu: &Arc<Gpu>, kind: Kind, count: usize) -> Result<Self> {
        Ok(Self::of(Buffer::new(gpu, count * kind.bytes())?, kind))
    }

    /// The elements of `x` as f32 or i64, and room for as many: an all-reduce's two buffers.
    pub fn for_sum(x: &Tensor) -> Result<(Self, Self)> {
        let own = x.data::<Self>().to(if x.fixed { Kind::Fixed } else { Kind::Fp32 })?;
        Ok((own.clone(), Self::new(&own.buffer.gpu, own.kind, x.len())?))
    }

    pub fn address(&self) -> u64 {
        self.buffer.at + (self.skipped * self.kind.bytes()) as u64
    }

    pub fn into_tensor(self, rows: usize, cols: usize) -> Tensor {
        assert_eq!((self.skipped, self.len()), (0, rows * cols));
        Tensor::new(rows, cols, self.kind == Kind::Fixed, self)
    }

    pub(super) fn len(&self) -> usize {
        self.buffer.bytes / self.kind.bytes() - self.skipped
    }

    pub(super) fn skip(&self, count: usize) -> Self {
        assert!(count <= self.len());
        Self { skipped: self.skipped + count, ..self.clone() }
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
            return gpu.each("window", count, &[self, from, &count, &0usize, &count]);
        }
        let bytes = count * self.kind.bytes();
        // SAFETY: both arrays have this many bytes.
        unsafe { driver::memcpy_dtod_async(self.address(), from.address(), bytes, gpu.stream()?) }
            .named("copying on the GPU")
    }
}

/// A kernel's parameter, in the low bytes of a slot: `int`, `float`, a pointer or an `Array`.
pub(super) trait Argument {
    fn slot(&self) -> Result<[u64; 2]>;
}

impl Argument for isize {
    fn slot(&self) -> Result<[u64; 2]> {
        let int = i32::try_from(*self).ok().context("too much for one kernel; lower --chunk")?;
        Ok([int.cast_unsigned().into(), 0])
    }
}

impl Argument for usize {
    fn slot(&self) -> Result<[u64; 2]> {
        isize::try_from(*self)?.slot()
    }
}

impl Argument for f32 {
    fn slot(&self) -> Result<[u64; 2]> {
        Ok([self.to_bits().into(), 0])
    }
}

impl Argument for Buffer {
    fn slot(&self) -> Result<[u64; 2]> {
        Ok([self.at, 0])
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
