//! Fits the small causes to the errors of the short prompts, and names one only if no other could
//! account for them.

use std::collections::BTreeSet;

use tpgate_base::ids::{Rank, Site};
use tpgate_evidence::{
    Real,
    cause::{Scaled, Setting},
    measurement::Phase,
    probe::{Lean, Sensitivity},
    statistic::{Along, Fit, Threshold},
};

use crate::{sample::dot, tested::Tested};

/// A fault may be in one phase alone, and shows sooner in both together.
pub const PHASES: [&[Phase]; 3] =
    [&[Phase::Prefill, Phase::Decode], &[Phase::Prefill], &[Phase::Decode]];
/// A cause is told from another by this many standard errors.
const APART: f32 = 4.0;

/// A spare token is worth this much of a fixed one, of which more is known.
const SPARE_WORTH: f32 = 0.5;
/// A factor is a suspect at this share of the bound that it would have after a follow-up.
const SUSPECT: f32 = 0.8;
/// The most sites that are followed up.
const FOLLOWED: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Candidate {
    Setting(Setting),
    /// A factor on one rank's partial, or else on all of a site's output.
    Factor(Site, Option<Rank>),
}

/// One token's error and the direction of each candidate, in units of its noise.
pub struct Seen {
    pub error: Vec<f32>,
    /// One that was not computed is empty, which counts as zero.
    pub directions: Vec<Vec<f32>>,
    /// How far each rounding of the requests' shared start moves it.
    pub shared: Vec<Vec<f32>>,
    pub phase: Phase,
}

impl Seen {
    pub fn rows(&mut self) -> impl Iterator<Item = &mut Vec<f32>> {
        self.directions.iter_mut().chain(&mut self.shared).chain([&mut self.error])
    }
}

pub struct Fitting<'a> {
    pub candidates: &'a [Candidate],
    /// The tokens of each request. They share the rounding of its own keys, so they count as one sample.
    pub requests: Vec<Vec<Seen>>,
    /// What [`super::bias::bounds`] gives for the fixed prompts.
    pub biases: [Vec<f32>; 3],
    /// The phase of each token of the requests that a suspect can be followed up on.
    pub spare: Vec<Vec<Phase>>,
    pub threshold: Threshold,
    pub rounding: f32,
    /// Whether the errors are known to be a fault, of which a cause must then explain half.
    pub is_wrong: bool,
}

/// The fit of each candidate to the tokens of some phases.
struct Fits {
    phases: &'static [Phase],
    tested: Vec<Tested>,
}

