//! Opens the device that a rank computes on, and chooses the library that sums its partials.

mod placement;
mod tensor_cores;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use serde::{Serialize, de::DeserializeOwned};
use tpgate_base::{ids::Rank, launch};
use tpgate_evidence::{Backend, DeviceId};
use tpgate_kernels::{
    Kernels,
    cpu::{Cores, Cpu},
    cuda::{self, Cuda, Gpu, Health, VisibleGpus},
};
use tpgate_manifest::options::{BackendChoice, Options};
use tpgate_numerics::precision::Numerics;

use self::{
    placement::{GpuAssignment, Placement, Preference},
    tensor_cores::{Diagnosis, Tested},
};
use crate::comm::{
    Peers, Reducer,
    nccl::{self, Communicator, Nccl},
};

pub struct Device {
    pub backend: Backend,
    pub id: DeviceId,
    /// Why `auto` chose this back end.
    pub why: Option<String>,
    /// Library versions and the GPU's name.
    pub facts: BTreeMap<String, String>,
    /// What the verdict should say about this device.
    pub note: Option<String>,
    /// Why the device must not be trusted, if its self-test showed that.
    pub fault: Option<String>,
    /// Whether an all-reduce of the same floats may give other bits the next time.
    pub sum_order_varies: bool,
    cores: Cores,
    nccl: Option<Nccl>,
    gpu: Option<(Arc<Gpu>, Arc<Health>)>,
}

/// Gathers every rank's result. If any rank failed, all get the same error, which names the ranks
/// that failed.
fn gather_results<T: Serialize + DeserializeOwned>(
    peers: &Peers,
    topic: &str,
    own: Result<T>,
) -> Result<Vec<T>> {
    let outcomes = peers.all_gather(topic, &own.map_err(|error| format!("{error:#}")))?;
    match placement::first_failure(&outcomes) {
        Some(failure) => bail!(failure),
        None => Ok(outcomes.into_iter().flatten().collect()),
    }
}

/// Returns this rank's own result if all ranks succeeded, and the same error on every rank if not.
fn ok_on_all_ranks<T>(peers: &Peers, topic: &str, own: Result<T>) -> Result<T> {
    gather_results(peers, topic, own.as_ref().map(drop).map_err(|error| anyhow!("{error:#}")))?;
    own
}

const HIDDEN_PEERS_HINT: &str = "; ranks on this host cannot see each other's GPUs, which can break \
    NCCL's peer-to-peer transport, so show each rank all of the host's GPUs (with Slurm, use \
    --gpus-per-node or add --gpu-bind=none) or set NCCL_P2P_DISABLE=1";

fn join_nccl(peers: &Peers, gpu: &Arc<Gpu>, timeout: Duration, hint: &'static str) -> Result<Nccl> {
    let id = if peers.rank == Rank(0) { nccl::unique_id() } else { Ok(Vec::new()) };
    let id = &gather_results(peers, "nccl id", id)?[0];
    let joined = Communicator::join(gpu.clone(), id, (peers.rank, peers.world), timeout, hint);
    ok_on_all_ranks(peers, "nccl join", joined.map(|joined| Nccl::new(gpu, joined)))
}

fn gpus_fact() -> (String, String) {
    let listed = match &VisibleGpus::find() {
        VisibleGpus::Seen(uuids) => launch::list_gpus(Ok(uuids)),
        VisibleGpus::Absent(why) | VisibleGpus::Broken(why) => launch::list_gpus(Err(why)),
    };
    (launch::GPUS_FACT.to_owned(), listed)
}

