//! How an engine quantises a projection's input or its KV cache, by design.

use serde::{Deserialize, Serialize};

use crate::coarse::{Coarse, round_small_float};

/// vLLM takes a row's largest value to be at least this, when it finds the row's scale for FP8.
const LEAST_IN_FP8: f32 = 1.0 / 512.0;
/// The root mean square of the relative error with which FP8 (e4m3) holds a value.
pub const FP8_ERROR: f32 = 0.027;
/// How many neighbours share a scale in NVFP4.
const NVFP4_GROUP: usize = 16;
const LARGEST_E2M1: f32 = 6.0;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Quantized {
    Activations,
    Keys,
    Values,
    Queries,
    /// Weights that are stored quantised, and that an engine quantises again with other scales.
    Weights,
}

/// What an engine quantises as it runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Quantizing {
    /// Projections quantise their inputs, wherever the checkpoint says that they should.
    pub quantized_inputs: bool,
    /// The KV cache is in FP8 (e4m3), with the checkpoint's scales.
    pub fp8_cache: bool,
    /// Attention's queries are in that type too.
    pub fp8_queries: bool,
    /// Projections that run as one product share the largest of their scales for a whole tensor.
    pub fused_scales: bool,
    /// The scales of FP8's blocks and of their inputs are made powers of two, as DeepGEMM has them.
    pub power_of_two_scales: bool,
}

impl Quantizing {
    pub fn of_activations(self) -> bool {
        self.quantized_inputs || self.fp8_cache
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quantizer {
    pub of: Quantized,
    pub scaling: Scaling,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scaling {
    /// One scale, which the checkpoint gives.
    Static(Coarse, f32),
    /// A scale for each token, or for each group of this many of its channels.
    Dynamic(Coarse, Option<usize>),
    /// FP8 (e4m3), with a power of two for each group of this many channels.
    PowerOfTwo(usize),
    /// Each group's scale is itself rounded to e4m3, after it is multiplied by this.
    Nvfp4 { global_scale: f32 },
}

fn largest(values: &[f32], least: f32) -> f32 {
    values.iter().fold(least, |most, it| most.max(it.abs()))
}

fn round_scaled(values: &mut [f32], scale: f32, round: impl Fn(f32) -> f32) {
    values.iter_mut().for_each(|it| *it = round(*it / scale) * scale);
}

impl Scaling {
    /// About how far it moves a row, relative to the row's norm. For integers and NVFP4 that
    /// depends on the row's outliers.
    pub fn usual_error(self) -> f32 {
        match self {
            Self::Static(Coarse::E4m3(_), _)
            | Self::Dynamic(Coarse::E4m3(_), _)
            | Self::PowerOfTwo(_) => FP8_ERROR,
            _ => 0.1,
        }
    }

    /// The largest size that it can hold, if a value may be beyond that.
    pub fn limit(self) -> Option<f32> {
        match self {
            Self::Static(to, scale) => Some(to.largest() * scale),
            Self::Nvfp4 { global_scale } => {
                Some(LARGEST_E2M1 * Coarse::E4m3(None).largest() / global_scale)
            }
            Self::Dynamic(..) | Self::PowerOfTwo(_) => None,
        }
    }

    /// Replaces each value by the one that it stands for once it is quantised. A row is a token.
    pub fn round_all(self, values: &mut [f32], cols: usize) {
        for row in values.chunks_mut(cols.max(1)) {
            match self {
                Self::Static(to, scale) => round_scaled(row, scale, |it| to.round(it)),
                Self::Dynamic(to, group) => {
                    let least = if matches!(to, Coarse::E4m3(_)) { LEAST_IN_FP8 } else { 1e-30 };
                    for group in row.chunks_mut(group.unwrap_or(cols)) {
                        round_scaled(group, largest(group, least) / to.largest(), |it| {
                            to.round(it)
                        });
                    }
                }
                Self::PowerOfTwo(group) => {
                    for group in row.chunks_mut(group) {
                        let to = Coarse::E4m3(None);
                        let scale =
                            (largest(group, LEAST_IN_FP8) / to.largest()).log2().ceil().exp2();
                        round_scaled(group, scale, |it| to.round(it));
                    }
                }
                Self::Nvfp4 { global_scale } => {
                    for group in row.chunks_mut(NVFP4_GROUP) {
                        let scale = global_scale * largest(group, 0.0) / LARGEST_E2M1;
                        let scale = Coarse::E4m3(None).round(scale) / global_scale;
                        let round = |it| round_small_float(it, 1, 1.0, LARGEST_E2M1);
                        round_scaled(group, scale.max(f32::MIN_POSITIVE), round);
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::coarse::Scales;

    const FP8: Coarse = Coarse::E4m3(None);

    fn rounded<const N: usize>(scaling: Scaling, mut values: [f32; N], cols: usize) -> [f32; N] {
        scaling.round_all(&mut values, cols);
        values
    }

    #[test]
    fn a_static_scale_clips_and_a_dynamic_one_follows_each_token_or_group() {
        let values = [896.0, 2.2, 112.0, 0.3];
        assert_eq!(rounded(Scaling::Static(FP8, 0.5), values, 4), [224.0, 2.25, 112.0, 0.3125]);
        let (values, int8) = ([254.0, 2.6, 127.0, 2.6], Coarse::Int8(Scales::Row));
        assert_eq!(rounded(Scaling::Dynamic(int8, None), values, 4), [254.0, 2.0, 128.0, 2.0]);
        for (group, cols) in [(None, 2), (Some(2), 4)] {
            assert_eq!(
                rounded(Scaling::Dynamic(int8, group), values, cols),
                [254.0, 2.0, 127.0, 3.0]
            );
        }
    }

    #[test]
    fn nvfp4_rounds_its_scale_and_then_each_value_with_ties_to_even() {
        // The scale is 2 × 12.5 / 6, which rounds to 4.
        let nvfp4 = Scaling::Nvfp4 { global_scale: 2.0 };
        assert_eq!(rounded(nvfp4, [12.5, -5.0, 7.0, 0.6, 0.4], 5), [12.0, -4.0, 8.0, 1.0, 0.0]);
    }

    #[test]
    fn static_integers_clip_and_a_power_of_two_leaves_the_exponents_as_they_are() {
        let int8 = Scaling::Static(Coarse::Int8(Scales::Tensor), 0.5);
        assert_eq!(rounded(int8, [90.0, -90.0, 1.2], 3), [63.5, -64.0, 1.0]);
        assert_eq!(rounded(Scaling::PowerOfTwo(2), [900.0, 2.2, 0.3], 3), [896.0, 2.25, 0.3125]);
    }

    #[test]
    fn zeros_stay_and_nan_is_not_hidden() {
        for scaling in [Scaling::Dynamic(FP8, None), Scaling::Nvfp4 { global_scale: 9.0 }] {
            let [a, b, c, _] = rounded(scaling, [0.0, 0.0, f32::NAN, 1.0], 2);
            assert!(a == 0.0 && b == 0.0 && c.is_nan());
        }
    }
}
