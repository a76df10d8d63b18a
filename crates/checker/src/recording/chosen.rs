//! Finds the choice that was made from a recorded position's logits, and has it measured.

use anyhow::Result;
use tpgate_evidence::{audit::MeasuredChoice, tap::TapJournal};

use super::pass::PassAudit;
use crate::choice::Choice;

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
    let top = TapJournal::top_logits_of_all(pass.ranks(), row)?;
    let top = top.iter().flat_map(|top| top.ids.iter().zip(&top.logits.0));
    let own = Choice {
        sampler,
        prompt: &request.prompt,
        generated: &request.generated[..index],
        token: choice.token,
        logits: &logits,
        doubt: pass.series.rounding.tie() / 2.0,
        top: &Vec::from_iter(top.map(|(id, logit)| (*id, logit * scale))),
        is_exact: scale == 1.0,
    };
    Ok(Some(MeasuredChoice { position: choice.position, ..own.measure() }))
}
