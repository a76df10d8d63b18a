//! Estimates how far apart two correct runs may be at each site.
//!
//! Rounding error compounds from layer to layer, by an amount that depends on the model and the
//! prompt, so no fixed bound fits. Noise grows gradually, whereas a fault causes a jump. Each site
//! is therefore held to a multiple of the error that the sites before it showed.
//! `docs/figures.md` has the measurements of clean runs.

use std::collections::{BTreeMap, BTreeSet};

use tpgate_base::ids::{Op, Site, TokenId};
use tpgate_evidence::{
    Real,
    statistic::{Along, Fit, Threshold},
    trace::Row,
    trace_journal::Rows,
};
use tpgate_numerics::precision::Precision;

/// A token's error may be this many times the error that it inherits from earlier sites.
const MAX_TOKEN_MULTIPLE: f32 = 40.0;
/// The noise level may grow to this many times its base level. Without a limit, an error that grows
/// a little at each site would pass as noise.
const MAX_GROWTH: f32 = 16.0;
/// Limits how far a token's error may jump at one site, so that a lost row, whose relative error is
/// 1, is caught even in bf16.
const MAX_JUMP: f32 = 0.7;
/// In 16 bits, two correct runs often send a token to different experts where their logits nearly
/// tie. Its result may then be unrelated to the other run's, so only most tokens can be compared.
const MAX_REROUTED: f32 = 4.0;
/// With fewer distinct tokens than this, the median error is not meaningful.
const MIN_MEDIAN_TOKENS: usize = 8;
/// With fewer distinct tokens than this, [`gain`] is not meaningful.
const MIN_GAIN_TOKENS: usize = 16;
const GAIN_THRESHOLD: Threshold = Threshold(6.0);

/// The difference between the two runs' values of one tensor at one site, token by token.
pub struct TensorDiff {
    pub errors: Rows<f32>,
    /// The larger of the two norms.
    pub norms: Rows<f32>,
    /// The position at which each token id first occurs. Repeats of one token have correlated
    /// errors, so they count as one sample.
    pub distinct: Vec<usize>,
    /// The positions whose token equals the one before. In a run of repeated tokens, half precision
    /// can give a single token a very large error, so `MAX_JUMP` does not apply to them.
    repeats: BTreeSet<usize>,
}

impl TensorDiff {
    pub fn between(a: &Rows<&Row>, b: &Rows<&Row>, tokens: &[TokenId]) -> Self {
        let both = || a.range(..tokens.len()).filter_map(|(&at, a)| Some((at, *a, *b.get(&at)?)));
        let mut seen = BTreeSet::new();
        Self {
            errors: both().map(|(at, a, b)| (at, a.error(b))).collect(),
            norms: both()
                .map(|(at, a, b)| (at, a.norm().max(b.norm()).max(f32::MIN_POSITIVE)))
                .collect(),
            distinct: both().map(|(at, ..)| at).filter(|&at| seen.insert(tokens[at])).collect(),
            repeats: (1..tokens.len()).filter(|&at| tokens[at] == tokens[at - 1]).collect(),
        }
    }

    fn median(&self) -> Option<f32> {
        let mut errors: Vec<f32> = self.distinct.iter().map(|at| self.errors[at]).collect();
        errors.sort_by(|a, b| a.abs().total_cmp(&b.abs()));
        (errors.len() >= MIN_MEDIAN_TOKENS).then(|| errors[(errors.len() - 1) / 2])
    }
}

pub struct Breach {
    /// The tokens that show it, in order.
    pub positions: Vec<usize>,
    pub error: Real,
    pub bound: f32,
    /// Whether the error holds over most tokens, and not only for single ones.
    pub steady: bool,
}

pub struct NoiseModel {
    base_level: f32,
    pub rounds_to_16_bits: bool,
    /// The largest median error so far.
    pub level: f32,
    /// Each token's largest error so far.
    inherited: BTreeMap<usize, f32>,
}

