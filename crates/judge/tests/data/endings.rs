//! How the job ended: lines that show a failure, lines that only look like one, and the exit code.

use tpgate_evidence::Check::{self, Prompt, RollCall, Runtime};
use tpgate_judge::{logs::Expected, verdict::Verdict};

use crate::{Assertions, log_lines::*};

const UNKNOWN_ENDING: &str = "nothing of how the job ended";

/// The lines of a file under `lines/`, without its comments. Each line that has no launcher's
/// prefix is given after each of `prefixes`.
fn with_prefixes(file: &str, prefixes: &[&str]) -> Vec<String> {
    let lines = file.lines().filter(|line| !line.starts_with("# "));
    let forms = |line: &str| match line.starts_with("[1,") {
        true => vec![line.to_owned()],
        false => prefixes.iter().map(|prefix| format!("{prefix}{line}")).collect(),
    };
    lines.flat_map(forms).collect()
}

fn after_good_log(lines: &str) -> Verdict {
    judge(receipts(ALL, 20) + lines, &four_ranks())
}

fn exited(code: i32, lines: &str) -> Verdict {
    judge(receipts(ALL, 20) + lines, &Expected { exit_code: Some(code), ..four_ranks() })
}

fn checks(verdict: &Verdict) -> Vec<Check> {
    verdict.findings.iter().map(|finding| finding.check).collect()
}

const PREFIXES: &[&str] = &["", "[1,2]<stderr>:", "2026-12-26T03:00:02.1Z 2: "];

#[test]
fn every_listed_failure_line_fails_a_good_log() {
    let mut lines = with_prefixes(include_str!("lines/failed-jobs.txt"), PREFIXES);
    lines.extend(with_prefixes(include_str!("lines/failures.txt"), PREFIXES));
    lines.extend(with_prefixes(include_str!("lines/failures.txt"), &["[1,2]<stdout>:"]));
    assert!(lines.len() > 700);
    lines.retain(|line| checks(&after_good_log(line)) != [Runtime]);
    assert!(lines.is_empty(), "these do not fail:\n{}", lines.join("\n"));
}

#[test]
fn every_listed_harmless_line_leaves_a_pass() {
    let mut lines = with_prefixes(include_str!("lines/harmless-lines.txt"), PREFIXES);
    lines.extend(with_prefixes(include_str!("lines/harmless.txt"), PREFIXES));
    assert!(lines.len() > 250);
    lines.retain(|line| !after_good_log(line).findings.is_empty());
    assert!(lines.is_empty(), "these fail:\n{}", lines.join("\n"));
}

#[test]
fn a_failure_is_found_after_an_engines_prefix_and_inside_unfinished_json() {
    for before in
        ["(Worker_TP2 pid=311) ", "[2026-12-26 03:00:01 TP2] ", "node07: [rank2]: ", "{\n"]
    {
        for line in ["ValueError: bad", "-bash: line 1: 311 Killed engine", "ERROR no reply"] {
            let ranks: &[usize] = if before.contains('2') { &[2] } else { &[] };
            after_good_log(&format!("{before}{line}\n")).blames(Runtime, ranks);
        }
    }
}

#[test]
fn an_error_is_blamed_before_a_death_that_was_logged_first() {
    let lines = stderr(&[1], "Killed") + &stderr(&[3], "ValueError: bad");
    after_good_log(&lines).blames(Runtime, &[3]).says("ci.log:6)");
}

#[test]
fn an_untagged_error_is_the_only_ranks_or_else_the_engines() {
    judge(receipts(&[0], 20) + "Killed", &world(1)).blames(Runtime, &[0]);
    after_good_log("Killed").blames(Runtime, &[]).says("the engine reported an error");
}

#[test]
fn an_error_goes_first_only_if_ranks_are_missing() {
    let judged = |log: String, line| checks(&judge(log + &stderr(&[3], line), &four_ranks()));
    assert_eq!(judged(receipts(&[0, 1, 2], 20), "ValueError: bad"), [Runtime, RollCall]);
    assert_eq!(judged(receipts(&[0, 1, 2], 20), "Killed"), [RollCall, Runtime]);
    assert_eq!(judged(receipts(ALL, 24), "ValueError: bad"), [Prompt, Runtime]);
    let torn = receipts(ALL, 20) + "{\"token_ids\": [\n";
    assert_eq!(judged(torn, "ValueError: bad"), [Runtime, Check::Output]);
}

