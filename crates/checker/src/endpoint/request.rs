//! The measurements of one request: a row for each position that its answer shows, and its choices.

use std::{collections::BTreeMap, ops::Range};

use anyhow::Result;
use tpgate_base::ids::{Site, TokenId};
use tpgate_evidence::{
    audit::MeasuredChoice,
    measurement::{Measurement, Phase, Stage},
    probe::{Answer, Exchange, Logprobs, Request, Round},
    rounding::Rounding,
    statistic::Threshold,
    tap::Sampler,
};
use tpgate_numerics::precision::Precision;

use super::{
    Endpoint,
    row::{LIKELIEST, Likeliest, MANY, Row, length, listed},
    sweep::Stream,
};
use crate::{
    choice::Choice,
    groups::Groups,
    sample::Samples,
    series::{self, Series},
    yardstick::Moves,
};

/// A sampler's logits that were not shown may be this many roundings of the largest from the
/// reference's. Smaller errors are left to `parity`, which has a yardstick for them.
const DOUBT: f32 = 25.0;
/// Text may have been generated as other tokens than it is split into, if one of those has a logit
/// that is at most this far below the largest.
const OTHER_SPLIT: f32 = 2.0;

/// A request counts as one sample of a cause, so one with more tokens than this is not worth its cost.
const SHORT: usize = 96;
/// A token that perturbed runs move by more than this is one where the model tips one way or the
/// other, as when it may become a second attention sink. Its error has no normal tail, so its noise
/// is taken to grow faster from here on.
const UNSTABLE: f32 = 0.025;
/// Where the server quantises, that starts at this multiple of the quantiser's usual error instead.
const UNSTABLE_IF_QUANTIZED: f32 = 7.0;

/// A request is followed for this many tokens after its fault starts.
pub const AFTER: usize = 32;
/// A perturbed run ends after a multiple of this many rows.
const GROUP: usize = 8;

pub struct Work<'a> {
    /// The place of its exchange in the round.
    pub index: usize,
    pub request: &'a Request,
    answer: &'a Answer,
    /// All the tokens that the server was fed.
    pub tokens: Vec<TokenId>,
    positions: Range<usize>,
    unstable: f32,
    /// No token has less noise than this.
    pub least_noise: f32,
    pub stage: Stage,
    pub series: Series,
    pub moves: Moves,
    pub rows: BTreeMap<usize, Row>,
    /// The one list of the rows' samples.
    pub samples: Samples,
    pub choices: Vec<MeasuredChoice>,
}

impl<'a> Work<'a> {
    /// There is one for each exchange that shows anything. `quantization` is the usual error of
    /// the server's quantisers, if it has any.
    pub fn all(round: &'a Round, rounding: Rounding, quantization: Option<f32>) -> Vec<Self> {
        let unstable = quantization.map_or(UNSTABLE, |it| UNSTABLE_IF_QUANTIZED * it);
        let threshold = round.threshold();
        let begin = |(index, it)| Self::new((rounding, unstable), index, it, threshold);
        round.exchanges.iter().enumerate().filter_map(begin).collect()
    }

    /// The index of each one's exchange, and its choices.
    pub fn results(all: Vec<Self>) -> Vec<(usize, Vec<MeasuredChoice>)> {
        all.into_iter().map(|it| (it.index, it.choices)).collect()
    }

