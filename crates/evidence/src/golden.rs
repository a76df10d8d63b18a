//! Reads a golden: the output of transformers for one case, as `tpgate golden` records it.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Result, ensure};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_json::Value;
use tpgate_base::{digest::Digest, ids::TokenId};
use tpgate_numerics::precision::Precision;

/// The newest format version of a golden. Version 1 has no `made_at`, `config` or `eos_token_ids`.
const SCHEMA: u32 = 2;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Golden {
    pub schema: u32,
    pub made_by: String,
    /// The local date and time at which the prompt was rendered, which a chat template may print.
    pub made_at: Option<String>,
    pub precision: Precision,
    pub prompt_token_ids: Vec<TokenId>,
    /// The greedy continuation. Empty for a sampled case and for an embedding.
    pub steps: Vec<Step>,
    pub text: String,
    pub embedding: Option<Vec<f32>>,
    /// The digest of each checkpoint tensor, as it is stored in the checkpoint.
    pub digests: BTreeMap<String, Digest>,
    /// The checkpoint's `config.json`.
    pub config: Option<Json>,
    /// The tokens after which generation ends.
    pub eos_token_ids: Option<Vec<TokenId>>,
}

/// Any JSON value. Between processes it travels as text, because bincode needs to know the type of
/// what it reads.
#[derive(Clone, Debug, PartialEq)]
pub struct Json(pub Value);

impl Serialize for Json {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            return self.0.serialize(serializer);
        }
        serde_json::to_string(&self.0).map_err(ser::Error::custom)?.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            return Value::deserialize(deserializer).map(Self);
        }
        String::deserialize(deserializer)?.parse().map(Self).map_err(de::Error::custom)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Step {
    pub token: TokenId,
    /// The largest logits after any repetition penalty, largest first.
    pub top: Vec<(TokenId, f32)>,
    /// The root mean square of all the logits.
    pub rms: f32,
}

impl Golden {
    pub fn read(path: &Path, asked: Option<Precision>) -> Result<Self> {
        let golden: Self = tpgate_base::files::read_versioned(path, SCHEMA)?;
        ensure!(
            golden.schema == 1 || (golden.config.is_some() && golden.eos_token_ids.is_some()),
            "{}: `config` or `eos_token_ids` is missing; make it again",
            path.display()
        );
        let lists_its_token = |step: &Step| step.top.iter().any(|(token, _)| *token == step.token);
        ensure!(
            golden.steps.iter().all(lists_its_token),
            "{}: a step's `top` lacks its `token`; make it again",
            path.display()
        );
        ensure!(
            asked.is_none_or(|asked| asked == golden.precision),
            "{}: made in {}, which is not the case's `reference_precision`; make it again",
            path.display(),
            golden.precision
        );
        Ok(golden)
    }

    /// How far a run's logit may be from the golden's at this step. The two round independently, so
    /// their errors add in quadrature. `docs/figures.md` has the clean runs behind the constants.
    pub fn logit_tolerance(&self, step: &Step, run_precision: Precision) -> f32 {
        let noise = |precision| match precision {
            Precision::Fp32 => 1e-4f32,
            Precision::Fp16 => 1.5e-2,
            Precision::Bf16 => 1e-1,
        };
        let tolerance = noise(run_precision).hypot(noise(self.precision));
        tolerance * step.top.iter().map(|(_, logit)| logit.abs()).fold(step.rms, f32::max)
    }

    /// Whether the golden's logit for `picked` is so close to that of the token it chose that
    /// either token is correct.
    pub fn nearly_ties(&self, step: &Step, picked: TokenId, run_precision: Precision) -> bool {
        let logit =
            |wanted| step.top.iter().find(|(token, _)| *token == wanted).map(|(_, logit)| *logit);
        logit(step.token)
            .zip(logit(picked))
            .is_some_and(|(best, other)| best - other <= self.logit_tolerance(step, run_precision))
    }
}
