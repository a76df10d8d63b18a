//! Reads a GPU's health from NVML: its ECC memory errors and the driver's Xid errors.

use std::sync::{LazyLock, Mutex};

use nvml_wrapper::{
    Device, EventSet, Nvml,
    bitmasks::event::EventTypes,
    enum_wrappers::device::{EccCounter, MemoryError},
    enums::event::XidError,
    error::NvmlError,
};
use tpgate_base::sync::lock;

static NVML: LazyLock<Result<Nvml, NvmlError>> = LazyLock::new(Nvml::init);

/// The maximum number of Xid errors to read for one report. A failing GPU can produce them
/// endlessly.
const MAX_XIDS: usize = 64;

pub struct Health {
    gpu: Result<Device<'static>, String>,
    /// NVML keeps no history of Xids, so they are collected from the start of the run.
    xids: Mutex<Result<(EventSet<'static>, Vec<String>), String>>,
}

impl Health {
    pub fn watch(uuid: &str) -> Self {
        let gpu = NVML.as_ref().map_err(ToString::to_string);
        let gpu = gpu.and_then(|nvml| nvml.device_by_uuid(uuid).map_err(|e| e.to_string()));
        let xids = gpu.as_ref().map_err(Clone::clone).and_then(|gpu| {
            let set = gpu.nvml().create_event_set().map_err(|error| error.to_string())?;
            let set = gpu.register_events(EventTypes::CRITICAL_XID_ERROR, set);
            Ok((set.map_err(|failed| failed.error.to_string())?, Vec::new()))
        });
        Self { gpu, xids: Mutex::new(xids) }
    }

    pub fn report(&self) -> String {
        let gpu = match &self.gpu {
            Ok(gpu) => gpu,
            Err(why) => return format!("ECC and Xid state: NVML does not give it ({why})\n"),
        };
        let ecc = |kind| match gpu.total_ecc_errors(kind, EccCounter::Volatile) {
            Ok(count) => count.to_string(),
            Err(why) => format!("unknown ({why})"),
        };
        let xids = match &mut *lock(&self.xids) {
            Ok((set, seen)) => {
                let events = std::iter::from_fn(|| set.wait(0).ok()).take(MAX_XIDS);
                seen.extend(events.map(|event| match event.event_data {
                    Some(XidError::Value(xid)) => xid.to_string(),
                    _ => "unnumbered".into(),
                }));
                if seen.is_empty() { "none".into() } else { seen.join(", ") }
            }
            Err(why) => format!("unknown ({why})"),
        };
        format!(
            "Corrected ECC errors since the driver loaded: {}\n\
             Uncorrected ECC errors since the driver loaded: {}\n\
             Xid errors during this run: {xids}\n",
            ecc(MemoryError::Corrected),
            ecc(MemoryError::Uncorrected)
        )
    }
}
