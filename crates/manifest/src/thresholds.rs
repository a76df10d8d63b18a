//! Reads `thresholds/<case>.json`, which overrides the thresholds for one case's output.

use std::path::Path;

use anyhow::{Result, bail};
use serde::Deserialize;
use serde_json::{Map, Value};
use tpgate_evidence::Thresholds;

const NED: &str = "contract_ned_threshold";
const COSINE: &str = "contract_cosine_threshold";

/// Reads one file. It may also hold another engine's thresholds, whose keys are added to `ignored`.
pub fn read(path: &Path, ignored: &mut Vec<String>) -> Result<Thresholds> {
    #[derive(Deserialize)]
    struct File {
        threshold_overrides: Map<String, Value>,
    }
    let (mut thresholds, file) = (Thresholds::default(), path.display());
    for (key, value) in tpgate_base::files::read_json::<File>(path)?.threshold_overrides {
        let nearest = tpgate_base::text::nearest(&key, [NED, COSINE]);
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
