//! Says what a tapped run's recording does not cover.

use tpgate_base::text::printable;

use super::TappedRun;

const EAGER: &str =
    "the engine ran in eager mode, so its compiled graphs and CUDA graphs were not seen";

const KILLED: &str = "the workers were killed, as vLLM does when it is stopped, or are still \
                      running; every step that they had finished is recorded";

pub fn of_recording(tapped: &TappedRun) -> Vec<String> {
    let (run, mut notes) = (&tapped.run, vec![EAGER.to_owned()]);
    notes.extend(run.notes.clone());
    let taps = run.taps();
    // The rank that stopped first has counted the most.
    let stopped = taps.iter().filter(|tap| tap.stopped.is_some()).min_by_key(|tap| tap.rows());
    if let Some((tap, budget)) = stopped.and_then(|tap| Some((tap, tap.stopped.as_ref()?))) {
        // The first rank's requests are the verdict's, and it may have seen more than this one.
        let requests = taps[0].ending.unrecorded.requests.saturating_add(tapped.unstarted);
        notes.push(format!(
            "the tap stopped at its budget of {}; {requests} later requests and {} later tokens were \
             not recorded",
            printable(budget),
            tap.ending.unrecorded.tokens
        ));
    } else if taps.iter().any(|tap| tap.ending.interrupted) {
        notes.push("the engine was stopped during a step, which was not recorded".to_owned());
    }
    if taps.iter().any(|tap| tap.ending.open) {
        notes.push(KILLED.to_owned());
    }
    let rejected: usize = tapped.requests.iter().map(|request| request.rejected).sum();
    notes.extend((rejected > 0).then(|| {
        format!("{rejected} speculative tokens were rejected; nothing used their rows, so they were not judged")
    }));
    notes
}
