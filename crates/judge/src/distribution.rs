//! Tests whether sampled tokens have the distribution that their settings give.
//!
//! A right sampler puts each token at a uniform place between the least likely token and the
//! likeliest. Each alternative here says that the places crowd towards one end, and a token's
//! evidence is the logarithm of how much likelier that alternative makes it. For a right sampler,
//! the evidence from any one token on ever reaches `ln(1 / p)` with a chance of at most `p`, however
//! long it is watched (Ville's inequality). Every token is tried as a start, so a fault that begins
//! late is not diluted by the tokens before it.

use std::collections::HashSet;

use tpgate_evidence::audit::MeasuredChoice;
use tpgate_numerics::standing::Place;

/// The most that the chance of a false alarm is, for a whole run.
pub const FALSE_ALARM: f64 = 1e-6;
/// Under an alternative, a place is below `x` with the chance `x` to this power. A power under 1
/// favours unlikely tokens, as a temperature that is too high does.
const POWERS: [f64; 8] = [0.2, 0.45, 0.7, 0.85, 1.2, 1.5, 2.5, 5.0];

/// Once this many seeds have been seen, the test starts afresh, so that its memory stays flat.
const MAX_SEEDS: usize = 1 << 16;

/// Consecutive sampled tokens that a right sampler would not have drawn.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Skew {
    /// The position of the first of them in this request.
    pub position: usize,
    pub tokens: usize,
    /// How many requests they are from, of which this is the last.
    pub requests: usize,
    pub favours_unlikely: bool,
}

fn evidence(place: Place, power: f64) -> f64 {
    let end = place.below + place.own;
    // This is `1 - (below / end)^power`, in a form that stays exact if the two are close.
    let share = -(-power * (place.own / place.below).ln_1p()).exp_m1();
    power * end.ln() + (share / place.own).ln()
}

/// The latest tokens, from the start that gives the most evidence for one alternative.
#[derive(Clone, Copy, Default)]
struct Window {
    evidence: f64,
    tokens: usize,
    requests: usize,
}

#[derive(Default)]
struct Scan([Window; POWERS.len()]);

impl Scan {
    /// Goes on through one request's tokens, and starts afresh after finding a skew.
    fn add(&mut self, places: &[(usize, Place)], threshold: f64) -> Option<Skew> {
        for (index, &(_, place)) in places.iter().enumerate() {
            for (window, power) in self.0.iter_mut().zip(POWERS) {
                if window.evidence <= 0.0 {
                    *window = Window::default();
                }
                window.requests += usize::from(index == 0 || window.tokens == 0);
                window.tokens += 1;
                window.evidence += evidence(place, power);
                if window.evidence >= threshold || window.evidence.is_nan() {
                    let Window { tokens, requests, .. } = *window;
                    let position = places[(index + 1).saturating_sub(tokens)].0;
                    *self = Self::default();
                    let favours_unlikely = power < 1.0;
                    return Some(Skew { position, tokens, requests, favours_unlikely });
                }
            }
        }
        None
    }
}

/// Each request's places with their positions, and the seed of its random numbers.
type Sampled = (Vec<(usize, Place)>, Option<u64>);

/// The test over consecutive requests, which goes on from one recording to the next.
#[derive(Default)]
pub struct Skews {
    run: Scan,
    /// The seeds that the latest requests have had.
    seeds: HashSet<u64>,
}

impl Skews {
    fn scan(&mut self, requests: &[Sampled], weight: usize) -> Vec<Option<Skew>> {
        // Each token is a start within its request, and again within the run.
        let starts = 2 * requests.iter().map(|it| it.0.len()).sum::<usize>() * POWERS.len();
        let threshold = (starts as f64 * weight as f64 / FALSE_ALARM).ln();
        if self.seeds.len() > MAX_SEEDS {
            *self = Self::default();
        }
        let of_request = |(places, seed): &Sampled| {
            Scan::default().add(places, threshold).or_else(|| {
                // Requests with one seed draw the same numbers, so together they are one sample.
                let is_new = !places.is_empty() && seed.is_none_or(|seed| self.seeds.insert(seed));
                is_new.then(|| self.run.add(places, threshold)).flatten()
            })
        };
        requests.iter().map(of_request).collect()
    }

