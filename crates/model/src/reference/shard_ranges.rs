//! Computes which heads, MLP rows and tokens of the vocabulary each rank should own.
//!
//! `tpgate_checkpoint::plan` computes the same ranges with a formula. They are found here by
//! counting instead, so that the code that checks the plan cannot repeat a mistake in it.

use std::ops::Range;

use tpgate_base::ids::{Op, Site};
use tpgate_checkpoint::{
    Config,
    plan::{Heads, ShardSpec},
};

/// Returns the items that `ranks` own, out of `count`. A rank's number of items is counted by
/// assigning them round-robin, and the ranks' ranges are contiguous and in rank order.
fn owned_range(count: usize, ranks: &Range<usize>, world: usize) -> Range<usize> {
    let before = |end: usize| (0..end).map(|rank| (rank..count).step_by(world).len()).sum();
    before(ranks.start)..before(ranks.end)
}

fn heads(count: usize, shared_count: usize, ranks: &Range<usize>, world: usize) -> Heads {
    let own = owned_range(count, ranks, world);
    let shared_heads: Vec<usize> = own.clone().map(|head| head * shared_count / count).collect();
    let shared = shared_heads[0]..shared_heads[shared_heads.len() - 1] + 1;
    Heads { own, shared_of: shared_heads.iter().map(|head| head - shared.start).collect(), shared }
}

/// Returns the joined shards of a range of ranks.
pub fn shard_of(config: &Config, ranks: Range<usize>, world: usize) -> ShardSpec {
    let (rows, block) = (config.intermediate_size, config.mlp_block());
    let blocks = owned_range(rows.div_ceil(block), &ranks, world);
    ShardSpec {
        attention: heads(config.num_attention_heads, config.num_key_value_heads, &ranks, world),
        deltanet: config
            .deltanet
            .map(|d| heads(d.value_heads, d.key_heads, &ranks, world))
            .unwrap_or_default(),
        mlp: blocks.start * block..rows.min(blocks.end * block),
        vocab: owned_range(config.vocab_size, &ranks, world),
        adds_bias: ranks.contains(&0),
    }
}

/// Returns a shard's input columns of the site's row-parallel projection, if the site has one.
pub fn columns(config: &Config, site: Site, shard: &ShardSpec) -> Option<Range<usize>> {
    let head_columns = |heads: &Heads, dim: usize| Some(heads.own.start * dim..heads.own.end * dim);
    match site.op {
        Op::Attention => head_columns(&shard.attention, config.head_dim),
        Op::Deltanet => head_columns(&shard.deltanet, config.deltanet?.value_dim),
        Op::Mlp => Some(shard.mlp.clone()),
        Op::Embed | Op::Logits => None,
    }
}
