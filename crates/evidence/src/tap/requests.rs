//! Follows each request through the steps, and finds the rows that its tokens attended to.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, ensure};
use tpgate_base::{digest::Digest, ids::TokenId};

use super::{
    Extent, Segment, Step, TapJournal,
    journal::{Event, NewRequest, Sampled},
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

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub name: String,
    pub prompt: Vec<TokenId>,
    /// Whether the engine stated the prompt. If not, it is inferred from what was fed.
    pub prompt_is_stated: bool,
    pub generated: Vec<TokenId>,
    /// Whether each choice must have had the largest logit.
    pub greedy: bool,
    pub choices: Vec<Choice>,
    pub passes: Vec<Pass>,
    /// How many speculative tokens were fed and then dropped.
    pub rejected: usize,
    pub wrong_token: Option<WrongToken>,
    /// Why the request cannot be checked.
    pub unfollowed: Option<String>,
}

/// A request's records, while the journal is being read.
struct Records<'a> {
    new: &'a NewRequest,
    /// Each segment with its recorded tokens, and its first row.
    segments: Vec<(&'a Segment, &'a [TokenId], usize)>,
    /// The row that holds each position now.
    rows: Vec<usize>,
    /// The latest row with logits at each position.
    logits: BTreeMap<usize, usize>,
    choices: Vec<Choice>,
    unfollowed: Option<String>,
}

/// For each row, its token and a digest of its sequence up to and including that token.
type RowTable = Vec<Option<(TokenId, Digest)>>;

fn extend_digest(before: Digest, token: TokenId) -> Digest {
    before.then(token.0.into())
}

fn cached_rows(segment: &Segment) -> impl Iterator<Item = usize> {
    segment.cached.iter().flat_map(|&(first, count)| (first as usize..).take(count as usize))
}

/// The requests of a journal, as far as `extent` goes. An error means that it is malformed.
pub fn follow(journal: &TapJournal, extent: Extent) -> Result<Vec<Request>> {
    let (mut all, mut by_name) = (Vec::<Records>::new(), HashMap::new());
    let mut table: RowTable = vec![None; extent.rows];
    let find = |by_name: &HashMap<&str, usize>, name: &str| {
        by_name.get(name).copied().with_context(|| format!("no `request` is named {name:?}"))
    };
    let mut has_ended = false;
    for event in &journal.events {
        match event {
            Event::Request(new) => {
                let earlier = by_name.insert(new.name.as_str(), all.len());
                ensure!(earlier.is_none(), "a second `request` named {:?}", new.name);
                all.push(Records::new(new));
            }
            Event::Unfollowed(it) => all[find(&by_name, &it.request)?].give_up(it.why.clone()),
            Event::Sampled(_) | Event::Step(_) if has_ended => {}
            Event::Sampled(sampled) => all[find(&by_name, &sampled.request)?].sampled(sampled),
            Event::Step(index) => {
                let step = &journal.steps[*index];
                let step_end = step.first_row + step.tokens();
                has_ended = step_end > extent.rows;
                for (segment, tokens, first_row) in recorded_segments(step, extent) {
                    let records = &mut all[find(&by_name, &segment.request)?];
                    records.feed(segment, tokens, (first_row, step_end), &mut table);
                    let rows = (first_row..first_row + tokens.len()).zip(segment.start..);
                    let has_logits = |row| step.logit_index(row - step.first_row).is_some();
                    let with_logits = rows.filter(|(row, _)| !has_ended && has_logits(*row));
                    records.logits.extend(with_logits.map(|(row, position)| (position, row)));
                }
            }
        }
    }
    Ok(all.into_iter().map(|records| records.finish(&table)).collect())
}

/// A step's segments, in an order in which one that fills a cache block precedes one that hits it.
fn recorded_segments(step: &Step, extent: Extent) -> Vec<(&Segment, &[TokenId], usize)> {
    let (mut segments, mut row) = (Vec::new(), step.first_row);
    for segment in &step.segments {
        let count = segment.tokens.len().min(extent.rows.saturating_sub(row));
        segments.extend((count > 0).then(|| (segment, &segment.tokens[..count], row)));
        row += segment.tokens.len();
    }
    segments.sort_by_key(|(segment, ..)| segment.start);
    segments
}

impl<'a> Records<'a> {
    fn new(new: &'a NewRequest) -> Self {
        let (segments, rows, logits, choices) = Default::default();
        Self { new, segments, rows, logits, choices, unfollowed: None }
    }

    fn give_up(&mut self, why: String) {
        self.unfollowed.get_or_insert(why);
    }

    fn feed(
        &mut self,
        segment: &'a Segment,
        tokens: &'a [TokenId],
        (first_row, step_end): (usize, usize),
        table: &mut RowTable,
    ) {
        let start = segment.start;
        if self.unfollowed.is_some() {
            return;
        }
        if !segment.cached.is_empty() {
            let known = |row: &usize| table.get(*row).is_some_and(Option::is_some);
            self.rows = cached_rows(segment).take(start).take_while(known).collect();
        }
        if self.rows.len() < start {
            // The budget may have ended before the rows that it hit, in their common step.
            let is_unrecorded = |row| (table.len()..step_end).contains(&row);
            if !cached_rows(segment).take(start).any(is_unrecorded) {
                let seen = self.rows.len();
                self.give_up(format!(
                    "it goes on from position {start}, but the tap did not see position {seen} \
                     computed"
                ));
            }
            return;
        }
        self.rows.truncate(start);
        let before = self.rows.last().and_then(|row| table[*row]);
        let mut digest = before.map(|(_, digest)| digest).unwrap_or_default();
        for (row, &token) in (first_row..).zip(tokens) {
            digest = extend_digest(digest, token);
            table[row] = Some((token, digest));
            self.rows.push(row);
        }
        self.segments.push((segment, tokens, first_row));
    }

