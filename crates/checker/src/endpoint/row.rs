//! Compares what a server showed of one position's logits with the reference's.

use serde::{Deserialize, Serialize};
use tpgate_base::ids::TokenId;
use tpgate_evidence::{Real, probe::Logprobs};
use tpgate_numerics::{precision::Precision, sampling::argmax};

use super::unround;
use crate::sample::{Sample, dot, relative};

/// How many of the reference's likeliest tokens are kept for each position.
pub const LIKELIEST: usize = 16;
/// With at least this many logprobs, only their differences are compared, since the constant in all
/// of them is mostly the rounding of the largest.
pub const MANY: usize = 4;
/// Servers write a logprob of minus infinity as a number below this.
const RULED_OUT: f32 = -9000.0;

/// The reference's logits at one position, as far as they are needed.
#[derive(Serialize, Deserialize)]
pub struct Likeliest {
    /// The largest comes first.
    pub logits: Vec<(TokenId, f32)>,
    /// A logit less this is a logprob.
    pub log_total: f32,
    /// The root mean square of all the logits.
    rms: f32,
}

impl Likeliest {
    pub fn of(logits: &[f32], count: usize) -> Self {
        let mut top = Vec::<(TokenId, f32)>::with_capacity(count + 1);
        for (id, &logit) in logits.iter().enumerate() {
            if top.len() < count || logit > top[count - 1].1 {
                top.insert(top.partition_point(|it| it.1 >= logit), (TokenId(id as u32), logit));
                top.truncate(count);
            }
        }
        // Smaller logits add less than a rounding of the total.
        let near = logits.iter().map(|it| it - top[0].1).filter(|it| *it > -18.0);
        let total: f64 = near.map(|it| f64::from(it.exp())).sum();
        let rms = (dot(logits, logits) / logits.len() as f64).sqrt() as f32;
        Self { rms, log_total: top[0].1 + total.ln() as f32, logits: top }
    }
}

/// The server's error at some ids of one position.
pub struct Row {
    /// Those that are compared come first. Any others give the constant that makes logits logprobs.
    pub ids: Vec<TokenId>,
    /// The reference's logit of each.
    pub expected: Vec<f32>,
    /// How much of a change in each logit goes into that constant.
    weights: Vec<f32>,
    /// It has an entry for each compared id.
    pub error: Vec<f32>,
    /// The errors if the server's largest logits are paired with the reference's, whatever their
    /// ids. They show a token that its list lacks.
    in_order: Vec<f32>,
    /// The error in the constant, which `error` does not show.
    shift: f32,
    /// What rounding is relative to. The largest logits may be near 0 when all the others are not.
    pub size: f32,
}

fn mean(values: impl ExactSizeIterator<Item = f32>) -> f32 {
    let count = values.len() as f32;
    values.sum::<f32>() / count
}

pub fn length(values: impl IntoIterator<Item = f32>) -> f32 {
    values.into_iter().map(|it| it * it).sum::<f32>().sqrt()
}

/// The logprobs that say something of the logits. A sampler's filters may have ruled out the rest.
pub fn listed(logprobs: &Logprobs, is_sampled: bool) -> Vec<(TokenId, f32)> {
    let all = logprobs.of.iter().map(|(id, it)| (*id, it.0));
    all.filter(|it| !is_sampled || it.1 > RULED_OUT).collect()
}

impl Row {
    /// Each of `listed` has an id, the server's logprob and the reference's logit. The first two
    /// need agree only up to a constant if `is_relative`.
    pub fn new(listed: &[(TokenId, f32, f32)], likeliest: &Likeliest, is_relative: bool) -> Self {
        let mut ids = Vec::from_iter(listed.iter().map(|it| it.0));
        let mut expected = Vec::from_iter(listed.iter().map(|it| it.2));
        let mut weights =
            vec![if is_relative { (listed.len() as f32).recip() } else { 0.0 }; listed.len()];
        let differences =
            listed.iter().map(|(_, logprob, logit)| logprob + likeliest.log_total - logit);
        let shift = if is_relative { mean(differences.clone()) } else { 0.0 };
        for (id, logit) in likeliest.logits.iter().take(LIKELIEST).filter(|_| !is_relative) {
            ids.push(*id);
            expected.push(*logit);
            weights.push((logit - likeliest.log_total).exp());
        }
        let error = differences.map(|it| it - shift).collect();
        let size =
            length(listed.iter().map(|it| it.2)).max(likeliest.rms * (listed.len() as f32).sqrt());
        Self { ids, expected, weights, error, in_order: Vec::new(), shift: 0.0, size }
    }

