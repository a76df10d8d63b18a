//! Follows each request through the steps, and finds the rows that its tokens attended to.

use std::{borrow::Cow, collections::BTreeMap};

use tpgate_base::ids::{Layer, Site, TokenId};

use super::{
    Adapter, Extent, Sampler, Segment, Step, TapJournal,
    journal::Event,
    passes::{Fed, RowTable, UNRECORDED, extend_digest, first_digest},
    records::{CachedInLayers, NewRequest, Sampled},
};

/// One computation of a request, from position 0 on. A request has several if it was preempted.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pass {
    /// The row that computed each position.
    pub rows: Vec<usize>,
    pub tokens: Vec<TokenId>,
    /// The earlier rows belong to another request or pass, and are checked there.
    pub first_own: usize,
    /// Whether it began with a hit in the prefix cache.
    pub after_cache_hit: bool,
    /// The rows from `first_own` up to this position were read from the cache at that hit.
    pub loaded_end: usize,
    /// An engine may keep some layers in blocks of their own, which other requests have filled.
    pub other_prefixes: Vec<OtherPrefix>,
}

/// Some layers, and the rows behind their first positions.
pub type OtherPrefix = (Vec<Layer>, Vec<usize>);

impl Pass {
    /// The rows that a site attended to.
    pub fn rows_at(&self, site: Site) -> Cow<'_, [usize]> {
        let own =
            self.other_prefixes.iter().find(|it| site.layer.is_some_and(|own| it.0.contains(&own)));
        own.map_or(Cow::Borrowed(&self.rows), |(_, prefix)| {
            let shared = prefix.len().min(self.rows.len());
            [&prefix[..shared], &self.rows[shared..]].concat().into()
        })
    }

    /// The first position that the engine computed in this pass.
    pub fn first_computed(&self) -> usize {
        self.first_own.max(self.loaded_end)
    }

    /// Whether the recording has the rows of its cached prefix, without which attention cannot be
    /// computed again.
    pub fn has_prefix(&self) -> bool {
        self.rows.first() != Some(&UNRECORDED)
    }
}

/// A token that the engine chose.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choice {
    pub position: usize,
    pub token: TokenId,
    /// The row whose logits it was chosen from, if they were recorded.
    pub row: Option<usize>,
}

/// A position at which the model was not given the request's token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WrongToken {
    pub position: usize,
    pub expected: TokenId,
    /// The token that was fed, or `None` if the position came from the prefix cache.
    pub fed: Option<TokenId>,
}

/// Where the engine lost its place in a request whose prompt is known.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LostPlace {
    /// It never computed this position.
    Skipped(usize),
    /// In place of going on from this position, it started again from 0 without its cache.
    Restarted(usize),
}

/// Why the recording has only a part of a request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Partial {
    Cut,
    LacksPrefix,
}

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub name: String,
    pub aliases: Vec<String>,
    /// When it reached the engine's worker, in seconds since 1970.
    pub arrived: Option<f64>,
    pub prompt: Vec<TokenId>,
    /// Whether the engine stated the prompt. If not, it is inferred from what was fed.
    pub prompt_is_stated: bool,
    pub generated: Vec<TokenId>,
    /// It is absent if the tap did not know the request's settings.
    pub sampler: Option<Sampler>,
    pub adapter: Option<Adapter>,
    pub choices: Vec<Choice>,
    pub passes: Vec<Pass>,
    /// How many speculative tokens were fed and then dropped.
    pub rejected: usize,
    pub wrong_token: Option<WrongToken>,
    pub lost_place: Option<LostPlace>,
    pub partial: Option<Partial>,
    /// Why the request cannot be checked.
    pub unfollowed: Option<String>,
}

impl Request {
    /// The prompt's tokens and then the generated ones.
    pub fn tokens(&self) -> Vec<TokenId> {
        [&self.prompt[..], &self.generated].concat()
    }

    /// Its name, and the ids that its client may know it by.
    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.aliases.iter().chain([&self.name])
    }

    /// The rows that it computed itself.
    pub fn own_rows(&self) -> impl Iterator<Item = usize> + Clone {
        self.passes.iter().flat_map(|pass| &pass.rows[pass.first_own..]).copied()
    }
}

/// A request's records, while the journal is being read.
struct Records<'a> {
    new: &'a NewRequest,
    segments: Vec<Fed<'a>>,
    /// The row that holds each position now.
    rows: Vec<usize>,
    /// The latest row with logits at each position.
    logits: BTreeMap<usize, usize>,
    choices: Vec<Choice>,
    unfollowed: Option<String>,
    /// The first position that was left out.
    skipped: Option<usize>,
    /// Whether some rank lacks some of its rows, so that the rest are not used.
    is_cut: bool,
    has_ended: bool,
}

