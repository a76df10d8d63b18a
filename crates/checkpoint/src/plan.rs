//! The sharding plan: which heads, MLP rows, experts and vocabulary rows each rank holds.

use std::ops::Range;

use anyhow::{Result, ensure};
use serde::Serialize;
use tpgate_base::{
    ids::{Expert, Rank},
    refusal::RefusalKind::Unsupported,
};

use crate::{
    Config,
    layout::{Axis, TensorSlice, TensorSpec},
};

/// The heads that one rank holds. `own` are its query heads in attention, or its value heads in
/// DeltaNet. `shared` are the heads that those read: KV heads in attention, or key heads in
/// DeltaNet. A shared head is replicated when the heads that read it are on different ranks.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Heads {
    pub own: Range<usize>,
    pub shared: Range<usize>,
    /// For each head in `own`, the index of the shared head that it reads, counted from
    /// `shared.start`.
    pub shared_of: Vec<usize>,
}

/// How a model is divided.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Parallelism {
    pub world: usize,
    /// Whether whole experts are dealt out to the ranks. Otherwise each expert's rows are split.
    pub expert_parallel: bool,
}

impl Parallelism {
    pub const UNSHARDED: Self = Self { world: 1, expert_parallel: false };

    /// Under expert parallelism, the rank that sends a token to its experts and sums their outputs.
    /// It also runs the shared expert for that token.
    pub fn token_owner(self, position: usize) -> Rank {
        Rank(position % self.world)
    }
}

/// The part of each layer's experts that one rank holds.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct ExpertShard {
    pub experts: Range<usize>,
    /// Its intermediate rows of each of those experts.
    pub rows: Range<usize>,
    /// Its intermediate rows of the shared expert.
    pub shared_rows: Range<usize>,
}

impl ExpertShard {
    pub fn rows_of(&self, expert: Expert) -> Range<usize> {
        match expert {
            Expert::Routed(index) if self.experts.contains(&index) => self.rows.clone(),
            Expert::Routed(_) => 0..0,
            Expert::Shared => self.shared_rows.clone(),
        }
    }
}

/// The part of the model that one rank holds.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ShardSpec {
    pub attention: Heads,
    pub deltanet: Heads,
    pub mlp: Range<usize>,
    pub moe: ExpertShard,
    pub vocab: Range<usize>,
    /// Whether this rank adds the biases of the row-parallel projections. Only rank 0 does.
    pub adds_bias: bool,
}

#[derive(Clone)]
pub struct Plan {
    pub parallelism: Parallelism,
    shards: Vec<ShardSpec>,
}

/// Splits `count` items among the ranks and returns this rank's range. The first `count % world`
/// ranks get one item more than the rest.
fn even_split(count: usize, rank: usize, world: usize) -> Range<usize> {
    let start = |rank: usize| rank * (count / world) + rank.min(count % world);
    start(rank)..start(rank + 1)
}

/// A rank's part of `count` heads, which read `shared_count` heads in equal groups.
fn heads(count: usize, shared_count: usize, rank: usize, world: usize) -> Heads {
    let (own, group) = (even_split(count, rank, world), count / shared_count);
    let shared = own.start / group..own.end.div_ceil(group);
    Heads { shared_of: own.clone().map(|head| head / group - shared.start).collect(), own, shared }
}

impl Plan {
    pub fn new(config: &Config, parallelism: Parallelism) -> Result<Self> {
        let Parallelism { world, expert_parallel } = parallelism;
        let moe = config.moe.as_ref();
        let of_experts = moe.map(|moe| match expert_parallel {
            true => (moe.experts, "experts, and --expert-parallel gives each rank whole ones"),
            false => (moe.width, "rows in an expert"),
        });
        let value_heads = config.deltanet.map_or(world, |delta| delta.value_heads);
        let limits = [
            (config.num_attention_heads, "query heads (`num_attention_heads`)"),
            (value_heads, "value heads (`linear_num_value_heads`)"),
            (config.intermediate_size, "MLP rows (`intermediate_size`)"),
            (config.vocab_size, "tokens (`vocab_size`)"),
        ];
        // A count of 0 is that of a part that the model does not have.
        for (count, what) in of_experts.into_iter().chain(limits).filter(|(count, _)| *count > 0) {
            ensure!(
                world <= count,
                Unsupported.because(format!(
                    "{world} ranks are more than the model's {count} {what}; use at most {count}"
                ))
            );
        }
        let queries = config.num_attention_heads;
        let shard = |rank| {
            let own_rows = |width: usize| {
                let block = config.row_block(width);
                let blocks = even_split(width.div_ceil(block), rank, world);
                width.min(blocks.start * block)..width.min(blocks.end * block)
            };
            ShardSpec {
                attention: heads(queries, config.num_key_value_heads, rank, world),
                deltanet: config.deltanet.map_or_else(Heads::default, |delta| {
                    heads(delta.value_heads, delta.key_heads, rank, world)
                }),
                mlp: own_rows(config.intermediate_size),
                moe: moe.map_or_else(ExpertShard::default, |moe| match expert_parallel {
                    true => ExpertShard {
                        experts: even_split(moe.experts, rank, world),
                        rows: 0..moe.width,
                        shared_rows: 0..moe.shared_width,
                    },
                    false => ExpertShard {
                        experts: 0..moe.experts,
                        rows: own_rows(moe.width),
                        shared_rows: own_rows(moe.shared_width),
                    },
                }),
                vocab: even_split(config.vocab_size, rank, world),
                adds_bias: rank == 0,
            }
        };
        Ok(Self { parallelism, shards: (0..world).map(shard).collect() })
    }

