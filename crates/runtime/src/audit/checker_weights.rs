//! Reads the weights of the sites that a rank checks, once, and keeps as many as memory allows.
//!
//! The same read serves the digests of the files, the digests of the checked ranks' shards, and the
//! reference. With each rank's own shard, a job then reads a checkpoint little more than twice.

use std::{collections::BTreeMap, ops::Range};

use anyhow::Result;
use tpgate_base::{
    ids::{Op, Rank, Site},
    progress,
};
use tpgate_checkpoint::layout::{TensorSlice, TensorSpec};
use tpgate_model::{CheckAssignment, Reference, ResidentSite, SiteReference};

use super::weights::{ShardDigests, digest_slice};
use crate::comm::Peers;

/// The form in which the reference's weights are kept.
#[derive(Clone, Copy, PartialEq)]
pub enum Keep {
    Nothing,
    /// Packed for the CPU's kernels.
    Loaded,
    /// As they were read, in host memory. They are loaded again for each window.
    OnHost,
}

/// What a rank has kept for the reference.
#[derive(Default)]
pub struct CheckerWeights {
    /// By the site and the first of the checked ranks.
    resident: BTreeMap<(Site, usize), ResidentSite>,
    /// The bytes that a window may buffer, if memory allows more than usual and weights have to be read
    /// again for each one. It is the same on all ranks.
    pub window_budget: usize,
}

/// The slices that a rank reads for one site.
fn slices(
    reference: &Reference,
    site: Site,
    assignment: &CheckAssignment,
) -> Vec<(TensorSpec, TensorSlice)> {
    let config = &reference.checkpoint.config;
    let only = reference.shard(Rank(assignment.checked_ranks[0].start));
    let slice = |spec: TensorSpec| {
        let reads_all = assignment.checks_all_reduce && site.layer.is_some();
        let slice = if reads_all { spec.whole() } else { only.slice(config, &spec)? };
        Some((spec, slice))
    };
    reference.checkpoint.layout.at(config, site).into_iter().filter_map(slice).collect()
}

impl CheckerWeights {
    /// Every rank must call this together. If `digests` is given, it receives the digests of each
    /// checked rank's shard at this rank's sites.
    pub fn read(
        peers: &Peers,
        reference: &Reference,
        used_sites: &[Site],
        keep: Keep,
        mut digests: Option<&mut BTreeMap<Rank, ShardDigests>>,
    ) -> Result<Self> {
        let (checkpoint, precision) = (reference.checkpoint, reference.weights.1);
        let (config, tensors) = (&checkpoint.config, &checkpoint.tensors);
        let assignments = CheckAssignment::all(peers.rank, &config.sites(true), peers.world);
        let shards = Vec::from_iter(Rank::all(peers.world).map(|rank| reference.shard(rank)));
        // The reference reads only the embedding's rows that tokens select.
        let is_wanted = |site: &Site| {
            keep != Keep::Nothing && site.op != Op::Embed && used_sites.contains(site)
        };
        let bytes = |slices: &[(TensorSpec, TensorSlice)]| -> usize {
            let elements = slices.iter().map(|(_, slice)| slice.row_count() * slice.cols.len());
            elements.sum::<usize>() * precision.bytes()
        };
        let sites = Vec::from_iter(
            assignments.iter().map(|(&site, it)| (site, it, slices(reference, site, it))),
        );
        let wanted = sites.iter().filter(|(site, ..)| is_wanted(site));
        let needed: usize = wanted.map(|(.., slices)| bytes(slices)).sum();
        let mut spare = crate::memory::spare(peers)?;
        let all = peers.all_gather("spare memory", &(spare, needed))?;
        let mut kept = Self::default();
        if all.iter().any(|(spare, needed)| spare < needed) {
            kept.window_budget = all.iter().map(|(spare, _)| spare / 2).min().unwrap_or(0);
            spare -= kept.window_budget;
        }

        // The head comes first, so that an embedding that is tied to it is read only once.
        let (head, others): (Vec<_>, Vec<_>) = sites.iter().partition(|it| it.0 == Site::LOGITS);
        for (site, assignment, slices) in head.into_iter().chain(others) {
            let is_kept = is_wanted(site) && bytes(slices) <= spare;
            for (spec, slice) in slices {
                let owners = Rank::all(peers.world).filter(|&owner| {
                    let is_done = |all: &BTreeMap<_, ShardDigests>| {
                        all.get(&owner).is_some_and(|it| it.contains_key(&spec.name))
                    };
                    assignment.checks(owner)
                        && (owner != peers.rank || peers.world == 1)
                        && digests.as_deref().is_some_and(|all| !is_done(all))
                });
                let owners = Vec::from_iter(owners);
                let is_shared = site.layer.is_some() && assignment.checks_all_reduce;
                if is_kept || (is_shared && !owners.is_empty()) {
                    tensors.hold(spec, slice.clone(), precision)?;
                }
                for owner in owners {
                    if let (Some(all), Some(slice)) =
                        (&mut digests, shards[owner.0].slice(config, spec))
                    {
                        let digest = digest_slice(reference, spec, &slice)?;
                        all.entry(owner).or_default().insert(spec.name.clone(), digest);
                    }
                }
                if !is_kept && site.layer.is_some() {
                    tensors.release(spec);
                }
                progress::tick();
            }
            if is_kept {
                spare -= bytes(slices);
            }
            if is_kept && keep == Keep::Loaded {
                for ranks in &assignment.checked_ranks {
                    let resident = reference.load_resident(*site, ranks)?;
                    kept.resident.insert((*site, ranks.start), resident);
                }
                slices.iter().for_each(|(spec, _)| tensors.release(spec));
            }
        }
        Ok(kept)
    }

    pub fn without_weights(&self) -> Self {
        Self { window_budget: self.window_budget, ..Self::default() }
    }

    /// The reference for some ranks at one of this rank's sites.
    pub fn site<'a>(
        &self,
        reference: &'a Reference,
        site: Site,
        ranks: Range<usize>,
    ) -> Result<SiteReference<'a>> {
        match self.resident.get(&(site, ranks.start)) {
            Some(resident) => Ok(reference.with_resident(site, ranks, resident.clone())),
            None => reference.load(site, ranks),
        }
    }
}
