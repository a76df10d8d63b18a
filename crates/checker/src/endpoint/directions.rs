//! Finds how each small cause would move the logits of the fixed prompts, and keeps that in the
//! user's cache.
//!
//! A prompt's entry goes on through the answer that it was computed for. A later answer uses it for
//! as long as the two are the same, which greedy answers mostly are.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tpgate_base::{
    cache::Cache,
    digest::Digest,
    ids::{Site, TokenId},
};
use tpgate_evidence::cause::Setting;

use super::{
    Endpoint,
    request::Work,
    row::{LIKELIEST, Likeliest},
    sweep::{Track, Variant},
};
use crate::{
    reference::{blocks::STEP, head::HeadReference},
    settings,
};

const CACHE: Cache = Cache("directions/1");
/// Entries are computed again if less than this share of the answers' tokens can use them.
const LEAST_SHARE: f32 = 0.6;
/// How many runs show what the rounding of the prompts' shared start can do.
pub const SHARED_RUNS: usize = 32;

#[derive(Serialize, Deserialize)]
pub struct Position {
    pub likeliest: Likeliest,
    /// How the likeliest tokens' logits are moved by each of the [`SHARED_RUNS`], then by each
    /// setting, and then by each partial. One that was not computed is empty.
    pub moves: Vec<Vec<f32>>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Directions {
    tokens: Vec<TokenId>,
    positions: Vec<Position>,
}

impl Directions {
    /// The positions that hold for these tokens.
    pub fn along(&self, tokens: &[TokenId]) -> &[Position] {
        &self.positions[..self.tokens.iter().zip(tokens).take_while(|(a, b)| a == b).count()]
    }
}

/// How many leading tokens are computed alike in all these requests. The first always is, whatever
/// its id, since a model makes it an attention sink whose keys and values hardly vary.
pub fn shared_start(works: &[&Work]) -> usize {
    let common = |pair: &[&Work]| {
        pair[0].tokens.iter().zip(&pair[1].tokens).take_while(|(a, b)| a == b).count()
    };
    works.windows(2).map(common).min().unwrap_or(1).max(1)
}

impl Endpoint<'_> {
    /// The settings that can hide within the bounds.
    pub(super) fn small_settings(&self) -> Vec<Setting> {
        settings::of_weights(self.precision).chain(settings::of_cache(self.precision)).collect()
    }

    /// A digest of all that a prompt's directions depend on, apart from its tokens.
    pub(super) fn identity(&self, shared: usize) -> Result<Digest> {
        let checkpoint = self.checkpoint;
        let (config, world) = (checkpoint.config.fields()?, self.world.unwrap_or(1));
        let own = Digest::of(
            format!("{config:?} {world} {shared} {} {:?}", self.precision, self.small_settings())
                .as_bytes(),
        );
        let specs = checkpoint.layout.all(&checkpoint.config);
        let quantizers = specs.iter().flat_map(|it| it.quantizers());
        let own =
            quantizers.fold(own, |all, it| all.then(Digest::of(format!("{it:?}").as_bytes()).0));
        checkpoint
            .used
            .keys()
            .try_fold(own, |all, name| Ok(all.then(checkpoint.tensors.digest(name)?.0)))
    }

