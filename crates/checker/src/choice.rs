//! Measures each chosen token against the logits that it was chosen from, and its request's
//! settings.

use tpgate_base::ids::TokenId;
use tpgate_evidence::{Real, audit::MeasuredChoice, tap::Sampler};
use tpgate_numerics::{sampling::argmax, standing::Logits};

/// Penalties and a temperature are applied in f32, which may move a logit by this much of its size.
const SAMPLER_ROUNDING: f32 = 1e-5;
/// Without the engine's own largest logits, odds are judged only if they are known this well.
const MAX_DOUBT_IN_ODDS: f32 = 0.02;

/// The engine's logits for one token: the least, the likeliest and the most that each can be.
struct LogitRanges([Vec<f32>; 3]);

impl LogitRanges {
    /// Each of the engine's logits is within `margin` of the reference's.
    fn around(reference: &[f32], margin: f32) -> Self {
        Self([-margin, 0.0, margin].map(|by| reference.iter().map(|logit| logit + by).collect()))
    }

    /// Takes in the engine's own largest logits, among which its choice is exact. They are not
    /// believed if they differ from the reference's by more than rounding.
    fn tighten(&mut self, top: &[(TokenId, f32)], margin: f32) -> bool {
        let [low, value, high] = &mut self.0;
        let listed = || top.iter().map(|(id, it)| (id.index(), *it));
        let Some((_, last)) = listed().next_back() else { return false };
        let is_near = |(id, logit): (usize, f32)| {
            low.get(id).is_some_and(|low| (*low..=high[id]).contains(&logit))
        };
        let is_listed = |id: usize| listed().any(|it| it.0 == id);
        let mut larger = low.iter().enumerate().filter(|(_, low)| **low > last);
        if !(listed().all(is_near) && larger.all(|(id, _)| is_listed(id))) {
            return false;
        }
        value.iter_mut().for_each(|logit| *logit = logit.min(last));
        high.iter_mut().for_each(|logit| *logit = logit.min(last + margin));
        for (id, logit) in listed() {
            (low[id], value[id], high[id]) = (logit - margin, logit, logit + margin);
        }
        true
    }
}

/// One token, and what is known of the logits that an engine chose it from.
pub struct Choice<'a> {
    pub sampler: &'a Sampler,
    pub prompt: &'a [TokenId],
    /// The tokens that were generated before it.
    pub generated: &'a [TokenId],
    pub token: TokenId,
    /// The reference's logits, as a sampler is given them.
    pub logits: &'a [f32],
    /// How far the engine's may be from those, relative to the largest.
    pub doubt: f32,
    /// The engine's own largest logits, with the largest first. There may be none.
    pub top: &'a [(TokenId, f32)],
    /// Whether those have the very bits that the sampler was given.
    pub is_exact: bool,
}

impl Choice<'_> {
    pub fn measure(&self) -> MeasuredChoice {
        let Self { sampler, prompt, generated, token: chosen, logits, .. } = *self;
        let rms = (logits.iter().map(|it| it * it).sum::<f32>() / logits.len() as f32).sqrt();
        let size = logits[argmax(logits).index()].abs().max(rms);
        let margin = self.doubt * size;

        let (mut ranges, sampling) = (LogitRanges::around(logits, margin), sampler.sampling());
        let is_plain = sampling.is_none() && !sampler.adjusts_logits() && self.is_exact;
        let own_margin = if is_plain { 0.0 } else { SAMPLER_ROUNDING * size.max(1.0) };
        let has_top = ranges.tighten(self.top, own_margin);
        let [low, value, high] = &mut ranges.0;
        sampler.adjustments.apply(&mut [low, value, high], prompt, generated);

        let likeliest = argmax(low);
        let at = |logits: &[f32]| logits.get(chosen.index()).copied().unwrap_or(f32::NEG_INFINITY);
        let gap = value[likeliest.index()] - at(value);
        let tie = (value[likeliest.index()] - low[likeliest.index()]) + (at(high) - at(value));
        let (logits, first) = (Logits { low, value, high }, sampler.min_p_is_first);
        let sampling = sampling.filter(|_| gap.is_finite());
        let knows_odds = |temperature: f32| has_top || margin <= MAX_DOUBT_IN_ODDS * temperature;
        let with_odds = sampling.filter(|it| !sampler.is_narrowed && knows_odds(it.temperature));
        MeasuredChoice {
            position: prompt.len() + generated.len(),
            chosen: Some(chosen),
            likeliest: Some(likeliest),
            gap: Real(gap),
            tie: Real(tie),
            standing: sampling.map(|sampling| sampling.standing(&logits, chosen, first)),
            place: with_odds.and_then(|sampling| sampling.place(&logits, chosen, first)),
        }
    }
}
