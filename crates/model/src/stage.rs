//! One share's work at one site, which ends in its partial result.

use std::ops::Range;

use anyhow::{Context, Result};
use tpgate_base::ids::{Op, Site, TokenId};
use tpgate_checkpoint::layout::Role;
use tpgate_checkpoint::plan::ShardSpec;
use tpgate_kernels::{Kernels, Matrix, Tensor};

use super::{
    Block, LayerState, Positions, RowParallel,
    loaded::{Norm, Parts},
};

pub struct Embed {
    embed_tokens: Matrix,
    vocab: Range<usize>,
}

impl Embed {
    pub fn new(parts: &Parts, share: &ShardSpec) -> Result<Self> {
        Ok(Self { embed_tokens: parts.matrix(Role::Out)?, vocab: share.vocab.clone() })
    }

    /// Zeros for the tokens of other shares.
    pub fn partial(&self, k: &dyn Kernels, tokens: &[TokenId]) -> Result<Tensor> {
        let row = |token: &TokenId| {
            self.vocab.contains(&token.index()).then(|| token.index() - self.vocab.start)
        };
        k.rows(&self.embed_tokens, &tokens.iter().map(row).collect::<Vec<_>>())
    }
}

/// Half a layer.
pub struct Sublayer {
    block: Block,
    out: RowParallel,
}

impl Sublayer {
    pub fn new(parts: &Parts, site: Site, share: &ShardSpec) -> Result<Self> {
        Ok(Self { block: Block::new(parts, site, share)?, out: RowParallel::new(parts, site)? })
    }

    pub fn partial(
        &self,
        k: &dyn Kernels,
        x: &Tensor,
        span: &Positions,
        state: &mut LayerState,
    ) -> Result<Tensor> {
        self.out.partial(k, &self.block.forward(k, x, span, state)?)
    }
}

pub struct Head {
    pub norm: Norm,
    lm_head: Option<Matrix>,
    first: usize,
    vocab_size: usize,
}

impl Head {
    pub fn new(parts: &Parts, share: &ShardSpec) -> Result<Self> {
        let (norm, lm_head) = (parts.norm(Role::Norm)?, parts.matrix(Role::Out).ok());
        Ok(Self { norm, lm_head, first: share.vocab.start, vocab_size: parts.config.vocab_size })
    }

    /// Zeros outside this share's range, so that the sum over ranks is exact.
    pub fn partial(&self, k: &dyn Kernels, x: &Tensor) -> Result<Tensor> {
        let own = k.logits(
            &self.norm.apply(k, x)?,
            self.lm_head.as_ref().context("the model has no head")?,
        )?;
        k.view(&own, 0..own.rows, -(self.first as isize), self.vocab_size)
    }
}

/// Any one site, for running it outside a whole model.
pub enum Stage {
    Embed(Embed),
    Sublayer(Sublayer),
    Head(Head),
}

impl Stage {
    pub fn new(parts: &Parts, site: Site, share: &ShardSpec) -> Result<Self> {
        Ok(match site.op {
            Op::Embed => Self::Embed(Embed::new(parts, share)?),
            Op::Logits => Self::Head(Head::new(parts, share)?),
            Op::Attention | Op::Deltanet | Op::Mlp => {
                Self::Sublayer(Sublayer::new(parts, site, share)?)
            }
        })
    }

    pub fn partial(
        &self,
        k: &dyn Kernels,
        tokens: &[TokenId],
        x: &Tensor,
        span: &Positions,
        state: &mut LayerState,
    ) -> Result<Tensor> {
        match self {
            Self::Embed(embed) => embed.partial(k, tokens),
            Self::Sublayer(sublayer) => sublayer.partial(k, x, span, state),
            Self::Head(head) => head.partial(k, x),
        }
    }
}
