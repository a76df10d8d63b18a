//! The inner loops in AVX-512, with its bf16 dot product where the processor has that.
//!
//! `vdpbf16ps` adds the product of the high halves and then that of the low halves, rounding after
//! each. This matches the order of operations with the other instruction sets. The one difference
//! is that it flushes subnormal numbers to zero.

use std::arch::{asm, x86_64::*};

use super::{
    delta::{Strip, StripUpdate},
    product::{Element, ElementKind, PANEL, Product, TILE, TileFn},
};

/// The maximum number of panels in a tile. With `TILE` rows, its sums take 24 of the 32 registers.
const MAX_PANELS: usize = 4;
/// How far ahead a product of one row asks for each panel's weights.
const DECODE_PREFETCH_BYTES: usize = 4096;

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
pub fn run<T>(work: impl FnOnce() -> T) -> T {
    work()
}

/// # Safety
/// `from` must point to 16 elements.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn column<E: Element>(from: *const E, step: usize) -> __m512 {
    // SAFETY: each arm reads the caller's 16 elements, with unaligned loads.
    unsafe {
        let (words, halves) =
            (|| _mm512_loadu_si512(from.cast()), || _mm256_loadu_si256(from.cast()));
        _mm512_castsi512_ps(match E::KIND {
            ElementKind::F32 | ElementKind::Bf16Dot => words(),
            ElementKind::F16 => _mm512_castps_si512(_mm512_cvtph_ps(halves())),
            ElementKind::Bf16 => _mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(halves())),
            // Each half is loaded by its own instruction. The compiler would load the word once, keep
            // it for the second step, and then have too few registers for the sums.
            ElementKind::Bf16Pair => {
                let half;
                match step {
                    0 => asm!(
                        "vpandd {}, {}, [{}]",
                        lateout(zmm_reg) half,
                        in(zmm_reg) _mm512_set1_epi32(-0x10000),
                        in(reg) from,
                        options(readonly, nostack, preserves_flags)
                    ),
                    _ => asm!(
                        "vpslld {}, zmmword ptr [{}], 16",
                        lateout(zmm_reg) half,
                        in(reg) from,
                        options(readonly, nostack, preserves_flags)
                    ),
                }
                half
            }
        })
    }
}

/// # Safety
/// For `Bf16Dot`, the processor must have AVX-512 BF16.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn multiply_add<E: Element>(x: __m512, weights: __m512, mut sum: __m512) -> __m512 {
    if E::KIND != ElementKind::Bf16Dot {
        return _mm512_fmadd_ps(x, weights, sum);
    }
    // SAFETY: the caller guarantees the feature, and the instruction only touches registers. Inline
    // assembly lets it share a loop with the other element types, which must not be compiled with
    // the BF16 feature.
    unsafe {
        asm!(
            "vdpbf16ps {}, {}, {}",
            inout(zmm_reg) sum,
            in(zmm_reg) x,
            in(zmm_reg) weights,
            options(pure, nomem, nostack, preserves_flags)
        );
    }
    sum
}

/// Computes a tile of `M` rows by `P` panels that are `gap` apart, with all its sums in registers.
///
/// # Safety
/// The requirements of `product` apply, and these rows and panels must lie within the product.
#[inline(never)]
#[target_feature(enable = "avx512f")]
#[expect(clippy::needless_range_loop, reason = "the indices also address raw operands")]
unsafe fn tile<E: Element, const M: usize, const P: usize>(
    p: &mut Product<E>,
    row: usize,
    panel: usize,
    gap: usize,
) {
    // SAFETY: every offset is inside the rows and panels that the caller guarantees. Prefetches may
    // point past them, but a prefetch never faults.
    unsafe {
        let (a_stride, b_stride, c_stride) = (p.a_stride, p.b_stride, p.c_stride);
        let a = p.a.as_ptr().add(row * a_stride);
        let b = p.b.as_ptr().add(panel * b_stride);
        let ((c, start), first) = (p.c.addresses(), row * c_stride + panel * PANEL);
        let c = c.add(first);
        // The panels of the next product follow these in memory. Each of the first `MAX_PANELS`
        // tiles of rows prefetches a different one of them.
        let next = b.wrapping_add((p.panels + (row / TILE).min(MAX_PANELS - 1) * gap) * b_stride);
        let mut sums = [[_mm512_setzero_ps(); P]; M];
        if let Some(start) = start.map(|it| it.add(first)) {
            for m in 0..M {
                for n in 0..P {
                    sums[m][n] = _mm512_loadu_ps(start.add(m * c_stride + n * gap * PANEL));
                }
            }
        }
        for k in 0..p.depth {
            if M == TILE {
                _mm_prefetch::<_MM_HINT_T1>(next.wrapping_add(k * PANEL).cast());
            } else if M == 1 {
                // The processor's own prefetcher stops at the end of each page.
                for n in 0..P {
                    let at = b.add(n * gap * b_stride + k * PANEL).cast::<i8>();
                    _mm_prefetch::<_MM_HINT_T1>(at.wrapping_add(DECODE_PREFETCH_BYTES));
                }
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

fn tile_for_rows<E: Element, const P: usize>(rows: usize) -> TileFn<E> {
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
/// The product's rows, panels and depth must lie within its slices. For `Bf16Dot`, the processor
/// must have AVX-512 BF16.
#[target_feature(enable = "avx512f")]
pub unsafe fn product<E: Element>(mut p: Product<E>) {
    // SAFETY: the caller guarantees the slice lengths and the features, and each tile function is
    // paired with the number of panels that it computes.
    unsafe {
        p.for_each_tile(|rows| {
            [
                (tile_for_rows::<E, MAX_PANELS>(rows), MAX_PANELS),
                (tile_for_rows::<E, 2>(rows), 2),
                (tile_for_rows::<E, 1>(rows), 1),
            ]
        });
    }
}

#[target_feature(enable = "avx512f")]
pub fn delta(update: &StripUpdate, strip: &mut [Strip]) -> [Strip; 2] {
    let (decay, change) = (_mm512_set1_ps(update.decay), update.change);
    let change: [__m512; 2] = bytemuck::cast(change);
    let [mut read, mut recalled] = [[_mm512_setzero_ps(); 2]; 2];
    let factors = update.key.iter().zip(update.query).zip(update.next_key);
    for (row, ((&key, &query), &next_key)) in strip.iter_mut().zip(factors) {
        let mut cells: [__m512; 2] = bytemuck::cast(*row);
        for (half, cells) in cells.iter_mut().enumerate() {
            let decayed = _mm512_mul_ps(*cells, decay);
            *cells = _mm512_fmadd_ps(_mm512_set1_ps(key), change[half], decayed);
            read[half] = _mm512_fmadd_ps(*cells, _mm512_set1_ps(query), read[half]);
            recalled[half] = _mm512_fmadd_ps(*cells, _mm512_set1_ps(next_key), recalled[half]);
        }
        *row = bytemuck::cast(cells);
    }
    [bytemuck::cast(read), bytemuck::cast(recalled)]
}