/// The requests of a journal, as far as `extent` has their rows.
pub fn follow(journal: &TapJournal, extent: &Extent) -> Vec<Request> {
    let mut all = Vec::from_iter(journal.requests.iter().map(|new| new.as_ref().map(Records::new)));
    let mut table = RowTable::new();
    for event in &journal.events {
        match event {
            Event::Unfollowed(index, why) => all[*index].iter_mut().for_each(|it| it.give_up(why)),
            Event::Sampled(index, new) => all[*index].iter_mut().for_each(|it| it.sampled(new)),
            Event::Ended(index) => all[*index].iter_mut().for_each(|it| it.has_ended = true),
            Event::Step(first_row, requests) => {
                // A step is gone if any of its requests was dropped.
                let Some(step) = journal.step_from(*first_row) else {
                    for index in requests {
                        all[*index].iter_mut().for_each(|it| it.is_cut = true);
                    }
                    continue;
                };
                let end = step.first_row + extent.rows_of(step);
                for (index, segment, first_row) in in_order_of_use(step, requests) {
                    let Some(records) = all[index].as_mut() else { continue };
                    let count = segment.tokens.len().min(end.saturating_sub(first_row));
                    records.feed(journal, segment, first_row..first_row + count, &mut table);
                    records.is_cut |= count < segment.tokens.len();
                }
            }
        }
    }
    all.into_iter().flatten().map(|records| records.finish(&table)).collect()
}

/// A step's segments with their requests and first rows. One that fills a cache block precedes one
/// that hits it.
fn in_order_of_use<'a>(step: &'a Step, requests: &[usize]) -> Vec<(usize, &'a Segment, usize)> {
    let (mut segments, mut row) = (Vec::new(), step.first_row);
    for (segment, &request) in step.segments.iter().zip(requests) {
        segments.push((request, segment, row));
        row += segment.tokens.len();
    }
    segments.sort_by_key(|(_, segment, _)| segment.start);
    segments
}

/// The rows of a segment's cached prefix. It is empty unless the segment names rows that the engine
/// had, and enough of them.
fn cached_rows(
    journal: &TapJournal,
    segment: &Segment,
    runs: &[(usize, usize)],
    table: &RowTable,
) -> Vec<usize> {
    let named = runs.iter().flat_map(|&(first, count)| first..first + count);
    let rows = Vec::from_iter(named.take(segment.start));
    let exist =
        rows.len() == segment.start && rows.iter().all(|row| *row < journal.ending.served.tokens);
    match (segment.prefix_is_unrecorded, exist) {
        (false, false) => Vec::new(),
        (false, true) if rows.iter().all(|row| table.contains_key(row)) => rows,
        _ => vec![UNRECORDED; segment.start],
    }
}

impl<'a> Records<'a> {
    fn new(new: &'a NewRequest) -> Self {
        let (segments, rows, logits, choices, unfollowed, skipped) = Default::default();
        let (is_cut, has_ended) = (false, false);
        Self { new, segments, rows, logits, choices, unfollowed, skipped, is_cut, has_ended }
    }

    fn give_up(&mut self, why: &str) {
        self.unfollowed.get_or_insert_with(|| why.to_owned());
    }

    fn is_followed(&self) -> bool {
        !self.is_cut && self.unfollowed.is_none() && self.skipped.is_none()
    }

    /// `rows` are those of the segment that all ranks have recorded.
    fn feed(
        &mut self,
        journal: &TapJournal,
        segment: &'a Segment,
        rows: std::ops::Range<usize>,
        table: &mut RowTable,
    ) {
        if rows.is_empty() || !self.is_followed() {
            return;
        }
        let (start, mut cached) =
            (segment.start, cached_rows(journal, segment, &segment.cached, table));
        let of_layers = |it: &CachedInLayers| {
            (it.layers.clone(), cached_rows(journal, segment, &it.cached, table))
        };
        let mut other_prefixes = Vec::from_iter(segment.cached_in_layers.iter().map(of_layers));
        if let Some((_, unknown)) =
            other_prefixes.iter().find(|it| it.1.first().is_none_or(|row| *row == UNRECORDED))
        {
            (cached, other_prefixes) = (unknown.clone(), Vec::new());
        }
        let is_hit = !segment.cached.is_empty() || segment.prefix_is_unrecorded;
        if is_hit {
            self.rows.clone_from(&cached);
        }
        if let seen = self.rows.len()
            && seen < start
        {
            if self.new.prompt.is_some() && !self.segments.is_empty() && !is_hit {
                self.skipped = Some(seen);
                return;
            }
            return self.give_up(&format!(
                "it goes on from position {start}, but the tap did not see position {seen} computed"
            ));
        }
        self.rows.truncate(start);
        let before = self.rows.last().and_then(|row| table.get(row));
        let mut digest = before.map_or(first_digest(&self.new.adapter), |(_, digest)| *digest);
        let tokens = &segment.tokens[..rows.len()];
        for (row, &token) in rows.clone().zip(tokens) {
            digest = extend_digest(digest, token);
            table.insert(row, (token, digest));
            if journal.has_logits(row) {
                self.logits.insert(self.rows.len(), row);
            }
            self.rows.push(row);
        }
        self.segments.push(Fed {
            start,
            tokens,
            first_row: rows.start,
            cached,
            loaded: segment.loaded,
            has_gaps: segment.has_gaps,
            other_prefixes,
        });
    }

