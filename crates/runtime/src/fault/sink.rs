//! Faults in the evidence that a rank reports.

use tpgate_base::ids::Rank;
use tpgate_evidence::{DeviceId, Event, Sink};
use tpgate_manifest::fault::{Fault, Kind};

/// Wraps a rank's evidence sink to inject the faults that need no model: `silent` and `shared_gpu`.
pub struct FaultySink<'a> {
    sink: &'a dyn Sink,
    kind: Option<Kind>,
}

impl<'a> FaultySink<'a> {
    pub fn new(sink: &'a dyn Sink, fault: Option<&Fault>, rank: Rank, world: usize) -> Self {
        // Sharing a GPU takes two ranks, so the fault affects the named rank and the next one.
        let next = |fault: &Fault| fault.rank.is_some_and(|named| named.next(world) == rank);
        let kind = fault.and_then(|fault| match fault.kind {
            Kind::Silent if fault.affects(rank) => Some(Kind::Silent),
            Kind::SharedGpu if world > 1 && (fault.affects(rank) || next(fault)) => {
                Some(Kind::SharedGpu)
            }
            _ => None,
        });
        Self { sink, kind }
    }

    pub fn fired(&self) -> bool {
        self.kind.is_some()
    }

    pub fn is_silent(&self) -> bool {
        self.kind == Some(Kind::Silent)
    }

    /// Returns the device that this rank reports.
    pub fn device(&self, correct: &DeviceId) -> DeviceId {
        match self.kind {
            Some(Kind::SharedGpu) => DeviceId::Gpu("GPU-shared".to_owned()),
            _ => correct.clone(),
        }
    }
}

impl Sink for FaultySink<'_> {
    fn record(&self, event: Event) {
        if !self.is_silent() {
            self.sink.record(event);
        }
    }

    fn attach(&self, name: &str, bytes: &[u8]) {
        if !self.is_silent() {
            self.sink.attach(name, bytes);
        }
    }
}