impl NoiseModel {
    pub fn new(precision: Precision) -> Self {
        let base_level = match precision {
            Precision::Fp32 => 2e-5,
            Precision::Fp16 => 1e-3,
            Precision::Bf16 => 8e-3,
        };
        Self {
            base_level,
            rounds_to_16_bits: precision != Precision::Fp32,
            level: base_level,
            inherited: BTreeMap::new(),
        }
    }

    fn median_bound(&self, site: Site) -> f32 {
        self.level * if site.has_history() { 4.0 } else { 3.0 }
    }

    /// The bound on [`gain`]. All tokens attend to the first token, so its rounding error shifts
    /// them all in the same way, and attention needs a wide bound. An MLP has no such bias.
    pub fn gain_bound(&self, site: Site) -> f32 {
        self.level * if site.has_history() { 4.0 } else { 0.7 }
    }

    fn token_bound(&self, site: Site, diff: &TensorDiff, position: usize) -> f32 {
        let inherited =
            self.inherited.get(&position).map_or(self.level, |earlier| earlier.max(self.level));
        // An embedding lookup is a copy and the LM head is a single matrix product, so neither
        // magnifies a difference.
        let multiple = match site.op {
            Op::Embed => 1.0,
            Op::Logits => 5.0,
            Op::Moe if self.rounds_to_16_bits => return MAX_REROUTED,
            Op::Attention | Op::Deltanet | Op::Mlp | Op::Moe => MAX_TOKEN_MULTIPLE,
        };
        let limit =
            if diff.repeats.contains(&position) { f32::MAX } else { MAX_JUMP + 2.0 * inherited };
        (multiple * inherited).min(limit)
    }

    /// The largest ratio of an error to its bound. It is above 1 exactly when there is a breach.
    pub fn ratio(&self, site: Site, diff: &TensorDiff) -> Real {
        let each =
            diff.errors.iter().map(|(&at, error)| Real(error / self.token_bound(site, diff, at)));
        each.fold(Real(diff.median().unwrap_or(0.0) / self.median_bound(site)), Real::worse)
    }

    pub fn breach(&self, site: Site, diff: &TensorDiff) -> Option<Breach> {
        let beyond = |bound: &dyn Fn(usize) -> f32| -> Vec<usize> {
            let over = diff.errors.iter().filter(|(at, error)| Real(**error).exceeds(bound(**at)));
            over.map(|(at, _)| *at).collect()
        };
        let bound = self.median_bound(site);
        if let Some(error) = diff.median().map(Real).filter(|median| median.exceeds(bound)) {
            return Some(Breach { positions: beyond(&|_| bound), error, bound, steady: true });
        }
        let positions = beyond(&|at| self.token_bound(site, diff, at));
        let first = *positions.first()?;
        Some(Breach {
            error: Real(diff.errors[&first]),
            bound: self.token_bound(site, diff, first),
            positions,
            steady: false,
        })
    }

    /// Raises the noise estimates to include a site that was within its bounds.
    pub fn update(&mut self, diff: &TensorDiff) {
        self.level = diff.median().unwrap_or(0.0).clamp(self.level, MAX_GROWTH * self.base_level);
        for (&position, &error) in &diff.errors {
            let earlier = self.inherited.entry(position).or_default();
            *earlier = earlier.max(error.min(MAX_TOKEN_MULTIPLE * MAX_GROWTH * self.base_level));
        }
    }
}

/// Fits a constant scale factor between the two runs' values, and returns the size of the error
/// that it explains, or `None` if the factor is not statistically significant. Noise averages out
/// over tokens and a wrong scale does not, so this detects errors below a single token's noise.
pub fn gain(pairs: &[[f32; 2]]) -> Option<f32> {
    let along = |(group, &[a, b]): (usize, &[f32; 2])| {
        let (a, b) = (f64::from(a), f64::from(b));
        Along::new(group, a * (b - a), a * a)
    };
    let fit = Fit::of(&Vec::from_iter(pairs.iter().enumerate().map(along)), GAIN_THRESHOLD);
    let explained = (fit.explains(fit.size) / pairs.len() as f64).sqrt() as f32;
    (pairs.len() >= MIN_GAIN_TOKENS && fit.size.abs() > GAIN_THRESHOLD.0 * fit.standard_error)
        .then_some(explained)
}
