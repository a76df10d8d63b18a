//! Finds the errors and kills that ended a run's ranks. What they had recorded until then can be
//! trusted.

use tpgate_base::{
    ids::Rank,
    text::{printable, ranks},
};
use tpgate_evidence::{Finding, FindingKind};

use super::Run;
use crate::verdict::UsersText;

/// Words that say what went wrong, and that can be shown from an error that may quote a request.
const TELLING: [&str; 10] = [
    "CUDA error",
    "Connection closed by peer",
    "Connection reset by peer",
    "Disk quota exceeded",
    "NCCL error",
    "No space left on device",
    "device-side assert",
    "illegal memory access",
    "out of memory",
    "timed out",
];

/// An error's type, and any telling words of its text.
fn without_quotes(error: &str) -> String {
    let is_type = |start: &&str| {
        start.len() <= 80 && (start.contains(" raised ") || start.starts_with("the tap stopped"))
            || start.chars().all(|c| c.is_ascii_alphabetic())
    };
    let kind = error.split_once(": ").map(|(start, _)| start).filter(is_type);
    let lower = error.to_lowercase();
    let words = TELLING.into_iter().filter(|words| lower.contains(&words.to_lowercase()));
    let shown = Vec::from_iter(kind.into_iter().chain(words)).join(": ");
    format!("{}\nits text may quote a request; --show-text shows it", printable(&shown))
}

impl Run {
    pub(crate) fn endings(&self, text: UsersText) -> Vec<Finding> {
        let label = &self.label;
        let killed = self.journals.iter().filter(|(_, journal)| journal.is_unsealed);
        let killed: Vec<Rank> = killed.map(|(rank, _)| *rank).collect();
        let unsealed = (!killed.is_empty()).then(|| {
            let message = format!(
                "{} of {label} left a journal with no seal, so it was cut short\n\
                 the engine was killed or is still running, or the file is incomplete",
                ranks(&killed)
            );
            Finding::new(FindingKind::UntrustedEvidence, killed, message)
        });
        let errors = self.journals.iter().filter_map(|(&rank, journal)| {
            let error = journal.errors.first()?;
            let is_hidden = self.is_tapped && text == UsersText::Hidden;
            let error = if is_hidden { without_quotes(error) } else { printable(error) };
            let message = format!("rank {rank} of {label} met an error: {error}");
            Some(Finding::new(FindingKind::RuntimeError, [rank], message))
        });
        // An engine that is being stopped kills workers in any state, but none records an error.
        let died = self.taps_by_rank().filter(|(_, tap)| tap.ending.open && tap.ending.interrupted);
        let died: Vec<Rank> = died.map(|(rank, _)| rank).collect();
        let others_failed = self.journals.values().any(|journal| !journal.errors.is_empty());
        let died = (others_failed && !died.is_empty()).then(|| {
            let message = format!("{} of {label} died during a step", ranks(&died));
            Finding::new(FindingKind::RankDied, died, message)
        });
        let unrecorded = self.taps().into_iter().find_map(|tap| tap.unrecorded.as_ref());
        let unrecorded = unrecorded.map(|why| {
            let message = printable(&format!("the engine went on unrecorded: {why}"));
            Finding::new(FindingKind::MissingEvidence, [], message)
        });
        let crashes = self.crashes.iter().map(|(rank, file)| {
            let message = format!("rank {rank} crashed; its stack is in {}", file.display());
            Finding::new(FindingKind::RankDied, [*rank], printable(&message))
        });
        let deaths = crashes.chain(unsealed).chain(died);
        deaths.chain(errors).chain(unrecorded).collect()
    }
}
