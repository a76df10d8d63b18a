//! What an engine's logs say, in a size that does not grow with their length.

use std::{collections::BTreeMap, fmt, rc::Rc};

use tpgate_base::{
    digest::Digest,
    ids::{Rank, TokenId},
    vote::Vote,
};

use crate::DeviceId;

/// A line of a log.
#[derive(Clone, Debug)]
pub struct Spot {
    pub file: Rc<str>,
    pub line: usize,
}

impl fmt::Display for Spot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

/// How often one rank said one thing.
#[derive(Clone, Debug)]
pub struct Seen {
    pub count: usize,
    pub last_run: usize,
    pub first: Spot,
}

/// Each different statement once, with who made it. `None` stands for lines with no rank.
pub struct Tally<T> {
    pub entries: BTreeMap<T, BTreeMap<Option<Rank>, Seen>>,
    /// The first line that there was no room for. It was not judged, so the gate fails.
    pub overflow: Option<Spot>,
    bytes: usize,
}

impl<T> Default for Tally<T> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), overflow: None, bytes: 0 }
    }
}

impl<T: Ord> Tally<T> {
    const MAX_BYTES: usize = 32 << 20;
    /// A map's smallest node, and one more rank in it.
    const STATEMENT_BYTES: usize = 1024;
    const RANK_BYTES: usize = 96;

    /// `size` is the length of the statement's text.
    pub fn add(&mut self, said: T, size: usize, rank: Option<Rank>, run: usize, at: &Spot) {
        let cost = match self.entries.get_mut(&said).map(|ranks| ranks.get_mut(&rank)) {
            Some(Some(seen)) => {
                (seen.count, seen.last_run) = (seen.count + 1, seen.last_run.max(run));
                return;
            }
            Some(None) => Self::RANK_BYTES,
            None => Self::STATEMENT_BYTES + size,
        };
        if self.bytes + cost > Self::MAX_BYTES {
            self.overflow.get_or_insert_with(|| at.clone());
            return;
        }
        self.bytes += cost;
        let seen = Seen { count: 1, last_run: run, first: at.clone() };
        self.entries.entry(said).or_default().insert(rank, seen);
    }
}

/// A receipt, less the fields that differ between good ranks and good repeats.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Prefill {
    pub tokens: usize,
    pub launches: usize,
    pub max_chunk: usize,
    pub own: Option<Own>,
}

/// The fields that only `[tpgate.prefill]` has. The case's name is as `text::word` gives it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Own {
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
pub enum Flaw {
    /// A receipt that is cut short, or has other output in it.
    TornReceipt,
    /// A receipt whose prefix is unlike the others', or names another rank than it does itself.
    StrayReceipt,
    TornAnswer,
    /// The device or a library reported an error.
    Error,
    /// A launcher reported a rank's death, which may follow from another flaw.
    Death,
}

pub struct Flawed {
    pub flaw: Flaw,
    pub rank: Option<Rank>,
    pub at: Spot,
    pub text: String,
}

#[derive(Default)]
pub struct Log {
    /// How many lines were read, whatever they hold.
    pub lines: usize,
    pub receipts: Tally<Prefill>,
    /// Hosts and devices.
    pub seats: Tally<(String, DeviceId)>,
    pub cache_rows: Tally<usize>,
    pub answers: Tally<Answer>,
    /// The first few of each kind, in the order of the log.
    pub flaws: Vec<Flawed>,
    /// The first mention of a receipt that is not one: on stdout, or within other text.
    pub echo: Option<Spot>,
}

impl Log {
    /// The world size that most of our own receipts give.
    pub fn stated_world(&self) -> Option<usize> {
        let stated = self.receipts.entries.iter();
        let ballots =
            stated.filter_map(|(said, ranks)| Some((said.own.as_ref()?.world, ranks.len())));
        Vote::weighted(ballots).leader().copied()
    }

    /// Whether there are receipts that have a rank and do not say of how many.
    pub fn needs_world(&self) -> bool {
        let mut foreign = self.receipts.entries.iter().filter(|(said, _)| said.own.is_none());
        foreign.any(|(_, ranks)| ranks.keys().any(Option::is_some))
    }
}
