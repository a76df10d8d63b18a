//! Measures each chosen token against the logits that it was chosen from, and its request's
//! settings.

use anyhow::Result;
use tpgate_evidence::{Real, audit::MeasuredChoice, tap::TapJournal, trace::TopLogits};
use tpgate_numerics::{sampling::argmax, standing::Logits};

use super::pass::PassAudit;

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
    fn tighten(&mut self, top: &TopLogits, scale: f32, margin: f32) -> bool {
        let [low, value, high] = &mut self.0;
        let listed = || top.ids.iter().zip(&top.logits.0).map(|(id, it)| (id.index(), it * scale));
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

/// Measures the choice that was made from this position's logits, if there is one. `recorded` are
/// the reference's logits as the tap saw the engine's, which is after the factor `applied`.
pub fn measure(
    pass: &PassAudit,
    position: usize,
    recorded: &[f32],
    applied: f32,
) -> Result<Option<MeasuredChoice>> {
    let (auditor, request, row) = (pass.auditor, pass.request, pass.pass.rows[position]);
    let index = (position + 1).checked_sub(request.prompt.len());
    let choice = index.and_then(|at| request.choices.get(at)).filter(|it| it.row == Some(row));
    let sampler = request.sampler.as_ref().filter(|sampler| sampler.unknown.is_none());
    let (Some(index), Some(choice), Some(sampler)) = (index, choice, sampler) else {
        return Ok(None);
    };
    // A sampler is given the logits after the model's `logits_scaling`, wherever the tap saw them.
    let scale = auditor.checkpoint.config.multipliers.logits / applied;
    let logits = Vec::from_iter(recorded.iter().map(|logit| logit * scale));
    let rms = (logits.iter().map(|logit| logit * logit).sum::<f32>() / logits.len() as f32).sqrt();
    let size = logits[argmax(&logits).index()].abs().max(rms);
    let margin = pass.series.rounding.tie() * size / 2.0;

    let (mut ranges, sampling) = (LogitRanges::around(&logits, margin), sampler.sampling());
    let is_plain = sampling.is_none() && !sampler.adjusts_logits() && scale == 1.0;
    let own_margin = if is_plain { 0.0 } else { SAMPLER_ROUNDING * size.max(1.0) };
    let top = TapJournal::top_logits_of_all(auditor.ranks, row)?;
    let has_top = top.is_some_and(|top| ranges.tighten(&top, scale, own_margin));
    let [low, value, high] = &mut ranges.0;
    let generated = &request.generated[..index];
    sampler.adjustments.apply(&mut [low, value, high], &request.prompt, generated);

    let (chosen, likeliest) = (choice.token, argmax(low));
    let at = |logits: &[f32]| logits.get(chosen.index()).copied().unwrap_or(f32::NEG_INFINITY);
    let gap = value[likeliest.index()] - at(value);
    let tie = (value[likeliest.index()] - low[likeliest.index()]) + (at(high) - at(value));
    let (logits, first) = (Logits { low, value, high }, sampler.min_p_is_first);
    let sampling = sampling.filter(|_| gap.is_finite());
    let knows_odds = |temperature: f32| has_top || margin <= MAX_DOUBT_IN_ODDS * temperature;
    let with_odds = sampling.filter(|it| !sampler.is_narrowed && knows_odds(it.temperature));
    Ok(Some(MeasuredChoice {
        position: choice.position,
        chosen: Some(chosen),
        likeliest: Some(likeliest),
        gap: Real(gap),
        tie: Real(tie),
        standing: sampling.map(|sampling| sampling.standing(&logits, chosen, first)),
        place: with_odds.and_then(|sampling| sampling.place(&logits, chosen, first)),
    }))
}
