//! Decides which requests get perturbed runs, and makes them.
//!
//! A run must begin at a request's first token, so it is costly. A case's finding is about its
//! earliest wrong token, and runs are therefore made only until that one is certain.

use std::{collections::BTreeMap, ops::Range};

use anyhow::Result;

use super::{
    Endpoint,
    request::{AFTER, Work},
    sweep::{Track, Variant},
};
use crate::series::within;

/// If this many requests are surely beyond their bounds, a rough yardstick does for the others.
const SURE_REQUESTS: usize = 4;
/// It also does for a request that has this many tokens far beyond their bounds.
const SURE_TOKENS: usize = 16;
/// How many tokens have their yardstick refined at a time, in all and in one failing case.
const REFINED_TOKENS: [usize; 2] = [192, 64];

/// What the runs so far leave open about one request.
struct Open<'w, 'a> {
    work: &'w mut Work<'a>,
    /// Where it is first beyond a bound.
    breach: Option<usize>,
    /// The groups of its tokens that more runs could still excuse, and all before them.
    wanted: Vec<bool>,
    /// How many tokens those runs would take at most.
    tokens: usize,
    is_settled: bool,
    /// Whether it is wrong by a rough yardstick, and so far that this is unlikely to change.
    seems_wrong: bool,
}

impl<'w, 'a> Open<'w, 'a> {
    fn of(work: &'w mut Work<'a>) -> Self {
        work.give_noise();
        let Work { moves, series, samples, tokens, stage, .. } = &*work;
        let breach = work.measurement().breach(series.threshold).map(|it| it.reading);
        let tokens = breach.map_or(tokens.len(), |it| tokens.len().min(it.last + AFTER));
        let early = vec![within(&samples[0], &(0..tokens)).to_vec()];
        let mark = |is_rough, wanted: &mut [bool]| {
            moves.mark_near(series, *stage, &early, is_rough, wanted)
        };
        let (far, mut wanted) = (mark(true, &mut moves.none_wanted()), moves.none_wanted());
        let is_sure = mark(false, &mut wanted) > 0 || far >= SURE_TOKENS;
        let end = wanted.iter().rposition(|it| *it).map_or(0, |last| last + 1);
        wanted[..end].fill(true);
        let is_settled = is_sure || moves.is_refined(&wanted);
        let seems_wrong = far > 0 || is_settled && breach.is_some();
        Self { work, breach: breach.map(|it| it.position), wanted, tokens, is_settled, seems_wrong }
    }
}

/// The first of some requests, up to a number of tokens. There is always one.
fn leading<'w, 'a>(mut all: Vec<Open<'w, 'a>>, limit: usize) -> Vec<Open<'w, 'a>> {
    let totals = all.iter().scan(0, |total, it| {
        *total += it.tokens;
        Some(*total)
    });
    all.truncate(totals.take_while(|total| *total <= limit).count().max(1));
    all
}

/// The requests that get the next runs.
fn due<'w, 'a>(all: &'w mut [Work<'a>]) -> Vec<Open<'w, 'a>> {
    let (mut cases, mut wrong) = (BTreeMap::<_, Vec<_>>::new(), 0);
    for open in all.iter_mut().map(Open::of) {
        wrong += usize::from(open.seems_wrong);
        cases.entry(&open.work.request.case).or_default().push(open);
    }
    let is_unmeasured = |it: &Open| it.work.moves.is_unmeasured(&it.wanted);
    let is_open = |it: &Open| !it.is_settled && (wrong < SURE_REQUESTS || is_unmeasured(it));
    let mut open = Vec::new();
    for mut case in cases.into_values() {
        if case.iter().any(|it| it.breach.is_some()) {
            case.retain(|it| it.breach.is_some());
            case.sort_by_key(|it| it.breach);
            case = leading(case.into_iter().take_while(is_open).collect(), REFINED_TOKENS[1]);
        }
        open.extend(case.into_iter().filter(is_open));
    }
    let (first, mut later): (Vec<_>, Vec<_>) = open.into_iter().partition(is_unmeasured);
    later.sort_by_key(|it| it.tokens);
    if first.is_empty() { leading(later, REFINED_TOKENS[0]) } else { first }
}

/// The spans of positions and the seeds of some runs.
pub type Runs = (Vec<Range<usize>>, Range<u64>);

/// `run` makes the runs that are due, and adds them to their requests' moves.
pub fn measure_yardsticks<'a>(
    all: &mut [Work<'a>],
    mut run: impl FnMut(Vec<(Runs, &mut Work<'a>)>) -> Result<()>,
) -> Result<()> {
    loop {
        let open = due(all).into_iter();
        let due = Vec::from_iter(
            open.filter_map(|it| Some((it.work.moves.next_runs(&it.wanted)?, it.work))),
        );
        if due.is_empty() {
            return Ok(());
        }
        run(due)?;
    }
}

impl Endpoint<'_> {
    pub(super) fn run_perturbed(&self, mut due: Vec<(Runs, &mut Work)>) -> Result<()> {
        let has_experts = self.checkpoint.config.moe.is_some();
        let tracks = due.iter().map(|((spans, seeds), work)| {
            let end = spans.last().map_or(0, |it| it.end);
            let reference = has_experts.then_some(Variant::Reference).into_iter();
            Track::of(&work.tokens[..end], reference.chain(seeds.clone().map(Variant::Perturbed)))
        });
        self.sweep("measuring the yardstick", tracks.collect(), &mut |first, tracks| {
            let pairs = Vec::from_iter(due[first..].iter_mut().zip(tracks));
            self.each(pairs, |(((spans, _), work), track)| {
                work.add_moves(self, spans, &track.streams[usize::from(has_experts)..])
            })
        })
    }
}
