//! Which device a rank computes on, and which library sums its partials.

mod placement;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use placement::{GpuAssignment, Placement};
use serde::{Serialize, de::DeserializeOwned};
use tpgate_base::ids::Rank;
use tpgate_evidence::{Backend, DeviceId};
use tpgate_kernels::{
    Kernels,
    cpu::{Cores, Cpu},
    cuda::{self, Cuda, Gpu, Health, VisibleGpus},
};
use tpgate_manifest::options::BackendChoice;
use tpgate_numerics::precision::Numerics;

use crate::comm::{
    Peers, Reducer,
    nccl::{self, Nccl},
};

pub struct Wanted {
    pub backend: BackendChoice,
    pub share_gpu: bool,
    pub timeout: Duration,
}

pub struct Device {
    pub backend: Backend,
    pub id: DeviceId,
    /// Why `auto` chose this back end.
    pub why: Option<String>,
    /// Library versions and the card's name.
    pub facts: BTreeMap<String, String>,
    cores: Cores,
    nccl: Option<Nccl>,
    gpu: Option<(Arc<Gpu>, Arc<Health>)>,
}

/// Every rank's result, or on every rank the same error, which names those that failed.
fn all<T: Serialize + DeserializeOwned>(
    peers: &Peers,
    topic: &str,
    own: Result<T>,
) -> Result<Vec<T>> {
    let outcomes = peers.all_gather(topic, &own.map_err(|error| format!("{error:#}")))?;
    match placement::complaint(&outcomes) {
        Some(complaint) => bail!(complaint),
        None => Ok(outcomes.into_iter().flatten().collect()),
    }
}

/// Keeps what this rank made, once all have succeeded.
fn everywhere<T>(peers: &Peers, topic: &str, own: Result<T>) -> Result<T> {
    all(peers, topic, own.as_ref().map(drop).map_err(|error| anyhow!("{error:#}")))?;
    own
}

fn join(peers: &Peers, gpu: &Arc<Gpu>, timeout: Duration) -> Result<Nccl> {
    let id = if peers.rank == Rank(0) { nccl::unique_id() } else { Ok(Vec::new()) };
    let id = &all(peers, "nccl id", id)?[0];
    everywhere(peers, "nccl join", Nccl::join(gpu.clone(), id, peers.rank, peers.world, timeout))
}

impl Device {
    /// Every rank calls this together.
    pub fn open(peers: &Peers, cores: Cores, wanted: &Wanted) -> Result<Device> {
        let asked = (wanted.backend as u8, wanted.share_gpu);
        if !peers.agree("backend", &asked)? {
            bail!(
                "the ranks were given different --backend or --share-gpu flags; give all the same"
            );
        }
        if wanted.backend == BackendChoice::Cpu {
            return Ok(Self::on_cpu(cores, None));
        }
        let gpus = peers.all_gather("gpus", &VisibleGpus::find())?;
        let seats = match placement::place(&gpus, wanted.backend, wanted.share_gpu)? {
            Placement::Cpu(why) => return Ok(Self::on_cpu(cores, Some(why))),
            Placement::Uneven(mut seats) => {
                return Ok(Self::idle(cores, seats.remove(peers.rank.0)));
            }
            Placement::Cuda(seats) => seats,
        };
        let own = Self::on_gpu(cores, &seats[peers.rank.0], wanted.backend);
        let mut device = everywhere(peers, "gpu", own)?;
        let gpu = device.gpu()?.clone();
        let most = seats.iter().map(|seat| seat.earlier + 1).max().unwrap_or(1);
        if most == 1 {
            everywhere(peers, "nccl", hinted(nccl::version(), wanted.backend))?;
            device.nccl = Some(join(peers, &gpu, wanted.timeout)?);
        } else if wanted.share_gpu {
            let allowed = everywhere(peers, "nccl", nccl::allows_sharing(most));
            match allowed.and_then(|()| join(peers, &gpu, wanted.timeout)) {
                Ok(nccl) => device.nccl = Some(nccl),
                Err(why) => drop(device.facts.insert("staged".into(), why.to_string())),
            }
            device.why = device.why.map(|_| "every rank has a GPU, and some share one".into());
        }
        // Ranks that share a GPU unasked get no communicator, and the roll call names them.
        if device.nccl.is_some() {
            device.facts.insert("nccl".into(), nccl::version()?);
        }
        Ok(device)
    }