impl Fitting<'_> {
    /// Sums something over each request's tokens.
    fn sums(&self, phases: &[Phase], of: impl Fn(&Seen) -> f64) -> Vec<f64> {
        let own = |tokens: &Vec<Seen>| {
            tokens.iter().filter(|it| phases.contains(&it.phase)).map(&of).sum()
        };
        self.requests.iter().map(own).collect()
    }

    /// The dot products of two directions, or of a direction and the error.
    fn products(&self, phases: &[Phase], first: usize, second: Option<usize>) -> Vec<f64> {
        self.sums(phases, |it| {
            dot(&it.directions[first], second.map_or(&it.error, |at| &it.directions[at]))
        })
    }

    fn fit(&self, products: impl Iterator<Item = (f64, f64)>) -> Fit {
        let along = |(group, (error, direction))| Along::new(group, error, direction);
        Fit::of(&Vec::from_iter(products.enumerate().map(along)), self.threshold)
    }

    fn tested(&self, phases: &[Phase], index: usize, fit: Fit) -> Tested {
        let tested = match self.candidates[index] {
            Candidate::Setting(setting) => Tested::setting(setting, 0, fit),
            Candidate::Factor(..) => Tested::factor(Scaled::Output, 0, fit, self.rounding),
        };
        let biases = PHASES.iter().zip(&self.biases).find(|it| *it.0 == phases);
        tested.with_bound(biases.and_then(|it| it.1.get(index)).unwrap_or(&0.0).hypot(fit.margin))
    }

    fn test(&self, phases: &'static [Phase]) -> Fits {
        let test = |(index, candidate)| {
            let [errors, squares] = [None, Some(index)].map(|it| self.products(phases, index, it));
            let fit = self.fit(errors.into_iter().zip(squares));
            let tested = self.tested(phases, index, fit);
            tracing::trace!(
                requests = self.requests.len(),
                ?phases,
                ?candidate,
                ?fit,
                tested.bound
            );
            tested
        };
        Fits { phases, tested: self.candidates.iter().enumerate().map(test).collect() }
    }

    fn tokens(&self, phases: &[Phase]) -> usize {
        self.requests.iter().flatten().filter(|it| phases.contains(&it.phase)).count()
    }

    /// The candidates that are factors on blocks, each with its index.
    fn on_blocks(&self) -> impl Iterator<Item = (usize, Site, Option<Rank>)> {
        self.candidates.iter().enumerate().filter_map(|(index, it)| match *it {
            Candidate::Factor(site, rank) => site.layer.map(|_| (index, site, rank)),
            Candidate::Setting(_) => None,
        })
    }

    /// The fits, each with about the bound that it would have after a follow-up.
    fn projected(&self, phases: &'static [Phase]) -> Fits {
        let spare = self.spare.iter().map(|it| it.iter().filter(|it| phases.contains(it)).count());
        let (own, more) = (self.tokens(phases) as f32, spare.clone().sum::<usize>() as f32);
        let requests =
            self.requests.len() as f32 + SPARE_WORTH * spare.filter(|it| *it > 0).count() as f32;
        let factor = (own / (own + SPARE_WORTH * more)).sqrt()
            * self.threshold.estimated_with(requests - 1.0);
        let project = |(index, Tested { mut fit, .. })| {
            fit.margin = fit.margin.min(factor * fit.standard_error);
            self.tested(phases, index, fit)
        };
        Fits {
            phases,
            tested: self.test(phases).tested.into_iter().enumerate().map(project).collect(),
        }
    }

    /// The site that more tokens would most likely show a fault at, and the nearest of those that it
    /// cannot yet be told from, in order.
    pub fn suspects(&self) -> Vec<Site> {
        let all = PHASES.map(|it| self.projected(it));
        let each = all
            .iter()
            .flat_map(|fits| self.on_blocks().map(move |it| (fits, it, fits.tested[it.0])));
        let suspects = each
            .filter(|(.., it)| !self.spare.is_empty() && it.fit.size.abs() > SUSPECT * it.bound);
        let Some((fits, (first, site, _), _)) =
            suspects.max_by(|a, b| a.2.explained().total_cmp(&b.2.explained()))
        else {
            return Vec::new();
        };
        let mut rivals =
            Vec::from_iter(self.on_blocks().filter(|it| !self.is_apart(fits, first, it.0)));
        rivals
            .sort_by(|a, b| fits.tested[b.0].explained().total_cmp(&fits.tested[a.0].explained()));
        let mut sites = BTreeSet::from([site]);
        for (_, site, _) in rivals {
            sites.extend((sites.len() < FOLLOWED).then_some(site));
        }
        sites.into_iter().collect()
    }

    /// Whether the errors still lean towards one candidate once all that another can explain is out.
    fn is_apart(&self, fits: &Fits, own: usize, other: usize) -> bool {
        let [own_error, other_error, own_square, other_square, both] = [
            (own, None),
            (other, None),
            (own, Some(own)),
            (other, Some(other)),
            (own, Some(other)),
        ]
        .map(|(first, second)| self.products(fits.phases, first, second));
        let total = other_square.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        let (of_own, of_error) =
            (both.iter().sum::<f64>() / total, other_error.iter().sum::<f64>() / total);
        let left = self.fit((0..both.len()).map(|at| {
            let error = own_error[at]
                - of_own * other_error[at]
                - of_error * (both[at] - of_own * other_square[at]);
            (error, own_square[at] - of_own * (2.0 * both[at] - of_own * other_square[at]))
        }));
        left.size * fits.tested[own].fit.size.signum() > APART * left.standard_error
    }

    /// The significant candidate that explains the most, and is no mere echo of a smaller bias.
    fn likeliest(&self, fits: &Fits) -> Option<usize> {
        let all = || fits.tested.iter().enumerate();
        let mut significant = Vec::from_iter(all().filter(|it| it.1.is_significant()));
        significant.sort_by(|a, b| b.1.explained().total_cmp(&a.1.explained()));
        let stands = |(own, tested): &(usize, &Tested)| {
            let mut better =
                all().filter(|(_, it)| !it.is_significant() && it.explained() > tested.explained());
            better.all(|(other, _)| self.is_apart(fits, *own, other))
        };
        significant.into_iter().find(stands).map(|it| it.0)
    }

    fn unnamed(&self, fits: &Fits, index: usize) -> Lean {
        let (tokens, tested) = (self.tokens(fits.phases), fits.tested[index]);
        let (size, bound) = (Real(tested.fit.size), Real(tested.bound));
        Lean {
            phases: fits.phases.to_vec(),
            tokens,
            size,
            bound,
            cause: None,
            site: None,
            ranks: Vec::new(),
        }
    }

    fn named(&self, fits: &Fits, index: usize) -> Lean {
        let (lean, tested) = (self.unnamed(fits, index), fits.tested[index]);
        let squares: f64 = self.sums(fits.phases, |it| dot(&it.error, &it.error)).iter().sum();
        let is_rival = |other: &usize| *other != index && !self.is_apart(fits, index, *other);
        let rivals = Vec::from_iter(
            (0..self.candidates.len()).filter(is_rival).map(|it| self.candidates[it]),
        );
        let cause = Some(tested.cause);
        match self.candidates[index] {
            _ if self.is_wrong && tested.explained() < squares / 2.0 => lean,
            Candidate::Setting(_) if rivals.is_empty() => Lean { cause, ..lean },
            Candidate::Factor(site, rank)
                if rivals
                    .iter()
                    .all(|it| matches!(it, Candidate::Factor(at, _) if *at == site)) =>
            {
                let ranks = self.candidates.iter().filter_map(|it| match it {
                    Candidate::Factor(at, own)
                        if *at == site && rank.is_none_or(|it| Some(it) == *own) =>
                    {
                        *own
                    }
                    _ => None,
                });
                Lean {
                    cause,
                    site: Some(site),
                    ranks: ranks.filter(|_| rivals.is_empty()).collect(),
                    ..lean
                }
            }
            _ => lean,
        }
    }

    /// It leaves out what a follow-up would add, which is not known until one is made.
    /// It is that of one rank's partial where the ranks are known, and else that of a whole block.
    pub fn sensitivity(&self) -> Vec<Sensitivity> {
        let has_ranks =
            self.candidates.iter().any(|it| matches!(it, Candidate::Factor(_, Some(_))));
        let of_phases = |phases: &'static [Phase]| {
            let tested = self.test(phases).tested;
            let finest =
                self.on_blocks().filter(|it| it.2.is_some() == has_ranks).map(|it| tested[it.0]);
            let mut sizes = Vec::from_iter(finest.map(|it| it.bound + it.fit.size.abs()));
            sizes.sort_by(f32::total_cmp);
            sizes.first().filter(|it| **it < 1.0)?;
            let [at_half, at_nine_tenths, at_all] =
                [5, 9, 10].map(|tenths| Real(sizes[(sizes.len() * tenths).div_ceil(10) - 1]));
            Some(Sensitivity { phases: phases.to_vec(), at_half, at_nine_tenths, at_all })
        };
        PHASES.into_iter().filter_map(of_phases).collect()
    }

    /// The lean that is beyond its bound, or else the one that is nearest to it.
    pub fn lean(&self) -> Option<Lean> {
        let all = PHASES.map(|it| self.test(it));
        let found = all.iter().filter_map(|fits| Some((fits, self.likeliest(fits)?)));
        let explained = |(fits, index): &(&Fits, usize)| fits.tested[*index].explained();
        let found = found.max_by(|a, b| explained(a).total_cmp(&explained(b)));
        let nearness = |(fits, index): &(&Fits, usize)| {
            fits.tested[*index].fit.size.abs() / fits.tested[*index].bound
        };
        let nearest = || {
            let each = all.iter().flat_map(|fits| (0..fits.tested.len()).map(move |it| (fits, it)));
            each.filter(|it| nearness(it) > 0.0 && nearness(it) <= 1.0)
                .max_by(|a, b| nearness(a).total_cmp(&nearness(b)))
        };
        found
            .map(|(fits, it)| self.named(fits, it))
            .or_else(|| nearest().map(|(fits, it)| self.unnamed(fits, it)))
    }
}

