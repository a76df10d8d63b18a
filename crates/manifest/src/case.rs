//! A test case: one prompt, its generation settings and its expected results.

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use tpgate_base::ids::TokenId;
use tpgate_evidence::{Oracle, Task, Thresholds, golden::Golden};
use tpgate_numerics::{Sampling, precision::Precision};

use super::{prompt::Repeat, trtmc};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Tier {
    /// The cases marked `premerge`.
    Premerge,
    /// Every case.
    Nightly,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Case {
    pub name: String,
    #[serde(default)]
    pub premerge: bool,
    pub prompt: Option<String>,
    pub prompt_repeat: Option<Repeat>,
    /// A conversation for the chat template, in place of `prompt`.
    pub messages: Option<Vec<Value>>,
    /// The JSON schemas of the tools that the chat template offers.
    pub tools: Option<Vec<Value>>,
    /// A system message before `prompt`.
    pub system_prompt: Option<String>,
    /// The ids to feed, with no template or tokenizer.
    pub prompt_token_ids: Option<Vec<TokenId>>,
    pub max_new_tokens: Option<usize>,
    /// If it is absent, the template is used for `messages`, `tools` and `system_prompt`.
    pub use_chat_template: Option<bool>,
    pub enable_thinking: Option<bool>,
    #[serde(default)]
    pub do_sample: bool,
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub seed: Option<u64>,
    #[serde(default)]
    pub determinism_reruns: usize,
    /// The precision that the golden is made in.
    pub reference_precision: Option<Precision>,
    pub expected_prompt_tokens: Option<usize>,
    pub expected_prompt_token_ids: Option<Vec<TokenId>>,
    pub expected_continuation_token_ids: Option<Vec<TokenId>>,
    pub expected_continuation_text: Option<String>,
    pub expected_answers: Option<Vec<String>>,
    pub expected_prefill_chunks: Option<usize>,
    pub expected_prefill_chunk_limit: Option<usize>,
    pub expected_kv_cache_rows: Option<usize>,
    #[serde(skip)]
    pub thresholds: Thresholds,
    #[serde(skip)]
    pub golden: Option<Golden>,
    #[serde(skip)]
    pub trtmc: trtmc::CaseSettings,
}

/// What a case produces, which decides what its golden holds.
#[derive(PartialEq, strum::Display)]
enum Decoding {
    #[strum(serialize = "a greedy")]
    Greedy,
    #[strum(serialize = "a sampled")]
    Sampled,
    #[strum(serialize = "an embedding")]
    Embedding,
}

impl Case {
    pub(super) fn validate(&self, task: Task) -> Result<()> {
        let name_length = tpgate_base::text::word(&self.name).len();
        ensure!(
            (1..=200).contains(&name_length),
            "`name` must have 1 to 200 characters once it is percent-encoded"
        );
        self.validate_prompt()?;
        let fewest_tokens = if task == Task::Embedding { 0.0 } else { 1.0 };
        for (key, value, low, high) in [
            ("temperature", self.temperature, 0.0, 100.0),
            ("top_p", self.top_p, 1e-6, 1.0),
            ("min_p", self.min_p, 0.0, 1.0),
            ("repetition_penalty", self.repetition_penalty, 0.01, 100.0),
            ("max_new_tokens", self.max_new_tokens.map(|count| count as f32), fewest_tokens, 1e6),
            ("determinism_reruns", Some(self.determinism_reruns as f32), 0.0, 1000.0),
        ] {
            let is_within = value.is_none_or(|value| (low..=high).contains(&value));
            ensure!(is_within, "`{key}` must be from {low} to {high}");
        }
        let blank = |answers: &Vec<String>| {
            answers.is_empty() || answers.iter().any(|answer| answer.trim().is_empty())
        };
        ensure!(
            !self.expected_answers.as_ref().is_some_and(blank),
            "`expected_answers` is or has a blank, which checks nothing; fill it in"
        );
        let expects_text = self.expected_answers.is_some()
            || self.expected_continuation_text.is_some()
            || self.expected_continuation_token_ids.is_some();
        ensure!(
            task != Task::Embedding || !expects_text,
            "an embedding has no text; remove `expected_answers` and `expected_continuation_*`"
        );
        Ok(())
    }

    /// Refuses a golden that was made for another kind of case, since it would check too little.
    pub(super) fn accept_golden(&mut self, golden: Golden, task: Task) -> Result<()> {
        let made_for = match (&golden.embedding, &golden.steps[..]) {
            (Some(_), _) => Decoding::Embedding,
            (None, []) => Decoding::Sampled,
            (None, _) => Decoding::Greedy,
        };
        let own = match task {
            Task::Embedding => Decoding::Embedding,
            _ if self.sampling().is_some() => Decoding::Sampled,
            Task::TextGeneration | Task::TextContinuation => Decoding::Greedy,
        };
        ensure!(made_for == own, "made for {made_for} case, and this is {own} one; make it again");
        self.golden = Some(golden);
        Ok(())
    }

    pub fn new_tokens(&self, task: Task) -> usize {
        if task == Task::Embedding { 0 } else { self.max_new_tokens.unwrap_or(20) }
    }

    /// The sampling settings, or `None` for greedy decoding.
    pub fn sampling(&self) -> Option<Sampling> {
        let (temperature, top_k) = (self.temperature.unwrap_or(1.0), self.top_k.unwrap_or(0));
        let (top_p, min_p) = (self.top_p.unwrap_or(1.0), self.min_p.unwrap_or(0.0));
        let sets_temperature = temperature != 0.0 && temperature != 1.0;
        let samples = self.do_sample || sets_temperature || top_k > 1 || top_p < 1.0 || min_p > 0.0;
        // A temperature of zero leaves only the likeliest token, which is the same as top-k 1.
        let (temperature, top_k) = if temperature == 0.0 { (1.0, 1) } else { (temperature, top_k) };
        samples.then_some(Sampling { temperature, top_k, top_p, min_p })
    }

    pub fn oracle(&self) -> Oracle {
        Oracle {
            prompt_tokens: self.expected_prompt_tokens,
            prompt_token_ids: self
                .expected_prompt_token_ids
                .clone()
                .or(self.prompt_token_ids.clone()),
            continuation_token_ids: self.expected_continuation_token_ids.clone(),
            continuation_text: self.expected_continuation_text.clone(),
            answers: self.expected_answers.clone(),
            prefill_chunks: self.expected_prefill_chunks,
            prefill_chunk_limit: self.expected_prefill_chunk_limit,
            kv_cache_rows: self.expected_kv_cache_rows,
            thresholds: self.thresholds,
            golden: self.golden.clone(),
            no_thinking: self.enable_thinking == Some(false) && !self.trtmc.may_think,
            only_start: false,
            bare_prompt_tokens: self.trtmc.bare_prompt_tokens,
            min_bare_prompt_tokens: self.trtmc.min_bare_prompt_tokens,
            new_tokens: self.trtmc.exact_length.then(|| self.new_tokens(Task::TextGeneration)),
        }
    }
}
