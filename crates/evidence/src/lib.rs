//! What ranks record. Nothing here decides whether it is good.

pub mod bounds;
pub mod capture;
mod collective;
mod finding;
pub mod folder;
pub mod golden;
pub mod import;
mod journal;
pub mod log;
mod measure;
mod names;
mod number;
mod oracle;
pub mod rank_log;
mod receipt;
mod records;
pub mod trace;
pub mod trace_journal;

pub use collective::{Call, Probe, Reduction};
pub use finding::{Finding, FindingKind};
pub use journal::Journal;
pub use measure::{Parity, Recheck, Schedule, Series, Split, Sum, Window};
pub use names::{Backend, DeviceId, RunId};
pub use number::Real;
pub use oracle::{Oracle, Task, Thresholds};
pub use receipt::Receipt;
pub use records::*;
use serde::{Deserialize, Serialize};
use tpgate_base::{ids::Rank, progress::Progress};

/// The version of a run folder and of its journals.
pub const SCHEMA: u32 = 1;

/// One line of a journal. `Model`, `Case` and `Run` each open a scope for the lines after them.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    Hello(Hello),
    Agenda(Agenda),
    Link(Vec<Probe>),
    Model(Box<ModelRecord>),
    Weights(WeightsRecord),
    Case(Box<CaseRecord>),
    Run(usize),
    Receipt(Receipt),
    Window(Window),
    #[serde(rename = "review")]
    Recheck(Recheck),
    Trace(trace::Trace),
    Output(Output),
    /// Every rank's call, when they were not all the same.
    OutOfStep(Vec<Call>),
    /// An error from the device or a library.
    Runtime(String),
    CaseEnd {},
    Done {},
}

/// Where a rank's evidence goes.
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
    /// The connection closed.
    Died,
    /// No heartbeat for this many seconds.
    Silent(f64),
    /// Heartbeats but no work, and not waiting for anyone.
    Stalled(f64),
    /// Every rank has been waiting for this long.
    Deadlock(f64),
    NeverStarted(String),
    /// This signal arrived; at the supervisor if no rank is named.
    Signalled(String),
    /// `mpirun` or `srun` ended in this way while its ranks still ran.
    LauncherEnded(String),
    /// The keeper of the run folder did not live to finish it.
    Unfinished,
}

/// All that the judge is given.
pub struct Evidence {
    pub id: RunId,
    pub world: usize,
    pub incident: Option<Incident>,
    pub journals: Vec<Journal>,
}
