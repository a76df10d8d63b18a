//! Compares two runs site by site, in execution order, and stops at the first site that differs. A
//! difference at a later site may be a consequence of that one, so it is not reported.

use std::collections::BTreeSet;

use tpgate_base::{
    ids::{Op, Rank, Site, TokenId},
    text::ranks,
};
use tpgate_evidence::{Finding, FindingKind, Real};
use tpgate_numerics::precision::Precision;

use super::{
    noise::{self, Breach, NoiseModel, TensorDiff},
    run_case::{RunCase, TensorRole},
    shards::{self, Segment},
    subject_index,
};
use crate::verdict::SiteErrors;

pub struct SiteComparison<'a> {
    sides: &'a [RunCase<'a>; 2],
    /// The tokens that both runs were fed.
    tokens: &'a [TokenId],
    pub noise: NoiseModel,
    pub site_errors: Vec<SiteErrors>,
    /// The number of leading positions that both runs traced.
    pub traced_len: usize,
}

impl<'a> SiteComparison<'a> {
    pub fn new(sides: &'a [RunCase<'a>; 2], tokens: &'a [TokenId], precision: Precision) -> Self {
        let traced_len = sides.iter().map(RunCase::traced_len).fold(tokens.len(), usize::min);
        Self {
            sides,
            tokens,
            noise: NoiseModel::new(precision),
            site_errors: Vec::new(),
            traced_len,
        }
    }

    pub fn first_difference(&mut self) -> Option<Finding> {
        let sites = &self.sides[0].sites() | &self.sides[1].sites();
        sites.into_iter().find_map(|site| {
            [TensorRole::Input, TensorRole::Result]
                .into_iter()
                .find_map(|role| self.compare_site(site, role))
        })
    }

    fn compare_site(&mut self, site: Site, role: TensorRole) -> Option<Finding> {
        if let Some(replica_mismatch) =
            self.sides.iter().find_map(|side| side.replica_mismatch(site, role))
        {
            return Some(replica_mismatch);
        }
        let rows = self.sides.each_ref().map(|side| side.rows(site, role));
        let diff = TensorDiff::between(&rows[0], &rows[1], self.tokens);
        if role == TensorRole::Input {
            let breach = self.noise.breach(site, &diff)?;
            let hint = "the sites before it agree, so look at the norm or the residual sum";
            return Some(self.finding(site, &breach, role, &[], hint));
        }
        if site.layer.is_some()
            && let Some(position) = (0..self.traced_len).find(|at| !diff.errors.contains_key(at))
        {
            let label = &self.sides[usize::from(rows[0].contains_key(&position))].run.label;
            let message = format!(
                "{label} has no result for {site}, token {position}; is it the same model?"
            );
            let finding = Finding::new(FindingKind::TraceDiffers, [], message);
            return Some(finding.at(site).at_token(position));
        }
        if diff.errors.is_empty() {
            return None;
        }

        let segments = shards::segments(self.sides, site, &diff);
        // Two correct runs may divide a block of experts in ways whose partials are unrelated.
        let gains: Vec<f32> = segments
            .iter()
            .filter(|_| site.op != Op::Moe)
            .map(|segment| noise::gain(&segment.pairs(&diff.distinct)).unwrap_or(0.0))
            .collect();
        let (gain, gain_bound) =
            (gains.iter().copied().fold(0.0, f32::max), self.noise.gain_bound(site));
        let ratio = self.noise.ratio(site, &diff).worse(Real(gain / gain_bound));
        let found = if let Some(breach) = self.noise.breach(site, &diff) {
            let (faulty, hint) = match self.blame(&segments, &breach) {
                (faulty, _) if faulty.is_empty() && site.op == Op::Moe => {
                    (faulty, "a near tie between experts can also do this; `tpgate audit` can tell")
                }
                blamed => blamed,
            };
            Some(self.finding(site, &breach, role, &faulty, hint))
        } else if gain > gain_bound {
            let faulty = segments_where(&segments, &gains, |its_gain| its_gain > gain / 2.0);
            let faulty = if faulty.len() < segments.len() { faulty } else { Vec::new() };
            let positions = diff.distinct;
            let breach = Breach { positions, error: Real(gain), bound: gain_bound, steady: true };
            let hint = "that is a steady factor on one shard's partial";
            Some(self.finding(site, &breach, role, &faulty, hint))
        } else {
            self.noise.update(&diff);
            None
        };
        let blamed = found.as_ref().map_or(&[][..], |found| &found.ranks);
        let ratio_of = |rank| (blamed.is_empty() || blamed.contains(&rank)).then_some(ratio);
        let world = self.sides[subject_index(self.sides.each_ref().map(|side| side.run))].run.world;
        self.site_errors.push(SiteErrors { site, ranks: Rank::all(world).map(ratio_of).collect() });
        found
    }

    /// Returns the segments that account for a breach, and a hint for the finding's message.
    fn blame<'s>(
        &self,
        segments: &'s [Segment],
        breach: &Breach,
    ) -> (Vec<&'s Segment>, &'static str) {
        let errors: Vec<f32> =
            segments.iter().map(|segment| segment.error(&breach.positions)).collect();
        let largest = errors.iter().copied().fold(0.0, f32::max);
        let threshold = (largest / 2.5).min(10.0 * self.noise.level);
        let faulty = segments_where(segments, &errors, |error| error >= threshold);
        if segments.len() < 2
            || segments.iter().any(|segment| segment.pairs(&breach.positions).is_empty())
        {
            (Vec::new(), "the traces do not split this result by rank")
        } else if largest < breach.error.0.min(1.0) / 8.0 {
            (
                Vec::new(),
                "every rank's partial agrees, so look at the all-reduce and what follows it",
            )
        } else if faulty.len() == segments.len() {
            (Vec::new(), "every rank's partial differs, so the cause is common to them")
        } else {
            (faulty, "the other ranks' partials agree")
        }
    }

    fn finding(
        &self,
        site: Site,
        breach: &Breach,
        role: TensorRole,
        faulty: &[&Segment],
        hint: &str,
    ) -> Finding {
        let runs = self.sides.each_ref().map(|side| side.run);
        let owners = |side: usize| {
            Vec::from_iter(BTreeSet::from_iter(
                faulty.iter().flat_map(|segment| segment.owners[side].clone()),
            ))
        };
        let name = |side: usize| match faulty.is_empty() || runs[side].world == 1 {
            true => runs[side].label.clone(),
            false => format!("{} of {}", ranks(&owners(side)), runs[side].label),
        };
        let (side, position) = (subject_index(runs), breach.positions[0]);
        let message = format!(
            "{} and {} diverge at {site}, token {position}\n\
             the {role} is off by {}{}; the bound here is {}\n{hint}",
            name(side),
            name(1 - side),
            breach.error,
            if breach.steady { " over most tokens" } else { "" },
            Real(breach.bound),
        );
        Finding::new(FindingKind::TraceDiffers, owners(side), message).at(site).at_token(position)
    }
}

/// The segments whose size passes the test. `sizes` has one for each segment.
fn segments_where<'s>(
    segments: &'s [Segment],
    sizes: &[f32],
    test: impl Fn(f32) -> bool,
) -> Vec<&'s Segment> {
    segments.iter().zip(sizes).filter(|(_, size)| test(**size)).map(|(it, _)| it).collect()
}
