//! Computes which heads, MLP rows, experts and tokens of the vocabulary each rank should own.
//!
//! `tpgate_checkpoint::plan` computes the same ranges with a formula. They are found here by
//! counting instead, so that the code that checks the plan cannot repeat a mistake in it.

use std::ops::Range;

use tpgate_base::ids::{Expert, Op, Site};
use tpgate_checkpoint::{
    Config,
    plan::{ExpertShard, Heads, Parallelism, ShardSpec},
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
pub fn shard_of(config: &Config, ranks: Range<usize>, parallelism: Parallelism) -> ShardSpec {
    let Parallelism { world, expert_parallel } = parallelism;
    let rows_of = |width: usize| {
        let block = config.row_block(width);
        let blocks = owned_range(width.div_ceil(block), &ranks, world);
        width.min(blocks.start * block)..width.min(blocks.end * block)
    };
    let expert_rows = |width: usize| if expert_parallel { 0..width } else { rows_of(width) };
    ShardSpec {
        attention: heads(config.num_attention_heads, config.num_key_value_heads, &ranks, world),
        deltanet: config
            .deltanet
            .map(|d| heads(d.value_heads, d.key_heads, &ranks, world))
            .unwrap_or_default(),
        mlp: rows_of(config.intermediate_size),
        moe: config.moe.as_ref().map_or_else(ExpertShard::default, |moe| ExpertShard {
            experts: if expert_parallel {
                owned_range(moe.experts, &ranks, world)
            } else {
                0..moe.experts
            },
            rows: expert_rows(moe.width),
            shared_rows: expert_rows(moe.shared_width),
        }),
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
        Op::Embed | Op::Moe | Op::Logits => None,
    }
}

/// Whether a rank, whose shard this is, runs an expert for the token at `position`.
pub fn runs(
    shard: &ExpertShard,
    rank: usize,
    parallelism: Parallelism,
    position: usize,
    expert: Expert,
) -> bool {
    let is_owner = !parallelism.expert_parallel || parallelism.token_owner(position).0 == rank;
    !shard.rows_of(expert).is_empty() && (is_owner || expert != Expert::Shared)
}

/// The number of input columns of the projection that ends a block.
pub fn closing_width(config: &Config, site: Site) -> Option<usize> {
    Some(columns(config, site, &shard_of(config, 0..1, Parallelism::UNSHARDED))?.len())
}

/// The different ranges among the ranks', in order, if together they are exactly `0..total`.
pub fn tiling(ranges: &[Range<usize>], total: usize) -> Option<Vec<Range<usize>>> {
    let mut distinct: Vec<_> = ranges.iter().filter(|range| !range.is_empty()).cloned().collect();
    distinct.sort_by_key(|range| (range.start, range.end));
    distinct.dedup();
    let end = distinct.iter().try_fold(0, |end, range| (range.start == end).then_some(range.end));
    (end == Some(total)).then_some(distinct)
}
