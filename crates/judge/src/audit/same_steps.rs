//! Checks that the ranks of a tapped run worked on the same tokens, step by step.

use tpgate_base::{
    text::{printable, ranks},
    vote::Vote,
};
use tpgate_evidence::{
    Finding, FindingKind,
    tap::{Segment, Stages},
};

use crate::traced::Run;

/// A step's first row and its segments, and whether the budget may have cut those short.
struct Batch<'a>(usize, &'a [Segment], bool);

impl PartialEq for Batch<'_> {
    fn eq(&self, other: &Self) -> bool {
        let agree = |(a, b): (&Segment, &Segment)| {
            let same_tokens = a.tokens.iter().zip(&b.tokens).all(|(a, b)| a == b);
            a == b || self.2 && (&a.request, a.start) == (&b.request, b.start) && same_tokens
        };
        (self.0, self.1.len()) == (other.0, other.1.len()) && self.1.iter().zip(other.1).all(agree)
    }
}

pub fn check(run: &Run) -> Option<Finding> {
    let taps = || run.taps_by_rank();
    let untrusted = |blamed: &[_], message| {
        Some(Finding::new(FindingKind::UntrustedEvidence, blamed.to_vec(), message))
    };
    // The budget may leave different steps on different ranks. Otherwise only the last can differ.
    let has_gaps = taps().any(|(_, tap)| tap.has_gaps());
    let (_, shortest) = taps().min_by_key(|(_, tap)| tap.steps.len())?;
    for (step, own) in shortest.steps.iter().enumerate() {
        let ballots = taps().filter_map(|(rank, tap)| {
            let other = if has_gaps { tap.step_from(own.first_row)? } else { &tap.steps[step] };
            Some((rank, Batch(other.first_row, &other.segments, has_gaps)))
        });
        let vote = Vote::of(ballots);
        let Some(dissent) = vote.dissent() else { continue };
        let (odd, usual) = (ranks(dissent.minority), ranks(dissent.majority));
        let place = |it: &Segment| (it.request.clone(), it.start, it.tokens.len());
        let mut pairs = dissent.odd.1.iter().zip(dissent.usual.1);
        let other_token =
            pairs.find(|(a, b)| a != b).filter(|(a, b)| place(a) == place(b)).and_then(|(a, b)| {
                Some((a, a.tokens.iter().zip(&b.tokens).position(|(a, b)| a != b)?))
            });
        let Some((segment, index)) = other_token else {
            let message = format!(
                "{odd} had another batch than {usual} in step {step}\neither a journal is from \
                 another run, or the ranks are out of step{}",
                dissent.tie_note()
            );
            return untrusted(&dissent.blamed, message);
        };
        let (position, request) = (segment.start + index, printable(&segment.request));
        let message = format!(
            "{odd} had other tokens than {usual} in {request}, from token {position} on{}",
            dissent.tie_note()
        );
        let finding = Finding::new(FindingKind::WrongPrompt, dissent.blamed.clone(), message);
        return Some(finding.at_token(position));
    }
    let is_whole = run.taps().len() == run.world;
    if is_whole && !Stages(&run.taps()).are_in_order() {
        let message =
            "the ranks' `first_layer` must rise from 0, with equally many ranks in each stage";
        return untrusted(&[], message.to_owned());
    }
    let keys = Vote::of(taps().map(|(rank, tap)| (rank, tap.key)));
    let dissent = keys.dissent()?;
    let message = format!("what {} recorded is from another run", ranks(dissent.minority));
    untrusted(&dissent.blamed, message + "\nits sketches have another key")
}
