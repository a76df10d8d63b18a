//! Says what a tapped run's recording does not cover.

use tpgate_evidence::tap::Extent;
use tpgate_numerics::precision::Precision;

use super::TappedRun;

const EAGER: &str =
    "the engine ran in eager mode, so its compiled graphs and CUDA graphs were not seen";
const CACHE: &str =
    "the engine was judged by its KV cache, its last hidden states and its largest logits";

const KILLED: &str = "the workers were killed, as vLLM does when it is stopped, or are still \
                      running; every step that they had finished is recorded";

pub fn of_recording(tapped: &TappedRun) -> Vec<String> {
    let (run, taps) = (&tapped.run, tapped.run.taps());
    let mut notes =
        Vec::from_iter(taps.first().map(|tap| tap.cache.map_or(EAGER, |_| CACHE).to_owned()));
    notes.extend(run.notes.clone());
    if taps.iter().any(|tap| tap.has_stopped) {
        notes.push("the tap stopped at its budget, and later traffic was not recorded".to_owned());
    } else if let Some(tap) = taps
        .iter()
        .find(|tap| tap.has_gaps() && !tap.ending.interrupted && tap.ending.lost.is_none())
    {
        notes.push(format!(
            "the recording holds {} of the engine's {} tokens; its budget is spread over the \
             engine's life",
            run.extent.as_ref().map_or(0, Extent::rows),
            tap.ending.served.tokens
        ));
    } else if taps.iter().any(|tap| tap.ending.interrupted) {
        notes.push("the engine was stopped during a step, which was not recorded".to_owned());
    }
    if taps.iter().any(|tap| tap.ending.open) {
        notes.push(KILLED.to_owned());
    }
    if tapped.arithmetics.iter().any(|it| it.precision == Precision::Fp32 && !it.tf32.is_empty()) {
        notes.push("some of the engine's products may use TF32, and have its bounds".to_owned());
    }
    notes
}
