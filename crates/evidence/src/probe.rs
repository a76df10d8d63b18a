//! What `tpgate probe` sent to a server, what came back and what was measured of that, and the file
//! in which all of it is stored.

use std::{collections::BTreeMap, ops::Range, path::Path};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tpgate_base::{
    files,
    ids::{Rank, Site, TokenId},
};
use tpgate_numerics::{Sampling, precision::Precision};

use crate::{
    Oracle, Real,
    audit::MeasuredChoice,
    cause::Cause,
    measurement::{Measurement, Phase},
    statistic::Threshold,
};

pub const FILE: &str = "probe.json";
const SCHEMA: u32 = 1;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Request {
    /// The requests of one kind, or of one manifest's case, are judged as one case.
    pub case: String,
    /// The ids that the checkpoint's own template and tokenizer give.
    pub prompt: Vec<TokenId>,
    pub max_tokens: usize,
    pub sampling: Option<Sampling>,
    /// Why the tokens that the server chooses cannot be judged, if they cannot.
    pub unknown_sampler: Option<String>,
    /// Whether the prompt is the same in every run, so that its directions can be cached.
    pub is_fixed: bool,
    /// Whether an earlier request of the round had the start of its prompt.
    pub follows_prefix: bool,
    /// What a manifest expects of it.
    pub oracle: Option<Oracle>,
}

/// Some tokens' logprobs at one position, with the largest first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Logprobs {
    pub of: Vec<(TokenId, Real)>,
    /// Whether the server says that no other token is likelier than these.
    pub are_largest: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    pub prompt_ids: Option<Vec<TokenId>>,
    pub prompt_tokens: Option<usize>,
    pub cached_tokens: Option<usize>,
    /// The reply's `system_fingerprint`, which is not stored for each answer.
    #[serde(skip)]
    pub fingerprint: Option<String>,
    /// The generated tokens, as far as they are known.
    pub tokens: Vec<TokenId>,
    /// Whether they are all known.
    pub is_whole: bool,
    pub text: String,
    /// If the tokens were found by tokenising the text, this has a list for each: the other tokens
    /// that the text could go on with there, including those that print nothing.
    pub other_splits: Vec<Vec<TokenId>>,
    /// The logprobs that each of the prompt's tokens gave, but for the last. There may be none.
    pub prompt_logprobs: Vec<Logprobs>,
    /// Those that each generated token was chosen from. There may be none.
    pub logprobs: Vec<Logprobs>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Answered(Answer),
    /// An error, a cut stream, a hang or a reply that is not the protocol.
    Failed(String),
    /// It was not sent, or was refused, for a reason that is no fault of the server's.
    LeftOut(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Exchange {
    pub request: Request,
    pub outcome: Outcome,
    /// When it was sent, in seconds since 1970.
    pub sent: Option<f64>,
    /// The prompts' text where the server's ids first differ: the server's, and the right one.
    pub difference: Option<[String; 2]>,
    /// The logprobs or greedy tokens against the reference. It is absent if there were none.
    pub measured: Option<Measurement>,
    pub choices: Vec<MeasuredChoice>,
}

impl Exchange {
    pub fn new(request: Request, outcome: Outcome) -> Self {
        Self { request, outcome, sent: None, difference: None, measured: None, choices: Vec::new() }
    }

    pub fn answer(&self) -> Option<&Answer> {
        if let Outcome::Answered(answer) = &self.outcome { Some(answer) } else { None }
    }

    /// The answer, unless the server is known to have had another prompt.
    pub fn answer_to_the_prompt(&self) -> Option<&Answer> {
        let prompt = &self.request.prompt;
        self.answer().filter(|it| {
            it.prompt_ids.as_ref().is_none_or(|ids| ids == prompt)
                && it.prompt_tokens.is_none_or(|count| count == prompt.len())
        })
    }

    /// Whether it read the prefix cache. A server that does not say is taken to do as is usual.
    pub fn hit_the_cache(&self) -> bool {
        let said = self.answer().and_then(|it| it.cached_tokens);
        said.map_or(self.request.follows_prefix, |count| count > 0)
    }

    /// The positions whose logits the answer shows something of.
    pub fn positions(&self) -> Range<usize> {
        let Some(answer) = self.answer_to_the_prompt() else { return 0..0 };
        let last = self.request.prompt.len().saturating_sub(1);
        last.saturating_sub(answer.prompt_logprobs.len())..last + answer.tokens.len()
    }
}

/// The cause that the fixed prompts' errors lean towards most, beside its bound.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Lean {
    pub phases: Vec<Phase>,
    pub tokens: usize,
    pub size: Real,
    pub bound: Real,
    /// These three are given only as far as no other cause could fit as well.
    pub cause: Option<Cause>,
    pub site: Option<Site>,
    pub ranks: Vec<Rank>,
}

impl Lean {
    pub fn is_beyond(&self) -> bool {
        Real(self.size.0.abs()).exceeds(self.bound.0)
    }
}

/// The smallest factors on one partial that would have shown in some phases.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sensitivity {
    pub phases: Vec<Phase>,
    pub at_half: Real,
    pub at_nine_tenths: Real,
    pub at_all: Real,
}

/// The traffic of one seed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Round {
    pub seed: u64,
    /// It has one part in this many of the chance of a false alarm.
    pub weight: usize,
    pub exchanges: Vec<Exchange>,
    pub lean: Option<Lean>,
    pub sensitivity: Vec<Sensitivity>,
}

impl Round {
    /// Half of its chance of a false alarm goes to its tokens.
    pub fn threshold(&self) -> Threshold {
        let rows: usize = self.exchanges.iter().map(|it| it.positions().len()).sum();
        Threshold::for_run(rows.saturating_mul(self.weight).saturating_mul(2))
    }

    /// The other half goes to this many tests of a cause.
    pub fn threshold_of_causes(&self, tests: usize) -> Threshold {
        Threshold::for_comparisons(2.0 * tests as f64 * self.weight as f64)
    }

    pub fn tokens(&self) -> usize {
        let of_one = |it: &Exchange| Some(it.request.prompt.len() + it.answer()?.tokens.len());
        self.exchanges.iter().filter_map(of_one).sum()
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ProbeRun {
    pub url: String,
    pub served_model: String,
    /// What the server offered, in words.
    pub offered: String,
    /// What it showed of its version and its template.
    #[serde(default)]
    pub facts: BTreeMap<String, String>,
    pub world: Option<usize>,
    pub precision: Precision,
    pub notes: Vec<String>,
    /// The command that sends the last round again.
    pub reproduce: String,
    /// How many rounds passed before the last, and their tokens. They are not kept.
    pub passed_before: [usize; 2],
    pub round: Round,
}

#[derive(Serialize)]
struct Stored<T> {
    schema: u32,
    #[serde(flatten)]
    run: T,
}

impl ProbeRun {
    pub fn write(&self, folder: &Path) -> Result<()> {
        let json = serde_json::to_vec(&Stored { schema: SCHEMA, run: self })?;
        files::write_atomic(&folder.join(FILE), &json)
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        let text = files::decode(&files::read_bytes(&path, usize::MAX)?);
        text.and_then(|it| files::parse_versioned(&it, SCHEMA)).context(path.display().to_string())
    }
}
