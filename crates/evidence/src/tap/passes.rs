//! Divides a request's segments into its computations from position 0 on, and finds the tokens in
//! them that are not the request's.

use std::collections::HashMap;

use tpgate_base::{digest::Digest, ids::TokenId};

use super::{
    Adapter,
    requests::{OtherPrefix, Pass, Request, WrongToken},
};

/// It stands for a row that is not in the recording.
pub const UNRECORDED: usize = usize::MAX;

/// For each row, its token and a digest of its sequence up to and including that token.
pub type RowTable = HashMap<usize, (TokenId, Digest)>;

/// The digest before a sequence's first token. Its rows depend on its adapter too.
pub fn first_digest(adapter: &Option<Adapter>) -> Digest {
    adapter.as_ref().and_then(|it| it.digest).unwrap_or_default()
}

pub fn extend_digest(before: Digest, token: TokenId) -> Digest {
    before.then(token.0.into())
}

/// The recorded part of a segment.
pub struct Fed<'a> {
    pub start: usize,
    pub tokens: &'a [TokenId],
    pub first_row: usize,
    /// After a cache hit, the rows of the positions before `start`. All or none are [`UNRECORDED`].
    pub cached: Vec<usize>,
    pub loaded: bool,
    pub has_gaps: bool,
    pub other_prefixes: Vec<OtherPrefix>,
}

impl Fed<'_> {
    pub fn end(&self) -> usize {
        self.start + self.tokens.len()
    }
}

impl Request {
    pub(super) fn divide_into_passes(&mut self, segments: &[Fed], table: &RowTable) {
        let (tokens, mut pass) = (self.tokens(), Pass::default());
        let mut wrong = Vec::new();
        for &Fed {
            start,
            tokens: fed,
            first_row,
            ref cached,
            loaded,
            has_gaps,
            ref other_prefixes,
        } in segments
        {
            let is_hit = !cached.is_empty();
            // Rows that this segment replaces were rejected drafts, or else are being recomputed.
            let replaced = if is_hit { 0 } else { start };
            let accepted = pass.tokens[replaced..].iter().zip(tokens.iter().skip(replaced));
            let accepted = accepted.take_while(|(fed, token)| fed == token).count();
            // Without the prompt, the tap only guessed that they were drafts, so all are judged.
            let end = if self.prompt_is_stated { replaced + accepted } else { pass.rows.len() };
            self.rejected += pass.rows.len() - end;
            if end > replaced.max(pass.first_own) {
                let (rows, tokens) = (pass.rows[..end].to_vec(), pass.tokens[..end].to_vec());
                self.passes.push(Pass {
                    rows,
                    tokens,
                    other_prefixes: pass.other_prefixes.clone(),
                    ..pass
                });
                pass.first_own = start;
            }
            pass.rows.truncate(replaced);
            pass.tokens.truncate(replaced);
            pass.first_own = if is_hit { start } else { pass.first_own.min(start) };
            pass.after_cache_hit = is_hit || loaded || (pass.after_cache_hit && start > 0);
            pass.loaded_end =
                if loaded { start + fed.len() } else { pass.loaded_end.min(replaced) };

            if is_hit || start == 0 {
                pass.other_prefixes.clone_from(other_prefixes);
            }
            // The reference attends to such rows, and cannot judge them.
            if has_gaps {
                pass.first_own = start + fed.len();
            }

            let mut digest = first_digest(&self.adapter);
            for (position, &row) in cached.iter().enumerate() {
                let (own, recorded) = (tokens.get(position).copied(), table.get(&row));
                let token = recorded.map(|it| it.0).or(own).unwrap_or_default();
                let expected = own.unwrap_or(token);
                digest = extend_digest(digest, expected);
                let others = other_prefixes.iter().filter_map(|it| table.get(it.1.get(position)?));
                if others.chain(recorded).any(|it| it.1 != digest) && wrong.is_empty() {
                    wrong.push(WrongToken { position, expected, fed: None });
                }
                pass.rows.push(row);
                pass.tokens.push(token);
            }
            wrong.extend(first_wrong(start, fed, &self.prompt));
            pass.rows.extend(first_row..first_row + fed.len());
            pass.tokens.extend(fed);
        }
        if let Some(last) = segments.last() {
            // The last segment's later tokens may be drafts that were rejected.
            wrong.extend(first_wrong(0, &pass.tokens[..=last.start], &tokens));
            self.passes.extend((pass.first_own < pass.rows.len()).then_some(pass));
        }
        self.wrong_token = wrong.first().copied();
    }
}

fn first_wrong(start: usize, fed: &[TokenId], expected: &[TokenId]) -> Option<WrongToken> {
    let mut pairs = (start..).zip(fed.iter().zip(expected.get(start..)?));
    let (position, (&fed, &expected)) = pairs.find(|(_, (fed, expected))| fed != expected)?;
    Some(WrongToken { position, expected, fed: Some(fed) })
}
