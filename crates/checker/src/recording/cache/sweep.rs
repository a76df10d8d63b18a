//! Carries one pass of a request from one view to the next.

use std::ops::Range;

use anyhow::Result;
use tpgate_base::ids::Op;
use tpgate_evidence::{cause::Setting, tap::requests::Pass};
use tpgate_kernels::{KvCache, Perturbed, Tensor};
use tpgate_model::Positions;

use super::{
    Work,
    pull::Pull,
    routes, stored,
    view::{Expected, Recorded, View},
};
use crate::{
    downstream::Observed,
    groups::Groups,
    recording::{
        Auditor,
        pass::{PassAudit, chunks},
        prefixes::Prefixes,
    },
    reference::{
        altered::Altered,
        blocks::{Block, Chunk, Kind, STEP, State},
        unrounded::Unrounded,
    },
    sample::Sample,
    settings,
    yardstick::perturbed,
};

/// One run of the model, with its residual for each chunk.
struct Stream<'a> {
    perturbed: Option<Perturbed<'a>>,
    residuals: Vec<Tensor>,
}

/// The reference's run over a pass, and any perturbed runs beside it.
pub struct Track<'w, 'a> {
    work: &'w mut Work<'a>,
    chunks: Vec<Range<usize>>,
    /// The positions that are compared.
    spans: Vec<Range<usize>>,
    /// The first is the reference's own.
    streams: Vec<Stream<'a>>,
}

/// The positions to compute in order to have some. Tokens need each other only through the engine's
/// cache, unless the model has recurrent blocks.
pub fn computed(pass: &PassAudit, spans: &[Range<usize>]) -> Vec<Range<usize>> {
    match (pass.auditor.checkpoint.config.deltanet, spans.last()) {
        (Some(_), Some(last)) => Vec::from_iter(std::iter::once(0..last.end)),
        _ => spans.to_vec(),
    }
}

/// What one stream gave for one chunk.
struct Advanced {
    residual: Tensor,
    expected: Expected,
    /// For the reference's first run: how the view's rows move with a factor on each partial.
    directions: Vec<Vec<f32>>,
}

/// Runs a chunk's blocks, whose `states` are left ready for the next chunk.
fn advance(
    (auditor, chunk): (&Auditor, &Chunk),
    mut x: Tensor,
    states: &mut [State],
    (view, recorded): (&View, Option<&[f32]>),
    with_directions: bool,
) -> Result<Advanced> {
    let (k, mut after) = (chunk.kernels(), Vec::new());
    let earlier = Vec::from_iter(states.iter().map(|it| it.recurrent.without_cache()));
    for (at, block) in chunk.blocks.iter().enumerate() {
        if let Kind::Experts(experts) = &block.kind {
            let tie = auditor.rounding_unseen(block.site).tie();
            let chosen =
                routes::choose(chunk, (at, experts, tie), &x, &states[at..], (view, recorded))?;
            states[at].chosen = Some(chosen);
        }
        let terms = chunk.partials(at, &x, &mut states[at])?;
        let added = chunk.add(at, &x, &terms)?;
        if with_directions {
            let of_adapter = chunk.adapter_parts(at, &x, &terms, &earlier[at])?;
            after.extend([terms, of_adapter].map(|terms| (at, added.clone(), terms)));
        }
        x = added.after;
    }
    let (expected, mut directions) =
        (view.expected(k, &x, Some(chunk.positions))?, Vec::<Vec<f32>>::new());
    for &(at, ref added, ref terms) in &after {
        let direction = |term: &Tensor| {
            let later = earlier.iter().zip(&*states).skip(at + 1);
            let copy = |(own, it): (&tpgate_model::LayerState, &State)| State {
                recurrent: own.without_cache(),
                chosen: it.chosen.clone(),
            };
            let moved = chunk.run(
                at + 1,
                chunk.with_larger(at, added, term)?,
                &mut Vec::from_iter(later.map(copy)),
            )?;
            let moved = view.expected(k, &moved, Some(chunk.positions))?.rows;
            anyhow::Ok(Vec::from_iter(
                moved.iter().zip(&expected.rows).map(|(it, own)| (it - own) / STEP),
            ))
        };
        let own = terms.iter().map(direction).collect::<Result<Vec<_>>>()?;
        let of_all = || match added.normed_sum(&chunk.blocks[at]) {
            Some(sum) => direction(sum),
            None => Ok((0..own[0].len()).map(|at| own.iter().map(|it| it[at]).sum()).collect()),
        };
        let of_all = (own.len() > 1).then(of_all).transpose()?;
        directions.extend(own.into_iter().chain(of_all));
    }
    Ok(Advanced { residual: x, expected, directions })
}

