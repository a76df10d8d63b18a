//! An `f32` that can be stored in JSON even if it is NaN or infinite.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

#[derive(Clone, Copy, Debug, Default, PartialEq, schemars::JsonSchema)]
#[schemars(with = "Written")]
pub struct Real(pub f32);

/// A number, or "NaN", "inf" or "-inf".
#[derive(Deserialize, schemars::JsonSchema)]
#[serde(untagged)]
enum Written {
    Number(f32),
    Word(String),
}

impl Real {
    /// Whether the value is above `bound`. NaN exceeds every bound.
    pub fn exceeds(self, bound: f32) -> bool {
        self.0.is_nan() || self.0 > bound
    }

    /// The worse of two errors, where NaN is the worst.
    pub fn worse(self, other: Real) -> Real {
        if !self.0.is_nan() && other.exceeds(self.0) { other } else { self }
    }

    pub fn all(values: &[f32]) -> Vec<Real> {
        values.iter().copied().map(Real).collect()
    }
}

impl fmt::Display for Real {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == 0.0 { f.write_str("0") } else { write!(f, "{:.1e}", self.0) }
    }
}

impl Serialize for Real {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.0.is_finite() || !serializer.is_human_readable() {
            return serializer.serialize_f32(self.0);
        }
        serializer.serialize_str(&self.0.to_string())
    }
}

impl<'de> Deserialize<'de> for Real {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if !deserializer.is_human_readable() {
            return f32::deserialize(deserializer).map(Real);
        }
        match Written::deserialize(deserializer)? {
            Written::Number(number) => Ok(Real(number)),
            Written::Word(word) => word.parse().map(Real).map_err(D::Error::custom),
        }
    }
}
