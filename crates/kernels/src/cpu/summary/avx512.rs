//! Summaries in AVX-512. A group of columns takes one register.

use std::arch::x86_64::*;

use tpgate_numerics::{SKETCH, SketchKey, Summary, Values, weight::KEY_FACTORS};

use super::keys::KeySchedule;

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
pub fn of_rows(values: &Values, cols: usize, key: SketchKey) -> Vec<Summary> {
    let mut summaries = Vec::with_capacity(values.len() / cols);
    match values {
        Values::Real(all) => {
            for (index, row) in all.chunks_exact(cols).enumerate() {
                summaries.push(of_row(row, key.skip(index), |group, keys| real_group(group, keys)));
            }
        }
        Values::Fixed(all) => {
            for (index, row) in all.chunks_exact(cols).enumerate() {
                let summary = of_row(row, key.skip(index), |group, keys| fixed_group(group, keys));
                summaries.push(summary);
            }
        }
    }
    summaries
}

/// Returns a group's values, and lanes that add up to its part of the digest.
#[inline]
#[target_feature(enable = "avx512f")]
fn real_group(group: &[f32; SKETCH], keys: __m512i) -> (__m512, __m512i) {
    let values: __m512 = bytemuck::cast(*group);
    let bits = _mm512_castps_si512(_mm512_add_ps(values, _mm512_setzero_ps()));
    let odd = _mm512_mul_epu32(_mm512_srli_epi64::<32>(bits), _mm512_srli_epi64::<32>(keys));
    (values, _mm512_add_epi64(_mm512_mul_epu32(bits, keys), odd))
}

/// Like [`real_group`], for values in fixed point.
#[inline]
#[target_feature(enable = "avx512f,avx512dq")]
fn fixed_group(group: &[i64; SKETCH], keys: __m512i) -> (__m512, __m512i) {
    let ([low, high], keys): ([__m512i; 2], [__m256i; 2]) =
        (bytemuck::cast(*group), bytemuck::cast(keys));
    let step = _mm512_set1_pd(1.0 / tpgate_numerics::FIXED_ONE);
    let real = |half| _mm512_cvtpd_ps(_mm512_mul_pd(_mm512_cvtepi64_pd(half), step));
    let terms = |half, keys| _mm512_mullo_epi64(half, _mm512_cvtepu32_epi64(keys));
    let digest = _mm512_add_epi64(terms(low, keys[0]), terms(high, keys[1]));
    (bytemuck::cast([real(low), real(high)]), digest)
}

#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
fn of_row<T: Copy + Default>(
    row: &[T],
    key: SketchKey,
    load: impl Fn(&[T; SKETCH], __m512i) -> (__m512, __m512i),
) -> Summary {
    let all = |word: u32| _mm512_set1_epi32(word as i32);
    let schedule = KeySchedule::of(key);
    let mut spread: __m512i = bytemuck::cast(schedule.first_spread);
    let mut by_rotation = [_mm512_setzero_ps(); SKETCH];
    let (mut squares, mut digest) = ([_mm512_setzero_pd(); 2], _mm512_setzero_si512());
    // The last group is padded with zeros, which change no sum.
    let ((whole, rest), mut last) = (row.as_chunks::<SKETCH>(), [T::default(); SKETCH]);
    last[..rest.len()].copy_from_slice(rest);
    for index in 0..row.len().div_ceil(SKETCH) {
        let mixed = _mm512_xor_si512(spread, _mm512_srli_epi32::<15>(spread));
        let mixed = _mm512_mullo_epi32(mixed, all(KEY_FACTORS[1]));
        let keys = _mm512_or_si512(_mm512_xor_si512(mixed, _mm512_srli_epi32::<13>(mixed)), all(1));
        spread = _mm512_add_epi32(spread, all(KeySchedule::STEP));

        let (values, terms) = load(whole.get(index).unwrap_or(&last), keys);
        digest = _mm512_add_epi64(digest, terms);
        let weights = _mm512_and_si512(keys, all(schedule.weight_bits));
        let weights = _mm512_or_si512(weights, all(1f32.to_bits()));
        let rotation = schedule.rotation(_mm512_cvtsi512_si32(keys));
        let sums = &mut by_rotation[rotation];
        *sums = _mm512_add_ps(*sums, _mm512_mul_ps(values, _mm512_castsi512_ps(weights)));
        // The square of an f32 is exact in f64, so fusing the addition changes nothing.
        for (sum, half) in squares.iter_mut().zip(bytemuck::cast::<_, [__m256; 2]>(values)) {
            let wide = _mm512_cvtps_pd(half);
            *sum = _mm512_fmadd_pd(wide, wide, *sum);
        }
    }

    let mut sketch = by_rotation[0];
    if schedule.rotations > 1 {
        let lanes: __m512i = bytemuck::cast(std::array::from_fn::<u32, SKETCH, _>(|it| it as u32));
        for (rotation, &sums) in by_rotation.iter().enumerate().skip(1) {
            let from = _mm512_sub_epi32(lanes, all(rotation as u32));
            sketch = _mm512_add_ps(sketch, _mm512_permutexvar_ps(from, sums));
        }
        sketch = _mm512_mul_ps(sketch, _mm512_set1_ps(8.0 / 9.0));
    }
    Summary {
        sketch: bytemuck::cast(sketch),
        norm: bytemuck::cast::<_, [f64; SKETCH]>(squares).iter().sum::<f64>().sqrt(),
        digest: _mm512_reduce_add_epi64(digest) as u64,
    }
}
