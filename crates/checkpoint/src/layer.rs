//! What one layer of a decoder consists of. Each family's file gives a list of these, from which
//! the tensors, the shard plan, the forward pass and the reference all follow.

use tpgate_base::ids::Op;

/// Two blocks, each of which has a norm before it and is added to the residual.
#[derive(Clone, Copy, Debug)]
pub struct Layer {
    pub mixer: Mixer,
    pub feed_forward: FeedForward,
}

/// The block in which tokens see each other.
#[derive(Clone, Copy, Debug)]
pub enum Mixer {
    /// If it is latent attention, its sizes are in [`crate::Config::latent`].
    Attention(Attention),
    /// A gated DeltaNet, whose sizes are in [`crate::Config::deltanet`].
    DeltaNet,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Attention {
    pub qkv_bias: bool,
    pub output_bias: bool,
    /// Whether each head's query and key are normalised before rope.
    pub qk_norm: bool,
    /// Whether `q_proj` also gives a gate for each head's output.
    pub gated: bool,
    /// Whether each head has a learned score that takes a share of its softmax.
    pub sinks: bool,
    /// How many of the latest tokens it sees, if that is not all of them.
    pub window: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FeedForward {
    Mlp {
        bias: bool,
    },
    /// A block of experts, whose sizes and router are in [`crate::Config::moe`].
    Experts,
}

impl Layer {
    /// Attention, and an MLP without biases.
    pub fn dense(attention: Attention) -> Self {
        Self { mixer: Mixer::Attention(attention), feed_forward: FeedForward::Mlp { bias: false } }
    }

    pub fn ops(&self) -> [Op; 2] {
        let first = if self.attention().is_some() { Op::Attention } else { Op::Deltanet };
        [first, if self.feed_forward == FeedForward::Experts { Op::Moe } else { Op::Mlp }]
    }

    pub fn attention(&self) -> Option<Attention> {
        if let Mixer::Attention(attention) = self.mixer { Some(attention) } else { None }
    }

    pub fn has_mlp_bias(&self) -> bool {
        self.feed_forward == FeedForward::Mlp { bias: true }
    }
}