impl Device {
    /// Opens this rank's device. Every rank must call this together.
    pub fn open(peers: &Peers, cores: Cores, options: &Options) -> Result<Device> {
        let asked = (options.backend as u8, options.share_gpu);
        if !peers.all_equal("backend", &asked)? {
            bail!(
                "the ranks were given different --backend or --share-gpu flags; give all the same"
            );
        }
        if options.backend == BackendChoice::Cpu {
            let mut device = Self::on_cpu(cores, None);
            device.facts.extend(std::env::var_os(launch::LIST_GPUS).map(|_| gpus_fact()));
            return Ok(device);
        }
        let rotates = std::env::var_os(launch::ROTATE_GPUS).is_some();
        let own = (VisibleGpus::find(), (tpgate_base::host::name(), rotates));
        let (gpus, (hosts, rotates)): (Vec<_>, (Vec<_>, Vec<_>)) =
            peers.all_gather("gpus", &own)?.into_iter().unzip();
        let preference = Preference { ordinals: &options.devices, rotates: rotates[0] };
        let placed = placement::place(&gpus, preference, options.backend, options.share_gpu);
        let assignments = match placed? {
            Placement::Cpu(why) => return Ok(Self::on_cpu(cores, Some(why))),
            Placement::Uneven(mut assignments) => {
                return Ok(Self::unopened(cores, assignments.remove(peers.rank.0)));
            }
            Placement::Cuda(assignments) => assignments,
        };
        let own = Self::on_gpu(cores, &assignments[peers.rank.0], options.backend);
        let mut device = ok_on_all_ranks(peers, "gpu", own)?;
        let gpu = device.gpu()?.clone();
        let tested = gather_results(peers, "self-test", tensor_cores::test(&gpu))?;
        device.apply_self_test(&tested[peers.rank.0], &tested)?;
        let sees_its_peers = placement::sees_its_peers(peers.rank, &gpus, &hosts, &assignments);
        let hint = if sees_its_peers { "" } else { HIDDEN_PEERS_HINT };
        let has_slices = assignments.iter().any(|it| it.uuid.starts_with(cuda::MIG_PREFIX));
        let max_ranks_per_gpu =
            assignments.iter().map(|assignment| assignment.earlier_ranks + 1).max().unwrap_or(1);
        if has_slices && peers.world > 1 {
            device.facts.insert("staged".into(), "NCCL does not connect MIG slices".into());
        } else if max_ranks_per_gpu == 1 {
            ok_on_all_ranks(peers, "nccl", with_cpu_hint(nccl::version(), options.backend))?;
            device.nccl = Some(join_nccl(peers, &gpu, options.timeout, hint)?);
        } else if options.share_gpu {
            let allowed = ok_on_all_ranks(peers, "nccl", nccl::allows_sharing(max_ranks_per_gpu));
            match allowed.and_then(|()| join_nccl(peers, &gpu, options.timeout, hint)) {
                Ok(nccl) => device.nccl = Some(nccl),
                Err(why) => drop(device.facts.insert("staged".into(), why.to_string())),
            }
            device.why = device.why.map(|_| "every rank has a GPU, and some share one".into());
        }
        // Ranks that share a GPU without `--share-gpu` get no communicator, and the roll call check
        // names them.
        if device.nccl.is_some() {
            device.facts.insert("nccl".into(), nccl::version()?);
            let may_use_nvls = peers.all_gather("nvls", &nccl::may_use_nvls())?.contains(&true);
            device.sum_order_varies = may_use_nvls && peers.world > 1;
        }
        Ok(device)
    }

    fn apply_self_test(&mut self, own: &Tested, all: &[Tested]) -> Result<()> {
        match tensor_cores::diagnose(own, all) {
            Some(Diagnosis::BadGpu(why)) => self.fault = Some(why),
            Some(Diagnosis::OwnBug(why)) => {
                self.gpu()?.disable_tensor_core_attention();
                self.note = Some(why);
            }
            None => {}
        }
        let cores = if self.gpu()?.has_tensor_core_attention() { "tensor" } else { "CUDA" };
        self.facts.insert("16-bit attention".into(), format!("on {cores} cores"));
        Ok(())
    }

    pub fn for_single_process(cores: Cores, backend: BackendChoice) -> Result<Device> {
        Self::without_self_test(cores, backend)?.tested_alone()
    }