    /// `temperature` is what the server has divided the logits by, if the request was sampled.
    pub fn of_logprobs(
        logprobs: &Logprobs,
        temperature: Option<f32>,
        logits: &[f32],
        likeliest: &Likeliest,
    ) -> Option<Self> {
        let with_logit = |(id, logprob): (TokenId, f32)| {
            (
                id,
                logprob * temperature.unwrap_or(1.0),
                logits.get(id.index()).copied().unwrap_or(f32::NAN),
            )
        };
        let all =
            Vec::from_iter(listed(logprobs, temperature.is_some()).into_iter().map(with_logit));
        // A filter may have changed the constant, so one logprob of a sampled request says nothing.
        if all.len() < if temperature.is_some() { MANY } else { 1 } {
            return None;
        }
        let row = Self::new(&all, likeliest, all.len() >= MANY);
        let shift = all[0].1 + likeliest.log_total - all[0].2 - row.error[0];
        let in_order = all.iter().zip(&likeliest.logits).filter(|_| logprobs.are_largest);
        let in_order =
            in_order.map(|(got, right)| got.1 + likeliest.log_total - shift - right.1).collect();
        Some(Self { in_order, shift: if temperature.is_some() { 0.0 } else { shift }, ..row })
    }

    /// A greedy token shows that the server's logit of it was at least that of the likeliest.
    pub fn of_greedy(chosen: TokenId, logits: &[f32], likeliest: &Likeliest) -> Self {
        let best = argmax(logits);
        let other = if best == chosen { likeliest.logits[1].0 } else { best };
        let [own, rival] =
            [chosen, other].map(|id| logits.get(id.index()).copied().unwrap_or(f32::NAN));
        let got = if own > rival { own } else { rival };
        Self::new(&[(chosen, got, own), (other, rival, rival)], likeliest, true)
    }

    /// The error that a server would have if its logits of [`Self::ids`] moved by this much.
    pub fn effect_of(&self, moves: impl Iterator<Item = f32> + Clone) -> Vec<f32> {
        let shift: f32 = moves.clone().zip(&self.weights).map(|(it, weight)| it * weight).sum();
        moves.take(self.error.len()).map(|it| it - shift).collect()
    }

    /// The same, if it had these logits.
    pub fn effect_of_logits(&self, logits: &[f32]) -> Vec<f32> {
        self.effect_of(logits.iter().zip(&self.expected).map(|(it, expected)| it - expected))
    }

    /// The sample of a row that has this error. A factor on the logits is a cause of its own.
    pub fn sample_with(&self, position: usize, error: &[f32]) -> Sample {
        let error = relative(dot(error, error).sqrt(), self.size.into());
        Sample { position, size: self.size, error, ..Sample::default() }
    }

    fn largest_of(&self, position: usize, lengths: [f32; 3]) -> Sample {
        let error = lengths.map(|it| Real(relative(it.into(), self.size.into())));
        let error = error.into_iter().fold(Real(0.0), Real::worse).0;
        Sample { position, size: self.size, error, ..Sample::default() }
    }

    pub fn sample(&self, position: usize) -> Sample {
        let [own, in_order] = [&self.error, &self.in_order].map(|it| dot(it, it).sqrt() as f32);
        self.largest_of(position, [own, in_order, self.shift.abs()])
    }

