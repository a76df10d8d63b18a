//! Finds how much of a tapped run all its ranks have recorded.

use tpgate_base::{ids::Rank, text::ranks};
use tpgate_evidence::{Finding, FindingKind, tap::Extent};

use super::Run;

/// The rows that every journal has. A rank that has fewer than another must have a reason, and is
/// blamed if not. Returns `None` unless a tap that stores tensors wrote the journals.
pub fn common(run: &mut Run) -> Option<Extent> {
    let taps = || run.journals.iter().filter_map(|(&rank, it)| Some((rank, it, it.tap.as_ref()?)));
    let rows = taps().map(|(.., tap)| tap.rows()).min()?;
    let (most_rows, most_steps) = taps().map(|(.., tap)| (tap.rows(), tap.steps.len())).max()?;
    let is_cut = taps().any(|(_, journal, tap)| {
        tap.stopped.is_some() || tap.ending.interrupted || journal.is_unsealed || tap.rows() > rows
    });
    let short = taps().filter(|(_, journal, tap)| {
        // Ranks wait for each other in every step, so a signal leaves them at most one apart.
        let was_signalled = tap.ending.interrupted && tap.steps.len() + 1 >= most_steps;
        let has_failed = journal.is_unsealed || !journal.errors.is_empty();
        tap.rows() < most_rows && !(tap.stopped.is_some() || was_signalled || has_failed)
    });
    let short: Vec<Rank> = short.map(|(rank, ..)| rank).collect();
    if !short.is_empty() {
        let message = format!(
            "{} of {} recorded fewer tokens than the {most_rows} that another rank did",
            ranks(&short),
            run.label
        );
        run.findings.push(Finding::new(FindingKind::MissingEvidence, short, message));
    }
    Some(Extent { rows, is_cut })
}
