//! The matrix product in AVX-512, with its bf16 dot product where the processor has that.
//!
//! `vdpbf16ps` adds the product of the high halves and then that of the low ones, rounding after
//! each. That is the chain of the other paths, except that it flushes subnormal numbers to zero.

use std::arch::x86_64::*;

use super::product::{Element, Form, PANEL, Product, TILE, Tile};

/// Panels that one tile takes at most: with `TILE` rows, 24 of the 32 registers hold sums.
const WIDE: usize = 4;

/// # Safety
/// `from` must point to 16 elements.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn column<E: Element>(from: *const E, step: usize) -> __m512 {
    // SAFETY: each arm reads the caller's 16 elements, with unaligned loads.
    unsafe {
        let (words, halves) =
            (|| _mm512_loadu_si512(from.cast()), || _mm256_loadu_si256(from.cast()));
        _mm512_castsi512_ps(match E::FORM {
            Form::F32 | Form::Dot => words(),
            Form::F16 => _mm512_castps_si512(_mm512_cvtph_ps(halves())),
            Form::Bf16 => _mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(halves())),
            Form::Pair if step == 0 => _mm512_and_si512(words(), _mm512_set1_epi32(-0x10000)),
            Form::Pair => _mm512_slli_epi32::<16>(words()),
        })
    }
}

/// # Safety
/// For `Dot`, the processor must have AVX-512 BF16.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn multiply_add<E: Element>(x: __m512, weights: __m512, mut sum: __m512) -> __m512 {
    if E::FORM != Form::Dot {
        return _mm512_fmadd_ps(x, weights, sum);
    }
    // SAFETY: the caller's promise; it touches registers only. As assembly it can stand in the same
    // loop as the other forms, which must not be compiled with that feature.
    unsafe {
        std::arch::asm!(
            "vdpbf16ps {}, {}, {}",
            inout(zmm_reg) sum,
            in(zmm_reg) x,
            in(zmm_reg) weights,
            options(pure, nomem, nostack, preserves_flags)
        );
    }
    sum
}

/// `M` rows by `P` panels that are `gap` apart, with all their sums in registers.
///
/// # Safety
/// As for `product`, with these rows and panels within it.
#[inline(never)]
#[target_feature(enable = "avx512f")]
#[expect(clippy::needless_range_loop, reason = "the indices also address raw operands")]
unsafe fn tile<E: Element, const M: usize, const P: usize>(
    p: &mut Product<E>,
    row: usize,
    panel: usize,
    gap: usize,
) {
    // SAFETY: every offset is inside the rows and panels that the caller vouches for. Prefetches
    // may point past them, and never fault.
    unsafe {
        let (a_stride, b_stride, c_stride) = (p.a_stride, p.b_stride, p.c_stride);
        let a = p.a.as_ptr().add(row * a_stride);
        let b = p.b.as_ptr().add(panel * b_stride);
        let c = p.c.as_mut_ptr().add(row * c_stride + panel * PANEL);
        // The next product's panels follow these in memory. Each of the first passes fetches one.
        let next = b.wrapping_add((p.panels + (row / TILE).min(WIDE - 1) * gap) * b_stride);
        let mut sums = [[_mm512_setzero_ps(); P]; M];
        if p.resume {
            for m in 0..M {
                for n in 0..P {
                    sums[m][n] = _mm512_loadu_ps(c.add(m * c_stride + n * gap * PANEL));
                }
            }
        }
        for k in 0..p.depth {
            if M == TILE {
                _mm_prefetch::<_MM_HINT_T1>(next.wrapping_add(k * PANEL).cast());
            }
            for step in 0..E::STEPS {
                let mut columns = [_mm512_setzero_ps(); P];
                for n in 0..P {
                    columns[n] = column(b.add(n * gap * b_stride + k * PANEL), step);
                }
                for m in 0..M {
                    let x = _mm512_set1_ps(*a.add(m * a_stride + k * E::STEPS + step));
                    for n in 0..P {
                        sums[m][n] = multiply_add::<E>(x, columns[n], sums[m][n]);
                    }
                }
            }
        }
        for m in 0..M {
            for n in 0..P {
                _mm512_storeu_ps(c.add(m * c_stride + n * gap * PANEL), sums[m][n]);
            }
        }
    }
}

fn of_rows<E: Element, const P: usize>(rows: usize) -> Tile<E> {
    match rows {
        1 => tile::<E, 1, P>,
        2 => tile::<E, 2, P>,
        3 => tile::<E, 3, P>,
        4 => tile::<E, 4, P>,
        5 => tile::<E, 5, P>,
        _ => tile::<E, TILE, P>,
    }
}

/// # Safety
/// The product's rows, panels and depth must lie within its slices. For `Dot`, the processor must
/// have AVX-512 BF16.
#[target_feature(enable = "avx512f")]
pub unsafe fn product<E: Element>(mut p: Product<E>) {
    // SAFETY: the caller's promises, and each tile comes with its own number of panels.
    unsafe {
        p.sweep(|rows| {
            [
                (of_rows::<E, WIDE>(rows), WIDE),
                (of_rows::<E, 2>(rows), 2),
                (of_rows::<E, 1>(rows), 1),
            ]
        });
    }
}