#[cfg(test)]
mod tests {
    use tpgate_base::ids::Op;
    use tpgate_evidence::cause::Cause;
    use tpgate_numerics::seeded::SplitMix64;

    use super::*;

    const WINDOW: Setting = Setting::Window(4);
    /// The places of the candidates in [`found`].
    const ATTENTION: usize = 0;
    const FIRST: usize = 1;
    const SECOND: usize = 2;
    const BOTH: usize = 3;
    const LATER: usize = 4;
    const SETTING: usize = 5;

    fn mlp(layer: usize) -> Site {
        Site::at(layer, Op::Mlp)
    }

    /// `edit` is given each token, whose error is noise and whose directions are unrelated.
    fn found(
        is_wrong: bool,
        edit: impl Fn(&mut Seen, &mut SplitMix64),
    ) -> (Lean, Vec<Sensitivity>) {
        fitted(edit, |fitting| {
            let fitting = Fitting { is_wrong, ..fitting };
            (fitting.lean().unwrap(), fitting.sensitivity())
        })
    }

    fn fitted<T>(edit: impl Fn(&mut Seen, &mut SplitMix64), result: impl Fn(Fitting) -> T) -> T {
        let factor = |site, rank| Candidate::Factor(site, Some(Rank(rank)));
        let candidates = [
            factor(Site::at(0, Op::Attention), 0),
            factor(mlp(0), 0),
            factor(mlp(0), 1),
            Candidate::Factor(mlp(0), None),
            factor(mlp(1), 1),
            Candidate::Setting(WINDOW),
        ];
        let random = &mut SplitMix64(5);
        let mut token = |at: usize| {
            let mut row = |size: f32| Vec::from_iter((0..16).map(|_| size * random.centred()));
            let (error, mut directions) =
                (row(1.0), [20.0, 10.0, 10.0, 0.0, 5.0, 0.5].map(row).to_vec());
            directions[BOTH] =
                directions[FIRST].iter().zip(&directions[SECOND]).map(|(a, b)| a + b).collect();
            let mut seen = Seen { error, directions, shared: Vec::new(), phase: PHASES[0][at % 2] };
            edit(&mut seen, random);
            seen
        };
        let requests = (0..50).map(|_| (0..20).map(&mut token).collect()).collect();
        let (spare, threshold) = (Vec::new(), Threshold(6.0));
        result(Fitting {
            candidates: &candidates,
            biases: PHASES.map(|_| vec![0.023, 0.0, 0.0, 0.0, 0.0, 0.0]),
            requests,
            spare,
            threshold,
            rounding: 1.0 / 256.0,
            is_wrong: false,
        })
    }

