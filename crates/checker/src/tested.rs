//! A cause that was fitted to a rank's errors, and the choice among those that were tested.

use tpgate_base::ids::Expert;
use tpgate_evidence::{
    cause::{Cause, Scaled, Setting},
    statistic::Fit,
};

/// It takes this many wrong tokens to single out an expert among several that each of them went to.
const MIN_WRONG_TOKENS: usize = 3;
/// A factor must be off by this many roundings, since rounding has small biases of its own.
const LEAST_FACTOR: f32 = 1.25;
/// All ranks run the same code and so share those biases. One rank must be this many roundings
/// further off than the others.
const LEAST_DIFFERENCE: f32 = 0.5;
/// The errors must have this much of a setting's effect.
const LEAST_SETTING: f32 = 0.25;

/// One cause, fitted to one rank's errors.
#[derive(Clone, Copy, Debug)]
pub struct Tested {
    pub cause: Cause,
    pub rank: usize,
    /// How far the factor is from 1, or how much of the setting's effect the errors have.
    pub fit: Fit,
    /// The most that rounding can make of that.
    pub bound: f32,
}

impl Tested {
    pub fn factor(scaled: Scaled, rank: usize, fit: Fit, rounding: f32) -> Self {
        let cause = Cause::Factor(scaled, 1.0 + fit.size);
        Self { cause, rank, fit, bound: LEAST_FACTOR * rounding + fit.margin }
    }

    pub fn setting(setting: Setting, rank: usize, fit: Fit) -> Self {
        Self { cause: Cause::Setting(setting), rank, fit, bound: LEAST_SETTING + fit.margin }
    }

    /// Widens the bound to what rounding that all tokens share can give.
    pub fn with_bound(self, bound: f32) -> Self {
        Self { bound: self.bound.max(bound), ..self }
    }

    /// Narrows a factor's bound, given how far off the other ranks' factors are.
    pub fn narrow(&mut self, others: f32, rounding: f32) {
        self.bound = self.bound.min(others + LEAST_DIFFERENCE * rounding + self.fit.margin);
    }

    pub fn is_significant(&self) -> bool {
        match self.cause {
            Cause::Setting(_) => self.fit.size > self.bound,
            _ => self.fit.size.abs() > self.bound,
        }
    }

    /// How much of the rank's sum of squared errors the cause accounts for.
    pub fn explained(&self) -> f64 {
        self.fit.explains(if let Cause::Setting(_) = self.cause { 1.0 } else { self.fit.size })
    }

    /// Whether another rank has this cause too, to at least half the extent.
    pub fn is_shared_by(&self, other: &Self) -> bool {
        let is_same = match (self.cause, other.cause) {
            (Cause::Factor(own, _), Cause::Factor(other, _)) => own == other,
            (own, other) => own == other,
        };
        is_same && other.fit.size / self.fit.size > 0.5
    }
}

/// The significant cause that accounts for the most error.
pub fn likeliest(tested: &[Tested]) -> Option<&Tested> {
    let significant = tested.iter().filter(|it| it.is_significant());
    significant.max_by(|a, b| a.explained().total_cmp(&b.explained()))
}

/// The cause of some errors, which are known to be a fault. `squares` is their sum of squares,
/// and `rounding` is what that would be without a fault. A cause that leaves much of a fault
/// unexplained is not named, however significant it is, since a large fault has a part in most
/// directions.
pub fn best_fit<'t>(
    tested: impl Iterator<Item = &'t Tested>,
    squares: f64,
    rounding: f64,
) -> Option<&'t Tested> {
    let fits = |it: &&Tested| {
        let left = squares - it.explained();
        left < squares / 2.0 || it.is_significant() && left <= rounding
    };
    tested.filter(fits).max_by(|a, b| a.explained().total_cmp(&b.explained()))
}

/// The same among the causes that were fitted to one rank's errors.
pub fn explanation(tested: &[Tested], rank: usize, squares: f64, rounding: f64) -> Option<Cause> {
    best_fit(tested.iter().filter(|it| it.rank == rank), squares, rounding).map(|it| it.cause)
}

