//! Runs the reference on one site's inputs, and measures each rank's partial against it.

use std::ops::Range;

use anyhow::Result;
use tpgate_base::ids::{Rank, Site, TokenId};
use tpgate_evidence::{
    Setup,
    cause::Cause,
    measurement::{Measurement, Phase, Reading, Stage, Statistic},
    rounding::Rounding,
    statistic::{Along, Fit, Threshold},
};
use tpgate_kernels::{Kernels, Tensor};
use tpgate_model::{LayerState, Positions};
use tpgate_numerics::quantizer::FP8_ERROR;
use tpgate_numerics::{SketchKey, Summary, routing::Margin};

use super::{Rows, SiteSummaries};
use crate::{
    ByRank,
    causes::Causes,
    groups::Groups,
    reference::{Batch, SiteReference, altered::Altered},
    sample::{MIN_NORM, Sample, TOTAL_MISMATCH, dot},
    series::{Series, phases},
    settings,
    tested::Tested,
    yardstick::{Yardstick, perturbed},
};

/// What the ranks had at a site. The parity check, its recheck and `replay` all measure through
/// this.
pub struct SiteCheck<'a> {
    pub setup: &'a Setup,
    pub threshold: Threshold,
    /// The tokens of the whole sequence, by position, and how many of them are the prompt's.
    pub tokens: &'a [TokenId],
    pub prompt: usize,
    /// Consecutive batches of positions, each with the residual stream at the site's input. The
    /// embedding has no such input.
    pub batches: &'a [(&'a Positions<'a>, Option<&'a Tensor>)],
    /// The back end that holds those tensors.
    pub input_kernels: &'a dyn Kernels,
    /// The first position of the partials. A batch must begin there. Earlier batches only build up
    /// the reference's KV cache or recurrent state.
    pub start: usize,
    /// The key of the sketches at position 0.
    pub key: SketchKey,
}

fn compare(position: usize, got: &Summary, expected: &Summary) -> Sample {
    // Back ends add a sketch's terms in different orders, so equal rows are told by digest.
    let is_equal = got.digest == expected.digest && expected.norm.is_finite();
    let distance = if is_equal { 0.0 } else { got.distance(expected) };
    Sample::new(position, distance, [got.norm, expected.norm])
}

/// How a token's error lies along the change that a cause would make. The two `rows` are the rank's,
/// and the reference's with that cause.
fn along(series: &Series, position: usize, rows: [&Summary; 2], expected: &Summary) -> Along {
    let [error, change] = rows
        .map(|it| Vec::from_iter(it.sketch.iter().zip(expected.sketch).map(|(it, own)| it - own)));
    let size = expected.norm.max(MIN_NORM).powi(2);
    let [across, square, length] =
        [(&error, &change), (&change, &change), (&error, &error)].map(|(a, b)| dot(a, b) / size);
    Along::new(series.groups.by_input(position), across, square)
        .by_angle(length.sqrt(), series.rounding.size)
}

