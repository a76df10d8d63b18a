//! What a probe's verdict says of how much it saw, and of what it could have found.

use tpgate_base::text::printable;
use tpgate_evidence::{
    Real,
    probe::{ProbeRun, Sensitivity},
};

use super::parity::during;
use crate::measured::percent;

pub const NO_DIRECTIONS: &str = "no directions were fitted, so only a fault that is several times the rounding of the logits could show";

fn caught(run: &ProbeRun, it: &Sensitivity) -> String {
    let size = |it: Real| if it.0 < 1.0 { percent(it.0) } else { "nothing below 100%".to_owned() };
    format!(
        "{}, would have caught about {} on {} at half of the sites, {} at nine in ten and {} at all",
        during(&it.phases),
        size(it.at_half),
        if run.world.is_some() { "one rank's partial" } else { "a block's output" },
        size(it.at_nine_tenths),
        size(it.at_all)
    )
}

pub fn of(run: &ProbeRun) -> Vec<String> {
    let (round, mut notes) = (&run.round, Vec::from_iter(run.notes.iter().map(|it| printable(it))));
    let answered = || round.exchanges.iter().filter_map(|it| Some((&it.request, it.answer()?)));
    let longest = answered().map(|it| it.0.prompt.len()).max().unwrap_or(0);
    notes.push(format!(
        "seed {} gave {} answers, and {} tokens with their prompts; the longest prompt had {longest}",
        round.seed,
        answered().count(),
        round.tokens()
    ));
    if let [rounds @ (1..), tokens] = run.passed_before {
        notes.push(format!("rounds that passed before it: {rounds}, with {tokens} tokens"));
    }
    if answered().any(|(request, answer)| request.follows_prefix && answer.cached_tokens.is_none())
    {
        notes.push(
            "the server does not say whether the shared prefix came from its cache".to_owned(),
        );
    }
    notes.extend(round.sensitivity.iter().map(|it| caught(run, it)));
    if round.lean.is_none() {
        notes.push(NO_DIRECTIONS.to_owned());
    }
    notes
}
