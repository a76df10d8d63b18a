//! What the checker measures and stores, for any kind of run. A measurement holds no bound and no
//! verdict. [`crate::bounds`] has the bounds that the judge holds it to.

use serde::{Deserialize, Serialize};
use tpgate_base::ids::{Rank, Site};

use crate::{Real, cause::Cause};

/// The steps of a site, in the order in which they run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Embedding,
    /// What a pipeline stage received, against what the one before it sent.
    HandOver,
    /// The addition of the previous site's result to the residual.
    Addition,
    ResidualCopies,
    Norm,
    InputCopies,
    /// Rows of the KV cache that changed after they were written.
    Reread,
    /// A rank's part of the KV cache, as it was written.
    Keys,
    Values,
    /// The same, against another rank that holds the same heads.
    CacheCopies,
    /// The last hidden states, after the final norm.
    Hidden,
    /// Attention or DeltaNet, up to its closing projection.
    Heads,
    /// A closing projection or the LM head, from the input that it really had.
    Projection,
    /// A whole site, from its input to its partial.
    Partial,
    /// The same, where the partial must have the reference's bits.
    PartialBits,
    /// A whole block whose partials were not seen, so that only their sum can be judged.
    UnseenPartials,
    /// A partial, as the next KV cache or the last hidden states show it.
    Downstream,
    /// The same, over the latest tokens of several requests.
    Pooled,
    /// The residual is wrong there, and no one partial explains it.
    Unplaced,
    Sum,
    ResultCopies,
    /// The logits of the whole vocabulary, after the ranks have gathered them.
    Gather,
    /// The logprobs that a server gave, which are all that was seen of it.
    Logprobs,
    /// The same, where the reference and the yardstick are those of transformers.
    OutsideLogprobs,
}

/// Prefill and decode run on different kernels, so each is measured by itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    #[default]
    Prefill,
    Decode,
    /// The rest of a prefill whose first tokens came from the prefix cache.
    AfterCacheHit,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Statistic {
    /// A row's distance from the expected one, relative to that one's norm.
    Error,
    /// The slope of a row's regression on the expected one, less 1. It is 0.02 if the row is 2% too
    /// large.
    Factor,
    /// The size of a cause, as it was fitted to a phase's tokens.
    Cause,
    /// How far a chosen expert's logit is below that of one that was passed over, relative to the
    /// largest.
    Routing,
}

/// A statistic of one token, or its mean over several consecutive ones.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    pub statistic: Statistic,
    pub phase: Phase,
    /// The first of the tokens and the last.
    pub position: usize,
    pub last: usize,
    /// How many independent samples they amount to.
    pub count: f32,
    pub value: Real,
    /// What rounding can make of one token's value. For an error or a factor, it does not depend on
    /// the engine's result, so a fault cannot widen it.
    pub noise: Real,
}

impl Reading {
    pub fn of_token(statistic: Statistic, position: usize, value: f32, noise: f32) -> Self {
        let (phase, value, noise) = (Phase::default(), Real(value), Real(noise));
        Self { statistic, phase, position, last: position, count: 1.0, value, noise }
    }

    pub fn tokens(&self) -> usize {
        self.last.saturating_sub(self.position).saturating_add(1)
    }

    /// Whether it is a factor over several tokens, which can show beneath the rounding of each.
    pub fn is_steady_factor(&self) -> bool {
        self.statistic == Statistic::Factor && self.tokens() > 1
    }
}

/// How one rank's rows differ from the reference's, at one stage of one site.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Measurement {
    pub site: Site,
    pub stage: Stage,
    pub rank: Rank,
    /// How many tokens were compared.
    pub rows: usize,
    /// The few that come nearest to their bounds, in the order of how well each would place a
    /// fault.
    pub readings: Vec<Reading>,
    /// These two are sought only where a reading is beyond its bound.
    pub cause: Option<Cause>,
    pub expert: Option<usize>,
    /// The smallest factor on all these rows that would have shown, if that is known.
    pub smallest_fault: Option<f32>,
}

impl Measurement {
    /// One in which no difference has been found yet.
    pub fn new(site: Site, stage: Stage, rank: Rank, rows: usize) -> Self {
        let (readings, cause, expert, smallest_fault) = Default::default();
        Self { site, stage, rank, rows, readings, cause, expert, smallest_fault }
    }
}
