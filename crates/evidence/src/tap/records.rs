//! The records of a tap's journal, as they are stored.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tpgate_base::{
    digest::Digest,
    ids::{Layer, TokenId},
};
use tpgate_numerics::{Sampling, adjustments::Adjustments, precision::Numerics};

use super::{Arithmetic, CacheSetup, ExpertSharding, Reread, layout::Entry};

/// The keys of a line that a tap's own reader needs.
#[derive(Deserialize)]
pub struct Line {
    pub tap: Option<Setup>,
    pub model: Option<Model>,
    pub request: Option<NewRequest>,
    pub unfollowed: Option<Unfollowed>,
    pub layout: Option<Vec<Entry>>,
    pub step: Option<Step>,
    pub sampled: Option<Sampled>,
    pub reread: Option<Reread>,
    pub ended: Option<String>,
    pub dropped: Option<String>,
    pub unrecorded: Option<String>,
    pub stopped: Option<String>,
    pub ending: Option<Ending>,
}

#[derive(Deserialize)]
pub struct Setup {
    #[serde(default)]
    pub key: u32,
    pub trace_tokens: Option<usize>,
    #[serde(default)]
    pub scaled_logits: bool,
    pub shards: BTreeMap<String, Shard>,
    pub checkpoint: Option<EngineCheckpoint>,
    pub config: Option<Map<String, Value>>,
    pub cache: Option<CacheSetup>,
    #[serde(default)]
    pub first_layer: usize,
    pub replica: Option<Replica>,
}

/// One of an engine's data-parallel replicas.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Replica {
    pub index: u16,
    pub count: std::num::NonZeroU16,
    /// How the ranks of all replicas divide a block of experts, unless each replica has them all.
    pub experts: Option<ExpertSharding>,
}

/// A LoRA adapter, as the engine loaded it.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Adapter {
    pub path: String,
    /// That of its config and then its weights. It is absent if the tap could not read them.
    pub digest: Option<Digest>,
}

#[derive(Deserialize)]
pub struct Model {
    pub setup: ModelSetup,
}

#[derive(Deserialize)]
pub struct ModelSetup {
    pub numerics: Numerics,
    #[serde(default)]
    pub arithmetic: Arithmetic,
}

/// A rank's part of a closing projection's input columns, or of the vocabulary.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Shard {
    /// Without it, the ranks' parts follow each other in rank order.
    pub first: Option<u32>,
    pub width: u32,
    /// Whether the projection has a bias.
    #[serde(default)]
    pub bias: bool,
}

/// The checkpoint that the engine loaded.
#[derive(Clone, Debug, Deserialize)]
pub struct EngineCheckpoint {
    /// A folder, or a hub id with its commit.
    pub model: String,
    /// Where its files were on the rank's host.
    pub folder: Option<String>,
    /// The digests of its tensors, or of some of them, as this rank's files have them.
    #[serde(default)]
    pub digests: BTreeMap<String, Digest>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct NewRequest {
    pub name: String,
    pub prompt: Option<Vec<TokenId>>,
    /// It is short for a `sampling` with a temperature of 0 and nothing else.
    #[serde(default)]
    pub greedy: bool,
    pub sampling: Option<Sampler>,
    /// When it reached the worker, in seconds since 1970.
    pub time: Option<f64>,
    /// The ids that its client may know it by.
    #[serde(default)]
    pub aliases: Vec<String>,
    pub adapter: Option<Adapter>,
}

/// How a request's tokens are chosen.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Sampler {
    temperature: f32,
    #[serde(default)]
    top_k: usize,
    top_p: Option<f32>,
    #[serde(default)]
    min_p: f32,
    #[serde(default)]
    pub min_p_is_first: bool,
    /// Whether another filter follows these. It can only remove tokens, but it changes the odds.
    #[serde(default)]
    pub is_narrowed: bool,
    /// Requests that have the same one draw the same random numbers.
    pub seed: Option<u64>,
    /// What changes the choices in a way that the audit does not know, if anything does.
    pub unknown: Option<String>,
    #[serde(flatten)]
    pub adjustments: Adjustments,
}

impl Sampler {
    /// One that has no penalty and no bias, and is greedy without `sampling`.
    pub fn plain(sampling: Option<Sampling>) -> Self {
        sampling.map_or_else(Self::default, |Sampling { temperature, top_k, top_p, min_p }| Self {
            temperature,
            top_k,
            top_p: Some(top_p),
            min_p,
            ..Self::default()
        })
    }

