//! The device on which one process computes the reference for another engine.

use anyhow::{Result, bail};
use tpgate_evidence::Backend;
use tpgate_manifest::options::BackendChoice;
use tpgate_runtime::{comm::Peers, cores, device::Device};

pub struct ReferenceDevice {
    pub device: Device,
    /// Whether to compute several requests at once, which suits a CPU's cores.
    pub in_parallel: bool,
}

impl ReferenceDevice {
    pub fn open(backend: BackendChoice) -> Result<Self> {
        let cores = cores::for_single_process()?;
        let has_threads = cores.threads() > 1;
        Self::of(Device::for_single_process(cores, backend)?, has_threads)
    }

    /// Every rank must call this together.
    pub fn for_rank(peers: &Peers, backend: BackendChoice) -> Result<Self> {
        let cores = cores::for_rank(peers)?;
        let has_threads = cores.threads() > 1;
        Self::of(Device::for_worker(peers, cores, backend)?, has_threads)
    }

    fn of(device: Device, has_threads: bool) -> Result<Self> {
        if let Some(fault) = &device.fault {
            bail!("{}: {fault}; use another GPU, or pass --backend cpu", device.id);
        }
        Ok(Self { in_parallel: has_threads && device.backend == Backend::Cpu, device })
    }
}
