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
use tpgate_checker::{
    ranks::CheckAssignment,
    reference::{LoadedSite, Loading, Reference, SiteReference},
};
use tpgate_checkpoint::{
    layout::{TensorSlice, TensorSpec},
    plan::ShardSpec,
};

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
    resident: BTreeMap<(Site, usize), LoadedSite>,
    /// The bytes that a window may buffer, if memory allows more than usual and weights have to be read
    /// again for each one. It is the same on all ranks.
    pub window_budget: usize,
    /// Whether every rank has all its sites' weights loaded.
    pub all_loaded: bool,
}

/// The digests of each checked rank's shard, at the sites where this rank checks it.
pub type CheckedDigests = BTreeMap<Rank, ShardDigests>;

/// What a rank reads for one of the sites that it checks.
struct SiteRead<'a> {
    site: Site,
    assignment: &'a CheckAssignment,
    /// Whether the slices are whole tensors, in place of one rank's shard.
    is_whole: bool,
    slices: Vec<(TensorSpec, TensorSlice)>,
    /// Whether the reference would use the slices again.
    is_wanted: bool,
    bytes: usize,
}

struct CheckerReader<'a> {
    peers: &'a Peers<'a>,
    reference: &'a Reference<'a>,
    shards: Vec<ShardSpec>,
    /// It is `None` if the `weights` check is skipped.
    digests: Option<CheckedDigests>,
    kept: CheckerWeights,
}

/// Reads the weights of this rank's assignments. Every rank must call this together.
pub fn read(
    peers: &Peers,
    reference: &Reference,
    assignments: &BTreeMap<Site, CheckAssignment>,
    used_sites: &[Site],
    keep: Keep,
    with_digests: bool,
) -> Result<(CheckerWeights, Option<CheckedDigests>)> {
    let shards = Rank::all(peers.world).map(|rank| reference.shard(rank)).collect();
    let (digests, kept) = (with_digests.then(BTreeMap::new), CheckerWeights::default());
    let mut reader = CheckerReader { peers, reference, shards, digests, kept };
    let is_used = |site| keep != Keep::Nothing && used_sites.contains(&site);
    let plan = |(&site, assignment)| reader.plan(site, assignment, is_used(site));
    let mut sites = Vec::from_iter(assignments.iter().map(plan));
    // The head comes first, so that an embedding that is tied to it is read only once.
    sites.sort_by_key(|it| it.site != Site::LOGITS);
    let needed = sites.iter().filter(|it| it.is_wanted).map(|it| it.bytes).sum();
    let mut spare = reader.divide_memory(needed, keep)?;

    let mut read_all = || {
        sites.iter().try_for_each(|site| {
            let is_kept = site.is_wanted && site.bytes <= spare;
            spare -= if is_kept { site.bytes } else { 0 };
            reader.read_site(site, if is_kept { keep } else { Keep::Nothing })
        })
    };
    if with_digests { reference.checkpoint.tensors.digesting(read_all) } else { read_all() }?;
    Ok((reader.kept, reader.digests))
}

impl CheckerReader<'_> {
    fn plan<'s>(&self, site: Site, assignment: &'s CheckAssignment, is_used: bool) -> SiteRead<'s> {
        let (checkpoint, precision) = (self.reference.checkpoint, self.reference.weights().1);
        let is_whole = assignment.checks_all_reduce && site.layer.is_some();
        let only = &self.shards[assignment.checked_ranks[0].start];
        let slice = |spec: TensorSpec| {
            let slice =
                if is_whole { spec.whole() } else { only.slice(&checkpoint.config, &spec)? };
            Some((spec, slice))
        };
        let slices = Vec::from_iter(self.reference.specs(site).into_iter().filter_map(slice));
        let elements: usize = slices.iter().map(|(_, it)| it.row_count() * it.cols.len()).sum();
        let bytes = elements * precision.bytes();
        // The reference reads only the embedding's rows that tokens select.
        let is_wanted = is_used && site.op != Op::Embed;
        SiteRead { site, assignment, is_whole, slices, is_wanted, bytes }
    }

    /// Returns the bytes that this rank may keep. If any rank cannot keep all that it needs, half of the
    /// spare memory goes to larger windows.
    fn divide_memory(&mut self, needed: usize, keep: Keep) -> Result<usize> {
        let spare = crate::memory::spare(self.peers)?;
        let all = self.peers.all_gather("spare memory", &(spare, needed, keep == Keep::Loaded))?;
        if all.iter().any(|(spare, needed, _)| spare < needed) {
            self.kept.window_budget = all.iter().map(|(spare, ..)| spare / 2).min().unwrap_or(0);
        } else {
            self.kept.all_loaded = all.iter().all(|&(.., is_loaded)| is_loaded);
        }
        Ok(spare - self.kept.window_budget)
    }

    fn read_site(&mut self, read: &SiteRead, keep: Keep) -> Result<()> {
        let (reference, is_kept) = (self.reference, keep != Keep::Nothing);
        let (config, tensors) = (&reference.checkpoint.config, &reference.checkpoint.tensors);
        for (spec, slice) in &read.slices {
            let owners = self.owners_to_digest(read.assignment, spec);
            if is_kept || (read.is_whole && !owners.is_empty()) {
                tensors.hold(spec, slice.clone(), reference.weights().1)?;
            }
            for owner in owners {
                let slice = self.shards[owner.0].slice(config, spec);
                if let Some((all, slice)) = self.digests.as_mut().zip(slice) {
                    let digest = digest_slice(reference, spec, &slice)?;
                    all.entry(owner).or_default().insert(spec.name.clone(), digest);
                }
            }
            if !is_kept && read.is_whole {
                tensors.release(spec);
            }
            progress::tick();
        }
        if keep == Keep::Loaded {
            for ranks in &read.assignment.checked_ranks {
                let resident = reference.load(read.site, ranks.clone(), Loading::Resident)?.loaded;
                self.kept.resident.insert((read.site, ranks.start), resident);
            }
            read.slices.iter().for_each(|(spec, _)| tensors.release(spec));
        }
        Ok(())
    }

    /// The checked ranks whose slice of a tensor this rank has yet to digest.
    fn owners_to_digest(&self, assignment: &CheckAssignment, spec: &TensorSpec) -> Vec<Rank> {
        let (Some(digests), peers) = (&self.digests, self.peers) else { return Vec::new() };
        let is_due = |&owner: &Rank| {
            assignment.checks(owner)
                && (owner != peers.rank || peers.world == 1)
                && !digests.get(&owner).is_some_and(|it| it.contains_key(&spec.name))
        };
        Rank::all(peers.world).filter(is_due).collect()
    }
}

impl CheckerWeights {
    pub fn without_weights(&self) -> Self {
        Self { resident: BTreeMap::new(), ..*self }
    }

    /// The reference for some ranks at one of this rank's sites.
    pub fn site<'a>(
        &self,
        reference: &'a Reference,
        site: Site,
        ranks: Range<usize>,
    ) -> Result<SiteReference<'a>> {
        match self.resident.get(&(site, ranks.start)) {
            Some(loaded) => Ok(SiteReference { reference, site, ranks, loaded: loaded.clone() }),
            None => reference.load(site, ranks, Loading::Lazy),
        }
    }
}
