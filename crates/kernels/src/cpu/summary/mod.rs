//! [`Summary::of_rows`] in vector instructions, with the same bits. Each version makes one pass over
//! a row, and keeps the keys in registers. The compiler vectorises only a part of the portable code.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "x86_64")]
mod keys;

use tpgate_numerics::{SketchKey, Summary, Values};

#[cfg(target_arch = "x86_64")]
use super::InstructionSet;
use super::Path;

pub fn of_rows(path: Path, values: &Values, cols: usize, key: SketchKey) -> Vec<Summary> {
    match (path.0, values) {
        // SAFETY: a `Path` only exists for features that this processor has.
        #[cfg(target_arch = "x86_64")]
        (InstructionSet::Avx512 | InstructionSet::Avx512Bf16, _) => unsafe {
            avx512::of_rows(values, cols, key)
        },
        // AVX2 can neither convert nor multiply 64-bit integers, so fixed point is left out.
        // SAFETY: as above.
        #[cfg(target_arch = "x86_64")]
        (InstructionSet::Avx2, Values::Real(all)) => unsafe { avx2::of_rows(all, cols, key) },
        _ => path.run(
            #[inline(always)]
            || Summary::of_rows(values, cols, key),
        ),
    }
}
