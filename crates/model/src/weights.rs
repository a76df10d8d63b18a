//! Loads a rank's weight slices onto its device.

use std::{collections::BTreeMap, ops::Range};

use anyhow::{Context, Result, ensure};
use tpgate_base::ids::Expert;
use tpgate_checkpoint::{
    Checkpoint, Config,
    layout::{Role, TensorSlice, TensorSpec},
};
use tpgate_kernels::{ExpertWeights, Kernels, Matrix, Tensor};
use tpgate_numerics::{
    precision::Precision,
    quantizer::{Quantized, Quantizer},
    weight::{LazyWeight, Weight},
};

use crate::Adapter;

/// Reads slices of weight tensors into host memory.
pub trait WeightSource {
    fn read(&self, spec: &TensorSpec, slice: &TensorSlice) -> Result<Weight>;
}

/// A checkpoint's weights, which are converted to the run's precision as they are read.
#[derive(Clone, Copy)]
pub struct CheckpointWeights<'a>(pub &'a Checkpoint, pub Precision);

impl CheckpointWeights<'_> {
    /// Loads a slice that is used for only one matrix product. The back end may read it while it
    /// multiplies, and need not hold all of it in memory.
    pub fn load_lazily(
        &self,
        k: &dyn Kernels,
        spec: &TensorSpec,
        slice: TensorSlice,
    ) -> Result<Matrix> {
        if !spec.is_matrix() {
            return k.load(self.read(spec, &slice)?);
        }
        let (tensors, precision, spec) = (self.0.tensors.clone(), self.1, spec.clone());
        k.load_lazily(LazyWeight::new(slice.row_count(), slice.cols.len(), move |rows| {
            tensors.read(&spec, &slice.part(rows), precision)
        }))
    }

    /// Reads a slice once, and returns one matrix for each of the given ranges of its columns.
    pub fn split_columns(
        &self,
        spec: &TensorSpec,
        slice: &TensorSlice,
        columns: &[Range<usize>],
    ) -> Result<Vec<Weight>> {
        // In an fp32 run a matrix keeps its stored type. Reading zero rows shows what that is.
        let (rows, precision) = (slice.row_count(), self.read(spec, &slice.part(0..0))?.precision);
        let mut parts: Vec<_> =
            columns.iter().map(|columns| Weight::zeros(rows, columns.len(), precision)).collect();
        for (first, slab) in slice.slabs() {
            let slab = self.read(spec, &slab)?;
            for (part, columns) in parts.iter_mut().zip(columns) {
                part.fill(first, &slab, columns.start);
            }
        }
        Ok(parts)
    }
}

impl WeightSource for CheckpointWeights<'_> {
    fn read(&self, spec: &TensorSpec, slice: &TensorSlice) -> Result<Weight> {
        self.0.tensors.read(spec, slice, self.1)
    }
}

/// The slices that are on a device, keyed by their tensor names in the checkpoint.
#[derive(Clone)]
pub struct LoadedWeights(pub BTreeMap<String, Matrix>);

impl LoadedWeights {
    /// Loads each tensor of `specs` for which `slice_of` returns a slice.
    pub fn load(
        k: &dyn Kernels,
        weights: &dyn WeightSource,
        specs: &[TensorSpec],
        slice_of: impl Fn(&TensorSpec) -> Option<TensorSlice>,
    ) -> Result<Self> {
        Self::load_with(specs, slice_of, |spec, slice| k.load(weights.read(spec, &slice)?))
    }

    pub fn load_with(
        specs: &[TensorSpec],
        slice_of: impl Fn(&TensorSpec) -> Option<TensorSlice>,
        load: impl Fn(&TensorSpec, TensorSlice) -> Result<Matrix>,
    ) -> Result<Self> {
        let mut loaded = BTreeMap::new();
        for (spec, slice) in specs.iter().filter_map(|spec| Some((spec, slice_of(spec)?))) {
            loaded.insert(spec.name.clone(), load(spec, slice)?);
        }
        Ok(Self(loaded))
    }

    pub fn at_site<'a>(
        &'a self,
        k: &'a dyn Kernels,
        config: &'a Config,
        specs: Vec<TensorSpec>,
    ) -> SiteWeights<'a> {
        SiteWeights { k, config, loaded: self, specs }
    }
}

/// The loaded weights of one site, looked up by their role in the block.
pub struct SiteWeights<'a> {
    k: &'a dyn Kernels,
    pub config: &'a Config,
    loaded: &'a LoadedWeights,
    specs: Vec<TensorSpec>,
}

/// Each expert among a site's tensors, with its gate, up and down projections.
pub fn expert_specs(specs: &[TensorSpec]) -> impl Iterator<Item = (Expert, &[TensorSpec; 3])> {
    let first = specs.iter().take_while(|spec| !matches!(spec.role, Role::Expert(..))).count();
    specs[first..].as_chunks().0.iter().filter_map(|matrices: &[TensorSpec; 3]| {
        match matrices[0].role {
            Role::Expert(expert, _) => Some((expert, matrices)),
            _ => None,
        }
    })
}

impl SiteWeights<'_> {
    /// The experts of which any part is loaded.
    pub(crate) fn experts(&self) -> BTreeMap<Expert, ExpertWeights> {
        let loaded = |(expert, specs): (Expert, &[TensorSpec; 3])| {
            let [gate, up, down] =
                specs.each_ref().map(|spec| self.loaded.0.get(&spec.name).cloned());
            let block = self.config.row_block(specs[2].width());
            let inputs = [0, 2].map(|at| specs[at].quantizer(Quantized::Activations));
            Some((expert, ExpertWeights { gate: gate?, up: up?, down: down?, block, inputs }))
        };
        expert_specs(&self.specs).filter_map(loaded).collect()
    }

    fn spec(&self, role: Role) -> Option<&TensorSpec> {
        self.specs.iter().find(|spec| spec.role == role)
    }

    pub fn quantizer(&self, role: Role, of: Quantized) -> Option<Quantizer> {
        self.spec(role)?.quantizer(of)
    }

    /// Only a projection that is loaded whole can have one.
    pub(crate) fn adapter(&self, role: Role) -> Result<Option<Adapter>> {
        let Some((spec, own)) = self.spec(role).and_then(|it| Some((it, it.adapter.as_ref()?)))
        else {
            return Ok(None);
        };
        let Matrix { rows, cols, .. } = self.matrix(role)?;
        ensure!(spec.shape == [rows, cols], "`{}` is sharded, and its adapter is not", spec.name);
        Adapter::load(self.k, own, 0..cols).map(Some)
    }

    pub fn matrix(&self, role: Role) -> Result<Matrix> {
        let loaded = self.spec(role).and_then(|spec| self.loaded.0.get(&spec.name));
        loaded.cloned().with_context(|| format!("no {role:?} tensor is loaded"))
    }

    pub fn tensor(&self, role: Role) -> Result<Tensor> {
        let matrix = self.matrix(role)?;
        self.k.rows(&matrix, &(0..matrix.rows).map(Some).collect::<Vec<_>>())
    }

    pub fn optional(&self, role: Role) -> Result<Option<Tensor>> {
        self.matrix(role).ok().map(|_| self.tensor(role)).transpose()
    }
}
