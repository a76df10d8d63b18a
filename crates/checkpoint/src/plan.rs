//! Who owns which heads and rows.

use std::ops::Range;

use anyhow::{Result, ensure};
use serde::Serialize;
use tpgate_base::ids::Rank;

use crate::{
    Config,
    layout::{Axis, TensorSlice, TensorSpec},
};

/// A run of heads, and the shared heads that they read: KV heads for attention's queries, key
/// heads for DeltaNet's values. Neighbouring ranks may both hold a shared head.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Heads {
    pub own: Range<usize>,
    pub shared: Range<usize>,
    /// For each own head, its shared head, counted from `shared.start`.
    pub shared_of: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ShardSpec {
    pub attention: Heads,
    pub deltanet: Heads,
    pub mlp: Range<usize>,
    pub vocab: Range<usize>,
    /// Whether this share adds the biases of summed results.
    pub adds_bias: bool,
}

pub struct Plan {
    shares: Vec<ShardSpec>,
}

/// The first `count % world` ranks take one more than the rest.
fn part(count: usize, rank: usize, world: usize) -> Range<usize> {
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
                "{world} ranks are more than the model's {count} {what}; use at most {count}"
            );
        }
        let (queries, block) = (config.num_attention_heads, config.mlp_block());
        let share = |rank| {
            let blocks = part(config.intermediate_size.div_ceil(block), rank, world);
            ShardSpec {
                attention: heads(part(queries, rank, world), queries / config.num_key_value_heads),
                deltanet: config.deltanet.map_or_else(Heads::default, |delta| {
                    heads(part(delta.value_heads, rank, world), delta.value_heads / delta.key_heads)
                }),
                mlp: blocks.start * block..config.intermediate_size.min(blocks.end * block),
                vocab: part(config.vocab_size, rank, world),
                adds_bias: rank == 0,
            }
        };
        Ok(Self { shares: (0..world).map(share).collect() })
    }

    pub fn share(&self, rank: Rank) -> &ShardSpec {
        &self.shares[rank.0]
    }
}

impl ShardSpec {
    /// This share's part of a tensor, if it has any.
    pub fn cut(&self, config: &Config, spec: &TensorSpec) -> Option<TensorSlice> {
        let cols = self.along(config, spec.cols).pop()?;
        Some(TensorSlice { rows: self.along(config, spec.rows), cols })
            .filter(|cut| cut.row_count() > 0)
    }

    fn along(&self, config: &Config, axis: Axis) -> Vec<Range<usize>> {
        let span = |heads: &Range<usize>, each: usize, offset: usize| {
            offset + heads.start * each..offset + heads.end * each
        };
        let single = match (axis, config.deltanet) {
            (Axis::Whole(size), _) => 0..size,
            (Axis::Once(size), _) if self.adds_bias => 0..size,
            (Axis::Vocab, _) => self.vocab.clone(),
            (Axis::Mlp, _) => self.mlp.clone(),
            (Axis::Query(each), _) => span(&self.attention.own, each, 0),
            (Axis::Kv, _) => span(&self.attention.shared, config.head_dim, 0),
            (Axis::DeltaValue(each), _) => span(&self.deltanet.own, each, 0),
            // Three cuts, by head. One slab would mix queries, keys and values.
            (Axis::DeltaQkv, Some(delta)) => {
                let keys = delta.key_heads * delta.key_dim;
                return vec![
                    span(&self.deltanet.shared, delta.key_dim, 0),
                    span(&self.deltanet.shared, delta.key_dim, keys),
                    span(&self.deltanet.own, delta.value_dim, 2 * keys),
                ];
            }
            (Axis::Once(_) | Axis::DeltaQkv, _) => 0..0,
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
            let Ok(Plan { shares }) = Plan::new(&config, world) else {
                prop_assert!(world > kv * group);
                return Ok(());
            };
            let owned = |pick: fn(&ShardSpec) -> &Range<usize>, count| {
                shares.iter().all(|share| !pick(share).is_empty())
                    && shares.iter().flat_map(|share| pick(share).clone()).eq(0..count)
            };
            prop_assert!(owned(|s| &s.attention.own, kv * group));
            prop_assert!(owned(|s| &s.mlp, mlp) && owned(|s| &s.vocab, vocab));
            prop_assert_eq!(shares.iter().filter(|share| share.adds_bias).count(), 1);
            for Heads { own, shared, shared_of } in shares.iter().map(|share| &share.attention) {
                for (head, local) in own.clone().zip(shared_of) {
                    prop_assert_eq!(shared.clone().nth(*local), Some(head / group));
                }
            }
        }
    }
}
