//! `thresholds/<case>.json`.

use std::path::Path;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Thresholds {
    /// The largest edit distance from the expected text, over the longer length.
    pub ned: f64,
    /// The smallest cosine with the golden embedding. Absent: by precision.
    pub cosine: Option<f64>,
}

impl Default for Thresholds {
    fn default() -> Self {
        Self { ned: 0.15, cosine: None }
    }
}

const NED: &str = "contract_ned_threshold";
const COSINE: &str = "contract_cosine_threshold";

/// Another engine's thresholds share these files; their keys are added to `ignored`.
pub fn read(path: &Path, ignored: &mut Vec<String>) -> Result<Thresholds> {
    #[derive(Deserialize)]
    struct File {
        threshold_overrides: Map<String, Value>,
    }
    let (mut thresholds, file) = (Thresholds::default(), path.display());
    for (key, value) in crate::files::read_json::<File>(path)?.threshold_overrides {
        let nearest = crate::text::nearest(&key, [NED, COSINE]);
        match (key.as_str(), value.as_f64()) {
            (NED, Some(ned)) if (0.0..1.0).contains(&ned) => thresholds.ned = ned,
            (COSINE, Some(cosine)) if cosine > 0.0 && cosine <= 1.0 => {
                thresholds.cosine = Some(cosine)
            }
            (NED | COSINE, _) => bail!(
                "{file}: `{key}` is {value}; give a number between 0 and 1 that a run could miss"
            ),
            _ if strsim::damerau_levenshtein(&key.to_lowercase(), nearest) <= 2 => {
                bail!("{file}: unknown key `{key}`; did you mean `{nearest}`?")
            }
            _ => ignored.push(format!("threshold_overrides.{key}")),
        }
    }
    Ok(thresholds)
}
