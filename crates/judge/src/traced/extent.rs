//! Finds how much of a tapped run all its ranks have recorded.

use tpgate_base::{ids::Rank, text::ranks};
use tpgate_evidence::{
    Finding, FindingKind,
    tap::{Extent, Stages},
};

use super::Run;

/// The rows that every journal has. A rank that saw fewer tokens than another must have a reason,
/// and is blamed if not. Returns `None` unless a tap that stores tensors wrote the journals.
pub fn common(run: &mut Run) -> Option<Extent> {
    let taps = || run.journals.iter().filter_map(|(&rank, it)| Some((rank, it, it.tap.as_ref()?)));
    let served = taps().map(|(.., tap)| (tap.ending.served.tokens, tap.ending.served.steps));
    let (most_tokens, most_steps) = served.max()?;
    // Ranks wait for each other in every step, so a signal leaves them at most one apart. Each
    // further stage of a pipeline may be at a step of its own, with one more on its way there.
    let apart = (2 * Stages(&run.taps()).count()).saturating_sub(1);
    let short = taps().filter(|(_, journal, tap)| {
        let was_signalled = (tap.ending.interrupted || tap.ending.open)
            && tap.ending.served.steps.saturating_add(apart) >= most_steps;
        let has_failed = journal.is_unsealed || !journal.errors.is_empty();
        // A recording of the cache is written by another thread, which may be any way behind.
        let is_behind = tap.ending.lost.is_some()
            || tap.cache.is_some() && (tap.ending.open || tap.ending.interrupted);
        let has_reason =
            tap.has_stopped || is_behind || was_signalled || has_failed || journal.is_growing;
        tap.ending.served.tokens < most_tokens && !has_reason
    });
    let short: Vec<Rank> = short.map(|(rank, ..)| rank).collect();
    if !short.is_empty() {
        let message = format!(
            "{} of {} recorded fewer tokens than the {most_tokens} that another rank did",
            ranks(&short),
            run.label
        );
        run.findings.push(Finding::new(FindingKind::MissingEvidence, short, message));
    }
    Some(Extent::common(&run.taps()))
}
