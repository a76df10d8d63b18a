//! How far rounding can set a correct engine apart from the reference.

use tpgate_base::ids::Op;
use tpgate_numerics::{precision::Precision, quantizer::Quantizing};

use crate::{Setup, tap::Arithmetic};

/// How far apart two ranks' sketches of the same values may be, relative to their norm.
pub const MAX_COPY_ERROR: f32 = 2e-5;
/// In fp32 a product of `n` terms is off by about `sqrt(n) / 3` steps, so the yardstick takes steps
/// of this size. It covers the widths of today's models.
const FP32_STEP: f32 = 4e-6;

/// The most that one rounding changes a value, relative to its size. In fp32, the order of a sum
/// matters more than its last rounding.
pub fn rounding(precision: Precision) -> f32 {
    precision.roundoff().max(5e-5)
}

/// How many times its yardstick a block's noise is, if the block quantises.
///
/// In a quantised block, most of an error may be one large value that went to the other of two coarse
/// steps. A value that a correct engine can tip is tipped in about a quarter of the perturbed runs
/// or more, so the yardstick may be only half of what it does. If it is a key, all later tokens have that
/// error, and it must be within the bound on their mean, which is 0.8 of the noise.
fn share_if_quantized(quantizing: Quantizing, op: Op) -> Option<f32> {
    match op {
        Op::Attention if quantizing.fp8_cache => Some(2.5),
        Op::Attention | Op::Deltanet | Op::Mlp | Op::Moe if quantizing.quantized_inputs => {
            Some(1.5)
        }
        _ => None,
    }
}

/// The arithmetic of one site. It is all that the checker knows of the engine that it measures.
#[derive(Clone, Copy, Debug)]
pub struct Rounding {
    /// The most that one matrix product changes a value, relative to its size.
    pub size: f32,
    /// The yardstick's step, if it is not that of the reference's own precision.
    pub step: Option<f32>,
    pub rounds_scores: bool,
    /// How much too small a block's result may be, because factors are cut short and not rounded.
    pub truncation: f32,
    /// A block's noise is this share of its yardstick, and at least this many roundings.
    share: f32,
    least: f32,
    /// What the yardstick of one token's factor is multiplied by first.
    factor_margin: f32,
}

impl Rounding {
    /// tpgate's own ranks round where the reference does, and so differ from it in only some
    /// values.
    pub fn of_ranks(precision: Precision) -> Self {
        let (size, step) =
            (rounding(precision), (precision == Precision::Fp32).then_some(FP32_STEP));
        Self {
            size,
            step,
            rounds_scores: false,
            truncation: 0.0,
            share: 0.6,
            least: 0.6,
            factor_margin: 1.0,
        }
    }

    /// The same at one of their sites, which may quantise.
    pub fn of_ranks_at(setup: &Setup, op: Op) -> Self {
        let own = Self::of_ranks(setup.numerics.precision);
        Self { share: share_if_quantized(setup.quantizing, op).unwrap_or(own.share), ..own }
    }

    /// Another engine may round several times in a row where the reference does once. Its factors
    /// then scatter by about half their yardstick. A factor is one number, and not the length of
    /// many as an error is, so it needs a margin to be as many standard deviations from its bound.
    pub fn of_engine(arithmetic: &Arithmetic, op: Op) -> Self {
        let (own, rounds_scores) = (Self::of_ranks(arithmetic.precision), !arithmetic.fp32_scores);
        let usual = Self {
            rounds_scores,
            share: share_if_quantized(arithmetic.quantizing, op).unwrap_or(1.0),
            least: 2.5,
            factor_margin: 3.0,
            ..own
        };
        if arithmetic.precision == Precision::Fp32 && arithmetic.tf32.contains(&op) {
            // Triton cuts each of a product's two factors short, by up to a step of ten bits.
            let size = 2.0 / 1024.0;
            return Self { size, step: Some(size), truncation: 2.0 * size, ..usual };
        }
        // The parts of a split product are each rounded, and so are their sums.
        let size = if arithmetic.split_sums_in_16_bits { 2.0 * own.size } else { own.size };
        Self { size, ..usual }
    }

    /// The same for a reference in fp32, whose yardstick takes the steps of the engine's precision.
    pub fn in_fp32(self, engine: Precision) -> Self {
        Self { step: self.step.or(Some(engine.perturbation().0)), rounds_scores: false, ..self }
    }

    /// The same, where quantisers with this usual `error` may round any value otherwise than the
    /// reference. The yardstick is then the engine's own error, and not several times that, as steps
    /// on every value give.
    pub fn with_quantizers(self, error: Option<f32>) -> Self {
        let Some(error) = error else { return self };
        Self { size: self.size.max(error / 3.0), share: 2.0, factor_margin: 1.5, ..self }
    }

    /// The same, if the yardstick is the gap between two precisions of another implementation. That
    /// is about the engine's own error, and it is always measured.
    pub fn by_gaps(self) -> Self {
        Self { share: 2.0, least: 0.1, ..self }
    }

    /// The noise of a block's result, relative to its size. A yardstick of 0 was not measured.
    pub fn noise(self, yardstick: f32) -> f32 {
        (self.least * self.size).max(self.share * yardstick)
    }

    pub fn factor_noise(self, yardstick: f32) -> f32 {
        self.noise(self.factor_margin * yardstick)
    }

    /// How far a logit may be below another and still be chosen over it, as a token or as an
    /// expert, relative to the largest logits.
    pub fn tie(self) -> f32 {
        3.0 * self.size
    }
}
