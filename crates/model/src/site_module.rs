//! The modules that compute one rank's partial at a site: the embedding, a sublayer, a block of
//! experts and the LM head.

use std::ops::Range;

use anyhow::{Context, Result};
use tpgate_base::ids::{Op, Rank, Site, TokenId};
use tpgate_checkpoint::{
    layout::Role,
    plan::{Plan, ShardSpec},
};
use tpgate_kernels::{Kernels, Matrix, Tensor};

use super::{
    Block, Hidden, LayerState, RowParallelLinear, layers::RmsNorm, moe::Moe, weights::SiteWeights,
};

pub struct VocabParallelEmbedding {
    embed_tokens: Matrix,
    vocab: Range<usize>,
}

impl VocabParallelEmbedding {
    pub fn new(weights: &SiteWeights, shard: &ShardSpec) -> Result<Self> {
        Ok(Self { embed_tokens: weights.matrix(Role::Out)?, vocab: shard.vocab.clone() })
    }

    /// Looks up each token. A token in another rank's part of the vocabulary gives a row of zeros.
    pub fn partial(&self, k: &dyn Kernels, tokens: &[TokenId]) -> Result<Tensor> {
        let row = |token: &TokenId| {
            self.vocab.contains(&token.index()).then(|| token.index() - self.vocab.start)
        };
        k.rows(&self.embed_tokens, &tokens.iter().map(row).collect::<Vec<_>>())
    }
}

pub struct ParallelLmHead {
    pub norm: RmsNorm,
    lm_head: Option<Matrix>,
    vocab_start: usize,
    vocab_size: usize,
}

impl ParallelLmHead {
    pub fn new(weights: &SiteWeights, shard: &ShardSpec) -> Result<Self> {
        let (norm, lm_head) = (weights.norm(Role::Norm)?, weights.matrix(Role::Out).ok());
        let (vocab_start, vocab_size) = (shard.vocab.start, weights.config.vocab_size);
        Ok(Self { norm, lm_head, vocab_start, vocab_size })
    }

    /// Returns logits for the whole vocabulary, with zeros outside this shard's range. The sum over
    /// ranks is therefore exact.
    pub fn partial(&self, k: &dyn Kernels, x: &Tensor) -> Result<Tensor> {
        let lm_head = self.lm_head.as_ref().context("the model has no head")?;
        let own = k.logits(&self.norm.apply(k, x)?, lm_head)?;
        k.view(&own, 0..own.rows, -(self.vocab_start as isize), self.vocab_size)
    }
}

/// The module of any one site.
pub enum SiteModule {
    Embed(VocabParallelEmbedding),
    /// The attention, DeltaNet or MLP half of a layer, and its row-parallel projection.
    Sublayer(Block, RowParallelLinear),
    Moe(Moe),
    Head(ParallelLmHead),
}

impl SiteModule {
    pub fn new(weights: &SiteWeights, site: Site, plan: &Plan, rank: Rank) -> Result<Self> {
        let shard = plan.shard(rank);
        Ok(match site.op {
            Op::Moe => Self::Moe(Moe::new(weights, plan, rank)?),
            Op::Embed => Self::Embed(VocabParallelEmbedding::new(weights, shard)?),
            Op::Logits => Self::Head(ParallelLmHead::new(weights, shard)?),
            Op::Attention | Op::Deltanet | Op::Mlp => {
                let block = Block::new(weights, site, shard)?;
                Self::Sublayer(block, RowParallelLinear::new(weights, site)?)
            }
        })
    }

    pub fn partial(
        &self,
        k: &dyn Kernels,
        tokens: &[TokenId],
        x: Hidden,
        state: &mut LayerState,
    ) -> Result<Tensor> {
        match self {
            Self::Embed(embed) => embed.partial(k, tokens),
            Self::Sublayer(block, out) => out.partial(k, &block.forward(k, x, state)?),
            Self::Moe(moe) => moe.partial(k, x.rows, x.positions.range.clone()),
            Self::Head(head) => head.partial(k, x.rows),
        }
    }
}
