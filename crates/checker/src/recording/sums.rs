//! Checks sums from their sketches, which are linear, and finds the term that explains a wrong one.

use tpgate_base::ids::Rank;
use tpgate_evidence::{
    cause::Cause,
    measurement::{Measurement, Reading, Stage, Statistic},
};
use tpgate_numerics::projection::Lanes;

use crate::{
    sample::{MIN_NORM, Sample},
    series::{Series, within},
};

/// One term explains a token's error if it accounts for this share of the error's square.
const EXPLAINED: f64 = 0.8;
/// A breach starts before another if it leads by this many tokens, or by fewer that have most of its factor.
const LEAD: usize = 4;

/// One token's sum.
pub struct SumRow {
    pub position: usize,
    pub terms: Vec<Lanes>,
    /// The projection's bias or the shared expert, and zero if there is none. The excess allows for
    /// it once.
    pub bias: Lanes,
    /// For each rank, its result less the sum of the terms.
    pub excess: Vec<Lanes>,
    /// The length that rounding can give the excess.
    pub noise: f32,
}

impl SumRow {
    /// One term or, without an index, all of them together.
    fn term(&self, index: Option<usize>) -> Lanes {
        index.map_or_else(|| Lanes::total(self.terms.iter().copied()), |index| self.terms[index])
    }

    fn sample(&self, rank: usize, index: Option<usize>) -> Sample {
        let (excess, term) = (self.excess[rank], self.term(index));
        let size = term.length().max(MIN_NORM);
        // A single term is looked at only for a steady factor on it.
        let error = if index.is_none() { (excess.length() / size) as f32 } else { 0.0 };
        let factor = (excess.dot(term) / (size * size)) as f32;
        let sample = Sample { position: self.position, error, factor, ..Sample::default() };
        sample.with_noise((f64::from(self.noise).max(MIN_NORM) / size) as f32)
    }
}

/// Measures each rank's sums. `term_of` gives the term that each rank computed, if the ranks did.
/// If one term explains what is wrong, only the ranks that computed it have a measurement.
pub fn measure(
    series: &Series,
    stage: Stage,
    rows: &[SumRow],
    term_of: &[usize],
) -> Vec<Measurement> {
    let Some(first) = rows.first() else { return Vec::new() };
    let count = if first.terms.len() > 1 { first.terms.len() } else { 0 };
    let indices = || [None].into_iter().chain((0..count).map(Some));
    let samples = |rank, index| Vec::from_iter(rows.iter().map(|row| row.sample(rank, index)));
    let breach = |it: &Measurement| Some(it.breach(series.threshold)?.reading);
    // A steady factor on one more term places the fault if it starts before what is known, and not
    // only because one large error lifts the tokens next to it.
    let join = |known: Measurement, rank, index| {
        let own = samples(rank, index);
        let term = series.measure(stage, rank, &own);
        let leads = breach(&known).zip(breach(&term)).is_some_and(|(a, b)| {
            let lead = within(&own, &(b.position..a.position.max(b.position)));
            let shares = lead.iter().map(|it| it.factor / b.value.0).sum::<f32>();
            lead.len() >= LEAD || shares > lead.len() as f32 / 2.0
        });
        let both = if leads { [&term, &known] } else { [&known, &term] };
        let readings = series.nearest(stage, both.map(|it| &it.readings[..]).concat());
        Measurement { readings, ..known }
    };
    let of_term = |index| series.least(&samples(0, index), |it| series.smallest_factor(stage, it));
    let smallest_fault = match stage {
        Stage::UnseenPartials => indices().filter_map(of_term).reduce(f32::max),
        _ => None,
    };
    let mut measured = Vec::<Measurement>::new();
    for rank in 0..first.excess.len() {
        let own = match rank > 0 && rows.iter().all(|row| row.excess[rank] == row.excess[0]) {
            true => measured.first().cloned(),
            false => {
                let whole = series.measure(stage, rank, &samples(rank, None));
                Some((0..count).fold(whole, |known, index| join(known, rank, Some(index))))
            }
        };
        measured.extend(own.map(|it| Measurement { rank: Rank(rank), smallest_fault, ..it }));
    }
    let is_everywhere = count > 0 && measured.iter().all(|it| breach(it).is_some());
    let Some(breach) = breach(&measured[0]).filter(|_| is_everywhere) else { return measured };
    let before = |position: usize| rows.partition_point(|row| row.position < position);
    let wrong = &rows[before(breach.position)..before(breach.last + 1)];
    let cause = if wrong.iter().all(|row| is_not_summed(row, term_of)) {
        Some(Cause::NotSummed)
    } else if let Some(times) = bias_count(&wrong[0]) {
        Some(Cause::Bias(times))
    } else {
        best_term(wrong, indices(), &breach).map(|(index, times)| {
            measured.retain(|it| term_of[it.rank.0] == index);
            Cause::Term(times)
        })
    };
    measured.into_iter().map(|it| Measurement { cause, ..it }).collect()
}

fn is_not_summed(row: &SumRow, term_of: &[usize]) -> bool {
    row.excess.iter().zip(term_of).all(|(excess, &own)| {
        let result = excess.plus(1.0, row.term(None));
        result.minus(row.terms[own]).length() <= (1.0 - EXPLAINED) * excess.length()
    })
}

