//! The records of a tap's journal.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    ops::Range,
    sync::{Arc, OnceLock},
};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use tpgate_base::{
    digest::Digest,
    ids::{MAX_POSITIONS, Site, TokenId},
};
use tpgate_numerics::projection::Projection;

use super::layout::{Entry, Layout};
use crate::trace::site_of_module;

/// The keys of a line that only a tap writes.
#[derive(Deserialize)]
pub struct Line {
    pub tap: Option<Setup>,
    pub request: Option<NewRequest>,
    pub unfollowed: Option<Unfollowed>,
    pub layout: Option<Vec<Entry>>,
    pub step: Option<Step>,
    pub sampled: Option<Sampled>,
    pub stopped: Option<String>,
    pub ending: Option<Ending>,
}

#[derive(Deserialize)]
pub struct Setup {
    #[serde(default)]
    key: u32,
    trace_tokens: Option<usize>,
    #[serde(default)]
    scaled_logits: bool,
    shards: BTreeMap<String, Shard>,
    checkpoint: Option<EngineCheckpoint>,
}

/// A rank's part of a closing projection's input columns, or of the vocabulary.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Shard {
    /// Without it, the ranks' parts follow each other in rank order.
    pub first: Option<u32>,
    pub width: u32,
    /// Whether the projection has a bias.
    #[serde(default)]
    pub bias: bool,
}

/// The checkpoint that the engine loaded.
#[derive(Clone, Debug, Deserialize)]
pub struct EngineCheckpoint {
    /// A folder, or a hub id with its commit.
    pub model: String,
    /// Where its files were on the rank's host.
    pub folder: Option<String>,
    /// The digests of some of its tensors, as the files have them. Each rank takes a share.
    #[serde(default)]
    pub digests: BTreeMap<String, Digest>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct NewRequest {
    pub name: String,
    pub prompt: Option<Vec<TokenId>>,
    #[serde(default)]
    pub greedy: bool,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Unfollowed {
    pub request: String,
    pub why: String,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Sampled {
    pub request: String,
    /// The position of the first token.
    pub start: usize,
    pub tokens: Vec<TokenId>,
}

/// How the recording ended.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Ending {
    /// Whether a signal ended it, perhaps in the middle of a step.
    pub interrupted: bool,
    /// Whether the tap had not been closed, because its process was killed or is still running.
    pub open: bool,
    pub unrecorded: Unrecorded,
}

/// What the engine did after the tap's budget was spent.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct Unrecorded {
    pub requests: usize,
    pub tokens: usize,
}

/// Consecutive tokens of one request in one step.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Segment {
    pub request: String,
    pub start: usize,
    pub tokens: Vec<TokenId>,
    /// After a cache hit, the rows that computed the positions before `start`, as pairs of a first
    /// row and a count.
    #[serde(default)]
    pub cached: Vec<(u32, u32)>,
}

/// One forward pass. It has a row for each token of its segments, and rows are numbered from 0
/// through the whole journal.
#[derive(Clone, Debug, Deserialize)]
pub struct Step {
    pub segments: Vec<Segment>,
    /// How many rows were recorded. In the step that spends the budget, that is not all of them.
    pub rows: usize,
    /// The rows that have logits, counted from the step's first.
    #[serde(default)]
    pub logits: Vec<usize>,
    pub(super) offset: u64,
    pub(super) digest: Digest,
    #[serde(skip)]
    pub first_row: usize,
    #[serde(skip)]
    pub(super) layout: usize,
}

impl Step {
    pub fn tokens(&self) -> usize {
        self.segments.iter().map(|segment| segment.tokens.len()).sum()
    }

    /// A row's place among those that have logits.
    pub(super) fn logit_index(&self, row: usize) -> Option<usize> {
        let sorted = self.logits.binary_search(&row).ok();
        sorted.or_else(|| self.logits.iter().position(|listed| *listed == row))
    }
}

#[derive(Clone, Debug)]
pub(super) enum Event {
    Request(NewRequest),
    Unfollowed(Unfollowed),
    Step(usize),
    Sampled(Sampled),
}

/// How many rows all the ranks of a run have recorded.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Extent {
    pub rows: usize,
    /// Whether the engine went on after them, or was stopped in the middle of its work.
    pub is_cut: bool,
}

