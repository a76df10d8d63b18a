//! The causes of a dense block. The direction of each comes from running a variant of the block
//! that has it.

use std::ops::Range;

use anyhow::Result;
use tpgate_base::ids::Op;
use tpgate_checkpoint::Config;
use tpgate_evidence::{
    cause::{Scaled, Setting},
    statistic::{Along, Fit},
};
use tpgate_kernels::Kernels;
use tpgate_numerics::precision::Precision;

use super::{dense::RecordedDense, expected::Both};
use crate::{
    ByRank,
    causes::{Causes, spread},
    recording::pass::PassAudit,
    reference::altered::Altered,
    sample::{MIN_NORM, dot},
    settings,
    tested::{Tested, likeliest},
};

/// The softmax scale is moved up and down by this much, which is far more than rounding moves it.
const SOFTMAX_STEP: f32 = 0.125;
/// All layers share rope's frequencies, so a small fault in them is sought in this many alone.
const ROPE_LAYERS: usize = 4;
/// With fewer tokens, chance could make a cause fit their sketches, and none could be significant.
const MIN_ROWS: usize = 4;
/// After this many perturbed runs, a cause is held to the yardstick that they give.
const PERTURBED_RUNS: [u64; 3] = [8, 32, 128];
/// Two correct roundings of a value differ by this share of a step, in the root mean square.
const SHARE_OF_A_STEP: f32 = 0.41;

/// For each rank, a row for each tested token: its heads, or else the sketch of its partial.
pub type Rows = ByRank<Vec<f32>>;

/// Where each cause would move the rows.
struct Directions {
    factors: Vec<(Scaled, Rows)>,
    /// The direction of rope's rounding, between rounding the frequencies and the opposite change.
    rope: Option<(Setting, Rows)>,
    /// Each of these is a variant less the reference. It has the reference's own rounding in common
    /// with the errors, so it can explain a fault, but cannot show that there is one.
    settings: Vec<(Setting, Rows)>,
}

fn combined(a: &Rows, b: &Rows, of: impl Fn(f32, f32) -> f32) -> Rows {
    let row = |(a, b): (&Vec<f32>, &Vec<f32>)| a.iter().zip(b).map(|(a, b)| of(*a, *b)).collect();
    a.iter().zip(b).map(|(a, b)| a.iter().zip(b).map(row).collect()).collect()
}

fn difference(a: &Rows, b: &Rows) -> Rows {
    combined(a, b, |a, b| a - b)
}

struct Variants<'a> {
    reference: &'a RecordedDense,
    pass: &'a PassAudit<'a>,
    positions: Vec<usize>,
    has_heads: bool,
    expected: Rows,
}

/// Fits the causes that a dense block can have.
pub fn test(
    reference: &RecordedDense,
    both: Both,
    at: &[usize],
    causes: Causes,
) -> Result<Vec<Tested>> {
    let Both { pass, expected, outputs } = both;
    let is_probed = pass.auditor.probed.has(pass.pass, pass.series.phase(at[0]));
    let is_wanted = causes == Causes::All || is_probed && pass.site.has_history();
    let has_heads = expected.heads.is_some();
    if !is_wanted || at.len() < MIN_ROWS || !has_heads && outputs.has_unseen_partials() {
        return Ok(Vec::new());
    }
    let positions = spread(at);
    let [expected, errors] = reference.expected_and_errors(both, &positions)?;
    let variants = Variants { reference, pass, positions, has_heads, expected };
    let of_setting = |it: Setting| Ok((it, difference(&variants.with(it)?, &variants.expected)));
    let (factors, rope) = (variants.of_factors(causes)?, variants.of_rope_rounding(causes)?);
    let settings = if causes == Causes::All { variants.settings(is_probed) } else { Vec::new() };
    let settings = settings.into_iter().map(of_setting).collect::<Result<_>>()?;
    let directions = Directions { factors, rope, settings };
    let tested = variants.fit(&directions, &errors);
    match pass.site.has_history() && causes == Causes::Small {
        true => variants.allow_for_shared_rounding(&directions, tested),
        false => Ok(tested),
    }
}

