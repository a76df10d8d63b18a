//! The types that identify ranks, layers, tokens and sites.

use std::fmt;

use clap::ValueEnum;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The largest world size that any command or stored run may have.
pub const MAX_RANKS: usize = 1 << 16;
/// The longest sequence, in tokens, that a config or a trace may describe.
pub const MAX_POSITIONS: usize = 1 << 24;

macro_rules! index {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize, JsonSchema)]
        #[serde(transparent)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

index!(
    /// One process of the job, counted from 0.
    Rank(usize)
);
index!(
    /// One decoder layer, counted from 0.
    Layer(usize)
);
index!(
    /// A token's index in the vocabulary.
    TokenId(u32)
);

impl Rank {
    pub fn all(world: usize) -> impl Iterator<Item = Rank> + Clone {
        (0..world).map(Rank)
    }

    pub fn next(self, world: usize) -> Rank {
        Rank((self.0 + 1) % world)
    }
}

impl TokenId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// One of a layer's experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Expert {
    /// One that the router chooses for some tokens, counted from 0.
    Routed(usize),
    /// The one that every token goes to, in a model that has it.
    Shared,
}

impl Expert {
    pub fn index(self) -> Option<usize> {
        if let Self::Routed(index) = self { Some(index) } else { None }
    }
}

impl fmt::Display for Expert {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Routed(index) => write!(f, "expert {index}"),
            Self::Shared => f.write_str("the shared expert"),
        }
    }
}

/// The operations that end in an all-reduce, in the order they run.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
    ValueEnum,
    strum::Display,
)]
#[strum(serialize_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum Op {
    Embed,
    Attention,
    Deltanet,
    Mlp,
    Moe,
    Logits,
}

impl Op {
    /// The operations inside a decoder layer.
    pub fn in_layers() -> impl Iterator<Item = Op> {
        Op::value_variants().iter().copied().filter(|op| match op {
            Op::Attention | Op::Deltanet | Op::Mlp | Op::Moe => true,
            Op::Embed | Op::Logits => false,
        })
    }
}

/// A place in the model where the ranks' partial results are summed by an all-reduce. Sites sort in
/// the order of the forward pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Site {
    pub layer: Option<Layer>,
    pub op: Op,
}

impl Site {
    pub const EMBED: Site = Site { layer: None, op: Op::Embed };
    pub const LOGITS: Site = Site { layer: None, op: Op::Logits };

    pub fn at(layer: usize, op: Op) -> Site {
        Site { layer: Some(Layer(layer)), op }
    }

    /// Whether this site's result depends on earlier tokens.
    pub fn has_history(self) -> bool {
        match self.op {
            Op::Attention | Op::Deltanet => true,
            Op::Embed | Op::Mlp | Op::Moe | Op::Logits => false,
        }
    }

    /// The path of this site's module in the checkpoint, given a prefix such as `model.`. Families
    /// differ in what they call a block of experts, so here it is always `moe`.
    pub fn module(self, prefix: &str) -> String {
        let layer = self.layer.unwrap_or_default();
        match self.op {
            Op::Embed => format!("{prefix}embed_tokens"),
            Op::Attention => format!("{prefix}layers.{layer}.self_attn"),
            Op::Deltanet => format!("{prefix}layers.{layer}.linear_attn"),
            Op::Mlp => format!("{prefix}layers.{layer}.mlp"),
            Op::Moe => format!("{prefix}layers.{layer}.moe"),
            Op::Logits => "lm_head".to_owned(),
        }
    }
}

impl Ord for Site {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        let key = |site: &Site| (site.op == Op::Logits, site.layer, site.op);
        key(self).cmp(&key(other))
    }
}

impl PartialOrd for Site {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.layer {
            Some(layer) => write!(f, "layer {layer} {}", self.op),
            None => self.op.fmt(f),
        }
    }
}
