//! Sums in bf16 and fp16. MPI has no such types, so the values travel as 16-bit integers, and the
//! library's own all-reduce adds them with an operation of ours.

use std::{
    ffi::{c_int, c_void},
    mem::MaybeUninit,
    slice,
};

use anyhow::Result;
use half::{bf16, f16};
use mpi::ffi;
use tpgate_numerics::precision::Precision;

#[inline(always)]
fn narrow(is_bf16: bool, value: f32) -> u16 {
    if is_bf16 { bf16::from_f32(value).to_bits() } else { f16::from_f32(value).to_bits() }
}

#[inline(always)]
fn widen(is_bf16: bool, bits: u16) -> f32 {
    if is_bf16 { bf16::from_bits(bits).to_f32() } else { f16::from_bits(bits).to_f32() }
}

/// # Safety
/// Both pointers must be to `*count` 16-bit values that do not overlap, as MPI promises.
unsafe extern "C" fn add<const IS_BF16: bool>(
    terms: *mut c_void,
    sums: *mut c_void,
    count: *mut c_int,
    _: *mut ffi::MPI_Datatype,
) {
    // SAFETY: the caller guarantees it. Bytes are used since MPI does not promise any alignment.
    let (terms, sums) = unsafe {
        let count = *count as usize;
        if count == 0 {
            return;
        }
        (
            slice::from_raw_parts(terms.cast::<[u8; 2]>(), count),
            slice::from_raw_parts_mut(sums.cast::<[u8; 2]>(), count),
        )
    };
    for (sum, term) in sums.iter_mut().zip(terms) {
        let [a, b] = [*sum, *term].map(|bytes| widen(IS_BF16, u16::from_ne_bytes(bytes)));
        *sum = narrow(IS_BF16, a + b).to_ne_bytes();
    }
}

/// Rounds `own` to `precision`, and has `all_reduce` add the ranks' values with the operation that
/// it is given. MPI must be running.
pub fn sum(
    own: &[f32],
    precision: Precision,
    all_reduce: impl FnOnce(&[u16], ffi::MPI_Op) -> Result<Vec<u16>>,
) -> Result<Vec<f32>> {
    let (is_bf16, mut op) = (precision == Precision::Bf16, MaybeUninit::uninit());
    let function = if is_bf16 { add::<true> } else { add::<false> };
    // SAFETY: the function has MPI's signature and commutes, and a success sets the handle.
    let mut op = unsafe {
        super::check("MPI_Op_create", ffi::MPI_Op_create(Some(function), 1, op.as_mut_ptr()))?;
        op.assume_init()
    };
    let sums = all_reduce(&Vec::from_iter(own.iter().map(|&value| narrow(is_bf16, value))), op);
    // SAFETY: the handle is live, and the call that used it has returned.
    unsafe { ffi::MPI_Op_free(&mut op) };
    Ok(sums?.iter().map(|&bits| widen(is_bf16, bits)).collect())
}
