//! Measures blocks by what they leave in a later view of the residual, such as the next layer's KV
//! cache.
//!
//! Each view's rows are held to their yardstick like any other samples. A factor on one rank's
//! partial moves them in a direction of its own, so the errors are also fitted to each of those.

mod observed;
mod pools;
#[cfg(test)]
mod tests;

use std::ops::Range;

pub use observed::{Observed, Token};
pub use pools::{Pools, ToPool};
use tpgate_base::ids::{Rank, Site};
use tpgate_evidence::{
    cause::{Cause, Scaled},
    measurement::{Measurement, Phase, Reading, Stage, Statistic},
    statistic::{Fit, FitSums, independent_count},
};

use crate::{
    series::{Series, within},
    tested::{Tested, best_fit, likeliest},
};

/// A fault is confined to some parts of a view if another part's errors are this many times smaller.
const CONTRAST: f32 = 4.0;

/// The columns of a view that some ranks have.
#[derive(Clone)]
pub struct Part {
    pub stage: Stage,
    pub ranks: Vec<usize>,
    pub columns: Range<usize>,
}

/// A factor on what some ranks compute at a stage.
pub struct Direction {
    pub site: Site,
    pub stage: Stage,
    pub ranks: Vec<usize>,
    pub scaled: Scaled,
}

pub struct ViewPlan {
    pub site: Site,
    /// The blocks since the view before it.
    pub blocks: Vec<Site>,
    pub parts: Vec<Part>,
    pub directions: Vec<Direction>,
}

/// The same measurement for each of some ranks.
fn on_ranks<'a>(
    ranks: &'a [usize],
    measured: Measurement,
) -> impl Iterator<Item = Measurement> + 'a {
    ranks.iter().map(move |rank| Measurement { rank: Rank(*rank), ..measured.clone() })
}

fn lean(tested: &Tested, phase: Phase, positions: &Range<usize>) -> Reading {
    let first = Reading::of_token(Statistic::Cause, positions.start, tested.fit.size, tested.bound);
    Reading { phase, last: positions.end - 1, ..first }
}

impl Direction {
    /// Whether the two are different ranks' partials of one block.
    fn is_peer_of(&self, other: &Self) -> bool {
        let is_apart = match (self.scaled, other.scaled) {
            (Scaled::ExpertsOf(own), Scaled::ExpertsOf(other)) => own != other,
            (Scaled::Output, Scaled::Output) => {
                !self.ranks.iter().any(|it| other.ranks.contains(it))
            }
            _ => false,
        };
        is_apart && self.site == other.site && [self.stage, other.stage] == [Stage::Downstream; 2]
    }

    fn measured(&self, rows: usize, readings: Vec<Reading>, cause: Option<Cause>) -> Measurement {
        Measurement { readings, cause, ..Measurement::new(self.site, self.stage, Rank(0), rows) }
    }
}

impl Series {
    /// Fits each direction to some tokens, each of which comes with its group. The `rank` of a
    /// result is the index of its direction.
    fn test_directions<'t>(
        &self,
        directions: &[Direction],
        tokens: impl Iterator<Item = (usize, &'t Token)> + Clone,
    ) -> Vec<Tested> {
        let mut sums = vec![FitSums::default(); directions.len()];
        for (group, token) in tokens.clone() {
            let each = sums.iter_mut().enumerate();
            each.for_each(|(index, sums)| sums.add(token.along(index, group, self.rounding.size)));
        }
        let repeats =
            tokens.clone().count() as f32 / independent_count(tokens.clone().map(|it| it.0));
        let test = |index: usize| {
            let fit = sums[index].fit(repeats, self.threshold);
            let own = &directions[index];
            // An adapter may add so little to a partial that rounding the sum loses it.
            let is_whole = |it: &Direction| (it.site, &it.ranks) == (own.site, &own.ranks);
            let whole =
                directions.iter().position(is_whole).filter(|_| own.scaled == Scaled::Adapter);
            let length =
                |at: usize| tokens.clone().map(|it| it.1.products[at][1]).sum::<f32>().sqrt();
            let times = whole
                .map_or(1.0, |at| (length(at) / length(index).max(f32::MIN_POSITIVE)).max(1.0));
            Tested::factor(own.scaled, index, fit, times * self.rounding.size)
        };
        let mut tested = Vec::from_iter((0..directions.len()).map(test));
        // A bias leans the other directions too, so only the one that fits best is narrowed.
        if let Some(best) = tested.iter().max_by(|a, b| a.explained().total_cmp(&b.explained())) {
            let peers =
                tested.iter().filter(|it| directions[it.rank].is_peer_of(&directions[best.rank]));
            let (index, others) = (best.rank, peers.map(|it| it.fit.size.abs()).reduce(f32::max));
            tested[index].narrow(others.unwrap_or(f32::INFINITY), self.rounding.size);
        }
        tested
    }

