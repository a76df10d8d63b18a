//! Finds the choice that was made from a recorded position's logits, and has it measured.

use anyhow::Result;
use tpgate_base::ids::TokenId;
use tpgate_evidence::{audit::MeasuredChoice, tap::TapJournal};

use super::pass::PassAudit;
use crate::choice::Choice;

/// Measures the choice that was made from this position's logits, if there is one. `recorded` are
/// the reference's logits as the tap saw the engine's, which may be before they
/// `are_finished` by the model's factor and soft cap.
pub fn measure(
    pass: &PassAudit,
    position: usize,
    recorded: &[f32],
    are_finished: bool,
) -> Result<Option<MeasuredChoice>> {
    let (auditor, request, row) = (pass.auditor, pass.request, pass.pass.rows[position]);
    let index = (position + 1).checked_sub(request.prompt.len());
    let choice = index.and_then(|at| request.choices.get(at)).filter(|it| it.row == Some(row));
    let sampler = request.sampler.as_ref().filter(|sampler| sampler.unknown.is_none());
    let (Some(index), Some(choice), Some(sampler)) = (index, choice, sampler) else {
        return Ok(None);
    };
    // A sampler is given the finished logits, wherever the tap saw them.
    let finished = |mut logits: Vec<f32>| {
        if !are_finished {
            auditor.checkpoint.config.finish_logits(&mut logits);
        }
        logits
    };
    let top = TapJournal::top_logits_of_all(pass.ranks(), row)?;
    let (ids, top): (Vec<TokenId>, _) = top
        .iter()
        .flat_map(|top| top.ids.iter().zip(&top.logits.0))
        .map(|(id, it)| (*id, *it))
        .unzip();
    let own = Choice {
        sampler,
        prompt: &request.prompt,
        generated: &request.generated[..index],
        token: choice.token,
        logits: &finished(recorded.to_vec()),
        doubt: pass.series.rounding.tie() / 2.0,
        top: &Vec::from_iter(ids.into_iter().zip(finished(top))),
        is_exact: are_finished,
    };
    Ok(Some(MeasuredChoice { position: choice.position, ..own.measure() }))
}