impl SiteCheck<'_> {
    fn samples(&self, site: Site, got: &SiteSummaries, expected: &[Summary]) -> Vec<Sample> {
        let sample = |(row, expected): (usize, &Summary)| {
            let position = self.start + row;
            let unrelated = |error| Sample { position, error, ..Sample::default() };
            let Some(own) = got.partials.get(row) else { return unrelated(f32::NAN) };
            // The tokens themselves are compared, because a rank that owns neither the right token
            // nor the wrong one has the same row of zeros for both.
            if got.fed.get(row).is_some_and(|fed| *fed != self.tokens[position]) {
                return unrelated(TOTAL_MISMATCH);
            }
            let sample = compare(position, own, expected);
            // Outside exact mode, rows may be so small that an underflow changes their bits.
            let may_underflow = site != Site::EMBED && !self.setup.numerics.exact;
            match self.setup.partial_stage(site) {
                Stage::Partial => sample,
                _ if may_underflow && own.norm + expected.norm < MIN_NORM => unrelated(0.0),
                _ if sample.error == 0.0 && own.digest != expected.digest => {
                    unrelated(f32::MIN_POSITIVE)
                }
                _ => sample,
            }
        };
        // Rows of a rank that has none of a token's experts would only dilute the means.
        let all = expected.iter().enumerate().map(sample);
        all.filter(|it| it.size != 0.0 || it.error != 0.0).collect()
    }

    /// Runs the reference, continuing from `state`, and returns a measurement for each of
    /// `partials`. `expected_rows` is given the whole partial of each rank that the reference was
    /// loaded for.
    pub fn measure(
        &self,
        reference: &SiteReference,
        state: &mut LayerState,
        partials: &[(Rank, &SiteSummaries)],
        expected_rows: Option<&mut Vec<Rows>>,
    ) -> Result<Vec<Measurement>> {
        let (k, site, mut batches) = (reference.kernels(), reference.site, Vec::new());
        let routes = Vec::from_iter(partials.iter().map(|(_, it)| &it.experts.routes[..]));
        let mut wrong_routes = vec![None; routes.len()];
        for &(positions, input) in self.batches {
            let input = input.map(|input| k.fetch(self.input_kernels, input)).transpose()?;
            let tokens = &self.tokens[positions.range.clone()];
            let mut batch = Batch { tokens, positions, input, chosen: Vec::new() };
            if positions.range.start < self.start {
                reference.partials(k, &batch, state, |_, _, _| Ok(()))?;
                continue;
            }
            if let Some(experts) = reference.experts() {
                let given = (&routes[..], self.start);
                experts.choose(k, &mut batch, given, self.setup.tie(), &mut wrong_routes)?;
            }
            batches.push(batch);
        }
        let before = state.snapshot();
        let expected = match expected_rows {
            None => reference.summaries(k, &batches, state, self.key)?,
            Some(rows) => {
                *rows = whole_rows(reference, &batches, state)?;
                rows.iter().map(|it| it.summaries(self.key).partials).collect()
            }
        };
        let indices = partials.iter().map(|(rank, _)| reference.index(*rank));
        let indices = indices.collect::<Result<Vec<_>>>()?;
        let samples = partials.iter().zip(&indices);
        let mut samples: ByRank<_> =
            samples.map(|((_, got), at)| self.samples(site, got, &expected[*at])).collect();

        let (rows, stage) =
            (self.start..self.start + expected[0].len(), self.setup.partial_stage(site));
        let series = Series {
            site,
            rounding: Rounding::of_ranks_at(self.setup, site.op),
            threshold: self.threshold,
            phases: phases(rows.clone(), Phase::Prefill, self.prompt),
            groups: Groups::of(rows.start, &self.tokens[rows.clone()], &[]),
        };
        let run = |_: &[Range<usize>], seed: u64| {
            // In a quantised cache, any earlier key or value may have gone to another step.
            let mut of_cache = series.rounding;
            of_cache.step = self.setup.quantizing.fp8_cache.then_some(FP8_ERROR).or(of_cache.step);
            let of_cache = perturbed(k, of_cache, !seed);
            let mut state = state.copy_at(k, &before, |it| of_cache.apply(it))?;
            let k = perturbed(k, series.rounding, seed);
            let moved = reference.summaries(&k, &batches, &mut state, self.key)?;
            let of_rank = |&at: &usize| {
                let pairs = rows.clone().zip(moved[at].iter().zip(&expected[at]));
                pairs.map(|(position, (moved, own))| compare(position, moved, own)).collect()
            };
            Ok(indices.iter().map(of_rank).collect())
        };
        if stage == Stage::Partial {
            // The state is kept only for the window's start, so a perturbed run covers all its
            // rows.
            let mut yardstick = Yardstick::new(&run, rows.clone(), rows.len());
            yardstick.set_noise(&series, stage, &mut samples, false)?;
        }
        let test = |positions: &[usize], causes| {
            let attention = reference
                .reference
                .checkpoint
                .config
                .attention_at(site)
                .filter(|_| causes == Causes::All);
            let mut tested = Vec::new();
            for setting in attention.into_iter().flat_map(settings::of_softmax) {
                let mut state = state.copy_at(k, &before, Ok)?;
                let moved =
                    reference.summaries(&Altered(k, setting), &batches, &mut state, self.key)?;
                for (rank, ((_, got), &at)) in partials.iter().zip(&indices).enumerate() {
                    let tokens = positions.iter().filter_map(|position| {
                        let row = position - rows.start;
                        Some(along(
                            &series,
                            *position,
                            [got.partials.get(row)?, &moved[at][row]],
                            &expected[at][row],
                        ))
                    });
                    tested.push(Tested::setting(
                        setting,
                        rank,
                        Fit::of(&Vec::from_iter(tokens), self.threshold),
                    ));
                }
            }
            Ok(tested)
        };
        let mut measured = series.check(stage, &samples, Some(&test))?;
        let chosen = Vec::from_iter(batches.iter().flat_map(|batch| &batch.chosen));
        for (at, own) in measured.iter_mut().enumerate() {
            (own.rank, own.rows) = (partials[at].0, rows.len());
            let Some(experts) = reference.experts() else { continue };
            let ran =
                |position: usize| experts.own(indices[at], position, chosen[position - rows.start]);
            series.name_expert(own, &samples[at], ran);
            if let Some((position, margin)) = wrong_routes[at] {
                self.add_wrong_route(own, position, margin);
            }
        }
        Ok(measured)
    }

    /// A wrong choice of experts is the cause, unless the partial was wrong before it.
    fn add_wrong_route(&self, measured: &mut Measurement, position: usize, margin: Margin) {
        let Margin { chosen, passed_over, gap } = margin;
        if measured.breach(self.threshold).is_none_or(|it| position <= it.reading.position) {
            let reading = Reading::of_token(Statistic::Routing, position, gap, self.setup.tie());
            measured.readings.insert(0, reading);
            measured.cause = Some(Cause::Route { chosen, passed_over });
        }
    }
}

fn whole_rows(
    reference: &SiteReference,
    batches: &[Batch],
    state: &mut LayerState,
) -> Result<Vec<Rows>> {
    let (k, mut all) = (reference.kernels(), Vec::<Rows>::new());
    for batch in batches {
        reference.partials(k, batch, state, |index, start, partial| {
            let rows = Rows::new(start, partial.cols, &*k.download(&partial)?);
            match all.get_mut(index) {
                Some(earlier) => earlier.append(rows),
                None => all.push(rows),
            }
            Ok(())
        })?;
    }
    Ok(all)
}
