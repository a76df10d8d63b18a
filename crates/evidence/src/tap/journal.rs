//! One rank's journal, with the requests that its recording still holds.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    fs::File,
    ops::Range,
    sync::{Arc, OnceLock},
};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};
use tpgate_base::ids::{MAX_POSITIONS, Site};
use tpgate_numerics::projection::Projection;

use super::{
    Arithmetic, CacheSetup, EngineCheckpoint, Replica, Reread, Sampler, Step,
    layout::Layout,
    records::{Ending, Line, NewRequest, Sampled, Setup, Shard},
};
use crate::trace::site_of_module;

/// Row numbers are kept far enough below the largest integer that sums of them cannot overflow.
const MAX_ROW: usize = 1 << 53;

/// A record about a request, which is given by its index.
#[derive(Clone, Debug)]
pub(super) enum Event {
    Unfollowed(usize, String),
    /// The first row of a step, and the request of each of its segments.
    Step(usize, Vec<usize>),
    Sampled(usize, Sampled),
    Ended(usize),
}

/// The rows that all the ranks of a run have recorded: how many, by the first row of their step.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Extent(BTreeMap<usize, usize>);

impl Extent {
    pub fn common(ranks: &[&TapJournal]) -> Self {
        let shared = |step: &Step| {
            let own = |rank: &&TapJournal| rank.step_from(step.first_row).map_or(0, |it| it.rows);
            Some((step.first_row, ranks.iter().map(own).min().filter(|rows| *rows > 0)?))
        };
        Self(ranks.iter().take(1).flat_map(|first| &first.steps).filter_map(shared).collect())
    }

    pub fn rows_of(&self, step: &Step) -> usize {
        self.0.get(&step.first_row).copied().unwrap_or(0)
    }

    pub fn rows(&self) -> usize {
        self.0.values().sum()
    }
}

#[derive(Clone, Default)]
pub struct TapJournal {
    /// The key of the sketches.
    pub key: u32,
    /// Whether the logits are known to be recorded after the model's `logits_scaling`.
    pub scaled_logits: bool,
    pub checkpoint: Option<EngineCheckpoint>,
    /// The engine's own settings, which take the place of those in the checkpoint's config.
    pub config: Option<Map<String, Value>>,
    /// It is there if only the KV cache, the last hidden states and the largest logits are recorded.
    pub cache: Option<CacheSetup>,
    /// The layer with which its pipeline stage begins.
    pub first_layer: usize,
    pub replica: Option<Replica>,
    /// In the order of their rows.
    pub steps: Vec<Step>,
    /// Whether the tap stopped at its budget, as it did in version 3.
    pub has_stopped: bool,
    /// Why the engine went on unrecorded, if it could no longer be audited.
    pub unrecorded: Option<String>,
    pub ending: Ending,
    pub(super) trace_tokens: usize,
    pub(super) shards: BTreeMap<Site, Shard>,
    /// A request that was dropped is `None`.
    pub(super) requests: Vec<Option<NewRequest>>,
    pub(super) events: Vec<Event>,
    pub(super) layouts: Vec<Layout>,
    pub(super) arithmetics: Vec<Arithmetic>,
    pub(super) rereads: HashMap<String, Vec<Reread>>,
    by_name: HashMap<String, usize>,
    current_layout: Option<usize>,
    pub(super) file: Option<Arc<File>>,
    /// For tensors that were stored whole, where a sketch would have done.
    pub(super) projection: OnceLock<Projection>,
}

impl TapJournal {
    /// Takes in a line. `journal` is `None` until the `tap` record has been read.
    pub(crate) fn add(journal: &mut Option<Self>, mut line: Line) -> Result<()> {
        if let Some(setup) = line.tap.take() {
            ensure!(journal.is_none(), "a second `tap`");
            *journal = Some(Self::new(setup)?);
        }
        if let Some(journal) = journal {
            return journal.add_line(line);
        }
        let needs_it = line.step.is_some() || line.request.is_some() || line.model.is_some();
        ensure!(!needs_it, "no `tap` comes before it");
        Ok(())
    }

    fn new(setup: Setup) -> Result<Self> {
        let Setup { key, trace_tokens, scaled_logits, shards, checkpoint, config, .. } = setup;
        let at_site = |(module, shard): (String, Shard)| Ok((site_of_module(&module)?, shard));
        Ok(Self {
            key,
            trace_tokens: trace_tokens.unwrap_or(512),
            scaled_logits,
            shards: shards.into_iter().map(at_site).collect::<Result<_>>()?,
            checkpoint,
            config,
            cache: setup.cache,
            first_layer: setup.first_layer,
            replica: setup.replica,
            ..Self::default()
        })
    }

    fn find(&self, name: &str) -> Result<usize> {
        self.by_name.get(name).copied().with_context(|| format!("no `request` is named {name:?}"))
    }

