//! The inner loops in AVX2, FMA and F16C.

use std::arch::{asm, x86_64::*};

use super::{
    delta::{STRIP, Strip, StripUpdate},
    product::{Element, ElementKind, PANEL, Product, TILE},
};

#[target_feature(enable = "avx2,fma,f16c")]
pub fn run<T>(work: impl FnOnce() -> T) -> T {
    work()
}

/// Loads one column of a panel as f32. For unpaired bf16 the lanes come out permuted, which
/// `reorder` undoes.
///
/// # Safety
/// `from` must point to 16 elements.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn column<E: Element>(from: *const E, step: usize) -> [__m256; 2] {
    // SAFETY: each arm reads the caller's 16 elements, with unaligned loads.
    unsafe {
        match E::KIND {
            ElementKind::F32 | ElementKind::Bf16Dot => {
                [_mm256_loadu_ps(from.cast()), _mm256_loadu_ps(from.add(8).cast())]
            }
            ElementKind::F16 => [
                _mm256_cvtph_ps(_mm_loadu_si128(from.cast())),
                _mm256_cvtph_ps(_mm_loadu_si128(from.add(8).cast())),
            ],
            // Each half is loaded by its own instruction. The compiler may otherwise keep the words for
            // the second step, and then have too few registers for the sums.
            ElementKind::Bf16Pair => {
                let half = |from: *const E| {
                    let half: __m256;
                    match step {
                        0 => asm!(
                            "vpand {}, {}, [{}]",
                            lateout(ymm_reg) half,
                            in(ymm_reg) _mm256_set1_epi32(-0x10000),
                            in(reg) from,
                            options(readonly, nostack, preserves_flags)
                        ),
                        _ => asm!(
                            "vmovdqu {0}, [{1}]",
                            "vpslld {0}, {0}, 16",
                            out(ymm_reg) half,
                            in(reg) from,
                            options(readonly, nostack, preserves_flags)
                        ),
                    }
                    half
                };
                [half(from), half(from.add(8))]
            }
            ElementKind::Bf16 => {
                let (zero, words) = (_mm256_setzero_si256(), _mm256_loadu_si256(from.cast()));
                [
                    _mm256_castsi256_ps(_mm256_unpacklo_epi16(zero, words)),
                    _mm256_castsi256_ps(_mm256_unpackhi_epi16(zero, words)),
                ]
            }
        }
    }
}

/// Converts between the order of the outputs and the order that `column` returns. It is its own
/// inverse.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn reorder<E: Element>([low, high]: [__m256; 2]) -> [__m256; 2] {
    if E::KIND != ElementKind::Bf16 {
        return [low, high];
    }
    [_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high)]
}

/// Computes a tile of `M` rows by `P` panels that are `gap` apart, with all its sums in registers.
///
/// # Safety
/// Those rows and panels must lie within the product's slices.
#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
#[expect(clippy::needless_range_loop, reason = "the indices also address raw operands")]
unsafe fn tile<E: Element, const M: usize, const P: usize>(
    p: &mut Product<E>,
    row: usize,
    panel: usize,
    gap: usize,
) {
    // SAFETY: every offset is inside the rows and panels that the caller guarantees. The prefetch
    // may point past them, but a prefetch never faults.
    unsafe {
        let (a_stride, b_stride, c_stride) = (p.a_stride, p.b_stride, p.c_stride);
        let a = p.a.as_ptr().add(row * a_stride);
        let b = p.b.as_ptr().add(panel * b_stride);
        let ((c, start), first) = (p.c.addresses(), row * c_stride + panel * PANEL);
        let c = c.add(first);
        let mut sums = [[[_mm256_setzero_ps(); 2]; P]; M];
        if let Some(start) = start.map(|it| it.add(first)) {
            for m in 0..M {
                for n in 0..P {
                    sums[m][n] =
                        reorder::<E>(column::<f32>(start.add(m * c_stride + n * gap * PANEL), 0));
                }
            }
        }
        for k in 0..p.depth {
            for n in 0..P {
                let at = b.add(n * gap * b_stride + k * PANEL);
                if M == TILE {
                    _mm_prefetch::<_MM_HINT_T0>(at.cast::<i8>().wrapping_add(1024));
                }
                for step in 0..E::STEPS {
                    let [low, high] = column(at, step);
                    for m in 0..M {
                        let x = _mm256_set1_ps(*a.add(m * a_stride + k * E::STEPS + step));
                        sums[m][n][0] = _mm256_fmadd_ps(x, low, sums[m][n][0]);
                        sums[m][n][1] = _mm256_fmadd_ps(x, high, sums[m][n][1]);
                    }
                }
            }
        }
        for m in 0..M {
            for n in 0..P {
                let ([low, high], to) =
                    (reorder::<E>(sums[m][n]), c.add(m * c_stride + n * gap * PANEL));
                _mm256_storeu_ps(to, low);
                _mm256_storeu_ps(to.add(8), high);
            }
        }
    }
}

