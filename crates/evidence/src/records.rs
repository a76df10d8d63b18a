//! The records that describe a rank, its model, its cases and its results.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tpgate_base::{
    digest::Digest,
    ids::{Rank, Site, TokenId},
};
use tpgate_numerics::{
    Sampling, SketchKey,
    precision::{Numerics, Precision},
    quantizer::Quantizing,
};

use crate::{
    Backend, ChunkSchedule, DeviceId, Oracle, Real, RunId, Task, measurement::Stage,
    rounding::Rounding, statistic::Threshold,
};

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    JsonSchema,
    strum::Display,
    strum::VariantArray,
)]
#[strum(serialize_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum Check {
    RollCall,
    Prompt,
    Chunks,
    Weights,
    Collective,
    Parity,
    Output,
    Runtime,
}

/// The first record of a journal, which identifies the run, the rank and its device.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Hello {
    pub schema: u32,
    pub run_id: RunId,
    pub rank: Rank,
    pub world: usize,
    pub host: String,
    pub device: DeviceId,
    pub backend: Backend,
    pub collective: String,
    /// Why this back end was chosen, if tpgate chose it and the user did not.
    pub why: Option<String>,
    /// Library versions and settings, which the reports compare between ranks.
    pub facts: BTreeMap<String, String>,
}

impl Hello {
    /// Whether this record was written by the given rank of the given run.
    pub fn belongs_to(&self, run: &RunId, rank: Rank, world: usize) -> bool {
        (&self.run_id, self.rank, self.world) == (run, rank, world) && rank.0 < world
    }
}

/// The cases that a rank was asked to run, and the flags that affect how they are judged.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Agenda {
    pub cases: Vec<PlannedCase>,
    pub expected_world: Option<usize>,
    /// Whether `--tier` was given, in which case every prompt needs an oracle.
    pub tiered: bool,
    pub share_gpu: bool,
    pub skipped: Vec<Check>,
    /// How long the soak must last, if the run has one.
    pub soak_seconds: Option<f64>,
    /// The largest message of the link check, if that was to try every call.
    pub link_max_bytes: Option<usize>,
}

impl Agenda {
    /// No case of a soak takes less than a millisecond.
    pub fn most_cases(&self) -> usize {
        self.cases.len().saturating_add(self.soak_seconds.map_or(0, |it| (1e3 * it) as usize))
    }
}

/// One case that a rank was asked to run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PlannedCase {
    pub name: String,
    /// The index of the case's manifest among those of the run.
    pub suite: usize,
    pub expected_world: Option<usize>,
    pub cannot_run: Option<String>,
    /// The reason that the model family gives for allowing the case not to run.
    pub excuse: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModelRecord {
    pub suite: usize,
    /// A folder or hub id as this rank resolved it; `None` for the built-in model.
    pub model: Option<String>,
    pub revision: Option<String>,
    pub setup: Setup,
    pub notes: Vec<String>,
    /// Why `parity` can fail but cannot pass, if the run lacks evidence that it needs.
    pub parity_unchecked: Option<String>,
}

/// What ranks must agree on before they can run a model together.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setup {
    /// The fields of the model's config that affect the computation.
    pub config: BTreeMap<String, String>,
    pub numerics: Numerics,
    pub backend: Backend,
    /// Whether the reference runs on the ranks' own kernels, and not on another back end.
    pub same_kernels: bool,
    pub sites: Vec<Site>,
    /// The most cases that the run can have, those of a soak included.
    pub cases: usize,
    /// The key from which the keys of all sketches are derived. Each run has another.
    pub sketch_key: Digest,
    /// Whether whole experts are dealt out to the ranks. It is false for a model without experts.
    pub expert_parallel: bool,
    /// The type in which the blocks' partials are summed.
    pub reduce_precision: Precision,
    /// Whether the library may add the same partials in another order each time, as NCCL's NVLS
    /// does.
    pub sum_order_varies: bool,
    #[serde(default)]
    pub quantizing: Quantizing,
}

impl Setup {
    /// Whether a correct partial has the reference's bits. The CPU kernels give the same bits for
    /// any sharding, and in exact mode so do all the others.
    pub fn promises_same_bits(&self) -> bool {
        self.same_kernels && (self.numerics.exact || self.backend == Backend::Cpu)
    }

    /// The type in which a site's partials are summed. At the embedding and the LM head, only one
    /// rank has a term for each element, so the all-reduce is a copy and is kept exact.
    pub fn sum_precision(&self, site: Site) -> Precision {
        if site.layer.is_some() { self.reduce_precision } else { Precision::Fp32 }
    }

    /// The coarsest type that the run rounds to, which decides how far its output may drift.
    pub fn coarsest_precision(&self) -> Precision {
        self.numerics.precision.max(self.reduce_precision)
    }