    fn test_positions(
        &self,
        plan: &ViewPlan,
        observed: &Observed,
        at: &Range<usize>,
    ) -> Vec<Tested> {
        let tokens = observed.tokens_at(at).map(|(at, it)| (observed.groups.by_input(at), it));
        self.test_directions(&plan.directions, tokens)
    }

    /// The phases, as far as they lie from a view's `first` position on.
    fn phases_at(&self, first: usize) -> Vec<(Phase, Range<usize>)> {
        let seen = self.phases.iter().map(|(phase, it)| (*phase, it.start.max(first)..it.end));
        seen.filter(|(_, positions)| !positions.is_empty()).collect()
    }

    /// Measures a pass, whose samples have their noise, up to the first view that shows a fault.
    pub fn check_downstream(&self, plans: &[ViewPlan], observed: &[Observed]) -> Vec<Measurement> {
        let mut all = Vec::new();
        for (plan, observed) in plans.iter().zip(observed) {
            let measured = self.check_view(plan, observed);
            let has_failed = measured.iter().any(|it| it.breach(self.threshold).is_some());
            all.extend(measured);
            if has_failed {
                return all;
            }
        }
        all
    }

    fn measure_part(
        &self,
        plan: &ViewPlan,
        part: &Part,
        observed: &[crate::sample::Sample],
    ) -> Measurement {
        Measurement { site: plan.site, ..self.measure(part.stage, part.ranks[0], observed) }
    }

    fn check_view(&self, plan: &ViewPlan, observed: &Observed) -> Vec<Measurement> {
        let parts = plan.parts.iter().zip(&observed.samples);
        let measured = Vec::from_iter(parts.map(|(part, it)| self.measure_part(plan, part, it)));
        let breaches =
            measured.iter().filter_map(|it| Some((it.breach(self.threshold)?.reading, it)));
        if let Some((first, of_part)) = breaches.min_by_key(|(it, _)| it.position)
            && let Some(upstream) = self.place(plan, observed, first, of_part)
        {
            return upstream;
        }
        let is_right = measured.iter().all(|it| it.breach(self.threshold).is_none());
        let mut all = Vec::from_iter(
            plan.parts.iter().zip(measured).flat_map(|(part, it)| on_ranks(&part.ranks, it)),
        );
        if is_right {
            all.extend(self.check_copies(plan, observed));
            all.extend(
                self.phases_at(observed.first)
                    .iter()
                    .flat_map(|(phase, at)| self.seek_factors(plan, observed, *phase, at)),
            );
        }
        all
    }

    /// Tests one phase for factors that no single token shows. Each direction also says how large
    /// one would have to be.
    fn seek_factors(
        &self,
        plan: &ViewPlan,
        observed: &Observed,
        phase: Phase,
        at: &Range<usize>,
    ) -> Vec<Measurement> {
        let tested = self.test_positions(plan, observed, at);
        tested.iter().for_each(|it| tracing::trace!(site = %plan.site, "{it:?}"));
        let measure = |it: &Tested, cause| {
            let direction = &plan.directions[it.rank];
            // A fault would move the other ranks' factors too, so a narrowed bound promises nothing.
            let widest = Tested::factor(Scaled::Output, it.rank, it.fit, self.rounding.size).bound;
            let smallest_fault = Some(widest + it.fit.size.abs()).filter(|it| *it < 1.0);
            let own = direction.measured(at.len(), vec![lean(it, phase, at)], cause);
            on_ranks(&direction.ranks, Measurement { smallest_fault, ..own })
        };
        if let Some(found) = likeliest(&tested) {
            return measure(found, Some(found.cause)).collect();
        }
        // A factor on all ranks at once shows sooner than one on a single rank, so it is left out.
        let is_finest = |it: &&Tested| {
            let own = &plan.directions[it.rank];
            let alike =
                plan.directions.iter().filter(|it| (it.site, it.stage) == (own.site, own.stage));
            (own.stage, own.scaled == Scaled::Adapter) == (Stage::Downstream, false)
                && alike.map(|it| it.ranks.len()).min() == Some(own.ranks.len())
        };
        tested.iter().filter(is_finest).flat_map(|it| measure(it, None)).collect()
    }

