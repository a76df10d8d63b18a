use super::{
    cpu::{Cores, Cpu, Path},
    *,
};
use crate::precision::Precision;

fn cpu(path: Path, threads: usize, precision: Precision, exact: bool) -> Box<dyn Kernels> {
    Box::new(Cpu {
        cores: Cores::new(path, threads).unwrap(),
        numerics: Numerics { precision, exact },
    })
}

fn every_mode() -> impl Iterator<Item = (Precision, bool)> {
    [Precision::Fp32, Precision::Fp16, Precision::Bf16]
        .into_iter()
        .flat_map(|p| [(p, false), (p, true)])
}

#[test]
fn every_cpu_kernel_matches_its_plain_twin() {
    for (precision, exact) in every_mode() {
        for row in twins::compare(&*cpu(Path::detect(), 1, precision, exact)).unwrap() {
            assert!(row.passed(), "{} in {precision}: {} > {}", row.kernel, row.error, row.bound);
        }
    }
}

#[test]
fn neither_the_vector_path_nor_threads_change_a_bit() {
    for (precision, exact) in every_mode() {
        let run = |path, threads| twins::exercise(&*cpu(path, threads, precision, exact)).unwrap();
        let portable = run(Path::PORTABLE, 1);
        for path in Path::available() {
            assert!(run(path, 3) == portable, "{path:?}, {precision}, exact {exact}");
        }
    }
}

#[test]
fn a_nan_does_not_reach_earlier_tokens() {
    let k = cpu(Path::detect(), 1, Precision::Bf16, false);
    let x = k.tensor(3, 4, [[1.0; 4], [2.0; 4], [f32::NAN; 4]].concat()).unwrap();
    let mut cache = k.new_cache(1, 4);
    k.store(&mut cache, 0, &x, &x).unwrap();
    let out = k.read(&k.attend(&x, &cache, 0, &[0]).unwrap()).unwrap();
    assert!(out[..8].iter().all(|v| v.is_finite()) && out[8..].iter().all(|v| v.is_nan()));
}

#[test]
fn fixed_point_overflow_is_an_error() {
    let k = cpu(Path::detect(), 1, Precision::Fp32, true);
    let w = k.load(Weight::from_f32(1, 1, Precision::Fp32, &[1.0])).unwrap();
    let partial = |value| k.partial(&k.tensor(1, 1, vec![value]).unwrap(), &w, None, 1);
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
            counts[sampling::pick(&logits, Some(&sampling), (draw as f32 + 0.5) / 80.0).index()] +=
                1;
        }
        counts
    };
    assert_eq!(counts(0, 1.0, 0.0), [4, 40, 12, 24]);
    for filtered in [counts(2, 1.0, 0.0), counts(0, 0.7, 0.0), counts(0, 1.0, 0.4)] {
        assert_eq!(filtered, [0, 50, 0, 30]);
    }
}