    /// The same without what the last rounding of the server's logits to this type explains.
    pub fn unrounded_sample(&self, position: usize, precision: Precision) -> Sample {
        let halves = unround::half_steps(precision.roundoff(), &self.expected, &self.error);
        // The constant of logprobs is as far off as one logit can be.
        let both = [2.0 * halves.iter().copied().fold(0.0, f32::max)].repeat(self.error.len());
        let length = |errors: &[f32]| match errors.len() {
            MANY.. => unround::likely_length(errors, &halves[..errors.len()]),
            _ => unround::least_length(errors, &both),
        };
        let [own, in_order, shift] = [&self.error[..], &self.in_order, &[self.shift]].map(length);
        self.largest_of(position, [own, in_order, shift])
    }

    /// It is 1 if the server's logits are whole steps of a type apart, and near 0 if they are
    /// spread evenly between those. Few logprobs cannot show that.
    pub fn fit_to_grid(&self, precision: Precision) -> Option<f64> {
        let logits = Vec::from_iter(self.error.iter().zip(&self.expected).map(|(a, b)| a + b));
        let step =
            logits.iter().map(|it| unround::step(precision.roundoff(), *it)).reduce(f32::min)?;
        let cosine = |it: &f32| (f64::from((it - logits[0]) / step) * std::f64::consts::TAU).cos();
        (logits.len() >= MANY)
            .then(|| logits[1..].iter().map(cosine).sum::<f64>() / (logits.len() - 1) as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOGITS: [f32; 8] = [3.0, 9.0, 8.0, 7.5, 2.0, 7.0, 6.0, -1.0];

    fn error(
        ids: &[u32],
        change: impl Fn(u32, f32) -> f32,
        temperature: Option<f32>,
    ) -> Option<f32> {
        let likeliest = Likeliest::of(&LOGITS, LIKELIEST);
        let logprob = |id: u32| Real(change(id, LOGITS[id as usize] - likeliest.log_total));
        let of = ids.iter().map(|id| (TokenId(*id), logprob(*id))).collect();
        let row = Row::of_logprobs(
            &Logprobs { of, are_largest: true },
            temperature,
            &LOGITS,
            &likeliest,
        )?;
        Some(row.sample(0).error * row.size)
    }

    #[test]
    fn right_logprobs_have_no_error_however_many_there_are() {
        for count in 1..=5 {
            assert!(error(&[1, 2, 3, 5, 6][..count], |_, it| it, None).unwrap() < 1e-4);
        }
    }

    #[test]
    fn a_wrong_value_a_missing_token_a_wrong_total_and_nan_are_errors() {
        let near = |error: Option<f32>, right: f32| {
            assert!((error.unwrap() - right).abs() < 1e-3, "{error:?}")
        };
        near(error(&[1, 2, 3, 5], |id, it| it + f32::from(id == 1), None), 0.75f32.sqrt());
        near(error(&[1], |_, it| it - 0.5, None), 0.5);
        near(error(&[1, 2, 3, 6], |_, it| it, None), 1.0);
        near(error(&[1, 2, 3, 5], |_, it| it + 0.25, None), 0.25);
        assert!(
            error(&[1, 2, 3, 5], |id, it| if id == 3 { f32::NAN } else { it }, None)
                .unwrap()
                .is_nan()
        );
    }

    #[test]
    fn a_sampled_request_may_have_its_temperature_and_filters_in_its_logprobs() {
        let processed = |id, it: f32| if id == 6 { -9999.0 } else { it / 0.5 + 1.0 };
        assert!(error(&[1, 2, 3, 5, 6], processed, Some(0.5)).unwrap() < 1e-4);
        assert_eq!(error(&[1, 2, 6], processed, Some(0.5)), None);
    }

    #[test]
    fn a_greedy_token_is_wrong_by_its_gap_to_the_likeliest() {
        let error = |id| Row::of_greedy(TokenId(id), &LOGITS, &Likeliest::of(&LOGITS, 2)).error;
        assert!(length(error(1)) < 1e-5);
        assert!((error(5)[0] - error(5)[1] - 2.0).abs() < 1e-5);
    }
}
