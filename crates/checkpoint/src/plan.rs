//! The sharding plan: which heads, MLP rows and vocabulary rows each rank holds.

use std::ops::Range;

use anyhow::{Result, ensure};
use serde::Serialize;
use tpgate_base::ids::Rank;
use tpgate_base::refusal::RefusalKind::Unsupported;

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

/// The part of the model that one rank holds.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ShardSpec {
    pub attention: Heads,
    pub deltanet: Heads,
    pub mlp: Range<usize>,
    pub vocab: Range<usize>,
    /// Whether this rank adds the biases of the row-parallel projections. Only rank 0 does.
    pub adds_bias: bool,
}

pub struct Plan {
    shards: Vec<ShardSpec>,
}

/// Splits `count` items among the ranks and returns this rank's range. The first `count % world`
/// ranks get one item more than the rest.
fn even_split(count: usize, rank: usize, world: usize) -> Range<usize> {
    let start = |rank: usize| rank * (count / world) + rank.min(count % world);
    start(rank)..start(rank + 1)
}

fn heads(own: Range<usize>, group: usize) -> Heads {
    let shared = own.start / group..own.end.div_ceil(group);
    Heads { shared_of: own.clone().map(|head| head / group - shared.start).collect(), own, shared }
}

impl Plan {
    pub fn new(config: &Config, world: usize) -> Result<Self> {
        let limits = [
            (config.num_attention_heads, "query heads (`num_attention_heads`)"),
            (
                config.deltanet.map_or(world, |d| d.value_heads),
                "value heads (`linear_num_value_heads`)",
            ),
            (config.intermediate_size, "MLP rows (`intermediate_size`)"),
            (config.vocab_size, "tokens (`vocab_size`)"),
        ];
        for (count, what) in limits {
            ensure!(
                world <= count,
                Unsupported.because(format!(
                    "{world} ranks are more than the model's {count} {what}; use at most {count}"
                ))
            );
        }
        let (queries, block) = (config.num_attention_heads, config.mlp_block());
        let shard = |rank| {
            let blocks = even_split(config.intermediate_size.div_ceil(block), rank, world);
            ShardSpec {
                attention: heads(
                    even_split(queries, rank, world),
                    queries / config.num_key_value_heads,
                ),
                deltanet: config.deltanet.map_or_else(Heads::default, |delta| {
                    heads(
                        even_split(delta.value_heads, rank, world),
                        delta.value_heads / delta.key_heads,
                    )
                }),
                mlp: blocks.start * block..config.intermediate_size.min(blocks.end * block),
                vocab: even_split(config.vocab_size, rank, world),
                adds_bias: rank == 0,
            }
        };
        Ok(Self { shards: (0..world).map(shard).collect() })
    }

    pub fn shard(&self, rank: Rank) -> &ShardSpec {
        &self.shards[rank.0]
    }
}

impl ShardSpec {
    /// This rank's slice of a tensor, or `None` if it holds none of the tensor.
    pub fn slice(&self, config: &Config, spec: &TensorSpec) -> Option<TensorSlice> {
        let cols = self.ranges_along(config, spec.cols).pop()?;
        Some(TensorSlice { rows: self.ranges_along(config, spec.rows), cols })
            .filter(|slice| slice.row_count() > 0)
    }

    fn ranges_along(&self, config: &Config, axis: Axis) -> Vec<Range<usize>> {
        let head_range = |heads: &Range<usize>, per_head: usize, offset: usize| {
            offset + heads.start * per_head..offset + heads.end * per_head
        };
        let single = match (axis, config.deltanet) {
            (Axis::Replicated(size), _) => 0..size,
            (Axis::RankZeroOnly(size), _) if self.adds_bias => 0..size,
            (Axis::Vocab, _) => self.vocab.clone(),
            (Axis::Mlp, _) => self.mlp.clone(),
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
            (Axis::RankZeroOnly(_) | Axis::DeltaQkv, _) => 0..0,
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
            let Ok(Plan { shards }) = Plan::new(&config, world) else {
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
    }
}
