//! Converts between text and token ids, and applies the checkpoint's chat template.

use anyhow::{Context, Result, anyhow};
use serde_json::{Map, Value};
use tokenizers::{
    DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, TokenizerImpl,
    models::bpe::BPE,
};
use tpgate_base::ids::TokenId;

use super::{Chat, Source, template};

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    label: String,
    /// Where the chat template came from, for error messages, and then the template's text.
    template: Option<(String, String)>,
    /// The special tokens, such as `bos_token`, which a template may use as variables.
    special: Map<String, Value>,
}

impl Tokenizer {
    pub fn open(source: &Source) -> Result<Self> {
        let file = source.required("tokenizer.json")?;
        let broken = |error| anyhow!("{}: {error}; copy or download it again", file.label);
        let mut inner = parse(&file.text()?).map_err(broken)?;
        // Padding or truncation settings left over from training would silently change the prompt.
        inner.with_padding(None).with_truncation(None).map_err(broken)?;

        let json = |name| -> Result<Map<String, Value>> {
            Ok(source.optional(name)?.map(|file| file.json()).transpose()?.unwrap_or_default())
        };
        let settings = json("tokenizer_config.json")?;
        let template = match source.optional("chat_template.jinja")? {
            Some(file) => Some((file.label.clone(), file.text()?)),
            None => settings.get("chat_template").and_then(default_template).map(|text| {
                (
                    format!("{}: `chat_template`", source.label("tokenizer_config.json")),
                    text.to_owned(),
                )
            }),
        };
        let special = json("special_tokens_map.json")?.into_iter().chain(settings);
        let special =
            special.filter(|(key, _)| key.ends_with("_token")).filter_map(|(key, token)| {
                Some((key, token.get("content").unwrap_or(&token).as_str()?.into()))
            });
        Ok(Self { inner, label: file.label, template, special: special.collect() })
    }

    pub fn can_chat(&self) -> bool {
        self.template.is_some()
    }

    /// Formats a conversation with the chat template, up to the start of the assistant's reply.
    pub fn chat(&self, chat: &Chat) -> Result<String> {
        let (label, text) = self.template.as_ref().context(
            "the checkpoint has no chat_template.jinja and no `chat_template` in \
             tokenizer_config.json; use a plain prompt",
        )?;
        template::render(text, &self.special, chat).context(label.clone())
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
        self.inner
            .decode(&ids, skip_special_tokens)
            .map_err(|error| anyhow!("{}: {error}", self.label))
    }
}

/// Parses `tokenizer.json`, trying BPE first. That is faster, because the `tokenizers` crate copies
/// the model twice when it has to work out the model's type.
fn parse(json: &str) -> tokenizers::Result<tokenizers::Tokenizer> {
    type Bpe = TokenizerImpl<
        BPE,
        NormalizerWrapper,
        PreTokenizerWrapper,
        PostProcessorWrapper,
        DecoderWrapper,
    >;
    serde_json::from_str::<Bpe>(json).map(Into::into).or_else(|_| json.parse())
}

/// Picks the template from a `chat_template` entry, which is either one template or a list of named
/// templates.
fn default_template(entry: &Value) -> Option<&str> {
    let named =
        || entry.as_array()?.iter().find(|one| one["name"] == "default")?["template"].as_str();
    entry.as_str().or_else(named)
}
