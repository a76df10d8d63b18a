//! Pairs the fixed prompts' errors with their directions, for [`super::lean`] to fit.

use tpgate_base::ids::{Rank, Site};
use tpgate_evidence::{
    measurement::Phase,
    probe::{Lean, Logprobs, Round, Sensitivity},
};

use super::{
    Endpoint,
    directions::{Directions, Position},
    lean::{Candidate, Fitting, PHASES, Seen},
    request::Work,
    row::{MANY, Row},
    whiten::Whitening,
};
use crate::sample::dot;

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut all = Vec::from_iter(values);
    all.sort_by(f64::total_cmp);
    all.get(all.len() / 2).copied().unwrap_or(0.0)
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
        let phase = if at < work.request.prompt.len() { Phase::Prefill } else { Phase::Decode };
        Some((Seen { error: row.error, directions, phase }, variances))
    }

    /// `is_wrong` is whether most of the requests are beyond their bounds already.
    pub(super) fn find_lean(
        &self,
        round: &Round,
        fixed: &[&Work],
        directions: &[Directions],
        is_wrong: bool,
    ) -> (Option<Lean>, Vec<Sensitivity>) {
        let (candidates, settings) = (self.candidates(), self.small_settings().len());
        let of_request = |(work, own): (&&Work, &Directions)| {
            let positions = own.along(&work.tokens).iter().enumerate();
            Vec::from_iter(positions.filter_map(|(at, it)| self.seen(work, at, it, settings)))
        };
        let mut all = Vec::from_iter(fixed.iter().zip(directions).map(of_request));
        let partials = settings..settings + self.blocks().count() * self.world.unwrap_or(1);
        // In a usual token, earlier layers add about as much noise as the logits' own rounding.
        let share = |(seen, variances): &(Seen, Vec<f64>)| {
            let spread: f64 = seen.directions[partials.clone()].iter().map(|it| dot(it, it)).sum();
            variances.iter().sum::<f64>() / spread.max(f64::MIN_POSITIVE)
        };
        let weight = median(all.iter().flatten().map(share));
        for (seen, variances) in all.iter_mut().flatten() {
            let whitening = Whitening::new(variances, &seen.directions[partials.clone()], weight);
            seen.directions
                .iter_mut()
                .chain([&mut seen.error])
                .for_each(|it| *it = whitening.apply(it));
        }
        // A token whose error is larger than usual counts for less, so that none outweighs the rest.
        let square = |seen: &Seen| dot(&seen.error, &seen.error) / seen.error.len() as f64;
        let usual = median(all.iter().flatten().map(|it| square(&it.0))).max(f64::MIN_POSITIVE);
        let scaled = |(mut seen, _): (Seen, _)| {
            let by = (usual / square(&seen).max(usual)).sqrt() as f32;
            seen.directions.iter_mut().chain([&mut seen.error]).flatten().for_each(|it| *it *= by);
            seen
        };
        let requests =
            &Vec::from_iter(all.into_iter().map(|it| it.into_iter().map(scaled).collect()));
        let threshold = round.threshold_of_causes(candidates.len() * PHASES.len());
        Fitting {
            candidates: &candidates,
            requests,
            threshold,
            rounding: self.rounding().size,
            is_wrong,
        }
        .find()
    }
}
