//! The prefixes and prefill lines of vLLM, SGLang, DeepSpeed, Docker Compose and
//! TensorRT-Model-Connect.

use tpgate_base::ids::TokenId;
use tpgate_evidence::{
    Check::{Chunks, Prompt, RollCall, Runtime},
    Oracle,
};
use tpgate_judge::logs::Expected;

use crate::{Assertions, log_lines::*};

const RECEIPT: &str = "[trtmc.prefill] tokens=20 launches=1 max_chunk=20";
const TIMED: &str = "[trtmc-perf] Prefill: 20 tokens, 12.3 ms (1626.0 tok/s)";
const LAUNCHES: &str =
    "[trtmc.engine_timing] label=\"prefill_engine_plan:prefill\" execute_ms=1.500000 launches=2";

/// The same line from each of these ranks. `@` in the prefix stands for the rank.
fn lines(prefix: &str, ranks: &[usize], text: &str) -> String {
    ranks.iter().map(|rank| format!("{}{text}\n", prefix.replace('@', &rank.to_string()))).collect()
}

fn expecting(oracle: Oracle) -> Expected {
    Expected { oracle: Oracle { prompt_tokens: Some(20), ..oracle }, ..four_ranks() }
}

fn launches(count: usize) -> Expected {
    expecting(Oracle { prefill_chunks: Some(count), ..Oracle::default() })
}

#[test]
fn each_engines_prefix_names_the_rank() {
    for prefix in [
        "(Worker_TP@ pid=311) ",
        "(Worker_TP@_EP@ pid=311) ",
        "(Worker_TP@ pid=311) INFO 12-26 03:00:01 [runner.py:12] ",
        "(VllmWorker-@ pid=311) ",
        "[2026-12-26 03:00:01 TP@] ",
        "node07: [rank@]: ",
        "node07: [2026-12-26 03:00:01,123] [INFO] [logging.py:96:log_dist] [Rank @] ",
        "engine-1  | [1,@]<stderr>:",
        "engine  | 2026-12-26T03:00:01.5Z (Worker_TP@ pid=311) ",
    ] {
        println!("the prefix is {prefix:?}");
        let others = lines(prefix, &[0, 1, 3], RECEIPT);
        judge(lines(prefix, ALL, RECEIPT), &four_ranks()).passes();
        judge(&others, &four_ranks()).misses(&[2]);
        let longer = lines(prefix, &[2], &RECEIPT.replace("20", "24"));
        judge(others + &longer, &four_ranks()).blames(Prompt, &[2]);
    }
}

#[test]
fn a_failure_behind_such_a_prefix_is_found_and_names_its_rank() {
    let prefix = "engine-1  | (Worker_TP@ pid=311) ";
    let log = lines(prefix, ALL, RECEIPT) + &lines(prefix, &[1], "RuntimeError: CUDA error: 700");
    judge(log, &four_ranks()).blames(Runtime, &[1]);
}

#[test]
fn a_container_without_ranks_is_one_rank() {
    judge(format!("engine-1  | {RECEIPT}\n"), &Expected { world: 1, ..four_ranks() }).passes();
}

#[test]
fn lines_may_end_in_a_carriage_return_alone() {
    for last in ["", "\n"] {
        judge(stderr(ALL, RECEIPT).replace('\n', "\r") + last, &four_ranks()).passes();
        let log = stderr(&[0, 1, 2], RECEIPT) + &stderr(&[3], &RECEIPT.replace("20", "24"));
        judge(log.replace('\n', "\r") + last, &four_ranks()).blames(Prompt, &[3]).says(":4)");
    }
}

