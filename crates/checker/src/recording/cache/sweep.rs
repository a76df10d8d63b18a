//! Carries tracks from one view to the next. Short ones go together, so that each matrix is multiplied
//! by many rows at once.

use std::{borrow::Cow, ops::Range};

use anyhow::Result;
use tpgate_base::ids::{Op, Site};
use tpgate_evidence::tap::requests::Pass;
use tpgate_kernels::{KvCache, Tensor};
use tpgate_model::{Attention, Positions};
use tpgate_numerics::projection::Sketch;

use super::{
    attended::Attended,
    blocks::{Advanced, advance, with_settings},
    pull::Pull,
    track::{Track, Tracks},
    view::{Recorded, View},
};
use crate::{
    downstream::Observed,
    groups::Groups,
    recording::{
        Auditor,
        batches::{in_batches, lengths},
        pass::{CHUNK_ROWS, Missing, end_to_end},
        prefixes::{Prefixes, common_length},
    },
    reference::{
        blocks::{Block, Chunk, Kind, State},
        near::Near,
        unrounded::Unrounded,
    },
    sample::Sample,
};

/// Tracks go together only while their own keys and values have at most this many rows in all, since
/// those are stored again for every run.
const TAIL_ROWS: usize = 1024;

/// The blocks before a view, and what is done at that view.
pub struct ToView<'v> {
    pub auditor: &'v Auditor<'v>,
    /// The view's place among all.
    pub index: usize,
    pub blocks: &'v [Block],
    pub view: &'v View<'v>,
    pub pull: Option<&'v Pull>,
    /// Whether this sweep compares the reference with the engine. Later ones only add perturbed runs.
    pub is_first: bool,
    pub prefixes: Prefixes<KvCache>,
}

/// What the first sweep has seen of a track at this view, with the sketches that group its tokens.
type Seen = (Observed, Vec<Sketch>);

/// One chunk of one track among the rows that are computed together.
struct Piece {
    track: usize,
    chunk: usize,
    positions: Range<usize>,
    rows: Range<usize>,
}

