//! Tests of the CPU kernels and the sampler.

use tpgate_numerics::{precision::Precision, sampling::pick, seeded::SplitMix64};

use super::{
    against_plain::Harness,
    cpu::{Cores, Cpu, Path},
    *,
};
use crate::{AttentionInputs, Operands};

const PRECISIONS: [Precision; 3] = [Precision::Fp32, Precision::Fp16, Precision::Bf16];

fn cpu(path: Path, threads: usize, precision: Precision, exact: bool) -> Box<dyn Kernels> {
    let cores = Cores::new(path, threads).unwrap();
    Box::new(Cpu { cores, numerics: Numerics { precision, exact } })
}

fn every_mode() -> impl Iterator<Item = (Precision, bool)> {
    PRECISIONS.into_iter().flat_map(|p| [(p, false), (p, true)])
}

#[test]
fn every_cpu_kernel_matches_its_plain_kernel() {
    for (precision, exact) in every_mode() {
        for row in against_plain::compare(&*cpu(Path::detect(), 1, precision, exact)).unwrap() {
            assert!(row.passed(), "{} in {precision}: {} > {}", row.kernel, row.error, row.bound);
        }
    }
}

#[test]
fn results_are_bit_identical_for_every_instruction_set_and_thread_count() {
    for (precision, exact) in every_mode() {
        let run = |path, threads| {
            against_plain::run_every_kernel(&*cpu(path, threads, precision, exact)).unwrap()
        };
        let portable = run(Path::PORTABLE, 1);
        for path in Path::available() {
            assert!(run(path, 3) == portable, "{path:?}, {precision}, exact {exact}");
        }
    }
}

#[test]
fn a_lazily_loaded_matrix_gives_the_same_bits_as_a_loaded_one() {
    // These shapes cover several groups of panels, an incomplete last panel, and both even and odd
    // numbers of columns.
    for (tokens, rows, cols) in [(1, 300, 1030), (7, 301, 1031), (100, 150, 1024)] {
        for precision in PRECISIONS {
            let k = cpu(Path::PORTABLE, 1, precision, false);
            let mut inputs = Harness::new(&*k, 3);
            let [weights, x] = [rows, tokens].map(|count| inputs.values(count * cols, 1.0));
            let unread = || {
                let weights = weights.clone();
                LazyWeight::new(rows, cols, move |part| {
                    let values = &weights[part.start * cols..part.end * cols];
                    Ok(Weight::from_f32(part.len(), cols, precision, values))
                })
            };
            let product = |k: &dyn Kernels, w: Result<Matrix>| {
                let x = k.tensor(tokens, cols, x.clone()).unwrap();
                k.read(&k.logits(&x, &w.unwrap()).unwrap()).unwrap()
            };
            let loaded = product(&*k, k.load(unread().read(0..rows).unwrap()));
            for (path, threads) in Path::available().into_iter().zip([2, 1].into_iter().cycle()) {
                let k = cpu(path, threads, precision, false);
                assert!(product(&*k, k.load_lazily(unread())) == loaded, "{path:?}, {precision}");
            }
        }
    }
}

#[test]
fn a_product_from_a_nearby_one_has_the_change_to_a_hundredth_and_the_same_bits_everywhere() {
    for (tokens, rows, cols) in [(1, 48, 30), (103, 320, 1030), (7, 301, 1030), (9, 32, 31)] {
        let changes = |path, threads| {
            let k = cpu(path, threads, Precision::Fp32, false);
            let mut inputs = Harness::new(&*k, 3);
            let [weights, near, step, bias] =
                [rows * cols, tokens * cols, tokens * cols, rows].map(|it| inputs.values(it, 1.0));
            let w = &k.load(Weight::from_f32(rows, cols, Precision::Bf16, &weights)).unwrap();
            let x = near.iter().zip(step).map(|(it, step)| it + 0.01 * step).collect();
            let [x, near] = &[x, near].map(|it| k.tensor(tokens, cols, it).unwrap());
            let bias = k.tensor(rows, 1, bias).unwrap();
            let known = k.linear(near, w, Some(&bias)).unwrap();
            let fast = k.product_near(Operands { x, w, bias: Some(&bias) }, [near, &known]);
            [fast, k.linear(x, w, Some(&bias))].map(|it| {
                k.read(&k.add(&it.unwrap(), &k.scale(&known, -1.0).unwrap()).unwrap()).unwrap()
            })
        };
        let [fast, direct] = changes(Path::PORTABLE, 1);
        let error: f32 = fast.iter().zip(&direct).map(|(a, b)| (a - b).powi(2)).sum();
        assert!(error < 1e-4 * direct.iter().map(|it| it * it).sum::<f32>());
        for (path, threads) in Path::available().into_iter().flat_map(|it| [(it, 1), (it, 3)]) {
            assert!(changes(path, threads)[0] == fast, "{path:?} on {threads} threads");
        }
    }
}

#[test]
fn a_read_error_in_a_lazily_loaded_matrix_fails_the_product() {
    let k = cpu(Path::detect(), 1, Precision::Fp32, false);
    let unread = LazyWeight::new(500, 1024, |part| {
        anyhow::ensure!(part.end < 400, "truncated");
        Ok(Weight::zeros(part.len(), 1024, Precision::Fp32))
    });
    let product = k.logits(&k.zeros(1, 1024).unwrap(), &k.load_lazily(unread).unwrap());
    assert_eq!(product.err().unwrap().to_string(), "truncated");
}

