//! Decides which rank checks which ranks' partials at each site.

use std::ops::Range;

use tpgate_base::ids::{Op, Rank, Site};

/// What one rank checks at one site.
#[derive(Clone, Debug)]
pub struct CheckAssignment {
    /// The ranks whose partials are compared with the reference.
    pub checked_ranks: Range<usize>,
    /// Whether this rank also checks the all-reduce.
    pub checks_all_reduce: bool,
}

impl CheckAssignment {
    /// Returns what `rank` checks at `site`, or `None` if it checks nothing there.
    pub fn of(rank: Rank, site: Site, world: usize) -> Option<CheckAssignment> {
        let Some(layer) = site.layer else {
            // The embedding and the LM head are too large for one rank to check, so each rank
            // checks the next rank's shard.
            let next = rank.next(world).0;
            return Some(CheckAssignment {
                checked_ranks: next..next + 1,
                checks_all_reduce: rank.0 == world - 1,
            });
        };
        // The checker rotates from layer to layer. Adding `layer / world` shifts the rotation on
        // each round, so that a repeating pattern of layer types does not always fall on the same
        // ranks.
        let offset = match site.op {
            Op::Mlp | Op::Moe => world / 2,
            Op::Embed | Op::Attention | Op::Deltanet | Op::Logits => 0,
        };
        let rotation = layer.0 + layer.0 / world + offset;
        match Rank(rotation % world) {
            checker if checker == rank => {
                Some(CheckAssignment { checked_ranks: 0..world, checks_all_reduce: true })
            }
            // The next rank is a second checker, so that no rank is checked only by itself.
            checker if checker.next(world) == rank => Some(CheckAssignment {
                checked_ranks: checker.0..checker.0 + 1,
                checks_all_reduce: false,
            }),
            _ => None,
        }
    }
}
