//! Brings a journal of version 3 up to date as it is read. That version recorded every token until
//! its budget was spent, and did not say when a request ended.

use super::{TapJournal, journal::Event};

#[derive(Clone, Copy, Default)]
struct Progress {
    /// The position after its latest segment, and that after its latest chosen token.
    fed: usize,
    chosen: usize,
    is_in_last_step: bool,
}

pub fn convert(journal: &mut TapJournal, is_sealed: bool) {
    let last_step = journal.steps.last().map(|step| step.first_row);
    let mut all = vec![Progress::default(); journal.requests.len()];
    for event in &journal.events {
        match event {
            Event::Step(first_row, requests) => {
                let segments =
                    journal.step_from(*first_row).into_iter().flat_map(|it| &it.segments);
                for (segment, &index) in segments.zip(requests) {
                    all[index].fed = segment.start + segment.tokens.len();
                    all[index].is_in_last_step = last_step == Some(*first_row);
                }
            }
            Event::Sampled(index, it) => {
                all[*index].chosen = it.start.saturating_add(it.tokens.len())
            }
            Event::Unfollowed(..) | Event::Ended(_) => {}
        }
    }
    let is_cut = journal.has_stopped || journal.ending.interrupted || !is_sealed;
    // Only vLLM's plugin said that its logits were scaled. vLLM may abort a request, and its tokens
    // were recorded one by one. `generate` gave a whole answer, with its last token, as it returned.
    let is_vllm = journal.scaled_logits;
    for (index, (request, progress)) in journal.requests.iter().zip(all).enumerate() {
        let prompt = request.as_ref().and_then(|it| it.prompt.as_ref()).map_or(1, Vec::len);
        let has_returned = !is_vllm && progress.chosen > progress.fed;
        let was_running = is_cut && progress.is_in_last_step && !has_returned;
        if !was_running && (progress.fed >= prompt || !(is_cut || is_vllm)) {
            journal.events.push(Event::Ended(index));
        }
    }
    let ending = &mut journal.ending;
    ending.served.requests = ending.served.requests.saturating_add(ending.unrecorded.requests);
}
