//! Runs the blocks between two views on some rows, and finds the direction of each partial.

use anyhow::Result;
use tpgate_evidence::cause::Setting;
use tpgate_kernels::Tensor;

use super::{
    routes,
    view::{Expected, View},
};
use crate::{
    recording::Auditor,
    reference::{
        altered::Altered,
        blocks::{Chunk, Kind, STEP, State},
        near::{Keeping, Near, Product},
    },
    settings,
};

/// What one run gave for some rows.
pub struct Advanced {
    pub residual: Tensor,
    pub expected: Expected,
    /// For the reference's first run: how the view's rows move with a factor on each partial.
    pub directions: Vec<Vec<f32>>,
    /// Those of a run that is not perturbed.
    pub products: Vec<Product>,
}

/// Runs a chunk's blocks, whose `states` are left ready for the next chunk.
pub fn advance(
    (auditor, chunk): (&Auditor, &Chunk),
    mut x: Tensor,
    states: &mut [State],
    (view, recorded): (&View, Option<&[f32]>),
    with_directions: bool,
) -> Result<Advanced> {
    let (keeping, mut after) = (Keeping::new(chunk.reference.kernels), Vec::new());
    let kept = Chunk { reference: &chunk.reference.on(&keeping), ..*chunk };
    let earlier = Vec::from_iter(states.iter().map(|it| it.recurrent.without_cache()));
    for (at, block) in chunk.blocks.iter().enumerate() {
        if let Kind::Experts(experts) = &block.kind {
            let tie = auditor.rounding_unseen(block.site).tie();
            let chosen =
                routes::choose(chunk, (at, experts, tie), &x, &states[at..], (view, recorded))?;
            states[at].chosen = Some(chosen);
        }
        let terms = kept.partials(at, &x, &mut states[at])?;
        let added = chunk.add(at, &x, &terms)?;
        if with_directions {
            let of_adapter = chunk.adapter_parts(at, &x, &terms, &earlier[at])?;
            after.extend([terms, of_adapter].map(|terms| (at, added.clone(), terms)));
        }
        x = added.after;
    }
    let expected = view.expected(kept.kernels(), &x, Some(chunk.positions))?;
    let (products, mut directions) = (keeping.take(), Vec::<Vec<f32>>::new());
    for &(at, ref added, ref terms) in &after {
        let direction = |term: &Tensor| {
            let k = &Near::new(chunk.kernels(), &products);
            let near = Chunk { reference: &chunk.reference.on(k), ..*chunk };
            let later = earlier.iter().zip(&*states).skip(at + 1);
            let mut states = Vec::from_iter(later.map(|(own, it)| State {
                recurrent: own.without_cache(),
                chosen: it.chosen.clone(),
            }));
            let moved = near.run(at + 1, chunk.with_larger(at, added, term)?, &mut states)?;
            let mut moved = view.expected(k, &moved, Some(chunk.positions))?.rows;
            moved
                .iter_mut()
                .zip(&expected.rows)
                .for_each(|(it, own)| *it = (*it - own) * STEP.recip());
            anyhow::Ok(moved)
        };
        let own = terms.iter().map(direction).collect::<Result<Vec<_>>>()?;
        let of_all = || match added.normed_sum(&chunk.blocks[at]) {
            Some(sum) => direction(sum),
            None => Ok(own[1..].iter().fold(own[0].clone(), |mut sum, more| {
                sum.iter_mut().zip(more).for_each(|(sum, it)| *sum += it);
                sum
            })),
        };
        let of_all = (own.len() > 1).then(of_all).transpose()?;
        directions.extend(own.into_iter().chain(of_all));
    }
    Ok(Advanced { residual: x, expected, directions, products })
}

/// The view's rows with each wrong window or sinks, if the chunk's blocks begin with attention that
/// has those. `states` give the experts that were chosen.
pub fn with_settings(
    chunk: &Chunk,
    x: &Tensor,
    states: &[State],
    view: &View,
) -> Result<Vec<(Setting, Vec<f32>)>> {
    let config = &chunk.reference.checkpoint.config;
    let attention = chunk.blocks.first().and_then(|it| config.attention_at(it.site));
    let run = |setting| {
        let k = Altered(chunk.kernels(), setting);
        let chunk = Chunk { reference: &chunk.reference.on(&k), ..*chunk };
        let states =
            states.iter().map(|it| State { chosen: it.chosen.clone(), ..State::default() });
        let moved = chunk.run(0, x.clone(), &mut Vec::from_iter(states))?;
        Ok((setting, view.expected(&k, &moved, Some(chunk.positions))?.rows))
    };
    attention.into_iter().flat_map(settings::of_softmax).map(run).collect()
}