    fn sampled(&mut self, sampled: &Sampled) {
        if !self.is_followed() {
            return;
        }
        let first = self.new.prompt.as_ref().map(Vec::len);
        let kept = first.and_then(|first| sampled.start.checked_sub(first));
        let Some(kept) = kept.filter(|kept| *kept <= self.choices.len() && sampled.start > 0)
        else {
            let start = sampled.start;
            return self.give_up(&format!("its token at position {start} follows no known token"));
        };
        self.choices.truncate(kept);
        for (position, &token) in (sampled.start..).zip(&sampled.tokens) {
            let row = position.checked_sub(1).and_then(|at| self.logits.get(&at)).copied();
            self.choices.push(Choice { position, token, row });
        }
    }

    /// Generated tokens are fed one at a time, unless they are drafts, of which some get dropped.
    fn inferred_prompt_len(&self) -> usize {
        let end = |index: usize| self.segments[index].end();
        let is_chunk = |index: &usize| *index == 0 || self.segments[*index].tokens.len() > 1;
        let count = self.segments.len();
        let last_chunk = match (1..count).find(|&at| self.segments[at].start < end(at - 1)) {
            Some(rewind) => (0..(rewind - 1).max(1)).take_while(is_chunk).last(),
            None => (0..count).rfind(is_chunk),
        };
        last_chunk.map_or(0, end).min(self.rows.len())
    }

    fn lost_place(&self, request: &Request) -> Option<LostPlace> {
        let prompt = self.new.prompt.as_ref()?;
        let stops_short = request.partial != Some(Partial::Cut) && self.rows.len() < prompt.len();
        // Starting again is right if the same tokens are fed again, as after a preemption.
        let tokens = request.tokens();
        let is_lost = |pair: &&[Fed]| {
            let differs = pair[1].tokens.iter().zip(&tokens).any(|(fed, token)| fed != token);
            pair[1].start == 0 && (differs || stops_short)
        };
        let restart = self.segments.windows(2).find(is_lost);
        let skipped = self.skipped.or(stops_short.then_some(self.rows.len()));
        // An engine that closes the gap feeds wrong tokens from there on, and then ends early.
        let skipped = skipped.filter(|at| request.wrong_token.is_none_or(|it| it.position >= *at));
        restart.map(|pair| LostPlace::Restarted(pair[0].end())).or(skipped.map(LostPlace::Skipped))
    }

    fn finish(mut self, table: &RowTable) -> Request {
        let token_of = |row: &usize| table.get(row).map(|it| it.0).unwrap_or_default();
        let fed: Vec<TokenId> = self.rows.iter().map(token_of).collect();
        let prompt = self.new.prompt.clone();
        let prompt = prompt.unwrap_or_else(|| fed[..self.inferred_prompt_len()].to_vec());
        let lacks_prefix = self.segments.iter().any(|it| it.cached.first() == Some(&UNRECORDED));
        let partial = (self.is_cut || !self.has_ended).then_some(Partial::Cut);
        let generated = match &self.choices[..] {
            [] => fed.get(prompt.len()..).unwrap_or_default().to_vec(),
            choices => choices.iter().map(|choice| choice.token).collect(),
        };
        if partial.is_some() {
            self.choices.truncate(self.choices.iter().take_while(|it| it.row.is_some()).count());
        }
        let mut request = Request {
            name: self.new.name.clone(),
            aliases: self.new.aliases.clone(),
            arrived: self.new.time,
            prompt,
            prompt_is_stated: self.new.prompt.is_some(),
            generated,
            sampler: self.new.sampling.clone(),
            adapter: self.new.adapter.clone(),
            choices: std::mem::take(&mut self.choices),
            unfollowed: self.unfollowed.take(),
            partial: partial.or(lacks_prefix.then_some(Partial::LacksPrefix)),
            ..Request::default()
        };
        if request.unfollowed.is_none() {
            request.divide_into_passes(&self.segments, table);
            request.lost_place = self.lost_place(&request);
        }
        request
    }
}