#[derive(Clone, Default)]
pub struct TapJournal {
    /// The key of the sketches.
    pub key: u32,
    /// Whether the logits are known to be recorded after the model's `logits_scaling`.
    pub scaled_logits: bool,
    pub checkpoint: Option<EngineCheckpoint>,
    pub steps: Vec<Step>,
    /// The budget that was spent, if one was.
    pub stopped: Option<String>,
    pub ending: Ending,
    pub(super) trace_tokens: usize,
    pub(super) shards: BTreeMap<Site, Shard>,
    pub(super) events: Vec<Event>,
    pub(super) layouts: Vec<Layout>,
    current_layout: Option<usize>,
    pub(super) file: Option<Arc<File>>,
    /// For tensors that were stored whole, where a sketch would have done.
    pub(super) projection: OnceLock<Projection>,
}

impl TapJournal {
    /// Takes in a line. `journal` is `None` until the `tap` record has been read.
    pub(crate) fn add(journal: &mut Option<Self>, line: Line) -> Result<()> {
        if let Some(Setup { key, trace_tokens, scaled_logits, shards, checkpoint }) = line.tap {
            ensure!(journal.is_none(), "a second `tap`");
            let at_site = |(module, shard): (String, Shard)| Ok((site_of_module(&module)?, shard));
            let shards = shards.into_iter().map(at_site).collect::<Result<_>>()?;
            let trace_tokens = trace_tokens.unwrap_or(512);
            *journal = Some(Self {
                key,
                trace_tokens,
                scaled_logits,
                shards,
                checkpoint,
                ..Self::default()
            });
        }
        let Some(journal) = journal else {
            ensure!(line.step.is_none() && line.request.is_none(), "no `tap` comes before it");
            return Ok(());
        };
        journal.events.extend(line.request.map(Event::Request));
        journal.events.extend(line.unfollowed.map(Event::Unfollowed));
        journal.events.extend(line.sampled.map(Event::Sampled));
        journal.stopped = journal.stopped.take().or(line.stopped);
        journal.ending = line.ending.unwrap_or(journal.ending);
        if let Some(layout) = line.layout.map(Layout::new).transpose()? {
            let known = journal.layouts.iter().position(|known| *known == layout);
            journal.current_layout = known.or(Some(journal.layouts.len()));
            journal.layouts.extend(known.is_none().then_some(layout));
        }
        line.step.map_or(Ok(()), |step| journal.add_step(step))
    }

    fn add_step(&mut self, mut step: Step) -> Result<()> {
        let follows_whole_step = self.steps.last().is_none_or(|last| last.rows == last.tokens());
        ensure!(follows_whole_step, "only the last step may have fewer `rows` than tokens");
        ensure!(
            (1..=step.tokens()).contains(&step.rows),
            "`rows` must be from 1 to the number of tokens in `segments`"
        );
        ensure!(step.logits.iter().all(|row| *row < step.rows), "`logits` must be below `rows`");
        ensure!(
            step.segments.iter().all(|it| it.start <= MAX_POSITIONS && !it.tokens.is_empty()),
            "each of `segments` needs `tokens`, and a `start` that a model can have"
        );
        step.layout = self.current_layout.context("no `layout` comes before it")?;
        step.first_row = self.rows();
        self.events.push(Event::Step(self.steps.len()));
        self.steps.push(step);
        Ok(())
    }

    pub fn rows(&self) -> usize {
        self.steps.last().map_or(0, |step| step.first_row + step.rows)
    }

    /// The sites that the engine has, in the order in which they run.
    pub fn sites(&self) -> Vec<Site> {
        let keys = self.layouts.iter().flat_map(|layout| layout.slots.keys());
        Vec::from_iter(BTreeSet::from_iter(
            keys.map(|key| key.0).chain(self.shards.keys().copied()),
        ))
    }

    /// The columns that each rank holds at a site, given all the journals in rank order. `total` is
    /// the whole model's number of them, if it is known. Each rank may hold them all.
    pub fn columns(ranks: &[&Self], site: Site, total: Option<usize>) -> Option<Vec<Range<usize>>> {
        let mut end = 0;
        let of_rank = |journal: &&Self| {
            let Shard { first, width, .. } = *journal.shards.get(&site)?;
            let is_whole = total.is_some_and(|total| width as usize >= total);
            let first = first.map_or(if is_whole { 0 } else { end }, |first| first as usize);
            end = first + width as usize;
            Some(first..end)
        };
        ranks.iter().map(of_rank).collect()
    }
}