/// The view's rows with each wrong window or sinks, if the chunk's blocks begin with attention that
/// has those. `states` give the experts that were chosen.
fn with_settings(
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

impl<'w, 'a> Track<'w, 'a> {
    pub fn of_reference(work: &'w mut Work<'a>) -> Result<Self> {
        let spans = Vec::from_iter(std::iter::once(work.pass.positions()));
        Self::perturbed(work, spans, 0..0)
    }

    pub fn perturbed(
        work: &'w mut Work<'a>,
        spans: Vec<Range<usize>>,
        seeds: Range<u64>,
    ) -> Result<Self> {
        let (pass, auditor) = (&work.pass, work.pass.auditor);
        // A chunk is compared or not, and has last hidden states or not, as a whole.
        let divide = |span: Range<usize>| {
            let inner = [pass.pass.first_own, pass.pass.first_computed()]
                .map(|it| it.clamp(span.start, span.end));
            [span.start..inner[0], inner[0]..inner[1], inner[1]..span.end]
        };
        let chunks =
            Vec::from_iter(computed(pass, &spans).into_iter().flat_map(divide).flat_map(chunks));
        let embed = |at: &Range<usize>| {
            if work.kept_view.is_none() && !work.residual.is_empty() {
                let (hidden, first) = (auditor.hidden(), at.start - chunks[0].start);
                return auditor.k.tensor(
                    at.len(),
                    hidden,
                    work.residual[first * hidden..][..at.len() * hidden].to_vec(),
                );
            }
            auditor.reference().embed(&pass.pass.tokens[at.clone()], auditor.precision(), |rows| {
                auditor.precision().round_all(rows)
            })
        };
        let residuals = chunks.iter().map(embed).collect::<Result<Vec<_>>>()?;
        tracing::debug!(request = ?pass.request.name, ?spans, ?seeds, "a sweep");
        let mut streams = vec![Stream { perturbed: None, residuals }];
        for seed in seeds {
            let k = perturbed(auditor.k, auditor.rounding_in_fp32(), seed);
            let residuals =
                streams[0].residuals.iter().map(|it| k.apply(it.clone())).collect::<Result<_>>()?;
            streams.push(Stream { perturbed: Some(k), residuals });
        }
        Ok(Self { work, chunks, spans, streams })
    }

    pub fn pass(&self) -> &'a Pass {
        self.work.pass.pass
    }

    pub fn give_up(&mut self, why: String) {
        self.work.missing = Some(why);
    }

    /// Adds the engine's keys and values up to a position, if the blocks begin with attention.
    fn extend_cache(&self, cache: &mut KvCache, blocks: &[Block], end: usize) -> Result<()> {
        let (pass, Some(Block { site, kind: Kind::Dense(dense), .. })) =
            (&self.work.pass, blocks.first())
        else {
            return Ok(());
        };
        let (auditor, attention) = (pass.auditor, dense.block.attention());
        let attended = pass.pass.rows_at(*site);
        for (attention, some) in attention.into_iter().cycle().zip(chunks(cache.rows()..end)) {
            let rows = stored::cached(auditor, *site, &attended[some.clone()])?;
            attention.store_cached(&Unrounded(auditor.k), cache, some.start, rows)?;
        }
        Ok(())
    }

    /// Runs `blocks`, compares the result at the view with this `index`, and applies its pull.
    pub fn advance(
        &mut self,
        index: usize,
        blocks: &[Block],
        view: &View,
        pull: Option<&Pull>,
        prefixes: &Prefixes<KvCache>,
    ) -> Result<()> {
        if self.work.missing.is_some() {
            return Ok(());
        }
        let (auditor, pass) = (self.work.pass.auditor, self.work.pass.pass);
        let (k, config, is_first) =
            (auditor.k, &auditor.checkpoint.config, self.streams.len() == 1);
        let _span = tracing::debug_span!("audit", request = ?self.work.pass.request.name, site = %view.site).entered();
        for rows in self.streams[0]
            .residuals
            .iter()
            .filter(|_| is_first && self.work.kept_view == Some(index))
        {
            self.work.residual.extend(k.read(rows)?);
        }
        let unrounded = Unrounded(k);
        let attended = blocks
            .first()
            .filter(|_| auditor.shared_starts.has(pass))
            .map(|it| pass.rows_at(it.site));
        let empty =
            || (k.new_cache(config.num_key_value_heads, config.attention_dim(), usize::MAX), 0);
        let (mut cache, known) =
            attended.as_ref().and_then(|it| prefixes.take(None, it, true)).unwrap_or_else(empty);
        cache.truncate(known);
        let fresh = |_| Vec::from_iter(blocks.iter().map(|_| State::default()));
        let mut states = Vec::from_iter(self.streams.iter().map(fresh));
        let first_seen = if pull.is_some() { 0 } else { pass.first_computed() };
        let (mut observed, mut inputs) =
            (Observed::new(&view.parts, first_seen.max(pass.first_own)), Vec::new());
        let every = || Vec::from_iter(config.moe.iter().flat_map(|moe| 0..moe.experts));
        observed
            .unreached
            .extend(blocks.iter().filter(|it| it.site.op == Op::Moe).map(|it| (it.site, every())));
        let first_part: usize =
            self.work.observed.iter().take(index).map(|it| it.samples.len()).sum();
        for (at, positions) in self.chunks.clone().into_iter().enumerate() {
            self.extend_cache(&mut cache, blocks, positions.end)?;
            let is_seen = positions.start >= first_seen;
            let recorded = is_seen
                .then(|| view.recorded(auditor, &pass.rows, positions.clone()))
                .transpose()?;
            let seen = (view, recorded.as_ref().map(|it| &it.rows[..]));
            let is_compared = is_seen && positions.start >= pass.first_own;
            let (table, mut own) = (Positions::new(config, positions.clone()), Vec::new());
            for (Stream { perturbed, residuals }, states) in
                self.streams.iter_mut().zip(&mut states)
            {
                let chunk = Chunk {
                    reference: &auditor.reference().on(&unrounded),
                    blocks,
                    positions: &table,
                    cache: Some(&cache),
                    perturbed: perturbed.as_ref(),
                };
                let before = residuals[at].clone();
                let Advanced { residual, expected, directions } = advance(
                    (auditor, &chunk),
                    before.clone(),
                    states,
                    seen,
                    is_first && is_compared,
                )?;
                if let Some((pull, recorded)) = pull.zip(seen.1) {
                    residuals[at] = pull.apply(k, &residual, &expected, recorded)?;
                }
                match &recorded {
                    Some(Recorded { rows, parts }) if is_compared && is_first => {
                        observed.add(
                            &view.parts,
                            &view.own_directions(),
                            [rows, &expected.rows],
                            parts,
                            &directions,
                        );
                        if observed
                            .is_far(positions.clone(), auditor.rounding_unseen(view.site).size)
                        {
                            for (setting, moved) in with_settings(&chunk, &before, states, view)? {
                                observed.add_setting(
                                    setting,
                                    positions.start,
                                    [rows, &expected.rows, &moved],
                                    view.width,
                                );
                            }
                        }
                        inputs.extend(auditor.sketch_columns(
                            &expected.rows,
                            view.width,
                            &view.parts[view.parts.len() - 1].columns,
                        ));
                        let chosen = states.iter().filter_map(|it| it.chosen.as_ref());
                        for ((_, left), chosen) in observed.unreached.iter_mut().zip(chosen) {
                            left.retain(|expert| !chosen.iter().any(|row| row.contains(expert)));
                        }
                    }
                    _ if perturbed.is_none() => own = expected.rows,
                    _ if is_compared => {
                        let moved =
                            moves(view, positions.clone(), &self.spans, [&expected.rows, &own]);
                        self.work.moves.add(first_part, moved);
                    }
                    _ => {}
                }
            }
        }
        if let Some(rows) = attended {
            prefixes.keep(None, &rows[..cache.rows()], cache);
        }
        if is_first {
            observed.groups = Groups::of(observed.first, &pass.tokens[observed.first..], &inputs);
            if auditor.checkpoint.quantization_error().is_some() {
                observed.groups.join_repeats(&pass.tokens[observed.first..]);
            }
            self.work.observed.push(observed);
        }
        Ok(())
    }
}

/// How far a perturbed run's rows are from the reference's, in each part and within `spans`.
fn moves(
    view: &View,
    positions: Range<usize>,
    spans: &[Range<usize>],
    rows: [&[f32]; 2],
) -> Vec<Vec<Sample>> {
    let [moved, own] = rows.map(|it| it.chunks_exact(view.width));
    let all =
        positions.zip(moved.zip(own)).filter(|(at, _)| spans.iter().any(|it| it.contains(at)));
    let of_part = |columns: &Range<usize>| {
        let each = all.clone().map(|(at, (moved, own))| {
            Sample::of_rows(at, &moved[columns.clone()], &own[columns.clone()])
        });
        each.collect()
    };
    view.parts.iter().map(|part| of_part(&part.columns)).collect()
}