    /// Whether a token may be chosen from other logits than the model's.
    pub fn adjusts_logits(&self) -> bool {
        self.unknown.is_some() || !self.adjustments.change_nothing()
    }

    /// It is `None` for a greedy request.
    pub fn sampling(&self) -> Option<Sampling> {
        let Self { temperature, top_k, top_p, min_p, .. } = *self;
        let sampling = Sampling { temperature, top_k, top_p: top_p.unwrap_or(1.0), min_p };
        // vLLM takes any smaller temperature for 0.
        (temperature >= 1e-5).then_some(sampling)
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct Unfollowed {
    pub request: String,
    pub why: String,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Sampled {
    pub request: String,
    /// The position of the first token.
    pub start: usize,
    pub tokens: Vec<TokenId>,
}

/// How the recording ended.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Ending {
    /// Whether a signal ended it, perhaps in the middle of a step.
    pub interrupted: bool,
    /// Whether the tap had not been closed, because its process was killed or is still running.
    pub open: bool,
    pub served: Served,
    /// Why it holds no more, if the disk or the writer could not keep up.
    pub lost: Option<String>,
    /// In version 3, what the engine did after the tap's budget was spent.
    pub(super) unrecorded: Served,
}

/// What the engine did, whether it was recorded or not.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Served {
    pub requests: usize,
    pub steps: usize,
    pub tokens: usize,
    /// How many requests the tap could not follow, and its reason for the first of them.
    pub unfollowed: usize,
    pub why_unfollowed: Option<String>,
    /// How many requests a full disk or a slow writer kept out of the recording.
    pub dropped: usize,
}

/// Consecutive tokens of one request in one step.
#[derive(Clone, Debug, PartialEq, Default, Deserialize)]
pub struct Segment {
    pub request: String,
    pub start: usize,
    pub tokens: Vec<TokenId>,
    /// After a cache hit, the rows that computed the positions before `start`, as pairs of a first
    /// row and a count.
    #[serde(default)]
    pub cached: Vec<(usize, usize)>,
    /// Whether it follows a cached prefix that the budget left out of the recording.
    #[serde(default)]
    pub prefix_is_unrecorded: bool,
    /// Whether its rows were read from the KV cache at a hit, and not computed for this request.
    #[serde(default)]
    pub loaded: bool,
    /// Whether some of those rows mean nothing, since a sliding window had let go of their blocks.
    #[serde(default)]
    pub has_gaps: bool,
    /// The layers whose cached prefix came from other rows than `cached`.
    #[serde(default)]
    pub cached_in_layers: Vec<CachedInLayers>,
}

#[derive(Clone, Debug, PartialEq, Default, Deserialize)]
pub struct CachedInLayers {
    pub layers: Vec<Layer>,
    pub cached: Vec<(usize, usize)>,
}

/// Some or all of one forward pass. It has a row for each token of its segments, and rows are
/// numbered from 0 through the engine's whole life.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Step {
    pub segments: Vec<Segment>,
    /// How many rows were recorded, which may not be all of them.
    pub rows: usize,
    /// The rows that have logits, counted from the step's first.
    #[serde(default)]
    pub logits: Vec<usize>,
    /// Where its bytes begin, if they are in one piece.
    pub(super) offset: Option<u64>,
    /// Otherwise, the offset and the length of each piece.
    #[serde(default)]
    pub(super) extents: Vec<(u64, u64)>,
    pub(super) digest: Digest,
    /// Without it, the rows follow those of the step before.
    #[serde(rename = "first_row")]
    pub(super) stated_first_row: Option<usize>,
    #[serde(skip)]
    pub first_row: usize,
    #[serde(skip)]
    pub(super) layout: usize,
    #[serde(skip)]
    pub(super) arithmetic: usize,
}

impl Step {
    pub fn tokens(&self) -> usize {
        self.segments.iter().map(|segment| segment.tokens.len()).sum()
    }

    /// A row's place among those that have logits.
    pub(super) fn logit_index(&self, row: usize) -> Option<usize> {
        let sorted = self.logits.binary_search(&row).ok();
        sorted.or_else(|| self.logits.iter().position(|listed| *listed == row))
    }
}
