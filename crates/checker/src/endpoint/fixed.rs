//! Pairs the short prompts' errors with their directions, for [`super::lean`] to fit.

use std::ops::Range;

use anyhow::Result;
use tpgate_base::{
    ids::{Rank, Site},
    vote::median,
};
use tpgate_evidence::probe::{Lean, Logprobs, Round, Sensitivity};

use super::{
    Endpoint,
    directions::{Directions, Position},
    lean::{Candidate, Fitting, PHASES, Seen},
    request::Work,
    row::{MANY, Row},
    whiten::Whitening,
};
use crate::sample::dot;

/// A usual error is taken to be at least this square, so that a server with none divides nothing by 0.
const LEAST_SQUARE: f64 = 1e-6;

/// A token counts for at most as much as this many usual ones.
const MOST_MOVED: f64 = 4.0;

/// The server's error at a position, and the place of each of its ids among the likeliest. The
/// reference chooses those ids, since the last of the server's list are the ones rounded upwards.
fn compare(logprobs: &Logprobs, position: &Position) -> Option<(Row, Vec<usize>)> {
    let (likeliest, count) =
        (&position.likeliest.logits, logprobs.of.len() - logprobs.of.len() / 5);
    let listed = likeliest.iter().take(count).filter_map(|&(id, logit)| {
        Some((id, logprobs.of.iter().find(|it| it.0 == id && it.1.0.is_finite())?.1.0, logit))
    });
    let listed = Some(Vec::from_iter(listed)).filter(|it| !it.is_empty())?;
    let row = Row::new(&listed, &position.likeliest, listed.len() >= MANY);
    let places = row
        .ids
        .iter()
        .map(|id| likeliest.iter().position(|it| it.0 == *id))
        .collect::<Option<_>>()?;
    Some((row, places))
}

/// Scales each token so that a usual error is 1. One that has a larger error counts for less, and so
/// does one that the `partials` move far, since an unstable token would outweigh all the rest.
fn weigh(requests: &mut [Vec<Seen>], partials: Range<usize>) {
    let square = |row: &[f32]| dot(row, row) / row.len() as f64;
    let usual_error = median(requests.iter().flatten().map(|it| square(&it.error)))
        .unwrap_or(0.0)
        .max(LEAST_SQUARE);
    let usual = |at: usize| {
        (at, median(requests.iter().flatten().map(|it| square(&it.directions[at]))).unwrap_or(0.0))
    };
    let usual = Vec::from_iter(partials.map(usual).filter(|it| it.1 > 0.0));
    for seen in requests.iter_mut().flatten() {
        let moves: f64 =
            usual.iter().map(|(at, usual)| square(&seen.directions[*at]) / usual).sum();
        let excess = (moves / usual.len().max(1) as f64 / MOST_MOVED).max(1.0);
        let by = (square(&seen.error).max(usual_error) * excess).sqrt().recip() as f32;
        seen.directions.iter_mut().chain([&mut seen.error]).flatten().for_each(|it| *it *= by);
    }
}

