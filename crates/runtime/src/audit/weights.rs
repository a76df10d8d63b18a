//! Digests of the checkpoint as each rank's disk has it, and of each shard as it was loaded.

use std::collections::BTreeMap;

use anyhow::Result;
use tpgate_base::{digest::Digest, ids::Rank};
use tpgate_checkpoint::layout::{TensorSlice, TensorSpec};
use tpgate_evidence::{DisputedRow, Real, WeightsRecord};
use tpgate_kernels::{Kernels, cpu::Path};
use tpgate_model::{LoadedWeights, Reference, Weights, shares};
use tpgate_numerics::precision::Precision;

use crate::comm::Peers;

type Shard = BTreeMap<String, Digest>;

struct ReferenceDevice<'a> {
    peers: &'a Peers<'a>,
    kernels: &'a dyn Kernels,
    reference: &'a Reference<'a>,
    loaded: &'a LoadedWeights,
}

pub fn record(
    peers: &Peers,
    kernels: &dyn Kernels,
    reference: &Reference,
    loaded: &LoadedWeights,
) -> Result<WeightsRecord> {
    let (checkpoint, rank) = (reference.checkpoint, peers.rank);
    let (witness, specs) = (
        ReferenceDevice { peers, kernels, reference, loaded },
        checkpoint.layout.all(&checkpoint.config),
    );
    let spec_of = |name: &str| specs.iter().find(|spec| name.starts_with(&spec.name));
    let mut record = WeightsRecord::default();
    for (name, spec) in checkpoint.used.iter().filter_map(|name| Some((name, spec_of(name)?))) {
        record.files.insert(name.clone(), (spec.site, checkpoint.tensors.digest(name)?));
    }
    let digest = |(name, matrix): (&String, _)| {
        Ok((name.clone(), Digest::of(&kernels.row_digests(matrix)?)))
    };
    let own: Shard = loaded.0.iter().map(digest).collect::<Result<_>>()?;
    let neighbour = witness.read_shard(rank.next(peers.world), &specs)?;
    record.shards = vec![(rank, own.clone()), (rank.next(peers.world), neighbour.clone())];

    if !peers.agree("files", &record.files)? {
        let copies = peers.all_gather("files", &record.files)?;
        let differs =
            |name: &&String| copies.iter().any(|copy| copy.get(*name) != record.files.get(*name));
        if let Some(spec) = copies[0]
            .keys()
            .filter(differs)
            .filter_map(|name| spec_of(name))
            .min_by_key(|spec| spec.site)
        {
            record.disputed = witness.disputed_row(spec, spec.whole(), None)?;
        }
        return Ok(record);
    }
    // Each owner hears from its witness, and all hear of the tensors on which the two differ.
    let readings: Vec<Option<Shard>> =
        peers.all_to_all("shards", |to| (to == rank.next(peers.world)).then_some(&neighbour))?;
    let reading = readings.into_iter().flatten().next().unwrap_or_default();
    let differing: Vec<&String> = specs
        .iter()
        .map(|spec| &spec.name)
        .filter(|name| own.get(*name) != reading.get(*name))
        .collect();
    let disputes: Vec<Vec<String>> =
        peers.all_gather("disputes", &differing.into_iter().cloned().collect())?;
    for (owner, names) in
        Rank::all(peers.world).zip(disputes).filter(|(_, names)| !names.is_empty())
    {
        let disputed: Vec<TensorSpec> =
            specs.iter().filter(|spec| names.contains(&spec.name)).cloned().collect();
        if owner != rank && owner != rank.next(peers.world) {
            record.shards.push((owner, witness.read_shard(owner, &disputed)?));
        }
        if let (None, Some(cut)) = (&record.disputed, witness.cut(owner, &disputed[0])) {
            record.disputed = witness.disputed_row(&disputed[0], cut, Some(owner))?;
        }
    }
    Ok(record)
}

impl ReferenceDevice<'_> {
    fn cut(&self, owner: Rank, spec: &TensorSpec) -> Option<TensorSlice> {
        let config = &self.reference.checkpoint.config;
        shares::share(config, owner.0..owner.0 + 1, self.peers.world).cut(config, spec)
    }

    fn row_digests(
        &self,
        cut: &TensorSlice,
        read: impl Fn(&TensorSlice) -> Result<tpgate_numerics::weight::Weight>,
    ) -> Result<Vec<u32>> {
        let (mut digests, path) = (Vec::new(), Path::detect());
        for (_, slab) in cut.slabs() {
            let slab = read(&slab)?;
            digests.extend(path.run(
                #[inline(always)]
                || slab.row_digests(),
            ));
        }
        Ok(digests)
    }

    fn read_shard(&self, owner: Rank, specs: &[TensorSpec]) -> Result<Shard> {
        let config = &self.reference.checkpoint.config;
        let share = shares::share(config, owner.0..owner.0 + 1, self.peers.world);
        let digest = |(spec, cut): (&TensorSpec, TensorSlice)| {
            let rows = self.row_digests(&cut, |slab| self.reference.weights.read(spec, slab))?;
            Ok((spec.name.clone(), Digest::of(&rows)))
        };
        specs.iter().filter_map(|spec| Some((spec, share.cut(config, spec)?))).map(digest).collect()
    }

    /// The first row of a cut that is not the same for all. With an owner, that rank speaks for
    /// what its device holds; without one, all speak for their files.
    fn disputed_row(
        &self,
        spec: &TensorSpec,
        cut: TensorSlice,
        owner: Option<Rank>,
    ) -> Result<Option<DisputedRow>> {
        let read = |cut: &TensorSlice| match owner {
            Some(_) => self.reference.weights.read(spec, cut),
            None => self.reference.checkpoint.tensors.read(spec, cut, Precision::Fp32),
        };
        let loaded = self.loaded.0.get(&spec.name).filter(|_| owner == Some(self.peers.rank));
        let own = match loaded {
            Some(matrix) => self.kernels.row_digests(matrix)?,
            None => self.row_digests(&cut, read)?,
        };
        let all = self.peers.all_gather("rows", &own)?;
        let mut rows = cut.rows.iter().cloned().flatten().enumerate();
        let Some((index, row)) =
            rows.find(|&(index, _)| all.iter().any(|theirs| theirs.get(index) != own.get(index)))
        else {
            return Ok(None);
        };
        let values = match loaded {
            Some(matrix) => self
                .kernels
                .read(&self.kernels.rows(matrix, &[(index < matrix.rows).then_some(index)])?)?,
            None => read(&TensorSlice { cols: cut.cols.clone(), ..spec.some_rows(row..row + 1) })?
                .row(0),
        };
        let (tensor, first_column) = (spec.name.clone(), cut.cols.start);
        Ok(Some(DisputedRow {
            tensor,
            row,
            first_column,
            on_disk: owner.is_none(),
            values: Real::all(&values),
        }))
    }
}