    /// Ranks that hold the same head must agree more closely than either does with the reference.
    fn check_copies(&self, plan: &ViewPlan, observed: &Observed) -> Vec<Measurement> {
        let mut all = Vec::new();
        for (pair, samples) in &observed.copies {
            let samples =
                Vec::from_iter(samples.iter().map(|it| it.with_noise(self.rounding.size)));
            let measured =
                Measurement { site: plan.site, ..self.measure(Stage::CacheCopies, 0, &samples) };
            let at = measured
                .breach(self.threshold)
                .map_or(0..0, |it| it.reading.position..it.reading.last + 1);
            let errors = pair.map(|it| {
                within(&observed.samples[it], &at).iter().map(|it| it.error).sum::<f32>()
            });
            // The reference clears one of them only if the other is plainly further from it.
            let blamed = (0..2).filter(|own| errors[1 - own] <= 2.0 * errors[*own]);
            all.extend(
                blamed.flat_map(|own| on_ranks(&plan.parts[pair[own]].ranks, measured.clone())),
            );
        }
        all
    }

    /// The setting that fits the tokens from `first` on better than any factor. One token would not do,
    /// since all wider windows are alike at the first that they change.
    fn wrong_setting(&self, plan: &ViewPlan, observed: &Observed, first: usize) -> Option<Cause> {
        let tried = observed.settings.first()?.1.iter().map(|it| it.0).filter(|it| *it >= first);
        let start = tried.clone().next()?;
        let at = start..start + tried.zip(start..).take_while(|(own, next)| own == next).count();
        let of_setting = |(setting, tokens): &(_, Vec<(usize, Token)>)| {
            let own = tokens.iter().filter(|it| at.contains(&it.0));
            let along =
                own.map(|(at, it)| it.along(0, observed.groups.by_input(*at), self.rounding.size));
            Tested::setting(*setting, 0, Fit::of(&Vec::from_iter(along), self.threshold))
        };
        let mut tested = self.test_positions(plan, observed, &at);
        tested.extend(observed.settings.iter().map(of_setting));
        let [squares, rounding] = observed.squares(&at, self.rounding.size);
        best_fit(tested.iter(), squares, rounding)
            .map(|it| it.cause)
            .filter(|it| matches!(it, Cause::Setting(_)))
    }

    /// Finds where a breach comes from. Returns `None` if it is from the view's own projections and
    /// fits no factor, so that the parts' own measurements say all that is known.
    fn place(
        &self,
        plan: &ViewPlan,
        observed: &Observed,
        breach: Reading,
        measured: &Measurement,
    ) -> Option<Vec<Measurement>> {
        if let Some(cause) = self.wrong_setting(plan, observed, breach.position) {
            let (site, stage, cause) = (plan.blocks[0], Stage::Downstream, Some(cause));
            let ranks =
                Vec::from_iter(0..=plan.parts.iter().flat_map(|it| it.ranks.clone()).max()?);
            return Some(
                on_ranks(&ranks, Measurement { site, stage, cause, ..measured.clone() }).collect(),
            );
        }
        let own = breach.position..breach.last + 1;
        let rest =
            self.phases.iter().filter(|it| it.0 == breach.phase).map(|it| own.start..it.1.end);
        for at in [own.clone()].into_iter().chain(rest) {
            let tested = self.test_positions(plan, observed, &at);
            let [squares, rounding] = observed.squares(&at, self.rounding.size);
            if let Some(found) = best_fit(tested.iter(), squares, rounding) {
                let direction = &plan.directions[found.rank];
                let named =
                    direction.measured(measured.rows, measured.readings.clone(), Some(found.cause));
                return Some(on_ranks(&direction.ranks, named).collect());
            }
        }
        // A wrong residual shows in every rank's keys and values. NaN counts as wrong.
        let mean = |it: &Vec<_>| {
            within(it, &own).iter().map(|it| (it.error / it.noise).min(1e6)).sum::<f32>()
                / own.len() as f32
        };
        let means = observed.samples.iter().map(mean);
        let (least, most) =
            (means.clone().fold(f32::INFINITY, f32::min), means.fold(0.0, f32::max));
        let (&first, &last) = plan.blocks.first().zip(plan.blocks.last())?;
        let is_confined = least < 1.0 && CONTRAST * least < most;
        let unplaced = Measurement {
            site: first,
            stage: Stage::Unplaced,
            cause: Some(Cause::UpTo(last)),
            ..measured.clone()
        };
        (!is_confined).then(|| vec![unplaced])
    }
}
