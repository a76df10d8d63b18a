//! Collects a tokenizer's added and special tokens. Up to four files name them, and where those
//! disagree, the one that transformers believes is used.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Map, Value};
use tokenizers::{AddedToken, Tokenizer};
use tpgate_base::files;

use super::{Source, class::Class};

const EXTRA: &str = "extra_special_tokens";
/// The name that transformers 4 has for [`EXTRA`].
const ADDITIONAL: &str = "additional_special_tokens";
/// These come first, in this order, when tokens that are not in the vocabulary are given ids.
const USUAL_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// A token as the files write it.
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Token {
    id: u32,
    content: String,
    special: bool,
    single_word: bool,
    lstrip: bool,
    rstrip: bool,
    normalized: Option<bool>,
}

impl Token {
    /// Reads a special token, which is either its text or an object with its options.
    fn special(value: &Value) -> Option<Self> {
        let token = match value {
            Value::String(text) => Self { content: text.clone(), ..Self::default() },
            _ => Self::deserialize(value.as_object()?).ok()?,
        };
        Some(Self { special: true, ..token })
    }

    fn added(&self) -> AddedToken {
        AddedToken::from(&self.content, self.special)
            .single_word(self.single_word)
            .lstrip(self.lstrip)
            .rstrip(self.rstrip)
            .normalized(self.normalized.unwrap_or(!self.special))
    }
}

/// The parts of `tokenizer.json` that name tokens.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Outline {
    added_tokens: Vec<Token>,
    padding: Value,
}

pub struct AddedTokens {
    /// The tokens that the files give an id. The ids decide only the order in which they are added.
    numbered: BTreeMap<u32, Token>,
    /// The special tokens that have a name, such as `bos_token`.
    named: Vec<(String, Token)>,
    unnamed: Vec<Token>,
}

impl AddedTokens {
    /// `settings` is `tokenizer_config.json`.
    pub fn read(source: &Source, settings: &Value, saved: Outline, class: Class) -> Result<Self> {
        let mut special = settings.as_object().cloned().unwrap_or_default();
        if special.get(EXTRA).is_none_or(is_empty)
            && let Some(older) = special.shift_remove(ADDITIONAL)
        {
            special.insert(EXTRA.to_owned(), older);
        }
        name_extra_tokens(&mut special);
        let numbered = match &settings["added_tokens_decoder"] {
            Value::Null => {
                let mut numbered = read_older_files(source, &mut special)?;
                numbered.extend(saved.added_tokens.into_iter().map(|token| (token.id, token)));
                numbered
            }
            listed => files::from_value(listed).with_context(|| {
                format!("{}: `added_tokens_decoder`", source.label("tokenizer_config.json"))
            })?,
        };
        for &(name, text) in class.default_tokens() {
            special.entry(name).or_insert(text.into());
        }
        // The other classes have a `pad_token` of their own, if only `None`.
        let pad_token = &saved.padding["pad_token"];
        if matches!(class, Class::AsSaved | Class::Llama) && pad_token.is_string() {
            special.entry("pad_token").or_insert(pad_token.clone());
        }
        Ok(Self { numbered, named: named_tokens(&special), unnamed: unnamed_tokens(&special) })
    }

    /// The text of each named token, which a chat template may use as variables.
    pub fn variables(&self) -> Map<String, Value> {
        let variable =
            |(name, token): &(String, Token)| (name.clone(), token.content.clone().into());
        self.named.iter().map(variable).collect()
    }

    pub fn add_to(&self, tokenizer: &mut Tokenizer, class: Class) -> tokenizers::Result<()> {
        let named = || self.named.iter().map(|(_, token)| token);
        let numbered = self.numbered.values().map(|token| {
            let is_named = named().any(|named| named.content == token.content);
            Token { special: token.special || is_named, ..token.clone() }.added()
        });
        tokenizer.add_tokens(numbered)?;

        let listed = tokenizer.get_added_vocabulary().get_vocab();
        let special = || named().chain(&self.unnamed);
        let mut unlisted: Vec<&Token> = Vec::new();
        for token in special().filter(|token| !listed.contains_key(&token.content)) {
            // A token takes the options that it is last added with, and a repeat is not added again.
            if !unlisted.contains(&token) {
                unlisted.push(token);
            }
        }
        tokenizer.add_tokens(unlisted.into_iter().map(Token::added))?;
        // This class drops options such as `lstrip` from all of its special tokens.
        if class == Class::Qwen2 {
            tokenizer.add_tokens(special().map(|token| AddedToken::from(&token.content, true)))?;
        }
        Ok(())
    }
}

fn is_empty(value: &Value) -> bool {
    value.is_null()
        || value.as_array().is_some_and(Vec::is_empty)
        || value.as_object().is_some_and(Map::is_empty)
}

/// The extra tokens may be an object that gives each of them a name.
fn name_extra_tokens(special: &mut Map<String, Value>) {
    if let Some(Value::Object(named)) = special.get(EXTRA).cloned() {
        special.shift_remove(EXTRA);
        special.extend(named);
    }
}

fn named_tokens(special: &Map<String, Value>) -> Vec<(String, Token)> {
    let own = special.keys().map(String::as_str);
    let own = own.filter(|name| name.ends_with("_token") && !USUAL_NAMES.contains(name));
    let token = |name: &str| Some((name.to_owned(), Token::special(special.get(name)?)?));
    USUAL_NAMES.into_iter().chain(own).filter_map(token).collect()
}

fn unnamed_tokens(special: &Map<String, Value>) -> Vec<Token> {
    let list = special.get(EXTRA).or(special.get(ADDITIONAL)).and_then(Value::as_array);
    list.into_iter().flatten().filter_map(Token::special).collect()
}

/// Reads the two files that count only if `tokenizer_config.json` has no `added_tokens_decoder`.
/// The first overrides `special`, and the tokens of the second are returned.
fn read_older_files(
    source: &Source,
    special: &mut Map<String, Value>,
) -> Result<BTreeMap<u32, Token>> {
    let map: Map<String, Value> = source.json_or_default("special_tokens_map.json")?;
    for (name, value) in map {
        match (special.get_mut(&name), value) {
            (Some(Value::Array(all)), Value::Array(more)) if name == EXTRA => all.extend(more),
            (_, value) => drop(special.insert(name, value)),
        }
    }
    name_extra_tokens(special);

    let usual = USUAL_NAMES.iter().filter_map(|name| special.get(*name));
    let extra = special.get(EXTRA).and_then(Value::as_array).into_iter().flatten();
    // transformers has not yet read the objects of `tokenizer_config.json` at this point.
    let known = usual.chain(extra).filter(|token| token.get("__type").is_none());
    let special: Vec<Token> = known.filter_map(Token::special).collect();
    let ids: BTreeMap<String, u32> = source.json_or_default("added_tokens.json")?;
    let token = |(content, id): (String, u32)| {
        let special = special.iter().any(|token| token.content == content);
        (id, Token { content, special, normalized: Some(!special), ..Token::default() })
    };
    Ok(ids.into_iter().map(token).collect())
}