impl Variants<'_> {
    fn config(&self) -> &Config {
        &self.pass.auditor.checkpoint.config
    }

    fn run(&self, block: &RecordedDense, k: &dyn Kernels, config: Option<&Config>) -> Result<Rows> {
        let stretches = self.positions.chunk_by(|a, b| a + 1 == *b);
        let spans = Vec::from_iter(stretches.map(|it| it[0]..it[0] + it.len()));
        block.rows(k, self.pass, config, &spans, self.has_heads)
    }

    fn with_config(&self, edit: impl FnOnce(&mut Config)) -> Result<Rows> {
        let mut config = self.config().clone();
        edit(&mut config);
        self.run(self.reference, self.pass.kernels(), Some(&config))
    }

    fn with(&self, setting: Setting) -> Result<Rows> {
        let (auditor, site) = (self.pass.auditor, self.pass.site);
        match setting {
            Setting::RopeBase(_) | Setting::RopeRounding(_) | Setting::NormEpsilon(_) => {
                self.with_config(|it| settings::apply(setting, it))
            }
            Setting::Window(_)
            | Setting::NoWindow
            | Setting::NoSinks
            | Setting::Cache(_)
            | Setting::Scale(..) => {
                self.run(self.reference, &Altered(self.pass.kernels(), setting), None)
            }
            Setting::Weights(coarse) => {
                let reference = RecordedDense::load(auditor, site, Some(coarse))?;
                self.run(reference.as_ref().unwrap_or(self.reference), auditor.k, None)
            }
        }
    }

    fn of_factors(&self, causes: Causes) -> Result<Vec<(Scaled, Rows)>> {
        let mut all =
            Vec::from_iter(self.has_heads.then(|| (Scaled::Output, self.expected.clone())));
        if self.pass.site.op == Op::Attention {
            // A difference from the reference itself would share its rounding with the errors.
            let scaled = |by: f32| self.with_config(|it| it.multipliers.attention *= 1.0 + by);
            let (more, less) = (scaled(SOFTMAX_STEP)?, scaled(-SOFTMAX_STEP)?);
            let mut rows = combined(&more, &less, |a, b| (a - b) / (2.0 * SOFTMAX_STEP));
            if causes == Causes::Small && self.has_heads {
                self.leave_out_factors_on_heads(&mut rows);
            }
            all.push((Scaled::Softmax, rows));
        }
        Ok(all)
    }

    /// Many heads attend mostly to the first token, whose value is small. The rounding of that one
    /// key then scales such a head for every token, and would hide a small fault in this direction.
    fn leave_out_factors_on_heads(&self, direction: &mut Rows) {
        for (rank, rows) in direction.iter_mut().enumerate() {
            for (row, expected) in rows.iter_mut().zip(&self.expected[rank]) {
                for (_, columns) in self.reference.heads_of(rank) {
                    let (own, head) = (&mut row[columns.clone()], &expected[columns]);
                    let factor = (dot(own, head) / dot(head, head).max(MIN_NORM * MIN_NORM)) as f32;
                    own.iter_mut().zip(head).for_each(|(own, head)| *own -= factor * head);
                }
            }
        }
    }

    /// The scatter between tokens does not show the rounding of the keys and values that they
    /// share. So a cause that stands out from it is also fitted to perturbed runs, and must exceed
    /// those.
    fn allow_for_shared_rounding(
        &self,
        directions: &Directions,
        tested: Vec<Tested>,
    ) -> Result<Vec<Tested>> {
        let (auditor, mut squares, mut done) = (self.pass.auditor, vec![0.0; tested.len()], 0);
        let Some(cause) = likeliest(&tested) else { return Ok(tested) };
        tracing::debug!("{cause:?} stands out from the scatter");
        let mut widened = Vec::new();
        for runs in PERTURBED_RUNS {
            for seed in std::mem::replace(&mut done, runs)..runs {
                let moved = self.run(self.reference, &self.pass.perturbed(seed), None)?;
                let fits = self.fit(directions, &difference(&moved, &self.expected));
                squares.iter_mut().zip(fits).for_each(|(sum, it)| *sum += it.fit.size.powi(2));
            }
            let beyond = |deviations: f32| {
                let bound =
                    |squares: &f32| SHARE_OF_A_STEP * deviations * (squares / runs as f32).sqrt();
                let pairs = tested.iter().zip(&squares);
                Vec::from_iter(pairs.map(|(it, squares)| it.with_bound(bound(squares))))
            };
            widened = beyond(auditor.threshold.estimated_with(runs as f32));
            // More runs would only bring the bound down to about that of a known deviation.
            if likeliest(&widened).is_some()
                || likeliest(&beyond(0.7 * auditor.threshold.0)).is_none()
            {
                break;
            }
        }
        Ok(widened)
    }

    fn of_rope_rounding(&self, causes: Causes) -> Result<Option<(Setting, Rows)>> {
        let (to, site) = (self.pass.auditor.precision(), self.pass.site);
        let attention = self.config().sites(false).into_iter().filter(|it| it.op == Op::Attention);
        let is_wanted = causes == Causes::All || attention.take(ROPE_LAYERS).any(|it| it == site);
        if !is_wanted || site.op != Op::Attention || to == Precision::Fp32 {
            return Ok(None);
        }
        let opposite = self.with_config(|config| {
            for frequencies in config.ropes_mut().map(|it| &mut it.frequencies) {
                let mut rounded = frequencies.clone();
                to.round_all(&mut rounded);
                frequencies.iter_mut().zip(rounded).for_each(|(it, rounded)| *it += *it - rounded);
            }
        })?;
        let setting = Setting::RopeRounding(to);
        Ok(Some((setting, combined(&self.with(setting)?, &opposite, |a, b| (a - b) / 2.0))))
    }

    /// Weights must be loaded again, so they are tried only where `is_probed`.
    fn settings(&self, is_probed: bool) -> Vec<Setting> {
        let (precision, reference) = (self.pass.auditor.precision(), self.pass.auditor.reference());
        let mut all = Vec::from_iter(settings::of_scales(&reference.specs(self.pass.site)));
        if let Some(attention) = self.config().attention_at(self.pass.site) {
            all.extend(settings::of_softmax(attention));
            all.extend(settings::of_rope(self.config()).chain(settings::of_cache(precision)));
            // A window first hides a token at the position that equals its size.
            let (first, round) = (self.positions[0], (self.positions[0] + 1).next_power_of_two());
            let windows = (first.saturating_sub(2)..first + 2).chain([round / 4, round / 2, round]);
            let windows = windows.filter(|it| *it > 0 && Some(*it) != attention.window);
            all.extend(Vec::from_iter(windows.map(Setting::Window).filter(|it| !all.contains(it))));
        }
        if is_probed {
            all.extend(settings::of_weights(precision));
        }
        all
    }

    fn fit_columns(
        &self,
        rank: usize,
        errors: &Rows,
        direction: &Rows,
        columns: Range<usize>,
    ) -> Fit {
        let along = |(row, &position): (usize, &usize)| {
            let (expected, direction) =
                (&self.expected[rank][row], &direction[rank][row][columns.clone()]);
            let size = dot(expected, expected).max(MIN_NORM * MIN_NORM);
            let error = &errors[rank][row][columns.clone()];
            let [across, square] = [error, direction].map(|it| dot(it, direction) / size);
            let along = Along::new(self.pass.series.groups.by_input(position), across, square);
            let own = &expected[columns.clone()];
            let noise = self.pass.auditor.rounding() * (dot(own, own) / size).sqrt() as f32;
            along.by_angle((dot(error, error) / size).sqrt(), noise)
        };
        let tokens = Vec::from_iter(self.positions.iter().enumerate().map(along));
        Fit::of(&tokens, self.pass.auditor.threshold)
    }

    /// Fits a factor on each head, and then each direction, to each rank's errors.
    fn fit(&self, directions: &Directions, errors: &Rows) -> Vec<Tested> {
        let (rounding, mut tested) = (self.pass.series.rounding.size, Vec::new());
        for rank in 0..errors.len() {
            for (head, columns) in self.reference.heads_of(rank).filter(|_| self.has_heads) {
                let fit = self.fit_columns(rank, errors, &self.expected, columns);
                tested.push(Tested::factor(Scaled::Head(head), rank, fit, rounding));
            }
            let fit = |rows: &Rows| self.fit_columns(rank, errors, rows, 0..errors[rank][0].len());
            let Directions { factors, rope, settings } = directions;
            let of_factor =
                |(it, rows): &(Scaled, Rows)| Tested::factor(*it, rank, fit(rows), rounding);
            tested.extend(factors.iter().map(of_factor));
            let of_setting = |(it, rows): &(Setting, Rows)| Tested::setting(*it, rank, fit(rows));
            tested.extend(rope.iter().map(of_setting));
            let only_explaining = |it| Tested { bound: f32::INFINITY, ..of_setting(it) };
            tested.extend(settings.iter().map(only_explaining));
        }
        tested
    }
}