impl ToView<'_> {
    pub fn advance(&self, Tracks { prefixes, own }: &mut Tracks) -> Result<()> {
        self.advance_all(prefixes, &[])?;
        self.advance_all(own, prefixes)
    }

    fn advance_all(&self, tracks: &mut [Track], prefixes: &[Track]) -> Result<()> {
        for track in tracks.iter_mut() {
            let why = track.prefix.and_then(|at| prefixes[at].missing.clone());
            why.into_iter().for_each(|why| track.give_up(why));
        }
        let (sizes, mut rest) = (self.batch_sizes(tracks), &mut tracks[..]);
        let batches = sizes.into_iter().filter_map(|count| rest.split_off_mut(..count));
        crate::each(self.auditor.in_parallel(), batches.collect(), |it| {
            self.advance_or_give_up(it, prefixes)
        })
    }

    /// The first block, if it is attention.
    fn attention(&self) -> Option<(Site, &Attention)> {
        let Block { site, kind: Kind::Dense(dense), .. } = self.blocks.first()? else {
            return None;
        };
        Some((*site, dense.block.attention()?))
    }

    fn attended_rows<'p>(&self, pass: &'p Pass) -> Cow<'p, [usize]> {
        pass.rows_at(self.attention().map_or(self.view.site, |it| it.0))
    }

    /// The first position whose row at the view is in the recording.
    fn first_seen(&self, pass: &Pass) -> usize {
        if self.pull.is_some() { 0 } else { pass.first_computed() }
    }

    /// How many neighbouring tracks go into each batch.
    fn batch_sizes(&self, tracks: &[Track]) -> Vec<usize> {
        let rows = |it: &Track| it.chunks.iter().map(Range::len).sum::<usize>();
        let most = self.auditor.batch_rows(tracks.iter().map(rows).sum());
        let can_join = |it: &Track| {
            it.missing.is_none()
                && !self.auditor.is_recurrent()
                && it.chunks[0].start >= self.first_seen(it.pass)
        };
        let of_track =
            |at: usize| (&tracks[at], self.shared_rows(&tracks[at.saturating_sub(1)..=at]));
        lengths(&Vec::from_iter((0..tracks.len()).map(of_track)), |batch| {
            let shared = batch[1..].iter().map(|it| it.1).min().unwrap_or(0);
            batch.iter().all(|it| can_join(it.0) && it.0.seeds == batch[0].0.seeds)
                && batch.iter().map(|it| rows(it.0)).sum::<usize>() <= most
                && batch.iter().map(|it| it.0.end() - shared).sum::<usize>() <= TAIL_ROWS
        })
    }

    /// How many leading rows all the tracks attend to.
    fn shared_rows(&self, tracks: &[Track]) -> usize {
        let first = self.attended_rows(tracks[0].pass);
        let shared = |it: &Track| common_length(&first, &self.attended_rows(it.pass)).min(it.end());
        tracks.iter().map(shared).min().unwrap_or(0)
    }

    /// Several tracks are read whole before any of them changes, so each can be tried again alone.
    fn advance_or_give_up(&self, tracks: &mut [Track], prefixes: &[Track]) -> Result<()> {
        if tracks[0].missing.is_some() {
            return Ok(());
        }
        let Err(error) = self.advance_batch(tracks, prefixes) else { return Ok(()) };
        let Missing(why) = error.downcast()?;
        match tracks {
            [only] => only.give_up(why),
            _ => tracks.chunks_mut(1).try_for_each(|it| self.advance_or_give_up(it, prefixes))?,
        }
        Ok(())
    }

    /// The tracks' chunks, in the groups in which they are computed.
    fn pieces(&self, tracks: &[Track]) -> Vec<Vec<Piece>> {
        let of_track = |(track, it): (usize, &Track)| {
            let piece = |(chunk, at): (usize, &Range<usize>)| Piece {
                track,
                chunk,
                positions: at.clone(),
                rows: 0..0,
            };
            Vec::from_iter(it.chunks.iter().enumerate().map(piece))
        };
        let is_seen = |it: &Piece| it.positions.start >= self.first_seen(tracks[it.track].pass);
        let fits = |some: &[Piece]| {
            let rows = some.iter().map(|it| it.positions.len()).sum::<usize>();
            tracks.len() > 1
                || !self.auditor.is_recurrent() && some.iter().all(is_seen) && rows <= CHUNK_ROWS
        };
        let mut all = in_batches(tracks.iter().enumerate().flat_map(of_track).collect(), fits);
        for pieces in &mut all {
            let places = Vec::from_iter(end_to_end(pieces.iter().map(|it| it.positions.len())));
            pieces.iter_mut().zip(places).for_each(|(piece, rows)| piece.rows = rows);
        }
        all
    }

    fn begin(&self, pass: &Pass) -> Seen {
        let mut observed =
            Observed::new(&self.view.parts, self.first_seen(pass).max(pass.first_own));
        let moe = &self.auditor.checkpoint.config.moe;
        let every = || Vec::from_iter(moe.iter().flat_map(|moe| 0..moe.experts));
        let blocks = self.blocks.iter().filter(|it| it.site.op == Op::Moe);
        observed.unreached.extend(blocks.map(|it| (it.site, every())));
        (observed, Vec::new())
    }

    fn advance_batch(&self, tracks: &mut [Track], prefixes: &[Track]) -> Result<()> {
        let (auditor, k) = (self.auditor, self.auditor.k);
        let _span = tracing::debug_span!("audit", site = %self.view.site).entered();
        if let Track { work: Some(work), residuals, .. } = &mut tracks[0]
            && self.is_first
            && work.kept_view == Some(self.index)
        {
            work.residual = k.read(&k.stack(&residuals[0])?)?;
        }
        let rows = Vec::from_iter(tracks.iter().map(|it| self.attended_rows(it.pass)));
        let is_kept = auditor.shared_starts.has(tracks[0].pass);
        let mut attended = self.attention().map(|(site, attention)| {
            let kept = is_kept.then(|| self.prefixes.take(None, &rows[0], true)).flatten();
            let (mut cache, known) =
                kept.unwrap_or_else(|| (attention.new_cache(k, usize::MAX), 0));
            cache.truncate(known);
            Attended::new(auditor, site, attention, cache)
        });
        let state = |run: usize, block: usize| State {
            recurrent: tracks[0].prefix.map_or_else(Default::default, |at| {
                prefixes[at].states[run][block].without_cache()
            }),
            chosen: None,
        };
        let of_run = |run| Vec::from_iter((0..self.blocks.len()).map(|block| state(run, block)));
        let mut states = Vec::from_iter((0..tracks[0].residuals.len()).map(of_run));
        let mut seen = Vec::from_iter(tracks.iter().map(|it| self.begin(it.pass)));
        for pieces in self.pieces(tracks) {
            if let Some(attended) = &mut attended {
                let end = pieces[pieces.len() - 1].positions.end;
                let ends = tracks.iter().map(|it| if tracks.len() > 1 { it.end() } else { end });
                let own = Vec::from_iter(rows.iter().zip(ends).map(|(rows, end)| &rows[..end]));
                attended.prepare(&own, self.shared_rows(tracks).min(end))?;
                attended.queries =
                    pieces.iter().map(|it| (it.track, it.positions.clone())).collect();
            }
            self.compute(tracks, &pieces, attended.as_ref(), &mut states, &mut seen)?;
        }
        if let Some(cache) =
            attended.map(Attended::into_shared).filter(|it| is_kept && it.rows() > 0)
        {
            self.prefixes.keep(None, &rows[0][..cache.rows()], cache);
        }
        if tracks[0].work.is_none() {
            let recurrent = |run: Vec<State>| run.into_iter().map(|it| it.recurrent).collect();
            tracks[0].states = states.into_iter().map(recurrent).collect();
        }
        for (track, (mut observed, inputs)) in tracks.iter_mut().zip(seen).filter(|_| self.is_first)
        {
            let Some(work) = &mut track.work else { continue };
            let tokens = &track.pass.tokens[observed.first..];
            observed.groups = Groups::of(observed.first, tokens, &inputs);
            if auditor.checkpoint.quantization_error().is_some() {
                observed.groups.join_repeats(tokens);
            }
            work.observed.push(observed);
        }
        Ok(())
    }

    /// Takes every run of some pieces to the view, compares them there, and applies the pull.
    fn compute(
        &self,
        tracks: &mut [Track],
        pieces: &[Piece],
        attended: Option<&Attended>,
        states: &mut [Vec<State>],
        seen: &mut [Seen],
    ) -> Result<()> {
        let Self { auditor, blocks, view, .. } = *self;
        let (k, pass, start) = (auditor.k, tracks[pieces[0].track].pass, pieces[0].positions.start);
        let is_seen = start >= self.first_seen(pass);
        let is_compared = is_seen && start >= pass.first_own;
        let spans = Vec::from_iter(pieces.iter().map(|it| it.positions.clone()));
        let rows = pieces.iter().flat_map(|it| &tracks[it.track].pass.rows[it.positions.clone()]);
        let recorded = is_seen
            .then(|| view.recorded(auditor, &Vec::from_iter(rows.copied()), &spans))
            .transpose()?;
        let at_view = (view, recorded.as_ref().map(|it| &it.rows[..]));
        let (unrounded, positions) =
            (Unrounded(k), Positions::of_spans(&auditor.checkpoint.config, spans));
        let chunk = Chunk {
            reference: &auditor.reference().on(&unrounded),
            blocks,
            positions: &positions,
            cache: attended.map(|it| it as _),
            perturbed: None,
        };
        let before = |tracks: &[Track], run: usize| {
            k.stack(&Vec::from_iter(
                pieces.iter().map(|it| tracks[it.track].residuals[run][it.chunk].clone()),
            ))
        };
        let pull = |tracks: &mut [Track], run: usize, it: &Advanced| {
            let Some((pull, recorded)) = self.pull.zip(at_view.1) else { return Ok(()) };
            let pulled = pull.apply(k, &it.residual, &it.expected, recorded)?;
            for Piece { track, chunk, rows, .. } in pieces {
                tracks[*track].residuals[run][*chunk] = k.take_rows(&pulled, rows.clone())?;
            }
            anyhow::Ok(())
        };

        let (x, is_observed) = (before(tracks, 0)?, self.is_first && is_compared);
        let own = advance((auditor, &chunk), x.clone(), &mut states[0], at_view, is_observed)?;
        pull(tracks, 0, &own)?;
        if let Some(recorded) = recorded.as_ref().filter(|_| is_observed) {
            self.observe(pieces, (&chunk, &x, &states[0]), recorded, &own, seen)?;
        }
        // A perturbed run may send a token to other experts.
        let has_experts = blocks.iter().any(|it| it.site.op == Op::Moe);
        for (run, seed) in (1..).zip(tracks[0].seeds.clone()) {
            let near = Near::new(k, if has_experts { &[] } else { &own.products });
            let perturbed = auditor.perturbed(&near, seed);
            let chunk = Chunk { perturbed: Some(&perturbed), ..chunk };
            let moved =
                advance((auditor, &chunk), before(tracks, run)?, &mut states[run], at_view, false)?;
            pull(tracks, run, &moved)?;
            for piece in pieces.iter().filter(|_| is_compared) {
                let Track { work: Some(work), spans, .. } = &mut tracks[piece.track] else {
                    continue;
                };
                let rows = [&moved, &own].map(|it| piece.of(&it.expected.rows, view.width));
                let first_part =
                    work.observed.iter().take(self.index).map(|it| it.samples.len()).sum();
                work.moves.add(first_part, moves(view, piece.positions.clone(), spans, rows));
            }
        }
        Ok(())
    }

    /// Compares the engine's rows with those that the reference has made of `x`.
    fn observe(
        &self,
        pieces: &[Piece],
        (chunk, x, states): (&Chunk, &Tensor, &[State]),
        recorded: &Recorded,
        own: &Advanced,
        seen: &mut [Seen],
    ) -> Result<()> {
        let Self { auditor, view, .. } = *self;
        let (width, scaled, mut settings) = (view.width, view.own_directions(), None);
        for piece in pieces {
            let (observed, inputs) = &mut seen[piece.track];
            let [got, expected] =
                [&recorded.rows, &own.expected.rows].map(|it| piece.of(it, width));
            let parts = recorded
                .parts
                .iter()
                .zip(&view.parts)
                .map(|(it, part)| piece.of(it, part.columns.len()));
            let directions = Vec::from_iter(own.directions.iter().map(|it| piece.of(it, width)));
            observed.add(
                &view.parts,
                &scaled,
                [got, expected],
                &Vec::from_iter(parts),
                &directions,
            );
            if observed.is_far(piece.positions.clone(), auditor.rounding_unseen(view.site).size) {
                let all =
                    settings.take().map_or_else(|| with_settings(chunk, x, states, view), Ok)?;
                for (setting, moved) in &*settings.insert(all) {
                    let rows = [got, expected, piece.of(moved, width)];
                    observed.add_setting(*setting, piece.positions.start, rows, width);
                }
            }
            inputs.extend(auditor.sketch_columns(
                expected,
                width,
                &view.parts[view.parts.len() - 1].columns,
            ));
            let chosen = states.iter().filter_map(|it| it.chosen.as_ref());
            for ((_, left), chosen) in observed.unreached.iter_mut().zip(chosen) {
                left.retain(|expert| {
                    !chosen[piece.rows.clone()].iter().any(|row| row.contains(expert))
                });
            }
        }
        Ok(())
    }
}

impl Piece {
    /// Its own rows among all, which are `width` wide.
    fn of<'r>(&self, all: &'r [f32], width: usize) -> &'r [f32] {
        &all[self.rows.start * width..self.rows.end * width]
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