    /// Opens the device of a rank that needs no all-reduce, and so may share its GPU. Every rank must
    /// call this together.
    pub fn for_worker(peers: &Peers, cores: Cores, backend: BackendChoice) -> Result<Device> {
        if backend == BackendChoice::Cpu {
            return Ok(Self::on_cpu(cores, None));
        }
        let gpus = peers.all_gather("gpus", &VisibleGpus::find())?;
        match placement::place(&gpus, Preference::default(), backend, true)? {
            Placement::Cpu(why) => Ok(Self::on_cpu(cores, Some(why))),
            Placement::Cuda(all) => {
                Self::on_gpu(cores, &all[peers.rank.0], backend)?.tested_alone()
            }
            Placement::Uneven(_) => {
                bail!("only some ranks have a GPU; give each one, or pass --backend cpu")
            }
        }
    }

    fn tested_alone(self) -> Result<Device> {
        let mut device = self;
        if let Some((gpu, _)) = &device.gpu {
            device.apply_self_test(&tensor_cores::test(gpu)?, &[])?;
        }
        for problem in device.note.iter().chain(&device.fault) {
            tpgate_base::text::print_error(&format!("warning: {problem}"));
        }
        Ok(device)
    }

    /// Opens a device with all its kernels enabled, for a caller that tests them itself.
    pub fn without_self_test(cores: Cores, backend: BackendChoice) -> Result<Device> {
        if backend == BackendChoice::Cpu {
            return Ok(Self::on_cpu(cores, None));
        }
        match placement::place(&[VisibleGpus::find()], Preference::default(), backend, false)? {
            Placement::Cpu(why) => Ok(Self::on_cpu(cores, Some(why))),
            Placement::Cuda(assignments) => Self::on_gpu(cores, &assignments[0], backend),
            Placement::Uneven(_) => unreachable!("a single rank cannot have an uneven placement"),
        }
    }

    fn on_cpu(cores: Cores, why: Option<String>) -> Self {
        Self {
            backend: Backend::Cpu,
            id: DeviceId::Cpu,
            why,
            facts: BTreeMap::from([("instructions".into(), cores.path.name().into())]),
            note: None,
            fault: None,
            sum_order_varies: false,
            cores,
            nccl: None,
            gpu: None,
        }
    }

    /// Describes a rank's device without opening it. It is for a job in which some rank has no GPU,
    /// and which will therefore fail the roll call check.
    fn unopened(cores: Cores, assignment: Result<GpuAssignment, String>) -> Self {
        let mut device = Self::on_cpu(cores, None);
        device.backend = Backend::Cuda;
        match assignment {
            Ok(assignment) => device.id = DeviceId::Gpu(assignment.uuid),
            Err(why) => (device.id, device.why) = (DeviceId::NoGpu, Some(why)),
        }
        device
    }

    fn on_gpu(cores: Cores, assignment: &GpuAssignment, backend: BackendChoice) -> Result<Self> {
        let health = Health::watch(&assignment.uuid).into();
        let gpu = with_cpu_hint(Gpu::open(assignment.ordinal), backend)?;
        Ok(Self {
            backend: Backend::Cuda,
            id: DeviceId::Gpu(assignment.uuid.clone()),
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

    /// Returns the CPU kernels, which a GPU run can use as an independent reference.
    pub fn cpu(&self, numerics: Numerics) -> Box<dyn Kernels> {
        Box::new(Cpu { cores: self.cores.clone(), numerics })
    }

    /// Returns NCCL's all-reduce, or `None` if sums go through host memory and MPI.
    pub fn reducer(&self) -> Option<&dyn Reducer> {
        self.nccl.as_ref().map(|nccl| nccl as _)
    }

    /// Returns a function that reports the GPU's health and NCCL's log after a failure. Any thread
    /// may call it, because it makes no CUDA call that a stuck GPU could block.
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

/// Adds a hint about `--backend cpu` to an error, if the user did not ask for CUDA.
fn with_cpu_hint<T>(result: Result<T>, backend: BackendChoice) -> Result<T> {
    result.map_err(|error| match backend {
        BackendChoice::Auto => anyhow!("{error:#}; to leave the GPU unused, pass --backend cpu"),
        _ => error,
    })
}

pub fn versions() -> String {
    let cuda = cuda::driver().map_or("driver not found".into(), |version| version.to_string());
    format!("CUDA {cuda}, NCCL {}", nccl::version().unwrap_or("not found".into()))
}
