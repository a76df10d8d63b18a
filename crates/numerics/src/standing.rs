//! Where a chosen token stands among the others, which shows whether a sampler may have drawn it.
//! It is found by counting, so that it does not depend on any sampler's own sort.

use tpgate_base::ids::TokenId;

use crate::sampling::{Sampling, largest, nth_largest};

/// The tolerance for sums of probabilities, which a sampler and this code add up in different orders.
const ROUNDING: f32 = 1e-4;
/// No token's probability is taken to be smaller than this, relative to the largest.
const LEAST_WEIGHT: f64 = 1e-30;

/// A row of logits, each of which is known to lie between `low` and `high`.
pub struct Logits<'a> {
    pub low: &'a [f32],
    pub value: &'a [f32],
    pub high: &'a [f32],
}

impl<'a> Logits<'a> {
    pub fn exact(value: &'a [f32]) -> Self {
        Self { low: value, value, high: value }
    }
}

/// How likely a token is compared with the others. All doubt about the logits is in its favour.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Standing {
    /// The number of tokens with a larger logit.
    pub above: usize,
    /// The total probability of those tokens, as a fraction of the probability that top-p is given.
    pub mass_above: f32,
    /// This token's probability divided by that of the likeliest token.
    pub relative: f32,
}

/// A token's part of the interval from 0 to 1, along which the allowed tokens lie with the least
/// likely first. A right sampler hits every point of that interval equally often.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Place {
    pub below: f64,
    pub own: f64,
}

impl Sampling {
    /// How far below the largest logit min-p keeps a token, as a negative number.
    fn min_p_gap(&self) -> f32 {
        self.temperature * self.min_p.ln()
    }

    /// vLLM applies min-p first, so that top-p divides less probability. transformers applies it last.
    pub fn standing(&self, logits: &Logits, token: TokenId, min_p_is_first: bool) -> Standing {
        let (own, top) = (logits.high[token.index()], largest(logits.high));
        let mut floor = nth_largest(logits.low, self.top_k);
        if min_p_is_first {
            floor = floor.max(largest(logits.low) + self.min_p_gap());
        }
        let (mut above, mut mass_above, mut rest) = (0, 0.0, 0.0);
        for (&low, &high) in logits.low.iter().zip(logits.high) {
            if low > own {
                (above, mass_above) = (above + 1, mass_above + self.weight(low, top));
            } else if high >= floor {
                rest += self.weight(high, top);
            }
        }
        Standing {
            above,
            mass_above: (mass_above / (mass_above + rest).max(f64::MIN_POSITIVE)) as f32,
            relative: self.weight(own, largest(logits.low).max(own)) as f32,
        }
    }

