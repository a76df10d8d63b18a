//! Pairs the short prompts' errors with their directions, for [`super::lean`] to fit.

use std::ops::Range;

use anyhow::Result;
use tpgate_base::{
    ids::{Rank, Site},
    vote::median,
};
use tpgate_evidence::{
    measurement::Phase,
    probe::{Lean, Logprobs, Round, Sensitivity},
};

use super::{
    Endpoint, bias,
    directions::{Directions, Position, SHARED_RUNS, shared_start},
    lean::{Candidate, Fitting, PHASES, Seen},
    request::Work,
    row::{MANY, Row},
    unround,
    whiten::Noise,
};
use crate::sample::dot;

/// A usual error is taken to be at least this square, so that a server with none divides nothing by 0.
const LEAST_SQUARE: f64 = 1e-6;

/// A token counts for less once the square of its error is this many times the usual one. With a
/// lower limit a fault would lessen the weight of the tokens that show it most, and seem smaller.
const MOST_ERROR: f64 = 3.0;
/// A token counts for at most as much as this many usual ones.
const MOST_MOVED: f64 = 4.0;

/// Unlike a series, this does not set a cache hit apart, or its tokens would be in none of [`PHASES`].
fn phase(work: &Work, position: usize) -> Phase {
    if position < work.request.prompt.len() { Phase::Prefill } else { Phase::Decode }
}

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

