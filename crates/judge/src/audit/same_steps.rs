//! Checks that the ranks of a tapped run worked on the same tokens, step by step.

use tpgate_base::{
    text::{printable, ranks},
    vote::Vote,
};
use tpgate_evidence::{Finding, FindingKind, tap::Segment};

use crate::traced::Run;

pub fn check(run: &Run) -> Option<Finding> {
    let taps = || run.journals.iter().filter_map(|(&rank, it)| Some((rank, it.tap.as_ref()?)));
    let untrusted = |blamed: &[_], message| {
        Some(Finding::new(FindingKind::UntrustedEvidence, blamed.to_vec(), message))
    };
    let steps = taps().map(|(_, tap)| tap.steps.len()).min()?;
    for step in 0..steps {
        let vote = Vote::of(taps().map(|(rank, tap)| (rank, &tap.steps[step].segments)));
        let Some(dissent) = vote.dissent() else { continue };
        let (odd, usual) = (ranks(dissent.minority), ranks(dissent.majority));
        let place = |it: &Segment| (it.request.clone(), it.start, it.tokens.len());
        let mut pairs = dissent.odd.iter().zip(*dissent.usual);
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
        return Some(Finding { token_index: Some(position), ..finding });
    }
    let keys = Vote::of(taps().map(|(rank, tap)| (rank, tap.key)));
    let dissent = keys.dissent()?;
    let message = format!("what {} recorded is from another run", ranks(dissent.minority));
    untrusted(&dissent.blamed, message + "\nits sketches have another key")
}
