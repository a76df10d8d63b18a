//! A case's task, and its oracle: the expected values that the run is checked against.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tpgate_base::ids::TokenId;

use super::golden::Golden;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Task {
    #[default]
    TextGeneration,
    /// Runs exactly as `text_generation` does. The name says that the prompt is text to be
    /// continued.
    TextContinuation,
    Embedding,
}

/// The expected values for a case, which come from its manifest and its golden.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Oracle {
    pub prompt_tokens: Option<usize>,
    pub prompt_token_ids: Option<Vec<TokenId>>,
    pub continuation_token_ids: Option<Vec<TokenId>>,
    pub continuation_text: Option<String>,
    pub answers: Option<Vec<String>>,
    pub prefill_chunks: Option<usize>,
    pub prefill_chunk_limit: Option<usize>,
    pub kv_cache_rows: Option<usize>,
    pub thresholds: Thresholds,
    pub golden: Option<Golden>,
    /// Whether the case turns thinking off, so that the text must have no `<think>`.
    pub no_thinking: bool,
    /// Whether the run may generate more tokens than the case asks for. The expected continuation
    /// then covers only the start of the output.
    pub only_start: bool,
    /// The length of the bare prompt, which is the case's text without template or special tokens.
    pub bare_prompt_tokens: Option<usize>,
    pub min_bare_prompt_tokens: Option<usize>,
    /// How many tokens must be generated, so that an early end of the sequence fails.
    pub new_tokens: Option<usize>,
}

impl Oracle {
    /// Each source of expected prompt ids, with its name.
    pub fn prompts(&self) -> impl Iterator<Item = (&'static str, &[TokenId])> {
        let listed =
            self.prompt_token_ids.as_deref().map(|ids| ("`expected_prompt_token_ids`", ids));
        listed
            .into_iter()
            .chain(self.golden.as_ref().map(|golden| ("the golden", &golden.prompt_token_ids[..])))
    }

    pub fn knows_prompt(&self) -> bool {
        self.knows_prompt_length() || self.bare_prompt_tokens.is_some()
    }

    /// Whether the number of tokens that are fed is known without a tokenizer.
    pub fn knows_prompt_length(&self) -> bool {
        self.prompt_tokens.is_some() || self.prompts().next().is_some()
    }

    pub fn counts_bare_prompt(&self) -> bool {
        self.bare_prompt_tokens.or(self.min_bare_prompt_tokens).is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Thresholds {
    /// The largest allowed normalised edit distance from the expected text. That is the edit
    /// distance divided by the length of the longer text.
    pub ned: f64,
    /// The smallest allowed cosine similarity with the golden embedding. If it is absent, the judge
    /// chooses one by precision.
    pub cosine: Option<f64>,
}

impl Default for Thresholds {
    fn default() -> Self {
        Self { ned: 0.15, cosine: None }
    }
}
