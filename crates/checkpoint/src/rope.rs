//! Rotary position embeddings (rope). The config's settings, including any scaling, are reduced to
//! one frequency for each pair of dimensions.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde_json::{Map, Value};
use tpgate_base::refusal::RefusalKind::Unsupported;

use super::{family::Family, fields::Fields};

#[derive(Clone, Debug, Serialize)]
pub struct Rope {
    pub frequencies: Vec<f32>,
    /// YaRN's attention factor, which multiplies the cosines and sines. It is 1 without YaRN.
    pub gain: f32,
    /// YaRN's factor for `mscale_all_dim`, whose square latent attention puts on its scores.
    #[serde(skip)]
    pub(super) gain_of_all_dims: f64,
    #[serde(skip)]
    pub theta: f64,
    /// The `rope_type`.
    #[serde(skip)]
    pub(super) kind: String,
    /// The length that YaRN or linear scaling stretches the context to, or else 0.
    #[serde(skip)]
    pub(super) scaled_length: usize,
}

impl Rope {
    pub(super) fn read(
        config: &mut Fields,
        head_dim: usize,
        limit: usize,
        family: &Family,
    ) -> Result<Self> {
        let Family { partial_rotary, rope_theta, has_mrope, .. } = *family;
        // transformers 4 writes `rope_scaling` and top-level keys such as `rope_theta`. Version 5
        // puts them all in `rope_parameters`.
        let (old, new) = (config.optional("rope_scaling")?, config.optional("rope_parameters")?);
        let key = if old.is_some() { "`rope_scaling`" } else { "`rope_parameters`" };
        let mut params = Fields(old.or(new).unwrap_or_else(Map::new));
        let theta = params
            .positive("rope_theta", Some(config.positive("rope_theta", Some(rope_theta))?))?;
        let rotary_factor = config.or("partial_rotary_factor", partial_rotary.unwrap_or(1.0))?;
        let rotary_factor: f64 = params.or("partial_rotary_factor", rotary_factor)?;
        ensure!(
            partial_rotary.is_some() || rotary_factor == 1.0,
            Unsupported.because(format!(
                "`partial_rotary_factor` {rotary_factor} is not implemented for this family"
            ))
        );
        let dim = (head_dim as f64 * rotary_factor) as usize;
        ensure!(
            (2..=head_dim).contains(&dim) && dim.is_multiple_of(2),
            "`head_dim` {head_dim} with `partial_rotary_factor` {rotary_factor} does not give whole pairs"
        );
        if has_mrope {
            let is_of_mrope = |key: &str, value: &Value| {
                key.starts_with("mrope_") || key.ends_with("type") && value == "mrope"
            };
            params.0.retain(|key, value| !is_of_mrope(key, value));
        }
        const ORIGINAL_MAX: &str = "original_max_position_embeddings";
        let original_max = params.positive(ORIGINAL_MAX, Some(limit as f64))?;
        let original_max = config.positive(ORIGINAL_MAX, Some(original_max))?;

        // The frequencies are computed in f32, as in transformers. At a large position, a
        // difference of one ulp in a frequency changes the angle noticeably.
        let frequency = |pair| 1.0 / (theta as f32).powf((2 * pair) as f32 / dim as f32);
        let frequencies = (0..dim / 2).map(frequency).collect();
        let mut rope = Self {
            frequencies,
            gain: 1.0,
            gain_of_all_dims: 1.0,
            theta,
            kind: String::new(),
            scaled_length: 0,
        };
        rope.scale(params, original_max, limit).context(key)?;
        Ok(rope)
    }

    fn scale(&mut self, mut params: Fields, original_max: f64, limit: usize) -> Result<()> {
        let kind = params.or("type", "default".to_owned())?;
        self.kind = params.or("rope_type", kind)?;
        match self.kind.as_str() {
            "default" => {}
            // Dynamic scaling begins only beyond `max_position_embeddings`.
            "dynamic" => drop(params.positive("factor", None)?),
            "linear" => {
                let factor = params.positive("factor", None)?;
                self.scaled_length = (limit as f64 * factor) as usize;
                self.interpolate(factor, |_, _| 1.0);
            }
            "llama3" => self.llama3(&mut params, original_max)?,
            "yarn" => self.yarn(&mut params, original_max, limit)?,
            other => bail!(Unsupported.because(format!(
                "`rope_type` {other:?} is not implemented; yarn, llama3, linear and dynamic are"
            ))),
        }
        params.refuse_the_rest("for this `rope_type`")
    }