    fn sampled(&mut self, sampled: &Sampled) {
        let first = self.new.prompt.as_ref().map(Vec::len);
        let kept = first.and_then(|first| sampled.start.checked_sub(first));
        let Some(kept) = kept.filter(|kept| *kept <= self.choices.len() && sampled.start > 0)
        else {
            let start = sampled.start;
            return self.give_up(format!("its token at position {start} follows no known token"));
        };
        self.choices.truncate(kept);
        for (position, &token) in (sampled.start..).zip(&sampled.tokens) {
            let row = position.checked_sub(1).and_then(|at| self.logits.get(&at)).copied();
            self.choices.push(Choice { position, token, row });
        }
    }

    /// Generated tokens are fed one at a time, unless they are drafts, of which some get dropped.
    fn inferred_prompt_len(&self) -> usize {
        let end = |index: usize| self.segments[index].0.start + self.segments[index].1.len();
        let is_chunk = |index: &usize| *index == 0 || self.segments[*index].1.len() > 1;
        let count = self.segments.len();
        let last_chunk = match (1..count).find(|&at| self.segments[at].0.start < end(at - 1)) {
            Some(rewind) => (0..(rewind - 1).max(1)).take_while(is_chunk).last(),
            None => (0..count).rfind(is_chunk),
        };
        last_chunk.map_or(0, end).min(self.rows.len())
    }

    fn finish(self, table: &RowTable) -> Request {
        let token_of = |row: &usize| table[*row].unwrap_or_default().0;
        let fed: Vec<TokenId> = self.rows.iter().map(token_of).collect();
        let prompt = self.new.prompt.clone();
        let prompt = prompt.unwrap_or_else(|| fed[..self.inferred_prompt_len()].to_vec());
        let generated = match &self.choices[..] {
            [] => fed.get(prompt.len()..).unwrap_or_default().to_vec(),
            choices => choices.iter().map(|choice| choice.token).collect(),
        };
        let mut request = Request {
            name: self.new.name.clone(),
            prompt,
            prompt_is_stated: self.new.prompt.is_some(),
            generated,
            greedy: self.new.greedy,
            choices: self.choices,
            unfollowed: self.unfollowed,
            ..Request::default()
        };
        if request.unfollowed.is_none() {
            request.divide_into_passes(&self.segments, table);
        }
        request
    }
}

impl Request {
    /// The prompt's tokens and then the generated ones.
    pub fn tokens(&self) -> Vec<TokenId> {
        [&self.prompt[..], &self.generated].concat()
    }

    fn divide_into_passes(&mut self, segments: &[(&Segment, &[TokenId], usize)], table: &RowTable) {
        let (tokens, mut pass) = (self.tokens(), Pass::default());
        let mut wrong = Vec::new();
        for &(segment, fed, first_row) in segments {
            let (start, is_hit) = (segment.start, !segment.cached.is_empty());
            // Rows that this segment replaces were rejected drafts, or else are being recomputed.
            let replaced = if is_hit { 0 } else { start };
            let accepted = pass.tokens[replaced..].iter().zip(tokens.iter().skip(replaced));
            let accepted = accepted.take_while(|(fed, token)| fed == token).count();
            // Without the prompt, the tap only guessed that they were drafts, so all are judged.
            let end = if self.prompt_is_stated { replaced + accepted } else { pass.rows.len() };
            self.rejected += pass.rows.len() - end;
            if end > replaced.max(pass.first_own) {
                let (rows, tokens) = (pass.rows[..end].to_vec(), pass.tokens[..end].to_vec());
                self.passes.push(Pass { rows, tokens, ..pass });
                pass.first_own = start;
            }
            pass.rows.truncate(replaced);
            pass.tokens.truncate(replaced);
            pass.first_own = if is_hit { start } else { pass.first_own.min(start) };
            pass.after_cache_hit = is_hit || (pass.after_cache_hit && start > 0);

            let mut digest = Digest::default();
            for (position, row) in cached_rows(segment).take(start).enumerate() {
                let (token, of_row) = table[row].unwrap_or_default();
                let expected = tokens.get(position).copied().unwrap_or(token);
                digest = extend_digest(digest, expected);
                if digest != of_row && wrong.is_empty() {
                    wrong.push(WrongToken { position, expected, fed: None });
                }
                pass.rows.push(row);
                pass.tokens.push(token);
            }
            wrong.extend(first_wrong(start, fed, &self.prompt));
            pass.rows.extend(first_row..first_row + fed.len());
            pass.tokens.extend(fed);
        }
        if let Some((last, ..)) = segments.last() {
            // The last segment's later tokens may be drafts that were rejected.
            wrong.extend(first_wrong(0, &pass.tokens[..=last.start], &tokens));
            self.passes.push(pass);
        }
        self.wrong_token = wrong.first().copied();
    }
}

fn first_wrong(start: usize, fed: &[TokenId], expected: &[TokenId]) -> Option<WrongToken> {
    let mut pairs = (start..).zip(fed.iter().zip(expected.get(start..)?));
    let (position, (&fed, &expected)) = pairs.find(|(_, (fed, expected))| fed != expected)?;
    Some(WrongToken { position, expected, fed: Some(fed) })
}
