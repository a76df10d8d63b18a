//! Bounds the part of a cause's fitted size that more requests do not average out.
//!
//! All requests have nearly the same first keys and values, and so the same errors in those. That
//! scales a head for every token, which looks much like a factor on its partial.

use tpgate_evidence::statistic::Threshold;

use super::lean::{PHASES, Seen};
use crate::sample::dot;

/// For each of [`PHASES`], the most that the shared rounding can make of each candidate's size.
pub fn bounds(requests: &[Vec<Seen>], threshold: Threshold) -> [Vec<f32>; 3] {
    let first = requests.iter().flatten().next();
    let (candidates, runs) = first.map_or((0, 0), |it| (it.directions.len(), it.shared.len()));
    PHASES.map(|phases| {
        let bound = |index: usize| {
            let of_requests = |run: Option<usize>| {
                requests.iter().map(move |tokens| {
                    let own = tokens.iter().filter(|it| phases.contains(&it.phase));
                    let other = |it: &Seen| {
                        dot(
                            &it.directions[index],
                            run.map_or(&it.directions[index], |run| &it.shared[run]),
                        )
                    };
                    own.map(other).sum::<f64>()
                })
            };
            // The square of each run's fit, and the part of that which differs between requests.
            let (mut whole, mut apart) = (0.0, 0.0);
            for run in 0..runs {
                let products = Vec::from_iter(of_requests(Some(run)));
                whole += products.iter().sum::<f64>().powi(2);
                apart += products.iter().map(|it| it * it).sum::<f64>();
            }
            // Few runs may have made the first too small, but the second has many more terms.
            let [estimated, known] =
                [threshold.estimated_with(runs as f32), threshold.0].map(f64::from);
            let square = (estimated.powi(2) * whole - known.powi(2) * apart).max(0.0) / runs as f64;
            (square.sqrt() / of_requests(None).sum::<f64>().max(f64::MIN_POSITIVE)) as f32
        };
        (0..candidates).map(bound).collect()
    })
}

#[cfg(test)]
mod tests {
    use tpgate_evidence::measurement::Phase;
    use tpgate_numerics::seeded::SplitMix64;

    use super::*;

    /// Each run moves the first direction by 1% in all requests, and the second by 1% in each.
    #[test]
    fn rounding_that_all_requests_share_is_bounded_and_their_own_is_left_to_the_scatter() {
        let random = &mut SplitMix64(1);
        let request = |_| {
            let run = |run: i32| vec![0.02 * (1 - run % 2 * 2) as f32, 0.01 * random.centred()];
            let (shared, directions) =
                ((0..400).map(run).collect(), vec![vec![2.0, 0.0], vec![0.0, 1.0]]);
            vec![Seen { error: Vec::new(), directions, shared, phase: Phase::Decode }]
        };
        let [both, prefill, decode] = bounds(&Vec::from_iter((0..25).map(request)), Threshold(6.0));
        assert!((both[0] - 0.0602).abs() < 2e-4 && both[1] < 0.005, "{both:?}");
        assert_eq!((prefill, decode), (vec![0.0; 2], both));
    }
}