/// How many times the bias was counted, if that explains the excess.
fn bias_count(row: &SumRow) -> Option<f32> {
    let (excess, bias) = (row.excess[0], row.bias);
    let slope = excess.dot(bias) / bias.dot(bias);
    let is_clear = slope * excess.dot(bias) >= EXPLAINED * excess.dot(excess) && slope.abs() > 0.5;
    is_clear.then_some(1.0 + slope as f32)
}

/// The term whose scale best explains the excess, and how many times it was counted. There is none
/// if a factor on the whole sum explains it better.
fn best_term(
    rows: &[SumRow],
    indices: impl Iterator<Item = Option<usize>>,
    breach: &Reading,
) -> Option<(usize, f32)> {
    let weighted = |of: &dyn Fn(&SumRow) -> f64| -> f64 {
        rows.iter().map(|row| of(row) / f64::from(row.noise).max(MIN_NORM).powi(2)).sum()
    };
    let fit = |index| {
        let along = weighted(&|row| row.excess[0].dot(row.term(index)));
        let slope = along / weighted(&|row| row.term(index).dot(row.term(index))).max(MIN_NORM);
        (index, slope, slope * along)
    };
    let (index, slope, explained) = indices.map(fit).max_by(|a, b| a.2.total_cmp(&b.2))?;
    // A steady factor is found beneath the rounding, so it accounts for little of the error.
    let is_steady = breach.statistic == Statistic::Factor;
    let error = weighted(&|row| row.excess[0].dot(row.excess[0]));
    let rounding = if is_steady { 0.0 } else { rows.len() as f64 };
    let is_clear =
        if is_steady { explained > 0.0 } else { explained >= EXPLAINED * (error - rounding) };
    Some((index.filter(|_| is_clear)?, (1.0 + slope) as f32))
}

#[cfg(test)]
mod tests {
    use tpgate_numerics::seeded::SplitMix64;

    use super::*;

    /// The ranks that are beyond their bounds and the cause, if each of three ranks' results has
    /// these multiples of the terms and of the bias.
    fn measured(times: impl Fn(usize) -> [f32; 4]) -> (Vec<usize>, Option<Cause>) {
        let (series, random) = (crate::tests::series(64, 64, |at| at), &mut SplitMix64(1));
        let row = |position| {
            let all: [Lanes; 4] =
                std::array::from_fn(|_| Lanes(std::array::from_fn(|_| random.centred())));
            let excess = |rank| {
                let multiples = all.iter().zip(times(rank));
                multiples.fold(Lanes::default(), |sum, (it, by)| sum.plus(by - 1.0, *it))
            };
            let excess = (0..3).map(excess).collect();
            SumRow { position, terms: all[..3].into(), bias: all[3], excess, noise: 0.05 }
        };
        let mut all = measure(&series, Stage::Sum, &Vec::from_iter((0..64).map(row)), &[0, 1, 2]);
        all.retain(|it| it.breach(series.threshold).is_some());
        (all.iter().map(|it| it.rank.0).collect(), all.first().and_then(|it| it.cause))
    }

    /// Term 1 is 4% too large from token `start` on, and `more` besides from token 3 on.
    #[test]
    fn a_factor_on_one_term_is_placed_at_its_start_although_the_sum_shows_it_later() {
        let series = crate::tests::series(40, 40, |at| at);
        let unit = |lane| Lanes(std::array::from_fn(|at| f32::from(at == lane)));
        let placed = |start: usize, more: f32| {
            let row = |position| {
                let by = 0.04 * f32::from(position >= start) + more * f32::from(position >= 3);
                let (terms, bias) = ((0..3).map(unit).collect(), Lanes::default());
                let excess = vec![bias.plus(by, unit(1)); 3];
                SumRow { position, terms, bias, excess, noise: 0.05 }
            };
            let all = measure(&series, Stage::Sum, &Vec::from_iter((0..40).map(row)), &[0, 1, 2]);
            all[0].breach(series.threshold).unwrap().reading.position
        };
        assert_eq!([placed(0, 0.03), placed(1, 0.03), placed(2, 1.0)], [0, 1, 3]);
    }

    #[test]
    fn a_wrong_sum_is_put_down_to_its_term_its_bias_or_the_rank_that_holds_it() {
        assert_eq!(measured(|_| [1.0; 4]), (vec![], None));
        for times in [0.0, 1.02] {
            let (ranks, cause) = measured(|_| [1.0, times, 1.0, 1.0]);
            assert!(
                ranks == [1] && matches!(cause, Some(Cause::Term(it)) if (it - times).abs() < 1e-3)
            );
        }
        let (ranks, cause) = measured(|_| [1.0, 1.0, 1.0, 3.0]);
        assert!(ranks == [0, 1, 2] && matches!(cause, Some(Cause::Bias(it)) if it.round() == 3.0));
        let own = |rank| std::array::from_fn(|term| f32::from(term == rank || term == 3));
        assert_eq!(measured(own), (vec![0, 1, 2], Some(Cause::NotSummed)));
        assert_eq!(measured(|rank| [if rank == 2 { 2.0 } else { 1.0 }; 4]), (vec![2], None));
    }
}
