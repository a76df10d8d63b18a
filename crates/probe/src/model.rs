//! The checkpoint's tokenizer and template, and the way from a token's text back to its id.

use std::{collections::HashMap, sync::OnceLock};

use anyhow::{Context, Result};
use tpgate_base::ids::TokenId;
use tpgate_checkpoint::{Checkpoint, Source, Tokenizer};
use tpgate_manifest::Case;
use tpgate_runtime::tokenize::Tokenizing;

/// No token that is looked for in a text has more bytes than this.
const LONGEST_PIECE: usize = 64;

/// What the traffic needs of a checkpoint.
pub struct Described<'a> {
    pub source: &'a Source,
    pub vocab_size: usize,
    /// The most tokens that the reference can compute.
    pub context: usize,
    pub eos: Vec<TokenId>,
    /// Any text that changes if the config does.
    pub config: String,
}

impl<'a> Described<'a> {
    pub fn of(checkpoint: &'a Checkpoint) -> Result<Self> {
        let Checkpoint { source, config, eos, .. } = checkpoint;
        Ok(Self {
            source,
            vocab_size: config.vocab_size,
            context: config
                .context_length()
                .min(config.context_limit.map_or(usize::MAX, |it| it.0)),
            eos: eos.clone(),
            config: format!("{:?}", config.fields()?),
        })
    }
}

pub struct Model<'a> {
    pub(crate) checkpoint: Described<'a>,
    pub(crate) tokenizer: Tokenizer,
    /// The text of each id.
    pub(crate) pieces: Vec<String>,
    /// Only an answer that has no ids and no logprobs needs these.
    unprinted: OnceLock<Vec<TokenId>>,
    /// The id of each text, or `None` if several have it.
    ids: HashMap<String, Option<TokenId>>,
}

impl<'a> Model<'a> {
    pub fn new(checkpoint: Described<'a>) -> Result<Self> {
        let tokenizer = Tokenizer::open(checkpoint.source)?;
        // Some tokenizers drop a space at the start of a text, so each token follows another.
        let first = tokenizer.encode("a", false)?;
        let before = tokenizer.decode(&first, false)?;
        let piece = |id: usize| {
            let both = tokenizer.decode(&[&first[..], &[TokenId(id as u32)]].concat(), false)?;
            Ok(both.strip_prefix(&before).unwrap_or_default().to_owned())
        };
        let pieces = (0..checkpoint.vocab_size).map(piece).collect::<Result<Vec<_>>>()?;
        let mut ids = HashMap::new();
        for (id, piece) in pieces.iter().enumerate() {
            let is_whole = !piece.is_empty() && !piece.contains(char::REPLACEMENT_CHARACTER);
            let own = is_whole.then_some(TokenId(id as u32));
            ids.entry(piece.clone()).and_modify(|it| *it = None).or_insert(own);
        }
        Ok(Self { checkpoint, tokenizer, pieces, unprinted: OnceLock::new(), ids })
    }

    /// The tokens that a server leaves out of its text, apart from those that end an answer.
    pub(crate) fn unprinted(&self) -> &[TokenId] {
        self.unprinted.get_or_init(|| {
            let first = self.tokenizer.encode("a", false).unwrap_or_default();
            let printed =
                |ids: &[TokenId]| self.tokenizer.decode(&[&first, ids].concat(), true).ok();
            let (before, all) = (printed(&[]), (0..self.pieces.len() as u32).map(TokenId));
            all.filter(|id| !self.checkpoint.eos.contains(id) && printed(&[*id]) == before)
                .collect()
        })
    }

    pub fn note(&self) -> Option<String> {
        self.tokenizer.note.clone()
    }

    pub(crate) fn id_of(&self, piece: &str) -> Option<TokenId> {
        *self.ids.get(piece)?
    }

    /// The tokens whose text the given one begins with.
    pub(crate) fn starts_of(&self, text: &str) -> impl Iterator<Item = TokenId> {
        (1..=text.len().min(LONGEST_PIECE)).filter_map(|end| self.id_of(text.get(..end)?))
    }

    /// The ids that a server should make of a case's prompt.
    pub(crate) fn prompt(&self, case: &Case) -> Result<Vec<TokenId>> {
        let Described { source, vocab_size, .. } = self.checkpoint;
        let tokenizing =
            Tokenizing { tokenizer: &self.tokenizer, source, now: tpgate_checkpoint::now() };
        let ids = tokenizing.prompt(case, self.context())?.filter(|it| it.len() <= self.context());
        let ids = ids.with_context(|| {
            format!("the prompt has more than the model's {} tokens; shorten it", self.context())
        })?;
        let beyond = ids.iter().find(|it| it.index() >= vocab_size);
        anyhow::ensure!(
            beyond.is_none(),
            "the prompt has an id beyond `vocab_size`, which is {vocab_size}"
        );
        Ok(ids)
    }

    pub(crate) fn context(&self) -> usize {
        self.checkpoint.context
    }
}
