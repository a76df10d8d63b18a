//! The records that ranks write during a run, and the code that stores and reads them. This crate
//! does not decide whether a run passed; the judge does.

pub mod audit;
pub mod bounds;
pub mod capture;
pub mod cause;
mod collective;
pub mod experts;
mod finding;
pub mod folder;
pub mod golden;
mod journal;
pub mod measurement;
mod names;
mod number;
mod older;
mod oracle;
pub mod probe;
pub mod rank_log;
mod receipt;
mod records;
pub mod rounding;
pub mod served;
mod soak;
pub mod statistic;
pub mod tap;
pub mod trace;
pub mod trace_journal;
pub mod traced;
mod window;

pub use collective::{AllToAll, Call, Leg, Probe, ProbeCall, Reduction, USUAL_SIZES};
pub use finding::{Finding, FindingKind};
pub use journal::Journal;
pub use names::{Backend, DeviceId, RunId};
pub use number::Real;
pub use oracle::{Oracle, Task, Thresholds};
pub use receipt::Receipt;
pub use records::*;
use serde::{Deserialize, Serialize};
pub use soak::Soak;
use tpgate_base::{digest::Digest, ids::Rank, progress::Progress};
pub use window::{ChunkSchedule, Peaks, Recheck, Split, Sum, Window};

/// The format version in which a run folder and its journals are written. Older ones are converted.
pub const SCHEMA: u32 = 3;

/// One line of a journal. The lines after a `Model`, `Case` or `Run` event belong to that model,
/// case or run.
#[derive(Clone, Debug, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    Hello(Hello),
    Agenda(Agenda),
    Link(Vec<Probe>),
    Model(Box<ModelRecord>),
    Weights(WeightsRecord),
    /// A case of the soak follows, which the agenda could not list.
    SoakCase(PlannedCase),
    Case(Box<CaseRecord>),
    Run(usize),
    Receipt(Receipt),
    Window(Window),
    #[serde(rename = "review")]
    Recheck(Recheck),
    Trace(trace::Trace),
    Output(Output),
    /// The collective call that each rank was making, recorded when the calls did not match.
    OutOfStep(Vec<Call>),
    /// An error from the device or a library.
    Runtime(String),
    CaseEnd {},
    Done {
        /// The [`Event::add_to_order`] digest of the records that the rank sent before this one.
        /// The seal cannot stand in for it, since the collector makes the seal from what arrived.
        order: Option<Digest>,
    },
}

impl Event {
    /// Extends a digest of which records were sent, and in what order. It leaves out their values,
    /// which the checks judge, and errors, which any thread may send.
    pub fn add_to_order(&self, order: Digest) -> Digest {
        let (name, position) = match self {
            Self::Runtime(_) | Self::Done { .. } => return order,
            Self::Trace(trace) => (trace.module.as_str(), trace.start),
            Self::Window(window) => ("", window.positions.start),
            Self::Case(case) => (case.name.as_str(), 0),
            _ => ("", 0),
        };
        let kind: &str = self.into();
        order.then(Digest::of(format!("{kind} {name} {position}").as_bytes()).0)
    }
}

/// The destination to which a rank sends its evidence.
pub trait Sink {
    fn record(&self, event: Event);
    /// Adds a file to the run folder.
    fn attach(&self, name: &str, bytes: &[u8]);
}

/// How a run ended early, as seen from outside the ranks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Incident {
    pub kind: IncidentKind,
    pub ranks: Vec<Rank>,
    /// Each rank's last heartbeat.
    pub progress: Vec<Option<Progress>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IncidentKind {
    /// The rank's connection to the collector closed.
    Died,
    /// The rank sent no heartbeat for this many seconds.
    Silent(f64),
    /// The rank sent heartbeats but made no progress for this many seconds, although it was not
    /// waiting for another rank.
    Stalled(f64),
    /// The ranks have been waiting in a collective call for this many seconds.
    Deadlock(f64),
    NeverStarted(String),
    /// The named ranks received this signal. If no rank is named, the supervisor received it.
    Signalled(String),
    /// `mpirun` or `srun` ended in this way while its ranks still ran.
    LauncherEnded(String),
    /// The collector has not closed the run folder: it died, or the run is still going.
    Unfinished,
}

/// Everything that the judge is given about one run.
pub struct Evidence {
    pub id: RunId,
    pub world: usize,
    pub incident: Option<Incident>,
    pub journals: Vec<Journal>,
    pub soak: Option<Soak>,
}