    pub fn alone(cores: Cores, backend: BackendChoice) -> Result<Device> {
        if backend == BackendChoice::Cpu {
            return Ok(Self::on_cpu(cores, None));
        }
        match placement::place(&[VisibleGpus::find()], backend, false)? {
            Placement::Cpu(why) => Ok(Self::on_cpu(cores, Some(why))),
            Placement::Cuda(seats) => Self::on_gpu(cores, &seats[0], backend),
            Placement::Uneven(_) => unreachable!("one rank is even with itself"),
        }
    }

    fn on_cpu(cores: Cores, why: Option<String>) -> Self {
        Self {
            backend: Backend::Cpu,
            id: DeviceId::Cpu,
            why,
            facts: BTreeMap::from([("instructions".into(), cores.path.name().into())]),
            cores,
            nccl: None,
            gpu: None,
        }
    }

    /// A rank of a job that will fail its roll call, and so opens nothing.
    fn idle(cores: Cores, seat: Result<GpuAssignment, String>) -> Self {
        let mut device = Self::on_cpu(cores, None);
        device.backend = Backend::Cuda;
        match seat {
            Ok(seat) => device.id = DeviceId::Gpu(seat.uuid),
            Err(why) => (device.id, device.why) = (DeviceId::NoGpu, Some(why)),
        }
        device
    }

    fn on_gpu(cores: Cores, seat: &GpuAssignment, backend: BackendChoice) -> Result<Self> {
        let health = Health::watch(&seat.uuid).into();
        let gpu = hinted(Gpu::open(seat.ordinal), backend)?;
        Ok(Self {
            backend: Backend::Cuda,
            id: DeviceId::Gpu(seat.uuid.clone()),
            why: (backend == BackendChoice::Auto).then(|| "every rank has a GPU of its own".into()),
            facts: gpu.facts.clone(),
            gpu: Some((gpu, health)),
            ..Self::on_cpu(cores, None)
        })
    }

    fn gpu(&self) -> Result<&Arc<Gpu>> {
        Ok(&self.gpu.as_ref().context("some ranks have no GPU")?.0)
    }

    pub fn kernels(&self, numerics: Numerics) -> Result<Box<dyn Kernels>> {
        if self.backend == Backend::Cpu {
            return Ok(self.cpu(numerics));
        }
        Ok(Box::new(Cuda::new(self.gpu()?.clone(), numerics)))
    }

    /// The independent witness.
    pub fn cpu(&self, numerics: Numerics) -> Box<dyn Kernels> {
        Box::new(Cpu { cores: self.cores.clone(), numerics })
    }

    /// `None` when sums are staged through MPI.
    pub fn reducer(&self) -> Option<&dyn Reducer> {
        self.nccl.as_ref().map(|nccl| nccl as _)
    }

    /// What the libraries and the card have to say after a failure. Any thread may call it: it
    /// makes no CUDA call, which a stuck card could hold up.
    pub fn post_mortem(&self) -> Box<dyn Fn() -> String + Send + Sync> {
        let Some(health) = self.gpu.as_ref().map(|(_, health)| health.clone()) else {
            return Box::new(String::new);
        };
        let facts = self.facts.iter().map(|(key, value)| format!("{key}: {value}\n"));
        let (head, with_nccl) =
            (format!("{}\n{}", self.id, facts.collect::<String>()), self.nccl.is_some());
        Box::new(move || {
            let log = if with_nccl { nccl::log() } else { String::new() };
            format!("{head}\n{}\n{log}", health.report())
        })
    }
}

/// Someone who did not ask for CUDA is told how to do without it.
fn hinted<T>(result: Result<T>, backend: BackendChoice) -> Result<T> {
    result.map_err(|error| match backend {
        BackendChoice::Auto => anyhow!("{error:#}; to leave the GPU unused, pass --backend cpu"),
        _ => error,
    })
}

pub fn versions() -> String {
    let cuda = cuda::driver().map_or("driver not found".into(), |version| version.to_string());
    format!("CUDA {cuda}, NCCL {}", nccl::version().unwrap_or("not found".into()))
}