impl Endpoint<'_> {
    /// The settings and each partial, as [`Position::moves`] has them, and then the sums of those.
    fn candidates(&self) -> Vec<Candidate> {
        let ranks =
            Vec::from_iter((0..self.world.unwrap_or(1)).map(|it| self.world.map(|_| Rank(it))));
        let partials =
            self.blocks().flat_map(|site| ranks.iter().map(move |it| Candidate::Factor(site, *it)));
        let wholes = self.blocks().filter(|_| ranks.len() > 1).chain([Site::LOGITS]);
        let settings = self.small_settings().into_iter().map(Candidate::Setting);
        settings.chain(partials).chain(wholes.map(|site| Candidate::Factor(site, None))).collect()
    }

    /// Returns a token before it is whitened, and the variance of each of its logits' own rounding.
    fn seen(
        &self,
        work: &Work,
        at: usize,
        position: &Position,
        settings: usize,
    ) -> Option<(Seen, Vec<f64>)> {
        let (row, places) = compare(work.logprobs_at(at)?, position)?;
        let effect = |moves: &Vec<f32>| row.effect_of(places.iter().map(|it| moves[*it]));
        let mut directions = Vec::from_iter(position.moves.iter().map(effect));
        let sum = |ranks: &[Vec<f32>]| {
            (0..row.error.len()).map(|at| ranks.iter().map(|it| it[at]).sum()).collect()
        };
        let blocks =
            directions[settings..].chunks(self.world.unwrap_or(1)).filter(|it| it.len() > 1);
        directions.extend(Vec::from_iter(blocks.map(sum)));
        directions.push(row.effect_of(row.expected.iter().copied()));
        // A rounding is uniform within a step, which is the same for all values of one exponent.
        let step = |logit: &f32| {
            2.0 * work.series.rounding.size * logit.abs().max(2.0).log2().floor().exp2()
        };
        let variances = row.expected[..row.error.len()]
            .iter()
            .map(|it| f64::from(step(it)).powi(2) / 12.0)
            .collect();
        Some((Seen { error: row.error, directions, phase: work.series.phase(at) }, variances))
    }

    /// The tokens of each request, in units of their noise. The directions show how noise spreads
    /// only if they `are_all` there.
    fn whitened(
        &self,
        works: &[&Work],
        directions: &[Directions],
        are_all: bool,
    ) -> Vec<Vec<Seen>> {
        let settings = self.small_settings().len();
        let of_request = |(work, own): (&&Work, &Directions)| {
            let positions = own.along(&work.tokens).iter().enumerate();
            Vec::from_iter(positions.filter_map(|(at, it)| self.seen(work, at, it, settings)))
        };
        let mut all = Vec::from_iter(works.iter().zip(directions).map(of_request));
        let partials = settings..settings + self.blocks().count() * self.world.unwrap_or(1);
        // In a usual token, earlier layers add about as much noise as the logits' own rounding.
        let share = |(seen, variances): &(Seen, Vec<f64>)| {
            let spread: f64 = seen.directions[partials.clone()].iter().map(|it| dot(it, it)).sum();
            variances.iter().sum::<f64>() / spread.max(f64::MIN_POSITIVE)
        };
        let weight =
            if are_all { median(all.iter().flatten().map(share)).unwrap_or(0.0) } else { 0.0 };
        for (seen, variances) in all.iter_mut().flatten() {
            let whitening = Whitening::new(variances, &seen.directions[partials.clone()], weight);
            seen.directions
                .iter_mut()
                .chain([&mut seen.error])
                .for_each(|it| *it = whitening.apply(it));
        }
        let mut all =
            Vec::from_iter(all.into_iter().map(|it| Vec::from_iter(it.into_iter().map(|it| it.0))));
        weigh(&mut all, partials);
        all
    }

    /// Fits all causes to the fixed prompts, and then follows up any suspect on the other short ones.
    pub(super) fn find_lean(
        &self,
        round: &Round,
        all: &[Work],
        is_wrong: &[bool],
    ) -> Result<(Option<Lean>, Vec<Sensitivity>)> {
        let (fixed, spare): (Vec<_>, Vec<_>) =
            all.iter().filter(|it| it.suits_directions()).partition(|it| it.request.is_fixed);
        // The answers of a server that is plainly wrong would be of no use to a later run.
        let directions = self.directions(&fixed, !is_wrong.contains(&true))?;
        let wrong =
            all.iter().zip(is_wrong).filter(|(it, is_wrong)| it.request.is_fixed && **is_wrong);
        let candidates = &self.candidates();
        let mut fitting = Fitting {
            candidates,
            requests: self.whitened(&fixed, &directions, true),
            spare: spare
                .iter()
                .map(|work| work.rows.keys().map(|at| work.series.phase(*at)).collect())
                .collect(),
            // Each candidate is tested in each set of phases, before the follow-up and after it.
            threshold: round.threshold_of_causes(2 * candidates.len() * PHASES.len()),
            rounding: self.rounding().size,
            is_wrong: 2 * wrong.count() > fixed.len(),
        };
        let (lean, sensitivity, suspects) =
            (fitting.lean(), fitting.sensitivity(), fitting.suspects());
        let is_named = |it: &Lean| {
            !it.ranks.is_empty()
                || it.cause.is_some() && (it.site.is_none() || self.world.is_none())
        };
        if suspects.is_empty() || fitting.is_wrong || lean.as_ref().is_some_and(is_named) {
            return Ok((lean, sensitivity));
        }
        fitting.requests.extend(self.whitened(
            &spare,
            &self.directions_at(&spare, &suspects)?,
            false,
        ));
        let is_beyond = |it: &Lean| it.size.0.abs() > it.bound.0;
        let after = fitting.lean();
        Ok((
            if after.as_ref().is_some_and(is_beyond) {
                after
            } else {
                lean.filter(is_beyond).or(after)
            },
            sensitivity,
        ))
    }
}

#[cfg(test)]
mod tests {
    use tpgate_evidence::measurement::Phase;

    use super::*;

    #[test]
    fn neither_a_large_error_nor_a_large_direction_outweighs_the_other_tokens() {
        let seen = |error, direction| Seen {
            error: vec![error],
            directions: vec![vec![direction], vec![0.0]],
            phase: Phase::Prefill,
        };
        let mut requests = [vec![
            seen(2.0, 6.0),
            seen(2.0, 6.0),
            seen(2.0, 6.0),
            seen(20.0, 6.0),
            seen(2.0, 600.0),
        ]];
        weigh(&mut requests, 0..2);
        let rounded =
            |it: &Seen| [it.error[0], it.directions[0][0]].map(|it| (100.0 * it).round() / 100.0);
        assert_eq!(
            Vec::from_iter(requests[0][2..].iter().map(rounded)),
            [[1.0, 3.0], [1.0, 0.3], [0.02, 6.0]]
        );
    }
}
