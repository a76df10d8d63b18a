//! Decides which rank checks which ranks' partials at each site.

use std::{collections::BTreeMap, ops::Range};

use tpgate_base::ids::{Op, Rank, Site};

/// At this many sites of each operation, the reference is computed with no sharding at all. A
/// mistake in how heads or rows are sharded is the same at every layer, so these are enough to show
/// it.
const UNSHARDED_SITES: usize = 2;

/// What one rank checks at one site.
#[derive(Clone, Debug)]
pub struct CheckAssignment {
    /// The ranks whose partials are compared with the reference. Those of one range are computed
    /// together, with their shards joined.
    pub checked_ranks: Vec<Range<usize>>,
    /// Whether this rank also checks the all-reduce.
    pub checks_all_reduce: bool,
}

impl CheckAssignment {
    /// Returns what `rank` checks, for each of a model's sites at which it checks anything.
    pub fn all(rank: Rank, sites: &[Site], world: usize) -> BTreeMap<Site, CheckAssignment> {
        let of_site = |(index, &site): (usize, &Site)| {
            let earlier = sites[..index].iter().filter(|other| other.op == site.op);
            let is_unsharded = earlier.take(UNSHARDED_SITES).count() < UNSHARDED_SITES;
            Some((site, Self::of(rank, site, world, is_unsharded || world == 1)?))
        };
        sites.iter().enumerate().filter_map(of_site).collect()
    }

    /// The rank that checks the all-reduce at a site. In a layer, it also checks all the other
    /// ranks.
    pub fn main_checker(site: Site, world: usize) -> Rank {
        let Some(layer) = site.layer else { return Rank(world - 1) };
        // The checker rotates from layer to layer. Adding `layer / world` shifts the rotation on
        // each round, so that a repeating pattern of layer types does not always fall on the same
        // ranks.
        let offset = match site.op {
            Op::Mlp | Op::Moe => world / 2,
            Op::Embed | Op::Attention | Op::Deltanet | Op::Logits => 0,
        };
        Rank((layer.0 + layer.0 / world + offset) % world)
    }

    fn of(rank: Rank, site: Site, world: usize, is_unsharded: bool) -> Option<CheckAssignment> {
        let (main, only) = (Self::main_checker(site, world), |it: Rank| [it.0..it.0 + 1, 0..0]);
        let ranges = match site.layer {
            // The embedding and the LM head are too large for one rank to check, so each rank
            // checks the next rank's shard.
            None => only(rank.next(world)),
            Some(_) if rank == main && is_unsharded => [0..world, 0..0],
            Some(_) if rank == main => [0..main.0, main.0 + 1..world],
            // No rank vouches for itself, so the next rank checks the main checker.
            Some(_) if rank == main.next(world) => only(main),
            Some(_) => return None,
        };
        let checked_ranks = ranges.into_iter().filter(|ranks| !ranks.is_empty()).collect();
        Some(CheckAssignment { checked_ranks, checks_all_reduce: rank == main })
    }

    pub fn checks(&self, rank: Rank) -> bool {
        self.checked_ranks.iter().any(|ranks| ranks.contains(&rank.0))
    }
}

#[cfg(test)]
mod tests {
    use tpgate_base::ids::Layer;

    use super::*;

    #[test]
    fn each_partial_has_one_checker_on_another_rank() {
        let layers = (0..9).flat_map(|layer| {
            [Op::Attention, Op::Mlp].map(|op| Site { layer: Some(Layer(layer)), op })
        });
        let sites = Vec::from_iter([Site::EMBED].into_iter().chain(layers).chain([Site::LOGITS]));
        for world in 2..10 {
            let all =
                Vec::from_iter(Rank::all(world).map(|it| CheckAssignment::all(it, &sites, world)));
            let mut checked_by_itself = 0;
            for (site, subject) in
                sites.iter().flat_map(|it| Rank::all(world).map(move |r| (it, r)))
            {
                let checks =
                    |rank: &Rank| all[rank.0].get(site).is_some_and(|it| it.checks(subject));
                assert_eq!(Rank::all(world).filter(checks).filter(|it| *it != subject).count(), 1);
                checked_by_itself += usize::from(checks(&subject));
            }
            assert_eq!(checked_by_itself, 2 * UNSHARDED_SITES);
        }
    }
}
