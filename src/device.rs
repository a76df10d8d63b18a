//! The device on which one process computes the reference for another engine.

use anyhow::{Result, bail};
use tpgate_evidence::Backend;
use tpgate_manifest::options::BackendChoice;
use tpgate_runtime::{comm::Peers, cores, device::Device};

pub struct ReferenceDevice {
    pub device: Device,
    /// How many cores compute, unless a GPU does.
    pub cores: Option<usize>,
}

impl ReferenceDevice {
    pub fn open(backend: BackendChoice) -> Result<Self> {
        let cores = cores::for_single_process()?;
        let threads = cores.threads();
        Self::of(Device::for_single_process(cores, backend)?, threads)
    }

    /// Every rank must call this together.
    pub fn for_rank(peers: &Peers, backend: BackendChoice) -> Result<Self> {
        let cores = cores::for_rank(peers)?;
        let threads = cores.threads();
        Self::of(Device::for_worker(peers, cores, backend)?, threads)
    }

    fn of(device: Device, threads: usize) -> Result<Self> {
        if let Some(fault) = &device.fault {
            bail!("{}: {fault}; use another GPU, or pass --backend cpu", device.id);
        }
        let cores = (device.backend == Backend::Cpu).then_some(threads);
        Ok(Self { cores, device })
    }
}