    fn add_line(&mut self, line: Line) -> Result<()> {
        if let Some(mut new) = line.request {
            let earlier = self.by_name.insert(new.name.clone(), self.requests.len());
            ensure!(earlier.is_none(), "a second `request` named {:?}", new.name);
            new.sampling = new.sampling.or(new.greedy.then(Sampler::default));
            self.requests.push(Some(new));
        }
        if let Some(it) = line.unfollowed {
            self.events.push(Event::Unfollowed(self.find(&it.request)?, it.why));
        }
        if let Some(sampled) = line.sampled {
            self.events.push(Event::Sampled(self.find(&sampled.request)?, sampled));
        }
        if let Some(reread) = line.reread {
            self.find(&reread.request)?;
            self.rereads.entry(reread.request.clone()).or_default().push(reread);
        }
        if let Some(name) = line.ended {
            self.events.push(Event::Ended(self.find(&name)?));
        }
        if let Some(name) = line.dropped {
            let index = self.find(&name)?;
            self.requests[index] = None;
            self.by_name.remove(&name);
        }
        if let Some(setup) = line.model.map(|model| model.setup) {
            let precision = setup.numerics.precision;
            self.arithmetics.push(Arithmetic { precision, ..setup.arithmetic });
        }
        self.has_stopped |= line.stopped.is_some();
        self.unrecorded = self.unrecorded.take().or(line.unrecorded);
        if let Some(ending) = line.ending {
            self.ending = ending;
        }
        if let Some(layout) = line.layout.map(Layout::new).transpose()? {
            let known = self.layouts.iter().position(|known| *known == layout);
            self.current_layout = known.or(Some(self.layouts.len()));
            self.layouts.extend(known.is_none().then_some(layout));
        }
        line.step.map_or(Ok(()), |step| self.add_step(step))
    }

    fn add_step(&mut self, mut step: Step) -> Result<()> {
        ensure!(
            (1..=step.tokens()).contains(&step.rows),
            "`rows` must be from 1 to the number of tokens in `segments`"
        );
        ensure!(step.logits.iter().all(|row| *row < step.rows), "`logits` must be below `rows`");
        ensure!(
            step.segments.iter().all(|it| it.start <= MAX_POSITIONS && !it.tokens.is_empty()),
            "each of `segments` needs `tokens`, and a `start` that a model can have"
        );
        ensure!(step.offset.is_none() || step.extents.is_empty(), "give `offset` or `extents`");
        step.layout = self.current_layout.context("no `layout` comes before it")?;
        step.arithmetic =
            self.arithmetics.len().checked_sub(1).context("no `model` comes before it")?;
        let next_row = self.steps.last().map_or(0, |last| last.first_row + last.tokens());
        step.first_row = step.stated_first_row.unwrap_or(next_row);
        let mut cached = step.segments.iter().flat_map(|segment| &segment.cached);
        ensure!(
            step.first_row < MAX_ROW && cached.all(|&(first, count)| first.max(count) < MAX_ROW),
            "a row's number is too large"
        );
        let requests = step.segments.iter().map(|segment| self.find(&segment.request));
        self.events.push(Event::Step(step.first_row, requests.collect::<Result<_>>()?));
        self.steps.push(step);
        Ok(())
    }

    /// Takes out the dropped requests' steps, once the whole journal has been read.
    pub(crate) fn finish(&mut self, schema: u32, is_sealed: bool) -> Result<()> {
        self.steps.sort_by_key(|step| step.first_row);
        let overlap = |pair: &[Step]| pair[0].first_row + pair[0].tokens() > pair[1].first_row;
        ensure!(!self.steps.windows(2).any(overlap), "two steps have rows with the same number");
        // A journal need not say what its engine served, and one without a seal cannot.
        let (served, last) = (&mut self.ending.served, self.steps.last());
        if served.steps == 0 {
            served.requests = served.requests.max(self.requests.len());
            served.steps = self.steps.len();
            served.tokens = last.map_or(0, |last| last.first_row + last.tokens());
        }
        let mut dropped = BTreeSet::new();
        for event in &self.events {
            if let Event::Step(first_row, requests) = event
                && requests.iter().any(|index| self.requests[*index].is_none())
            {
                dropped.insert(*first_row);
            }
        }
        self.steps.retain(|step| !dropped.contains(&step.first_row));
        if schema < 4 {
            super::version3::convert(self, is_sealed);
        }
        Ok(())
    }

    /// The names of the requests that the engine is done with.
    pub fn ended(&self) -> HashSet<&str> {
        let name = |event: &Event| match event {
            Event::Ended(index) => Some(self.requests[*index].as_ref()?.name.as_str()),
            _ => None,
        };
        self.events.iter().filter_map(name).collect()
    }

    /// The step that has a row.
    pub(super) fn step_with(&self, row: usize) -> Option<&Step> {
        let steps = &self.steps[..self.steps.partition_point(|step| step.first_row <= row)];
        steps.last().filter(|step| row < step.first_row + step.rows)
    }

    pub fn step_from(&self, first_row: usize) -> Option<&Step> {
        self.step_with(first_row).filter(|step| step.first_row == first_row)
    }

    pub fn has_logits(&self, row: usize) -> bool {
        self.step_with(row).is_some_and(|step| step.logit_index(row - step.first_row).is_some())
    }

    /// Whether a row is the first of its request's in a forward pass.
    pub fn begins_segment(&self, row: usize) -> bool {
        self.step_with(row).is_some_and(|step| {
            let lengths = step.segments.iter().map(|segment| segment.tokens.len());
            let mut firsts = lengths
                .scan(step.first_row, |next, length| Some(std::mem::replace(next, *next + length)));
            firsts.any(|first| first == row)
        })
    }

    /// Whether the budget has left any of the engine's tokens out.
    pub fn has_gaps(&self) -> bool {
        let recorded: usize = self.steps.iter().map(|step| step.rows).sum();
        self.has_stopped || self.ending.lost.is_some() || recorded < self.ending.served.tokens
    }

    /// The sites that the engine has, in the order in which they run.
    pub fn sites(&self) -> Vec<Site> {
        let keys = self.layouts.iter().flat_map(|layout| layout.slots.keys());
        let sites = keys.map(|key| key.0).chain(self.shards.keys().copied());
        Vec::from_iter(BTreeSet::from_iter(sites))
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