    fn add(seen: &mut Seen, direction: usize, size: f32) {
        seen.error
            .iter_mut()
            .zip(&seen.directions[direction])
            .for_each(|(it, along)| *it += size * along);
    }

    /// Makes one direction nearly a multiple of another.
    fn align(seen: &mut Seen, own: usize, other: usize, times: f32) {
        seen.directions[own] = seen.directions[own]
            .iter()
            .zip(&seen.directions[other])
            .map(|(a, b)| 0.02 * a + times * b)
            .collect();
    }

    fn place(direction: usize, size: f32) -> (Option<Site>, Vec<usize>) {
        let (lean, _) = found(false, |it, _| add(it, direction, size));
        assert!(
            lean.size.0.abs() > lean.bound.0
                && (lean.size.0 / size - 1.0).abs() < 0.2
                && lean.tokens == 1000,
            "{lean:?}"
        );
        (lean.site, lean.ranks.iter().map(|it| it.0).collect())
    }

    #[test]
    fn noise_passes_and_what_it_says_it_would_catch_is_caught() {
        let (lean, sensitivity) = found(false, |_, _| {});
        assert!(lean.size.0.abs() < lean.bound.0 && lean.cause.is_none());
        let Sensitivity { at_half, at_nine_tenths, at_all, .. } = sensitivity[0];
        assert!(
            (0.01..0.014).contains(&at_half.0) && at_nine_tenths == at_all && at_all.0 < 0.026,
            "{sensitivity:?}"
        );
        assert!(sensitivity[2].at_half.0 > at_half.0);
        assert_eq!(place(ATTENTION, -1.01 * at_all.0).1, [0]);
    }

