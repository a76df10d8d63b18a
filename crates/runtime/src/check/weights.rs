//! Gathers the evidence for the `weights` check: digests of the checkpoint on each rank's disk, and
//! of each rank's shard as it was loaded.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use tpgate_base::{digest::Digest, host, ids::Rank};
use tpgate_checker::{ranks::CheckAssignment, reference::Reference};
use tpgate_checkpoint::{
    Checkpoint,
    layout::{TensorSlice, TensorSpec},
};
use tpgate_evidence::{DisputedRow, Real, WeightsRecord};
use tpgate_kernels::{Kernels, cpu::Path};
use tpgate_model::{LoadedWeights, WeightSource};
use tpgate_numerics::precision::Precision;

use crate::comm::Peers;

pub type ShardDigests = BTreeMap<String, Digest>;

pub struct WeightChecker<'a> {
    pub peers: &'a Peers<'a>,
    pub kernels: &'a dyn Kernels,
    pub reference: &'a Reference<'a>,
    pub loaded: &'a LoadedWeights,
}

/// Ranks that have opened the very same files on one host each digest a part of them, and give each
/// other the results.
fn share_digests(peers: &Peers, checkpoint: &Checkpoint) -> Result<()> {
    let (tensors, mut names) = (&checkpoint.tensors, Vec::from_iter(checkpoint.used.keys()));
    let listed =
        names.iter().fold(Digest::default(), |all, name| all.then(Digest::of(name.as_bytes()).0));
    let own = host::boot_id().zip(tensors.identity()).map(|files| (files, listed));
    let copies = peers.all_gather("copies", &own)?;
    let shares = |rank: &Rank| *rank == peers.rank || own.is_some() && copies[rank.0] == own;
    let group: Vec<Rank> = Rank::all(peers.world).filter(shares).collect();
    // A site's main checker has digested its tensors while reading them. If it is on another host, they
    // are dealt out in order of size, which makes the parts about equal.
    names.sort_by_key(|name| tensors.stored_bytes(name));
    let reader = |(name, dealt): (&&String, &Rank)| {
        let main = CheckAssignment::main_checker(checkpoint.used[*name], peers.world);
        if shares(&main) { main } else { *dealt }
    };
    let readers = Vec::from_iter(names.iter().zip(group.iter().cycle()).map(reader));
    let part =
        |rank: Rank| names.iter().zip(&readers).filter(move |it| *it.1 == rank).map(|it| it.0);
    let digests = part(peers.rank).map(|name| tensors.digest(name)).collect::<Result<Vec<_>>>()?;
    let received: Vec<Vec<Digest>> =
        peers.all_to_all("digests", |to| if shares(&to) { &digests[..] } else { &[] })?;
    for &rank in &group {
        part(rank)
            .zip(&received[rank.0])
            .try_for_each(|(name, digest)| tensors.accept_digest(name, *digest))?;
    }
    Ok(())
}

fn row_digests(
    slice: &TensorSlice,
    read: impl Fn(&TensorSlice) -> Result<tpgate_numerics::weight::Weight>,
) -> Result<Vec<u32>> {
    let (mut digests, path) = (Vec::new(), Path::detect());
    for (_, slab) in slice.slabs() {
        let slab = read(&slab)?;
        digests.extend(path.run(
            #[inline(always)]
            || slab.row_digests(),
        ));
    }
    Ok(digests)
}

/// The digest of a slice as the checkpoint gives it.
pub fn digest_slice(
    reference: &Reference,
    spec: &TensorSpec,
    slice: &TensorSlice,
) -> Result<Digest> {
    Ok(Digest::of(&row_digests(slice, |slab| reference.weights().read(spec, slab))?))
}

