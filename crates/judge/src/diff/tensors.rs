//! Walks two runs' sites in running order, to the first that differs. Whatever differs at a later
//! site may follow from it, and nothing at an earlier one can.

use std::collections::BTreeSet;

use tpgate_base::{
    ids::{Rank, Site, TokenId},
    text::ranks,
};
use tpgate_evidence::{Finding, FindingKind, Real};
use tpgate_numerics::precision::Precision;

use super::{
    noise::{self, Breach, Gap, Noise},
    shares::{self, Segment},
    side::{Part, Side},
    suspect,
};
use crate::verdict::SiteErrors;

pub struct Walk<'a> {
    sides: &'a [Side<'a>; 2],
    /// The tokens that both runs were fed.
    tokens: &'a [TokenId],
    pub noise: Noise,
    pub heat: Vec<SiteErrors>,
    /// The positions at which the logits were compared.
    pub scored: BTreeSet<usize>,
    /// Both runs traced the positions below this.
    pub traced: usize,
}

impl<'a> Walk<'a> {
    pub fn new(sides: &'a [Side<'a>; 2], tokens: &'a [TokenId], precision: Precision) -> Self {
        let traced = sides.iter().map(Side::traced).fold(tokens.len(), usize::min);
        Self {
            sides,
            tokens,
            noise: Noise::new(precision),
            heat: Vec::new(),
            scored: BTreeSet::new(),
            traced,
        }
    }

    pub fn first_difference(&mut self) -> Option<Finding> {
        let sites = &self.sides[0].sites() | &self.sides[1].sites();
        sites.into_iter().find_map(|site| {
            [Part::Input, Part::Result].into_iter().find_map(|part| self.step(site, part))
        })
    }

    fn step(&mut self, site: Site, part: Part) -> Option<Finding> {
        if let Some(split) = self.sides.iter().find_map(|side| side.split(site, part)) {
            return Some(split);
        }
        let rows = self.sides.each_ref().map(|side| side.rows(site, part));
        let gap = Gap::between(&rows[0], &rows[1], self.tokens);
        if part == Part::Input {
            let breach = self.noise.breach(site, &gap)?;
            let hint = "the sites before it agree, so look at the norm or the residual sum";
            return Some(self.finding(site, &breach, part, &[], hint));
        }
        if site.layer.is_some()
            && let Some(position) = (0..self.traced).find(|at| !gap.errors.contains_key(at))
        {
            let label = &self.sides[usize::from(rows[0].contains_key(&position))].run.label;
            let message = format!(
                "{label} has no result for {site}, token {position}; is it the same model?"
            );
            return Some(Finding {
                token_index: Some(position),
                ..Finding::new(FindingKind::TraceDiffers, [], message).at(site)
            });
        }
        if gap.errors.is_empty() {
            return None;
        }
        if site == Site::LOGITS {
            self.scored.extend(gap.errors.keys());
        }

        let segments = shares::segments(self.sides, site, &gap);
        let gains: Vec<f32> = segments
            .iter()
            .map(|it| noise::gain(&it.pairs(&gap.distinct)).unwrap_or(0.0))
            .collect();
        let (gain, gain_bound) =
            (gains.iter().copied().fold(0.0, f32::max), self.noise.gain_bound(site));
        let ratio = self.noise.ratio(site, &gap).worse(Real(gain / gain_bound));
        let (found, blamed) = if let Some(breach) = self.noise.breach(site, &gap) {
            let (guilty, hint) = self.blame(&segments, &breach);
            let found = self.finding(site, &breach, part, &guilty, hint);
            (Some(found.clone()), found.ranks)
        } else if gain > gain_bound {
            let guilty: Vec<_> = segments
                .iter()
                .zip(&gains)
                .filter(|(_, own)| **own > gain / 2.0)
                .map(|it| it.0)
                .collect();
            let guilty = if guilty.len() < segments.len() { guilty } else { Vec::new() };
            let breach = Breach {
                positions: gap.distinct.clone(),
                error: Real(gain),
                bound: gain_bound,
                steady: true,
            };
            let found = self.finding(
                site,
                &breach,
                part,
                &guilty,
                "that is a steady factor on one share of the result",
            );
            (Some(found.clone()), found.ranks)
        } else {
            self.noise.absorb(&gap);
            (None, Vec::new())
        };
        let own = |rank| (blamed.is_empty() || blamed.contains(&rank)).then_some(ratio);
        let world = self.sides[suspect(self.sides.each_ref().map(|side| side.run))].run.world;
        self.heat.push(SiteErrors { site, ranks: Rank::all(world).map(own).collect() });
        found
    }

    /// The segments that account for a breach, and a line on what that means.
    fn blame<'s>(
        &self,
        segments: &'s [Segment],
        breach: &Breach,
    ) -> (Vec<&'s Segment>, &'static str) {
        let errors: Vec<f32> = segments.iter().map(|it| it.error(&breach.positions)).collect();
        let largest = errors.iter().copied().fold(0.0, f32::max);
        let least = (largest / 2.5).min(10.0 * self.noise.level);
        let guilty: Vec<_> =
            segments.iter().zip(errors).filter(|(_, own)| *own >= least).map(|it| it.0).collect();
        if segments.len() < 2 || segments.iter().any(|it| it.pairs(&breach.positions).is_empty()) {
            (Vec::new(), "the traces do not split this result by rank")
        } else if largest < breach.error.0.min(1.0) / 8.0 {
            (Vec::new(), "every rank's share agrees, so look at the all-reduce and what follows it")
        } else if guilty.len() == segments.len() {
            (Vec::new(), "every rank's share differs, so the cause is common to them")
        } else {
            (guilty, "the other shares of the result agree")
        }
    }

    fn finding(
        &self,
        site: Site,
        breach: &Breach,
        part: Part,
        guilty: &[&Segment],
        hint: &str,
    ) -> Finding {
        let runs = self.sides.each_ref().map(|side| side.run);
        let owners = |side: usize| {
            Vec::from_iter(BTreeSet::from_iter(
                guilty.iter().flat_map(|it| it.owners[side].clone()),
            ))
        };
        let name = |side: usize| match guilty.is_empty() || runs[side].world == 1 {
            true => runs[side].label.clone(),
            false => format!("{} of {}", ranks(&owners(side)), runs[side].label),
        };
        let (side, position) = (suspect(runs), breach.positions[0]);
        let message = format!(
            "{} and {} part at {site}, token {position}\nthe {} is off by {}{}; the bound here is {}\n{hint}",
            name(side),
            name(1 - side),
            part,
            breach.error,
            if breach.steady { " over most tokens" } else { "" },
            Real(breach.bound),
        );
        Finding {
            token_index: Some(position),
            ..Finding::new(FindingKind::TraceDiffers, owners(side), message).at(site)
        }
    }
}