    /// The name of the filter that rules a token out, if one does. NaN passes none.
    pub fn rules_out(&self, standing: &Standing) -> Option<&'static str> {
        let passes = [
            ("top_k", self.top_k == 0 || standing.above < self.top_k),
            ("top_p", standing.mass_above <= self.top_p + ROUNDING),
            ("min_p", standing.relative >= self.min_p * (1.0 - ROUNDING)),
        ];
        passes.into_iter().find(|(_, passes)| !passes).map(|(filter, _)| filter)
    }

    /// A token whose logit is surely above this is kept by every filter, however ties are broken.
    fn sure_floor(&self, logits: &Logits, min_p_is_first: bool) -> f32 {
        let top = largest(logits.high);
        let of_top_k = nth_largest(logits.high, self.top_k.saturating_add(self.top_k.min(1)));
        let of_min_p = top + self.min_p_gap() + self.temperature * ROUNDING;
        if self.top_p >= 1.0 {
            return of_top_k.max(of_min_p);
        }
        let before_top_p = if min_p_is_first { of_top_k.max(of_min_p) } else { of_top_k };
        let kept = logits.low.iter().filter(|low| **low > before_top_p);
        let total: f64 = kept.map(|low| self.weight(*low, top)).sum();
        let mut mass_left = f64::from(self.top_p - ROUNDING) * total;
        let mut highs = Vec::from_iter(logits.high.iter().copied().filter(|it| *it > before_top_p));
        highs.sort_unstable_by(|a, b| b.total_cmp(a));
        let of_top_p = highs.into_iter().find(|high| {
            let is_out = mass_left <= 0.0;
            mass_left -= self.weight(*high, top);
            is_out
        });
        of_top_k.max(of_min_p).max(of_top_p.unwrap_or(f32::NEG_INFINITY))
    }

    /// The token's place among those that the filters surely keep, if it is one of them. Leaving out
    /// the doubtful ones keeps the others' odds as they are.
    pub fn place(&self, logits: &Logits, token: TokenId, min_p_is_first: bool) -> Option<Place> {
        let (floor, top) = (self.sure_floor(logits, min_p_is_first), largest(logits.value));
        let weight = |logit: f32| self.weight(logit, top).max(LEAST_WEIGHT);
        let own = (logits.value[token.index()], token.index());
        let (mut below, mut total) = (0.0, 0.0);
        for (id, (&value, _)) in
            logits.value.iter().zip(logits.low).enumerate().filter(|(_, (_, low))| **low > floor)
        {
            let weight = weight(value);
            total += weight;
            below += if (value, id) < own { weight } else { 0.0 };
        }
        let place = Place { below: below / total, own: weight(own.0) / total };
        (logits.low[token.index()] > floor).then_some(place)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{sampling::pick, seeded::SplitMix64};

    const PLAIN: Sampling = Sampling { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0 };

    /// The filter that rules out each of four tokens, whose probabilities are 0.4, 0.3, 0.2 and 0.1.
    fn ruled_out(sampling: Sampling, margin: f32, min_p_is_first: bool) -> [&'static str; 4] {
        let value = [0.4f32, 0.3, 0.2, 0.1].map(f32::ln);
        let (low, high) = (value.map(|it| it - margin), value.map(|it| it + margin));
        let logits = Logits { low: &low, value: &value, high: &high };
        let standing = |id| sampling.standing(&logits, TokenId(id), min_p_is_first);
        [0, 1, 2, 3].map(|id| sampling.rules_out(&standing(id)).unwrap_or(""))
    }

    #[test]
    fn each_filter_rules_out_what_it_must_and_doubt_favours_the_token() {
        let top_k = Sampling { top_k: 2, ..PLAIN };
        assert_eq!(ruled_out(top_k, 0.0, false), ["", "", "top_k", "top_k"]);
        assert_eq!(ruled_out(top_k, 0.25, false), ["", "", "", "top_k"]);
        assert_eq!(ruled_out(Sampling { top_p: 0.75, ..PLAIN }, 0.0, false), ["", "", "", "top_p"]);
        assert_eq!(ruled_out(Sampling { min_p: 0.6, ..PLAIN }, 0.0, false)[1..3], ["", "min_p"]);
    }

    #[test]
    fn min_p_before_top_p_keeps_fewer_tokens() {
        let both = Sampling { top_p: 0.75, min_p: 0.3, ..PLAIN };
        assert_eq!([false, true].map(|first| ruled_out(both, 0.0, first)[2]), ["", "top_p"]);
    }

    #[test]
    fn a_right_sampler_on_rounded_logits_is_never_ruled_out_and_can_draw_every_sure_token() {
        let mut random = SplitMix64(7);
        for round in 0..300 {
            let value: Vec<f32> = (0..12).map(|_| 2.0 * random.centred()).collect();
            let rounded: Vec<f32> = value.iter().map(|it| (it * 4.0).round() / 4.0).collect();
            let shifted = |by: f32| Vec::from_iter(value.iter().map(|it| it + by));
            let logits = Logits { low: &shifted(-0.126), value: &value, high: &shifted(0.126) };
            let (top_k, top_p) = (round % 7, [1.0, 0.9, 0.5][round % 3]);
            let sampling =
                Sampling { temperature: 2.0, top_k, top_p, min_p: [0.0, 0.2][round % 2] };
            let drawn = (0..2000).map(|at| pick(&rounded, Some(&sampling), at as f32 / 2000.0));
            let drawn = std::collections::BTreeSet::from_iter(drawn);
            let mut total = 0.0;
            for token in (0..12).map(TokenId) {
                let place = sampling.place(&logits, token, false);
                total += place.map_or(0.0, |place| place.own);
                let standing = sampling.standing(&logits, token, false);
                match drawn.contains(&token) {
                    true => assert_eq!(sampling.rules_out(&standing), None),
                    false => assert_eq!(place, None),
                }
            }
            assert!(total == 0.0 || (total - 1.0).abs() < 1e-9);
        }
    }
}