impl WeightChecker<'_> {
    /// Digests this rank's files and loaded shard, and compares that with what its checkers read.
    /// `checked` is what this rank read for the ranks that it checks. If digests differ, it also
    /// records the first row that differs. Every rank must call this together.
    pub fn record(&self, checked: BTreeMap<Rank, ShardDigests>) -> Result<WeightsRecord> {
        let Self { peers, kernels, reference, loaded } = *self;
        let (checkpoint, rank) = (reference.checkpoint, peers.rank);
        let specs = checkpoint.layout.all(&checkpoint.config);
        share_digests(peers, checkpoint)?;
        let (mut record, mut own) = (WeightsRecord::default(), ShardDigests::new());
        for (name, &site) in &checkpoint.used {
            record.files.insert(name.clone(), (site, checkpoint.tensors.digest(name)?));
        }
        for (name, matrix) in &loaded.0 {
            own.insert(name.clone(), Digest::of(&kernels.row_digests(matrix)?));
        }
        record.shards = [(rank, own.clone())].into_iter().chain(checked.clone()).collect();

        if !peers.all_equal("files", &record.files)? {
            let copies = peers.all_gather("files", &record.files)?;
            let differs = |name: &&String| {
                copies.iter().any(|copy| copy.get(*name) != record.files.get(*name))
            };
            let differing = copies[0].keys().filter(differs);
            let first = differing.filter_map(|name| Some((checkpoint.used.get(name)?, name))).min();
            let Some((site, name)) = first else { return Ok(record) };
            // A fused tensor holds many matrices, of which any may be the one that differs.
            for spec in specs.iter().filter(|spec| spec.site == *site) {
                if checkpoint.tensors.validate(spec)?.contains(name) && record.disputed.is_none() {
                    record.disputed = self.disputed_row(spec, spec.whole(), None)?;
                }
            }
            return Ok(record);
        }
        // Each rank receives the digests that its checkers computed for its shard. Then all ranks
        // learn the names of the tensors on which they disagree.
        let received: Vec<Option<ShardDigests>> =
            peers.all_to_all("shards", |to| checked.get(&to))?;
        let from_checker: ShardDigests = received.into_iter().flatten().flatten().collect();
        let names = specs.iter().map(|spec| &spec.name);
        let differing = names.filter(|name| own.get(*name) != from_checker.get(*name));
        let disputes = peers.all_gather("disputes", &Vec::from_iter(differing.cloned()))?;
        let disputes = Rank::all(peers.world).zip(disputes.into_iter().map(BTreeSet::from_iter));
        for (owner, names) in disputes.filter(|(_, names)| !names.is_empty()) {
            let disputed = specs.iter().filter(|spec| names.contains(&spec.name));
            let shard = reference.shard(owner);
            let with_slice = |spec| Some((spec, shard.slice(&checkpoint.config, spec)?));
            if owner != rank {
                let is_new = |spec: &&TensorSpec| {
                    checked.get(&owner).is_none_or(|it| !it.contains_key(&spec.name))
                };
                let mut digests = ShardDigests::new();
                for (spec, slice) in disputed.clone().filter(is_new).filter_map(with_slice) {
                    digests.insert(spec.name.clone(), digest_slice(reference, spec, &slice)?);
                }
                record.shards.push((owner, digests));
            }
            // This is the tensor that the judge will name.
            let first = disputed.min_by_key(|spec| (spec.site, &spec.name));
            if let (None, Some((spec, slice))) = (&record.disputed, first.and_then(with_slice)) {
                record.disputed = self.disputed_row(spec, slice, Some(owner))?;
            }
        }
        Ok(record)
    }

    /// Finds the first row of a slice that is not the same on all ranks. If there is an `owner`,
    /// that rank reports what its device holds. Otherwise every rank reports what is in its files.
    fn disputed_row(
        &self,
        spec: &TensorSpec,
        slice: TensorSlice,
        owner: Option<Rank>,
    ) -> Result<Option<DisputedRow>> {
        let read = |slice: &TensorSlice| match owner {
            Some(_) => self.reference.weights().read(spec, slice),
            None => self.reference.checkpoint.tensors.read(spec, slice, Precision::Fp32),
        };
        let loaded = self.loaded.0.get(&spec.name).filter(|_| owner == Some(self.peers.rank));
        let own = match loaded {
            Some(matrix) => self.kernels.row_digests(matrix)?,
            None => row_digests(&slice, read)?,
        };
        let all = self.peers.all_gather("rows", &own)?;
        let mut rows = slice.rows.iter().cloned().flatten().enumerate();
        let Some((index, row)) =
            rows.find(|&(index, _)| all.iter().any(|theirs| theirs.get(index) != own.get(index)))
        else {
            return Ok(None);
        };
        let values = match loaded {
            Some(matrix) => self
                .kernels
                .read(&self.kernels.rows(matrix, &[(index < matrix.rows).then_some(index)])?)?,
            None => {
                read(&TensorSlice { cols: slice.cols.clone(), ..spec.row_slice(row..row + 1) })?
                    .row(0)
            }
        };
        let (tensor, first_column) = (spec.name.clone(), slice.cols.start);
        let (on_disk, values) = (owner.is_none(), Real::all(&values));
        Ok(Some(DisputedRow { tensor, row, first_column, on_disk, values }))
    }
}
