//! Finds the experts that the engine chose where the router's logits nearly tie. Each choice that
//! the tie allows is run on to the next view, and the one that is nearest to the engine's is taken.

use anyhow::Result;
use tpgate_kernels::Tensor;

use super::view::View;
use crate::{
    reference::blocks::{Chosen, Chunk, Experts, State, near_choices},
    sample::Sample,
};

/// How many other choices are tried for a token, and how often that is repeated from the best.
const TRIED: (usize, usize) = (3, 2);

/// `x` is the input of the block of experts at `at`, and `states` are those of the blocks from it on.
/// `recorded` has the engine's rows at the view, where the recording has any.
pub fn choose(
    chunk: &Chunk,
    (at, experts, tie): (usize, &Experts, f32),
    x: &Tensor,
    states: &[State],
    (view, recorded): (&View, Option<&[f32]>),
) -> Result<Chosen> {
    let (k, logits) = (chunk.kernels(), experts.logits(chunk.kernels(), x)?);
    let mut best = Vec::from_iter(logits.iter().map(|it| it.top(experts.router.top_k)));
    let Some(recorded) = recorded else { return Ok(best) };
    let is_recurrent = chunk.blocks[at..].iter().any(|block| block.site.has_history());
    // The error of each listed row with its choice. A recurrent block needs the other rows too.
    let errors = |trials: &[(usize, Vec<usize>)], others: &Chosen| -> Result<Vec<f32>> {
        let (mut rows, mut chosen): (Vec<usize>, Chosen) = trials.iter().cloned().unzip();
        if is_recurrent {
            (rows, chosen) = ((0..x.rows).collect(), others.clone());
            trials.iter().for_each(|(row, it)| chosen[*row].clone_from(it));
        }
        let copy = |it: &State| State { recurrent: it.recurrent.without_cache(), chosen: None };
        let mut states = Vec::from_iter(states.iter().map(copy));
        states[0].chosen = Some(chosen);
        let got =
            view.expected(k, &chunk.run(at, k.gather_rows(x, &rows)?, &mut states)?, None)?.rows;
        let of_trial = |(index, (row, _)): (usize, &(usize, _))| {
            let own = &got[if is_recurrent { *row } else { index } * view.width..][..view.width];
            let sample = Sample::of_rows(*row, &recorded[row * view.width..][..view.width], own);
            sample.error * sample.size
        };
        Ok(trials.iter().enumerate().map(of_trial).collect())
    };
    let alternatives = |row: usize, from: &[usize]| near_choices(&logits[row], tie, from);
    let mut open = Vec::from_iter((0..x.rows).map(|row| (row, alternatives(row, &best[row]))));
    open.retain(|(_, others)| !others.is_empty());
    if open.is_empty() {
        return Ok(best);
    }
    let (first, mut least) =
        (Vec::from_iter(open.iter().map(|it| (it.0, best[it.0].clone()))), vec![0.0; x.rows]);
    first.iter().zip(errors(&first, &best)?).for_each(|((row, _), error)| least[*row] = error);
    for _ in 0..TRIED.1 {
        let mut changed = Vec::new();
        for index in 0..TRIED.0 {
            let trials = open.iter().filter_map(|(row, all)| Some((*row, all.get(index)?.clone())));
            let trials = Vec::from_iter(trials);
            let found = if trials.is_empty() { Vec::new() } else { errors(&trials, &best)? };
            for ((row, choice), error) in trials.into_iter().zip(found) {
                if error < least[row] {
                    (best[row], least[row]) = (choice, error);
                    changed.push(row);
                }
            }
        }
        changed.sort();
        changed.dedup();
        open = changed.into_iter().map(|row| (row, alternatives(row, &best[row]))).collect();
    }
    Ok(best)
}
