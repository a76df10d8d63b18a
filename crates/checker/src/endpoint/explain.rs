//! Finds the setting that explains the requests that are beyond their bounds, if one does.

use anyhow::Result;
use tpgate_evidence::{measurement::Measurement, statistic::Fit};

use super::{
    Endpoint,
    request::Work,
    sweep::{Track, Variant},
};
use crate::{
    downstream::Token,
    settings,
    tested::{Tested, best_fit},
};

/// The settings are tried on the requests that fail soonest, up to about this many tokens.
const TOKENS: usize = 256;
/// A request is followed for at least this many tokens after its fault starts.
const AFTER: usize = 32;

impl Endpoint<'_> {
    /// `measured` has an entry for each request.
    pub(super) fn explain(&self, all: &[Work], measured: &mut [Measurement]) -> Result<()> {
        let wrong = all.iter().zip(&*measured).enumerate().filter_map(|(index, (work, it))| {
            let start = it.breach(work.series.threshold)?.reading.position;
            Some((start..work.tokens.len().min(start + AFTER), index))
        });
        let (mut wrong, mut tokens) = (Vec::from_iter(wrong), 0);
        wrong.sort_by_key(|(at, _)| at.end);
        let tried = Vec::from_iter(wrong.iter().take_while(|(at, _)| {
            tokens += at.end;
            tokens - at.end < TOKENS
        }));
        let Some((_, first)) = tried.first() else { return Ok(()) };
        let settings = Vec::from_iter(
            self.small_settings().into_iter().chain(settings::of_rope(&self.checkpoint.config)),
        );
        let track = |(at, index): &&(std::ops::Range<usize>, usize)| {
            Track::of(&all[*index].tokens[..at.end], settings.iter().copied().map(Variant::Setting))
        };
        let mut seen = Vec::new();
        self.sweep("trying causes", tried.iter().map(track).collect(), &mut |first, tracks| {
            tried[first..].iter().zip(tracks).try_for_each(|((at, index), track)| {
                let rows = &all[*index].rows;
                let wanted = rows.range(at.clone()).map(|(at, row)| (*at, &row.ids[..]));
                self.some_logits(&track.streams, wanted, |at, logits| {
                    let effects =
                        Vec::from_iter(logits.iter().map(|it| rows[&at].effect_of_logits(it)));
                    seen.push(Token::of(&rows[&at].error, &effects, rows[&at].size));
                })
            })
        })?;
        let series = &all[*first].series;
        let test = |(index, setting): (usize, &_)| {
            let each = seen
                .iter()
                .enumerate()
                .map(|(group, it)| it.along(index, group, series.rounding.size));
            Tested::setting(*setting, 0, Fit::of(&Vec::from_iter(each), series.threshold))
        };
        let tested = Vec::from_iter(settings.iter().enumerate().map(test));
        let squares = seen.iter().map(|it| it.square(series.rounding.size)).sum();
        let cause = best_fit(tested.iter(), squares, 0.0).map(|it| it.cause);
        wrong.iter().for_each(|(_, index)| measured[*index].cause = cause);
        Ok(())
    }
}
