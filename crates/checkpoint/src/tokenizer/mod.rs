//! Converts between text and token ids, and applies the checkpoint's chat template.

mod added;
mod choice;
mod class;
mod load;
mod mistral;

use anyhow::{Context, Result, anyhow, bail};
use jiff::{SignedDuration, civil::DateTime};
use serde_json::{Map, Value};
use tokenizers::models::bpe::BPE;
use tpgate_base::{ids::TokenId, refusal::Refusal};

use super::{Chat, Source, template};

const SETTINGS: &str = "tokenizer_config.json";

/// Where a chat template came from, for error messages, and then its text.
type Template = (String, String);

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    label: String,
    template: Option<Template>,
    /// The template that `tokenizer_config.json` names for conversations with tools.
    tool_template: Option<Template>,
    /// The special tokens, such as `bos_token`, which a template may use as variables.
    special: Map<String, Value>,
    /// The error for a checkpoint that has no tokenizer.
    missing: Option<Refusal>,
    /// A warning that transformers may tokenise differently.
    pub note: Option<String>,
}

impl Tokenizer {
    fn new(inner: tokenizers::Tokenizer, label: String) -> Self {
        let (template, tool_template, special, missing, note) = Default::default();
        Self { inner, label, template, tool_template, special, missing, note }
    }

    pub fn open(source: &Source) -> Result<Self> {
        let tokenizer = Self::open_or_empty(source)?;
        tokenizer.ensure_present().map(|()| tokenizer)
    }

    /// Like [`Self::open`], but a checkpoint without a tokenizer gets one that decodes all ids to no
    /// text. That is enough for prompts that are given as ids.
    pub fn open_or_empty(source: &Source) -> Result<Self> {
        let settings: Value = Value::Object(source.json_or_default(SETTINGS)?);
        let Some(file) = load::vocabulary(source, &settings)? else {
            let advice = "if the checkpoint has only a tokenizer.model, convert that with: \
                python3 -c 'import sys, transformers; d = sys.argv[1]; \
                transformers.AutoTokenizer.from_pretrained(d).save_pretrained(d)' FOLDER";
            let empty =
                Self::new(tokenizers::Tokenizer::new(BPE::default()), source.label(load::SAVED));
            return Ok(Self { missing: Some(source.missing(load::SAVED, advice)), ..empty });
        };
        let in_settings = |name| {
            let label = format!("{}: `chat_template`", source.label(SETTINGS));
            Some((label, named_template(&settings["chat_template"], name)?.to_owned()))
        };
        let (template, tool_template) = match template_file(source, "chat_template.jinja")? {
            Some(template) => (Some(template), None),
            None => (in_settings("default"), in_settings("tool_use")),
        };
        Ok(Self { template, tool_template, ..load::load(source, &file, &settings)? })
    }

    pub fn ensure_present(&self) -> Result<()> {
        self.missing.as_ref().map_or(Ok(()), |missing| bail!(missing.clone()))
    }

    pub fn template_digest(&self) -> Option<tpgate_base::digest::Digest> {
        self.template.as_ref().map(|it| tpgate_base::digest::Digest::of(it.1.as_bytes()))
    }

    pub fn can_chat(&self) -> bool {
        self.template.is_some()
    }

    /// The template for a conversation. `source` is where this tokenizer came from, which may have a
    /// file of its own for conversations with tools.
    fn template(&self, source: &Source, chat: &Chat) -> Result<Template> {
        let for_tools = match chat.tools {
            Some(_) => template_file(source, "additional_chat_templates/tool_use.jinja")?
                .or(self.tool_template.clone()),
            None => None,
        };
        for_tools.or(self.template.clone()).context(
            "the checkpoint has no chat_template.jinja and no `chat_template` in \
             tokenizer_config.json; use a plain prompt",
        )
    }

    /// Formats a conversation with the chat template, up to the start of the assistant's reply.
    pub fn chat(&self, source: &Source, chat: &Chat) -> Result<String> {
        let (label, text) = self.template(source, chat)?;
        template::render(&text, &self.special, chat).context(label)
    }

    /// If the template prints the date, this finds the day in the last three years on which it gives
    /// the text of `ids`.
    pub fn date_of(&self, source: &Source, chat: &Chat, ids: &[TokenId]) -> Option<DateTime> {
        let (_, text) =
            self.template(source, chat).ok().filter(|it| it.1.contains("strftime_now"))?;
        // Decoding may add or drop spaces around special tokens.
        let letters = |text: &str| text.split_whitespace().collect::<String>();
        let wanted = letters(&self.decode(ids, false).ok()?);
        // The last day is tomorrow, which it may already be in the time zone that the ids are from.
        let days = (0..=3 * 366).chain([-1]);
        let days = days
            .filter_map(|back| chat.now.checked_sub(SignedDuration::from_hours(24 * back)).ok());
        let render = |now| {
            Some((now, template::render(&text, &self.special, &Chat { now, ..chat.clone() }).ok()?))
        };
        days.map_while(render).find(|(_, text)| letters(text) == wanted).map(|(day, _)| day)
    }

    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<TokenId>> {
        let encoding = self.inner.encode_fast(text, add_special_tokens);
        let encoding = encoding.map_err(|error| anyhow!("{}: {error}", self.label))?;
        Ok(encoding.get_ids().iter().copied().map(TokenId).collect())
    }

    /// Like [`Self::encode`], but gives `None` as soon as the text is sure to have more than
    /// `limit` tokens. That is worth knowing, since encoding takes 250 bytes of memory for each byte.
    pub fn encode_within(
        &self,
        text: &str,
        add_special_tokens: bool,
        limit: usize,
    ) -> Result<Option<Vec<TokenId>>> {
        const PIECE_BYTES: usize = 64 << 10;
        const EDGE_BYTES: usize = 1 << 10;
        const EDGE_TOKENS: usize = 16;
        let count = |text: &str| self.encode(text, false).map(|ids| ids.len());
        let (mut rest, mut at_least) = (text, 0);
        while text.len() > limit && rest.len() > PIECE_BYTES {
            let piece;
            (piece, rest) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES));
            // A cut changes the tokens around it, so those near either end are not counted.
            let head = &piece[..piece.floor_char_boundary(EDGE_BYTES)];
            let tail = &piece[piece.floor_char_boundary(piece.len() - EDGE_BYTES)..];
            at_least += count(piece)?.saturating_sub(count(head)? + count(tail)? + EDGE_TOKENS);
            if at_least > limit {
                return Ok(None);
            }
        }
        self.encode(text, add_special_tokens).map(Some)
    }

    pub fn decode(&self, tokens: &[TokenId], skip_special_tokens: bool) -> Result<String> {
        let ids: Vec<u32> = tokens.iter().map(|token| token.0).collect();
        let text = self.inner.decode(&ids, skip_special_tokens);
        text.map_err(|error| anyhow!("{}: {error}", self.label))
    }
}

fn template_file(source: &Source, name: &str) -> Result<Option<Template>> {
    source.optional(name)?.map(|file| Ok((file.label.clone(), file.text()?))).transpose()
}

/// Picks a template from a `chat_template` entry, which is either the default template, or several
/// with their names in a list or an object.
fn named_template<'a>(entry: &'a Value, name: &str) -> Option<&'a str> {
    match entry {
        Value::Array(all) => all.iter().find(|one| one["name"] == name)?["template"].as_str(),
        Value::Object(all) => all.get(name)?.as_str(),
        _ => entry.as_str().filter(|_| name == "default"),
    }
}