/// # Safety
/// The product's rows, panels and depth must lie within its slices.
#[target_feature(enable = "avx2,fma,f16c")]
pub unsafe fn product<E: Element>(mut p: Product<E>) {
    // SAFETY: the caller guarantees the slice lengths, and each tile function is paired with the
    // number of panels that it computes.
    unsafe {
        p.for_each_tile(|rows| match rows {
            // With few rows, a tile takes several panels, so that there are enough independent sums
            // to keep the processor busy.
            1 => [(tile::<E, 1, 4>, 4), (tile::<E, 1, 1>, 1)],
            2 => [(tile::<E, 2, 2>, 2), (tile::<E, 2, 1>, 1)],
            3 => [(tile::<E, 3, 1>, 1); 2],
            4 => [(tile::<E, 4, 1>, 1); 2],
            5 => [(tile::<E, 5, 1>, 1); 2],
            _ => [(tile::<E, TILE, 1>, 1); 2],
        });
    }
}

/// Transposes 16 rows of 16-bit or 32-bit elements into a panel. Returns how many columns it did;
/// the caller must transpose the rest.
#[target_feature(enable = "avx2,fma,f16c")]
pub fn transpose<T: bytemuck::Pod>(rows: &[T], panel: &mut [T]) -> usize {
    // The panel is transposed in square blocks. One row of a block, `side` elements, fills half a
    // register.
    let (cols, side) = (rows.len() / PANEL, 16 / size_of::<T>());
    for (group, out) in panel.chunks_exact_mut(side * PANEL).enumerate() {
        let part = |row: usize| -> __m128i {
            bytemuck::pod_read_unaligned(bytemuck::cast_slice(
                &rows[row * cols + group * side..][..side],
            ))
        };
        for first in (0..PANEL).step_by(2 * side) {
            let mut lines = [_mm256_setzero_si256(); 8];
            for (row, line) in lines[..side].iter_mut().enumerate() {
                *line = _mm256_set_m128i(part(first + side + row), part(first + row));
            }
            // Interleaving the rows log2(`side`) times transposes the block.
            for _ in 0..side.ilog2() {
                let before = lines;
                for i in 0..side / 2 {
                    let (a, b) = (before[i], before[i + side / 2]);
                    (lines[2 * i], lines[2 * i + 1]) = match size_of::<T>() {
                        2 => (_mm256_unpacklo_epi16(a, b), _mm256_unpackhi_epi16(a, b)),
                        _ => (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b)),
                    };
                }
            }
            for (col, line) in lines[..side].iter().enumerate() {
                let line: [u8; 32] = bytemuck::cast(*line);
                bytemuck::cast_slice_mut(&mut out[col * PANEL + first..][..2 * side])
                    .copy_from_slice(&line);
            }
        }
    }
    cols / side * side
}

/// The AVX2 version of `StripUpdate::run`. It uses intrinsics because the compiler does not
/// otherwise keep the sums in registers.
#[target_feature(enable = "avx2,fma,f16c")]
pub fn delta(update: &StripUpdate, strip: &mut [Strip]) -> [Strip; 2] {
    type Vectors = [__m256; STRIP / 8];
    let (decay, change) =
        (_mm256_set1_ps(update.decay), bytemuck::cast::<_, Vectors>(update.change));
    let [mut read, mut recalled]: [Vectors; 2] = bytemuck::Zeroable::zeroed();
    let factors = update.key.iter().zip(update.query).zip(update.next_key);
    for (row, ((&key, &query), &next_key)) in strip.iter_mut().zip(factors) {
        let (key, query, next_key) =
            (_mm256_set1_ps(key), _mm256_set1_ps(query), _mm256_set1_ps(next_key));
        for (at, eight) in row.as_chunks_mut::<8>().0.iter_mut().enumerate() {
            let cells =
                _mm256_fmadd_ps(key, change[at], _mm256_mul_ps(bytemuck::cast(*eight), decay));
            read[at] = _mm256_fmadd_ps(cells, query, read[at]);
            recalled[at] = _mm256_fmadd_ps(cells, next_key, recalled[at]);
            *eight = bytemuck::cast(cells);
        }
    }
    bytemuck::cast([read, recalled])
}