    /// Returns the skew that ends in each request, if one does. Each comes with its seed, and with its
    /// choices only if it has no fault, since the logits after one are not the reference's. These
    /// requests get one part in `weight` of the chance of a false alarm.
    pub fn find<'a>(
        &mut self,
        requests: impl Iterator<Item = (&'a [MeasuredChoice], Option<u64>)>,
        weight: usize,
    ) -> Vec<Option<Skew>> {
        let sampled = |(choices, seed): (&[MeasuredChoice], _)| {
            let mut places =
                Vec::from_iter(choices.iter().filter_map(|it| Some((it.position, it.place?))));
            places.sort_by_key(|(position, _)| *position);
            (places, seed)
        };
        self.scan(&Vec::from_iter(requests.map(sampled)), weight)
    }
}

#[cfg(test)]
mod tests {
    use tpgate_base::ids::TokenId;
    use tpgate_numerics::{Sampling, sampling::pick, seeded::SplitMix64, standing::Logits};

    use super::*;

    /// A request that asks for a temperature of 1, from a sampler that uses `temperature`.
    fn request(random: &mut SplitMix64, tokens: usize, temperature: f32) -> Sampled {
        let asked = Sampling { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0 };
        let mut place = |position| {
            let logits: Vec<f32> = (0..24).map(|_| 2.0 * random.centred()).collect();
            let token = pick(&logits, Some(&Sampling { temperature, ..asked }), random.unit());
            (position, asked.place(&Logits::exact(&logits), token, false).unwrap())
        };
        ((0..tokens).map(&mut place).collect(), None)
    }

    fn first_skew(requests: &[Sampled]) -> Option<(usize, Skew)> {
        Skews::default()
            .scan(requests, 1)
            .into_iter()
            .enumerate()
            .find_map(|(at, skew)| Some((at, skew?)))
    }

    #[test]
    fn the_evidence_of_a_right_sampler_has_a_mean_ratio_of_one() {
        let asked = Sampling { temperature: 0.7, top_k: 0, top_p: 1.0, min_p: 0.0 };
        let logits = [3.0, -20.0, 1.0, 1.0, 0.5];
        let place = |id| asked.place(&Logits::exact(&logits), TokenId(id), false).unwrap();
        for power in POWERS {
            let mean: f64 = (0..5).map(place).map(|it| it.own * evidence(it, power).exp()).sum();
            assert!((mean - 1.0).abs() < 1e-9, "{power}: {mean}");
        }
    }

    #[test]
    fn a_right_sampler_passes_and_a_wrong_one_is_found_where_it_starts() {
        let random = &mut SplitMix64(1);
        let right = Vec::from_iter((0..2000).map(|_| request(random, 10, 1.0)));
        assert_eq!(first_skew(&right), None);
        for (temperature, favours_unlikely) in [(2.0, true), (0.5, false)] {
            let wrong = (0..100).map(|_| request(random, 10, temperature));
            let (at, skew) = first_skew(&[right.clone(), wrong.collect()].concat()).unwrap();
            assert_eq!(skew.favours_unlikely, favours_unlikely);
            assert!((1980..2020).contains(&(at + 1 - skew.requests)), "{at} {skew:?}");
        }
    }

    #[test]
    fn one_request_can_show_a_skew_and_repeats_of_one_seed_cannot() {
        let random = &mut SplitMix64(2);
        let (at, skew) = first_skew(&[request(random, 9, 1.0), request(random, 300, 3.0)]).unwrap();
        assert_eq!((at, skew.requests), (1, 1));
        let unlucky = vec![(0, Place { below: 0.0, own: 0.01 })];
        assert!(first_skew(&vec![(unlucky.clone(), None); 100]).is_some());
        assert_eq!(first_skew(&vec![(unlucky, Some(7)); 100]), None);
    }
}
