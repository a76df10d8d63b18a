//! The text that follows a pass of the built-in suite: what it proved, and what to run next.

use strum::VariantArray;
use tpgate_evidence::Check;

use crate::verdict::{Outcome, Verdict};

/// The claim that a check's pass supports. All of the built-in suite's oracles come from
/// transformers.
fn claim(check: Check) -> &'static str {
    match check {
        Check::RollCall => "every rank reported",
        Check::Prompt => "every rank had the prompt tokens that transformers gives",
        Check::Chunks => "every rank fed its whole prompt, once and in order",
        Check::Weights => "every rank holds its own shard of the same checkpoint",
        Check::Collective => "every all-reduce gave every rank the sum of its inputs",
        Check::Parity => "every rank's work matches an unsharded reference at every layer",
        Check::Output => {
            "every generated token matches transformers, or obeys its sampling settings"
        }
        Check::Runtime => "no device or library reported an error",
    }
}

/// Lists the checks that ran in every case. There are no lines after a failure, or for a model
/// other than the built-in one.
pub fn lines(verdict: &Verdict) -> Vec<String> {
    if verdict.verdict != Outcome::Pass || !verdict.cases.iter().all(|case| case.builtin_model) {
        return Vec::new();
    }
    let ran = |check: &&Check| verdict.cases.iter().all(|case| case.checks_run.contains(check));
    let proved = Check::VARIANTS.iter().filter(ran);
    let mut lines = vec!["\nProved, on small built-in Qwen models with random weights:".to_owned()];
    lines.extend(proved.map(|&check| format!("  {check:<10}  {}", claim(check))));
    // A majority vote needs at least three ranks to single out the faulty one.
    let launch = format!("tpgate-launch -n {}", verdict.world_size.max(3));
    lines.extend([
        "\nRun next:".to_owned(),
        format!(
            "  {launch} controls   # injects each known fault, to show that the checks can fail"
        ),
        format!("  {launch} --model HuggingFaceTB/SmolLM2-135M-Instruct --chat --prompt Hello"),
        String::new(),
    ]);
    lines
}