    fn new(
        (rounding, unstable): (Rounding, f32),
        index: usize,
        exchange: &'a Exchange,
        threshold: Threshold,
    ) -> Option<Self> {
        let (request, answer) = (&exchange.request, exchange.answer_to_the_prompt()?);
        let positions = Some(exchange.positions()).filter(|it| !it.is_empty())?;
        let tokens = [&request.prompt[..], &answer.tokens].concat()[..positions.end].to_vec();
        // All that follows a cache hit depends on it, and a hit is what sets that request apart.
        let phases = match exchange.hit_the_cache() {
            true => vec![(Phase::AfterCacheHit, positions.clone())],
            false => series::phases(positions.clone(), Phase::Prefill, request.prompt.len()),
        };
        let groups = Groups::of(0, &tokens, &[]);
        Some(Self {
            index,
            request,
            answer,
            tokens,
            stage: Stage::Logprobs,
            series: Series { site: Site::LOGITS, rounding, threshold, phases, groups },
            moves: Moves::new(positions.clone(), GROUP),
            positions,
            unstable,
            least_noise: 0.0,
            rows: BTreeMap::new(),
            samples: vec![Vec::new()],
            choices: Vec::new(),
        })
    }

    /// The index of the token that was generated from a position's logits.
    fn generated_at(&self, position: usize) -> Option<usize> {
        (position + 1).checked_sub(self.request.prompt.len())
    }

