//! Loads a rank's weight slices onto its device.

use std::{collections::BTreeMap, ops::Range};

use anyhow::{Context, Result, ensure};
use tpgate_base::ids::Expert;
use tpgate_checkpoint::{
    Checkpoint, Config,
    layout::{Role, TensorSlice, TensorSpec},
};
use tpgate_kernels::{ExpertInput, ExpertOutput, ExpertWeights, Kernels, Matrix, Tensor};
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

/// Each expert among a site's tensors. It has its gate, up and down projections, and then their
/// biases if there are any.
pub fn expert_specs(specs: &[TensorSpec]) -> impl Iterator<Item = (Expert, &[TensorSpec])> {
    let each = specs.chunk_by(|a, b| a.role.expert() == b.role.expert());
    each.filter_map(|own| Some((own[0].role.expert()?, own)))
}

/// The whole of a loaded vector.
fn as_tensor(k: &dyn Kernels, matrix: &Matrix) -> Result<Tensor> {
    k.rows(matrix, &(0..matrix.rows).map(Some).collect::<Vec<_>>())
}

/// An expert's first half, from its `specs`. `load` gives the wanted rows of each.
pub fn expert_input(
    k: &dyn Kernels,
    config: &Config,
    specs: &[TensorSpec],
    load: impl Fn(&TensorSpec) -> Result<Matrix>,
) -> Result<ExpertInput> {
    let [gate, up] = [0, 1].map(|at| {
        let bias = specs.get(3 + at).map(|it| as_tensor(k, &load(it)?));
        anyhow::Ok((load(&specs[at])?, bias.transpose()?))
    });
    let quantizer = specs[0].quantizer(Quantized::Activations);
    Ok(ExpertInput { gate: gate?, up: up?, activation: config.activation, quantizer })
}

/// Its second half, from some columns of its down projection.
pub fn expert_output(
    config: &Config,
    specs: &[TensorSpec],
    weight: Matrix,
    bias: Option<Matrix>,
) -> ExpertOutput {
    let (block, quantizer) =
        (config.row_block(specs[2].width()), specs[2].quantizer(Quantized::Activations));
    ExpertOutput { weight, bias, block, quantizer }
}

impl SiteWeights<'_> {
    pub(crate) fn kernels(&self) -> &dyn Kernels {
        self.k
    }

    /// The experts of which any part is loaded.
    pub(crate) fn experts(&self) -> Result<BTreeMap<Expert, ExpertWeights>> {
        let (loaded, mut all) =
            (|spec: &TensorSpec| self.loaded.0.get(&spec.name).cloned(), BTreeMap::new());
        for (expert, specs) in expert_specs(&self.specs) {
            let Some(down) = loaded(&specs[2]) else { continue };
            let input = expert_input(self.k, self.config, specs, |it| {
                loaded(it).context("half an expert is loaded")
            })?;
            let down = expert_output(self.config, specs, down, specs.get(5).and_then(loaded));
            all.insert(expert, ExpertWeights { input, down });
        }
        Ok(all)
    }

    pub(crate) fn any_quantizer(&self, of: Quantized) -> Option<Quantizer> {
        self.specs.iter().find_map(|it| it.quantizer(of))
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
        as_tensor(self.k, &self.matrix(role)?)
    }

    pub fn optional(&self, role: Role) -> Result<Option<Tensor>> {
        self.matrix(role).ok().map(|_| self.tensor(role)).transpose()
    }
}
