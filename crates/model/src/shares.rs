//! Who checks whom, and what each rank ought to own.
//!
//! The ranges are worked out again here, by dealing like cards and counting. A mistake in
//! `plan.rs` must not be repeated by the code that checks it.

use std::ops::Range;

use tpgate_base::ids::{Op, Rank, Site};
use tpgate_checkpoint::{
    Config,
    plan::{Heads, ShardSpec},
};

#[derive(Clone, Debug)]
pub struct CheckAssignment {
    /// The ranks whose partials are compared with the reference.
    pub subjects: Range<usize>,
    /// Whether this rank also checks the all-reduce.
    pub sums: bool,
}

impl CheckAssignment {
    pub fn of(rank: Rank, site: Site, world: usize) -> Option<CheckAssignment> {
        let Some(layer) = site.layer else {
            // The vocabulary is too large to deal to one rank, so each checks its neighbour's part.
            let next = rank.next(world).0;
            return Some(CheckAssignment { subjects: next..next + 1, sums: rank.0 == world - 1 });
        };
        // The drift keeps a pattern of layer types from falling on the same ranks every time.
        let offset = match site.op {
            Op::Mlp => world / 2,
            Op::Embed | Op::Attention | Op::Deltanet | Op::Logits => 0,
        };
        let turn = layer.0 + layer.0 / world + offset;
        match Rank(turn % world) {
            checker if checker == rank => Some(CheckAssignment { subjects: 0..world, sums: true }),
            // No rank vouches for itself alone.
            checker if checker.next(world) == rank => {
                Some(CheckAssignment { subjects: checker.0..checker.0 + 1, sums: false })
            }
            _ => None,
        }
    }
}

/// Dealing `count` cards round the table gives the hands' sizes; hands lie in rank order.
fn dealt(count: usize, ranks: &Range<usize>, world: usize) -> Range<usize> {
    let before = |end: usize| (0..end).map(|rank| (rank..count).step_by(world).len()).sum();
    before(ranks.start)..before(ranks.end)
}

fn heads(count: usize, shared_count: usize, ranks: &Range<usize>, world: usize) -> Heads {
    let own = dealt(count, ranks, world);
    let reads: Vec<usize> = own.clone().map(|head| head * shared_count / count).collect();
    let shared = reads[0]..reads[reads.len() - 1] + 1;
    Heads { own, shared_of: reads.iter().map(|head| head - shared.start).collect(), shared }
}

/// All that a run of ranks owns together.
pub fn share(config: &Config, ranks: Range<usize>, world: usize) -> ShardSpec {
    let (rows, block) = (config.intermediate_size, config.mlp_block());
    let blocks = dealt(rows.div_ceil(block), &ranks, world);
    ShardSpec {
        attention: heads(config.num_attention_heads, config.num_key_value_heads, &ranks, world),
        deltanet: config
            .deltanet
            .map(|d| heads(d.value_heads, d.key_heads, &ranks, world))
            .unwrap_or_default(),
        mlp: blocks.start * block..rows.min(blocks.end * block),
        vocab: dealt(config.vocab_size, &ranks, world),
        adds_bias: ranks.contains(&0),
    }
}

/// A share's columns of the projection that ends a block.
pub fn columns(config: &Config, site: Site, share: &ShardSpec) -> Option<Range<usize>> {
    let widened = |heads: &Heads, dim: usize| Some(heads.own.start * dim..heads.own.end * dim);
    match site.op {
        Op::Attention => widened(&share.attention, config.head_dim),
        Op::Deltanet => widened(&share.deltanet, config.deltanet?.value_dim),
        Op::Mlp => Some(share.mlp.clone()),
        Op::Embed | Op::Logits => None,
    }
}