#[test]
fn bf16_attention_matches_plain_with_odd_head_sizes_and_unrounded_queries() {
    let numerics = Numerics { precision: Precision::Bf16, exact: false };
    for dim in [5, 6] {
        let attend = |k: &dyn Kernels| {
            let mut random = SplitMix64(5);
            let query: Vec<f32> = (0..20 * dim).map(|_| random.centred() * 4.0).collect();
            let mut keys = query.clone();
            numerics.precision.round_all(&mut keys);
            let (keys, mut cache) =
                (k.tensor(20, dim, keys).unwrap(), k.new_cache(1, dim, usize::MAX));
            k.store(&mut cache, 0, &keys, &keys).unwrap();
            let q = k.tensor(20, dim, query).unwrap();
            k.read(&k.attend(AttentionInputs::plain(&q, &cache, 0, &[0])).unwrap()).unwrap()
        };
        let ours = attend(&*cpu(Path::detect(), 1, numerics.precision, false));
        assert_eq!(ours, attend(&plain::Plain(numerics)), "{dim} dimensions");
    }
}

#[test]
fn a_nan_does_not_reach_earlier_tokens() {
    let k = cpu(Path::detect(), 1, Precision::Bf16, false);
    let x = k.tensor(3, 4, [[1.0; 4], [2.0; 4], [f32::NAN; 4]].concat()).unwrap();
    let mut cache = k.new_cache(1, 4, usize::MAX);
    k.store(&mut cache, 0, &x, &x).unwrap();
    let out = k.read(&k.attend(AttentionInputs::plain(&x, &cache, 0, &[0])).unwrap()).unwrap();
    assert!(out[..8].iter().all(|v| v.is_finite()) && out[8..].iter().all(|v| v.is_nan()));
}

#[test]
fn fixed_point_overflow_is_an_error() {
    let k = cpu(Path::detect(), 1, Precision::Fp32, true);
    let w = k.load(Weight::from_f32(1, 1, Precision::Fp32, &[1.0])).unwrap();
    let x = |value| k.tensor(1, 1, vec![value]).unwrap();
    let partial = |value| k.partial(Operands { x: &x(value), w: &w, bias: None }, 1);
    assert_eq!(k.read(&partial(-1_000_000.5).unwrap()).unwrap(), [-1_000_000.5]);
    assert!(partial(2e6).is_err() && partial(f32::NAN).is_err());
}

#[test]
fn the_sampler_draws_in_proportion_from_what_the_filters_leave() {
    let logits = [0.05f32, 0.5, 0.15, 0.3].map(f32::ln);
    let counts = |top_k, top_p, min_p| {
        let sampling = Sampling { temperature: 1.0, top_k, top_p, min_p };
        let mut counts = [0; 4];
        for draw in 0..80 {
            counts[pick(&logits, Some(&sampling), (draw as f32 + 0.5) / 80.0).index()] += 1;
        }
        counts
    };
    assert_eq!(counts(0, 1.0, 0.0), [4, 40, 12, 24]);
    for filtered in [counts(2, 1.0, 0.0), counts(0, 0.7, 0.0), counts(0, 1.0, 0.4)] {
        assert_eq!(filtered, [0, 50, 0, 30]);
    }
}

#[test]
fn every_instruction_set_summarises_rows_of_any_width_with_the_same_bits() {
    let mut random = SplitMix64(8);
    for cols in (1..50).chain([577]) {
        let mut real: Vec<f32> = (0..3 * cols).map(|_| random.centred() * 1e3).collect();
        (real[0], real[cols]) = (-0.0, 1e-42);
        let fixed = real.iter().map(|&value| (f64::from(value) * 1.7e12) as i64).collect();
        for values in [Values::Real(real), Values::Fixed(fixed)] {
            for key in [SketchKey::Fixed, SketchKey::Keyed(u32::MAX - 1)] {
                let expected = Summary::of_rows(&values, cols, key);
                for path in Path::available() {
                    let k = cpu(path, 1, Precision::Fp32, false);
                    let got =
                        k.summarize(&k.upload(3, cols, values.clone()).unwrap(), key).unwrap();
                    let bytes = bytemuck::cast_slice::<Summary, u8>;
                    assert!(bytes(&got) == bytes(&expected), "{path:?}, {cols} columns, {key:?}");
                }
            }
        }
    }
}

#[test]
fn an_output_of_many_blocks_has_the_bits_of_its_rows_computed_one_at_a_time() {
    let (rows, cols, outputs, mut random) = (101, 1030, 211, SplitMix64(5));
    let mut values = |count: usize| Vec::from_iter((0..count).map(|_| random.centred()));
    let (x, weights, bias) = (values(rows * cols), values(outputs * cols), values(outputs));
    for exact in [false, true] {
        let run = |threads, x: &[f32]| {
            let k = cpu(Path::detect(), threads, Precision::Bf16, exact);
            let w = k.load(Weight::from_f32(outputs, cols, Precision::Bf16, &weights)).unwrap();
            let x = k.tensor(x.len() / cols, cols, x.to_vec()).unwrap();
            let bias = k.tensor(1, outputs, bias.clone()).unwrap();
            let linear = k.linear(&x, &w, Some(&bias)).unwrap();
            let partial = k.partial(Operands { x: &x, w: &w, bias: Some(&bias) }, 64).unwrap();
            let gated = k.gate(&x, &x, crate::Activation::Silu).unwrap();
            [k.add(&linear, &partial).unwrap(), partial, gated].map(|it| k.read(&it).unwrap())
        };
        let one_at_a_time = Vec::from_iter(x.chunks(cols).map(|row| run(1, row)));
        for (index, whole) in run(3, &x).into_iter().enumerate() {
            assert!(whole.iter().eq(one_at_a_time.iter().flat_map(|row| &row[index])));
        }
    }
}
