//! What a case asks for, and what is known of its right answer.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tpgate_base::ids::TokenId;

use super::golden::Golden;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Task {
    #[default]
    TextGeneration,
    /// The same run as `text_generation`; the name says that the prompt is text to carry on.
    TextContinuation,
    Embedding,
}

/// Everything that is known of a case from outside the run.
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
        self.prompt_tokens.is_some() || self.prompts().next().is_some()
    }
}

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
