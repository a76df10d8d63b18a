//! Runs variants of the reference through the whole model, with one site's weights loaded at a time.

use std::{borrow::Cow, ops::Range};

use anyhow::Result;
use tpgate_base::{
    digest::Digest,
    ids::{Rank, Site, TokenId},
};
use tpgate_checkpoint::plan::Parallelism;
use tpgate_evidence::{cause::Setting, tap::ExpertSharding};
use tpgate_kernels::{Grid, Kernels, Perturbed, Tensor};
use tpgate_model::Positions;
use tpgate_numerics::{coarse::Coarse, seeded::SplitMix64};

use super::{Endpoint, server_rounding, ties::Routing};
use crate::{
    reference::{
        Loading, Reference,
        altered::Altered,
        blocks::{Block, Chunk, Division, Kind, State},
        head::HeadReference,
        shard_ranges::closing_width,
        unrounded::Unrounded,
    },
    sample::dot,
    settings, yardstick,
};

pub const CHUNK_ROWS: usize = 256;
/// The checkpoint is read once for as many tracks as have residuals of about this size.
const BATCH_BYTES: usize = 1 << 30;

#[derive(Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Variant {
    Reference,
    Perturbed(u64),
    /// This many leading tokens are rounded, on a grid that the seed decides.
    SharedRounding {
        seed: u64,
        tokens: usize,
    },
    Setting(Setting),
    /// It has left the reference at one block, where one partial was a step larger.
    LargerPartial,
}

/// One run of the model.
pub struct Stream {
    pub variant: Variant,
    /// The residual of each chunk. After a sweep, it is the final norm's output.
    pub chunks: Vec<Tensor>,
}

/// The runs over one sequence of tokens.
pub struct Track {
    pub tokens: Vec<TokenId>,
    pub streams: Vec<Stream>,
    /// A stream is added for each partial of these sites, in order. If there are any, the first
    /// stream must be the reference.
    pub branches: Vec<Site>,
    /// The experts that the reference chose in each chunk at this site. Its branches keep to those,
    /// so that a direction has no jumps.
    chosen: Vec<Routing>,
}

impl Track {
    pub fn of(tokens: &[TokenId], variants: impl IntoIterator<Item = Variant>) -> Self {
        let streams = variants.into_iter().map(|variant| Stream { variant, chunks: Vec::new() });
        Self {
            tokens: tokens.to_vec(),
            streams: streams.collect(),
            branches: Vec::new(),
            chosen: Vec::new(),
        }
    }

    /// Whether its first stream is the reference, and the others need that one's routing.
    fn is_led(&self) -> bool {
        let is_reference = self.streams[0].variant == Variant::Reference;
        !self.branches.is_empty() || is_reference && self.streams.len() > 1
    }
}

impl Stream {
    /// All of its rows, one after the other.
    pub fn read(&self, k: &dyn Kernels) -> Result<Vec<f32>> {
        Ok(self.chunks.iter().map(|it| k.read(it)).collect::<Result<Vec<_>>>()?.concat())
    }

    /// Rounds rows of the embedding or of the head. Only one type is usually applied to those too.
    fn round_table(&self, rows: &mut [f32], width: usize) {
        if let Loading::Rounded(to @ Coarse::Q8_0) = self.loading() {
            to.round_all(rows, width);
        }
    }

    fn loading(&self) -> Loading {
        match self.variant {
            Variant::Setting(Setting::Weights(coarse)) => Loading::Rounded(coarse),
            _ => Loading::Resident,
        }
    }
}

/// It is given each batch of finished tracks, with the index of the first.
pub type Finish<'a> = &'a mut dyn FnMut(usize, Vec<Track>) -> Result<()>;

