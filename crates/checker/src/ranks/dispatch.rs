//! Compares the ranks' routing with each other's and, under expert parallelism, follows each token
//! to its experts and back.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use tpgate_base::ids::{Expert, Rank, Site};
use tpgate_evidence::{
    Peaks,
    experts::{Dispatch, Routing, RoutingSplit, TransferFault, WrongTransfer},
};
use tpgate_numerics::{Summary, routing::Route};

use super::summaries::{SiteSummaries, Terms};
use crate::reference::{Reference, shard_ranges};

/// One token's row, as it went to or came from another rank.
#[derive(Clone, Serialize, Deserialize)]
pub struct Transfer {
    pub peer: Rank,
    pub route: Route,
    pub digest: u64,
}

/// One rank's record of a block of experts. Only `routes` is filled without expert parallelism.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ExpertSummaries {
    /// The route of each token.
    pub routes: Vec<Route>,
    /// The digest of each token's row after the norm.
    pub inputs: Vec<u64>,
    pub arrived: Vec<Transfer>,
    pub returned: Vec<Transfer>,
    pub collected: Vec<Transfer>,
    /// What the rank put into the all-reduce, which here is not its partial.
    pub summands: Vec<Summary>,
}

pub fn routing(site: Site, start: usize, experts: usize, ranks: &[&SiteSummaries]) -> Routing {
    let rows = ranks.iter().map(|rank| rank.experts.routes.len()).min().unwrap_or(0);
    let route = |rank: &&SiteSummaries, row: usize| {
        let (route, input) = (&rank.experts.routes[row], rank.experts.inputs.get(row));
        (route.chosen(), route.digest().then(input.copied().unwrap_or(0)))
    };
    let split = (0..rows).find_map(|row| {
        let routes: Vec<_> = ranks.iter().map(|rank| route(rank, row)).collect();
        let differ = routes.iter().any(|it| *it != routes[0]);
        differ.then_some(RoutingSplit { position: start + row, routes })
    });
    let reached: BTreeSet<usize> =
        ranks.iter().take(1).flat_map(|it| &it.experts.routes).flat_map(Route::chosen).collect();
    let unreached = (0..experts).filter(|it| !reached.contains(it)).collect();
    Routing { site, rows, unreached, split }
}

/// Transfers by their token's position, their sender and their receiver.
type Transfers<'a> = BTreeMap<(usize, Rank, Rank), Vec<&'a Transfer>>;

fn index<'a>(
    ranks: &[&'a SiteSummaries],
    are_sent: bool,
    list: fn(&ExpertSummaries) -> &[Transfer],
) -> Transfers<'a> {
    let mut all = Transfers::new();
    for (rank, summaries) in Rank::all(ranks.len()).zip(ranks) {
        for transfer in list(&summaries.experts) {
            let (sender, receiver) =
                if are_sent { (rank, transfer.peer) } else { (transfer.peer, rank) };
            all.entry((transfer.route.position, sender, receiver)).or_default().push(transfer);
        }
    }
    all
}

/// What is wrong with the copies of a token that one rank got, given the `route` that it should
/// have got and the digest of the token's row.
fn arrival_fault(got: &[&Transfer], route: &Route, digest: Option<u64>) -> Option<TransferFault> {
    let got_experts = || got.iter().flat_map(|transfer| &transfer.route.experts);
    let is_expected = |(expert, weight): &&(Expert, f32)| {
        route.experts.iter().any(|it| it.0 == *expert && it.1.to_bits() == weight.to_bits())
    };
    let misdirected =
        got_experts().find(|it| !is_expected(it)).map(|it| TransferFault::Misdirected(it.0));
    let miscounted = route.experts.iter().find_map(|&(expert, _)| {
        let count = got_experts().filter(|it| it.0 == expert).count();
        (count != 1).then_some(TransferFault::Count(expert, count))
    });
    let changed = got.iter().any(|transfer| Some(transfer.digest) != digest);
    misdirected.or(miscounted).or(changed.then_some(TransferFault::Dispatched))
}

/// Holds what each rank received against what each token's owner should have sent, and what the
/// owner summed against what the experts computed. `exact` is whether the run is in exact mode.
pub fn dispatch(
    reference: &Reference,
    site: Site,
    start: usize,
    ranks: &[&SiteSummaries],
    exact: bool,
) -> Dispatch {
    let (parallelism, world) = (reference.parallelism, ranks.len());
    let lengths = ranks.iter().map(|it| it.experts.summands.len().min(it.experts.routes.len()));
    let rows = lengths.min().unwrap_or(0);
    let arrived = index(ranks, false, |it| &it.arrived);
    let mut pairs: BTreeSet<_> = arrived.keys().copied().collect();
    let shards: Vec<_> = Rank::all(world).map(|rank| reference.shard(rank).moe).collect();
    for position in start..start + rows {
        let owner = parallelism.token_owner(position);
        pairs.extend(Rank::all(world).map(|rank| (position, owner, rank)));
    }
    let outward = pairs.into_iter().filter_map(|key @ (position, sender, receiver)| {
        let (own, row) = (&ranks[sender.0].experts, position.wrapping_sub(start));
        let route = own.routes.get(row).filter(|_| parallelism.token_owner(position) == sender);
        let runs = |expert| {
            shard_ranges::runs(&shards[receiver.0], receiver.0, parallelism, position, expert)
        };
        let (route, got) = (route.map(|it| it.only(runs)).unwrap_or_default(), arrived.get(&key));
        let fault =
            arrival_fault(got.map_or(&[], Vec::as_slice), &route, own.inputs.get(row).copied())?;
        Some(WrongTransfer { position, sender, receiver, fault })
    });

    let (returned, collected) =
        (index(ranks, true, |it| &it.returned), index(ranks, false, |it| &it.collected));
    let digests = |all: &Transfers, key| {
        Vec::from_iter(all.get(key).into_iter().flatten().map(|it| it.digest))
    };
    let keys: BTreeSet<_> = returned.keys().chain(collected.keys()).collect();
    let back = keys.into_iter().filter(|key| digests(&returned, *key) != digests(&collected, *key));
    let fault = TransferFault::Returned;
    let back = back.map(|&(position, sender, receiver)| WrongTransfer {
        position,
        sender,
        receiver,
        fault,
    });

    let mut wrong = Vec::new();
    for leg in [Vec::from_iter(outward), Vec::from_iter(back)] {
        let end = leg.first().map_or(0, |first| first.position + world);
        wrong.extend(leg.into_iter().take_while(|it| it.position < end));
    }
    let totals: Vec<Terms> =
        (0..rows).map(|row| Terms::of(ranks.iter().map(|it| &it.partials[row]), exact)).collect();
    let combined = |rank: Rank| {
        let error = |(row, total): (usize, &Terms)| {
            let summand = &ranks[rank.0].experts.summands[row];
            match parallelism.token_owner(start + row) == rank {
                true => total.error(summand, 0.0),
                false => Terms::of([], exact).error(summand, 0.0),
            }
        };
        Peaks::of(start, totals.iter().enumerate().map(error).collect())
    };
    Dispatch { site, wrong, combined: Rank::all(world).map(combined).collect() }
}