    pub fn shard(&self, rank: Rank) -> &ShardSpec {
        &self.shards[rank.0]
    }

    /// Under expert parallelism, the rank that runs an expert for the token at `position`.
    pub fn rank_of(&self, expert: Expert, position: usize) -> Rank {
        match expert {
            Expert::Routed(index) => {
                Rank(self.shards.partition_point(|it| it.moe.experts.end <= index))
            }
            Expert::Shared => self.parallelism.token_owner(position),
        }
    }
}

impl ShardSpec {
    /// This rank's slice of a tensor, or `None` if it holds none of the tensor.
    pub fn slice(&self, config: &Config, spec: &TensorSpec) -> Option<TensorSlice> {
        let cols = self.ranges_along(config, spec.cols).pop()?;
        Some(TensorSlice { rows: self.ranges_along(config, spec.rows), cols })
            .filter(|slice| slice.row_count() > 0 && !slice.cols.is_empty())
    }

    fn ranges_along(&self, config: &Config, axis: Axis) -> Vec<Range<usize>> {
        let head_range = |heads: &Range<usize>, per_head: usize, offset: usize| {
            offset + heads.start * per_head..offset + heads.end * per_head
        };
        let single = match (axis, config.deltanet) {
            (Axis::Replicated(size), _) => 0..size,
            (Axis::RankZeroOnly(size), _) if self.adds_bias => 0..size,
            (Axis::ExpertOutput(expert), _) if self.moe.rows_of(expert).contains(&0) => {
                0..config.hidden_size
            }
            (Axis::Vocab, _) => self.vocab.clone(),
            (Axis::Mlp, _) => self.mlp.clone(),
            (Axis::Expert(expert), _) => self.moe.rows_of(expert),
            (Axis::Query(per_head), _) => head_range(&self.attention.own, per_head, 0),
            (Axis::Kv, _) => head_range(&self.attention.shared, config.head_dim, 0),
            (Axis::DeltaValue(per_head), _) => head_range(&self.deltanet.own, per_head, 0),
            // The queries, keys and values are each sliced by head. One contiguous slice of the
            // fused tensor would not give a rank the matching heads of all three.
            (Axis::DeltaQkv, Some(delta)) => {
                let keys = delta.key_heads * delta.key_dim;
                return vec![
                    head_range(&self.deltanet.shared, delta.key_dim, 0),
                    head_range(&self.deltanet.shared, delta.key_dim, keys),
                    head_range(&self.deltanet.own, delta.value_dim, 2 * keys),
                ];
            }
            (Axis::RankZeroOnly(_) | Axis::ExpertOutput(_) | Axis::DeltaQkv, _) => 0..0,
        };
        vec![single]
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(tpgate_testing::seeded())]
        #[test]
        fn every_head_and_row_is_owned_exactly_once(
            (kv, group, mlp, vocab) in (1..9usize, 1..8usize, 64..900usize, 64..999usize),
            world in 1..64usize,
        ) {
            let config = Config::parse(&serde_json::json!({
                "model_type": "qwen3", "hidden_size": 8, "num_hidden_layers": 1, "vocab_size": vocab,
                "num_attention_heads": kv * group, "num_key_value_heads": kv, "intermediate_size": mlp,
            })).unwrap();
            let Ok(Plan { shards, .. }) = Plan::new(&config, Parallelism { world, expert_parallel: false }) else {
                prop_assert!(world > kv * group);
                return Ok(());
            };
            let owned = |pick: fn(&ShardSpec) -> &Range<usize>, count| {
                shards.iter().all(|shard| !pick(shard).is_empty())
                    && shards.iter().flat_map(|shard| pick(shard).clone()).eq(0..count)
            };
            prop_assert!(owned(|s| &s.attention.own, kv * group));
            prop_assert!(owned(|s| &s.mlp, mlp) && owned(|s| &s.vocab, vocab));
            prop_assert_eq!(shards.iter().filter(|shard| shard.adds_bias).count(), 1);
            for Heads { own, shared, shared_of } in shards.iter().map(|shard| &shard.attention) {
                for (head, local) in own.clone().zip(shared_of) {
                    prop_assert_eq!(shared.clone().nth(*local), Some(head / group));
                }
            }
        }

        #[test]
        fn every_row_of_every_expert_is_owned_exactly_once(
            (experts, width) in (1..20usize, 1..300usize),
            world in 1..17usize,
            expert_parallel: bool,
        ) {
            let config = Config::parse(&serde_json::json!({
                "model_type": "qwen3_moe", "hidden_size": 32, "num_hidden_layers": 1, "vocab_size": 99,
                "num_attention_heads": 16, "num_experts": experts, "num_experts_per_tok": 1,
                "moe_intermediate_size": width,
            })).unwrap();
            let Ok(plan) = Plan::new(&config, Parallelism { world, expert_parallel }) else {
                let most = if expert_parallel { experts } else { width };
                prop_assert!(world > most);
                return Ok(());
            };
            prop_assert!(plan.shards.iter().all(|it| !it.moe.experts.is_empty() && !it.moe.rows.is_empty()));
            for expert in (0..experts).map(Expert::Routed) {
                prop_assert!(plan.shards.iter().flat_map(|it| it.moe.rows_of(expert)).eq(0..width));
                let owner = plan.shard(plan.rank_of(expert, 0));
                prop_assert!(!expert_parallel || owner.moe.rows_of(expert) == (0..width));
            }
        }
    }
}
