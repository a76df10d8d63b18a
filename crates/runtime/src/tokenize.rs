//! Gives the token ids of a case's prompt, for a run and for judging another engine's log.

use anyhow::{Context, Result, ensure};
use tpgate_base::ids::TokenId;
use tpgate_checkpoint::{Chat, DateTime, Source, Tokenizer};
use tpgate_manifest::Case;

pub struct Tokenizing<'a> {
    pub tokenizer: &'a Tokenizer,
    /// Where the tokenizer came from.
    pub source: &'a Source,
    /// What a chat template prints as the date, unless the case's oracles are of another day.
    pub now: DateTime,
}

impl Tokenizing<'_> {
    /// Returns `None` as soon as the prompt is sure to have more than `limit` tokens.
    pub fn prompt(&self, case: &Case, limit: usize) -> Result<Option<Vec<TokenId>>> {
        let ids = match &case.prompt_token_ids {
            Some(ids) => Some(ids.clone()),
            None if case.uses_template() => {
                self.tokenizer.encode_within(&self.render(case)?, false, limit)?
            }
            None => self.tokenizer.encode_within(&case.text(), true, limit)?,
        };
        ensure!(
            ids.as_ref().is_none_or(|ids| !ids.is_empty()),
            "the `prompt` is empty once it is tokenised; give it some text"
        );
        Ok(ids)
    }

    /// The length of the prompt without template or special tokens, if an oracle counts that.
    pub fn bare_count(&self, case: &Case) -> Result<Option<usize>> {
        let count = || self.tokenizer.encode(&case.text(), false).map(|ids| ids.len());
        case.oracle().counts_bare_prompt().then(count).transpose()
    }

    fn render(&self, case: &Case) -> Result<String> {
        let (tools, thinking) = (case.tools.clone(), case.enable_thinking);
        let chat = Chat { messages: case.conversation(), tools, thinking, now: self.now };
        let now = match case.golden.as_ref().and_then(|golden| golden.made_at.as_ref()) {
            Some(date) => {
                date.parse().context("its golden's `made_at` is no date; make it again")?
            }
            None => {
                let oracle = case.oracle();
                let expected = oracle.prompts().next();
                let date =
                    expected.and_then(|(_, ids)| self.tokenizer.date_of(self.source, &chat, ids));
                date.unwrap_or(self.now)
            }
        };
        self.tokenizer.chat(self.source, &Chat { now, ..chat })
    }
}