#[test]
fn a_batched_prefill_line_stands_in_for_a_receipt() {
    let batched = |rest: &str| format!("[trtmc] Batched prefill (profile 0): {rest}");
    let log = |rest| stderr(ALL, &batched(rest)) + &stderr(ALL, TIMED);
    judge(log("20 tokens in 1 call (max chunk=256)"), &launches(1)).passes().checks_fully(Chunks);
    judge(log("20 tokens in one call"), &launches(1)).passes();
    judge(log("20 tokens in 2 calls (max chunk=16)"), &launches(2)).passes();
    judge(log("20 tokens in 2 calls (max chunk=16)"), &launches(1)).blames(Chunks, ALL);
    judge(log("20 tokens in 2 calls (max chunk=8)"), &four_ranks()).blames(Chunks, ALL);
    judge(log("24 tokens in one call"), &four_ranks()).blames(Prompt, ALL);
    let one = batched("20 tokens in one call");
    judge(stderr(&[0, 1, 2], &one) + &lines("[1,@]<stdout>:", &[3], &one), &four_ranks())
        .misses(&[3]);
    judge(stderr(&[0, 1, 2], &one) + &lines("@: ", &[3], &one), &four_ranks()).misses(&[3]);
    judge(stderr(&[0, 1, 2], RECEIPT) + &stderr(ALL, &one), &four_ranks()).blames(RollCall, &[3]);
}

#[test]
fn a_timing_line_gives_the_tokens_and_claims_nothing_about_chunks() {
    let timed = stderr(ALL, TIMED);
    let verdict = judge(&timed, &four_ranks());
    assert!(!verdict.passes().says("size of its chunks").cases[0].checks_run.contains(&Chunks));
    judge(timed.replace("20 tokens", "24 tokens"), &four_ranks()).blames(Prompt, ALL);
    let counted = judge(timed.clone() + &stderr(ALL, LAUNCHES), &launches(2));
    let with_rows = judge(timed.clone() + &stderr(ALL, "[trtmc] KV cache rows=64"), &four_ranks());
    assert!(
        [counted, with_rows].iter().all(|it| it.passes().cases[0].checks_run.contains(&Chunks))
    );
    judge(timed.repeat(2), &Expected { max_receipts: Some(1), ..four_ranks() }).blames(Chunks, ALL);
    judge(timed.clone() + &stderr(ALL, LAUNCHES), &launches(3)).blames(Chunks, ALL);
    judge(timed + &stderr(&[0, 1, 3], LAUNCHES), &launches(2)).blames(Chunks, &[2]);
}

#[test]
fn listed_ids_check_the_prompts_identity() {
    let listed = |ranks, last: u32| {
        let ids: Vec<String> = (0..19).chain([last]).map(|id| id.to_string()).collect();
        stderr(ranks, RECEIPT) + &stderr(ranks, &format!("[trtmc.prefill_ids] {}", ids.join(" ")))
    };
    let prompt_token_ids = Some((0..20).map(TokenId).collect());
    let known = expecting(Oracle { prompt_token_ids, ..Oracle::default() });
    judge(listed(ALL, 19), &known).passes().checks_fully(Prompt);
    judge(listed(&[0, 1, 2], 19) + &stderr(&[3], RECEIPT), &known).passes().says("identity");
    judge(listed(ALL, 7), &known).blames(Prompt, ALL).says("fed id 7 as token 19");
    judge(listed(&[0, 1, 2], 19) + &listed(&[3], 7), &four_ranks()).blames(Prompt, &[3]);
    let short = stderr(ALL, RECEIPT) + &stderr(ALL, "[trtmc.prefill_ids] 0 1");
    judge(short, &known).blames(Prompt, ALL);
}

#[test]
fn a_case_may_allow_only_one_receipt() {
    let once = Expected { max_receipts: Some(1), ..four_ranks() };
    judge(stderr(ALL, RECEIPT), &once).passes();
    judge(stderr(ALL, RECEIPT).repeat(2), &once).blames(Chunks, ALL);
}

#[test]
fn the_bare_prompt_is_counted_only_with_a_tokenizer() {
    let counted = |bare_prompt_tokens| Expected {
        bare_prompt_tokens,
        ..expecting(Oracle { bare_prompt_tokens: Some(19), ..Oracle::default() })
    };
    judge(stderr(ALL, RECEIPT), &counted(Some(19))).passes().omits("not counted");
    judge(stderr(ALL, RECEIPT), &counted(None)).passes().says("not counted");
    judge(stderr(ALL, RECEIPT), &counted(Some(20))).blames(Prompt, &[]);
}