/// Scales each token so that a usual error is 1. One with a far larger error counts for less, and so
/// does one that the `partials` move far, since an unstable token would outweigh all the rest.
fn weigh(requests: &mut [Vec<Seen>], partials: Range<usize>) {
    let square = |row: &[f32]| dot(row, row) / row.len().max(1) as f64;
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
        let by =
            ((square(&seen.error) / MOST_ERROR).max(usual_error) * excess).sqrt().recip() as f32;
        seen.rows().flatten().for_each(|it| *it *= by);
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

    /// The ways in which a row moves if one channel of the last hidden state does.
    fn channels(&self, row: &Row) -> Result<Vec<Vec<f32>>> {
        let (head, width) =
            (self.reference().rows_of(Site::LOGITS, &row.ids)?, self.checkpoint.config.hidden_size);
        Ok((0..width).map(|at| row.effect_of(head[at..].iter().step_by(width).copied())).collect())
    }

    /// Returns a token before it is whitened, its row, and the variance of each logit's own rounding.
    fn seen(
        &self,
        work: &Work,
        at: usize,
        position: &Position,
        settings: usize,
    ) -> Option<(Seen, Row, Vec<f64>)> {
        let (row, places) = compare(work.logprobs_at(at)?, position)?;
        let effect = |moves: &Vec<f32>| match moves.is_empty() {
            true => Vec::new(),
            false => row.effect_of(places.iter().map(|it| moves[*it])),
        };
        let mut shared = Vec::from_iter(position.moves.iter().map(effect));
        let mut directions = shared.split_off(SHARED_RUNS);
        let sum = |ranks: &[Vec<f32>]| {
            (0..ranks[0].len()).map(|at| ranks.iter().map(|it| it[at]).sum()).collect()
        };
        let blocks =
            directions[settings..].chunks(self.world.unwrap_or(1)).filter(|it| it.len() > 1);
        directions.extend(Vec::from_iter(blocks.map(sum)));
        directions.push(row.effect_of(row.expected.iter().copied()));
        // A rounding is uniform within a step, which is the same for all values of one exponent.
        let step = |logit: &f32| unround::step(work.series.rounding.size, logit.abs().max(2.0));
        let variances = row.expected[..row.error.len()]
            .iter()
            .map(|it| f64::from(step(it)).powi(2) / 12.0)
            .collect();
        Some((
            Seen { error: row.error.clone(), directions, shared, phase: phase(work, at) },
            row,
            variances,
        ))
    }

    /// The tokens of each request, in units of their noise. The directions show how the noise of
    /// earlier layers spreads if they `are_all` there. Otherwise the head's rows show it roughly.
    fn whitened(
        &self,
        works: &[&Work],
        directions: &[Directions],
        are_all: bool,
    ) -> Result<Vec<Vec<Seen>>> {
        let settings = self.small_settings().len();
        let partials = settings..settings + self.blocks().count() * self.world.unwrap_or(1);
        // The errors of the shared start are the same in every request, so they would not average out.
        let (start, mut all) = (shared_start(works), Vec::new());
        for (work, own) in works.iter().zip(directions) {
            let positions = own.along(&work.tokens).iter().enumerate().skip(start);
            let tokens = positions.filter_map(|(at, it)| self.seen(work, at, it, settings));
            let with_noise = |(seen, row, variances): (Seen, Row, _)| {
                let noise = match are_all {
                    true => Noise::new(variances, &seen.directions[partials.clone()]),
                    false => Noise::new(variances, &self.channels(&row)?),
                };
                Ok((seen, noise))
            };
            all.push(tokens.map(with_noise).collect::<Result<Vec<_>>>()?);
        }
        // In a usual token, earlier layers add about as much noise as the logits' own rounding.
        let weight = median(all.iter().flatten().map(|it| it.1.even_weight())).unwrap_or(0.0);
        let white = |(mut seen, noise): (Seen, Noise)| {
            let whitening = noise.whitening(weight);
            seen.rows().for_each(|it| *it = whitening.apply(it));
            seen
        };
        let mut all = Vec::from_iter(all.into_iter().map(|it| it.into_iter().map(white).collect()));
        weigh(&mut all, partials);
        Ok(all)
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
        let directions = self.directions(&fixed, is_wrong.contains(&true))?;
        let wrong =
            all.iter().zip(is_wrong).filter(|(it, is_wrong)| it.request.is_fixed && **is_wrong);
        let candidates = &self.candidates();
        let requests = self.whitened(&fixed, &directions, true)?;
        let phases = |work: &&Work| work.rows.keys().map(|at| phase(work, *at)).collect();
        let mut fitting = Fitting {
            candidates,
            biases: bias::bounds(&requests, round.threshold_of_causes(candidates.len())),
            requests,
            spare: spare.iter().map(phases).collect(),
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
        tracing::debug!(?lean, ?suspects, "a follow-up");
        let followed = self.directions_at(&spare, &suspects)?;
        fitting.requests.extend(self.whitened(&spare, &followed, false)?);
        let after = fitting.lean();
        let beyond = [&after, &lean].into_iter().flatten().find(|it| it.is_beyond()).cloned();
        Ok((beyond.or(after), sensitivity))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_a_large_error_nor_a_large_direction_outweighs_the_other_tokens() {
        let seen = |error, direction| Seen {
            error: vec![error],
            directions: vec![vec![direction], vec![0.0]],
            shared: Vec::new(),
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
            [[1.0, 3.0], [1.73, 0.52], [0.02, 6.0]]
        );
    }

    #[test]
    fn a_fault_as_large_as_the_noise_is_fitted_at_its_size() {
        let random = &mut tpgate_numerics::seeded::SplitMix64(3);
        let token = |_| {
            let [noise, direction] = [(); 2].map(|()| [(); 3].map(|()| random.centred()));
            let error =
                noise.iter().zip(direction).map(|(noise, along)| noise + 0.5 * along).collect();
            Seen {
                error,
                directions: vec![direction.to_vec()],
                shared: Vec::new(),
                phase: Phase::Prefill,
            }
        };
        let mut requests = [Vec::from_iter((0..20_000).map(token))];
        weigh(&mut requests, 0..1);
        let sum = |of: fn(&Seen) -> &[f32]| {
            requests[0].iter().map(|it| dot(of(it), &it.directions[0])).sum::<f64>()
        };
        let size = sum(|it| &it.error) / sum(|it| &it.directions[0]);
        assert!((size - 0.5).abs() < 0.015, "{size}");
    }
}
