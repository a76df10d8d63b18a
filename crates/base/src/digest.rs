//! 64-bit XXH3 digests. They detect accidental changes, but not deliberate tampering.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::ids::TokenId;

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    schemars::JsonSchema,
)]
#[serde(try_from = "String", into = "String")]
#[schemars(with = "String")]
pub struct Digest(pub u64);

impl Digest {
    pub fn of<T: bytemuck::Pod>(items: &[T]) -> Self {
        Self(xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(items)))
    }

    /// Like [`Self::of`], for bytes that are never in memory all at once.
    pub fn of_reader(mut reader: impl std::io::Read) -> std::io::Result<Self> {
        let mut hasher = xxhash_rust::xxh3::Xxh3Default::new();
        std::io::copy(&mut reader, &mut hasher).map(|_| Self(hasher.digest()))
    }

    pub fn of_tokens(tokens: &[TokenId]) -> Self {
        Self::of(&tokens.iter().map(|token| token.0).collect::<Vec<_>>())
    }

    /// Extends a chain of digests: the result is the digest of this one followed by `next`.
    pub fn then(self, next: u64) -> Self {
        Self::of(&[self.0, next])
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> String {
        digest.to_string()
    }
}

impl TryFrom<String> for Digest {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        u64::from_str_radix(&text, 16).map(Self).map_err(|_| format!("{text:?} is not a digest"))
    }
}