    #[test]
    fn a_factor_is_named_by_its_rank_its_site_and_its_phase() {
        assert_eq!(place(SECOND, 0.02), (Some(mlp(0)), vec![1]));
        assert_eq!(place(BOTH, -0.02), (Some(mlp(0)), vec![0, 1]));
        assert_eq!(place(SETTING, 1.0), (None, Vec::new()));
        assert_eq!(
            found(false, |it, _| add(it, SETTING, 1.0)).0.cause,
            Some(Cause::Setting(WINDOW))
        );
        let (lean, _) =
            found(false, |it, _| add(it, LATER, 0.1 * f32::from(it.phase == Phase::Decode)));
        assert_eq!((lean.phases, lean.site), (vec![Phase::Decode], Some(mlp(1))));
    }

    #[test]
    fn a_rank_or_a_site_that_cannot_be_told_from_another_is_not_named() {
        for (alike, site) in [(SECOND, Some(mlp(0))), (LATER, None)] {
            let (lean, _) = found(false, |it, _| {
                align(it, alike, FIRST, 1.0);
                add(it, FIRST, 0.05);
            });
            assert!(
                lean.size.0 > lean.bound.0 && lean.ranks.is_empty() && lean.site == site,
                "{lean:?}"
            );
        }
    }

    #[test]
    fn the_bias_of_attention_passes_and_so_does_its_echo_in_a_weaker_direction() {
        let (lean, _) = found(false, |it, _| {
            align(it, LATER, ATTENTION, 0.1);
            add(it, ATTENTION, 0.015);
        });
        assert!(lean.size.0.abs() < lean.bound.0, "{lean:?}");
    }

    #[test]
    fn a_factor_that_more_tokens_would_show_is_a_suspect() {
        let suspects = |size: f32, spare: usize, has_rival: bool| {
            fitted(
                |it, _| {
                    if has_rival {
                        align(it, FIRST, LATER, 1.0);
                    }
                    add(it, LATER, size);
                },
                |it| {
                    let fitting = Fitting { spare: vec![vec![Phase::Prefill; 30]; spare], ..it };
                    assert!(fitting.lean().is_some_and(|it| it.cause.is_none()));
                    fitting.suspects()
                },
            )
        };
        assert_eq!(suspects(0.013, 400, false), [mlp(1)]);
        assert_eq!(suspects(0.013, 400, true), [mlp(0), mlp(1)]);
        assert_eq!([suspects(0.0, 400, false), suspects(0.013, 0, false)], [[], []]);
    }

    #[test]
    fn a_large_fault_is_named_only_by_a_cause_that_explains_half_of_it() {
        for (noise, is_named) in [(3.0, true), (8.0, false)] {
            let (lean, _) = found(true, |it, random| {
                add(it, FIRST, 0.5);
                it.error.iter_mut().for_each(|it| *it += noise * random.centred());
            });
            assert_eq!(lean.cause.is_some(), is_named);
        }
    }
}
