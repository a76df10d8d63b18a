//! Per-token sketches by module path, which `tpgate diff` aligns. Other engines write these too;
//! `docs/own-engine.md` has the format.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::{Deserialize, Serialize};

use crate::kernels::{SKETCH, Summary};

/// Little-endian f32s, in base64.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Floats(pub Vec<f32>);

impl Floats {
    /// A row is its sketch and then its norm.
    pub const ROW: usize = SKETCH + 1;

    pub fn of(rows: &[Summary]) -> Self {
        Self(rows.iter().flat_map(|row| row.sketch.into_iter().chain([row.norm as f32])).collect())
    }
}

impl From<Floats> for String {
    fn from(floats: Floats) -> String {
        STANDARD.encode(floats.0.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>())
    }
}

impl TryFrom<String> for Floats {
    type Error = base64::DecodeError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Ok(Self(
            STANDARD.decode(text)?.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
        ))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trace {
    pub module: String,
    /// The position of the first row.
    pub start: usize,
    pub input: Option<Floats>,
    pub partial: Option<Floats>,
    pub result: Option<Floats>,
    /// Edges of runs of the closing projection's input columns, counted in the whole model.
    #[serde(default)]
    pub columns: Vec<usize>,
    /// For each token and run, the sum of the sketch of what that run adds to the result. These
    /// add up across any sharding, which is how a rank is named against an unsharded run.
    pub pieces: Option<Floats>,
}
