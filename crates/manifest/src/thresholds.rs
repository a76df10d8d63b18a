//! Reads `thresholds/<case>.json`, which overrides the thresholds for one case's output.

use std::path::Path;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::{Map, Value};
use tpgate_base::files;
use tpgate_evidence::{Task, Thresholds};

use super::Case;

const NED: &str = "contract_ned_threshold";
const COSINE: &str = "contract_cosine_threshold";

/// Reads a case's file. It may also hold thresholds for comparisons that only another engine makes,
/// whose keys are added to `ignored`.
pub fn read(path: &Path, case: &Case, task: Task, ignored: &mut Vec<String>) -> Result<Thresholds> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct File {
        threshold_overrides: Map<String, Value>,
    }
    let (mut thresholds, file) = (Thresholds::default(), path.display());
    let parsed: File = files::parse_unambiguous_json(&files::read_text(path)?)
        .with_context(|| file.to_string())?;
    for (key, value) in parsed.threshold_overrides {
        let has_no_use = match key.as_str() {
            NED => case.expected_continuation_text.is_none(),
            COSINE => task != Task::Embedding,
            _ => true,
        };
        ignored.extend(has_no_use.then(|| format!("threshold_overrides.{key}")));
        let is_near = |known: &&str| strsim::damerau_levenshtein(&key.to_lowercase(), known) <= 2;
        match (key.as_str(), value.as_f64()) {
            (NED, Some(ned)) if (0.0..1.0).contains(&ned) => thresholds.ned = ned,
            (COSINE, Some(cosine)) if cosine > 0.0 && cosine <= 1.0 => {
                thresholds.cosine = Some(cosine)
            }
            (NED | COSINE, _) => bail!(
                "{file}: `{key}` is {value}; give a number between 0 and 1 that a run could miss"
            ),
            _ if let Some(nearest) = [NED, COSINE].into_iter().find(is_near) => {
                bail!("{file}: unknown key `{key}`; did you mean `{nearest}`?")
            }
            _ => {}
        }
    }
    Ok(thresholds)
}