/// The routed expert that explains a rank's wrong tokens, if just one does. Each token comes with
/// the experts that the rank ran it on, and whether it is wrong.
pub fn suspect_expert(tokens: &[(Vec<Expert>, bool)]) -> Option<usize> {
    // A fault may start at any token, so those before the first wrong one show nothing.
    let tokens = &tokens[tokens.iter().position(|(_, is_wrong)| *is_wrong)?..];
    let wrong = || tokens.iter().filter(|(_, is_wrong)| *is_wrong).map(|(experts, _)| experts);
    let explains = |expert: &&Expert| {
        let users = tokens.iter().filter(|(experts, _)| experts.contains(expert));
        // A token that gives the expert little weight may stay within its bound.
        wrong().all(|experts| experts.contains(expert)) && 2 * wrong().count() > users.count()
    };
    let [&expert] = Vec::from_iter(tokens[0].0.iter().filter(explains))[..] else { return None };
    let others_are_right =
        tokens.iter().any(|(experts, _)| !experts.is_empty() && !experts.contains(&expert));
    let is_alone = wrong().all(|experts| experts.len() == 1);
    expert.index().filter(|_| is_alone || others_are_right && wrong().count() >= MIN_WRONG_TOKENS)
}

#[cfg(test)]
mod tests {
    use tpgate_evidence::statistic::{Along, Threshold};

    use super::*;

    /// A fit to 100 tokens, whose direction has this square and explains `size² × square × 100`.
    fn fit(size: f64, square: f64) -> Fit {
        let token = |id: u32| {
            let error = square * size * (1.0 + 0.01 * f64::from(id % 2));
            Along::new(id as usize, error, square)
        };
        Fit::of(&Vec::from_iter((0..100).map(token)), Threshold(7.0))
    }

    fn head(rank: usize, size: f64) -> Tested {
        Tested::factor(Scaled::Head(2), rank, fit(size, 0.25), 1.0 / 256.0)
    }

    #[test]
    fn a_sure_factor_counts_only_beyond_the_bias_of_rounding_and_its_yardstick() {
        assert!(head(0, -0.006).is_significant() && !head(0, 0.004).is_significant());
        assert!(!head(0, 0.02).with_bound(0.021).is_significant());
        assert_eq!(head(0, 0.02).with_bound(0.0).bound, head(0, 0.02).bound);
    }

    #[test]
    fn a_setting_counts_only_if_much_of_its_effect_is_there() {
        let setting = |size| Tested::setting(Setting::Window(8), 0, fit(size, 1.0));
        assert_eq!([-1.0, 0.2, 0.9].map(|it| setting(it).is_significant()), [false, false, true]);
    }

    #[test]
    fn one_head_is_told_from_the_whole_output_by_what_each_explains() {
        let whole = |size| Tested::factor(Scaled::Output, 0, fit(size, 1.0), 1.0 / 256.0);
        let named = |tested: &[Tested]| likeliest(tested).map(|it| it.cause);
        assert_eq!(named(&[whole(0.01), head(0, 0.04)]), Some(head(0, 0.04).cause));
        assert_eq!(named(&[whole(0.04), head(0, 0.04)]), Some(whole(0.04).cause));
        assert!(head(0, 0.04).is_shared_by(&head(1, 0.03)));
        assert!(!head(0, 0.04).is_shared_by(&head(1, 0.01)));
        assert!(!head(0, 0.04).is_shared_by(&whole(0.04)));
    }

    #[test]
    fn a_cause_that_leaves_a_fault_unexplained_is_not_named() {
        let (tested, cause) = ([head(1, 0.02)], Some(head(1, 0.02).cause));
        assert_eq!(explanation(&tested, 1, 0.015, 0.0), cause);
        assert_eq!(explanation(&tested, 1, 0.03, 0.025), cause);
        assert_eq!(explanation(&tested, 1, 0.03, 0.01), None);
        assert_eq!(explanation(&tested, 0, 0.015, 0.0), None);
        assert_eq!(explanation(&tested, 1, f64::NAN, 1.0), None);
    }

    fn named(tokens: &[(&[usize], bool)]) -> Option<usize> {
        let token = |(experts, is_wrong): &(&[usize], bool)| {
            (experts.iter().copied().map(Expert::Routed).collect(), *is_wrong)
        };
        suspect_expert(&Vec::from_iter(tokens.iter().map(token)))
    }

    #[test]
    fn an_expert_is_named_only_if_the_tokens_without_it_are_right() {
        let wrong: [(&[usize], bool); 3] = [(&[1, 2], true), (&[2, 3], true), (&[0, 2], true)];
        assert_eq!(named(&[&wrong[..], &[(&[0, 1], false)]].concat()), Some(2));
        assert_eq!(named(&wrong), None);
        assert_eq!(named(&[&wrong[..], &[(&[0, 1], true), (&[0, 3], false)]].concat()), None);
    }

    #[test]
    fn one_wrong_token_names_an_expert_only_if_the_rank_ran_no_other_for_it() {
        assert_eq!(named(&[(&[1, 2], true), (&[1, 3], false), (&[1, 0], false)]), None);
        assert_eq!(named(&[(&[0], false), (&[2], true), (&[], false)]), Some(2));
    }
}
