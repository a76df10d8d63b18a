//! Summaries of f32 rows in AVX2. A group of columns takes two registers.

use std::arch::x86_64::*;

use tpgate_numerics::{SKETCH, SketchKey, Summary, weight::KEY_FACTORS};

use super::keys::KeySchedule;

#[target_feature(enable = "avx2,fma")]
pub fn of_rows(values: &[f32], cols: usize, key: SketchKey) -> Vec<Summary> {
    let rows = values.chunks_exact(cols).enumerate();
    rows.map(|(index, row)| of_row(row, KeySchedule::of(key.skip(index)))).collect()
}

#[target_feature(enable = "avx2,fma")]
fn of_row(row: &[f32], schedule: KeySchedule) -> Summary {
    let all = |word: u32| _mm256_set1_epi32(word as i32);
    let mut spread: [__m256i; 2] = bytemuck::cast(schedule.first_spread);
    let mut by_rotation = [[_mm256_setzero_ps(); 2]; SKETCH];
    let (mut squares, mut digest) = ([[_mm256_setzero_pd(); 2]; 2], _mm256_setzero_si256());
    // The last group is padded with zeros, which change no sum.
    let ((whole, rest), mut last) = (row.as_chunks::<SKETCH>(), [0.0; SKETCH]);
    last[..rest.len()].copy_from_slice(rest);
    for index in 0..row.len().div_ceil(SKETCH) {
        let group: [__m256; 2] = bytemuck::cast(*whole.get(index).unwrap_or(&last));
        let mut rotation = 0;
        for (half, values) in group.into_iter().enumerate() {
            let mixed = _mm256_xor_si256(spread[half], _mm256_srli_epi32::<15>(spread[half]));
            let mixed = _mm256_mullo_epi32(mixed, all(KEY_FACTORS[1]));
            let keys = _mm256_xor_si256(mixed, _mm256_srli_epi32::<13>(mixed));
            let keys = _mm256_or_si256(keys, all(1));
            spread[half] = _mm256_add_epi32(spread[half], all(KeySchedule::STEP));
            if half == 0 {
                rotation = schedule.rotation(_mm256_cvtsi256_si32(keys));
            }

            let bits = _mm256_castps_si256(_mm256_add_ps(values, _mm256_setzero_ps()));
            let odd =
                _mm256_mul_epu32(_mm256_srli_epi64::<32>(bits), _mm256_srli_epi64::<32>(keys));
            digest = _mm256_add_epi64(digest, _mm256_add_epi64(_mm256_mul_epu32(bits, keys), odd));
            let weights = _mm256_and_si256(keys, all(schedule.weight_bits));
            let weights = _mm256_castsi256_ps(_mm256_or_si256(weights, all(1f32.to_bits())));
            let sums = &mut by_rotation[rotation][half];
            *sums = _mm256_add_ps(*sums, _mm256_mul_ps(values, weights));
            // The square of an f32 is exact in f64, so fusing the addition changes nothing.
            let quarters: [__m128; 2] = bytemuck::cast(values);
            for (sum, quarter) in squares[half].iter_mut().zip(quarters) {
                let wide = _mm256_cvtps_pd(quarter);
                *sum = _mm256_fmadd_pd(wide, wide, *sum);
            }
        }
    }

    let by_rotation: &[[f32; SKETCH]; SKETCH] = bytemuck::cast_ref(&by_rotation);
    Summary {
        sketch: if schedule.rotations > 1 {
            Summary::keyed_sketch(by_rotation)
        } else {
            by_rotation[0]
        },
        norm: bytemuck::cast::<_, [f64; SKETCH]>(squares).iter().sum::<f64>().sqrt(),
        digest: bytemuck::cast::<_, [u64; 4]>(digest).into_iter().fold(0, u64::wrapping_add),
    }
}
