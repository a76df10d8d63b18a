//! A case's prompt, in the forms that a manifest may give it.

use anyhow::{Result, bail, ensure};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use tpgate_base::{files::MAX_PROMPT_BYTES, text};

use super::Case;

/// A prompt made of `text` repeated `count` times, joined by `separator` and followed by `suffix`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Repeat {
    text: String,
    #[serde(default)]
    separator: String,
    count: usize,
    #[serde(default)]
    suffix: String,
}

impl Case {
    pub(super) fn validate_prompt(&self) -> Result<()> {
        let bytes = match (
            &self.prompt,
            &self.prompt_repeat,
            &self.messages,
            &self.prompt_token_ids,
        ) {
            (Some(prompt), None, None, None) => prompt.len(),
            (None, Some(Repeat { text, separator, count, suffix }), None, None) => {
                ensure!(
                    *count > 0 && !text.is_empty(),
                    "`prompt_repeat` is empty; give it a `text` and a `count`"
                );
                (text.len() + separator.len()).saturating_mul(*count).saturating_add(suffix.len())
            }
            (None, None, Some(messages), None) => {
                ensure!(!messages.is_empty(), "`messages` is empty; add a message");
                if let Some(at) = messages.iter().position(|message| !message["role"].is_string()) {
                    bail!(
                        "`messages[{at}]` has no `role`; write it as {{\"role\": …, \"content\": …}}"
                    );
                }
                ensure!(
                    self.system_prompt.is_none(),
                    "`system_prompt` goes with `prompt`; make it the first of `messages`"
                );
                self.text().len()
            }
            (None, None, None, Some(ids)) => {
                ensure!(!ids.is_empty(), "`prompt_token_ids` is empty; give it some ids");
                ensure!(
                    !self.uses_template() && !self.oracle().counts_bare_prompt(),
                    "`prompt_token_ids` are fed as they are; remove the keys for a template or a text"
                );
                0
            }
            _ => bail!(
                "give exactly one of `prompt`, `prompt_repeat`, `messages` and `prompt_token_ids`"
            ),
        };
        ensure!(
            bytes <= MAX_PROMPT_BYTES,
            "the prompt is over the limit of {}; shorten `prompt` or lower `prompt_repeat.count`",
            text::bytes(MAX_PROMPT_BYTES)
        );
        if let Some(at) = self.tools.iter().flatten().position(|tool| !tool.is_object()) {
            bail!("`tools[{at}]` is not an object; give the tool's JSON schema");
        }
        if let Some(key) = self.key_for_template() {
            ensure!(
                self.uses_template(),
                "`{key}` needs the chat template; remove it, or `use_chat_template`"
            );
        }
        Ok(())
    }

    /// The first of the case's keys that only a chat template can use.
    fn key_for_template(&self) -> Option<&'static str> {
        let keys = [
            ("messages", self.messages.is_some()),
            ("system_prompt", self.system_prompt.is_some()),
            ("tools", self.tools.is_some()),
        ];
        keys.into_iter().find_map(|(key, given)| given.then_some(key))
    }

    pub fn uses_template(&self) -> bool {
        self.use_chat_template.unwrap_or(self.key_for_template().is_some())
    }

    /// The bare prompt. For `messages` it is their contents, one on each line.
    pub fn text(&self) -> String {
        match (&self.prompt_repeat, &self.messages) {
            (Some(repeat), _) => {
                vec![repeat.text.as_str(); repeat.count].join(&repeat.separator) + &repeat.suffix
            }
            (_, Some(messages)) => {
                let contents = messages.iter().filter_map(|message| message["content"].as_str());
                Vec::from_iter(contents).join("\n")
            }
            _ => self.prompt.clone().unwrap_or_default(),
        }
    }

    /// The messages for the chat template.
    pub fn conversation(&self) -> Vec<Value> {
        self.messages.clone().unwrap_or_else(|| {
            let system = self.system_prompt.iter().map(|text| ("system", text.clone()));
            let turns = system.chain([("user", self.text())]);
            turns.map(|(role, content)| json!({"role": role, "content": content})).collect()
        })
    }
}
