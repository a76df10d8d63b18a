//! Faults in the tokens that a rank feeds to the model.

use std::ops::Range;

use tpgate_base::ids::{Site, TokenId};
use tpgate_evidence::ChunkSchedule;
use tpgate_manifest::fault::Kind;

use super::FaultInjector;

impl FaultInjector<'_> {
    /// Changes this rank's copy of the prompt, if the fault is `wrong_prompt` or `long_prompt`.
    pub fn corrupt_prompt(&self, prompt: &mut Vec<TokenId>) {
        let last = prompt.len() - 1;
        match self.target {
            Some((fault, _)) if fault.kind == Kind::WrongPrompt => {
                let token = &mut prompt[fault.token.unwrap_or(last / 2).min(last)];
                *token = TokenId((token.0 + 1) % self.checkpoint.config.vocab_size as u32);
            }
            Some((fault, _)) if fault.kind == Kind::LongPrompt => prompt.extend([prompt[last]; 4]),
            _ => return,
        }
        self.mark_fired();
    }

    /// Returns the tokens that are fed for one prefill chunk, and the tokens that the receipt
    /// reports for it.
    pub fn chunk_tokens<'a>(
        &self,
        prompt: &'a [TokenId],
        schedule: ChunkSchedule,
        step: Range<usize>,
    ) -> (&'a [TokenId], &'a [TokenId]) {
        let correct = &prompt[step.clone()];
        self.enter(Site::EMBED, step.clone());
        let Some(kind @ (Kind::ReplayChunk | Kind::Misfeed)) = self.active_fault() else {
            return (correct, correct);
        };
        let first =
            schedule.step(self.state().start_position.unwrap_or_default()).start.min(step.start);
        let replayed = &prompt[first.saturating_sub(schedule.chunk)..][..correct.len()];
        if replayed != correct {
            self.mark_fired();
        }
        (replayed, if kind == Kind::Misfeed { replayed } else { correct })
    }
}
