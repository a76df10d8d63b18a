//! Finds the setting that explains the requests that are beyond their bounds, if one does.

use anyhow::Result;
use tpgate_evidence::{
    cause::Setting,
    measurement::{Measurement, Phase},
    statistic::Fit,
};

use super::{
    Endpoint,
    request::{AFTER, Work},
    sweep::{Track, Variant},
};
use crate::{
    downstream::Token,
    settings,
    tested::{Tested, best_fit},
};

/// The settings are tried on the requests that fail soonest, up to about this many tokens.
const TOKENS: usize = 192;
/// A setting holds for every token, so most are first ruled out by requests of these lengths.
const SCREENED: [usize; 2] = [32, 192];

/// A request, and the positions of its rows on which the settings are tried.
type Trial<'w> = (&'w Work<'w>, Vec<usize>);

impl Endpoint<'_> {
    /// `measured` has an entry for each request.
    pub(super) fn explain(&self, all: &[Work], measured: &mut [Measurement]) -> Result<()> {
        let wrong = all.iter().zip(&*measured).enumerate().filter_map(|(index, (work, it))| {
            let first = it.breach(work.series.threshold)?.reading;
            Some((
                first.position..work.tokens.len().min(first.position + AFTER),
                first.phase,
                index,
            ))
        });
        let (mut wrong, mut tokens) = (Vec::from_iter(wrong), 0);
        wrong.sort_by_key(|(at, ..)| at.end);
        let Some(&(_, phase, _)) = wrong.first() else { return Ok(()) };
        let mut tried = Vec::new();
        for (at, _, index) in &wrong {
            if tokens < TOKENS {
                tokens += at.end;
                tried.push((
                    &all[*index],
                    all[*index].rows.range(at.clone()).map(|it| *it.0).collect(),
                ));
            }
        }
        let (config, mut settings) = (&self.checkpoint.config, self.small_settings());
        let attention =
            config.layers.iter().filter_map(|it| it.attention()).max_by_key(|it| it.window);
        settings.extend(
            settings::of_rope(config).chain(attention.into_iter().flat_map(settings::of_softmax)),
        );
        for length in SCREENED.into_iter().filter(|it| 2 * it <= tokens) {
            // Some servers attend to a prompt's own keys before their cache has rounded them.
            let shows = |work: &Work, at| phase != Phase::Decode || work.series.phase(at) == phase;
            let early = all.iter().map(|work| {
                let positions = work.rows.range(..length).map(|it| *it.0);
                (work, Vec::from_iter(positions.filter(|at| shows(work, *at))))
            });
            if let Some(trial) =
                early.max_by_key(|it| it.1.len()).filter(|it| it.1.len() > length / 2)
            {
                let (tested, squares) = self.try_settings(&settings, &[trial])?;
                let best = tested.iter().map(Tested::explained).fold(0.0, f64::max);
                let left = settings
                    .iter()
                    .zip(&tested)
                    .filter(|it| it.1.explained() >= best - squares / 4.0);
                settings = left.map(|it| *it.0).collect();
            }
        }
        let (tested, squares) = self.try_settings(&settings, &tried)?;
        let cause = best_fit(tested.iter(), squares, 0.0).map(|it| it.cause);
        wrong.iter().for_each(|(.., index)| measured[*index].cause = cause);
        Ok(())
    }

    /// Returns the fit of each setting, and the errors' sum of squares.
    fn try_settings(&self, settings: &[Setting], trials: &[Trial]) -> Result<(Vec<Tested>, f64)> {
        if settings.is_empty() {
            return Ok(Default::default());
        }
        let track = |(work, positions): &Trial| {
            let end = positions.last().map_or(1, |last| last + 1);
            Track::of(&work.tokens[..end], settings.iter().copied().map(Variant::Setting))
        };
        let mut seen = Vec::new();
        self.sweep("trying causes", trials.iter().map(track).collect(), &mut |first, tracks| {
            trials[first..].iter().zip(tracks).try_for_each(|((work, positions), track)| {
                let rows = &work.rows;
                let wanted = positions.iter().map(|at| (*at, &rows[at].ids[..]));
                self.some_logits(&track.streams, wanted, |at, logits| {
                    let effects =
                        Vec::from_iter(logits.iter().map(|it| rows[&at].effect_of_logits(it)));
                    seen.push(Token::of(&rows[&at].error, &effects, rows[&at].size));
                })
            })
        })?;
        let series = &trials[0].0.series;
        let test = |(index, setting): (usize, &_)| {
            let each = seen
                .iter()
                .enumerate()
                .map(|(group, it)| it.along(index, group, series.rounding.size));
            Tested::setting(*setting, 0, Fit::of(&Vec::from_iter(each), series.threshold))
        };
        let squares = seen.iter().map(|it| it.square(series.rounding.size)).sum();
        Ok((settings.iter().enumerate().map(test).collect(), squares))
    }
}
