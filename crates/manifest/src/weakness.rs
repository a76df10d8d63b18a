//! Finds weak test cases, which would pass even with the kind of bug that they exist to catch.

use tpgate_evidence::Task;

use super::{Case, Manifest};

/// Whether the full chunks after the first are identical, and there are at least two of them.
/// Feeding one chunk again in place of the next would then go unnoticed. The first chunk is left
/// out because a chat template's opening may make it differ.
fn chunks_alike<T: PartialEq>(tokens: &[T], chunk: usize) -> bool {
    let chunks: Vec<&[T]> = tokens.chunks_exact(chunk).skip(1).collect();
    chunks.len() >= 2 && chunks.iter().all(|one| *one == chunks[0])
}

pub fn weaknesses(manifest: &Manifest, case: &Case) -> Vec<&'static str> {
    let (oracle, chunk) = (case.oracle(), manifest.chunk(case));
    let alike = match oracle.prompts().next() {
        Some((_, tokens)) => chunks_alike(tokens, chunk),
        // Without a tokenizer, words and punctuation stand in for tokens.
        None => {
            let text = case.text();
            let words = text.split_whitespace().flat_map(|word| {
                let (stem, mark) = word.split_at(word.trim_end_matches(['.', ',']).len());
                [stem, mark].into_iter().filter(|part| !part.is_empty())
            });
            chunks_alike(&words.collect::<Vec<_>>(), chunk)
        }
    };
    let golden = oracle.golden.as_ref();
    let (embeds, samples) = (manifest.task == Task::Embedding, case.sampling().is_some());
    let knows_output = match embeds {
        true => golden.is_some_and(|golden| golden.embedding.is_some()),
        false => {
            golden.is_some_and(|golden| !golden.steps.is_empty())
                || oracle.continuation_token_ids.is_some()
                || oracle.continuation_text.is_some()
                || oracle.answers.is_some()
        }
    };
    let found = [
        (
            alike,
            "its chunks are all alike, so a replayed chunk would go unnoticed; vary the prompt",
        ),
        (!oracle.knows_prompt(), "no oracle for its prompt, so --tier fails it; make a golden"),
        (!samples && !knows_output, "no oracle for its output; make a golden"),
        (
            samples && case.determinism_reruns == 0,
            "it samples and never repeats, so an ignored seed would go unnoticed; set `determinism_reruns`",
        ),
        (
            case.sampling().is_some_and(|sampling| sampling.top_k == 1),
            "it samples from one token, which is greedy; raise `top_k` and `temperature`",
        ),
    ];
    found.into_iter().filter_map(|(weak, why)| weak.then_some(why)).collect()
}
