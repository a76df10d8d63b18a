//! Which device a rank computes on, and which library sums its partials.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, ensure};

use crate::{
    comm::{Peers, Reducer},
    kernels::{
        Kernels,
        cpu::{Cores, Cpu},
    },
    precision::Numerics,
};

#[derive(Clone, Copy, Debug, PartialEq, Default, clap::ValueEnum)]
pub enum Backend {
    /// CUDA if any rank finds a GPU, and otherwise the CPU
    #[default]
    Auto,
    Cpu,
    Cuda,
}

pub struct Wanted {
    pub backend: Backend,
    pub share_gpu: bool,
    pub timeout: Duration,
}

pub struct Device {
    /// `cpu` or `cuda`.
    pub backend: &'static str,
    /// `cpu`, or the GPU's UUID.
    pub name: String,
    /// Why `auto` chose this back end.
    pub why: Option<String>,
    /// Library versions and the card's name.
    pub facts: BTreeMap<String, String>,
    /// Under `auto`, other ranks found a GPU and this one did not. Nothing may be run.
    pub without_gpu: bool,
    cores: Cores,
}

impl Device {
    /// Every rank calls this together.
    pub fn open(_peers: &Peers, cores: Cores, wanted: &Wanted) -> Result<Device> {
        Self::alone(cores, wanted.backend)
    }

    pub fn alone(cores: Cores, backend: Backend) -> Result<Device> {
        ensure!(backend != Backend::Cuda, "this build has no CUDA back end");
        Ok(Device {
            backend: "cpu",
            name: "cpu".into(),
            why: (backend == Backend::Auto).then(|| "this build has no CUDA back end".into()),
            facts: BTreeMap::from([("instructions".into(), cores.path.name().into())]),
            without_gpu: false,
            cores,
        })
    }

    pub fn kernels(&self, numerics: Numerics) -> Result<Box<dyn Kernels>> {
        Ok(self.cpu(numerics))
    }

    /// The independent witness.
    pub fn cpu(&self, numerics: Numerics) -> Box<dyn Kernels> {
        Box::new(Cpu { cores: self.cores.clone(), numerics })
    }

    /// `None` when sums are staged through MPI.
    pub fn reducer(&self) -> Option<&dyn Reducer> {
        None
    }

    /// What the libraries and the card have to say after a failure. Any thread may call it.
    pub fn post_mortem(&self) -> Box<dyn Fn() -> String + Send + Sync> {
        Box::new(String::new)
    }
}

pub fn versions() -> String {
    "no CUDA back end".into()
}