#[test]
fn any_exit_code_but_zero_fails_a_good_log() {
    exited(0, "").passes().omits(UNKNOWN_ENDING);
    for code in [1, 137, -9] {
        exited(code, "PASS: 1 of 1 cases passed")
            .blames(Runtime, &[])
            .says(&format!("the job exited with code {code}"));
    }
    exited(1, &stderr(&[2], "Killed")).blames(Runtime, &[2]);
}

#[test]
fn with_exit_code_zero_only_a_failure_beyond_doubt_fails() {
    for line in [
        "RuntimeError: CUDA error: an illegal memory access was encountered",
        "node1:7:7 [0] transport/net.cc:1 NCCL WARN NET/IB : Got completion with error 12",
        "NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.",
        "Segmentation fault (core dumped)",
        r#"{"level": "error", "msg": "step failed", "cause": "CUDA error: out of memory"}"#,
    ] {
        exited(0, line).blames(Runtime, &[]);
        // Notes cannot crowd it out, however many come first.
        exited(0, &("ValueError: bad\n".repeat(5000) + line)).blames(Runtime, &[]);
    }
    for line in ["Killed", "ValueError: bad", "ERROR Engine core proc died unexpectedly"] {
        exited(0, line).passes().says("exited with 0, so this error fails nothing").says(line);
    }
}

#[test]
fn a_fatal_phrase_counts_in_any_field_but_a_prompt_or_an_answer() {
    let error = "CUDA error: an illegal memory access was encountered";
    let forms = |field: &str| {
        [
            format!("worker stopped, {field}=\"{error}\""),
            format!("stopped: {{'{field}': '{error}'}}"),
            format!("{{\"step\": 3, \"{field}\": \"{error}\"}}"),
            format!("{{\"step\": {{\"{field}\": [\"{error}\"]}}}}"),
        ]
    };
    for line in ["context", "subtext", "why", "pretext"].into_iter().flat_map(forms) {
        assert_eq!(checks(&after_good_log(&line)), [Runtime], "{line}");
    }
    for line in ["prompt", "generated_text", "answer"].into_iter().flat_map(forms) {
        assert_eq!(checks(&after_good_log(&line)), [], "{line}");
    }
}

#[test]
fn a_log_that_ends_with_a_process_still_waiting_fails() {
    let wait = "INFO No available shared memory broadcast block found in 60 seconds.\n";
    let idle = "INFO Avg generation throughput: 0.0 tokens/s\n";
    after_good_log(&[wait, wait].concat()).blames(Runtime, &[]);
    after_good_log(&[wait, idle, wait, idle].concat()).blames(Runtime, &[]);
    // A slow start prints it too, and then goes on.
    after_good_log(wait).passes();
    after_good_log(&[wait, wait, "INFO init engine took 130 seconds\n"].concat()).passes();
    judge(wait.repeat(3) + &receipts(ALL, 20), &four_ranks()).passes();
}

#[test]
fn a_log_that_shows_no_ending_passes_with_a_note() {
    after_good_log("").passes().says(UNKNOWN_ENDING);
    after_good_log("+ echo exit code 0").passes().says(UNKNOWN_ENDING);
    after_good_log("Killed").fails().omits(UNKNOWN_ENDING);
    for ending in ["PASS: 1 of 1 cases passed\n", "engine-1 exited with code 0\n"] {
        after_good_log(ending).passes().omits(UNKNOWN_ENDING);
        after_good_log(&(ending.to_owned() + &receipts(ALL, 20))).passes().says(UNKNOWN_ENDING);
    }
    let stdout_first = "PASS: 1 of 1 cases passed\n".to_owned() + &receipts(ALL, 20);
    judge(stdout_first, &four_ranks()).passes().omits(UNKNOWN_ENDING);
}