    /// Returns the directions of each request. The answers of a server that `is_wrong` would be
    /// of no use to a later run, and its fault is large enough to show in few tokens. Nothing is
    /// then cached, and nothing that is cached is computed again.
    pub(super) fn directions(&self, fixed: &[&Work], is_wrong: bool) -> Result<Vec<Directions>> {
        if fixed.is_empty() {
            return Ok(Vec::new());
        }
        let shared = shared_start(fixed);
        let (identity, format) = (self.identity(shared)?, bincode::config::standard());
        let key = |work: &Work| identity.then(Digest::of_tokens(&work.request.prompt).0);
        let read = |work: &&Work| {
            let decoded = bincode::serde::decode_from_slice(&CACHE.get(key(work))?, format);
            Some(decoded.ok()?.0)
        };
        let mut all: Vec<Directions> =
            fixed.iter().map(|it| read(it).unwrap_or_default()).collect();
        let (mut usable, mut generated) = (0, 0);
        for (work, own) in fixed.iter().zip(&all).filter(|it| !it.1.tokens.is_empty()) {
            usable += own.along(&work.tokens).len().saturating_sub(work.request.prompt.len());
            generated += work.tokens.len() - work.request.prompt.len();
        }
        let is_stale = !is_wrong && (usable as f32) < LEAST_SHARE * generated as f32;
        let is_due = |at: &usize| {
            all[*at].tokens.is_empty() || is_stale && all[*at].tokens != fixed[*at].tokens
        };
        let due = Vec::from_iter((0..fixed.len()).filter(is_due));
        let (works, sites) =
            (Vec::from_iter(due.iter().map(|at| fixed[*at])), Vec::from_iter(self.blocks()));
        let runs =
            (0..SHARED_RUNS as u64).map(|seed| Variant::SharedRounding { seed, tokens: shared });
        let variants =
            Vec::from_iter(runs.chain(self.small_settings().into_iter().map(Variant::Setting)));
        let what = "computing directions, which are cached";
        let found = self.compute_directions(what, &works, &variants, &sites)?;
        for (at, own) in due.into_iter().zip(found) {
            if !is_wrong {
                CACHE.put(key(fixed[at]), &bincode::serde::encode_to_vec(&own, format)?);
            }
            all[at] = own;
        }
        Ok(all)
    }

    /// The directions of some sites alone, which are in order. All others are empty.
    pub(super) fn directions_at(&self, works: &[&Work], sites: &[Site]) -> Result<Vec<Directions>> {
        let mut all = self.compute_directions("following up a suspect", works, &[], sites)?;
        let partials =
            self.blocks().flat_map(|it| vec![sites.contains(&it); self.world.unwrap_or(1)]);
        let is_known = Vec::from_iter(
            vec![false; SHARED_RUNS + self.small_settings().len()].into_iter().chain(partials),
        );
        for position in all.iter_mut().flat_map(|it| &mut it.positions) {
            let mut known = std::mem::take(&mut position.moves).into_iter();
            let next =
                |is_known: &bool| is_known.then(|| known.next()).flatten().unwrap_or_default();
            position.moves = is_known.iter().map(next).collect();
        }
        Ok(all)
    }

    fn compute_directions(
        &self,
        what: &'static str,
        works: &[&Work],
        variants: &[Variant],
        sites: &[Site],
    ) -> Result<Vec<Directions>> {
        let track = |work: &&Work| {
            let mut track = Track::of(&work.tokens, [&[Variant::Reference], variants].concat());
            track.branches = sites.to_vec();
            track
        };
        let begin =
            |work: &&Work| Directions { tokens: work.tokens.clone(), positions: Vec::new() };
        let mut all = Vec::from_iter(works.iter().map(begin));
        self.sweep(what, works.iter().map(track).collect(), &mut |first, tracks| {
            let head = HeadReference::whole(&self.reference())?;
            self.each(tracks.iter().zip(&mut all[first..]).collect(), |(track, own)| {
                self.positions_of(&head, track).map(|it| own.positions = it)
            })
        })?;
        Ok(all)
    }

    fn positions_of(&self, head: &HeadReference, track: &Track) -> Result<Vec<Position>> {
        let (own, mut all) = (&track.streams[0], Vec::new());
        self.all_logits(head, own, 0..own.chunks.iter().map(|it| it.rows).sum(), |_, logits| {
            all.push(Position { likeliest: Likeliest::of(logits, LIKELIEST), moves: Vec::new() });
        })?;
        let ids = Vec::from_iter(
            all.iter().map(|it| Vec::from_iter(it.likeliest.logits.iter().map(|it| it.0))),
        );
        self.some_logits(
            &track.streams,
            ids.iter().map(Vec::as_slice).enumerate(),
            |at, logits| {
                for (stream, moved) in track.streams.iter().zip(&logits).skip(1) {
                    let step = if stream.variant == Variant::LargerPartial { STEP } else { 1.0 };
                    all[at].moves.push(
                        moved.iter().zip(&logits[0]).map(|(it, own)| (it - own) / step).collect(),
                    );
                }
            },
        )?;
        Ok(all)
    }
}
