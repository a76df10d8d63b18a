//! Rotary position settings, reduced to one frequency for each pair of dimensions.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde_json::Map;
use tpgate_base::refusal::RefusalKind::Unsupported;

use super::fields::Fields;

#[derive(Clone, Debug, Serialize)]
pub struct Rope {
    pub frequencies: Vec<f32>,
    /// YaRN lengthens the rotated vectors by this much.
    pub gain: f32,
}

impl Rope {
    pub(super) fn read(
        config: &mut Fields,
        head_dim: usize,
        limit: usize,
        partial_rotary: Option<f64>,
    ) -> Result<Self> {
        // transformers 4 wrote `rope_scaling` and loose keys; 5 writes `rope_parameters`.
        let (old, new) = (config.optional("rope_scaling")?, config.optional("rope_parameters")?);
        let key = if old.is_some() { "`rope_scaling`" } else { "`rope_parameters`" };
        let mut own = Fields(old.or(new).unwrap_or_else(Map::new));
        let theta = own.positive("rope_theta", Some(config.positive("rope_theta", Some(1e4))?))?;
        let part = config.or("partial_rotary_factor", partial_rotary.unwrap_or(1.0))?;
        let part: f64 = own.or("partial_rotary_factor", part)?;
        ensure!(
            partial_rotary.is_some() || part == 1.0,
            Unsupported
                .because(format!("`partial_rotary_factor` {part} is only implemented for Qwen3.5"))
        );
        let dim = (head_dim as f64 * part) as usize;
        ensure!(
            (2..=head_dim).contains(&dim) && dim.is_multiple_of(2),
            "`head_dim` {head_dim} with `partial_rotary_factor` {part} does not give whole pairs"
        );
        if partial_rotary.is_some() {
            // These spread positions over image axes; for text, all the axes are equal.
            own.0.retain(|key, _| !matches!(key.as_str(), "mrope_section" | "mrope_interleaved"));
        }
        const TRAINED: &str = "original_max_position_embeddings";
        let trained = own.positive(TRAINED, Some(limit as f64))?;
        let trained = config.positive(TRAINED, Some(trained))?;

        // In f32, as transformers has it: at long positions one ulp here is a visible angle.
        let frequency = |pair| 1.0 / (theta as f32).powf((2 * pair) as f32 / dim as f32);
        let mut rope = Self { frequencies: (0..dim / 2).map(frequency).collect(), gain: 1.0 };
        rope.scale(own, theta, trained, limit).context(key)?;
        Ok(rope)
    }

    fn scale(&mut self, mut own: Fields, theta: f64, trained: f64, limit: usize) -> Result<()> {
        let kind = own.or("type", "default".to_owned())?;
        match own.or("rope_type", kind)?.as_str() {
            "default" => {}
            "linear" => self.slow_down(own.positive("factor", None)?, |_, _| 1.0),
            "llama3" => self.llama3(&mut own, trained)?,
            "yarn" => self.yarn(&mut own, theta, trained, limit)?,
            other => bail!(Unsupported.because(format!(
                "`rope_type` {other:?} is not implemented; yarn, llama3 and linear are"
            ))),
        }
        match own.0.iter().find(|(_, value)| !value.is_null()) {
            Some((key, _)) => bail!(
                Unsupported.because(format!("`{key}` is not implemented for this `rope_type`"))
            ),
            None => Ok(()),
        }
    }

    /// Moves each frequency towards itself over `factor`, as far as `share` says.
    fn slow_down(&mut self, factor: f64, share: impl Fn(f64, f64) -> f64) {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let plain = f64::from(*frequency);
            let share = share(pair as f64, plain).clamp(0.0, 1.0);
            *frequency = (plain * (1.0 - share + share / factor)) as f32;
        }
    }

    fn llama3(&mut self, own: &mut Fields, trained: f64) -> Result<()> {
        let (low, high) =
            (own.positive("low_freq_factor", None)?, own.positive("high_freq_factor", None)?);
        ensure!(high > low, "`high_freq_factor` must be above `low_freq_factor`");
        let share = |_, frequency| (high - trained * frequency / TAU) / (high - low);
        self.slow_down(own.positive("factor", None)?, share);
        Ok(())
    }

    fn yarn(&mut self, own: &mut Fields, theta: f64, trained: f64, limit: usize) -> Result<()> {
        let factor = own.positive("factor", Some(limit as f64 / trained))?;
        let gain = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let (above, below): (f64, f64) = (own.or("mscale", 0.0)?, own.or("mscale_all_dim", 0.0)?);
        let usual = if above * below == 0.0 { gain(1.0) } else { gain(above) / gain(below) };
        self.gain = own.positive("attention_factor", Some(usual))? as f32;

        let pairs = self.frequencies.len() as f64;
        let pair_with_turns = |cos_sin: f64| pairs * (trained / (cos_sin * TAU)).ln() / theta.ln();
        let mut first = pair_with_turns(own.positive("beta_fast", Some(32.0))?);
        let mut last = pair_with_turns(own.positive("beta_slow", Some(1.0))?);
        if own.or("truncate", true)? {
            (first, last) = (first.floor(), last.ceil());
        }
        let (first, last) = (first.max(0.0), last.min(2.0 * pairs - 1.0));
        let width = if first == last { 0.001 } else { last - first };
        self.slow_down(factor, |pair, _| (pair - first) / width);
        Ok(())
    }

    /// For each position, the cosines and then the sines. They are rounded from f64, so that
    /// hosts with different maths libraries get the same bits.
    pub fn cos_sin(&self, positions: std::ops::Range<usize>) -> Vec<f32> {
        let mut table = Vec::with_capacity(positions.len() * self.frequencies.len() * 2);
        for position in positions {
            let angles =
                self.frequencies.iter().map(|frequency| f64::from(position as f32 * frequency));
            table.extend(angles.clone().map(|angle| angle.cos() as f32 * self.gain));
            table.extend(angles.map(|angle| angle.sin() as f32 * self.gain));
        }
        table
    }
}
