//! A finding describes one fault and where it occurred. The type is defined here, and not in the
//! judge, because a run folder stores findings.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tpgate_base::ids::{Layer, Op, Rank, Site};

use super::Check;

/// What is wrong. Code that treats findings differently matches on this, and never on a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FindingKind {
    /// A rank never reported, or stopped reporting.
    RankMissing,
    /// The ranks are there, but a check was not given the records that it needs.
    MissingEvidence,
    /// A journal or a log is cut short, edited, doubled or from another run.
    UntrustedEvidence,
    WrongWorldSize,
    /// The ranks were given different cases or flags, or are on different back ends.
    SetupDiffers,
    NoGpu,
    SharedGpu,
    /// A receipt is for another rank, case or run.
    WrongReceipt,
    RankDied,
    /// A rank sends no heartbeat, or makes no progress.
    RankHung,
    /// A signal or the launcher ended the job.
    Interrupted,

    WrongPrompt,
    /// The tier requires a golden or an expected prompt, and the case has neither.
    NoPromptOracle,
    /// The ranks read different settings or oracles for one case.
    SettingsDiffer,

    WrongChunks,
    WrongKvCache,

    ConfigDiffers,
    /// A rank's copy of the checkpoint is not the expected one.
    WrongCheckpoint,
    /// A rank's loaded shard is not what its checkpoint gives.
    WrongShard,

    /// An all-reduce gave a wrong result.
    WrongSum,
    /// A token did not reach each of its experts once, or did not come back as it should.
    WrongDispatch,
    /// The ranks made different collective calls.
    OutOfStep,
    Deadlock,

    /// A rank's partial is too far from the reference, or its routing is wrong.
    WrongPartial,
    /// Two traces that should agree do not.
    TraceDiffers,

    /// Ranks, repeats or two runs gave different outputs.
    OutputDiffers,
    /// The output is malformed, or its own sampling settings rule it out.
    InvalidOutput,
    /// The output misses its golden or its expected continuation.
    WrongOutput,

    /// The device or a library reported an error.
    RuntimeError,
    /// This check missed an injected fault, or blamed it wrongly.
    ControlFailed(Check),
}

impl FindingKind {
    /// The check under which the reports list it.
    pub fn check(self) -> Check {
        use FindingKind::*;
        match self {
            RankMissing | MissingEvidence | UntrustedEvidence | WrongWorldSize | SetupDiffers
            | NoGpu | SharedGpu | WrongReceipt | RankDied | RankHung | Interrupted => {
                Check::RollCall
            }
            WrongPrompt | NoPromptOracle | SettingsDiffer => Check::Prompt,
            WrongChunks | WrongKvCache => Check::Chunks,
            ConfigDiffers | WrongCheckpoint | WrongShard => Check::Weights,
            WrongSum | WrongDispatch | OutOfStep | Deadlock => Check::Collective,
            WrongPartial | TraceDiffers => Check::Parity,
            OutputDiffers | InvalidOutput | WrongOutput => Check::Output,
            RuntimeError => Check::Runtime,
            ControlFailed(check) => check,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    /// The stored formats have no kind, so this is `None` for a finding that was read back.
    #[serde(skip)]
    pub kind: Option<FindingKind>,
    pub check: Check,
    pub case: Option<String>,
    /// The ranks at fault, in ascending order.
    pub ranks: Vec<Rank>,
    /// The data-parallel replica within which those ranks are numbered.
    #[serde(default)]
    pub replica: Option<usize>,
    pub layer: Option<Layer>,
    pub op: Option<Op>,
    /// The expert, where the evidence names one.
    pub expert: Option<usize>,
    pub chunk: Option<usize>,
    pub token_index: Option<usize>,
    /// The first line gives the cause, and the other lines give the evidence. Control characters in
    /// text that came from the user are escaped.
    pub message: String,
}

impl Finding {
    pub fn new(kind: FindingKind, ranks: impl IntoIterator<Item = Rank>, message: String) -> Self {
        let mut ranks: Vec<Rank> = ranks.into_iter().collect();
        ranks.sort();
        ranks.dedup();
        Self {
            kind: Some(kind),
            check: kind.check(),
            case: None,
            ranks,
            replica: None,
            layer: None,
            op: None,
            expert: None,
            chunk: None,
            token_index: None,
            message,
        }
    }

    pub fn at(self, site: Site) -> Self {
        Self { layer: site.layer, op: Some(site.op), ..self }
    }

    pub fn at_token(self, index: usize) -> Self {
        Self { token_index: Some(index), ..self }
    }

    pub fn site(&self) -> Option<Site> {
        Some(Site { layer: self.layer, op: self.op? })
    }

    pub fn cause(&self) -> &str {
        self.message.lines().next().unwrap_or_default()
    }
}