    /// The key of a site's sketches at position 0. It differs for every case, run and site.
    pub fn sketch_key(&self, case: &str, run: usize, site: Site) -> SketchKey {
        let place = Digest::of(format!("{case} {run} {site}").as_bytes());
        SketchKey::Keyed(self.sketch_key.then(place.0).0 as u32)
    }

    /// The stage as which a site's partials are measured. An embedding only copies rows.
    pub fn partial_stage(&self, site: Site) -> Stage {
        let is_exact = site == Site::EMBED || self.promises_same_bits();
        if is_exact { Stage::PartialBits } else { Stage::Partial }
    }

    /// How far a chosen expert's logit may be below another's, relative to the largest.
    pub fn tie(&self) -> f32 {
        if self.promises_same_bits() {
            0.0
        } else {
            Rounding::of_ranks(self.numerics.precision).tie()
        }
    }

    /// The threshold for one of the run's cases, each of which has an equal share of its chance of
    /// a false alarm.
    pub fn threshold(&self, case: &CaseRecord, world: usize) -> Threshold {
        let tokens = case.prompt.len().saturating_add(case.settings.max_new_tokens);
        let counts = [self.cases, case.settings.runs, tokens, self.sites.len(), world];
        Threshold::for_run(counts.into_iter().fold(1, usize::saturating_mul))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct WeightsRecord {
    /// The site and digest of every tensor in this rank's copy of the checkpoint.
    pub files: BTreeMap<String, (Site, Digest)>,
    /// Digests of weight shards, by the rank that owns them. This rank's shard is digested as its
    /// device holds it, and other ranks' shards as read from this rank's copy of the checkpoint.
    pub shards: Vec<(Rank, BTreeMap<String, Digest>)>,
    /// This rank's values for the first weight row on which the ranks disagree.
    pub disputed: Option<DisputedRow>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DisputedRow {
    pub tensor: String,
    /// The row of the unsharded tensor that `values` come from, starting at `first_column`.
    pub row: usize,
    pub first_column: usize,
    /// Whether the copies of the file differ, and not only a loaded shard.
    pub on_disk: bool,
    pub values: Vec<Real>,
}

impl DisputedRow {
    /// The first column in which `other` differs, with this row's value and `other`'s value there.
    pub fn first_difference(&self, other: &[Real]) -> Option<(usize, f32, f32)> {
        let pairs = (self.first_column..).zip(self.values.iter().zip(other));
        pairs
            .map(|(column, (a, b))| (column, a.0, b.0))
            .find(|(_, a, b)| a.to_bits() != b.to_bits())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub task: Task,
    pub chunk: usize,
    pub kv_rows: usize,
    pub max_new_tokens: usize,
    pub sampling: Option<Sampling>,
    pub repetition_penalty: f32,
    pub seed: u64,
    pub runs: usize,
    pub eos: Vec<TokenId>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CaseRecord {
    pub name: String,
    pub prompt: Vec<TokenId>,
    pub settings: Settings,
    pub oracle: Oracle,
    /// The text of each token of the prompt and the oracle, so that the judge needs no tokenizer.
    pub pieces: Vec<(TokenId, String)>,
    /// The command that makes a golden for this case.
    pub make_golden: Option<String>,
    /// How this rank's config differs from the one that the golden was made with. It is empty if
    /// the two compute the same.
    pub golden_config_differences: Vec<String>,
    /// The length of the prompt without template or special tokens, if an oracle counts that.
    pub bare_prompt_tokens: Option<usize>,
}

impl CaseRecord {
    pub fn schedule(&self) -> ChunkSchedule {
        ChunkSchedule { prompt: self.prompt.len(), chunk: self.settings.chunk.max(1) }
    }
}

/// One generated token.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Pick {
    /// The token that this rank's sampler chose.
    pub own: TokenId,
    /// The token that the ranks continued with. It is the majority's choice, or the golden's token
    /// at a near tie.
    pub taken: TokenId,
    pub finite: bool,
    /// How many tokens had a larger logit than `own`.
    pub above: usize,
    /// For a sampled case, the total probability of the tokens that are likelier than `own`.
    pub mass_above: Real,
    /// For a sampled case, the probability of `own` divided by that of the likeliest token.
    pub relative: Real,
    /// This rank's logits for the golden's top tokens, as long as the continuation has matched the
    /// golden's.
    pub golden_logits: Vec<Real>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Timing {
    pub prefill_ms: f64,
    pub decode_ms: f64,
    /// Time spent in the `collective` and `parity` checks. It is not counted in the prefill and
    /// decode times.
    pub checks_ms: f64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Output {
    pub picks: Vec<Pick>,
    pub text: String,
    pub embedding: Vec<Real>,
    pub logits_digest: Digest,
    pub timing: Timing,
    /// Time in prefill and decode that was not spent waiting for other ranks.
    pub busy_ms: f64,
}

impl Output {
    pub fn tokens(&self) -> Vec<TokenId> {
        self.picks.iter().map(|pick| pick.taken).collect()
    }
}
