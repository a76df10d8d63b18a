//! Weights on their way from a checkpoint to a device, and the small layers made of them.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use tpgate_checkpoint::{
    Checkpoint, Config,
    layout::{Projection, Role, TensorSlice, TensorSpec},
};
use tpgate_kernels::{Kernels, Matrix, Tensor};
use tpgate_numerics::{
    precision::Precision,
    weight::{Unread, Weight},
};

pub trait Weights {
    fn read(&self, spec: &TensorSpec, cut: &TensorSlice) -> Result<Weight>;
}

/// A checkpoint's weights, in a run's precision.
pub struct Stored<'a>(pub &'a Checkpoint, pub Precision);

impl Stored<'_> {
    /// Loads a cut for one product.
    pub fn lazily(&self, k: &dyn Kernels, spec: &TensorSpec, cut: TensorSlice) -> Result<Matrix> {
        if !spec.is_matrix() {
            return k.load(self.read(spec, &cut)?);
        }
        let (tensors, precision, spec) = (self.0.tensors.clone(), self.1, spec.clone());
        k.load_lazily(Unread::new(cut.row_count(), cut.cols.len(), move |rows| {
            tensors.read(&spec, &cut.part(rows), precision)
        }))
    }
}

impl Weights for Stored<'_> {
    fn read(&self, spec: &TensorSpec, cut: &TensorSlice) -> Result<Weight> {
        self.0.tensors.read(spec, cut, self.1)
    }
}

/// Loaded cuts, by the checkpoint's names.
pub struct LoadedWeights(pub BTreeMap<String, Matrix>);

impl LoadedWeights {
    pub fn load(
        k: &dyn Kernels,
        weights: &dyn Weights,
        specs: &[TensorSpec],
        cut: impl Fn(&TensorSpec) -> Option<TensorSlice>,
    ) -> Result<Self> {
        Self::load_with(specs, cut, |spec, cut| k.load(weights.read(spec, &cut)?))
    }

    pub fn load_with(
        specs: &[TensorSpec],
        cut: impl Fn(&TensorSpec) -> Option<TensorSlice>,
        load: impl Fn(&TensorSpec, TensorSlice) -> Result<Matrix>,
    ) -> Result<Self> {
        let mut loaded = BTreeMap::new();
        for (spec, cut) in specs.iter().filter_map(|spec| Some((spec, cut(spec)?))) {
            loaded.insert(spec.name.clone(), load(spec, cut)?);
        }
        Ok(Self(loaded))
    }

    pub fn parts<'a>(
        &'a self,
        k: &'a dyn Kernels,
        config: &'a Config,
        specs: Vec<TensorSpec>,
    ) -> Parts<'a> {
        Parts { k, config, loaded: self, specs }
    }
}

/// One site's tensors, by their role in the block.
pub struct Parts<'a> {
    k: &'a dyn Kernels,
    pub config: &'a Config,
    loaded: &'a LoadedWeights,
    specs: Vec<TensorSpec>,
}

impl Parts<'_> {
    pub fn matrix(&self, role: Role) -> Result<Matrix> {
        let spec = self.specs.iter().find(|spec| spec.role == role);
        spec.and_then(|spec| self.loaded.0.get(&spec.name))
            .cloned()
            .with_context(|| format!("no {role:?} tensor is loaded"))
    }

    pub fn tensor(&self, role: Role) -> Result<Tensor> {
        let matrix = self.matrix(role)?;
        self.k.rows(&matrix, &(0..matrix.rows).map(Some).collect::<Vec<_>>())
    }

    pub fn optional(&self, role: Role) -> Result<Option<Tensor>> {
        self.matrix(role).ok().map(|_| self.tensor(role)).transpose()
    }

    pub fn norm(&self, role: Role) -> Result<Norm> {
        let offset = if self.config.zero_centred_norms { 1.0 } else { 0.0 };
        Ok(Norm { weight: self.tensor(role)?, offset, eps: self.config.rms_norm_eps })
    }

    pub fn linear(&self, projection: Projection) -> Result<ColumnParallel> {
        Ok(ColumnParallel {
            weight: self.matrix(Role::Weight(projection))?,
            bias: self.optional(Role::Bias(projection))?,
        })
    }
}

pub struct Norm {
    weight: Tensor,
    pub offset: f32,
    eps: f32,
}

impl Norm {
    /// Normalises each run of the weight's length, which is the whole row or one head of it.
    pub fn apply(&self, k: &dyn Kernels, x: &Tensor) -> Result<Tensor> {
        Ok(k.rms_norm(&x.reshape(self.weight.len()), &self.weight, self.offset, self.eps)?
            .reshape(x.cols))
    }
}

pub struct ColumnParallel {
    weight: Matrix,
    bias: Option<Tensor>,
}

impl ColumnParallel {
    pub fn apply(&self, k: &dyn Kernels, x: &Tensor) -> Result<Tensor> {
        k.linear(x, &self.weight, self.bias.as_ref())
    }
}
