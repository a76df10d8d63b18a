//! The functions that join a value with its gate.

use serde::Serialize;

/// The constants `a` and `b` of GELU's tanh form, which is `x * sigmoid(x * (a + b * x²))`.
pub const GELU: [f32; 2] = [1.595_769_2, 0.071_354_814];

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    Silu,
    Sigmoid,
    Gelu,
    /// `(x + 1) * gate * sigmoid(alpha * gate)`, after `x` has been clamped to `±limit`, and the gate
    /// to at most `limit`.
    ClampedSwiglu {
        alpha: f32,
        limit: f32,
    },
}