    pub fn logprobs_at(&self, position: usize) -> Option<&'a Logprobs> {
        match self.generated_at(position) {
            Some(index) => self.answer.logprobs.get(index),
            None => self.answer.prompt_logprobs.get(position.checked_sub(self.positions.start)?),
        }
    }

    /// Whether it is short, and has the model's own logprobs, which owe nothing to a cache.
    pub fn suits_directions(&self) -> bool {
        let is_plain = self.request.sampling.is_none() && !self.request.follows_prefix;
        is_plain
            && !self.answer.logprobs.is_empty()
            && (self.request.is_fixed || self.tokens.len() <= SHORT)
    }

    /// Compares the answer with the reference. `all_logits` passes on its row at each position.
    pub fn observe(
        &mut self,
        all_logits: impl FnOnce(Range<usize>, &mut dyn FnMut(usize, &[f32])) -> Result<()>,
    ) -> Result<()> {
        // Some servers give a sampled request's logprobs before its temperature, and some after.
        let temperatures = [1.0, self.request.sampling.map_or(1.0, |it| it.temperature)];
        let (mut sampled, mut is_lost) =
            (temperatures.map(|_| (BTreeMap::new(), Vec::new())), false);
        all_logits(self.positions.clone(), &mut |at, logits| {
            let (logprobs, index) = (self.logprobs_at(at), self.generated_at(at));
            if is_lost {
                return;
            }
            let likeliest =
                Likeliest::of(logits, LIKELIEST.max(logprobs.map_or(0, |it| it.of.len())));
            // If the text may have been generated as other tokens, the later positions are unknown.
            let mut others =
                index.and_then(|it| self.answer.other_splits.get(it)).into_iter().flatten();
            let least = if self.request.sampling.is_some() {
                f32::MIN
            } else {
                likeliest.logits[0].1 - OTHER_SPLIT
            };
            is_lost = others.any(|it| logits[it.index()] > least);
            let of_logprobs =
                |temperature| Row::of_logprobs(logprobs?, temperature, logits, &likeliest);
            if let (Some(index), Some(_)) = (index, self.request.sampling) {
                for (temperature, (rows, choices)) in
                    temperatures.into_iter().zip(&mut sampled).filter(|_| !is_lost)
                {
                    let row = of_logprobs(Some(temperature));
                    choices.extend(self.choice(index, logits, row.as_ref()));
                    rows.extend(row.map(|it| (at, it)));
                }
                return;
            }
            let row = of_logprobs(None);
            self.choices.extend(
                index.zip(row.as_ref()).and_then(|(it, row)| self.choice(it, logits, Some(row))),
            );
            let token = index
                .filter(|_| self.request.unknown_sampler.is_none())
                .map(|it| self.likeliest_split(it, logits));
            self.rows.extend(
                row.or_else(|| Some(Row::of_greedy(token?, logits, &likeliest))).map(|it| (at, it)),
            );
        })?;
        let error =
            |rows: &BTreeMap<usize, Row>| length(rows.values().flat_map(|it| it.error.clone()));
        let [before, after] = sampled;
        let (rows, choices) = if error(&after.0) < error(&before.0) { after } else { before };
        self.rows.extend(rows);
        self.choices.extend(choices);
        self.samples[0] = self.rows.iter().map(|(at, row)| row.sample(*at)).collect();
        Ok(())
    }

    /// The generated token, or another that the text could have begun with if that is likelier.
    fn likeliest_split(&self, index: usize, logits: &[f32]) -> TokenId {
        let others = self.answer.other_splits.get(index).into_iter().flatten();
        let likelier = |best: TokenId, it: &TokenId| {
            if logits[it.index()] > logits[best.index()] { *it } else { best }
        };
        others.fold(self.answer.tokens[index], likelier)
    }

    fn choice(&self, index: usize, logits: &[f32], row: Option<&Row>) -> Option<MeasuredChoice> {
        if self.request.unknown_sampler.is_some() {
            return None;
        }
        let logprobs = self.answer.logprobs.get(index).filter(|it| it.are_largest);
        let row = row.filter(|_| logprobs.is_some());
        let top = row.iter().flat_map(|it| it.ids.iter().zip(&it.expected).zip(&it.error));
        let top = Vec::from_iter(top.map(|((id, expected), error)| (*id, expected + error)));
        let largest = top.iter().map(|it| logits[it.0.index()].abs()).fold(1.0, f32::max);
        // However far the listed logits are from the reference's, they are what the sampler had.
        let seen = row.map_or(0.0, |it| 2.0 * length(it.error.clone()) / largest);
        let measured = Choice {
            sampler: &Sampler::plain(self.request.sampling),
            prompt: &self.request.prompt,
            generated: &self.answer.tokens[..index],
            token: self.answer.tokens[index],
            logits,
            doubt: (DOUBT * self.series.rounding.size).max(seen),
            top: &top,
            is_exact: false,
        }
        .measure();
        let knows_odds = logprobs.is_some_and(|it| listed(it, true).len() >= MANY);
        // A greedy token says nothing of the sampler unless the server's own largest logit is known.
        (self.request.sampling.is_some() || row.is_some())
            .then_some(MeasuredChoice { place: measured.place.filter(|_| knows_odds), ..measured })
    }

    /// Takes the last rounding of the server's logits out of the samples.
    pub fn allow_for_rounded_logits(&mut self, precision: Precision) {
        self.samples[0] =
            self.rows.iter().map(|(at, row)| row.unrounded_sample(*at, precision)).collect();
    }

    /// The positions within `spans` that have a row, each with its ids.
    pub fn wanted(&self, spans: &[Range<usize>]) -> impl Iterator<Item = (usize, &[TokenId])> {
        spans.iter().flat_map(|it| self.rows.range(it.clone())).map(|(at, row)| (*at, &row.ids[..]))
    }

    /// Adds how far some perturbed runs have moved the rows within `spans`.
    pub fn add_moves(
        &mut self,
        endpoint: &Endpoint,
        spans: &[Range<usize>],
        streams: &[Stream],
    ) -> Result<()> {
        let mut moved = Vec::new();
        endpoint.some_logits(streams, self.wanted(spans), |at, all| {
            let row = &self.rows[&at];
            moved.extend(
                all.iter().map(|logits| row.sample_with(at, &row.effect_of_logits(logits))),
            );
        })?;
        self.moves.add(0, vec![moved]);
        Ok(())
    }

    /// Gives the samples the noise that the perturbed runs so far show.
    pub fn give_noise(&mut self) {
        self.moves.give_noise(&self.series, 0, &mut self.samples);
        for it in &mut self.samples[0] {
            let own = it.noise * (it.noise / self.unstable).max(1.0).powi(2);
            *it = it.with_noise(own.max(self.least_noise));
        }
    }

    pub fn measurement(&self) -> Measurement {
        self.series.measure(self.stage, 0, &self.samples[0])
    }
}