impl Endpoint<'_> {
    pub(super) fn blocks(&self) -> impl Iterator<Item = Site> {
        self.checkpoint.config.sites(false).into_iter().filter(|it| it.layer.is_some())
    }

    /// Engines divide a block evenly where they can, and experts by their rows unless told otherwise.
    fn division(&self, site: Site, world: usize) -> Division {
        let parallelism = Parallelism { world, expert_parallel: false };
        let sharded = Reference { parallelism, ..self.reference() };
        let total = closing_width(&self.checkpoint.config, site).filter(|it| it % world == 0);
        let of_rank = |rank: usize| match total {
            Some(total) => Some(rank * total / world..(rank + 1) * total / world),
            None => sharded.columns(site, Rank(rank)),
        };
        Division {
            world,
            columns: (0..world).map(of_rank).collect(),
            experts: ExpertSharding::Rows,
            replicas: 1,
        }
    }

    /// How many rows a track's streams have at the end of a sweep.
    pub(super) fn rows(&self, track: &Track) -> usize {
        track.tokens.len() * (track.streams.len() + track.branches.len() * self.world.unwrap_or(1))
    }

    pub(super) fn sweep(
        &self,
        what: &'static str,
        tracks: Vec<Track>,
        finish: Finish,
    ) -> Result<()> {
        tracing::info!(rows = tracks.iter().map(|it| self.rows(it)).sum::<usize>(), "{what}");
        let (blocks, mut batches, mut bytes) = (self.blocks().count(), Vec::<Vec<Track>>::new(), 0);
        for track in tracks {
            let own = self.rows(&track) * self.checkpoint.config.hidden_size * size_of::<f32>();
            match batches.last_mut().filter(|_| bytes + own <= BATCH_BYTES) {
                Some(batch) => (bytes, ()) = (bytes + own, batch.push(track)),
                None => (bytes, ()) = (own, batches.push(vec![track])),
            }
        }
        let (steps, mut first) = (batches.len() * blocks, 0);
        for (index, mut batch) in batches.into_iter().enumerate() {
            self.run_on_workers(&mut batch, &|at| {
                (self.progress)(what, index * blocks + at, steps)
            })?;
            let count = batch.len();
            finish(first, batch)?;
            first += count;
        }
        Ok(())
    }

    /// Takes some tracks through the whole model, here. `progress` is given each block's index.
    pub(super) fn run_tracks(
        &self,
        tracks: &mut [&mut Track],
        progress: &dyn Fn(usize),
    ) -> Result<()> {
        if tracks.is_empty() {
            return Ok(());
        }
        for Track { tokens, streams, .. } in tracks.iter_mut() {
            for stream in streams {
                let round =
                    |rows: &mut [f32]| stream.round_table(rows, self.checkpoint.config.hidden_size);
                let embed = |tokens| self.reference().embed(tokens, self.precision, round);
                stream.chunks = tokens.chunks(CHUNK_ROWS).map(embed).collect::<Result<_>>()?;
            }
        }
        for (at, site) in self.blocks().enumerate() {
            progress(at);
            self.advance_all(tracks, site, at)?;
        }
        let norm = HeadReference::load(&self.reference(), &[])?.norm;
        for chunk in tracks.iter_mut().flat_map(|it| &mut it.streams).flat_map(|it| &mut it.chunks)
        {
            *chunk = norm.apply(self.kernels, chunk)?;
        }
        Ok(())
    }

    /// Takes all streams through the block at `site`, which has this index among the blocks.
    fn advance_all(&self, batch: &mut [&mut Track], site: Site, index: usize) -> Result<()> {
        let _span = tracing::debug_span!("probe", %site).entered();
        let load = |world, loading| {
            Block::load(&self.reference(), site, self.division(site, world), loading)
        };
        let lengths =
            Vec::from_iter(batch.iter().map(|it| usize::from(it.is_led())..it.streams.len()));
        let branching = Vec::from_iter(batch.iter_mut().filter(|it| it.is_led()));
        if !branching.is_empty() {
            let block = load(self.world.unwrap_or(1), Loading::Resident)?;
            self.each(branching, |track| {
                let branches;
                (branches, track.chosen) = self.advance(
                    &block,
                    index,
                    &mut track.streams[0],
                    &[],
                    track.branches.contains(&site),
                )?;
                track.streams.extend(branches);
                Ok(())
            })?;
        }
        let mut rest = Vec::new();
        for (Track { streams, chosen, .. }, own) in batch.iter_mut().zip(lengths) {
            let own = streams[own].iter_mut();
            rest.extend(own.map(|stream| (stream, &chosen[..])));
        }
        let mut by_loading = Vec::new();
        while let Some(loading) = rest.first().map(|(stream, _)| stream.loading()) {
            let alike = rest.extract_if(.., |it| it.0.loading() == loading);
            by_loading.push((loading, Vec::from_iter(alike)));
        }
        self.each(by_loading, |(loading, alike)| {
            let block = load(1, loading)?;
            self.each(alike, |(stream, chosen)| {
                self.advance(&block, index, stream, chosen, false).map(drop)
            })
        })
    }

    /// Returns the stream's branches at this block if it `branches`, and the experts that it chose.
    fn advance(
        &self,
        block: &Block,
        index: usize,
        stream: &mut Stream,
        given: &[Routing],
        branches: bool,
    ) -> Result<(Vec<Stream>, Vec<Routing>)> {
        let (mut config, mut altered, mut perturbed) =
            (Cow::Borrowed(&self.checkpoint.config), None, None);
        let unrounded = Unrounded(self.kernels);
        match stream.variant {
            // A wrong window is one of the layers that have a window.
            Variant::Setting(Setting::Window(_))
                if config.attention_at(block.site).is_some_and(|it| it.window.is_none()) => {}
            Variant::Setting(setting) => {
                settings::apply(setting, config.to_mut());
                altered = Some(Altered(&unrounded, setting));
            }
            Variant::Perturbed(seed) => {
                let seed = Digest(seed).then(index as u64).0;
                perturbed = Some(yardstick::perturbed(
                    self.kernels,
                    server_rounding(self.precision).in_fp32(self.precision),
                    seed,
                ));
            }
            Variant::SharedRounding { seed, tokens } => {
                // A type's values are between one and two of its largest roundings apart.
                let (step, tokens) =
                    (1.5 * server_rounding(self.precision).size, [tokens, stream.chunks[0].rows]);
                let offset = SplitMix64(Digest(seed).then(index as u64).0).unit();
                perturbed = Some(Perturbed::on_grid(self.kernels, Grid { step, offset, tokens }));
            }
            Variant::Reference | Variant::LargerPartial => {}
        }
        let reference = &self.reference().on(altered.as_ref().map_or(&unrounded, |it| it));
        let new = |_| Stream { variant: Variant::LargerPartial, chunks: Vec::new() };
        let mut added = Vec::from_iter(block.ranks.iter().filter(|_| branches).map(new));
        let (mut state, mut chosen) = (State::default(), Vec::new());
        for (at, x) in stream.chunks.iter_mut().enumerate() {
            let positions = &Positions::new(&config, at * CHUNK_ROWS..at * CHUNK_ROWS + x.rows);
            let (blocks, perturbed) = (std::slice::from_ref(block), perturbed.as_ref());
            let chunk = Chunk { reference, blocks, positions, cache: None, perturbed };
            let mut own = Routing::default();
            state.chosen = match (&block.kind, stream.variant, given.get(at)) {
                (Kind::Experts(experts), Variant::Reference, _) => {
                    own =
                        Routing::of_reference(chunk.kernels(), experts, x, self.rounding().tie())?;
                    own.chosen.clone()
                }
                (Kind::Experts(experts), Variant::Perturbed(seed), Some(given)) => {
                    let place = Digest(index as u64).then(at as u64);
                    Some(given.of_run(chunk.kernels(), experts, x, (seed, place))?)
                }
                (_, Variant::LargerPartial, Some(given)) => given.chosen.clone(),
                _ => None,
            };
            let terms = chunk.partials(0, x, &mut state)?;
            let sum = chunk.add(0, x, &terms)?;
            for (branch, term) in added.iter_mut().zip(&terms) {
                branch.chunks.push(chunk.with_larger(0, &sum, term)?);
            }
            *x = sum.after;
            chosen.push(own);
        }
        Ok((added, chosen))
    }

    /// Passes on the logits of the whole vocabulary at some positions of a finished stream.
    pub(super) fn all_logits(
        &self,
        head: &HeadReference,
        stream: &Stream,
        positions: Range<usize>,
        mut each: impl FnMut(usize, &[f32]),
    ) -> Result<()> {
        const ROWS: usize = 64;
        let (k, config) = (self.kernels, &self.checkpoint.config);
        let hidden = k.stack(&stream.chunks)?;
        for first in positions.clone().step_by(ROWS) {
            let x = k.take_rows(&hidden, first..positions.end.min(first + ROWS))?;
            let mut logits = head.logits(&self.reference(), &(0..config.vocab_size), &x)?;
            config.finish_logits(&mut logits);
            (first..).zip(logits.chunks_exact(config.vocab_size)).for_each(|(at, it)| each(at, it));
        }
        Ok(())
    }

    /// For each of some positions, passes on the logits of some ids in each finished stream.
    pub(super) fn some_logits<'i>(
        &self,
        streams: &[Stream],
        wanted: impl Iterator<Item = (usize, &'i [TokenId])>,
        mut each: impl FnMut(usize, Vec<Vec<f32>>),
    ) -> Result<()> {
        let (reference, config) = (self.reference(), &self.checkpoint.config);
        let hidden = streams.iter().map(|it| it.read(self.kernels)).collect::<Result<Vec<_>>>()?;
        for (position, ids) in wanted {
            let (rows, width) = (reference.rows_of(Site::LOGITS, ids)?, config.hidden_size);
            let of_stream = |(stream, all): (&Stream, &Vec<f32>)| {
                let mut rows = rows.clone();
                stream.round_table(&mut rows, width);
                let logit = |row| dot(row, &all[position * width..][..width]) as f32;
                let mut logits = Vec::from_iter(rows.chunks_exact(width).map(logit));
                config.finish_logits(&mut logits);
                logits
            };
            each(position, streams.iter().zip(&hidden).map(of_stream).collect());
        }
        Ok(())
    }
}