    /// Interpolates each frequency `f` between `f` and `f / factor`. `blend` is given the pair's
    /// index and its frequency, and returns 0 to keep `f` or 1 to divide it fully.
    fn interpolate(&mut self, factor: f64, blend: impl Fn(f64, f64) -> f64) {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let unscaled = f64::from(*frequency);
            let blend = blend(pair as f64, unscaled).clamp(0.0, 1.0);
            *frequency = (unscaled * (1.0 - blend + blend / factor)) as f32;
        }
    }

    fn llama3(&mut self, params: &mut Fields, original_max: f64) -> Result<()> {
        let (low, high) =
            (params.positive("low_freq_factor", None)?, params.positive("high_freq_factor", None)?);
        ensure!(high > low, "`high_freq_factor` must be above `low_freq_factor`");
        let blend = |_, frequency| (high - original_max * frequency / TAU) / (high - low);
        self.interpolate(params.positive("factor", None)?, blend);
        Ok(())
    }

    fn yarn(&mut self, params: &mut Fields, original_max: f64, limit: usize) -> Result<()> {
        let factor = params.positive("factor", Some(limit as f64 / original_max))?;
        self.scaled_length = (original_max * factor) as usize;
        let gain = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let (mscale, mscale_all_dim): (f64, f64) =
            (params.or("mscale", 0.0)?, params.or("mscale_all_dim", 0.0)?);
        let usual = if mscale * mscale_all_dim == 0.0 {
            gain(1.0)
        } else {
            gain(mscale) / gain(mscale_all_dim)
        };
        self.gain_of_all_dims = gain(mscale_all_dim);
        self.gain = params.positive("attention_factor", Some(usual))? as f32;

        let (pairs, theta) = (self.frequencies.len() as f64, self.theta);
        let pair_with_rotations =
            |rotations: f64| pairs * (original_max / (rotations * TAU)).ln() / theta.ln();
        let mut first = pair_with_rotations(params.positive("beta_fast", Some(32.0))?);
        let mut last = pair_with_rotations(params.positive("beta_slow", Some(1.0))?);
        if params.or("truncate", true)? {
            (first, last) = (first.floor(), last.ceil());
        }
        let (first, last) = (first.max(0.0), last.min(2.0 * pairs - 1.0));
        let width = if first == last { 0.001 } else { last - first };
        self.interpolate(factor, |pair, _| (pair - first) / width);
        Ok(())
    }

    /// A table like that of [`Self::cos_sin`], which undoes its rotations.
    pub fn undoing(&self, positions: impl Iterator<Item = usize>) -> Vec<f32> {
        let mut table = self.cos_sin(positions);
        for (half, sign) in
            table.chunks_mut(self.frequencies.len().max(1)).zip([1.0, -1.0].iter().cycle())
        {
            half.iter_mut().for_each(|it| *it *= sign / self.gain.powi(2));
        }
        table
    }

    /// The same with another base. Each frequency keeps the scaling that it has.
    pub fn with_base(&self, theta: f64) -> Self {
        let (ratio, pairs) = (self.theta / theta, self.frequencies.len() as f64);
        let moved = |(pair, it): (usize, &f32)| it * ratio.powf(pair as f64 / pairs) as f32;
        let frequencies = self.frequencies.iter().enumerate().map(moved).collect();
        Self { frequencies, theta, ..self.clone() }
    }

    /// Returns a row for each position, with the cosines and then the sines. They are computed in
    /// f64 and rounded, so that hosts with different maths libraries get the same bits.
    pub fn cos_sin(&self, positions: impl Iterator<Item = usize>) -> Vec<f32> {
        let (mut table, mut sines) = (Vec::new(), Vec::new());
        for position in positions {
            for frequency in &self.frequencies {
                let (sin, cos) = f64::from(position as f32 * frequency).sin_cos();
                table.push(cos as f32 * self.gain);
                sines.push(sin as f32 * self.gain);
            }
            table.append(&mut sines);
        }
        table
    }
}
