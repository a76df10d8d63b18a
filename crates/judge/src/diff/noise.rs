//! How far two good runs may be apart.
//!
//! Rounding compounds from layer to layer, by an amount that depends on the model and the prompt,
//! so no fixed bound fits. Noise grows by degrees and a fault is a jump: each site is held to a
//! multiple of the error that the sites before it showed. `docs/own-engine.md` has the clean runs.

use std::collections::{BTreeMap, BTreeSet};

use tpgate_base::ids::{Op, Site, TokenId};
use tpgate_evidence::{Real, trace::Row};
use tpgate_numerics::precision::Precision;

use tpgate_evidence::trace_journal::Rows;

/// How many times its inherited error one token may show.
const TOKEN: f32 = 40.0;
/// An error that creeps up by a little at each site may not raise the noise for ever.
const MAX_GROWTH: f32 = 16.0;
/// So that a lost row, whose error is 1, shows even in bf16.
const MAX_JUMP: f32 = 0.7;
/// Fewer different tokens than these have no meaningful median, or gain.
const MEDIAN_TOKENS: usize = 8;
const GAIN_TOKENS: usize = 16;

/// One tensor of both runs at one site.
pub struct Gap {
    pub errors: Rows<f32>,
    /// The larger of the two norms.
    pub norms: Rows<f32>,
    /// Where each token id first occurs. Repeats of one token err together, and count as one.
    pub distinct: Vec<usize>,
    /// Tokens that equal the one before. In a run of them, half precision can send one anywhere.
    echoes: BTreeSet<usize>,
}

impl Gap {
    pub fn between(a: &Rows<&Row>, b: &Rows<&Row>, tokens: &[TokenId]) -> Self {
        let both = || a.range(..tokens.len()).filter_map(|(&at, a)| Some((at, *a, *b.get(&at)?)));
        let mut seen = BTreeSet::new();
        Self {
            errors: both().map(|(at, a, b)| (at, a.error(b))).collect(),
            norms: both()
                .map(|(at, a, b)| (at, a.norm().max(b.norm()).max(f32::MIN_POSITIVE)))
                .collect(),
            distinct: both().map(|(at, ..)| at).filter(|&at| seen.insert(tokens[at])).collect(),
            echoes: (1..tokens.len()).filter(|&at| tokens[at] == tokens[at - 1]).collect(),
        }
    }

    fn median(&self) -> Option<f32> {
        let mut errors: Vec<f32> = self.distinct.iter().map(|at| self.errors[at]).collect();
        errors.sort_by(|a, b| a.abs().total_cmp(&b.abs()));
        (errors.len() >= MEDIAN_TOKENS).then(|| errors[(errors.len() - 1) / 2])
    }
}

pub struct Breach {
    /// The tokens that show it, in order.
    pub positions: Vec<usize>,
    pub error: Real,
    pub bound: f32,
    pub steady: bool,
}

pub struct Noise {
    unit: f32,
    /// The largest median error so far.
    pub level: f32,
    /// Each token's largest error so far.
    inherited: BTreeMap<usize, f32>,
}

impl Noise {
    pub fn new(precision: Precision) -> Self {
        let unit = match precision {
            Precision::Fp32 => 2e-5,
            Precision::Fp16 => 1e-3,
            Precision::Bf16 => 8e-3,
        };
        Self { unit, level: unit, inherited: BTreeMap::new() }
    }

    fn median_bound(&self, site: Site) -> f32 {
        self.level * if site.has_history() { 4.0 } else { 3.0 }
    }

    /// All tokens attend to the first, so its rounding shifts them alike. An MLP has no such bias.
    pub fn gain_bound(&self, site: Site) -> f32 {
        self.level * if site.has_history() { 4.0 } else { 0.7 }
    }

    fn token_bound(&self, site: Site, gap: &Gap, position: usize) -> f32 {
        let inherited = self.inherited.get(&position).map_or(self.level, |own| own.max(self.level));
        // An embedding is a copy and the head is one product: neither magnifies a difference.
        let multiple = match site.op {
            Op::Embed => 1.0,
            Op::Logits => 5.0,
            Op::Attention | Op::Deltanet | Op::Mlp => TOKEN,
        };
        let most =
            if gap.echoes.contains(&position) { f32::MAX } else { MAX_JUMP + 2.0 * inherited };
        (multiple * inherited).min(most)
    }

    /// Error over bound: above 1 exactly when there is a breach.
    pub fn ratio(&self, site: Site, gap: &Gap) -> Real {
        let each =
            gap.errors.iter().map(|(&at, error)| Real(error / self.token_bound(site, gap, at)));
        each.fold(Real(gap.median().unwrap_or(0.0) / self.median_bound(site)), Real::worse)
    }

    pub fn breach(&self, site: Site, gap: &Gap) -> Option<Breach> {
        let beyond = |bound: &dyn Fn(usize) -> f32| -> Vec<usize> {
            gap.errors
                .iter()
                .filter(|(at, error)| Real(**error).exceeds(bound(**at)))
                .map(|(at, _)| *at)
                .collect()
        };
        let bound = self.median_bound(site);
        if let Some(error) = gap.median().map(Real).filter(|median| median.exceeds(bound)) {
            return Some(Breach { positions: beyond(&|_| bound), error, bound, steady: true });
        }
        let positions = beyond(&|at| self.token_bound(site, gap, at));
        let first = *positions.first()?;
        Some(Breach {
            error: Real(gap.errors[&first]),
            bound: self.token_bound(site, gap, first),
            positions,
            steady: false,
        })
    }

    /// Takes in a site that is within its bounds.
    pub fn absorb(&mut self, gap: &Gap) {
        self.level = gap.median().unwrap_or(0.0).clamp(self.level, MAX_GROWTH * self.unit);
        for (&position, &error) in &gap.errors {
            let own = self.inherited.entry(position).or_default();
            *own = own.max(error.min(TOKEN * MAX_GROWTH * self.unit));
        }
    }
}

/// The size of the error that a steady factor between the two values explains, if chance cannot.
/// Noise averages out over tokens and a wrong scale does not, so this sees below a token's noise.
pub fn gain(pairs: &[[f32; 2]]) -> Option<f32> {
    const STANDARD_ERRORS: f32 = 6.0;
    let sum = |term: &dyn Fn(f32, f32) -> f32| pairs.iter().map(|&[a, b]| term(a, b)).sum::<f32>();
    let power = sum(&|a, _| a * a);
    let slope = sum(&|a, b| a * (b - a)) / power;
    let mismatch = sum(&|a, b| (a * (b - a - slope * a)).powi(2)).sqrt() / power;
    let size = slope.abs() * (power / pairs.len() as f32).sqrt();
    (pairs.len() >= GAIN_TOKENS && slope.abs() > STANDARD_ERRORS * mismatch).then_some(size)
}
