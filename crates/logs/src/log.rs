//! A summary of what an engine's logs report. Its size is bounded, however long the logs are.

use std::{collections::BTreeMap, fmt, rc::Rc};

use tpgate_base::{
    digest::Digest,
    ids::{Rank, TokenId},
    vote::Vote,
};

use tpgate_evidence::DeviceId;

/// The file name and line number of a line in a log.
#[derive(Clone, Debug)]
pub struct LogLocation {
    pub file: Rc<str>,
    pub line: usize,
}

impl fmt::Display for LogLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

/// How often one rank logged one value, and where it first did.
#[derive(Clone, Debug)]
pub struct Occurrences {
    pub count: usize,
    pub last_run: usize,
    pub first: LogLocation,
}

/// Each distinct value that was logged, with the ranks that logged it. Lines that have no rank are
/// counted under `None`.
pub struct ValueCounts<T> {
    pub entries: BTreeMap<T, BTreeMap<Option<Rank>, Occurrences>>,
    /// The first line that was dropped to stay within the memory limit. That line was not judged,
    /// so the gate fails.
    pub overflow: Option<LogLocation>,
    bytes: usize,
}

impl<T> Default for ValueCounts<T> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), overflow: None, bytes: 0 }
    }
}

impl<T: Ord> ValueCounts<T> {
    const MAX_BYTES: usize = 32 << 20;
    /// The estimated memory for a new value, which is mostly the smallest node of its map.
    const VALUE_BYTES: usize = 1024;
    /// The estimated memory for one more rank under a known value.
    const RANK_BYTES: usize = 96;

    /// Counts one occurrence of `value`. `size` is the length of its text in bytes.
    pub fn add(&mut self, value: T, size: usize, rank: Option<Rank>, run: usize, at: &LogLocation) {
        let cost = match self.entries.get_mut(&value).map(|ranks| ranks.get_mut(&rank)) {
            Some(Some(occurrences)) => {
                (occurrences.count, occurrences.last_run) =
                    (occurrences.count + 1, occurrences.last_run.max(run));
                return;
            }
            Some(None) => Self::RANK_BYTES,
            None => Self::VALUE_BYTES + size,
        };
        if self.bytes + cost > Self::MAX_BYTES {
            self.overflow.get_or_insert_with(|| at.clone());
            return;
        }
        self.bytes += cost;
        let occurrences = Occurrences { count: 1, last_run: run, first: at.clone() };
        self.entries.entry(value).or_default().insert(rank, occurrences);
    }
}

/// A receipt, without the fields that differ between ranks and between repeats of a correct run.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Prefill {
    pub tokens: usize,
    /// The number of launches and the size of the largest, if the line gives them.
    pub chunks: Option<(usize, usize)>,
    pub tpgate: Option<TpgateFields>,
}

/// The fields that only a `[tpgate.prefill]` receipt has. The case's name is percent-encoded by
/// `text::word`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TpgateFields {
    pub case: String,
    pub world: usize,
    pub kv_rows: usize,
    pub digest: Digest,
}

/// The engine's JSON result.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Answer {
    pub token_ids: Option<Vec<TokenId>>,
    pub text: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ProblemKind {
    /// A receipt that is cut short, or has other output in it.
    TornReceipt,
    /// A receipt whose launcher prefix is of another kind than that of the file's first receipt, or
    /// whose own `rank=` field disagrees with the rank of its line.
    MismatchedPrefix,
    /// A JSON result that has `token_ids` but cannot be parsed.
    TornAnswer,
    /// The engine, a library, the device or the kernel reported an error.
    Error,
    /// A process or the job ended badly, which may be the result of another problem.
    RankDeath,
}

pub struct Problem {
    pub kind: ProblemKind,
    pub rank: Option<Rank>,
    pub at: LogLocation,
    pub text: String,
    /// Whether it is beyond doubt, even if the job exited with 0.
    pub is_certain: bool,
}

#[derive(Default)]
pub struct Log {
    /// How many lines were read, whatever they hold.
    pub lines: usize,
    pub receipts: ValueCounts<Prefill>,
    /// Lines that stand in for the receipts of an engine that prints none, the most telling first.
    pub(crate) other_receipts: [ValueCounts<Prefill>; 2],
    /// The number of prefill launches, where that has a line of its own.
    pub launches: ValueCounts<usize>,
    /// The ids that were fed, where the engine lists them.
    pub prompt_ids: ValueCounts<Vec<TokenId>>,
    /// The host and device that each rank's receipts name.
    pub devices: ValueCounts<(String, DeviceId)>,
    pub cache_rows: ValueCounts<usize>,
    pub answers: ValueCounts<Answer>,
    /// The problems in log order. Only each rank's first of a kind is kept, up to a limit.
    pub problems: Vec<Problem>,
    /// The first text that looks like a receipt but is not counted, because it is on stdout or is
    /// quoted within other text.
    pub quoted_receipt: Option<LogLocation>,
    pub(crate) ended_after_receipts: bool,
    pub(crate) passed_before_receipts: bool,
}

impl Log {
    /// Whether a line shows that the job ended well. One that comes before a receipt is about an
    /// earlier step.
    pub fn shows_clean_ending(&self) -> bool {
        self.ended_after_receipts || self.passed_before_receipts
    }

    /// The world size that most of the `[tpgate.prefill]` receipts state.
    pub fn stated_world(&self) -> Option<usize> {
        let stated = self.receipts.entries.iter();
        let ballots =
            stated.filter_map(|(value, ranks)| Some((value.tpgate.as_ref()?.world, ranks.len())));
        Vote::weighted(ballots).leader().copied()
    }

    /// Whether some receipt has a rank but no world size, so that the user has to give the size.
    pub fn needs_world(&self) -> bool {
        let mut trtmc = self.receipts.entries.iter().filter(|(value, _)| value.tpgate.is_none());
        trtmc.any(|(_, ranks)| ranks.keys().any(Option::is_some))
    }
}
